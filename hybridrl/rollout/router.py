"""The router: it sends groups to generators that have room, and finished episodes to the rewards.

The router outlives steps, and never blocks except in `wait`, `drain` and the calls that use them.
Only one thread may use it at a time.
"""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from hybridrl.backends.engine import Request
from hybridrl.cluster.group import Pending
from hybridrl.core.batch import Episode
from hybridrl.core.errors import DeviceMemoryError, WorkerLostError
from hybridrl.core.redaction import redacted
from hybridrl.core.sampling import decode_turn
from hybridrl.rollout.buffer import RolloutBuffer, RolloutGroup
from hybridrl.tasks.rewards import Score, Scorer
from hybridrl.tasks.rewards.score import FirstFailures, Response, TrainingProgress
from hybridrl.tasks.rewards.shaping import no_verifier
from hybridrl.workers.generator import GeneratorGroup, RunnerStatus
from hybridrl.workers.rewards import RewardsGroup

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class RoutingLimits:
    sequences_per_replica: int
    max_concurrent: int | None = None
    overlap_scoring: bool = True
    max_restarts: int = 0
    """How many dead replicas the router starts again. A further death ends all workers."""


@dataclass
class WorkerState:
    """The work that one rank holds. At most one call to it is in flight, so more waits here."""

    rank: int
    held: dict[str, RolloutGroup] = field(default_factory=dict)
    """The group of each unfinished request, by the request's id."""
    unsent: list[Any] = field(default_factory=list)
    call: Pending[Any] | None = None
    result: Any = None
    """What the last call returned."""

    def send(self, workers: GeneratorGroup | RewardsGroup) -> None:
        """Start the next call, if the rank has work and no call is in flight."""
        if self.held and not self.call:
            unsent, self.unsent = self.unsent, []
            self.call = workers.advance(self.rank, unsent)

    def poll(self) -> bool:
        """Return whether the call in flight has ended. If it failed, raise its error."""
        if not (self.call and self.call.done()):
            return False
        call, self.call = self.call, None
        self.result = call.result()
        return True


@dataclass
class ReplicaState(WorkerState):
    is_up: bool = True
    has_weights: bool = False
    waiting: int = 0
    """Episodes that are with their environment, and take no room in the engine."""

    @property
    def decoding(self) -> int:
        return len(self.held) - self.waiting


class Router:
    def __init__(
        self,
        generators: GeneratorGroup,
        rewards: RewardsGroup,
        buffer: RolloutBuffer,
        scoring: "Scoring",
        limits: RoutingLimits,
    ) -> None:
        self.generators, self._rewards = generators, rewards
        self._buffer, self._scoring, self._limits = buffer, scoring, limits
        self.replicas = [ReplicaState(rank) for rank in range(len(generators))]
        self._scorers = [WorkerState(rank) for rank in range(len(rewards))]
        self._queue: deque[tuple[RolloutGroup, list[Request]]] = deque()
        self._warn = FirstFailures()
        self.restarts = 0
        self.busy_s = 0.0

    @property
    def lacks_weights(self) -> bool:
        """Whether a replica has started and has had no weight sync yet."""
        return any(each.is_up and not each.has_weights for each in self.replicas)

    @property
    def calls(self) -> list[Pending[Any]]:
        return [each.call for each in (*self.replicas, *self._scorers) if each.call]

    def submit(self, groups: Iterable[RolloutGroup]) -> None:
        for group in groups:
            self._scoring.prepare(group)
            self._queue.append((group, group.requests))

    def dispatch(self, version: int | None) -> None:
        """Hand out the submitted groups, and keep a call in flight for each worker with work.

        Given the generators' `version`, also admit new groups from the buffer while there is room.
        """
        self._place_groups(version)
        for replica in self.replicas:
            if replica.has_weights:
                replica.send(self.generators)
        if self._limits.overlap_scoring or not any(each.held for each in self.replicas):
            for scorer in self._scorers:
                scorer.send(self._rewards)

    def collect(self) -> None:
        """Take in the results of the calls that have ended."""
        self._collect_episodes()
        for scorer in self._scorers:
            for key, score in scorer.result if scorer.poll() else ():
                self._add_score(scorer.held.pop(key), key, score)

    def wait(self, calls: list[Pending[Any]]) -> None:
        """Wait until one of `calls` ends. A replica's death is left for `collect` to handle."""
        try:
            Pending.wait_for_any(calls)
        except WorkerLostError:
            has_ended = any(each.call and each.call.done() for each in self.replicas)
            if not (self._limits.max_restarts and has_ended):
                raise

    def drain(self, beside: Pending[Any] | None = None) -> list[int]:
        """Wait until `beside` has ended and no running replica has a call. Return their ranks."""
        while any(each.call and each.is_up for each in self.replicas):
            calls = [each.call for each in self.replicas if each.call]
            self.wait([*calls, beside] if beside and not beside.done() else calls)
            if beside and beside.done():
                beside.result()
            self._collect_episodes()
        if beside:
            beside.result()
        return [each.rank for each in self.replicas if each.is_up]

    def call(
        self,
        ranks: Iterable[int],
        method: Callable[..., T],
        *args: Any,
        beside: Pending[Any] | None = None,
    ) -> dict[int, T]:
        """Call `method` on each of these drained replicas, and `gather` the results."""
        return self.gather({r: self.generators.call(r, method, *args) for r in ranks}, beside)

    def gather(
        self, calls: Mapping[int, Pending[T]], beside: Pending[Any] | None = None
    ) -> dict[int, T]:
        """Wait for a call to each of some drained replicas. Return the survivors' results."""
        called = [self.replicas[rank] for rank in calls]
        for replica in called:
            replica.call = calls[replica.rank]
        self.drain(beside)
        return {each.rank: each.result for each in called if each is self.replicas[each.rank]}

    def abandon_calls(self) -> None:
        """Forget the replicas' calls and their errors, since one is being raised already."""
        for replica in self.replicas:
            replica.call = None

    def _place_groups(self, version: int | None) -> None:
        """Give each group whole to the least loaded replica, which computes its prompt once."""
        limits, replicas = self._limits, [each for each in self.replicas if each.has_weights]
        in_flight = sum(len(each.held) for each in replicas)
        decoding = sum(each.decoding for each in replicas)
        while replicas:
            size = len(self._queue[0][1]) if self._queue else self._buffer.params.n
            replica = min(replicas, key=lambda each: each.decoding)
            if replica.decoding and replica.decoding + size > limits.sequences_per_replica:
                return
            if in_flight and in_flight + size > (limits.max_concurrent or in_flight + size):
                return
            if not self._queue:
                if version is None or not (group := self._buffer.admit(version, decoding)):
                    return
                self.submit([group])
            group, requests = self._queue.popleft()
            replica.unsent += [(request, group.prompt) for request in requests]
            replica.held |= {request.id: group for request in requests}
            in_flight, decoding = in_flight + size, decoding + size

    def _collect_episodes(self) -> None:
        for replica in self.replicas:
            try:
                if not replica.poll():
                    continue
            except WorkerLostError as error:
                self._restart(replica, error)
                continue
            replica.is_up = True
            if isinstance(status := replica.result, RunnerStatus):
                replica.waiting, self.busy_s = status.waiting, self.busy_s + status.busy_s
                for key, episode in status.finished:
                    self._add_episode(replica.held.pop(key), key, episode)

    def _add_episode(self, group: RolloutGroup, key: str, episode: Episode) -> None:
        for problem in episode.problems:
            self._warn(problem)
        group.episodes[key], episode.response = episode, self._scoring.decode(episode)
        responses = self._scoring.responses(group, key)
        scorer = min(self._scorers, key=lambda each: len(each.held))
        scorer.unsent += responses
        scorer.held |= {response.id: group for response in responses}

    def _add_score(self, group: RolloutGroup, key: str, score: Score) -> None:
        if score.error:  # The driver may know secrets that the worker does not.
            score = replace(score, error=redacted(score.error))
            self._warn(str(score.error))
        group.add_score(key, score)
        if group.is_complete:
            self._buffer.filter(group)

    def _restart(self, dead: ReplicaState, error: WorkerLostError) -> None:
        """Start a dead replica again, and put its unfinished requests first in the queue."""
        # With the same settings, a replica would run out of memory again.
        if self.restarts == self._limits.max_restarts or isinstance(error, DeviceMemoryError):
            raise error
        self.restarts += 1
        groups = list(dict.fromkeys(dead.held.values()))
        for group in reversed(groups):
            self._queue.appendleft((group, [x for x in group.requests if x.id in dead.held]))
        log.warning(
            f"{error} Its {len(groups)} groups go to the next free replica while it starts again "
            f"(restart {self.restarts} of {self._limits.max_restarts})."
        )
        starting = self.generators.restart(dead.rank)
        self.replicas[dead.rank] = ReplicaState(dead.rank, call=starting, is_up=False)


