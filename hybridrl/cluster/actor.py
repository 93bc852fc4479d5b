"""Both ends of a remote call: the driver's `ActorHandle`, and the `WorkerActor` that runs it.

An actor is one process. It holds a worker of each role that shares its device. It must not import
PyTorch before its environment variables are set, unless a server that had them has forked it.
"""

import contextlib
import ctypes
import itertools
import math
import os
import pickle
import socket
import sys
import threading
import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import psutil

from hybridrl.cluster import logs, object_store
from hybridrl.cluster.network import name_of
from hybridrl.cluster.ray_compat import kv_delete, kv_get, kv_put
from hybridrl.cluster.worker import HEARTBEAT, ActivityCounter, Heartbeat, Phase, Worker
from hybridrl.core import plugins
from hybridrl.core.carrying import carrying
from hybridrl.core.collector import collect_rarely
from hybridrl.core.errors import DeviceMemoryError, HybridRLError, WorkerError, is_out_of_memory
from hybridrl.core.processes import WEIGHTS, die_with_parent, outlive_stop_signals, working_frame
from hybridrl.core.redaction import remember
from hybridrl.core.terminal import printable

HEARTBEAT_INTERVAL_S = 0.5
_POLL_S = 0.05
_HOLD_AFTER_SIGNAL_S = 3.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_Answer = bytes | tuple[bytes, list[Any]]
"""A call's pickled outcome and prints, and the references of any handles in it.

Ray passes plain bytes at a fraction of the cost of anything else.
"""


class ProcessInfo(NamedTuple):
    hostname: str = ""
    address: str = "127.0.0.1"
    gpu: str = ""
    pid: int = 0
    """It is 0 until a Ray actor has started."""
    cores: int = 1

    @property
    def node(self) -> str:
        return name_of(self.hostname, self.address)


class ActorStatus(NamedTuple):
    """What an actor's heartbeat thread last reported."""

    number: int
    progress: int
    activity: int
    phase: Phase
    stack: list[str]
    """The main thread's stack. It and the phase are only looked up while progress stands still."""
    printed: logs.Lines
    weights_read: float
    will_stop: bool
    """Whether it has learnt of a stop in time to leave the weights unchanged."""


@dataclass(frozen=True, eq=False)
class RemoteCall:
    process: "ActorHandle"
    label: str
    """Who runs it, such as `policy rank 1`."""
    future: Future[Any]
    made_s: float = field(default_factory=time.monotonic)


class ActorHandle:
    """Holds an actor in the driver itself, and runs its calls at once, so `breakpoint()` works."""

    name = label = "worker"
    key = ""
    """What names a Ray actor in the key-value store and in the object store."""
    info = ProcessInfo()
    bundle = 0
    """Its device's index in the placement group."""
    replaceable = False
    """Whether it can be restarted alone, so that its death fails only the calls to it."""
    restarting = False

    def __init__(self, stop: threading.Event) -> None:
        self._actor: Any = WorkerActor(Heartbeat(stop=stop))

    def submit(self, label: str, name: str, *args: Any, background: bool = False) -> RemoteCall:
        """Call the actor's method `name`. With `background`, do not block the driver's thread."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(getattr(self._actor, name)(*args))
            except Exception as error:
                future.set_exception(error)

        if background:
            threading.Thread(target=run, daemon=True).start()
        else:
            future.set_result(getattr(self._actor, name)(*args))
        return RemoteCall(self, label, future)

    def post(self, label: str, name: str, *args: Any) -> None:
        """Have a short call that waits for no peer run before the next one, which it may fail."""
        self.submit(label, name, *args)

    def apply(self, function: Callable[..., Any], *args: Any) -> RemoteCall:
        """Call a plain function in the actor's process."""
        return self.submit(self.label, "apply", function, *args)

    def ping(self) -> RemoteCall:
        """Make a call that ends once all earlier ones have, or fails if the process is dead."""
        return self.apply(bool)

    def status(self) -> ActorStatus | None:
        return None

    def kill(self) -> None:
        self._actor.close()


