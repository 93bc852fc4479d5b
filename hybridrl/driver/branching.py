"""`run.start_from`: a run that goes on from a checkpoint of another, its trunk.

The trunk is only read, and is needed only until the branch has a checkpoint of its own.
"""

import contextlib
import filecmp
import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl.core import run_files
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import HybridRLError, InputError
from hybridrl.driver import resume
from hybridrl.driver.stored_models import MODEL_SECTIONS, absolute, checkpoint_at
from hybridrl.driver.trunk import KEY, OF_ONE_RUN, Trunk
from hybridrl.outputs.checkpoints.access import run_of, store_of
from hybridrl.outputs.checkpoints.publishing import checksum_of
from hybridrl.outputs.checkpoints.store import (
    MANIFEST,
    CheckpointStore,
    Manifest,
    read_manifest,
)
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.status import read_origin, write_origin
from hybridrl.outputs.storage import StoragePath

if TYPE_CHECKING:
    from hybridrl.driver.preflight import Preflight

log = logging.getLogger(__name__)

_OF_THE_WEIGHTS = ("model.lora_rank", "model.lora_alpha", "model.lora_targets")


def check_apart(recipe: Recipe) -> None:
    """Refuse a branch that would write into its trunk. This comes before its folder is locked."""
    if not (target := recipe.run.start_from):
        return
    run = str(run_of(StoragePath(absolute(target))))
    places = {_plain(run), _plain(str(store_of(run).root))}
    for key, own in (("run.dir", recipe.run.dir), ("checkpoint.url", recipe.checkpoint.url)):
        if own and _plain(own) in places:
            raise InputError(
                f"{KEY}: {key} names that same run, and a branch is a new one. Add "
                f"{key}={own.rstrip('/')}-2, or drop {KEY} to resume."
            )


def _plain(place: str) -> str:
    return absolute(place.removeprefix("file://"))


def find_trunk(recipe: Recipe, saved: Manifest | None) -> Trunk | None:
    """Find what `run.start_from` names. `saved` is the run's own newest checkpoint."""
    target = recipe.run.start_from and absolute(recipe.run.start_from)
    if saved and saved.origin and (not target or _still_names(target, saved.origin)):
        return Trunk(saved.origin)
    if not target:
        return None
    try:
        checkpoint, manifest = checkpoint_at(target, KEY)
    except InputError:
        for origin in () if recipe.run.dir else _origins_of_default_runs(recipe):
            if _still_names(target, origin):
                return Trunk(origin)
        raise
    if manifest.weights_only:
        raise InputError(
            f"{KEY}: {checkpoint} has weights alone, and no optimizer. Add run.weights_only=true, "
            f"or name one in {run_files.CHECKPOINTS}/."
        )
    origin = {"checkpoint": str(checkpoint), "named_as": target, "step": manifest.step}
    return Trunk(origin | {"checksum": f"{checksum_of(manifest):08x}"}, manifest)


def _still_names(target: str, origin: dict[str, Any]) -> bool:
    """Tell whether a branch began at `target`, which may since have gone on or been deleted."""
    if target not in (origin["named_as"], origin["checkpoint"]):
        return False
    with contextlib.suppress(HybridRLError):
        if (StoragePath(target) / MANIFEST).exists():
            return f"{checksum_of(read_manifest(StoragePath(target))):08x}" == origin["checksum"]
    return True


def _origins_of_default_runs(recipe: Recipe) -> Iterator[dict[str, Any]]:
    url = recipe.checkpoint.url
    for folder in [Path()] if url else Path("runs").glob("*"):
        with contextlib.suppress(HybridRLError):
            if (saved := CheckpointStore(folder, url).newest_manifest()) and saved.origin:
                yield saved.origin


def with_own_copies(recipe: Recipe) -> Recipe:
    """Copy the rows and initial models that lie in the trunk's folder, and name the copies."""
    if not (recipe.run.start_from and recipe.run.dir):
        return recipe
    trunk = run_of(StoragePath(absolute(recipe.run.start_from))).on_disk
    own = OwnFiles(folder := Path(absolute(recipe.run.dir)))

    def copied(path: str | None, kind: str) -> str | None:
        source = Path(absolute(path or ""))
        if not (trunk and source.is_relative_to(trunk / kind) and source.exists()):
            return path
        theirs = OwnFiles(trunk)
        files = sorted(source.iterdir()) if source.is_dir() else [source]
        names = [str(file.relative_to(trunk)) for file in files]
        if not all(map(theirs.owns, names)):  # The user's own, which may name files beside them.
            return path
        for name in (each for each in names if not (folder / each).exists()):
            own.copy_in(name, theirs.root / name)
        is_same = source.is_dir() or filecmp.cmp(source, folder / names[0], shallow=False)
        return str(folder / source.relative_to(trunk)) if is_same else path

    for section in MODEL_SECTIONS:
        path = getattr(recipe, section).path
        if (copy := copied(path, run_files.INITIAL)) != path:
            recipe = recipe.with_value(f"{section}.path", copy)
    for role in ("train", "eval"):
        if sources := getattr(recipe.data, role):
            moved = [x.model_copy(update={"path": copied(x.path, run_files.DATA)}) for x in sources]
            recipe = recipe.with_value(f"data.{role}", moved)
    return recipe


