"""The rates that a device reaches: measured by `hybridrl doctor`, or else from the table."""

import json
import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hybridrl.driver.planning.cards import Card, as_linked, card_named, card_of, card_with_memory
from hybridrl.driver.planning.hardware import Hardware

CALIBRATION_VARIABLE = "HYBRIDRL_CALIBRATION"
_MEASURED = ("half_flops", "float32_flops", "memory", "calls", "host", "node")
# The shares of a published peak that a large matmul, a plain copy and a collective usually reach.
_OF_FLOPS, _OF_MEMORY, _OF_A_LINK = 0.7, 0.85, 0.75


@dataclass(frozen=True)
class Speeds:
    """One device's rates in a second. All but the first two and `calls` are in bytes."""

    half_flops: float
    float32_flops: float
    memory: float
    node: float
    network: float
    host: float
    calls: float
    """Calls of a module that has next to no work, which is the unit of every overhead."""
    basis: Literal["calibrated", "card", "guess"]
    name: str


_USUAL_CPU = Speeds(1e11, 2e11, 3e10, 1.5e9, 1e9, 1e10, 2e5, "guess", "CPU")


def speeds_for(hardware: Hardware, card: str | None) -> Speeds:
    """Prefer what was measured on such a device to the table, and the table to a guess."""
    known = calibrations()
    measured, names = known.get(hardware.name), f"{card or ''} {hardware.name}"
    if hardware.kind == "cpu":
        speeds = _USUAL_CPU
    elif found := card_named(card) if card else card_of(hardware.name):
        speeds = _published(as_linked(found, names))
        measured = measured or next((x for n, x in known.items() if card_of(n) == found), None)
    else:
        alike = as_linked(card_with_memory(hardware.device_bytes), names)
        speeds = replace(_published(alike), basis="guess")
    if measured:
        name = hardware.name or speeds.name
        speeds = replace(speeds, **measured, basis="calibrated", name=name)
    return speeds


def _published(card: Card) -> Speeds:
    return Speeds(
        half_flops=1e12 * card.half_tflops * _OF_FLOPS,
        float32_flops=1e12 * card.float32_tflops * _OF_FLOPS,
        memory=1e9 * card.memory_gb_per_s * _OF_MEMORY,
        node=1e9 * card.node_gb_per_s * _OF_A_LINK,
        network=1e9 * card.network_gb_per_s * _OF_A_LINK,
        host=1e9 * card.host_gb_per_s * _OF_A_LINK,
        calls=1e5,
        basis="card",
        name=card.name,
    )


def calibration_file() -> Path:
    """Name a file in the Python environment, unless the user has named another place."""
    if named := os.environ.get(CALIBRATION_VARIABLE):
        return Path(named).expanduser()
    cache = os.environ.get("XDG_CACHE_HOME") or f"{sys.prefix}/.cache"
    return Path(cache, "hybridrl", "calibration.json")


def calibrations() -> dict[str, dict[str, float]]:
    """Read the measured rates by device name. What is damaged counts as never measured."""
    try:
        return {
            name: {key: float(rates[key]) for key in _MEASURED if key in rates}
            for name, rates in json.loads(calibration_file().read_text()).items()
            if all(0 < rate < math.inf for rate in rates.values())
        }
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def keep_calibration(device_name: str, rates: Mapping[str, float]) -> Path:
    """Add a device to the file, which machines of several kinds may share. Raises OSError."""
    path = calibration_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}")
    unfinished.write_text(json.dumps(calibrations() | {device_name: dict(rates)}, indent=1))
    return unfinished.replace(path)
