"""`Run`: the object that a loop is handed, once the workers are up."""

import contextlib
import copy
import json
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.algorithms.supervised import SupervisedAlgorithm
from hybridrl.cluster import object_store
from hybridrl.cluster.group import Pending
from hybridrl.cluster.pool import ResourcePool
from hybridrl.cluster.signals import abandonable
from hybridrl.core import run_files
from hybridrl.core.batch import Batch, without_routes
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import RunError, StopRequested
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.driver.branching import starting_point
from hybridrl.driver.build import Builder
from hybridrl.driver.callbacks import Callbacks
from hybridrl.driver.named_code import algorithm_of
from hybridrl.driver.patience import Patience
from hybridrl.driver.preflight import Preflight
from hybridrl.driver.recorder import Recorder, evaluate, evaluation_is_pending
from hybridrl.driver.resume import steering_after
from hybridrl.driver.saver import Saver
from hybridrl.outputs.checkpoints.store import CheckpointStore, Manifest
from hybridrl.outputs.monitoring.display import Display
from hybridrl.outputs.monitoring.profiling import Stopwatch
from hybridrl.rollout.source import BatchSource, Position
from hybridrl.workers.custody import held_by, holders_of
from hybridrl.workers.policy import PolicyGroup
from hybridrl.workers.role import Role, annotated

log = logging.getLogger(__name__)

_SAVE_AGAIN_S = 30.0


