"""The process in which workers live. Roles that share a device share one."""

import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from hybridrl.controller.network import name_of
from hybridrl.controller.rendezvous import Rendezvous
from hybridrl.controller.worker import Pulse, Worker
from hybridrl.errors import DeviceMemoryError, HybridRLError, WorkerError, is_out_of_memory
from hybridrl.processes import die_with_parent

BEAT_S = 0.5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Place(NamedTuple):
    hostname: str
    address: str
    gpu: str
    pid: int
    cores: int

    @property
    def node(self) -> str:
        return name_of(self.hostname, self.address)


class Beat(NamedTuple):
    number: int
    progress: tuple[int, int]
    stack: list[str]
    printed: list[tuple[int, str]]
    weights_read: float


class Host:
    def __init__(self) -> None:
        self._workers: dict[str, Worker | BaseException] = {}
        self._pulse = Pulse()
        self._label = "worker"
        self._printed = _Printed(lambda: self._label)

    def run(self, payload: bytes) -> tuple[bytes, list[tuple[int, str]]]:
        """The one entry point. Errors come back as values, with their traceback as text."""
        try:
            self._label, name, arguments = pickle.loads(payload)
            outcome = cloudpickle.dumps((None, getattr(self, name)(*pickle.loads(arguments))))
        except Exception as error:
            traceback.print_exc()
            outcome = pickle.dumps((self._portable(error), None))
        self._pulse.progress += 1
        return outcome, self._printed.take()

    def adopt(self, key: str, stop_key: str, log_file: str | None, path: list[str]) -> Place:
        """Take charge of this Ray process. Called first."""
        import ray

        die_with_parent()
        gc.set_threshold(50_000)  # At the default, collections take a fifth of PyTorch's import.
        sys.stdout = self._printed
        sys.path += [entry for entry in path if entry not in sys.path]
        if log_file:
            with contextlib.suppress(OSError):  # Not on this node: Ray's own log takes it.
                self._redirect_output(Path(log_file))
        threading.Thread(target=self._beat, args=(key, stop_key), daemon=True).start()
        gpus = ",".join(str(gpu) for gpu in ray.get_gpu_ids())
        address, cores = ray.util.get_node_ip_address(), len(os.sched_getaffinity(0))
        return Place(socket.gethostname(), address, gpus, os.getpid(), cores)

    def set_environment(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        # By default glibc returns each large tensor to the kernel, and faults it in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28)

    def join(self, where: Rendezvous, rank: int, size: int, cuda: bool, timeout_s: float) -> None:
        import torch
        import torch.distributed as dist

        from hybridrl.devices import check_driver

        store, timeout = where.store(rank, size, timeout_s), timedelta(seconds=timeout_s)
        if cuda:
            check_driver()
            torch.cuda.set_device(0)
        # gloo beside NCCL carries counts and flags without waiting for the GPU's queue.
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)

    def create(
        self, role: str, kind: type[Worker], attributes: dict[str, Any], args: Any, kwargs: Any
    ) -> None:
        worker = kind.__new__(kind)
        vars(worker).update(attributes, _pulse=self._pulse)
        try:
            kind.__init__(worker, *args, **kwargs)
        except Exception as error:
            self._workers[role] = error
            raise
        self._workers[role] = worker

    def call(self, role: str, method: str | Callable[..., Any], args: Any, kwargs: Any) -> Any:
        worker = self._workers[role]
        if isinstance(worker, BaseException):
            raise worker
        with _traced(f"{role}.{method if isinstance(method, str) else method.__name__}"):
            if isinstance(method, str):
                return getattr(worker, method)(*args, **kwargs)
            return method(worker, *args, **kwargs)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def close(self) -> None:
        while self._workers:
            if isinstance(worker := self._workers.popitem()[1], Worker):
                worker.close()

    def _portable(self, error: Exception) -> HybridRLError:
        if type(error).__module__ == HybridRLError.__module__:
            assert isinstance(error, HybridRLError)
            return error
        where = f"{self._label} on {socket.gethostname()}"
        failure: DeviceMemoryError | WorkerError
        if is_out_of_memory(error):
            failure = DeviceMemoryError(f"{where} ran out of device memory: {error!s:.300}")
        else:
            frames = traceback.extract_tb(error.__traceback__)
            own = sum(frame.filename == __file__ for frame in frames[:3])
            lines = traceback.format_exception(type(error), error, _skip(error.__traceback__, own))
            failure = WorkerError(f"{where} raised:\n{''.join(lines).rstrip()}")
        failure.role = self._label.partition(" ")[0]
        return failure

    def _redirect_output(self, path: Path) -> None:
        """Libraries' chatter goes to a file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        faulthandler.enable(sys.stderr)

    def _beat(self, key: str, stop_key: str) -> None:
        from ray.experimental import internal_kv

        main, last, number = threading.main_thread().ident or 0, (-1, -1), 0
        while True:
            # A log that grows counts as progress, as when vLLM compiles.
            progress = (self._pulse.progress, os.fstat(2).st_size)
            stack = traceback.format_stack(sys._current_frames()[main]) if progress == last else []
            last, number = progress, number + 1
            beat = Beat(
                number, progress, stack, list(self._printed.lines), self._pulse.weights_read
            )
            internal_kv._internal_kv_put(key, pickle.dumps(beat))
            self._pulse.stop_requested = internal_kv._internal_kv_exists(stop_key)
            time.sleep(BEAT_S)


def _skip(trace: Any, frames: int) -> Any:
    for _ in range(frames):
        trace = trace.tb_next
    return trace


def _traced(name: str) -> contextlib.AbstractContextManager[Any]:
    """Names the call in a profile, in processes that have PyTorch."""
    profiler = sys.modules.get("torch.profiler")
    return profiler.record_function(name) if profiler else contextlib.nullcontext()


class _Printed(io.TextIOBase):
    """Keeps what Python prints, as numbered lines that name the role and rank, for the driver."""

    encoding = "utf-8"

    def __init__(self, label: Callable[[], str]) -> None:
        self.lines: deque[tuple[int, str]] = deque(maxlen=1000)
        self._label, self._rest, self._count = label, "", 0

    def write(self, text: str) -> int:
        *whole, self._rest = (self._rest + text).split("\n")
        for line in whole:
            self._count += 1
            self.lines.append((self._count, f"[{self._label()}] {line}"))
        return len(text)

    def fileno(self) -> int:
        return 1

    def take(self) -> list[tuple[int, str]]:
        return [self.lines.popleft() for _ in range(len(self.lines))]
