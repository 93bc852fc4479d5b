"""The router: it sends groups to generators that have room, and finished episodes to the rewards.

The router outlives steps, and never blocks except in `wait`, `drain` and the calls that use them.
Only one thread may use it at a time. Its work grows with the calls that end, not with the ranks.
It sees only the episodes' headers: their bodies go from worker to worker through the object store.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from hybridrl.backends.engine import Request
from hybridrl.cluster.group import Pending
from hybridrl.core.errors import DeviceMemoryError, WorkerLostError
from hybridrl.core.redaction import redacted
from hybridrl.rollout.buffer import RolloutBuffer
from hybridrl.rollout.group import RolloutGroup
from hybridrl.rollout.ranks import Ranks, ReplicaState, WorkerState
from hybridrl.rollout.scoring import Scoring
from hybridrl.tasks.rewards import Score
from hybridrl.tasks.rewards.score import FirstFailures
from hybridrl.workers.generator import GeneratorGroup, GeneratorReport
from hybridrl.workers.rewards import Arrival, RewardsGroup, ScorerReport

log = logging.getLogger(__name__)

T = TypeVar("T")

_EPISODES_WORTH_MOVING = 64
"""Groups are scored on their own node, unless it has this many over twice another's load."""


@dataclass(frozen=True)
class RoutingLimits:
    sequences_per_replica: int
    max_concurrent: int | None = None
    overlap_scoring: bool = True
    max_restarts: int = 0
    """How many dead replicas the router starts again. A further death ends all workers."""
    listen_s: float = 0.0
    """How long a wait may take before the watchdog, which looks at every call, takes it over."""


