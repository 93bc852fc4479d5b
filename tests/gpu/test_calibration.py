"""Measuring the device for the plan, as `hybridrl doctor` does. A rehearsal keeps nothing."""

import os

import pytest

from hybridrl.driver.doctor.speed import calibrate
from hybridrl.driver.planning import local_hardware, speeds
from tests.gpu.device import ON_GPU

pytestmark = pytest.mark.gpu


def test_the_rates_that_the_plan_prefers_to_its_table(tmp_path, monkeypatch, record_property):
    with monkeypatch.context() as unmeasured:
        unmeasured.setattr(speeds, "calibrations", dict)
        published = speeds.speeds_for(local_hardware(), None)
    if not ON_GPU:
        monkeypatch.setenv(speeds.CALIBRATION_VARIABLE, str(tmp_path / "calibration.json"))
    elif str(speeds.calibration_file()).startswith(os.devnull):  # As conftest.py has it.
        monkeypatch.delenv(speeds.CALIBRATION_VARIABLE)
    record_property("found", calibrate())
    record_property("calibration", speeds.calibrations())
    measured = speeds.speeds_for(local_hardware(), None)
    assert measured.basis == "calibrated"
    if published.basis == "card":  # Its rates are 70% and 85% of the peaks.
        assert measured.half_flops < 2 * published.half_flops
        assert measured.memory < 2 * published.memory
