"""`hybridrl.train`: from a recipe to a trained model.

`train` locks the run's folder, runs the checks of `preflight`, finds the checkpoint to resume from,
has `recovery` run the loop, and exports the result. This module loads without PyTorch and Ray, so
that a mistake in the input is reported at once.
"""

import contextlib
import importlib
import logging
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl.cluster.placement import nodes_with
from hybridrl.cluster.session import LAUNCHED, on_every_node, ray_session
from hybridrl.cluster.signals import stop_on_signals
from hybridrl.core import plugins, run_files
from hybridrl.core.collector import importing_for_good
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import InputError
from hybridrl.core.terminal import guarded_output
from hybridrl.driver import branching, resume
from hybridrl.driver.callbacks import Callbacks
from hybridrl.driver.defaults import with_defaults
from hybridrl.driver.identity import default_run_dir, first_manifest, may_be_under_first_rules
from hybridrl.driver.loop import loop as built_in_loop
from hybridrl.driver.next_commands import best_step, branch_for_refusal, next_commands
from hybridrl.driver.outcome import RunOutcome
from hybridrl.driver.stored_models import with_exports
from hybridrl.driver.trunk import with_recipe_of_trunk
from hybridrl.driver.user_code import UserCode
from hybridrl.outputs.checkpoints.access import check_unused, check_url
from hybridrl.outputs.checkpoints.following import heartbeat_at_url
from hybridrl.outputs.checkpoints.publishing import Mirror, exported_files
from hybridrl.outputs.checkpoints.store import CheckpointStore, Manifest, read_manifest
from hybridrl.outputs.hub import check_writable, push
from hybridrl.outputs.monitoring.display import show_messages
from hybridrl.outputs.monitoring.summary import closing_summary
from hybridrl.outputs.monitoring.trackers import check_installed
from hybridrl.outputs.ownership import OwnFiles, remove_unfinished
from hybridrl.outputs.run_dir import Record, locked, placed_in
from hybridrl.tasks.data import check_files
from hybridrl.tasks.data.templates import read_chat_template
from hybridrl.workers.libraries import preloading_module

if TYPE_CHECKING:
    from hybridrl.driver.planning import Hardware, Plan
    from hybridrl.driver.preflight import Preflight
    from hybridrl.driver.run import Run

log = logging.getLogger(__name__)

Loop = Callable[["Run"], None]


def train(recipe: Recipe, loop: Loop = built_in_loop, callbacks: Iterable[Any] = ()) -> Path:
    """Train, or resume what `run.dir` holds. Returns the run's folder.

    `callbacks` see each step and evaluation. `Callbacks` says what they may be.
    Raises InputError if the recipe or the data is at fault, and RunError for a failure later on.
    """
    plugins.begin_command()
    show_messages()
    with guarded_output(), stop_on_signals() as stop, contextlib.ExitStack() as stack:
        hooks, recipe = Callbacks(callbacks), with_recipe_of_trunk(recipe)
        check_inputs(recipe)
        branching.check_apart(recipe)
        check_installed(recipe.tracking.trackers)
        if not (recipe.data.train or recipe.rollout.replay):
            raise InputError("data.train is not set. Give a file, a folder or a hub data set.")
        given = resume.keys_given(recipe)
        folder, prepared, code = _open_run(recipe, given, loop, stack)
        outcome = RunOutcome(CheckpointStore(folder.resolve(), recipe.checkpoint.url))
        with outcome.recorded():
            _train_to_the_end(prepared, folder.resolve(), given, code, loop, hooks, stop, outcome)
    return folder