class Router:
    def __init__(
        self,
        generators: GeneratorGroup,
        rewards: RewardsGroup,
        buffer: RolloutBuffer,
        scoring: Scoring,
        limits: RoutingLimits,
        own_scorers: Sequence[int],
    ) -> None:
        """`own_scorers` has, for each replica, the rank of the reward worker on its node."""
        self.generators, self._own_scorers = generators, own_scorers
        self._buffer, self._scoring, self._limits = buffer, scoring, limits
        self.bell = threading.Event()
        """It is set when a call ends, and cleared by `collect`."""
        self.replicas = [ReplicaState(rank) for rank in range(len(generators))]
        self._replicas = Ranks(generators, self.replicas, self.bell)
        self._scorers = Ranks(rewards, [WorkerState(n) for n in range(len(rewards))], self.bell)
        for scorer in self._scorers.states:
            self._scorers.set_load(scorer.rank, 0)
        self._unsynced = set(range(len(generators)))
        self._in_flight, self._watched_at = 0, 0.0
        self._queue: deque[tuple[RolloutGroup, list[Request]]] = deque()
        self._unplaced: dict[str, RolloutGroup] = {}
        """The sampled groups whose reward worker has yet to say where it keeps them."""
        self._warn = FirstFailures()
        self.restarts = self.episodes_finished = 0
        self.busy_s = 0.0

    @property
    def lacks_weights(self) -> bool:
        """Whether a replica has started and has had no weight sync yet."""
        return bool(self._unsynced)

    def note_weights(self, rank: int) -> None:
        self.replicas[rank].has_weights = True
        self._note_load(self.replicas[rank])

    def submit(self, groups: Iterable[RolloutGroup]) -> None:
        for group in groups:
            self._scoring.prepare(group)
            self._queue.append((group, group.requests))

    def dispatch(self, version: int | None) -> None:
        """Hand out the submitted groups, and keep a call in flight for each worker with work.

        Given the generators' `version`, also admit new groups from the buffer while there is room.
        """
        self._place_groups(version)
        self._replicas.send()
        if self._limits.overlap_scoring or not self._in_flight:
            self._scorers.send()

    def collect(self) -> None:
        """Take in the results of the calls that have ended."""
        self.bell.clear()
        self._collect_episodes()
        while self._scorers.ended:
            scorer = self._scorers.ended.popleft()
            if scorer.poll():
                self._add_scores(scorer.held, scorer.result)
            self._scorers.set_load(scorer.rank, len(scorer.held))

    def wait(self) -> None:
        """Wait until a call ends."""
        self._listen(lambda: [x.call for x in (*self.replicas, *self._scorers.states) if x.call])

    def _listen(self, calls: Callable[[], list[Pending[Any]]]) -> None:
        """Wait for the bell. Now and then the watchdog waits instead, to find hangs and stops."""
        left_s = self._watched_at + self._limits.listen_s - time.monotonic()
        if left_s <= 0 or not self.bell.wait(left_s):
            self._wait_for(calls())
            self._watched_at = time.monotonic()

    def _wait_for(self, calls: list[Pending[Any]]) -> None:
        """Wait until one of `calls` ends. A replica's death is left for `collect` to handle."""
        try:
            Pending.wait_for_any(calls)
        except WorkerLostError:
            has_ended = any(each.call and each.call.done() for each in self.replicas)
            if not (self._limits.max_restarts and has_ended):
                raise

    def drain(self, beside: Pending[Any] | None = None) -> list[int]:
        """Wait until `beside` has ended and no running replica has a call. Return their ranks."""

        def calls() -> list[Pending[Any]]:
            own = [each.call for each in self.replicas if each.call]
            return [*own, beside] if beside and not beside.done() else own

        ended: list[Pending[Any]] = []
        if beside:
            beside.when_done(lambda: ended.append(beside))
        for replica in [each for each in self.replicas if each.is_up]:
            while replica.call:
                if not self._replicas.ended:
                    self._listen(calls)
                self.bell.clear()
                if ended:
                    ended.pop().result()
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
            self._replicas.watch(replica, calls[replica.rank])
        self.drain(beside)
        return {each.rank: each.result for each in called if each is self.replicas[each.rank]}

    def abandon_calls(self) -> None:
        """Forget the replicas' calls and their errors, since one is being raised already."""
        for replica in self.replicas:
            replica.call = None

    def _place_groups(self, version: int | None) -> None:
        """Give each group whole to the least loaded replica, which computes its prompt once."""
        limits = self._limits
        while replica := self._replicas.least_loaded():
            in_flight, decoding = self._in_flight, self._replicas.total_load
            size = len(self._queue[0][1]) if self._queue else self._buffer.params.n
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
            self._in_flight += len(requests)
            self._note_load(replica)

    def _note_load(self, replica: ReplicaState) -> None:
        self._replicas.set_load(replica.rank, replica.decoding if replica.has_weights else None)
        is_unsynced = replica.is_up and not replica.has_weights
        (self._unsynced.add if is_unsynced else self._unsynced.discard)(replica.rank)

    def _collect_episodes(self) -> None:
        while self._replicas.ended:
            replica = self._replicas.ended.popleft()
            try:
                if not replica.poll():
                    continue
            except WorkerLostError as error:
                self._restart(replica, error)
                continue
            replica.is_up = True
            if isinstance(status := replica.result, GeneratorReport):
                replica.waiting, self.busy_s = status.waiting, self.busy_s + status.busy_s
                self._add_episodes(replica, status)
            self._note_load(replica)

    def _add_episodes(self, replica: ReplicaState, report: GeneratorReport) -> None:
        """Keep the headers, and tell each group's reward worker where the episodes are."""
        arrivals: dict[int, Arrival] = {}
        for key, header in report.headers:
            for problem in header.problems:
                self._warn(problem)
            group = replica.held.pop(key)
            group.episodes[key] = header
            self._buffer.note_sampled(group)
            tasks = []
            if group.scorer is None:
                group.scorer, tasks = self._scorer_for(replica), [self._scoring.task(group)]
            scorer = self._scorers.states[group.scorer]
            if scorer.rank not in arrivals:
                assert report.episodes
                arrivals[scorer.rank] = Arrival(report.episodes, [], [])
                scorer.unsent.append(arrivals[scorer.rank])
            arrivals[scorer.rank].keys.append(key)
            arrivals[scorer.rank].tasks.extend(tasks)
            scorer.held[key] = group
            if group.is_sampled:
                self._unplaced[group.requests[0].id] = group
            self._scorers.set_load(scorer.rank, len(scorer.held))
        self._in_flight -= len(report.headers)
        self.episodes_finished += len(report.headers)

    def _scorer_for(self, replica: ReplicaState) -> int:
        own, idlest = self._own_scorers[replica.rank], self._scorers.least_loaded()
        assert idlest
        is_busy = (
            len(self._scorers.states[own].held) > 2 * len(idlest.held) + _EPISODES_WORTH_MOVING
        )
        return idlest.rank if is_busy else own

    def _add_scores(self, held: dict[str, RolloutGroup], report: ScorerReport) -> None:
        first = 0
        for group in map(self._unplaced.pop, report.groups):
            assert report.bodies
            group.places = [(report.bodies, first + n) for n in range(len(group.requests))]
            first += len(group.requests)
        for key in report.lost:  # It is sampled again.
            group = held.pop(key)
            del group.episodes[key]
            self._buffer.note_sampled(group)
            self._queue.appendleft((group, [x for x in group.requests if x.id == key]))
            self.episodes_finished -= 1
        for key, score in report.scores:
            self._add_score(held.pop(key), key, score)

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
        self._in_flight -= len(dead.held)
        self.replicas[dead.rank] = fresh = ReplicaState(dead.rank, is_up=False)
        self._note_load(fresh)
        self._replicas.watch(fresh, self.generators.restart(dead.rank))
