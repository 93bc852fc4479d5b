"""Runs inside a stage's pytest, and tells the runner of each test as it starts and ends."""

import json
import os
from typing import Any

EVENTS = "GPU_CHECK_EVENTS"
"""The variable that names the file, which gets a line of JSON for each event."""
_MESSAGE_CHARACTERS = 12_000


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(nodeid, status="running")


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _report(report, seconds=round(report.duration, 1))


def pytest_collectreport(report: Any) -> None:
    if not report.passed:
        _report(report)


def _report(report: Any, **fields: object) -> None:
    if report.skipped:
        fields["message"] = report.longrepr[2].removeprefix("Skipped: ")
    elif report.failed:
        fields["message"] = report.longreprtext[-_MESSAGE_CHARACTERS:]
    if figures := dict(getattr(report, "user_properties", ())):
        fields["figures"] = figures
    _write(report.nodeid, status=report.outcome, **fields)


def _write(nodeid: str, **fields: object) -> None:
    with open(os.environ[EVENTS], "a") as file:
        file.write(json.dumps([nodeid.partition("::")[2] or nodeid, fields], default=str) + "\n")
