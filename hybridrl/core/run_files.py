"""The names of the files in a run's folder, which every later release must keep, and JSON lines."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MARK = ".hybridrl"
"""Lists the files that hybridrl wrote in its folder and below."""
UNFINISHED = ".hybridrl-partial-"
"""Starts the name of every temporary file and folder."""

RECIPE = "recipe.yaml"
CHANGES = "changes.jsonl"
METRICS = "metrics.jsonl"
PLAN = "plan.json"
STATUS = "status.json"
ORIGIN = "origin.json"
TRUNK = "trunk.jsonl"
REPORT = "report.html"
COMPARISON = "comparison.html"
TRACE = "trace.json.gz"
TRACKER_ID = "tracker_id"
PASS_RATES = "pass_rates.jsonl"
REFERENCE_SUMS = "reference_logprobs.npy"

CHECKPOINTS = "checkpoints"
CODE = "code"
DATA = "data"
EVALS = "evals"
EXPORTS = "exports"
INITIAL = "initial"
LOGS = "logs"
MANUAL_EVALS = "manual_evals"
MODEL = "model"
ROLLOUTS = "rollouts"
WEIGHTS = "weights"

SUMMARY = "summary.json"
"""In the folder of one evaluation."""
MANIFEST = "checkpoint.json"
"""In the folder of one checkpoint."""


def step_name(step: int) -> str:
    return f"{step:06d}"


def is_step_name(name: str) -> bool:
    return name.isdecimal() and name == step_name(int(name))


def evaluation(run: Path, step: int) -> Path:
    """Return the folder of the evaluation that the run made after `step`."""
    return run / EVALS / step_name(step)


def entries_of(mark: bytes) -> dict[str, Any]:
    """Parse a mark, in which each line is a JSON object that adds to those before it."""
    entries: dict[str, Any] = {}
    for line in mark.split(b"\n"):
        if line:
            with contextlib.suppress(ValueError, TypeError):  # A full disk has cut it short.
                entries |= json.loads(line)
    return entries


def is_a_run(folder: Path) -> bool:
    """Tell a run's folder by its mark or, if it is from before marks, by its plan."""
    with contextlib.suppress(OSError):
        if (folder / MARK).exists():
            return bool(entries_of((folder / MARK).read_bytes()).get(RECIPE))
        return b'"peak_bytes_per_device"' in (folder / PLAN).read_bytes()
    return False


def json_line(values: dict[str, Any]) -> str:
    """Return one line of strict JSON, in which NaN and infinity become null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
    return json.dumps(finite, default=_plain) + "\n"


def json_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's rows. Skip broken lines and a missing file, since a run may be writing."""
    try:
        with path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if isinstance(row, dict):
                    yield row
    except OSError:
        return


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
