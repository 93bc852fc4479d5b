"""Recording steps and evaluations: in the terminal, the run's folder, trackers and the report."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hybridrl.cluster.group import WorkerGroup
from hybridrl.cluster.pool import ResourcePool
from hybridrl.core import run_files
from hybridrl.core.batch import Batch
from hybridrl.core.run_files import json_line, json_rows
from hybridrl.driver.alarms import Alarms
from hybridrl.driver.next_commands import branch_for_advice
from hybridrl.driver.preflight import Preflight
from hybridrl.outputs.monitoring import profiling
from hybridrl.outputs.monitoring.display import Display
from hybridrl.outputs.monitoring.history import History
from hybridrl.outputs.monitoring.metrics import without_a_blank_reward
from hybridrl.outputs.monitoring.profiling import Stopwatch, memory_in_use, memory_metrics
from hybridrl.outputs.monitoring.rollout_log import lines_of
from hybridrl.outputs.monitoring.summary import responses_file
from hybridrl.outputs.monitoring.trackers import Trackers
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.report import LiveReport
from hybridrl.outputs.run_dir import Log, RunFolder
from hybridrl.outputs.storage import StorageError
from hybridrl.rollout.source import BatchSource
from hybridrl.workers.custody import log_of

log = logging.getLogger(__name__)


class Recorder:
    def __init__(
        self,
        prepared: Preflight,
        pool: ResourcePool,
        policy: WorkerGroup[Any],
        display: Display,
        stopwatch: Stopwatch,
        finished: int,
        is_scripted: bool,
    ) -> None:
        """Open the run's folder, and drop what it holds of steps after `finished`."""
        recipe = prepared.recipe
        self._pool, self._policy, self._display, self._stopwatch = pool, policy, display, stopwatch
        self._steps, self._profiled = prepared.steps, recipe.run.profile
        self._is_supervised = recipe.is_supervised
        self._has_only_a_teacher = recipe.algorithm.name == "distill" and not recipe.names_a_reward
        self._logged: tuple[int, Log] = 0, ()
        self._dir = folder = Path(str(recipe.run.dir))
        hosts = policy.broadcast(profiling.start_clock).result() if len(policy) > 1 else []
        plan = {**prepared.plan.to_json(), "steps": prepared.steps, "policy_hosts": hosts}
        plan["first_step"] = finished + 1

        def describe(files: OwnFiles) -> None:
            assert prepared.record
            prepared.record.write(files)
            files.write(run_files.PLAN, [json_line(plan)])

        self._folder = RunFolder(folder, recipe.run, finished, describe)
        self._history = History.of(folder, recipe.model_dump(mode="json"), plan)
        self._alarms = Alarms(self._history, partial(branch_for_advice, recipe, is_scripted))
        self._report = LiveReport(folder, self._folder.files.write)
        if recipe.tracking.trackers:
            with contextlib.suppress(StorageError):  # A full disk does not end a run.
                self._folder.files.claim(run_files.TRACKER_ID)
        self._trackers = Trackers(recipe, folder, finished)
        if not finished:  # Restarted workers track anew, and do not evaluate step 0 again.
            for summary in json_rows(run_files.evaluation(folder, 0) / run_files.SUMMARY):
                self._trackers.log(summary)

    def begin(self, step: int) -> None:
        if step in self._profiled:
            profiling.start_recording()
            self._pool.run_in_every_process(profiling.start_recording)
        self._stopwatch.restart()

    def measure(self, step: int, batch: Batch, stats: Mapping[str, Any]) -> dict[str, Any]:
        """Add times and memory to `stats`, and show them. Raise if the run must not go on."""
        metrics = self._meaningful({"step": step, **stats})
        self._alarms.check(metrics)
        if self._folder.wants_rollouts(step):
            self._logged = step, log_of(self._policy, batch).result()
        readings = self._pool.run_in_every_process(profiling.readings)
        if seconds := {rank: x for _, (_, clocks) in readings for rank, x in clocks.items()}:
            metrics |= profiling.rank_metrics([seconds[rank] for rank in sorted(seconds)])
        workers = [(process, usage) for process, (usage, _) in readings]
        metrics |= memory_metrics([("driver", memory_in_use()), *workers])
        metrics |= self._stopwatch.metrics()
        self._display.step(metrics, self._steps, self._is_supervised)
        if not self._is_supervised:  # Its replies are the data's, and not the model's.
            reward = float(batch["reward"][0]) if "reward/mean" in metrics else None
            prompt, first = batch["prompt"][0], batch.only("response").select([0])
            answer = batch["answer"][0]
            self._display.sample(step, prompt, lambda: first["response"][0], reward, answer)
        if step in self._profiled:
            named = [("driver", profiling.stop_recording())]
            named += self._pool.run_in_every_process(profiling.stop_recording)
            try:
                self._folder.files.claim(run_files.TRACE)
                profiling.add_to_trace(self._dir / run_files.TRACE, named)
            except (OSError, StorageError) as error:
                log.warning(f"Step {step}'s trace could not be written: {error}.")
        return metrics

    def write(self, metrics: dict[str, Any], batch: Batch) -> None:
        """Log a step without waiting: the folder, trackers and report each have a thread."""
        (step, rollouts), self._logged = self._logged, (0, ())
        # After a failure the step may not have been measured, nor its lines made.
        metrics = self._meaningful(metrics)
        self._folder.log_step(metrics, rollouts if step == metrics["step"] else lines_of(batch))
        self._pass_on(metrics)
        self._alarms.warn(metrics)

    def write_evaluation(self, metrics: Mapping[str, Any], added: Mapping[str, Any]) -> None:
        """Pass on an evaluation that is no part of a step. Its files lack only what is `added`."""
        name = run_files.evaluation(Path(), metrics["step"]) / run_files.SUMMARY
        for summary in list(json_rows(self._dir / name)) if added else ():
            with contextlib.suppress(StorageError):  # A full disk does not end a run.
                self._folder.files.write(str(name), [json_line({**summary, **added})])
        self._pass_on(metrics)

    def flusher(self) -> Callable[[], None]:
        return self._folder.flusher()

    def close(self, failed: bool) -> None:
        try:
            self._folder.close()
        finally:
            self._report.close()
            self._trackers.close(failed)

    def _meaningful(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Leave out the reward of a distillation that has none. A role or a loop may give one."""
        if self._has_only_a_teacher and "reward/mean" not in self._history.columns:
            return without_a_blank_reward(metrics)
        return metrics

    def _pass_on(self, metrics: Mapping[str, Any]) -> None:
        self._history.add(metrics)
        self._trackers.log(metrics)
        self._report.outdate()


def evaluation_is_pending(prepared: Preflight, step: int, is_last: bool = False) -> bool:
    """Return whether a run's evaluation after `step` is due, and has not been finished."""
    every = prepared.recipe.eval.every
    ends = prepared.first_step, prepared.steps
    due = is_last or step in ends or (every is not None and step % every == 0)
    possible = bool(prepared.prompts.eval) and not prepared.recipe.rollout.replay
    summary = run_files.evaluation(Path(), step) / run_files.SUMMARY
    return due and possible and not OwnFiles(Path(str(prepared.recipe.run.dir))).owns(str(summary))


def evaluate(
    source: BatchSource,
    policy: WorkerGroup[Any],
    step: int,
    folder: Path,
    root: Path,
    about: Mapping[str, Any],
    notes: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Write each set's responses and the summary into `folder`, and return the metrics.

    `root` is the folder whose mark lists these files. `about` names the model in the summary,
    and `notes` go beside the figures there.
    """
    files, heading = OwnFiles(root), {"step": step, **about}

    def write(path: Path, lines: Log) -> None:
        try:
            files.write(str(path.relative_to(root)), lines)
        except StorageError as error:  # A full disk does not end a run.
            log.warning(f"{path} could not be written: {error}.")

    metrics: dict[str, Any] = {}
    earlier = next(json_rows(folder / run_files.SUMMARY), {})
    # The summary keeps the figures of other sets on which the same model was evaluated.
    kept = earlier if heading.items() <= earlier.items() else {}
    for name, batch, found in source.evaluate(step):
        if batch is not None:
            write(responses_file(folder, name), log_of(policy, batch).result())
        metrics |= {f"eval/{name}/{key}": value for key, value in found.items()}
        kept = {key: value for key, value in kept.items() if not key.startswith(f"eval/{name}/")}
    write(folder / run_files.SUMMARY, [json_line({**heading, **kept, **metrics, **(notes or {})})])
    return metrics
