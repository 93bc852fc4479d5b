"""The devices that a run may use, found without starting CUDA in this process."""

import functools
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import psutil
import torch

from hybridrl.core.config.cluster import ClusterSettings
from hybridrl.core.errors import InputError, RunError
from hybridrl.core.units import GIB, ceil_div
from hybridrl.driver.planning.cards import card_named, card_of

DEVICES_ON_A_NODE = 8
"""Assumed when planning for GPUs that are absent."""

# CUDA can use about 14.6 GiB of a card that is sold as 16.
_NOMINAL_OVER_REPORTED = 1.125
_LIST_GPUS = """import json, torch
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([[gpu.total_memory, gpu.major, gpu.name] for gpu in gpus]))"""
_CHILD_TIMEOUT_S = 300
_DEVICE_FILES = Path("/dev")
_USE_THE_CPU = "To run on the CPU instead, set CUDA_VISIBLE_DEVICES to an empty string."


@dataclass(frozen=True)
class Hardware:
    kind: Literal["cuda", "cpu"]
    count: int
    """The devices used by default. CPU devices are processes, so a recipe may ask for more."""
    device_bytes: int
    """Of the smallest GPU. CPU devices share `host_bytes`, and ignore this."""
    bfloat16: bool
    host_bytes: int | None
    """Of all the nodes together. None leaves host memory unchecked, and is for GPUs only."""
    name: str = ""
    """Of the smallest GPU or of the processor, by which its measured rates are found."""
    node_devices: int = 0
    """A number of which each node's devices are a multiple. 0 stands for the usual nodes."""


def local_hardware() -> Hardware:
    host = host_memory()
    if gpus := _visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES")):
        (memory, _, name), capability = min(gpus), min(gpu[1] for gpu in gpus)
        return Hardware("cuda", len(gpus), memory, capability >= 8, host, name, len(gpus))
    return Hardware("cpu", 1, host, False, host, _processor_name())


def _processor_name() -> str:
    """Name the processor with what else decides its speed: its instructions, and the cores."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.M)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{model[1] if model else platform.machine()}, {instructions}, {cores} cores"


def hardware_for(cluster: ClusterSettings, present: Hardware) -> tuple[Hardware, bool]:
    """Return the devices that the recipe asks for, and whether they are absent."""
    count = cluster.devices or present.count
    if cluster.debug:
        count = 1
    card = card_named(cluster.card) if cluster.card else None
    if size := int(cluster.device_memory or (card.gib * GIB if card else 0)):
        large_enough = size <= _NOMINAL_OVER_REPORTED * present.device_bytes
        is_other = card and card_of(present.name) not in (card, None)
        if present.kind == "cuda" and count <= present.count and large_enough and not is_other:
            return replace(
                present, count=count, device_bytes=min(size, present.device_bytes)
            ), False
        if card and not cluster.device_memory:
            size -= int(card.hidden_gib * GIB)
        return Hardware("cuda", count, size, card.bfloat16 if card else True, None), True
    if present.kind == "cuda" and count > present.count:
        raise InputError(
            f"cluster.devices={count} is more than the {present.count} GPUs present. Use at most "
            f"{present.count}, or plan for absent GPUs by adding cluster.device_memory=80GiB, say."
        )
    return replace(present, count=count), False


def spans_nodes(size: int, devices: int) -> bool:
    """Tell whether a group of `size` must span two nodes, on so many absent GPUs."""
    return ceil_div(devices, DEVICES_ON_A_NODE) * (DEVICES_ON_A_NODE // size) < devices // size


def host_memory(root: Path = Path("/")) -> int:
    """Return the total and not what is free, so that a machine always gives the same plan."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):  # A parent's limit binds its children too.
            path = root / mount / folder / name
            if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
                yield int(limit)


def _visible_gpus(visible: str | None) -> list[tuple[int, int, str]]:
    if "MIG-" in (visible or ""):
        raise InputError(
            f"CUDA_VISIBLE_DEVICES names a MIG slice ({visible}). Name whole GPUs instead."
        )
    if torch.cuda.device_count():  # This asks NVML, which does not start CUDA.
        return _properties_of(visible)
    cards = any(_DEVICE_FILES.glob("nvidia[0-9]*"))
    if cards and not torch.version.cuda and visible not in ("", "-1"):
        raise RunError(
            f"There is a GPU, but PyTorch {torch.__version__} is built without CUDA. Install its "
            f"CUDA build. {_USE_THE_CPU}"
        )
    return []


@functools.cache
def _properties_of(visible: str | None) -> list[tuple[int, int, str]]:
    """Ask a child process for each `visible` GPU's memory, major compute capability and name."""
    try:
        return json_from_child("-c", _LIST_GPUS)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        cause = str(error.stderr or error).strip().splitlines()[-1]
        raise RunError(
            f"PyTorch, built for CUDA {torch.version.cuda}, cannot use the GPUs: {cause}\nUpgrade "
            f"the NVIDIA driver if it is older than that. {_USE_THE_CPU}"
        ) from None


def json_from_child(*arguments: str) -> Any:
    """Run Python so that CUDA starts there, and read its last line. Raises as `subprocess` does."""
    done = subprocess.run(
        [sys.executable, "-P", *arguments],
        capture_output=True,
        text=True,
        check=True,
        timeout=_CHILD_TIMEOUT_S,
        env={"CUDA_CACHE_DISABLE": "1", **os.environ},  # The driver keeps it in the home folder.
    )
    return json.loads(done.stdout.splitlines()[-1])
