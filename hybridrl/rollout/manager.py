"""Rollouts as a batch source. The order of wake, weight sync, generation and sleep is all here.

    manager       decides when generators wake, take weights, generate and sleep
    buffer        holds the groups in flight, and bounds their staleness
    router        sends groups to generators, and finished episodes to the rewards
    weight sync   carries the policy's weights to the generators

Colocated generators sleep while the trainer works, and unfinished episodes wait for the next
step. Dedicated generators never sleep: with `rollout.max_staleness`, a background thread keeps
them generating from the end of one `next_batch` until the next weight sync.
"""

import dataclasses
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hybridrl.cluster.group import Pending
from hybridrl.cluster.watchdog import Watchdog
from hybridrl.core.batch import Batch
from hybridrl.core.errors import DeviceMemoryError, InputError, StopRequested
from hybridrl.core.prompt import Prompt
from hybridrl.core.sampling import SamplingParams
from hybridrl.core.stored import Place, batch_of_headers
from hybridrl.outputs.monitoring.display import Display
from hybridrl.outputs.monitoring.metrics import (
    batch_metrics,
    evaluation_metrics,
    log_evaluation,
    staleness_metrics,
)
from hybridrl.outputs.monitoring.profiling import Stopwatch
from hybridrl.rollout.buffer import RolloutBuffer
from hybridrl.rollout.group import RolloutGroup, episodes_of
from hybridrl.rollout.pass_rate_log import PassRateLog
from hybridrl.rollout.router import Router
from hybridrl.rollout.weight_sync import GapProbe, WeightSync
from hybridrl.tasks.data import Prompts
from hybridrl.tasks.data.made_rows import as_stored
from hybridrl.tasks.rewards import ErrorWatch
from hybridrl.workers.custody import held_by
from hybridrl.workers.generator import GeneratorWorker
from hybridrl.workers.policy import PolicyGroup
from hybridrl.workers.role import Role

_SAMPLE = "run.rollouts.sample"