class RayHandle(ActorHandle):
    """Holds a Ray actor, which runs its calls one at a time, in the order made."""

    def __init__(
        self, name: str, placement: Any, bundle: int, gpu: bool, runtime_env: Any = None
    ) -> None:
        self.key = f"hybridrl/{uuid.uuid4().hex}"
        self.name = self.label = name
        self.bundle, self._placement, self._gpu = bundle, placement, gpu
        self._runtime_env = runtime_env
        self._setup: list[tuple[str, str, Any]] = []
        """The calls up to the one that created its first worker. A restart repeats them."""
        self._posted: deque[bytes] = deque()
        self._start()

    def _start(self) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._lines_shown = 0
        self._save_calls: list[Future[Any]] | None = None
        self._child: psutil.Process | None = None
        options = ray.remote(WorkerActor).options(
            num_cpus=0 if self._gpu else 0.01,
            num_gpus=0.01 if self._gpu else 0,
            enable_task_events=False,  # Only Ray's dashboard reads them.
            runtime_env=self._runtime_env,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, self.bundle),
        )
        self._actor = options.remote()

    def restart(self) -> list[RemoteCall]:
        """Replace the process with a new one, and create its first worker again."""
        self.restarting = True
        self.kill()
        self._start()
        calls = [self.submit(label, name, *args) for label, name, args in self._setup]
        started, created = calls[0].future, calls[-1].future
        started.add_done_callback(lambda f: None if f.exception() else self.set_info(f.result()))
        created.add_done_callback(lambda _: setattr(self, "restarting", False))
        return calls

    def set_info(self, info: ProcessInfo) -> None:
        self.info = info
        for child in psutil.Process().children(recursive=True):
            if child.pid == info.pid and info.hostname == socket.gethostname():
                self._child = child

    def submit(self, label: str, name: str, *args: Any, background: bool = False) -> RemoteCall:
        self.label = label
        if not self._setup or self._setup[-1][1] != "create":
            self._setup.append((label, name, args))
        # Our own pickle: it carries a user's classes by value, and fails inside `WorkerActor.run`.
        with carrying([]) as references:
            own, posted = plugins.dumps((name, args)), []
        with contextlib.suppress(IndexError):
            while True:
                posted.append(self._posted.popleft())
        payload = pickle.dumps((label, [*posted, own]))
        future: Future[Any] = Future()

        def unpack(raw: Future[Any]) -> None:
            try:
                answer = raw.result()
                pickled, returned = (answer, []) if isinstance(answer, bytes) else answer
                outcome, printed = pickle.loads(pickled)
                self._show(printed)
                with carrying(returned):
                    error, value = pickle.loads(outcome)
            except Exception as failure:
                error = failure
            with contextlib.suppress(InvalidStateError):  # The watchdog has given it up.
                future.set_exception(error) if error else future.set_result(value)

        self._send(payload, references).add_done_callback(unpack)
        return RemoteCall(self, label, future)

    def post(self, label: str, name: str, *args: Any) -> None:
        """Send it with the next call, since a message of its own would cost the driver far more."""
        self._posted.append(plugins.dumps((name, args)))

    def _send(self, payload: bytes, references: list[Any]) -> Future[Any]:
        if self._save_calls is None:
            return self._actor.run.remote(payload, *[references] * bool(references)).future()
        kv_put(f"{self.key}/save/{len(self._save_calls)}", payload)
        self._save_calls.append(Future())
        return self._save_calls[-1]

    def use_save_thread(self, ping: RemoteCall) -> None:
        """Send all further calls to a second thread, since the main one has not answered `ping`.

        They go through Ray's key-value store. If an actor had a second thread of Ray's own, Ray
        would run none of its calls in the main thread.
        """
        self._save_calls, self._ping = [], ping.future

    def poll_save_thread(self) -> None:
        for number, raw in enumerate(self._save_calls or ()):
            if raw.done():
                continue
            if answer := kv_get(f"{self.key}/save/{number}/answer"):
                raw.set_result(pickle.loads(answer))
            elif self._ping.done() and (death := self._ping.exception()):
                raw.set_exception(death)

    def dump_stack(self) -> list[str]:
        """Get the stack by a signal, which works only for a descendant of this process."""
        return logs.dumped_stack(self.info.pid) if self._child else []

    def status(self) -> ActorStatus | None:
        if not (stored := kv_get(self.key)):
            return None
        status: ActorStatus = pickle.loads(stored)
        self._show(status.printed)
        return status

    def _show(self, printed: logs.Lines) -> None:
        """Print each line once. It comes with its call's result, and before that in a status."""
        for number, line in printed:
            if number > self._lines_shown:
                self._lines_shown = number
                with contextlib.suppress(OSError):
                    print(printable(line), file=sys.stderr)

    def kill(self) -> None:
        import ray

        ray.kill(self._actor)
        if self._child:  # Ray only asks it to exit, which a stopped process cannot do.
            with contextlib.suppress(psutil.NoSuchProcess):
                self._child.kill()
        kv_delete(self.key)