def _open_run(
    recipe: Recipe, given: set[str], loop: Loop, stack: contextlib.ExitStack
) -> tuple[Path, "Preflight", UserCode]:
    """Lock the run's folder, start Ray and run the preflight. `stack` holds the lock and Ray.

    `given` has the keys that the command has set. Without `run.dir`, the folder depends on the
    model and the data, so it can be chosen and locked only after the preflight.
    """
    saved = None
    if recipe.run.dir:
        folder, replay = Path(recipe.run.dir).expanduser(), recipe.rollout.replay
        if replay and Path(replay).resolve().parent == folder.resolve():
            raise InputError(
                "rollout.replay would be overwritten by its own run. Set another run.dir."
            )
        stack.enter_context(locked(folder))
        saved = CheckpointStore(folder, recipe.checkpoint.url).newest_manifest()
    log.info("Loading the libraries, the data and the model's files.")
    recipe = branching.with_own_copies(with_exports(recipe, is_resumed=bool(saved)))
    trunk = branching.find_trunk(recipe, saved)

    def start(first_rules: bool) -> tuple["Preflight", UserCode]:
        full = recipe if first_rules else with_defaults(recipe, given)
        if saved:
            full = resume.with_values_of(saved, {*resume.LEARNING} - given, full)
        prepared = stack.enter_context(started(_resolved(full), first_rules=first_rules))
        prepared = branching.as_branch(prepared, trunk) if trunk else prepared
        return prepared, UserCode.of(prepared.recipe, None if loop is built_in_loop else loop)

    if theirs := None if saved else trunk and trunk.manifest:
        prepared, code = start(theirs.data_rules == 1)
        if prepared.first_rules and prepared.fingerprints["data"] != theirs.fingerprints["data"]:
            prepared, code = start(first_rules=False)
    else:
        prepared, code = start(saved.data_rules == 1 if saved else may_be_under_first_rules(recipe))
    if not recipe.run.dir:
        folder = default_run_dir(prepared, loop, code)
        store = CheckpointStore(folder, recipe.checkpoint.url)
        if prepared.first_rules and not (theirs or store.steps()):
            prepared, code = start(first_rules=False)
            folder = default_run_dir(prepared, loop, code)
        stack.enter_context(locked(folder))
    return folder, prepared, code


