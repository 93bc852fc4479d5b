"""What several runs scored on each prompt of an evaluation set, lined up prompt by prompt."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.run_files import json_rows
from hybridrl.outputs.monitoring.logged_rows import by_episode
from hybridrl.outputs.monitoring.statistics import counted, mean, value_of_a_wrong_one
from hybridrl.outputs.monitoring.summary import responses_file

FIELDS = {"accuracy": "correct", "score": "correct", "reward": "reward"}
"""The figures of a set that are means over its prompts, and their fields in its responses."""


def values_by_prompt(
    steps: Mapping[Path, int], name: str, figure: str, by_row: bool
) -> dict[Path, dict[Any, float]]:
    """Read each run's evaluation of the set `name` at its step. A key stands for one prompt.

    A prompt is known by its text and answer or, if the runs word it differently, `by_row`.
    """
    folders = {run: run_files.evaluation(run, step) for run, step in steps.items()}
    found = {
        run: _values(responses_file(folder, name), FIELDS[figure], by_row)
        for run, folder in folders.items()
    }
    known = dict.fromkeys(key for values in found.values() for key in values)
    scored = {}
    for run, values in found.items():
        scored[run] = {key: value for key, value in values.items() if value is not None}
        summary = next(json_rows(folders[run] / run_files.SUMMARY), {})
        # Prompts that were too long have no response, and count as wrong.
        too_long = summary.get(f"eval/{name}/too_long") or 0
        missing = [key for key in known if key not in values]
        if values and len(missing) <= too_long:
            wrong = value_of_a_wrong_one(scored[run].values())
            scored[run] |= dict.fromkeys([*missing, *range(too_long - len(missing))], wrong)
    return scored


def _values(path: Path, field: str, by_row: bool) -> dict[Any, float | None]:
    names: dict[Any, str] = {}
    groups, numbers, statuses = [], [], []
    for row, *_ in by_episode(json_rows(path)):
        known_by = row.get("row_id") if by_row and row.get("row_id") else row.get("prompt")
        names.setdefault(row.get("group"), json.dumps([known_by, row.get("answer")]))
        groups.append(row.get("group"))
        numbers.append(row.get(field))
        statuses.append(row.get("status", "ok"))
    samples: dict[Any, list[float | None]] = {group: [] for group in names}
    for group, value in zip(groups, counted(numbers, statuses), strict=True):
        samples[group].append(value)
    seen: Counter[str] = Counter()
    values = {}
    for group, name in names.items():
        seen[name] += 1  # A set may hold a prompt twice.
        values[name, seen[name]] = mean(samples[group])
    return values