class WorkerActor:
    """Holds one process's workers, runs the driver's calls on them, and sends heartbeats."""

    def __init__(self, heartbeat: Heartbeat | None = None) -> None:
        self._workers: dict[str, Worker | BaseException] = {}
        self._heartbeat = heartbeat or HEARTBEAT
        self._label = "worker"
        self._printed = logs.CapturedPrints(lambda: self._label)
        self._signalled_s = -math.inf

    def run(self, payload: bytes, references: list[Any] | None = None) -> _Answer:
        """Run pickled calls to other methods. Return the last result or the error, and prints."""
        with WEIGHTS:  # No call starts once the save thread has.
            self._heartbeat.moving = False
        answer = self._run(payload, references or [])
        # A signal to every process also kills the programs that a reward runs. Their results
        # must not reach a driver that has yet to learn of the stop, and would train on them.
        while time.monotonic() - self._signalled_s < _HOLD_AFTER_SIGNAL_S and not self._stopping():
            time.sleep(_POLL_S)
        return answer

    def _run(self, payload: bytes, references: list[Any]) -> _Answer:
        returned: list[Any] = []
        try:
            self._label, calls = pickle.loads(payload)
            for call in calls:
                with carrying(references):
                    name, arguments = pickle.loads(call)
                result = getattr(self, name)(*arguments)
            with carrying(returned):
                outcome = cloudpickle.dumps((None, result))
        except Exception as error:
            traceback.print_exc()
            outcome = pickle.dumps((error_for_driver(error, self._label), None))
        self._heartbeat.note_progress()  # For the calls that are queued behind this one.
        answer = pickle.dumps((outcome, self._printed.take()))
        return (answer, returned) if returned else answer

    def call(
        self, role: str, method: str | Callable[..., Any], args: Any, kwargs: Any, may_stop: bool
    ) -> Any:
        """Call a worker's method by name, or a function that takes the worker."""
        if isinstance(worker := self._workers[role], BaseException):
            raise worker
        self._heartbeat.may_stop, self._heartbeat.sharded = may_stop, worker.uses_parallel_dims
        with _profiled(f"{role}.{method if isinstance(method, str) else method.__name__}"):
            if isinstance(method, str):
                return getattr(worker, method)(*args, **kwargs)
            return method(worker, *args, **kwargs)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def create(
        self, role: str, kind: type[Worker], attributes: dict[str, Any], args: Any, kwargs: Any
    ) -> None:
        """Build a worker. If that fails, every later call to it raises the same error."""
        worker, self._heartbeat.sharded = kind.__new__(kind), kind.uses_parallel_dims
        vars(worker).update(attributes, heartbeat=self._heartbeat)
        try:
            kind.__init__(worker, *args, **kwargs)
        except Exception as error:
            self._workers[role] = error
            raise
        self._workers[role] = worker

    def set_up(
        self, key: str, stop_key: str, log_file: Path | None, path: list[str], secrets: list[str]
    ) -> ProcessInfo:
        """Take over this Ray process's signals and output, and start its heartbeat."""
        import ray

        die_with_parent()
        self._key, self._stop_key = key, stop_key
        object_store.use_as(key)
        outlive_stop_signals(lambda *_: setattr(self, "_signalled_s", time.monotonic()))
        collect_rarely()
        sys.stdout = self._printed
        sys.path += [entry for entry in path if entry not in sys.path]
        for secret in secrets:
            remember(secret)
        logs.redirect_output(log_file)
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        gpus = ",".join(str(gpu) for gpu in ray.get_gpu_ids())
        address, cores = ray.util.get_node_ip_address(), len(os.sched_getaffinity(0))
        return ProcessInfo(socket.gethostname(), address, gpus, os.getpid(), cores)

    def set_environment(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        # By default glibc returns each large tensor to the kernel, and faults it in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28)

    def close(self) -> None:
        while self._workers:
            if isinstance(worker := self._workers.popitem()[1], Worker):
                worker.close()

    def _send_heartbeats(self) -> None:
        heartbeat, activity, progress = self._heartbeat, ActivityCounter(), -1
        save_thread = threading.Thread(target=self._serve_last_save, daemon=True)
        for number in itertools.count():
            # Read before `moving`, so that an update that is not yet moving is sure to see it.
            stopping = self._stopping()
            if stopping and not save_thread.ident and kv_get(f"{self._key}/save/0"):
                save_thread.start()
            stalled, progress = heartbeat.progress == progress, heartbeat.progress
            phase, stack = _inspect_main_thread(heartbeat) if stalled else (Phase.WORKING, [])
            status = ActorStatus(
                number,
                progress,
                activity.count(progress),
                phase,
                stack,
                list(self._printed.lines),
                heartbeat.weights_read,
                will_stop=stopping and not heartbeat.moving,
            )
            kv_put(self._key, pickle.dumps(status))
            logs.trim_log()
            time.sleep(HEARTBEAT_INTERVAL_S / 5 if stopping else HEARTBEAT_INTERVAL_S)

    def _stopping(self) -> bool:
        if not self._heartbeat.stop.is_set() and kv_get(self._stop_key):
            self._heartbeat.stop.set()
        return self._heartbeat.stop.is_set()

    def _serve_last_save(self) -> None:
        """Run the calls of a last save while the main thread is stuck, or busy for long."""
        with WEIGHTS:  # It is never released, so the main thread can change no more weights.
            for number in itertools.count():
                while not (payload := kv_get(f"{self._key}/save/{number}")):
                    time.sleep(_POLL_S)
                kv_put(f"{self._key}/save/{number}/answer", pickle.dumps(self._run(payload, [])))


def error_for_driver(error: Exception, label: str) -> HybridRLError:
    """Turn any error into one that can be pickled, with the role, the rank and the traceback."""
    if isinstance(error, HybridRLError) and type(error).__module__ == HybridRLError.__module__:
        return error
    where = f"{label} on {socket.gethostname()}"
    failure: DeviceMemoryError | WorkerError
    if is_out_of_memory(error):
        failure = DeviceMemoryError(f"{where} ran out of device memory: {error!s:.300}")
    else:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename == __file__:
            trace = trace.tb_next
        lines = traceback.format_exception(type(error), error, trace)
        failure = WorkerError(f"{where} raised:\n{''.join(lines).rstrip()}")
    failure.role = label.partition(" ")[0]
    return failure


def _inspect_main_thread(heartbeat: Heartbeat) -> tuple[Phase, list[str]]:
    """Return its phase and stack. The frame must not outlive this, since it holds tensors."""
    frame = working_frame(threading.main_thread())
    return (heartbeat.phase(frame), traceback.format_stack(frame)) if frame else (Phase.WORKING, [])


def _profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """Name the call in a profile, in processes that have imported PyTorch."""
    profiler = sys.modules.get("torch.profiler")
    return profiler.record_function(name) if profiler else contextlib.nullcontext()
