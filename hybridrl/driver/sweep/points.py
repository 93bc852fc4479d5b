"""A sweep's points: one recipe and one folder for each combination of values and each seed."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridrl.core import plugins, run_files
from hybridrl.core.config import secrets
from hybridrl.core.config.recipe import Recipe, StoredRecipe
from hybridrl.core.errors import InputError
from hybridrl.core.redaction import redacted
from hybridrl.driver.trunk import recipe_of

_SEED = "run.seed"
_MOST_POINTS = 10_000
_SET_BY_THE_SWEEP = ("run.dir", "checkpoint.url", "tracking.name", "tracking.group")


@dataclass(frozen=True)
class Point:
    setting: str
    """Such as `train.lr=0.001`."""
    name: str
    """Its folder within the sweep's, such as `train.lr-0.001/seed-0`."""
    recipe: Recipe

    @property
    def label(self) -> str:
        return f"{self.setting} seed {self.recipe.run.seed}".strip()

    @property
    def folder(self) -> Path:
        return Path(str(self.recipe.run.dir))

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")


def points_of(
    layers: Sequence[Any], values: Mapping[str, Iterable[Any]], seeds: int | Iterable[int] | None
) -> tuple[Path, list[Point]]:
    """Return the sweep's folder, and its points: every setting's first seed before any second."""
    varied = {key: _listed(key, each) for key, each in values.items()}
    if seeds is not None and _SEED in varied:
        raise InputError(f"Give the seeds once: as seeds, or as values of {_SEED}.")
    if isinstance(seeds, int) and not 0 < seeds <= _MOST_POINTS:
        raise InputError(f"seeds={seeds}: give how many, from 1, or list them, as in 0,1.")
    if not varied and seeds is None:
        raise InputError(
            "A sweep needs values or seeds, as in --vary train.lr=1e-6,3e-6 --seeds 2."
        )
    if taken := [key for key in varied if key in _SET_BY_THE_SWEEP]:
        raise InputError(f"{taken[0]} cannot vary, since the sweep sets it for each point.")
    base = recipe_of(*layers, {key: each[0] for key, each in varied.items()}, kind=StoredRecipe)
    if base.tracking.push_to and "tracking.push_to" not in varied:
        raise InputError(
            "tracking.push_to would get every point's model in turn. Remove it, and push the best "
            "with `hybridrl export --push`."
        )
    if isinstance(seeds, int):
        seeds = range(base.run.seed, base.run.seed + seeds)
    seeds = varied.pop(_SEED, [base.run.seed]) if seeds is None else _listed(_SEED, seeds)
    keys = sorted(varied)
    folder = Path(base.run.dir).expanduser() if base.run.dir else _default_folder(base, keys)
    if run_files.is_a_run(folder):
        raise InputError(f"run.dir: {folder} holds one run. Name another folder for the sweep.")
    combinations = itertools.product(seeds, *(varied[key] for key in keys))
    if len(chosen := list(itertools.islice(combinations, _MOST_POINTS + 1))) > _MOST_POINTS:
        raise InputError(f"A sweep may have {_MOST_POINTS:,} points. Give fewer values.")
    return folder, [
        _point(layers, base, folder, dict(zip(keys, own, strict=True)), seed)
        for seed, *own in chosen
    ]


def _listed(key: str, values: Iterable[Any]) -> list[Any]:
    is_one = isinstance(values, str | Mapping) or not isinstance(values, Iterable)
    if is_one or not (listed := [x.item() if hasattr(x, "dtype") else x for x in values]):
        raise InputError(f"{key}: give a list of one or more values to try.")
    texts = list(map(_text, listed))
    if twice := [text for text in texts if texts.count(text) > 1]:
        raise InputError(f"{key}: two of its values are both {twice[0]:.60}. Give each once.")
    return listed


def _point(
    layers: Sequence[Any], base: Recipe, folder: Path, values: Mapping[str, Any], seed: int
) -> Point:
    shown = secrets.without_secrets({key: _text(value) for key, value in values.items()})
    setting = redacted(" ".join(f"{key}={text:.60}" for key, text in shown.items()))
    # No `=`, by which the commands tell a key from a folder.
    parts = [f"{_slug(key)}-{_slug(_text(value))}" for key, value in values.items()]
    place = "_".join(parts) if len("_".join(parts)) < 200 else _hash("_".join(parts))
    name = f"{place}/seed-{seed}".lstrip("/")
    own = {
        _SEED: seed,
        "run.dir": str(folder / name),
        "tracking.name": f"{base.tracking.name or ''} {setting} seed {seed}".strip(),
        "tracking.group": base.tracking.group or folder.resolve().name,
        **({"checkpoint.url": f"{base.checkpoint.url}/{name}"} if base.checkpoint.url else {}),
    }
    try:
        return Point(setting, name, recipe_of(*layers, values, own))
    except InputError as error:
        raise InputError(f"{setting or f'seed {seed}'}: {error}") from None


def _text(value: Any) -> str:
    """Spell a value in one way, so that 1e-3 and 0.001 find the same folder."""
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if callable(value):
        return plugins.name_of(value).rpartition(":")[2]
    if hasattr(value, "to_dict") and hasattr(value, "columns"):  # A DataFrame or a data set.
        return f"rows {_hash(str(value.to_dict()))}"
    return json.dumps(value, default=lambda x: _text(x) if callable(x) else str(x), skipkeys=True)


def _slug(text: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_.+-]+", "-", redacted(text))[-40:]
    return text if plain == text else f"{plain.strip('-')}-{_hash(text)}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def _default_folder(base: Recipe, keys: Sequence[str]) -> Path:
    """Name it after what the points share, so that other values and seeds join the same sweep."""
    blanked = base.model_dump(mode="json", exclude_unset=True)
    for key in (*keys, _SEED, "train.steps", "train.epochs", "cluster", "tracking"):
        section, _, rest = key.partition(".")
        if rest and isinstance(blanked.get(section), dict):
            blanked[section].pop(rest.partition(".")[0], None)
        else:
            blanked.pop(section, None)
    shared = {section: values for section, values in blanked.items() if values}
    return Path("runs", f"sweep-{_hash(json.dumps([shared, keys], sort_keys=True))}")
