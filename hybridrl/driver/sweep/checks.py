"""What is checked of each point before any trains, and which points have nothing left to do."""

import contextlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from hybridrl.cluster.session import LAUNCHED
from hybridrl.core import run_files
from hybridrl.core.errors import InputError
from hybridrl.driver import resume
from hybridrl.driver.branching import with_own_copies
from hybridrl.driver.stored_code import edited_since
from hybridrl.driver.stored_models import with_exports
from hybridrl.driver.sweep.points import Point
from hybridrl.driver.train import check_inputs
from hybridrl.driver.user_code import UserCode
from hybridrl.outputs.checkpoints.publishing import exported_files
from hybridrl.outputs.checkpoints.store import CheckpointStore
from hybridrl.outputs.monitoring.trackers import check_installed
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.run_dir import placed_in
from hybridrl.outputs.status import read_status

if TYPE_CHECKING:
    from hybridrl.driver.planning import Plan


def checked_plan(point: Point) -> "Plan | None":
    """Check a point as `hybridrl plan` does. This machine cannot plan for another cluster."""
    recipe = point.recipe
    try:
        check_inputs(recipe)
        check_installed(recipe.tracking.trackers)
        if not (recipe.data.train or recipe.rollout.replay):
            raise InputError("data.train is not set. Give a file, a folder or a hub data set.")
        from hybridrl.driver.named_code import check_names
        from hybridrl.driver.preflight import plan_without_data

        if recipe.cluster.address or LAUNCHED in os.environ:
            check_names(recipe)
            return None
        plan = plan_without_data(recipe)
        if plan.hypothetical:
            raise InputError("cluster.device_memory describes GPUs that are not here. Remove it.")
        # The plan takes every prompt to be as long as data.max_prompt_tokens allows.
        if not (
            plan.fits or plan_without_data(recipe.with_value("data.max_prompt_tokens", 1)).fits
        ):
            raise InputError(plan.shortfall())
        return plan
    except InputError as error:
        raise InputError(f"{point.setting or point.label}: {error}") from None


def is_done(point: Point) -> bool:
    """Tell whether the point has finished as it is now asked for.

    Refuse one that was begun with other settings, since its result would stand for neither.
    """
    store = CheckpointStore(point.folder, point.recipe.checkpoint.url)
    if not (saved := store.newest_manifest()):
        return False
    recipe, _ = placed_in(
        point.folder, with_own_copies(with_exports(point.recipe, is_resumed=True))
    )
    now = replace(saved, recipe=resume.spelled_out(recipe))
    # A run keeps its own values of the keys that are left out, and stores its paths resolved.
    kept = {*resume.LEARNING, *resume.KEEPING, *resume.LENGTH} - resume.keys_given(point.recipe)
    changes = [
        each
        for each in resume.changes_between(saved, now)
        if each.key not in kept and not _is_the_same_place(each)
    ]
    learning = resume.changes_in_learning(saved, now)
    refused = [str(x) for x in changes if resume.is_lasting(x.key) or x in learning]
    refused += [f"the code of {x}" for x in edited_since(UserCode.of(point.recipe), saved)]
    if refused:
        listed = "".join(f"\n  {each}" for each in refused)
        raise InputError(
            f"{point.folder} was trained with other settings:{listed}\nUndo them, or give this "
            "sweep another run.dir."
        )
    status = read_status(point.folder)
    return bool(
        status
        and status.state == "finished"
        and all(each.key.startswith(("cluster.", "tracking.", "run.dir")) for each in changes)
        and exported_files(OwnFiles(point.folder), run_files.MODEL, saved)
        and _has_the_same_files(point)
    )


def _is_the_same_place(change: resume.Change) -> bool:
    """Compare paths. A branch stores the checkpoint, where the recipe may name only its run."""
    place = os.path.abspath(_expanded(change.after))
    is_inside = change.key == "run.start_from" and str(change.before).startswith(f"{place}/")
    return change.before == place or is_inside


def _has_the_same_files(point: Point) -> bool:
    """Go by the files' times. In doubt the point's own run compares their contents."""
    recipe, ended = point.recipe, (point.folder / run_files.STATUS).stat().st_mtime
    sources = (*(recipe.data.train or ()), *(recipe.data.eval or ()))
    for path in (recipe.model.path, *(source.path for source in sources)):
        if path is None:  # Rows from Python.
            return False
        inside = (os.path.join(x, y) for x, _, names in os.walk(_expanded(path)) for y in names)
        with contextlib.suppress(OSError):  # It is a name on the hub.
            if max(map(os.path.getmtime, (_expanded(path), *inside))) > ended:
                return False
    return True


def _expanded(path: object) -> str:
    return os.path.expanduser(str(path))