@dataclass(frozen=True)
class Scoring:
    """Turns finished episodes into the input of the reward functions."""

    scorer: Scorer
    tokenizer: Any
    stop_tokens: Collection[int] = ()
    steps: int = 1
    epochs_per_step: float = 0.0

    def prepare(self, group: RolloutGroup) -> None:
        """Note on the group how it is to be scored, and all that scoring it again would need."""
        prompt, bindings = group.prompt, self.scorer.bindings(group.prompt)
        group.is_scored_together = any(x.needs_group for x in bindings)
        group.columns = {name: cell for x in bindings for name, cell in x.columns().items()}
        unverified = [x.part.name for x in bindings] == [no_verifier.__name__]
        context: dict[str, Any] = {
            "own_reward": no_verifier.__name__ if unverified else prompt.reward,
            "opens_reasoning": prompt.opens_reasoning,
            "reasoning_marks": list(prompt.reasoning_marks),
            "prompt_was_text": prompt.prompt_was_text,
        }
        if any(x.form == "trl" for x in bindings):
            context["progress"] = self._progress(group)._asdict()
        group.context = {name: value for name, value in context.items() if value}

    def decode(self, episode: Episode) -> str:
        """Return the text to judge: the last of several turns, or all but the stop token."""
        if any(each["role"] == "assistant" for each in episode.turns):
            return episode.response
        tokens = episode.tokens[episode.loss_mask.argmax() :].tolist()
        return decode_turn(self.tokenizer, tokens, self.stop_tokens)

    def responses(self, group: RolloutGroup, key: str) -> list[Response]:
        """Return the responses that can be scored now that the episode `key` has finished."""
        if not group.is_scored_together:
            return [self._response(group, key)]
        return [self._response(group, x.id) for x in group.requests] if group.is_sampled else []

    def _response(self, group: RolloutGroup, key: str) -> Response:
        episode = group.episodes[key]
        response = Response(
            key,
            group.prompt,
            episode.response,
            episode.sampled,
            episode.finish_reason,
            self._progress(group),
            earned=list(episode.turn_rewards.values()),
            failure=episode.failure,
        )
        if not group.is_scored_together:
            return response
        ids = episode.tokens[episode.loss_mask.argmax() :].tolist()
        return response._replace(together=len(group.requests), token_ids=ids, turns=episode.turns)

    def _progress(self, group: RolloutGroup) -> TrainingProgress:
        epoch = group.version * self.epochs_per_step
        return TrainingProgress(group.step, group.version, self.steps, epoch)
