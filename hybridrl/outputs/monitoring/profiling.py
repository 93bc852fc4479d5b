"""Measuring where a step's time and memory go, and recording a Perfetto trace of all processes.

Reward workers run some of these functions, so this module must load without PyTorch.
"""

import contextlib
import gzip
import json
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import psutil

_running: list[Any] = []
_clocks: WeakKeyDictionary[Any, "LayerClock"] = WeakKeyDictionary()


class Stopwatch:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()
        self._phases: dict[str, float] = defaultdict(float, generate=0.0, reshard=0.0, train=0.0)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        from torch.profiler import record_function

        start = time.perf_counter()
        with record_function(phase):
            yield
        self._phases[phase] += time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        times = {"step": time.perf_counter() - self._started, **self._phases}
        return {f"time/{name}": seconds for name, seconds in times.items()}


def memory_in_use() -> dict[str, int]:
    """Measure resident host memory, now and at its highest, and the GPU's since the last call."""
    now = psutil.Process().memory_info().rss
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    usage = {"host_bytes": now, "host_peak_bytes": max(now, peak)}
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        usage["device_peak_bytes"] = torch.cuda.max_memory_allocated()
        usage["device_reserved_peak_bytes"] = torch.cuda.max_memory_reserved()
        usage["allocation_retries"] = torch.cuda.memory_stats().get("num_alloc_retries", 0)
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
    return usage


def memory_metrics(processes: Iterable[tuple[str, dict[str, int]]]) -> dict[str, int]:
    """Give the most that one process of each kind holds, and under `all` the sum on the hosts."""
    metrics: Counter[str] = Counter()
    for process, usage in processes:
        for kind, size in usage.items():
            name = f"memory/{process.split()[0]}/{kind}"
            metrics[name] = max(size, metrics[name])
            if kind.startswith("host"):
                metrics[f"memory/all/{kind}"] += size
    return dict(metrics)


def start_recording() -> None:
    """Start the profiler in this process, unless it has no PyTorch, as in a reward worker."""
    if torch := sys.modules.get("torch"):
        kinds = torch.profiler.ProfilerActivity
        # Recording CUDA would open a context on the GPU in a process that has none.
        activities = [kinds.CPU, kinds.CUDA] if torch.cuda.is_initialized() else [kinds.CPU]
        # An engine has a thread of its own, and by default only the caller's is recorded.
        threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)  # noqa: SLF001
        _running.append(torch.profiler.profile(activities=activities, experimental_config=threads))
        _running[-1].start()


def stop_recording() -> bytes:
    """Return this process's events as compressed JSON, in microseconds since the epoch."""
    events = []
    if _running:
        profile = _running.pop()
        profile.stop()
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            profile.export_chrome_trace(file.name)
            trace = json.loads(Path(file.name).read_bytes(), strict=False)
        base = trace.get("baseTimeNanoseconds", 0) / 1000
        events = [{**e, "ts": e["ts"] + base} for e in trace["traceEvents"] if e["ph"] == "X"]
    return gzip.compress(json.dumps(events).encode(), 1)


def add_to_trace(path: Path, recordings: Sequence[tuple[str, bytes]]) -> None:
    """Add each named process's recording to the trace. Their order must not change."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if path.exists() else []
    for pid, (name, recording) in enumerate(recordings, 1):
        own = json.loads(gzip.decompress(recording))
        tracks = {track: n for n, track in enumerate({(e["pid"], e["tid"]) for e in own}, 1)}
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        events += [{**e, "pid": pid, "tid": tracks[e["pid"], e["tid"]]} for e in own]
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode(), 1))


class LayerClock:
    """Times how long one rank computes, apart from waiting for the others.

    An update takes all ranks equally long, since they meet in a collective before every layer. So
    the clock runs only inside each layer's forward pass, once its weights are gathered.
    """

    def __init__(self, layers: Sequence[Any], on_gpu: bool) -> None:
        import torch

        self._cuda, self._start = torch.cuda if on_gpu else None, None
        self._spans: list[tuple[Any, Any]] = []
        for layer in layers:
            # FSDP's own hooks come first on the way in, and last on the way out.
            layer.register_forward_pre_hook(self._enter)
            layer.register_forward_hook(self._leave, prepend=True)

    def take_seconds(self) -> float:
        spans, self._spans = self._spans, []
        if self._cuda:
            self._cuda.synchronize()
            return float(sum(start.elapsed_time(end) for start, end in spans) / 1000)
        return float(sum(end - start for start, end in spans))

    def _enter(self, *_: object) -> None:
        self._start = self._now()

    def _leave(self, *_: object) -> None:
        self._spans.append((self._start, self._now()))

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = self._cuda.Event(enable_timing=True)  # In the GPU's queue, so nothing waits.
        event.record()
        return event


def start_clock(worker: Any) -> str:
    """Start timing the layers on this rank, and return its host's name."""
    _clocks[worker] = LayerClock(worker.trainer.blocks(), worker.device_type == "cuda")
    return socket.gethostname()


def readings() -> tuple[dict[str, int], dict[int, float]]:
    """Return this process's memory, and the seconds in its layers by the rank that it has."""
    return memory_in_use(), {worker.rank: clock.take_seconds() for worker, clock in _clocks.items()}


def rank_metrics(seconds: Sequence[float]) -> dict[str, float]:
    *others, slowest = sorted(seconds)
    return {
        "ranks/slowest": seconds.index(slowest),
        "ranks/slowest_s": slowest,
        "ranks/others_s": statistics.median(others),
    }
