"""The data of the page, read from runs' folders. Its size is bounded, however long they are."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.config.algorithm import AlgorithmSettings
from hybridrl.core.run_files import json_rows
from hybridrl.core.terminal import printable
from hybridrl.outputs.monitoring.comparison import Comparison, compare
from hybridrl.outputs.monitoring.diagnoses import findings
from hybridrl.outputs.monitoring.history import History
from hybridrl.outputs.monitoring.summary import changes_since_start, responses_file
from hybridrl.outputs.report.curves import curves_of, spread
from hybridrl.outputs.report.groups import groups_of
from hybridrl.outputs.report.later_evaluations import add_later_evaluations
from hybridrl.outputs.status import first_step, read_origin, read_status

_POINTS, _GROUPS_BYTES = 130_000, 2_000_000
"""For one run's curves, at about 16 bytes a point, and for its responses."""
_PAIRED_EVALUATIONS = 12
_PENALTIES = ("truncated_penalty", "truncated_reward", "overlong_share", "mask_truncated")


def page_contents(folders: Sequence[Path], ranked: Comparison | None) -> dict[str, Any]:
    folders = list(dict.fromkeys(folders))
    runs = [contents_of(folder, share=len(folders) ** -0.5) for folder in folders]
    contents: dict[str, Any] = {"runs": runs, "written": time.time()}
    if folders[1:]:
        ranked = ranked or _ranking(folders)
        contents["comparison"] = comparison = _plain(ranked.to_json())
        places = {folder.resolve(): place for place, folder in enumerate(folders)}
        for setting, shown in zip(ranked.ranking, comparison["ranking"], strict=True):
            for run, row in zip(setting.runs, shown["runs"], strict=True):
                row["place"] = places.get(Path(run.folder).resolve())
    return contents


def contents_of(folder: Path, share: float = 1.0) -> dict[str, Any]:
    """Collect the data on one run, which gets `share` of the room that it would have alone."""
    # The status comes first, so that a run is never called finished over unfinished curves.
    status, origin = read_status(folder), read_origin(folder)
    history, trunk = History.read(folder), History()
    for row in origin.metrics if origin else ():
        trunk.add(row)
    start = first_step(folder)
    diagnosed = [asdict(each) for each in findings(history)]
    later = add_later_evaluations(history, folder)
    stored = {
        name: (run_files.MANUAL_EVALS, later[name]) if name in later else (run_files.EVALS, name)
        for name in history.eval_sets
    }
    described = {
        "name": history.setting("tracking.name") or folder.resolve().name,
        "folder": str(folder.resolve()) * (share < 1),  # To find a branch's trunk among the others.
        "step": history.step,
        "status": status and status._asdict(),
        "start": start,
        "origin": origin and {"run": origin.run, "step": origin.step},
        "recipe": history.recipe,
        "changes": [
            f"{x.get('key')} from step {x.get('step')} on, before which it was {x.get('from')}"
            for x in json_rows(folder / run_files.CHANGES)
        ],
        "plan": history.plan,
        "medians": _medians(history),
        "penalties": _penalties(history),
        "reward": history.reward_name,
        "supervised": history.is_supervised,
        "held_out": history.held_out_sets,
        "findings": diagnosed,
        "measures": {name: history.measure_of(name) for name in stored},
        "graded": history.count("reward/score") > history.count("reward/correct"),
        "evaluations": {
            name: _changes(folder, history, start, name, *where) for name, where in stored.items()
        },
    }
    responses = {
        name: {
            step: responses_file(folder / evals / run_files.step_name(step), own)
            for step in _evaluated_steps(history, name)
        }
        for name, (evals, own) in stored.items()
    }
    of_the_trunk = int(share * _POINTS * trunk.step / max(1, history.step, trunk.step))
    return {
        **_plain(described),
        **groups_of(folder, responses, int(share * _GROUPS_BYTES), _plain),
        **curves_of(history, int(share * _POINTS) - of_the_trunk),
        "trunk": curves_of(trunk, of_the_trunk) if trunk.columns else None,
    }


def _ranking(folders: Sequence[Path]) -> Comparison:
    """Rank the runs at their ends or, if hardly any has finished, at the last step of all."""
    ranked = compare(*folders)
    if sum(run.value is not None for each in ranked.ranking for run in each.runs) < 2:
        steps = [set(History.read(folder).steps(ranked.metric)) - {0} for folder in folders]
        steps = [each for each in steps if each]
        if steps[1:] and (shared := set.intersection(*steps)):
            return compare(*folders, metric=ranked.metric, step=max(shared))
    return ranked


def _medians(history: History) -> dict[str, float]:
    """Give the median of each time and count that the plan predicts."""
    predictions = history.plan.get("predictions") or {}
    rows = [*predictions.get("seconds", ()), predictions.get("tokens") or {}]
    names = (row["metric"] for row in rows if row.get("metric") in history.columns)
    return {name: statistics.median(history.columns[name][1]) for name in names}


def _penalties(history: History) -> dict[str, Any]:
    """Give the settings that change a logged reward on its way to the advantage."""
    settings = AlgorithmSettings.model_construct(**history.recipe.get("algorithm", {}))
    return {name: getattr(settings.with_preset(), name) for name in _PENALTIES}


def _evaluated_steps(history: History, name: str) -> list[int]:
    return history.steps(f"eval/{name}/{history.measure_of(name)}")


def _changes(
    folder: Path, history: History, start: int, name: str, evals: str, own: str
) -> dict[int, Any]:
    """Pair some steps with `start`. The set's responses are under `evals`, by its `own` name."""
    steps, measure = _evaluated_steps(history, name), history.measure_of(name)
    if evals == run_files.MANUAL_EVALS and start not in steps:
        return {}
    found = {
        step: changes_since_start(folder, own, step, measure, evals)
        for step in spread([each for each in steps if each > start], _PAIRED_EVALUATIONS)
    }
    return {
        s: {k: v._asdict() for k, v in changes.items()} for s, changes in found.items() if changes
    }


def _plain(value: Any) -> Any:
    """Make a value printable. What a browser's JSON lacks, such as infinity, becomes text."""
    if isinstance(value, Mapping):
        return {printable(str(key)): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if value is None or (isinstance(value, int | float) and abs(value) < math.inf):
        return value
    return printable(str(value))
