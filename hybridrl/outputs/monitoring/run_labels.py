"""Telling runs apart: which of them are seeds of one setting, and what to call each setting."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hybridrl.core import run_files
from hybridrl.core.config.loading import validate
from hybridrl.core.config.recipe import StoredRecipe
from hybridrl.core.errors import InputError
from hybridrl.core.terminal import printable

_NO_SETTING = ("run.dir", "run.seed", "tracking.", "checkpoint.url", "cluster.address")
_MINOR = ("cluster.", "checkpoint.", "run.log_", "run.profile", "run.savings_off", "eval.every")
"""Seeds of one setting may differ in these, which label only runs that nothing else tells apart."""
_COPIED_ROWS = re.compile(rf"/({run_files.DATA}/(train|eval)-\d+/rows\.jsonl)$")
_COPIED_MODEL = re.compile(rf"^/.*/{run_files.INITIAL}/([^/]+-[0-9a-f]{{6}})$")
_LONGEST_VALUE = 40


class RunGroup(NamedTuple):
    """The runs of one setting, which differ only in their seeds."""

    label: str
    keys: dict[str, Any]
    """The values of the keys in which the groups differ."""
    seeds: dict[Path, int]


def runs_in(paths: Iterable[Path]) -> list[Path]:
    """Replace each folder of runs with the runs below it. A run that is named twice counts once."""
    found: dict[Path, Path] = {}
    for path in paths:
        runs = [path] if (path / run_files.RECIPE).is_file() else []
        runs = runs if runs and run_files.is_a_run(path) else _runs_below(path) or [path]
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def _runs_below(path: Path) -> list[Path]:
    runs = []
    for folder, inside, names in os.walk(path):
        is_run = run_files.RECIPE in names and run_files.is_a_run(Path(folder))
        runs += [Path(folder)] * is_run
        inside[:] = [] if is_run else sorted(x for x in inside if not x.startswith("."))
    return runs


def grouped(recipes: Mapping[Path, Mapping[str, Any]]) -> list[RunGroup]:
    """Group runs by their settings, in the order of each group's first run."""
    settings = {run: _settings_of(run, recipe) for run, recipe in recipes.items()}
    seeds = {run: values.get("run.seed", 0) for run, values in settings.items()}
    names = dict.fromkeys(key for values in settings.values() for key in values)
    differing = [
        key
        for key in names
        if not key.startswith(_NO_SETTING)
        and len({_text(values.get(key)) for values in settings.values()}) > 1
    ]

    def split_by(keys: Sequence[str]) -> list[list[Path]]:
        groups: dict[str, list[Path]] = {}
        for run, values in settings.items():
            groups.setdefault(json.dumps([_text(values.get(x)) for x in keys]), []).append(run)
        return list(groups.values())

    def repeats_a_seed(runs: Sequence[Path]) -> bool:
        return len({seeds[run] for run in runs}) < len(runs)

    keys = [key for key in differing if not key.startswith(_MINOR)]
    keys = differing if any(map(repeats_a_seed, split_by(keys))) else keys
    shown = {key: _shown({run: x.get(key) for run, x in settings.items()}) for key in keys}
    folders = _without_common_start({run: str(run.resolve()) for run in settings})
    groups = []
    for runs in split_by(keys):
        own = {key: settings[runs[0]][key] for key in keys if key in settings[runs[0]]}
        label = " ".join(f"{key}={shown[key][runs[0]]}" for key in own) or "defaults" * bool(keys)
        if repeats_a_seed(runs):  # A file has been edited between them, or one is a copy.
            labels = {run: f"{label} ({folders[run]})" if label else folders[run] for run in runs}
            groups += [RunGroup(printable(labels[x]), own, {x: seeds[x]}) for x in runs]
        else:
            label = label or os.path.relpath(os.path.commonpath([run.resolve() for run in runs]))
            groups.append(RunGroup(printable(label), own, {run: seeds[run] for run in runs}))
    return groups


def _settings_of(run: Path, recipe: Mapping[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(InputError):  # A key that is newer than the run has its default.
        recipe = validate(StoredRecipe, recipe).model_dump(mode="json")
    settings = _flat(recipe, "")
    for key, value in settings.items():
        if rows := _COPIED_ROWS.search(str(value)):  # Each run has its own copy of them.
            with contextlib.suppress(OSError), (run / rows[1]).open("rb") as file:
                settings[key] = f"rows {hashlib.file_digest(file, 'sha256').hexdigest()[:6]}"
        elif model := _COPIED_MODEL.search(str(value)):
            settings[key] = model[1]
    for change in reversed(list(run_files.json_rows(run / run_files.CHANGES))):
        key = str(change.get("key"))
        if key in settings and key not in ("train.steps", "train.epochs", "run.seed"):
            before, step = _text(change.get("from")), change.get("step")
            settings[key] = f"{before}, {_text(settings[key])} from step {step}"
    return settings


def _flat(values: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    """Flatten to the keys of a command line. Only a list of several mappings gets indices."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if value and isinstance(value, list) and all(isinstance(x, dict) for x in value):
            value = dict(enumerate(value)) if value[1:] else value[0]
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        elif value is not None:
            flat[f"{prefix}{name}"] = value
    return flat


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _shown(values: Mapping[Path, Any]) -> dict[Path, str]:
    """Shorten one key's values, so that those which differ still do."""
    texts = {run: _text(value) for run, value in values.items() if value is not None}
    if all(text.startswith("/") for text in texts.values()):
        texts = _without_common_start(texts)
    for run, text in texts.items():
        texts[run] = text.replace("\n", "\\n")
        if len(text) > _LONGEST_VALUE:
            digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:4]
            texts[run] = f"{texts[run][: _LONGEST_VALUE - 10]}...#{digest}"
    return texts


def _without_common_start(paths: Mapping[Path, str]) -> dict[Path, str]:
    start = os.path.commonpath([os.path.dirname(each) for each in paths.values()])
    return {run: os.path.relpath(each, start) for run, each in paths.items()}