class Run:
    """The parts that a loop uses. `hybridrl.train` makes it.

    A loop calls `remaining_steps`, `annotate`, `update` and `record`. It or a callback may call
    `save` and `stop`. The other public methods are for the code that runs the loop, which saves the
    last step however the loop ends.
    """

    recipe: Recipe
    algorithm: Algorithm | SupervisedAlgorithm
    rollouts: BatchSource
    policy: PolicyGroup
    roles: dict[str, Role[Any]]
    state: dict[str, Any]
    """What a loop of your own keeps from step to step, as JSON values. Checkpoints hold it."""

    def __init__(
        self,
        prepared: Preflight,
        choices: ResolvedConfig,
        pool: ResourcePool,
        first: Manifest,
        saved: Manifest | None,
        display: Display,
        callbacks: Callbacks,
    ) -> None:
        is_resumed, trunk = bool(saved), prepared.trunk
        if trunk and trunk.manifest and not saved:
            saved = starting_point(trunk.manifest, first)
        self._callbacks, self._patience = callbacks, Patience(prepared.recipe, first, saved)
        if not is_resumed:  # A branch takes at least a step, even from where its trunk gave up.
            self._patience.reason = ""
        self._stop_reason, self._wants_a_save = "", False
        self.recipe = recipe = prepared.recipe
        self.algorithm = algorithm_of(recipe)
        self._prepared, self.choices, self._first = prepared, choices, first
        self._display, self._stopwatch, self.watchdog = display, Stopwatch(), pool.watchdog
        self._finished = saved.step if saved else 0
        self._unrecorded: tuple[Batch, dict[str, Any]] | None = None
        """The batch and statistics of a step that has begun to train and is not logged yet."""
        self._position = (
            Position(
                saved.prompts_consumed, tuple(saved.prompts_owed), steering_after(saved, first)
            )
            if saved
            else Position()
        )
        self._metrics = saved.metrics if saved else {}
        self.state = copy.deepcopy(saved.state) if saved else {}
        self._state_when_finished = copy.deepcopy(self.state)

        builder = Builder(prepared, choices, pool)
        self.rollouts = builder.batch_source(display, self._stopwatch, self._position)
        self.policy = builder.policy(self.algorithm)
        self.roles = builder.roles(self.algorithm)
        groups: dict[str, Any] = {"policy": self.policy, **self.roles}
        dry_run = builder.dry_run(list(groups.values()))
        Pending.all([*(group.ready for group in groups.values()), dry_run]).result()
        if recipe.is_supervised:  # It works out ahead which rows the remaining steps have.
            self.rollouts.begin_step(self._finished + 1)
        self.rollouts.connect(self.policy, self.roles)
        store = CheckpointStore(Path(str(recipe.run.dir)), recipe.checkpoint.url)
        self._saver = Saver(store, recipe.checkpoint, groups, pool, recipe.cluster.timeout_s, first)
        if is_resumed:
            self._saver.load(self._finished)
        else:
            self._saver.check(name for name in groups if name in recipe.roles)
            if trunk and saved:
                self._saver.load_trunk(trunk.checkpoint, saved)
        logged, is_scripted = self._finished if is_resumed else 0, bool(first.loop or callbacks)
        self._recorder = Recorder(
            prepared, pool, self.policy, display, self._stopwatch, logged, is_scripted
        )
        self._end_step(self._finished)

    def remaining_steps(self) -> Iterator[int]:
        """Yield the steps still to run, counted from 1. Each must end with a call of `record`."""
        steps = self._prepared.steps
        found = self._evaluate_between_steps()
        if self._finished > self._prepared.first_step:
            self._patience.see(self._finished, found)
        with self._display.activity("training", steps, self._finished) as advance:
            for step in range(self._finished + 1, steps + 1):
                if self._stop_reason or self._patience.reason:
                    return
                self._raise_if_stopped()
                self._recorder.begin(step)
                self.rollouts.begin_step(step)
                yield step
                if self._finished != step:
                    raise RunError(f"The loop did not call run.record for step {step}.")
                if self._wants_a_save:  # The loop has asked for it after `record`.
                    self._save_what_is_due(step, is_due=True)
                advance(step)

    def save(self) -> None:
        """Ask for a checkpoint of this step. It is kept as long as `checkpoint.keep` says."""
        self._wants_a_save = True

    def stop(self, reason: str = "run.stop was called") -> None:
        """End the run after this step, which is then evaluated, saved and exported."""
        self._stop_reason = str(reason).rstrip(".") or "run.stop was called"

    @property
    def reason_for_ending(self) -> str:
        """Why the loop has ended before the last step, if it has."""
        if self._finished >= self._prepared.steps:
            return ""
        return self._stop_reason or self._patience.reason or "the loop returned"

    def annotate(self, batch: Batch) -> Batch:
        """Add what the other roles give: reference log-probabilities, values, further rewards."""
        self._raise_if_stopped()
        # Roles that run in this thread leave it no wait in which to notice a stop.
        here = self.recipe.cluster.debug and self.watchdog.may_abandon
        with self._stopwatch("annotate"), abandonable() if here else contextlib.nullcontext():
            found = annotated(without_routes(batch), [self.policy, *self.roles.values()])
            found = held_by(self.policy, found)
        return found.merge(batch.only("model_inputs"))

    def update(self, batch: Batch, step: int) -> dict[str, Any]:
        """Train the policy, then every other role that learns. Return their statistics."""
        self._raise_if_stopped()
        self.rollouts.check_loop()
        batch = held_by(self.policy, batch)  # A loop may have called a role itself.
        self._unrecorded = batch, {}
        with self._stopwatch("train"), self._display.activity("updating"):
            calls: list[Pending[Any]] = [self.policy.learn(batch, step)]
            self.watchdog.may_abandon = False
            for role in self.roles.values():
                if role.learns_in_step(step):
                    role.mark_step_started()
                calls.append(role.learn(without_routes(batch), step))
            stats = {k: v for each in Pending.all(calls).result() for k, v in each.items()}
        self._unrecorded = batch, stats
        self._saver.end_step(step)
        return stats

    def record(self, step: int, batch: Batch, stats: Mapping[str, Any]) -> None:
        """End the step: check it, log it, and evaluate and save if they are due."""
        self._unrecorded = batch, dict(stats)
        self._end_step(step)
        self._saver.wait(block=False)
        metrics = self._recorder.measure(step, batch, self.rollouts.metrics(batch, stats))
        self._state_when_finished = json.loads(json.dumps(self.state))
        try:
            if found := self._evaluate(step):
                metrics |= found
                self._callbacks.call("on_evaluation", metrics, run=self)
            self._callbacks.call("on_step", metrics, run=self, batch=batch)
            self._state_when_finished = json.loads(json.dumps(self.state))
        finally:
            self._patience.see(step, metrics)
            self._finish(step, metrics, batch)
        self._save_what_is_due(step, self._saver.is_due(step, metrics))

    def _save_what_is_due(self, step: int, is_due: bool) -> None:
        """Save `step`, unless it is the last, whose checkpoint must wait for its evaluation."""
        is_due, self._wants_a_save = is_due or self._wants_a_save, False
        if step >= self._prepared.steps or self._stop_reason or self._patience.reason:
            return
        # The weights go first, so that a resume never starts after a step that lacks them.
        for weights_only in [True] * self._saver.weights_are_due(step) + [False] * is_due:
            self.watchdog.may_abandon = False
            # Dedicated generators need not make way for a save, and so keep their weights.
            with self.policy.resource_pool.only_reading(bool(self.choices.generator_devices)):
                self._save(weights_only=weights_only)
            self.watchdog.may_abandon = True

    def _raise_if_stopped(self) -> None:
        if self.watchdog.is_abandoning:
            raise StopRequested("The step was abandoned.")

    def _end_step(self, step: int) -> None:
        self._saver.end_step(step, keep=self._prepared.own_roles)
        self.watchdog.may_abandon = True

    def _finish(self, step: int, metrics: dict[str, Any], batch: Batch | None) -> None:
        self._finished, self._position, self._metrics = step, self.rollouts.position, metrics
        self._unrecorded = None
        if batch is not None:
            self._recorder.write(metrics, batch)

    def _finish_unrecorded(self, step: int) -> None:
        """Count a step whose updates were all made, with as much as can be logged of it."""
        batch, stats = self._unrecorded or (None, {})
        metrics = {"step": step, **self._stopwatch.metrics(), **stats}
        # Whatever kept the step from being recorded may well fail here again.
        with contextlib.suppress(Exception):
            metrics |= {} if batch is None else self.rollouts.metrics(batch, stats)
        with contextlib.suppress(Exception):
            self._state_when_finished = json.loads(json.dumps(self.state))
        with contextlib.suppress(Exception):
            self._finish(step, metrics, batch)

    def evaluate_last_step(self) -> None:
        """Evaluate where the loop ended, which is before `train.steps` if it stopped early."""
        if self._unrecorded is None:
            self._metrics = self._metrics | self._evaluate_between_steps(is_last=True)

    def _evaluate_between_steps(self, is_last: bool = False) -> dict[str, Any]:
        if not (found := self._evaluate(self._finished, is_last)):
            return {}
        metrics = {"step": self._finished, **found}
        try:
            self._callbacks.call("on_evaluation", metrics, run=self)
        finally:
            added = {name: x for name, x in metrics.items() if name not in (*found, "step")}
            self._recorder.write_evaluation(metrics, added)
        return metrics

    def _evaluate(self, step: int, is_last: bool = False) -> dict[str, Any]:
        if not evaluation_is_pending(self._prepared, step, is_last):
            return {}
        start, root = time.perf_counter(), Path(str(self.recipe.run.dir))
        folder = run_files.evaluation(root, step)
        metrics = evaluate(self.rollouts, self.policy, step, folder, root, {})
        return {**metrics, "time/evaluate": time.perf_counter() - start}

    def _save(self, halted: bool = False, weights_only: bool = False) -> None:
        metrics, state = json.loads(run_files.json_line(self._metrics)), self._state_when_finished
        consumed, owed, steering = self._position
        manifest = replace(
            self._first,
            step=self._finished,
            prompts_consumed=consumed,
            prompts_owed=list(owed),
            steering=steering,
            metrics=metrics,
            state=state,
            last_gain=self._patience.state,
            weights_only=weights_only,
        )
        self._saver.save(manifest, self._recorder.flusher(), halted)

    def save_last_step(self, cause: BaseException | None = None) -> None:
        """Save the step that the trainers have reached, once the loop returns or raises `cause`."""
        if cause:
            if not self._saver.halt(self.rollouts, cause, offloads=self.choices.offload != "none"):
                return
        else:
            self.watchdog.may_abandon = False
            self.rollouts.release_devices()
        if (step := self._saver.step_reached(self._finished)) is None:
            return
        if step > self._finished:
            self._finish_unrecorded(step)
        self._saver.wait()
        if self._saver.weights_are_due(self._finished):
            self._save(halted=bool(cause), weights_only=True)
            self._saver.wait()
        # The workers hold the only copy, so someone gets time to make room on the disk.
        timeout_s = self.recipe.cluster.timeout_s
        deadline = time.monotonic() + timeout_s
        while self._finished > self._saver.saved_step:
            self._save(halted=bool(cause))
            self._saver.wait()
            saved = self._finished == self._saver.saved_step
            if saved or time.monotonic() > deadline or self.watchdog.stop.is_set():
                break
            self.watchdog.stop.wait(min(_SAVE_AGAIN_S, timeout_s))

    @property
    def is_saved(self) -> bool:
        """Whether a checkpoint holds the last finished step."""
        return self._finished <= self._saver.saved_step

    def close(self, failed: bool) -> None:
        self.rollouts.close()
        self._saver.close()
        if self._finished > (saved := self._saver.saved_step):
            log.warning(
                f"What was learnt after step {saved}, up to step {self._finished}, is not saved."
            )
        self._recorder.close(failed)
        object_store.detach_all(holders_of(self.policy))  # A loop may have kept some batches.
