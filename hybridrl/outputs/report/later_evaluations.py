"""What `hybridrl eval` has found for a run's steps, as the report shows it."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.run_files import json_rows
from hybridrl.outputs.monitoring.history import History

SETTINGS, WEIGHTS = "settings_hash", "weights_hash"
"""Beside a set's figures in a summary: how it was evaluated, and on which weights."""


def add_later_evaluations(history: History, folder: Path) -> dict[str, str]:
    """Add each set's figures, and map the name that it is shown under to its own.

    Only the steps that were evaluated as the latest one was make a curve. A set that the run
    evaluates too gets another name, since the settings may differ.
    """
    paths = (folder / run_files.MANUAL_EVALS).glob(f"*/{run_files.SUMMARY}")
    rows = [row for path in sorted(paths, key=_modified) for row in json_rows(path)]
    figures: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for row in (row for row in rows if isinstance(row.get("step"), int)):
        for key in row:
            if key.startswith("eval/") and key.endswith(f"/{SETTINGS}"):
                prefix = key.removesuffix(SETTINGS)
                own = {k.removeprefix(prefix): x for k, x in row.items() if k.startswith(prefix)}
                figures[prefix.removeprefix("eval/")[:-1]][row["step"]] = own
    names, present = {}, history.step
    for name, steps in figures.items():
        is_taken = any(column.startswith(f"eval/{name}/") for column in history.columns)
        names[shown := name + " (hybridrl eval)" * is_taken] = name
        latest = list(steps.values())[-1][SETTINGS]
        for step in sorted(x for x in steps if x <= present and steps[x][SETTINGS] == latest):
            history.add({"step": step, **{f"eval/{shown}/{k}": x for k, x in steps[step].items()}})
    history.step = present
    return names


def _modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:  # Someone has just deleted it.
        return 0