def _train_to_the_end(
    prepared: "Preflight",
    folder: Path,
    given: set[str],
    code: UserCode,
    loop: Loop,
    callbacks: Callbacks,
    stop: threading.Event,
    outcome: RunOutcome,
) -> None:
    """Start or resume the run in `folder`, train its remaining steps, and export the model."""
    from hybridrl.driver import export, preflight, recovery

    recipe, rows = placed_in(folder, prepared.recipe)
    store, files = CheckpointStore(folder, recipe.checkpoint.url), OwnFiles(folder)
    if newest := store.newest_manifest():
        left_out, best = {*resume.KEEPING} - given, str(newest.recipe["checkpoint"]["best"])
        sets = tuple(f"eval/{name}/" for name in prepared.prompts.eval)
        if best.startswith("eval/") and not best.startswith(sets):
            # Its set is gone. Its checkpoint is still kept.
            left_out -= {"checkpoint.best", "checkpoint.patience_steps"}
        if recipe.checkpoint.best not in (None, best):
            left_out.discard("checkpoint.best_is")  # It was said of another metric.
        recipe = resume.with_values_of(newest, left_out, recipe)
    if recipe.checkpoint.patience_steps and not recipe.checkpoint.best:
        raise InputError("checkpoint.patience_steps needs checkpoint.best, the metric to watch.")
    prepared = replace(prepared, recipe=recipe)
    if newest:
        prepared = preflight.in_layout(prepared, resume.layout_of(newest))
    first, mirror = first_manifest(prepared, loop, code), Mirror(store)
    is_scripted = bool(first.loop or callbacks)
    if newest:
        branch = partial(
            branch_for_refusal, recipe, store, newest, first, prepared.steps, is_scripted
        )
        resume.check_resume(newest, first, prepared.steps, "run.dir" in given, branch)
        mirror.restore(newest.step, overwrite=False)
    elif not store.latest():  # It raises if every checkpoint is damaged.
        check_unused(store)
        if prepared.trunk:
            branching.check_branch(prepared.trunk, first, prepared.steps)
    if repository := recipe.tracking.push_to:  # Only now, since it creates the repository.
        check_writable(repository, "tracking.push_to")
    # Verifying a checkpoint takes minutes, and is needless once `model/` has been made from it.
    if (
        newest
        and recovery.is_done(prepared, first, newest)
        and (exported_files(files, run_files.MODEL, newest) or store.latest() == newest)
    ):
        outcome.reason = recovery.out_of_patience(prepared, first, newest)
        if not outcome.reason:
            log.info(f"All {prepared.steps} steps are done. Raise train.steps to go on.")
        outcome.begin_unless_finished(newest.step)
    else:
        _check_disk(prepared.plan, store)
        if saved := _take_over(store):
            changes = resume.log_changes(saved, first, prepared.steps)
            first = replace(first, changes=changes, run_id=saved.run_id or first.run_id)
        else:
            branching.record_origin(prepared, files)
        step = (saved.step if saved else prepared.first_step) + 1
        record = Record(recipe, rows, code.copies(), first.changes, step, prepared.first_rules)
        if not (saved and (folder / run_files.RECIPE).exists()):
            record.write(OwnFiles(folder))
        outcome.begin(step - 1)
        mirror.upload_logs()
        log.info(prepared.plan.summary())
        log.info(f"The run's folder is {folder}.")
        prepared = replace(prepared, record=record)
        with heartbeat_at_url(store):
            outcome.reason = recovery.train_with_restarts(
                prepared, store, first, saved, loop, callbacks, stop
            )
            mirror.upload_logs()
    if not (steps := store.steps()):
        return
    last = read_manifest(store.path(steps[-1]))
    names = export.export_final_model(
        recipe, prepared.sources["policy"], prepared.tokenizer, store, last
    )
    if (folder / run_files.RECIPE).exists():
        gave_up = bool(recovery.out_of_patience(prepared, first, last))
        commands = next_commands(
            recipe, last.step, is_scripted, gave_up, last.step < prepared.steps
        )
        lines = closing_summary(folder, outcome.reason), *best_step(recipe, store), *commands
        log.info("\n".join(lines))
    if repository:
        push(folder / run_files.MODEL, names, repository, last.step, last.run_id or folder.name)
        log.info(f"The model is on the hub, in {repository}.")


def _take_over(store: CheckpointStore) -> Manifest | None:
    """Return the newest intact checkpoint, and drop what was written after it."""
    # A wrong command must not take the URL from a live run, so the recipe has been checked. But
    # verifying takes minutes, in which that run must no longer save and prune.
    store.claim()
    saved, mirror, files = store.latest(), Mirror(store), OwnFiles(store.run_dir)
    step = saved.step if saved else 0
    if saved:
        log.info(f"Resuming after step {step}.")
    else:  # Later evaluations go when the logs are rewound.
        for name in files.names(f"{run_files.EVALS}/{run_files.step_name(0)}/"):
            files.remove(name)
    mirror.rewind(step)
    mirror.restore(step, overwrite=True)
    store.clear_after(step)
    for folder in {Path(name).parent for name in files.names()} | {Path()}:
        if folder.parts[:1] not in ((run_files.EXPORTS,), (run_files.MANUAL_EVALS,)):
            remove_unfinished(store.run_dir / folder)
    return saved


def _check_disk(plan: "Plan", store: CheckpointStore) -> None:
    free = shutil.disk_usage(store.run_dir).free
    least = plan.export_bytes + (0 if store.url else plan.checkpoint_bytes)
    most = least if store.url else plan.disk_bytes - len(store.steps()) * plan.checkpoint_bytes
    said = f"run.dir: its disk has {free / 2**30:.1f} GiB free"
    if free < least:
        needs = "the model needs" if store.url else "one checkpoint and the model need"
        raise InputError(
            f"{said}, and {needs} {least / 2**30:.1f}. Make room, or use another disk."
        )
    if free < most:
        log.warning(
            f"{said}, and the checkpoints that are kept may need {most / 2**30:.1f}. Later saves "
            "would fail. Make room, or lower checkpoint.keep."
        )


