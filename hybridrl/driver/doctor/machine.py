"""Checks that start nothing. Each returns what it found, or raises RunError with the fix."""

import glob
import os
import shutil
import socket
from importlib import metadata

import psutil
from packaging.requirements import Requirement
from packaging.version import Version

from hybridrl.core.errors import RunError

_SHOWN = ("torch", "transformers", "ray", "flash-attn")
_SHARED_MEMORY_BYTES = 2**30
_REINSTALL = (
    "Install hybridrl[vllm] or hybridrl[sglang] in a new environment, or in a clone delete .venv "
    "and run scripts/setup."
)


def versions() -> str:
    from hybridrl.backends.selection import ENGINES, TRAINERS

    shown = *_SHOWN, *(each.package for each in TRAINERS.values() if each.package)
    engines = {
        x.package: version for x in ENGINES.values() if x.package and (version := x.version())
    }
    found = {name: version for name in shown if (version := _version_of(name))} | engines
    for package in ("hybridrl", *engines):
        for text in (metadata.requires(package) or []) if _version_of(package) else []:
            wanted = Requirement(text)
            if wanted.name not in found or (wanted.marker and not wanted.marker.evaluate()):
                continue
            if not wanted.specifier.contains(Version(found[wanted.name]).public, prereleases=True):
                raise RunError(
                    f"{package} needs {wanted.name}{wanted.specifier}, and {found[wanted.name]} is "
                    f"installed. {_REINSTALL}"
                )
    if "flash-attn" in found:
        from hybridrl.core.devices import flash_attn_error

        if error := flash_attn_error():
            raise RunError(
                f"flash-attn does not load ({error}). Build it again for this torch, or remove it."
            )
    absent = "" if engines else "; no vLLM or SGLang, so the slower transformers engine is used"
    return ", ".join(f"{name} {version}" for name, version in found.items()) + absent


def gpus() -> str:
    from hybridrl.backends.compiling import move_cuda_cache
    from hybridrl.backends.selection import ENGINES
    from hybridrl.core.devices import check_driver
    from hybridrl.driver.planning import local_hardware

    hardware = local_hardware()
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hardware.kind == "cuda":
        move_cuda_cache()
        check_driver()
        dtype = "bfloat16" if hardware.bfloat16 else "float16"
        found = f"{hardware.count} of {hardware.device_bytes / 2**30:.0f} GiB, computing in {dtype}"
        remarks = [engine.check_gpu_machine() for engine in ENGINES.values()]
        return "; ".join(filter(None, [found, *remarks]))
    if glob.glob("/dev/nvidia[0-9]*") and not hidden:
        raise RunError(
            f"There is a GPU, but this PyTorch does not see it. Check nvidia-smi. {_REINSTALL}"
        )
    return "none, so CPU processes serve as devices"


def shared_memory() -> str:
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    if free < _SHARED_MEMORY_BYTES:
        raise RunError(
            f"/dev/shm has {free / 2**20:.0f} MiB free, and Ray and NCCL need 1 GiB. "
            "In Docker, add --shm-size=8g."
        )
    return f"{free / 2**30:.0f} GiB free in /dev/shm"


def network() -> str:
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        named = os.environ.get(variable, "").lstrip("=")
        if named and named[0] != "^" and not any(x.startswith(tuple(named.split(","))) for x in up):
            raise RunError(f"{variable}={named} names no interface. Use one of {', '.join(up)}.")
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname(), timeout=5).close()
    except OSError as error:
        raise RunError(f"Loopback does not work ({error}). Run: ip link set lo up.") from None
    return f"loopback works; interfaces that are up: {', '.join(up)}"


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
