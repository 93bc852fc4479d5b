"""Measuring the rates of the device at hand, in a process of its own.

`python -m hybridrl.driver.doctor.calibration` prints them as JSON.
"""

import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from hybridrl.backends.training.matmul import matmul
from hybridrl.core.devices import synchronize
from hybridrl.core.units import MIB

_ROUNDS = 7
_TRIAL_S = 0.08
_SMALL_LAYERS = 32

Trial = tuple[float, Callable[[], object]]
"""An amount of work, and a function that does it."""


def measure(device: torch.device) -> dict[str, float]:
    """Return fields of `Speeds`. Trials take turns, so a busy moment spoils one sample of each."""
    trials = _trials(device)
    samples: dict[str, list[float]] = {name: [] for name in trials}
    with torch.no_grad():
        for _ in range(1 + _ROUNDS):
            for name, (amount, work) in trials.items():
                samples[name].append(amount / _seconds(work, device))
    return {name: statistics.median(rates[1:]) for name, rates in samples.items()}


def _trials(device: torch.device) -> dict[str, Trial]:
    on_gpu = device.type == "cuda"
    is_old = on_gpu and torch.cuda.get_device_capability(device)[0] < 8

    def product(size: int, dtype: torch.dtype) -> Trial:
        matrix = torch.randn(size, size, device=device).to(dtype)  # Zeros would draw less power.
        return 2 * size**3, lambda: matmul(matrix, matrix)

    source = torch.ones(256 * MIB, dtype=torch.uint8, device=device).view(torch.float32)
    target = torch.empty_like(source)
    small = nn.Sequential(*(nn.Linear(8, 8) for _ in range(_SMALL_LAYERS))).to(device)
    row = torch.ones(1, 8, device=device)
    trials: dict[str, Trial] = {
        "half_flops": product(8192 if on_gpu else 512, torch.float16 if is_old else torch.bfloat16),
        "float32_flops": product(4096 if on_gpu else 1024, torch.float32),
        "memory": (2 * source.nbytes, lambda: torch.neg(source, out=target)),
        "calls": (_SMALL_LAYERS, lambda: small(row)),
    }
    if on_gpu:
        pinned = torch.empty_like(source, device="cpu").pin_memory()
        trials["host"] = source.nbytes, lambda: pinned.copy_(source, non_blocking=True)
    if on_gpu and torch.cuda.device_count() > 1:
        peer = torch.empty_like(source, device="cuda:1")
        trials["node"] = source.nbytes, lambda: synchronize(peer.copy_(source).device)
    return trials


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _TRIAL_S or not count:
        work()
        synchronize(device)
        count += 1
    return elapsed / count


if __name__ == "__main__":
    print(json.dumps(measure(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))))