def as_branch(prepared: "Preflight", trunk: Trunk) -> "Preflight":
    """Make the trunk a part of the run's identity. Epochs of new data count from the branch."""
    if theirs := trunk.manifest:
        is_same = theirs.fingerprints["data"] == prepared.fingerprints["data"]
        since = (theirs.origin or {}).get("data_since", 0) if is_same else theirs.step
        trunk = replace(trunk, origin=trunk.origin | {"data_since": since})
    recipe = prepared.recipe.with_value(KEY, str(trunk.checkpoint))
    return replace(
        prepared,
        recipe=recipe,
        trunk=trunk,
        steps=prepared.steps + (trunk.origin["data_since"] if recipe.train.epochs else 0),
        fingerprints=prepared.fingerprints | {resume.TRUNK: trunk.origin["checksum"]},
    )


def misfits(theirs: Manifest, new: Manifest) -> list[str]:
    """List the changes under which the trunk's weights would be another model, or not load."""
    found = [str(x) for x in resume.changes_between(theirs, new) if x.key in _OF_THE_WEIGHTS]
    names = [each.recipe["algorithm"]["name"] for each in (theirs, new)]
    if names.count("reward_model") == 1:
        found.append(f"algorithm.name: {' -> '.join(names)}, which has another head")
    if _trains_tower(theirs) and not _trains_tower(new):
        found.append("model.tower: it was trained")
    return found


def _trains_tower(manifest: Manifest) -> bool:
    return bool(manifest.recipe["model"].get("tower") == "trained")


def check_branch(trunk: Trunk, first: Manifest, steps: int) -> None:
    """Refuse a branch that cannot start, and say what it changes."""
    if not (theirs := trunk.manifest):
        checkpoint_at(str(trunk.checkpoint), KEY)  # Which says that it is gone.
        raise InputError(f"{KEY}: {trunk.checkpoint} has changed. Run the command again.")
    if theirs.fingerprints["model"] != first.fingerprints["model"]:
        raise InputError(
            f"{KEY}: that run started from {theirs.recipe['model']['path']}, and model.path is "
            "another model. Name that one, wherever it is now."
        )
    if causes := "".join(f"\n  {each}" for each in misfits(theirs, first)):
        raise InputError(
            f"{KEY}: its weights and optimizer do not fit these changes:{causes}\n"
            "Undo them, or add run.weights_only=true."
        )
    if steps <= theirs.step:
        raise InputError(
            f"{KEY}: that is step {theirs.step}, and this command ends at step {steps}, since "
            f"steps count from the trunk's start. Set train.steps above {theirs.step}."
        )
    log.info(f"Branching from step {theirs.step} of {run_of(trunk.checkpoint)}.")
    has_same_data = theirs.fingerprints["data"] == first.fingerprints["data"]
    for change in resume.changes_between(theirs, first):
        has_moved = has_same_data and fnmatch(change.key, "data.train.*.path")
        if not (has_moved or change.key in (KEY, *OF_ONE_RUN)):
            log.info(f"Changed in this branch: {change}")
    if not has_same_data:
        log.info("The data or its order is another, so it starts from its beginning.")
    resume.warn_of_a_jump(theirs, first, steps)


def starting_point(theirs: Manifest, first: Manifest) -> Manifest:
    """Return the trunk's checkpoint as the branch takes it, without what holds for it no more."""
    if theirs.fingerprints["data"] != first.fingerprints["data"]:
        theirs = replace(theirs, prompts_consumed=0, prompts_owed=[], steering=None, last_gain=None)
    changes = resume.changes_between(theirs, first)
    if any(resume.is_lasting(x.key) or resume.changes_learning(x.key, False) for x in changes):
        theirs = replace(theirs, last_gain=None)  # Other settings get their own patience.
    return theirs


def keeps_role(role: str, theirs: Manifest, first: Manifest) -> bool:
    """Tell whether a role is the one whose state the trunk has saved."""
    if role == "policy":
        return True
    ours, before = resume.comparable(first), resume.comparable(theirs)
    is_same = ours.get(f"roles.{role}.group") == before.get(f"roles.{role}.group")
    is_same &= first.fingerprints.get(role) == theirs.fingerprints.get(role)
    return is_same and any(name.startswith(f"{role}/") for name in theirs.files)


def record_origin(prepared: "Preflight", files: OwnFiles) -> None:
    """Say in a new run's folder where it came from, and copy the trunk's metrics."""
    if trunk := prepared.trunk:
        run, step = run_of(trunk.checkpoint), trunk.origin["step"]
        write_origin(files, str(run), step, _metrics_of(run, step))
    elif origin := read_origin(Path(prepared.recipe.model.required_path())):
        write_origin(files, origin.run, origin.step, (), weights_only=True)
    else:
        files.remove(run_files.ORIGIN)
        files.remove(run_files.TRUNK)


def _metrics_of(run: StoragePath, last: int) -> list[dict[str, Any]]:
    evals = run / run_files.EVALS
    summaries = [evals / name / run_files.SUMMARY for name in evals.names()]
    rows: dict[int, dict[str, Any]] = defaultdict(dict)
    for file in (run / run_files.TRUNK, run / run_files.METRICS, *summaries):
        for line in file.read().splitlines() if file.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # It may be writing.
                if (row := json.loads(line))["step"] <= last:
                    rows[row["step"]] |= row
    return [rows[step] for step in sorted(rows)]
