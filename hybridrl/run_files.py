"""The names in a run's folder, which every later release must keep, and writing a file whole."""

import threading
from collections.abc import Iterable
from pathlib import Path

RECIPE = "recipe.yaml"
GIVEN_RECIPE = "recipe.given.yaml"
METRICS = "metrics.jsonl"
PLAN = "plan.json"
REPORT = "report.html"
TRACE = "trace.json.gz"
TRACKER_ID = "tracker_id"

CHECKPOINTS = "checkpoints"
DATA = "data"
EVALS = "evals"
EXPORTS = "exports"
LOGS = "logs"
MANUAL_EVALS = "manual_evals"
MODEL = "model"
ROLLOUTS = "rollouts"

SUMMARY = "summary.json"
"""In the folder of one evaluation."""


def step_name(step: int) -> str:
    return f"{step:06d}"


def is_step_name(name: str) -> bool:
    return name.isdecimal() and name == step_name(int(name))


def evaluation(run: Path, step: int) -> Path:
    """The folder of the evaluation that the run made after `step`."""
    return run / EVALS / step_name(step)


def write_whole(path: Path, lines: Iterable[str]) -> None:
    """A reader sees the old file or the new one, never a part, even with two writers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{threading.get_native_id()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(lines)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