def _resolved(recipe: Recipe) -> Recipe:
    """Return a recipe that means the same from any folder."""
    fixed = {}
    if recipe.data.chat_template not in (None, "plain"):
        fixed["data.chat_template"] = str(read_chat_template(recipe.data.chat_template))
    return Recipe.load(_absolute(recipe.model_dump(), ""), fixed)


def _absolute(value: Any, key: str) -> Any:
    if key in ("settings", "args", "rows"):
        return value
    if isinstance(value, dict):
        return {name: _absolute(each, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_absolute(each, key) for each in value]
    if not isinstance(value, str):
        return value
    file, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
    if (colon or key in ("path", "tokenizer", "replay", "lengths_from")) and os.path.exists(
        os.path.expanduser(file)
    ):
        return os.path.abspath(os.path.expanduser(file)) + colon + name
    return value


def check_inputs(recipe: Recipe) -> None:
    """Make the checks that need no heavy import."""
    recipe.model.required_path()
    check_files(recipe.data)
    if recipe.checkpoint.url:
        check_url(recipe.checkpoint.url)


@contextlib.contextmanager
def started(
    recipe: Recipe, frozen: bool = False, first_rules: bool = False
) -> Iterator["Preflight"]:
    """Start Ray, and yield the recipe's preflight. With `frozen`, plan for an evaluation only."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    recipe = with_exports(recipe)
    with contextlib.ExitStack() as stack:
        if not recipe.cluster.debug:
            # PyTorch and transformers load while Ray starts. Ray gets the main thread, since its
            # processes end with the thread that started them.
            importing = threading.Thread(target=_import_libraries, daemon=True)
            importing.start()
            stack.callback(importing.join)  # Python may abort if it exits in the middle of it.
            address, devices = recipe.cluster.address, recipe.cluster.devices or 1
            stack.enter_context(ray_session(address, devices, preload=_libraries_of(recipe)))
            importing.join()
            if recipe.checkpoint.url:
                check_url(recipe.checkpoint.url, on_nodes=True)
        from hybridrl.driver.preflight import prepare

        joined = not recipe.cluster.debug and (recipe.cluster.address or LAUNCHED in os.environ)
        yield prepare(recipe, _cluster_hardware() if joined else None, frozen, first_rules)


def _import_libraries() -> None:
    with importing_for_good():
        importlib.import_module("hybridrl.driver.run")


def _libraries_of(recipe: Recipe) -> dict[str, str]:
    """Name the function or the module that imports the libraries of each kind of process."""
    trainer = generator = "hybridrl.workers.libraries:import_for_models"
    if not recipe.rollout.replay:
        generator = preloading_module(recipe.rollout.likely_engine) or generator
    return {"trainer": trainer, **({"generator": generator} if recipe.generates else {})}


def _cluster_hardware() -> "Hardware":
    """Describe the GPU nodes, or else all nodes. The weakest device stands for the rest."""
    from hybridrl.driver.planning import Hardware, local_hardware

    nodes = on_every_node(local_hardware)
    used = [node for node in nodes if node.kind == "cuda"] or nodes
    cuda = used[0].kind == "cuda"
    counts = [node.devices for node in nodes_with("GPU" if cuda else "CPU")]
    return Hardware(
        kind=used[0].kind,
        # Only a cluster that was launched for this run counts its CPUs in devices.
        count=max(1, sum(counts)) if cuda or LAUNCHED in os.environ else 1,
        device_bytes=min(node.device_bytes for node in used),
        bfloat16=all(node.bfloat16 for node in used),
        host_bytes=sum(node.host_bytes or 0 for node in used),
        name=min(used, key=lambda node: node.device_bytes).name,
        node_devices=math.gcd(*counts) if cuda else 0,
    )
