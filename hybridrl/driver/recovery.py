"""Running the loop on workers: restarting lost ones, and saving at every kind of stop."""

import logging
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType

from hybridrl.cluster.signals import Interrupted, abandon_where, saving_first
from hybridrl.cluster.watchdog import Watchdog
from hybridrl.core import run_files
from hybridrl.core.errors import (
    DeviceMemoryError,
    RunError,
    StopRequested,
    UnsuitedEngineError,
    WorkerLostError,
    first_line,
)
from hybridrl.core.processes import in_background
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.driver.callbacks import Callbacks
from hybridrl.driver.export import pushing_checkpoints
from hybridrl.driver.loop import loop as built_in_loop
from hybridrl.driver.nodes import pool_for
from hybridrl.driver.patience import Patience
from hybridrl.driver.planning.choosing import with_less_memory
from hybridrl.driver.preflight import Preflight, with_next_engine
from hybridrl.driver.recorder import evaluation_is_pending
from hybridrl.driver.run import Run
from hybridrl.outputs.checkpoints.store import CheckpointStore, Manifest
from hybridrl.outputs.monitoring.display import Display, divert_vllm_log
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.workers.role import annotated

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.25
_PATIENCE_AT_A_STOP_S = 3.0
_MOST_FRAMES = 12
_FRAMEWORK = tuple(
    f"hybridrl.{each}." for each in ("cluster", "driver", "outputs", "rollout", "workers")
)


def train_with_restarts(
    prepared: Preflight,
    store: CheckpointStore,
    first: Manifest,
    saved: Manifest | None,
    loop: Callable[[Run], None],
    callbacks: Callbacks,
    stop: threading.Event,
) -> str:
    """Run `loop` from the checkpoint `saved` to its end, and save. Say why, if that came early."""
    recipe, choices, folder = prepared.recipe, prepared.plan.choices, store.run_dir
    restarts = 0
    while not is_done(prepared, first, saved):
        store.clear_after(saved.step if saved else 0)
        try:
            with pushing_checkpoints(recipe.tracking, folder, store.steps):
                reason = _attempt(
                    prepared, choices, first, saved, loop, callbacks, stop, restarts > 0
                )
            if stop.is_set():
                raise StopRequested("Stopped in the last step.")
            return reason
        except (Exception, Interrupted) as error:
            # A signal to every process may end a user's program or vLLM's, and so fail a worker.
            if stop.is_set():
                if isinstance(error, Exception) and not isinstance(error, StopRequested):
                    log.warning(str(error))
                steps = store.steps()
                kept = f"Step {steps[-1]} is saved" if steps else "No step was saved"
                raise StopRequested(
                    f"Stopped. {kept}. The same command goes on from there."
                ) from None
            if isinstance(error, UnsuitedEngineError):
                prepared = with_next_engine(prepared, error)
                choices, saved = prepared.plan.choices, store.latest()
                continue
            if not isinstance(error, WorkerLostError):
                raise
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
                "Starting the workers again after step "
                f"{saved.step if saved else prepared.first_step} "
                f"(restart {restarts} of {recipe.cluster.max_restarts})."
            )
    return out_of_patience(prepared, first, saved)


def out_of_patience(prepared: Preflight, first: Manifest, saved: Manifest | None) -> str:
    """Say why `checkpoint.patience_steps` ends the run early at `saved`, if it does."""
    is_early = saved and saved.step < prepared.steps
    return Patience(prepared.recipe, first, saved).reason if is_early else ""


def is_done(prepared: Preflight, first: Manifest, saved: Manifest | None) -> bool:
    """Tell whether `saved` is the last step, and has been evaluated if that was due."""
    if not saved or (saved.step < prepared.steps and not out_of_patience(prepared, first, saved)):
        return False
    return not evaluation_is_pending(prepared, saved.step, is_last=True)


