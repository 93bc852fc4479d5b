"""A run whose workers are up: what a loop is handed."""

import copy
import difflib
import json
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hybridrl.batch import Batch
from hybridrl.checkpoints.saver import Saver
from hybridrl.checkpoints.store import CheckpointStore, Manifest
from hybridrl.controller.pending import Pending
from hybridrl.controller.pool import ResourcePool
from hybridrl.errors import RunError, StopRequested, WeightUpdateError
from hybridrl.monitoring import trace
from hybridrl.monitoring.display import Display
from hybridrl.monitoring.memory import memory_in_use
from hybridrl.monitoring.metrics import batch_metrics
from hybridrl.monitoring.rollout_log import json_line
from hybridrl.monitoring.stopwatch import Stopwatch
from hybridrl.planning import Choices
from hybridrl.rollouts.rollouts import Replay, Rollouts
from hybridrl.rollouts.sampler import Draws
from hybridrl.running import evaluation
from hybridrl.running.assembly import Assembly, algorithm_of
from hybridrl.running.folder import RunFolder
from hybridrl.running.preparation import Prepared
from hybridrl.workers.reference import BaseWeightsReference
from hybridrl.workers.role import annotated

log = logging.getLogger(__name__)

GAP_LIMITS = {"float32": 1e-2, "float16": 0.1, "bfloat16": 0.25}
"""A `logprob_gap` above these stops the run, and one above a fifth of them is warned of."""
_MOST_STEPS_WITHOUT_A_GRADIENT = 5


