"""Devices, reserved together, with a process on each."""

import contextlib
import copy
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from hybridrl.controller.pending import Pending
from hybridrl.controller.process import Call, Process, RayProcess
from hybridrl.controller.session import ray_session
from hybridrl.controller.watchdog import START_TIMEOUT_S, Watchdog
from hybridrl.errors import HybridRLError, InputError, WorkerLostError

T = TypeVar("T")

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class ResourcePool:
    """Worker groups that are made on one pool share its devices, and a process on each.

    Use it in a `with` block. If this process is not connected to Ray, a private one runs for as
    long as the block. With `debug`, one device's workers live in this process and Ray is not used.
    """

    def __init__(
        self,
        devices: int,
        device_type: str = "cpu",
        *,
        timeout_s: float = 600.0,
        log_dir: Path | None = None,
        debug: bool = False,
        stop: threading.Event | None = None,
        _restarting: bool = False,
    ) -> None:
        self.device_type = device_type
        self._log_dir, self._debug = log_dir, debug
        self._watchdog = Watchdog(None if debug else timeout_s, stop or threading.Event())
        self._exit = contextlib.ExitStack()
        self._joins: list[Call] | None = None
        self._roles: Counter[str] = Counter()
        try:
            if not debug:
                self._exit.enter_context(ray_session(cpus=devices if device_type == "cpu" else 1))
                self._reserve(devices, _restarting)
            else:
                self._exit.callback(_leave_process_group)
            started = self._start(range(devices), "trainer")
            # Neighbours in the pool are neighbours in a node, as tensor parallelism needs.
            self._processes = sorted(started, key=lambda p: (p.place.address, p.place.gpu.zfill(4)))
            self._devices_on = Counter(process.place.address for process in started)
            for process in self._processes:
                self._configure(process, [process])
            if debug:  # At once, or an engine in this process would start a world of its own.
                self._join()
        except BaseException:
            self._exit.close()
            raise

    def __len__(self) -> int:
        return len(self._processes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._exit, contextlib.suppress(HybridRLError):
            if kind is None:
                calls = [each.submit(each.label, "close") for each in self._watchdog.processes]
                self._watchdog.wait(calls)

    def split(self, *sizes: int) -> list[Self]:
        """Pools of neighbouring devices, each with a `torch.distributed` world of its own."""
        if sizes == (len(self),):
            return [self]
        assert self._joins is None, "Split a pool before any group is made on it."
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        return [self._view(self._processes[a : a + n]) for a, n in zip(starts, sizes, strict=True)]

    def own_processes(self, name: str, devices_each: int = 1) -> Self:
        """A new process for every `devices_each` devices, outside `torch.distributed`."""
        starts = range(0, len(self) - devices_each + 1, devices_each)
        spans = [self._processes[start : start + devices_each] for start in starts]
        if any(len({each.place.address for each in span}) > 1 for span in spans):
            raise InputError(
                f"A {name} of {devices_each} devices would span two nodes. Use a size that divides "
                f"each node's devices ({', '.join(map(str, self._devices_on.values()))})."
            )
        return self._beside(name, spans)

    def one_process_per_node(self, name: str) -> Self:
        firsts = {each.place.address: each for each in reversed(self._processes)}
        return self._beside(name, [[each] for each in firsts.values()])

    def everywhere(self, function: Callable[[], T]) -> Pending[list[tuple[str, T]]]:
        """Call a plain function in every process of this pool and its views, other than this one.

        Each result comes with its process's name, such as `generator 0`.
        """
        processes = [each for each in self._watchdog.processes if isinstance(each, RayProcess)]
        calls = [process.submit(process.label, "apply", function) for process in processes]
        names = [process.name for process in processes]
        return self._pending(calls).then(lambda results: list(zip(names, results, strict=True)))

    def _pending(self, calls: Sequence[Call], starting: bool = False) -> Pending[list[Any]]:
        return Pending(calls, self._watchdog, lambda: [c.future.result() for c in calls], starting)

    def _join(self) -> list[Call]:
        if self._joins is None:
            first, size = self._processes[0], len(self)
            one_node = len({process.place.address for process in self._processes}) == 1
            opened = first.submit("rank 0", "open_rendezvous", first.place.address, one_node)
            (where,) = self._pending([opened], starting=True).result()
            # Later than the driver's own deadline, whose report says more.
            timeout_s = 2 * max(self._watchdog.timeout_s or 0, START_TIMEOUT_S)
            cuda = self.device_type == "cuda"
            self._joins = [
                process.submit(f"rank {rank}", "join", where, rank, size, cuda, timeout_s)
                for rank, process in enumerate(self._processes)
            ]
        return self._joins

    def _view(self, processes: list[Process]) -> Self:
        view = copy.copy(self)
        view._processes = processes
        return view

    def _beside(self, name: str, spans: list[list[Process]]) -> Self:
        view = self._view(self._start([getattr(span[0], "bundle", 0) for span in spans], name))
        view._joins = []
        for process, span in zip(view._processes, spans, strict=True):
            self._configure(process, span)
        return view

    def _reserve(self, devices: int, restarting: bool) -> None:
        """After a node was lost, its replacement gets `timeout_s` to join."""
        import ray

        resource = "GPU" if self.device_type == "cuda" else "CPU"
        present = int(ray.cluster_resources().get(resource, 0))
        if devices > present and not restarting:
            raise InputError(
                f"cluster.devices={devices}, but the Ray cluster has {present} {resource}s. "
                "Ask for fewer, or add nodes."
            )
        self._placement = ray.util.placement_group([{resource: 1}] * devices, "PACK")
        self._exit.callback(ray.util.remove_placement_group, self._placement)
        timeout_s = self._watchdog.timeout_s or 0
        if not self._placement.wait(timeout_s if restarting else min(60, timeout_s)):
            free = int(ray.available_resources().get(resource, 0))
            raise WorkerLostError(
                f"This run needs {devices} {resource}s, and only {free} of the cluster's {present} "
                "are free. Wait for the other jobs, or lower cluster.devices."
            )

    def _start(self, bundles: Sequence[int], name: str) -> list[Process]:
        if self._debug:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            process = Process()
            self._exit.callback(process.kill)
            self._watchdog.processes.append(process)
            return [process]
        gpu = self.device_type == "cuda"
        processes = [
            RayProcess(f"{name} {index}", self._placement, bundle, gpu)
            for index, bundle in enumerate(bundles)
        ]
        calls = []
        for index, process in enumerate(processes):
            self._exit.callback(process.kill)
            log = str(self._log_dir / f"{name}-{index}.log") if self._log_dir else None
            keys = process.key, self._watchdog.stop_key
            calls.append(process.submit(process.name, "adopt", *keys, log, sys.path))
        self._watchdog.processes += processes
        for process, place in zip(processes, self._pending(calls, True).result(), strict=True):
            process.settle(place)
        return list(processes)

    def _configure(self, process: Process, devices: list[Process]) -> None:
        if self._debug:
            return
        # Roles take turns on a device, so each may use all of that device's share of the cores.
        threads = max(1, process.place.cores // self._devices_on[process.place.address])
        if self.device_type == "cuda" and process is not devices[0]:
            threads = 1  # Beside a GPU's trainer, more would only spin.
        variables = {
            "OMP_NUM_THREADS": str(threads),
            "CUDA_VISIBLE_DEVICES": ",".join(d.place.gpu for d in devices if d.place.gpu),
            "TOKENIZERS_PARALLELISM": "false",
            "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for large tensors, which then fault less.
        }
        if len(self._devices_on) == 1:
            variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        for name in ALLOCATOR_VARIABLES:
            if name in os.environ:
                variables[name] = without_expandable_segments(os.environ[name])
        process.submit(process.label, "set_environment", variables)


def _leave_process_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def without_expandable_segments(setting: str) -> str:
    """They break vLLM's sleep, and CUDA IPC in an unprivileged container."""
    return re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", setting)