class RolloutManager:
    """Samples and scores episodes with the policy's weights. It follows `BatchSource`."""

    def __init__(
        self,
        buffer: RolloutBuffer,
        router: Router,
        sync: WeightSync,
        probe: GapProbe | None,
        prompts: Prompts,
        eval_params: SamplingParams,
        display: Display,
        stopwatch: Stopwatch,
        watchdog: Watchdog,
        pass_rate_log: PassRateLog | None = None,
    ) -> None:
        self._buffer, self._router, self._sync, self._probe = buffer, router, sync, probe
        self._prompts, self._eval_params = prompts, eval_params
        self._display, self._stopwatch, self._watchdog = display, stopwatch, watchdog
        self._pass_rate_log, self.position = pass_rate_log, buffer.position
        self._has_given_a_batch = False
        self._watch_errors = ErrorWatch()
        self._version = 0
        """Of the weights that the generators took last."""
        self._is_synced = False
        """Whether the generators are awake, and the trainer has had no turn since their sync."""
        self._generates_ahead = False
        self._background: tuple[threading.Thread, threading.Event] | None = None
        self._background_error: Exception | None = None
        self.begin_step(1)

    def connect(self, policy: PolicyGroup, roles: Mapping[str, Role[Any]]) -> None:
        Pending.all([self._router.generators.ready, policy.ready]).result()
        self._policy, self._endpoints = policy, self._sync.connect(policy)
        self._measured_since, self._waited_s = time.monotonic(), 0.0

    def begin_step(self, step: int) -> None:
        self._step, self._groups_handed_out = step, 0
        self._metrics: dict[str, float] = {}

    def publish(self) -> None:
        """Wake the generators and sync the policy's weights. `next_batch` does so if need be."""
        # If earlier steps left a complete batch, colocated generators would only sleep again.
        if not (self._sync.is_colocated and self._buffer.is_complete()):
            self._wake_and_sync(self._step - 1)

    def next_batch(self) -> Batch:
        """Generate until the step's groups are scored, and put colocated generators to sleep."""
        self._stop_background()
        self._buffer.begin(self._step)
        self.publish()
        if self._probe and self._is_synced:
            self._probe.sample(self._router, self._step)
        self._generate(self._step - 1)
        groups, drawn, queue_metrics = self._buffer.take()
        self._check_scores(drawn)
        self.position, self._has_given_a_batch = self._buffer.position, True
        if self._pass_rate_log and "prompts/seen" in queue_metrics:
            self._pass_rate_log.note_step(self._step)
        self._metrics = queue_metrics | self._idle_metrics()
        is_async = self._buffer.backlog.max_staleness > 0
        self._generates_ahead = is_async and not self._sync.is_colocated
        self._sleep()
        batch = self._batch_of(groups)
        self._metrics |= staleness_metrics(batch, self._step)
        if self._probe:
            self._metrics |= self._probe.compare(self._policy)
        return batch

    def next_prompts(self) -> list[Prompt]:
        """Return the next `rollout.prompts_per_step` prompts, for a loop that calls `sample`."""
        self._stop_background()
        prompts = self._buffer.next_prompts(self._step)
        self.position = self._buffer.position
        self._start_background()
        return prompts

    def sample(
        self,
        prompts: Sequence[Prompt | Mapping[str, Any]],
        samples: int | None = None,
        temperature: float | None = None,
    ) -> Batch:
        """Return scored episodes, prompt after prompt. What is not given is as in the recipe."""
        step, params = self._step, self._buffer.params
        temperature = params.temperature if temperature is None else temperature
        params = dataclasses.replace(params, n=samples or params.n, temperature=temperature)
        groups = [
            self._buffer.group_of(prompt, params, ("sample", step, i), step - 1, step)
            for i, prompt in enumerate(map(self._as_prompt, prompts), self._groups_handed_out)
        ]
        self._wake_and_sync(step - 1)
        self._generate(step - 1, groups)
        self._check_scores(groups)
        self._sleep()
        return self._batch_of(groups)

    def check_loop(self) -> None:
        if not self._has_given_a_batch and (unheeded := self._buffer.settings_of_batches):
            raise InputError(
                f"This loop trains without run.rollouts.next_batch(), so {', '.join(unheeded)} "
                "would have no effect. Take each batch from there, and choose its prompts with "
                "curriculum.hook. Or set algorithm.sampling_rounds=1 and rollout.max_staleness=0, "
                "with no curriculum keys."
            )

    def evaluate(self, step: int) -> Iterator[tuple[str, Batch, dict[str, Any]]]:
        """Sample each evaluation set with seeds of its own, so that training is not changed."""
        for name in self._prompts.eval:
            yield name, *self._evaluate_set(name, step)
        # The next step samples from the same weights, so the engines keep them until the trainer's
        # devices get a call. It must not depend on what the evaluation has left in their caches.
        if self._is_synced:
            self._router.call(self._router.drain(), GeneratorWorker.clear_cache)
            self._policy.resource_pool.before_next_call = self._sleep
        self._start_background()

    def metrics(self, batch: Batch, stats: Mapping[str, Any]) -> dict[str, Any]:
        """Return the step's metrics, with one `logprob_gap` over trained and probed tokens."""
        own = self._metrics
        found = {**batch_metrics(batch), **stats, **own}
        if (probed := own.get("tokens/probed")) and (current := stats.get("tokens/current")):
            total = probed * own["logprob_gap"] + current * stats["logprob_gap"]
            found["logprob_gap"] = total / (probed + current)
        return found

    def close(self) -> None:
        self._generates_ahead, self._policy.resource_pool.before_next_call = False, None
        self._stop_background(raising=False)
        if self._pass_rate_log:
            self._pass_rate_log.close()

    def release_devices(self) -> None:
        self.close()
        if self._sync.is_colocated:
            self._router.abandon_calls()
            self._sleep()

    def _as_prompt(self, given: Prompt | Mapping[str, Any]) -> Prompt:
        if isinstance(given, Prompt):
            return given
        assert self._buffer.curriculum
        return self._buffer.curriculum.read(as_stored(given, _SAMPLE), _SAMPLE)

    def _evaluate_set(self, name: str, step: int) -> tuple[Batch, dict[str, Any]]:
        params = self._eval_params
        batch, found = self._sample_set(name, step, params, "eval")
        log_evaluation(f"eval {name} after step {step}", batch, found, params.max_new_tokens)
        return batch, found

    def _sample_set(
        self, name: str, step: int, params: SamplingParams, purpose: str
    ) -> tuple[Batch, dict[str, Any]]:
        """Return an evaluation set's episodes and their figures. `purpose` is part of each seed."""
        sets, seed = self._prompts, (self._buffer.seed, purpose, name)
        groups = [
            RolloutGroup(prompt, params, (*seed, i), step, step, is_trained=False)
            for i, prompt in enumerate(sets.eval[name])
        ]
        self._wake_and_sync(step)
        self._generate(step, groups, "evaluate")
        self._check_scores(groups)
        episodes = [episodes_of([group], number) for number, group in enumerate(groups)]
        left_out = sets.too_long.get(name, 0), sets.unscorable.get(name, 0)
        batch = batch_of_headers([x for own in episodes for x in own], _places_of(groups))
        return batch, evaluation_metrics(episodes, *left_out)

    def _wake_and_sync(self, version: int) -> None:
        """Give each running replica the policy's weights, verified, unless it has them.

        The KV cache wakes last, once the transfer's buffers are gone and the trainer has offloaded.
        """
        router, self._policy.resource_pool.before_next_call = self._router, None
        with self._stopwatch("reshard"):
            self._stop_background()
            if self._is_synced and version == self._version and not router.lacks_weights:
                return
            ranks = router.drain()
            try:
                pids = router.call(ranks, GeneratorWorker.wake_weights)
                sending = self._sync.send(self._policy, pids)
                updated = router.call(
                    pids, GeneratorWorker.update_weights, self._endpoints, version, beside=sending
                )
            except DeviceMemoryError as error:
                error.resharding = True
                raise
            for rank in router.call(updated, GeneratorWorker.wake_cache):
                router.note_weights(rank)
            self._is_synced, self._version = True, version

    def _generate(
        self, version: int, groups: Sequence[RolloutGroup] | None = None, activity: str = "generate"
    ) -> None:
        """Generate and score until `groups` are complete, or else the buffer's next batch is."""
        router, buffer, colocated = self._router, self._buffer, self._sync.is_colocated
        start = time.monotonic()
        router.submit(groups or ())
        watched = buffer.groups.values() if groups is None else groups
        others = router.episodes_finished - sum(len(each.episodes) for each in watched)
        incomplete = deque(groups or ())
        total = sum(len(each.requests) for each in groups or ())
        total = total or buffer.backlog.per_step * buffer.params.n

        def is_complete() -> bool:
            while incomplete and incomplete[0].is_complete:
                incomplete.popleft()
            return buffer.is_complete() if groups is None else not incomplete

        with self._display.activity(activity, total) as show:
            while not is_complete():
                self._wake_and_sync(version)  # Again only for a replica that has restarted.
                with self._stopwatch(activity):
                    while True:
                        if self._watchdog.is_abandoning:
                            raise StopRequested("Generation was abandoned.")
                        router.collect()
                        show(min(total, router.episodes_finished - others))
                        if is_complete() or router.lacks_weights:
                            break
                        # Colocated generators start no new group if they are about to sleep.
                        admits = groups is None and not (colocated and buffer.is_sampled())
                        router.dispatch(version if admits else None)
                        router.wait()
        if activity == "generate":
            self._waited_s += time.monotonic() - start

    def _sleep(self) -> None:
        """Give the trainer its turn: colocated generators sleep, and others may generate ahead."""
        self._policy.resource_pool.before_next_call = None
        with self._stopwatch("reshard"):
            self._stop_background()
            if self._is_synced and self._sync.is_colocated:
                self._router.call(self._router.drain(), GeneratorWorker.sleep)
            self._is_synced = False
            self._start_background()

    def _start_background(self) -> None:
        if self._generates_ahead:
            stop = threading.Event()
            thread = threading.Thread(None, self._generate_ahead, "rollouts", [stop], daemon=True)
            self._background = thread, stop
            thread.start()

    def _generate_ahead(self, stop: threading.Event) -> None:
        try:
            while not (stop.is_set() or self._watchdog.is_abandoning):
                self._router.collect()
                self._router.dispatch(self._version)
                if not stop.is_set():  # Otherwise `collect` may have cleared its ring of the bell.
                    self._router.bell.wait()
        except Exception as error:
            self._background_error = error

    def _stop_background(self, raising: bool = True) -> None:
        """Take the router back from the background thread, and raise any error that it met."""
        if self._background:
            (thread, stop), self._background = self._background, None
            stop.set()
            self._router.bell.set()
            thread.join()
        if self._background_error and raising:
            raise self._background_error

    def _check_scores(self, groups: Sequence[RolloutGroup]) -> None:
        self._watch_errors([score for group in groups for score in group.scores.values()])

    def _batch_of(self, groups: Sequence[RolloutGroup]) -> Batch:
        episodes = episodes_of(groups, self._groups_handed_out)
        self._groups_handed_out += len(groups)
        return held_by(self._policy, batch_of_headers(episodes, _places_of(groups)))

    def _idle_metrics(self) -> dict[str, float]:
        """Return the shares of time that trainer and generators have idled since the last call."""
        now, router = time.monotonic(), self._router
        span = now - self._measured_since
        found = {
            "idle/trainer": self._waited_s / span,
            "idle/generator": max(0, 1 - router.busy_s / len(router.replicas) / span),
            "restarts/generator": router.restarts,
        }
        self._measured_since, self._waited_s, router.busy_s = now, 0, 0
        return found


def _places_of(groups: Sequence[RolloutGroup]) -> list[Place]:
    return [place for group in groups for place in group.places]
