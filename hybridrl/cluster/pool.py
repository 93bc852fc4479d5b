"""Devices that are reserved together, with a process on each."""

import contextlib
import copy
import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypeVar

from hybridrl.backends.compiling import move_cuda_cache
from hybridrl.cluster import network, preloading
from hybridrl.cluster.actor import ActorHandle, RayHandle, RemoteCall
from hybridrl.cluster.placement import PlacementSpec, reserve
from hybridrl.cluster.rendezvous import Rendezvous
from hybridrl.cluster.session import ray_session
from hybridrl.cluster.watchdog import START_TIMEOUT_S, Watchdog
from hybridrl.core import redaction
from hybridrl.core.allocator import allocator_variables
from hybridrl.core.errors import HybridRLError, InputError, WorkerLostError
from hybridrl.core.layout import ParallelDims

T = TypeVar("T")

_NETWORK_CHECK_TIMEOUT_S = 20.0
_MOST_PAIRS_NAMED = 4


class ResourcePool:
    """Worker groups that are made on one pool share its devices, and a process on each.

    Use it in a `with` block. If this process is not connected to Ray, a private one runs for as
    long as the block. With `debug`, one device's workers live in this process and Ray is not used.
    """

    parallel_dims = ParallelDims()
    device_processes: Sequence[ActorHandle] = ()
    """In a spawned pool, the process of the first device that each of its processes uses."""
    before_next_call: Callable[[], None] | None = None
    """Runs once, before any group next calls its workers in this pool."""

    def __init__(
        self,
        devices: int,
        device_type: str = "cpu",
        *,
        timeout_s: float = 600.0,
        log_dir: Path | None = None,
        debug: bool = False,
        stop: threading.Event | None = None,
        specs: Sequence[PlacementSpec] = (),
        interface: str | None = None,
        restarting: bool = False,
    ) -> None:
        self.device_type, self.debug, self._devices = device_type, debug, devices
        self._log_dir, self._interface = log_dir, interface
        self.watchdog = Watchdog(
            None if debug else timeout_s, stop or threading.Event(), device_type == "cuda"
        )
        self._exit = contextlib.ExitStack()
        self._init_calls: list[RemoteCall] | None = None
        self._role_counts: Counter[str] = Counter()
        try:
            if not debug:
                self._exit.enter_context(ray_session(cpus=devices if device_type == "cpu" else 1))
                self._reserve(specs or [PlacementSpec("policy", devices)], timeout_s, restarting)
            else:
                self._exit.callback(_leave_process_group)
            started = self._start(range(devices), "trainer")
            self.processes = _in_order_of_gpus(started)
            self.devices_per_node = Counter(process.info.address for process in started)
            self._wait(self._configure([(process, [process]) for process in self.processes]))
            if debug:  # At once, or an engine in this process would start a world of its own.
                self.init_process_group()
            elif len(self.devices_per_node) > 1:
                self._check_network(min(timeout_s, _NETWORK_CHECK_TIMEOUT_S), restarting)
        except BaseException:
            self._exit.close()
            raise

    def __len__(self) -> int:
        return len(self.processes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._exit, contextlib.suppress(HybridRLError):
            if kind is None:
                self._wait(self._submit_to_all("close"))

    def split(self, *sizes: int) -> list[Self]:
        """Split into pools of neighbouring devices, each with a `torch.distributed` world."""
        if sizes == (len(self),):
            return [self]
        assert self._init_calls is None, "Split a pool before any group is made on it."
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        return [self._view(self.processes[a : a + n]) for a, n in zip(starts, sizes, strict=True)]

    def spawn(self, name: str, devices_each: int = 1) -> Self:
        """Start a new process for every `devices_each` devices, outside `torch.distributed`."""
        starts = range(0, len(self) - devices_each + 1, devices_each)
        spans = [self.processes[start : start + devices_each] for start in starts]
        if any(len({each.info.address for each in span}) > 1 for span in spans):
            raise InputError(
                f"A {name} of {devices_each} devices would span two nodes. Use a size that divides "
                f"each node's devices ({', '.join(map(str, self.devices_per_node.values()))})."
            )
        return self._spawn(name, spans)

    def spawn_per_node(self, name: str) -> Self:
        return self._spawn(name, [[each] for each in self._first_of_each_node()])

    @contextlib.contextmanager
    def only_reading(self, is_harmless: bool) -> Iterator[None]:
        """Leave `before_next_call` for a later call than the block's, if those are harmless."""
        put_off = self.before_next_call if is_harmless else None
        if put_off:
            self.before_next_call = None
        try:
            yield
        finally:
            self.before_next_call = put_off or self.before_next_call

    def run_in_every_process(self, function: Callable[[], T]) -> list[tuple[str, T]]:
        """Call a function in every process but the driver, those of split and spawned pools too.

        Each result comes with its process's name, such as `generator 0`.
        """
        calls = [] if self.debug else self._submit_to_all("apply", function)
        pairs = zip((call.process for call in calls), self._wait(calls), strict=True)
        return [(p.name, each) for p, each in pairs if each is not None or not p.replaceable]

    def other_nodes(self) -> list[ActorHandle]:
        """Return a process on each node but the driver's."""
        if self.debug:
            return []
        import ray

        here = ray.util.get_node_ip_address()
        return [each for each in self._first_of_each_node() if each.info.address != here]

    def run_on_other_nodes(self, function: Callable[[], T]) -> dict[str, T]:
        """Call a function once on each node but the driver's, and return the results by node."""
        processes = self.other_nodes()
        results = self._wait([each.apply(function) for each in processes], starting=True)
        return {p.info.node: result for p, result in zip(processes, results, strict=True)}

    def open_rendezvous(self, *others: Self) -> Rendezvous:
        """Open a rendezvous for this pool's first process and any others of these pools."""
        first = self.processes[0]
        nodes = {each.info.address for pool in (self, *others) for each in pool.processes}
        call = first.apply(Rendezvous.open, first.info.address, len(nodes) == 1)
        return self._wait([call], starting=True)[0]

    def init_process_group(self) -> list[RemoteCall]:
        """Start `torch.distributed` in this pool's processes, once, and return those calls."""
        if self.device_processes:
            return []
        if self._init_calls is None:
            join, cuda = self.open_rendezvous().init_process_group, self.device_type == "cuda"
            size, timeout_s = len(self), self.collective_timeout_s()
            self._init_calls = [
                process.submit(f"rank {rank}", "apply", join, rank, size, cuda, timeout_s)
                for rank, process in enumerate(self.processes)
            ]
        return self._init_calls

    def collective_timeout_s(self) -> float:
        """Return a limit later than the driver's own deadline, whose report says more."""
        return 2 * max(self.watchdog.timeout_s or 0, START_TIMEOUT_S)

    def unique_role(self, name: str) -> str:
        """Return `name`, with a number if another group has already taken it."""
        self._role_counts[name] += 1
        return name if self._role_counts[name] == 1 else f"{name}_{self._role_counts[name]}"

    def allow_restarts(self) -> None:
        """Let the death of one of these processes fail only the calls to its workers."""
        for process in self.processes:
            process.replaceable = True

    def restart_process(self, index: int) -> list[RemoteCall]:
        process = self.processes[index]
        assert isinstance(process, RayHandle)
        # If the node is gone the ping fails at once, while the new process would wait for a place.
        return [self.device_processes[index].ping(), *process.restart()]

    def kill(self, name: str) -> None:
        """Kill the processes that were spawned under `name`."""
        for process in [each for each in self.watchdog.processes if each.name.startswith(name)]:
            process.kill()
            self.watchdog.processes.remove(process)

    def weights_read(self) -> float:
        """Return the share of its model that the slowest process has loaded, or 1 if none loads."""
        statuses = [process.status() for process in self.watchdog.processes]
        return min((status.weights_read for status in statuses if status), default=1.0)

    def _first_of_each_node(self) -> list[ActorHandle]:
        firsts: dict[str, ActorHandle] = {}
        for process in self.processes:
            firsts.setdefault(process.info.address, process)
        return list(firsts.values())

    def _wait(self, calls: Sequence[RemoteCall], starting: bool = False) -> list[Any]:
        self.watchdog.wait(calls, starting=starting)
        return [call.future.result() for call in calls]

    def _submit_to_all(self, name: str, *args: Any) -> list[RemoteCall]:
        processes = [each for each in self.watchdog.processes if not each.restarting]
        calls = [process.submit(process.label, name, *args) for process in processes]
        return [_none_if_dead(call) if call.process.replaceable else call for call in calls]

    def _view(self, processes: list[ActorHandle]) -> Self:
        view = copy.copy(self)
        view.processes, view.before_next_call = processes, None
        return view

    def _spawn(self, name: str, spans: list[list[ActorHandle]]) -> Self:
        view = self._view(self._start([span[0].bundle for span in spans], name))
        view.device_processes = [span[0] for span in spans]
        self._configure(list(zip(view.processes, spans, strict=True)))
        return view

    def _reserve(self, specs: Sequence[PlacementSpec], timeout_s: float, restarting: bool) -> None:
        import ray

        resource = "GPU" if self.device_type == "cuda" else "CPU"
        self._placement = reserve(specs, resource, timeout_s, restarting, self.watchdog.stop)
        self._exit.callback(ray.util.remove_placement_group, self._placement)

    def _start(self, bundles: Sequence[int], name: str) -> list[ActorHandle]:
        if self.debug:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            process = ActorHandle(self.watchdog.stop)
            self._exit.callback(process.kill)
            self.watchdog.processes.append(process)
            return [process]
        gpu = self.device_type == "cuda"
        forked = None if gpu else preloading.runtime_env(name, self._devices)
        processes = [
            RayHandle(f"{name} {index}", self._placement, bundle, gpu, forked)
            for index, bundle in enumerate(bundles)
        ]
        calls = []
        for index, process in enumerate(processes):
            self._exit.callback(process.kill)
            log = self._log_dir / f"{name}-{index}.log" if self._log_dir else None
            given = process.key, self.watchdog.stop_key, log, sys.path, redaction.known()
            calls.append(process.submit(process.name, "set_up", *given))
        self.watchdog.processes += processes
        for process, info in zip(processes, self._wait(calls, starting=True), strict=True):
            process.set_info(info)
        return list(processes)

    def _configure(self, spans: list[tuple[ActorHandle, list[ActorHandle]]]) -> list[RemoteCall]:
        """Give each process the environment for the devices that it spans."""
        calls, defaults = [], network.defaults_from(os.environ)
        for process, devices in () if self.debug else spans:
            variables, address = self._variables(process, devices), process.info.address
            calls += [
                process.submit(process.label, "set_environment", variables),
                process.apply(network.choose_interface, address, self._interface, defaults),
            ]
        if self.device_type == "cuda":
            calls += [process.apply(move_cuda_cache) for process, _ in spans]
        return calls

    def _variables(self, process: ActorHandle, devices: list[ActorHandle]) -> dict[str, str]:
        # Roles take turns on a device, so each may use all of that device's share of the cores.
        threads = max(1, process.info.cores // self.devices_per_node[process.info.address])
        trains = process is devices[0]
        if self.device_type == "cuda" and not trains:
            threads = 1  # Next to a GPU's trainer, more would only spin.
        variables = {
            **preloading.library_variables(threads),
            "CUDA_VISIBLE_DEVICES": ",".join(each.info.gpu for each in devices if each.info.gpu),
            **allocator_variables(os.environ, trains),
        }
        if len(self.devices_per_node) == 1:
            variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        return variables

    def _check_network(self, timeout_s: float, restarting: bool) -> None:
        """Check that every process reaches every node, or gloo and NCCL would wait in silence."""
        firsts = self._first_of_each_node()
        listeners = self._wait([each.apply(network.listen, each.info.address) for each in firsts])
        names = {p.info.address: each.node for p, each in zip(firsts, listeners, strict=True)}
        calls = [each.apply(network.unreachable, listeners, timeout_s) for each in self.processes]
        pairs = {
            f"{names[process.info.address]} cannot reach {peer}: {why}.": None
            for process, peers in zip(self.processes, self._wait(calls, True), strict=True)
            for peer, why in peers.items()
        }
        self._wait([each.apply(network.stop_listening) for each in firsts], starting=True)
        if faults := list(pairs):
            if (more := len(faults) - _MOST_PAIRS_NAMED) > 0:
                faults[_MOST_PAIRS_NAMED:] = [f"{more} more pairs fail."]
            # A network that has worked for this run may well work again.
            raise (WorkerLostError if restarting else InputError)(
                "\n".join(faults) + "\nOpen all TCP ports between the nodes, or set "
                "cluster.interface to an interface that joins them."
            )


def _none_if_dead(call: RemoteCall) -> RemoteCall:
    """Wrap a call so that its result is None if its process dies."""
    future: Future[Any] = Future()

    def pass_on(own: Future[Any]) -> None:
        if isinstance(error := own.exception(), HybridRLError):
            future.set_exception(error)
        else:
            future.set_result(None if error else own.result())

    call.future.add_done_callback(pass_on)
    return RemoteCall(call.process, call.label, future)


def _in_order_of_gpus(processes: list[ActorHandle]) -> list[ActorHandle]:
    """Sort each node's processes by GPU, since GPUs with close numbers have the fastest links."""
    runs = itertools.groupby(processes, lambda process: process.info.address)
    return [each for _, run in runs for each in sorted(run, key=lambda p: p.info.gpu.zfill(4))]


def _leave_process_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()
