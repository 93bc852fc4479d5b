"""The steps of a run that `hybridrl eval` is asked for, and the report that shows their results."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hybridrl.core import run_files
from hybridrl.core.errors import InputError
from hybridrl.outputs.checkpoints.access import find_checkpoint, folder_for_results, store_of
from hybridrl.outputs.checkpoints.following import FollowedRun, is_in_use
from hybridrl.outputs.checkpoints.publishing import Mirror, url_of_run
from hybridrl.outputs.checkpoints.store import MANIFEST, CheckpointStore, Manifest
from hybridrl.outputs.report import write_report
from hybridrl.outputs.run_dir import LOCK
from hybridrl.outputs.storage import StorageError, StoragePath

log = logging.getLogger(__name__)


class StoredStep(NamedTuple):
    checkpoint: StoragePath | None
    """None for step 0, whose weights are the initial model's."""
    manifest: Manifest
    is_named: bool = False
    """Whether the command names it, so that it has been verified and may not be passed over."""


def named_steps(target: str, steps: str | None) -> tuple[Manifest, list[StoredStep]]:
    """Find the steps of a list such as `0,20,best` or `all`, and the manifest of the newest."""
    words = [None] if steps is None else [word.strip() for word in steps.split(",")]
    found = {}
    for word in (each for each in words if each not in ("0", "all")):
        checkpoint, manifest = find_checkpoint(target, word)
        found[manifest.step] = StoredStep(checkpoint, manifest, is_named=True)
    if "0" in words or "all" in words:
        _refuse_a_checkpoint(target, f"--step {steps}")
        kept = store_of(target).with_weights() or [find_checkpoint(target)]  # Which says why not.
        manifests = [manifest for _, manifest in kept]
        if "0" in words and not _has_step_0(manifests[-1]):
            raise InputError("--step 0: a reward model has no head before its first step. Drop it.")
        for checkpoint, each in kept if "all" in words else ():
            found.setdefault(each.step, StoredStep(checkpoint, each))
        newest = found[max(found)].manifest if found else manifests[-1]
        return newest, [*_step_0(newest), *(found[step] for step in sorted(found))]
    return found[max(found)].manifest, [found[step] for step in sorted(found)]


def followed_steps(target: str) -> tuple[Manifest, Iterable[StoredStep]]:
    """Wait for a first manifest. The steps are 0 and each checkpoint, until the run ends."""
    _refuse_a_checkpoint(target, "--follow")
    run = FollowedRun(target)
    first = [StoredStep(*each) for each in run.first_checkpoints()]
    newest = first[-1].manifest

    def steps() -> Iterator[StoredStep]:
        yield from first  # They may be pruned, and step 0 cannot.
        yield from _step_0(newest)
        yield from (StoredStep(*each) for each in run.later_checkpoints())
        log.info(f"No run is going in {target} any more.")

    return newest, steps()


def refresh_report(target: str) -> None:
    """Write the report in the folder of the results, unless a run there is going, and does so.

    For a run in a bucket, its logs are first fetched into that folder, if no run has trained in it.
    """
    folder = folder_for_results(target)
    try:
        url = target.rstrip("/") if not StoragePath(target).on_disk else None
        if url and not (folder / LOCK).exists() and url_of_run(folder) in (None, url):
            store = CheckpointStore(folder, url)
            Mirror(store).restore(max(store.steps(), default=0), overwrite=True)
        if (folder / run_files.RECIPE).exists() and not is_in_use(folder):
            write_report([folder], None)
    except (InputError, StorageError) as error:
        log.warning(f"The report in {folder} lacks the latest evaluation: {error}")


def _refuse_a_checkpoint(target: str, option: str) -> None:
    if "://" not in target and Path(target).expanduser().joinpath(MANIFEST).exists():
        raise InputError(f"{option}: {target} is one checkpoint. Name the run's folder.")


def _has_step_0(manifest: Manifest) -> bool:
    return manifest.recipe["algorithm"]["name"] != "reward_model"


def _step_0(manifest: Manifest) -> list[StoredStep]:
    initial = StoredStep(None, replace(manifest, step=0, files={}), is_named=True)
    return [initial] * _has_step_0(manifest)
