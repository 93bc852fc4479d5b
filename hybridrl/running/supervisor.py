"""Running a loop to its end: resuming, starting lost workers again, and stopping when asked."""

import contextlib
import logging
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hybridrl import run_files
from hybridrl.checkpoints.access import check_unused
from hybridrl.checkpoints.export import export
from hybridrl.checkpoints.mirror import Mirror
from hybridrl.checkpoints.store import CheckpointStore, Manifest, read_manifest
from hybridrl.errors import (
    DeviceMemoryError,
    InputError,
    RunError,
    StopRequested,
    WeightUpdateError,
    WorkerError,
    WorkerLostError,
)
from hybridrl.models.files import push
from hybridrl.monitoring.display import Display
from hybridrl.monitoring.messages import divert_vllm_log
from hybridrl.monitoring.summary import closing_summary
from hybridrl.planning import Choices, Plan
from hybridrl.planning.retreat import with_less_memory
from hybridrl.running.cluster import pool_for
from hybridrl.running.evaluation import is_owed
from hybridrl.running.folder import write_recipe
from hybridrl.running.models import for_export
from hybridrl.running.next_commands import next_commands
from hybridrl.running.preparation import Prepared
from hybridrl.running.pushing import check_token, pushing_checkpoints
from hybridrl.running.resuming import check_resume, first_manifest
from hybridrl.running.run import Run

log = logging.getLogger(__name__)


def supervise(prepared: Prepared, loop: Callable[[Run], None], stop: threading.Event) -> None:
    recipe, choices = prepared.recipe, prepared.plan.choices
    folder = Path(str(recipe.run.dir))
    store = CheckpointStore(folder, recipe.checkpoint.url)
    check_token(recipe.tracking)
    first = first_manifest(prepared, loop)
    saved = _starting_point(prepared, store, first)
    write_recipe(folder, recipe)
    mirror = Mirror(store)
    mirror.upload_logs()
    log.info(prepared.plan.summary())
    log.info(f"The run's folder is {folder}.")
    restarts = 0
    while not _is_done(prepared, saved):
        store.clear_after(saved.step if saved else 0)
        try:
            with pushing_checkpoints(recipe.tracking, folder, store.steps):
                _attempt(prepared, choices, first, saved, loop, stop, restarts > 0)
            break
        except (StopRequested, WorkerLostError) as error:
            # A scheduler such as Slurm signals the workers too.
            if stop.is_set():
                kept = (
                    f"Step {store.steps()[-1]} is saved" if store.steps() else "No step was saved"
                )
                raise StopRequested(
                    f"Stopped. {kept}. The same command goes on from there."
                ) from None
            restarts += 1
            if recipe.cluster.debug or restarts > recipe.cluster.max_restarts:
                raise RunError(
                    f"{error}\nGiving up after {restarts - 1} restarts (cluster.max_restarts). The "
                    f"workers' logs are in {folder / run_files.LOGS}. The same command resumes."
                ) from None
            log.warning(str(error))
            if isinstance(error, DeviceMemoryError):
                layers = prepared.sources["policy"].config().get_text_config().num_hidden_layers
                choices, settings = with_less_memory(choices, error.role, layers, error.resharding)
                log.warning(f"Going on with {settings}.")
            saved = store.latest()
            log.warning(
                f"Starting the workers again after step {saved.step if saved else 0} "
                f"(restart {restarts} of {recipe.cluster.max_restarts})."
            )
    if store.steps():
        mirror.upload_logs()
        _export(prepared, store, folder / run_files.MODEL)
        mirror.upload_model()
        commands = next_commands(recipe, store.steps()[-1], loop)
        log.info("\n".join([closing_summary(folder), *commands]))
        if repository := recipe.tracking.push_to:
            push(folder / run_files.MODEL, repository)
            log.info(f"The model is on the hub, in {repository}.")


def _starting_point(prepared: Prepared, store: CheckpointStore, first: Manifest) -> Manifest | None:
    # A wrong command must not take the URL from a live run. But verifying takes minutes, in which
    # that run must no longer save and prune, so the claim comes between the two.
    if newest := store.latest(read_manifest):
        check_resume(newest, first)
    else:
        check_unused(store)
        # Later ones go when the logs are rewound.
        shutil.rmtree(run_files.evaluation(store.run_dir, 0), ignore_errors=True)
    store.claim()
    saved = store.latest() if newest else None
    if saved:
        log.info(f"Resuming after step {saved.step}.")
    Mirror(store).restore(saved.step if saved else 0)
    store.clear_after(saved.step if saved else 0)
    if _is_done(prepared, saved):
        log.info(f"All {prepared.steps} steps are done. Raise train.steps to go on.")
    else:
        _check_disk(prepared.plan, store)
    return saved


def _is_done(prepared: Prepared, saved: Manifest | None) -> bool:
    return bool(saved and saved.step >= prepared.steps and not is_owed(prepared, saved.step))


def _check_disk(plan: Plan, store: CheckpointStore) -> None:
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


def _attempt(
    prepared: Prepared,
    choices: Choices,
    first: Manifest,
    saved: Manifest | None,
    loop: Callable[[Run], None],
    stop: threading.Event,
    restarting: bool,
) -> None:
    recipe = prepared.recipe
    folder, display = Path(str(recipe.run.dir)), Display(live=not recipe.cluster.debug)
    if recipe.cluster.debug:
        divert_vllm_log(folder / run_files.LOGS)
    with pool_for(prepared, choices, folder / run_files.LOGS, stop, restarting) as pool:
        log.info("Starting the workers.")
        with display.loading(pool._weights_read):
            run = Run(prepared, choices, pool, first, saved, display, stop)
        failed = True
        try:
            loop(run)
            run._save_last_step()
            failed = run._finished > run._saver.saved_step
        except WorkerLostError:
            raise
        except Exception as error:
            # A stop, or a fault in a reward, say: the finished steps are still good.
            # Not so after a trainer's own error, which may have left its peers in a collective.
            in_trainer = isinstance(error, WorkerError) and error.role not in (
                "generator",
                "rewards",
            )
            if not (in_trainer or isinstance(error, WeightUpdateError)):
                with contextlib.suppress(WorkerError):
                    run._save_last_step()
            raise
        finally:
            run._close(failed)
    if failed:
        raise RunError(
            "The last step could not be saved. Make room, and run the same command again."
        )


def _export(prepared: Prepared, store: CheckpointStore, target: Path) -> None:
    tokenizer = for_export(prepared.tokenizer, prepared.recipe.data.chat_template)
    manifest = read_manifest(checkpoint := store.path(store.steps()[-1]))
    source = replace(prepared.sources["policy"], long_rope=manifest.long_rope)
    export(checkpoint, source, tokenizer, target, computed_in=manifest.computed_in)
