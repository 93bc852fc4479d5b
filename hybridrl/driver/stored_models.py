"""A run, or one of its checkpoints, where the recipe names a model."""

import hashlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import InputError
from hybridrl.outputs.checkpoints.access import find_checkpoint, run_of
from hybridrl.outputs.checkpoints.publishing import (
    checksum_of,
    export_to_run,
    exported_files,
    url_of_run,
)
from hybridrl.outputs.checkpoints.store import Manifest
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.status import origin_line
from hybridrl.outputs.storage import StoragePath

log = logging.getLogger(__name__)

MODEL_SECTIONS = ("model", "critic", "reward_model", "teacher")


def absolute(target: str) -> str:
    return target.rstrip("/") if "://" in target else str(Path(target).expanduser().resolve())


def is_stored(target: str) -> bool:
    """Tell a run or a checkpoint from a model's folder or hub name."""
    path = Path(target).expanduser()
    marks = run_files.MANIFEST, run_files.CHECKPOINTS, run_files.WEIGHTS
    is_ours = (
        any((path / x).exists() for x in marks) or run_files.is_a_run(path) or url_of_run(path)
    )
    is_model = any((path / x).exists() for x in ("config.json", "adapter_config.json"))
    return "://" in target or bool(is_ours and not is_model)


def checkpoint_at(target: str, key: str) -> tuple[StoragePath, Manifest]:
    """Find and verify the checkpoint that `key` names. A run stands for its newest."""
    try:
        return find_checkpoint(absolute(target))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def with_exports(recipe: Recipe, is_resumed: bool = False) -> Recipe:
    """Export each run or checkpoint that the recipe names as a model, and name that folder.

    The export lies in `run.dir`, so a resumed run keeps it whatever has become of its source.
    `run.weights_only` is another way to name the policy.
    """
    if recipe.run.weights_only:
        model = recipe.model
        moved = {} if is_stored(model.required_path()) else {"model.path": model.path}
        moved |= {"model.revision": model.revision} if model.revision else {}
        path = _export(str(recipe.run.start_from), "run.start_from", recipe, is_resumed, moved)
        recipe = _with_model(recipe, "model", path)
        recipe = recipe.with_value("run.start_from", None).with_value("run.weights_only", False)
    for section in MODEL_SECTIONS:
        if target := getattr(recipe, section).path:
            is_kept = is_resumed and _place_for(target, recipe).exists()
            if is_kept or is_stored(target):
                path = _export(target, f"{section}.path", recipe, is_resumed, {})
                recipe = _with_model(recipe, section, path)
    return recipe


def with_same_configs(recipe: Recipe) -> Recipe:
    """Name a model of the same config for each run or checkpoint, where no weights are read."""
    for section in MODEL_SECTIONS:
        if (target := getattr(recipe, section).path) and is_stored(target):
            recipe = recipe.with_value(key := f"{section}.path", _of_same_config(target, key))
    return recipe


def _of_same_config(target: str, key: str) -> str:
    stored = checkpoint_at(target, key)[1].recipe
    if stored["algorithm"]["name"] == "reward_model":  # Only its export has the head.
        return _export(target, key, Recipe(), False, {})
    return str(stored["model"]["path"])


def _with_model(recipe: Recipe, section: str, path: str) -> Recipe:
    if section == "model":
        recipe = recipe.with_value("model.revision", None).with_value("model.random_weights", False)
    return recipe.with_value(f"{section}.path", path)


def _place_for(target: str, recipe: Recipe, manifest: Manifest | None = None) -> Path:
    """Name the export's folder. Runs that have no `run.dir` share one for the same weights."""
    target = absolute(target)
    told_by = target if recipe.run.dir or not manifest else str(checksum_of(manifest))
    name = run_of(StoragePath(target)).name
    folder = Path(os.path.abspath(Path(recipe.run.dir or "runs").expanduser()), run_files.INITIAL)
    return folder / f"{name}-{hashlib.sha256(told_by.encode()).hexdigest()[:6]}"


def _export(
    target: str, key: str, recipe: Recipe, is_resumed: bool, moved: Mapping[str, Any]
) -> str:
    if is_resumed and ((place := _place_for(target, recipe)) / "config.json").exists():
        return str(place)
    checkpoint, manifest = checkpoint_at(target, key)
    place = _place_for(target, recipe, manifest)
    root = place.parents[1] if recipe.run.dir else place.parent

    def write(folder: Path) -> None:
        from hybridrl.driver.export import export_checkpoint  # It imports PyTorch.

        # A run that computed in float32 has digits that its initial model's type would lose.
        dtype = "float32" if manifest.computed_in == "float32" else None
        export_checkpoint(checkpoint, manifest, folder, False, moved, dtype)
        line = origin_line(str(run_of(checkpoint)), manifest.step, weights_only=True)
        (folder / run_files.ORIGIN).write_text(line)

    log.info(f"{key}: the weights of step {manifest.step} of {run_of(checkpoint)} are in {place}.")
    if not exported_files(OwnFiles(root), name := str(place.relative_to(root)), manifest):
        export_to_run(write, root, name, manifest)
    return str(place)
