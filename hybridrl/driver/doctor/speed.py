"""Measuring this machine's device, and keeping its rates for the plan."""

import subprocess

import psutil

from hybridrl.core.errors import RunError
from hybridrl.driver.planning import local_hardware
from hybridrl.driver.planning.hardware import json_from_child
from hybridrl.driver.planning.speeds import CALIBRATION_VARIABLE, calibration_file, keep_calibration

_BUSY_PERCENT = 25


def calibrate() -> str:
    """Measure in a child process, so that this one does not start CUDA."""
    hardware, is_busy = local_hardware(), psutil.cpu_percent(0.3) > _BUSY_PERCENT
    try:
        rates = json_from_child("-m", "hybridrl.driver.doctor.calibration")
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        cause = str(error.stderr or error).strip().splitlines()[-1]
        raise RunError(f"A matmul or a copy failed: {cause}") from None
    flops = rates["half_flops" if hardware.kind == "cuda" else "float32_flops"]
    found = f"{flops / 1e12:.3g} TFLOP/s and {rates['memory'] / 1e9:.0f} GB/s ({hardware.name})"
    found += " on a busy machine, so measure again when it is idle" * is_busy
    try:
        return f"{found}, kept for the plan in {keep_calibration(hardware.name, rates)}"
    except OSError as error:
        return (
            f"{found}, not kept, since {calibration_file()} cannot be written ({error.strerror}). "
            f"Name another file in {CALIBRATION_VARIABLE}"
        )