def _attempt(
    prepared: Preflight,
    choices: ResolvedConfig,
    first: Manifest,
    saved: Manifest | None,
    loop: Callable[[Run], None],
    callbacks: Callbacks,
    stop: threading.Event,
    restarting: bool,
) -> str:
    """Start the workers, load the checkpoint `saved`, and run the loop on them once."""
    recipe = prepared.recipe
    folder, display = Path(str(recipe.run.dir)), Display(live=not recipe.cluster.debug)
    OwnFiles(folder).make_way(f"{run_files.LOGS}/any")
    if recipe.cluster.debug:
        divert_vllm_log(folder / run_files.LOGS)
    with pool_for(prepared, choices, folder / run_files.LOGS, stop, restarting) as pool:
        log.info("Starting the workers.")
        with display.loading(pool.weights_read):
            run = Run(prepared, choices, pool, first, saved, display, callbacks)
        failed = True
        with saving_first():
            try:
                _run_and_save(loop, run)
                failed = not run.is_saved
            finally:
                run.close(failed)
    if failed:
        raise RunError(
            "The last step could not be saved. Make room, and run the same command again."
        )
    return run.reason_for_ending


def _run_and_save(loop: Callable[[Run], None], run: Run) -> None:
    """Run the loop, and save the last completed step however the loop ends."""
    try:
        with _watching_the_driver(run.watchdog):
            loop(run)
        run.evaluate_last_step()
        run.save_last_step()
    except Interrupted:
        raise
    except BaseException as cause:  # A loop's own `sys.exit` too.
        try:
            run.save_last_step(cause)
        except Exception as error:
            log.warning(f"The last step could not be saved: {first_line(error)}")
        raise


def _watching_the_driver(watchdog: Watchdog) -> AbstractContextManager[None]:
    """Warn if the user's code in this thread hangs, and interrupt it if a stop waits for it.

    No worker's deadline covers a loop, an advantage function or a role's handle. A hang gets only
    a warning, since a loop may have long work of its own.
    """
    driver = threading.get_ident()

    def may_abandon(frame: FrameType | None) -> bool:
        return watchdog.may_abandon and bool(_users_frames(frame))

    def watch(ended: threading.Event) -> None:
        since_s, named = time.monotonic(), False
        stopped_s = math.inf
        while not ended.wait(_LOOK_EVERY_S):
            frame = sys._current_frames().get(driver)  # noqa: SLF001 - Python's only way.
            now, frames = time.monotonic(), _users_frames(frame)
            stopped_s = min(stopped_s, now) if watchdog.stop.is_set() else stopped_s
            if not frames:
                since_s, named = now, False
            elif now - max(since_s, stopped_s) > _PATIENCE_AT_A_STOP_S:
                stopped_s = now  # The code gets as long again to clean up.
                abandon_where(may_abandon)
            elif now - since_s > (watchdog.timeout_s or math.inf) and not named:
                named, stack = True, traceback.StackSummary.extract(frames[:_MOST_FRAMES][::-1])
                log.warning(
                    f"No progress for {watchdog.timeout_s:g} s (cluster.timeout_s). The run waits "
                    f"for your code in the driver, at:\n{''.join(stack.format()).rstrip()}"
                )

    return in_background(watch)


def _users_frames(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    """List the frames inside a call of the user's code, innermost first. There may be none.

    The built-in loop counts as the user's code, since it calls a user's advantage function.
    """
    calling = _run_and_save, Run.update, annotated, Callbacks.call
    callers = {(f.__module__, f.__qualname__) for f in calling}
    stack = list(traceback.walk_stack(frame)) if frame else []
    for depth, (each, _) in enumerate(stack):
        module = str(each.f_globals.get("__name__"))
        if module.startswith(_FRAMEWORK) and module != built_in_loop.__module__:
            function = each.f_code.co_qualname.removesuffix(".<locals>.<listcomp>")
            return stack[:depth] if (module, function) in callers else []
    return []
