"""Calling all ranks of a role from the driver: `WorkerGroup`, and the `Pending` that it returns."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from pydantic.alias_generators import to_snake

from hybridrl.cluster.actor import RemoteCall
from hybridrl.cluster.pool import ResourcePool
from hybridrl.cluster.watchdog import Watchdog
from hybridrl.cluster.worker import Worker
from hybridrl.core.balancing import Size, over_ranks
from hybridrl.core.layout import ParallelDims

if TYPE_CHECKING:
    from hybridrl.core.batch import Batch

W = TypeVar("W", bound=Worker)
P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Pending(Generic[T]):
    """A future: the result of calls to workers, which may still be running."""

    def __init__(
        self,
        calls: Sequence[RemoteCall],
        watchdog: Watchdog | None,
        get_value: Callable[[], T],
        starting: bool = False,
    ) -> None:
        self.calls, self.watchdog, self.get_value = calls, watchdog, get_value
        self.starting = starting

    def done(self) -> bool:
        return all(call.future.done() for call in self.calls)

    def result(self) -> T:
        """Wait for the result. Raise what a worker raised, or WorkerLostError if one is lost."""
        if self.watchdog:
            self.watchdog.wait(self.calls, starting=self.starting)
        return self.get_value()

    def when_done(self, notify: Callable[[], None]) -> None:
        """Call `notify` once, after all calls have ended, from whichever thread."""
        # A callback that held the calls would make a cycle, which keeps stored tokens for long.
        ended, total = itertools.count(1), len(self.calls)
        for call in self.calls:
            call.future.add_done_callback(lambda _: notify() if next(ended) == total else None)
        if not self.calls:
            notify()

    def then(self, function: Callable[[T], R]) -> "Pending[R]":
        """Apply `function` to the result. It runs in the driver, when the result is asked for."""
        return Pending(self.calls, self.watchdog, lambda: function(self.get_value()), self.starting)

    @staticmethod
    def of(value: R) -> "Pending[R]":
        """Wrap a result that is already known."""
        return Pending([], None, lambda: value)

    @staticmethod
    def all(pendings: Sequence["Pending[R]"]) -> "Pending[list[R]]":
        """Combine several into one, which fails as soon as any of them does."""
        calls = [call for pending in pendings for call in pending.calls]
        watchdog = next((each.watchdog for each in pendings if each.watchdog), None)
        starting = any(pending.starting for pending in pendings)
        return Pending(calls, watchdog, lambda: [each.get_value() for each in pendings], starting)

    @staticmethod
    def wait_for_any(pendings: Sequence["Pending[Any]"]) -> None:
        """Wait until one more of their calls has ended, unless one of them is already done."""
        together = Pending.all(pendings)
        # A call that has failed stays in, since the other ranks may wait for it for ever.
        open_calls = [c for c in together.calls if not c.future.done() or c.future.exception()]
        if not any(pending.done() for pending in pendings):
            assert together.watchdog
            together.watchdog.wait(open_calls, any_one=True, starting=together.starting)


class WorkerGroup(Generic[W]):
    """One worker on each of a pool's devices. Calls return at once, and run in the order made.

    Subclass it with ordinary methods that call `scatter` or `broadcast`.
    """

    attention_span = 50_000.0
    """The length at which attention costs a row as much as the rest of the model does."""

    def __init__(self, pool: ResourcePool, worker: type[W], *args: Any, **kwargs: Any) -> None:
        """Start `worker(*args, **kwargs)` on each rank. `ready` is done once all have started."""
        self.resource_pool, self.worker_class = pool, worker
        kind = type(self) if type(self) is not WorkerGroup else worker
        name = to_snake(kind.__name__.removesuffix("Group").removesuffix("Worker")).strip("_")
        self.role = pool.unique_role(name or "worker")
        dims = pool.parallel_dims if worker.uses_parallel_dims else ParallelDims()
        self.data_parallel_ranks = [dims.data_rank(rank, len(pool)) for rank in range(len(pool))]
        attributes = {
            "world_size": len(pool),
            "device_type": pool.device_type,
            "parallel_dims": dims,
            "collective_timeout_s": pool.collective_timeout_s(),
        }
        calls = list(pool.init_process_group())
        for rank in range(len(pool)):
            own = attributes | {"rank": rank}
            calls.append(self._submit(rank, "create", worker, own, args, kwargs))
        self.ready: Pending[Any] = self._pending(calls, starting=True)

    def __len__(self) -> int:
        return len(self.resource_pool)

    def call(
        self, rank: int, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]:
        """Call one rank."""
        return self._call_ranks(method, {rank: args}, kwargs).then(lambda results: results[0])

    def broadcast(
        self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[list[R]]:
        """Call every rank with the same arguments."""
        return self._call_ranks(method, dict.fromkeys(range(len(self)), args), kwargs)

    def post(
        self, method: Callable[Concatenate[W, P], Any], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Have every rank run a short method that waits for no peer, just before its next call."""
        for rank, process in enumerate(self.resource_pool.processes):
            label = f"{self.role} rank {rank}"
            process.post(label, "call", self.role, self._target(method), args, kwargs, False)

    def broadcast_in_background(
        self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[list[R]]:
        """Broadcast, and return at once even in debug mode, where calls otherwise block.

        Weight sync needs this, because the sender blocks until the driver calls the receiver.
        """
        return self._call_ranks(method, dict.fromkeys(range(len(self)), args), kwargs, True)

    def scatter(
        self,
        method: Callable[Concatenate[W, "Batch", P], "Batch"],
        batch: "Batch",
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Pending["Batch"]:
        """Give each rank rows of about equal cost, and put what comes back in the original order.

        Every rank is called, so some may get no rows. A group stays on one rank unless ranks
        would idle. Ranks with the same data-parallel rank get the same rows.
        """
        shards, arguments = self._shard_rows(batch, args)

        def gather(parts: list["Batch"]) -> "Batch":
            for rank, (own, part) in enumerate(zip(self.data_parallel_ranks, parts, strict=True)):
                if len(part) != len(shards[own]):
                    raise ValueError(
                        f"{self.role} rank {rank} got {len(shards[own])} rows and returned "
                        f"{len(part)}."
                    )
            parts = list(dict(zip(self.data_parallel_ranks, parts, strict=True)).values())
            order = [row for rows in shards for row in rows]
            return type(batch).cat(parts).select(sorted(range(len(order)), key=order.__getitem__))

        return self._call_ranks(method, arguments, kwargs).then(gather)

    def distribute(
        self,
        method: Callable[Concatenate[W, "Batch", P], R],
        batch: "Batch",
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Pending[list[R]]:
        """Give out rows as `scatter` does, and return each rank's result as it is."""
        return self._call_ranks(method, self._shard_rows(batch, args)[1], kwargs)

    def restart(self, rank: int) -> Pending[Any]:
        """Start a rank again in a new process. Its pool must be one that allows restarts."""
        return self._pending(self.resource_pool.restart_process(rank), starting=True)

    def _sizes(self, batch: "Batch") -> list[Size]:
        return batch.sizes()

    def _shard_rows(self, batch: "Batch", args: Any) -> tuple[list[list[int]], dict[int, Any]]:
        """Return the row indices of each data-parallel rank, and the arguments of each rank."""
        ranks = self.data_parallel_ranks
        shards = over_ranks(self._sizes(batch), ranks[-1] + 1, self.attention_span)
        arguments = [(batch.select(rows), *args) for rows in shards]
        return shards, {rank: arguments[own] for rank, own in enumerate(ranks)}

    def _call_ranks(
        self, method: Callable[..., R], args: dict[int, Any], kwargs: Any, background: bool = False
    ) -> Pending[list[R]]:
        pool = self.resource_pool
        if prepare := pool.before_next_call:
            pool.before_next_call = None
            prepare()
        target, may_stop = self._target(method), pool.watchdog.may_abandon
        calls = [
            self._submit(rank, "call", target, own, kwargs, may_stop, background=background)
            for rank, own in args.items()
        ]
        return self._pending(calls)

    def _target(self, method: Callable[..., Any]) -> str | Callable[..., Any]:
        """Give a method by its name, so that a subclass's own is the one that runs."""
        name = method.__name__
        is_method = any(vars(kind).get(name) is method for kind in self.worker_class.__mro__)
        return name if is_method else method

    def _submit(self, rank: int, name: str, *args: Any, background: bool = False) -> RemoteCall:
        process, label = self.resource_pool.processes[rank], f"{self.role} rank {rank}"
        return process.submit(label, name, self.role, *args, background=background)

    def _pending(self, calls: list[RemoteCall], starting: bool = False) -> Pending[list[Any]]:
        watchdog = self.resource_pool.watchdog
        return Pending(calls, watchdog, lambda: [call.future.result() for call in calls], starting)