class Run:
    """`recipe`, `algorithm`, `rollouts`, `policy` and `roles` are the parts that a loop uses."""

    def __init__(
        self,
        prepared: Prepared,
        choices: Choices,
        pool: ResourcePool,
        saved: Manifest | None,
        display: Display,
        stop: threading.Event,
    ) -> None:
        self.recipe = recipe = prepared.recipe
        self.algorithm = algorithm_of(recipe)
        self._prepared, self._choices, self._pool = prepared, choices, pool
        self._display, self._stop, self._stopwatch = display, stop, Stopwatch()
        self._finished = saved.step if saved else 0
        self._consumed = saved.prompts_consumed if saved else 0
        self._metrics = saved.metrics if saved else {}
        self.state: dict[str, Any] = copy.deepcopy(saved.state) if saved else {}
        """What a loop of your own keeps from step to step, as JSON values. Checkpoints hold it."""
        self._state_when_finished = copy.deepcopy(self.state)
        self._failed_steps = 0
        self._warned: set[str] = set()

        assembly = Assembly(prepared, choices, pool)
        if not recipe.rollout.replay:
            assembly.start_generation()
        self.policy = assembly.policy(self.algorithm)
        self.roles = assembly.roles(self.policy, self.algorithm)
        groups: dict[str, Any] = {"policy": self.policy, **self.roles}
        groups = {k: v for k, v in groups.items() if not isinstance(v, BaseWeightsReference)}
        rehearsed = assembly.rehearse(list(groups.values()))
        Pending.all([*(group.ready for group in groups.values()), rehearsed]).result()
        self.rollouts: Rollouts
        if recipe.rollout.replay:
            self._sampler, self.rollouts = None, Replay(Path(recipe.rollout.replay))
        else:
            self._sampler = assembly.sampler(self.policy, display, self._stopwatch, stop)
            self.rollouts = self._rollouts(assembly)
        self._dir = Path(str(recipe.run.dir))
        self._store = CheckpointStore(self._dir)
        self._saver = Saver(self._store, recipe.checkpoint, groups, recipe.cluster.timeout_s)
        if saved:
            self._saver.load(saved.step)
        self._folder = RunFolder(self._dir, recipe.run, self._finished)

    def remaining_steps(self) -> Iterator[int]:
        """The steps still to run, counted from 1. Each must end with a call of `record`."""
        steps = self._prepared.steps
        self._evaluate(self._finished)
        with self._display.activity("training", steps, self._finished) as advance:
            for step in range(self._finished + 1, steps + 1):
                if self._stop.is_set():
                    raise StopRequested("Stopped between two steps.")
                if step in self.recipe.run.profile:
                    trace.start_recording()
                    self._pool.everywhere(trace.start_recording).result()
                self._stopwatch.restart()
                self.rollouts._begin(step, self._consumed)
                yield step
                if self._finished != step:
                    raise RunError(f"The loop did not call run.record for step {step}.")
                advance(step)

    def annotate(self, batch: Batch) -> Batch:
        """With what the other roles add: reference log-probabilities, values, further rewards."""
        with self._stopwatch("annotate"):
            return annotated(batch, list(self.roles.values()))

    def update(self, batch: Batch, step: int) -> dict[str, Any]:
        """Train the policy, then every other role that learns. Returns their statistics."""
        with self._stopwatch("train"), self._display.activity("updating"):
            calls: list[Pending[Any]] = [self.policy.update(batch, step)]
            calls += [role.learn(batch, step) for role in self.roles.values()]
            return {k: v for stats in Pending.all(calls).result() for k, v in stats.items()}

    def record(self, step: int, batch: Batch, stats: Mapping[str, Any]) -> None:
        """End the step: check it, log it, and evaluate and save if they are due."""
        metrics = {"step": step, **batch_metrics(batch), **stats, **self.rollouts._metrics}
        self._check(metrics)
        metrics |= self._memory()
        self._saver.settle(block=False)
        metrics |= self._stopwatch.metrics()
        self._display.step(metrics, self._prepared.steps)
        if step in self.recipe.run.profile:
            workers = self._pool.everywhere(trace.stop_recording)
            named = [("driver", trace.stop_recording()), *workers.result()]
            trace.add_to_trace(self._dir / "trace.json.gz", named)
        self._state_when_finished = json.loads(json.dumps(self.state))
        try:
            metrics |= self._evaluate(step)
        finally:
            self._finished, self._consumed, self._metrics = step, self.rollouts._consumed, metrics
            self._folder.log_step(metrics, batch)
        if self._saver.is_due(step, metrics) and step < self._prepared.steps:
            self._save()

    def _rollouts(self, assembly: Assembly) -> Rollouts:
        rollout, prompts = self.recipe.rollout, self._prepared.prompts.train
        assert self._sampler and prompts
        draws = Draws(rollout.group_size, rollout.max_new_tokens, assembly.context.distribution)
        rounds, seed = self.algorithm.settings.sampling_rounds or 1, self.recipe.run.seed
        return Rollouts(self._sampler, prompts, rollout.prompts_per_step, draws, rounds, seed)

    def _evaluate(self, step: int) -> dict[str, Any]:
        if not (self._sampler and evaluation.is_owed(self._prepared, step)):
            return {}
        start, folder = time.perf_counter(), evaluation.folder_of(self._prepared, step)
        metrics = evaluation.evaluate(self._prepared, self._sampler, step, folder)
        return {**metrics, "time/evaluate": time.perf_counter() - start}

    def _check(self, metrics: Mapping[str, Any]) -> None:
        gap, limit = metrics.get("logprob_gap"), GAP_LIMITS[self._choices.dtype]
        if gap is not None and self._sampler and not gap <= limit / 5:
            said = (
                f"In step {metrics['step']}, sampler and trainer differ by {gap:.2g} a token "
                f"(logprob_gap), and {self._choices.dtype} stops at {limit:g}."
            )
            if not gap <= limit:
                raise WeightUpdateError(
                    f"{said} The engine does not compute the trainer's model. The step was not "
                    "saved. Run `hybridrl doctor`, or try rollout.engine=transformers."
                )
            self._warn_once("gap", said)
        self._failed_steps = self._failed_steps + 1 if metrics.get("updates_skipped") else 0
        if self._failed_steps:
            log.warning(f"Step {metrics['step']} skipped an update whose gradient was not finite.")
        if self._failed_steps >= _MOST_STEPS_WITHOUT_A_GRADIENT:
            raise RunError(
                f"The gradient was not finite in {self._failed_steps} steps in a row. Lower "
                "train.lr, or check a loss of your own, and resume."
            )
        best = self.recipe.checkpoint.best
        if best and not best.startswith("eval/") and best not in metrics:
            close = difflib.get_close_matches(best, metrics, 1, 0)[0]
            self._warn_once("best", f"checkpoint.best: no metric is called {best}. Try {close}.")

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(message)

    def _memory(self) -> dict[str, int]:
        """For each kind of process, the most that any one of them holds."""
        most: dict[str, int] = {}
        workers = self._pool.everywhere(memory_in_use).result()
        for process, usage in [("driver", memory_in_use()), *workers]:
            for kind, size in usage.items():
                name = f"memory/{process.split()[0]}/{kind}_bytes"
                most[name] = max(size, most.get(name, 0))
        return most

    def _save(self) -> None:
        recipe, fingerprints = self.recipe.model_dump(mode="json"), self._prepared.fingerprints
        metrics, state = json.loads(json_line(self._metrics)), self._state_when_finished
        manifest = Manifest(self._finished, self._consumed, recipe, fingerprints, metrics, state)
        self._saver.save(manifest, self._folder.flusher())

    def _save_last_step(self) -> None:
        """Unless the weights have already moved on, in a step that was not finished."""
        self._saver.settle()
        whole = self.policy.updated_in_step <= self._finished
        if whole and self._finished and self._finished not in self._store.steps():
            if self._sampler:
                self._sampler.sleep()
            self._save()
            self._saver.settle()
            # The workers hold the only copy, so someone gets time to make room on the disk.
            deadline = time.monotonic() + self.recipe.cluster.timeout_s
            while self._finished not in self._store.steps() and time.monotonic() < deadline:
                if self._stop.wait(min(30, self.recipe.cluster.timeout_s)):
                    break
                self._save()
                self._saver.settle()

    def _close(self) -> None:
        self._saver.close()
        self._folder.close()
