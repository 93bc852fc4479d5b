"""The reward worker: it keeps a pool of reward processes busy, on each node.

It also holds the episodes that it has scored, since a generator may die and be started again.
"""

import contextlib
import queue
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from hybridrl.cluster import object_store
from hybridrl.cluster.group import Pending, WorkerGroup
from hybridrl.cluster.object_store import Handle
from hybridrl.cluster.worker import Worker
from hybridrl.core.config.reward import ScoringSettings
from hybridrl.core.episode import Episode
from hybridrl.core.errors import WorkerLostError
from hybridrl.core.prompt import Prompt
from hybridrl.core.routes import share_prompt_routes
from hybridrl.tasks.rewards import RewardPool, Score, Scorer
from hybridrl.tasks.rewards.score import Response, TrainingProgress
from hybridrl.workers.stall import Stall

_LONGEST_CALL_S = 0.1
# A submitted response costs the pool about 7 KB, so any more than these wait outside it.
_MOST_SUBMITTED = 1024


class ScoringTask(NamedTuple):
    """How one group is to be scored."""

    keys: tuple[str, ...]
    """The ids of its requests. The first names the group."""
    prompt: Prompt
    progress: TrainingProgress
    together: bool


class Arrival(NamedTuple):
    """Some of the episodes that a generator has stored, and the groups that these are first of."""

    episodes: Handle
    keys: list[str]
    tasks: list[ScoringTask]


class ScorerReport(NamedTuple):
    scores: list[tuple[str, Score]]
    groups: list[str]
    """The groups whose last episode has arrived."""
    bodies: Handle | None
    """The bodies of their episodes, in order."""
    lost: list[str]
    """The episodes whose generator died before they were fetched."""


class OpenGroups:
    """Collects each group's episodes, and turns them into the input of the reward functions."""

    def __init__(self) -> None:
        self._groups: dict[str, tuple[ScoringTask, dict[str, Episode]]] = {}

    def add(self, arrivals: Sequence[Arrival]) -> tuple[list[Response], ScorerReport]:
        """Return the responses that can now be scored, and a report without scores."""
        responses, names, bodies, lost = [], [], [], []
        for arrival in arrivals:
            for task in arrival.tasks:
                self._groups |= dict.fromkeys(task.keys, (task, {}))
            try:
                episodes = arrival.episodes.fetch()
            except WorkerLostError:
                lost += arrival.keys
                continue
            for key in arrival.keys:
                task, own = self._groups.pop(key)
                own[key] = episodes[key]
                is_whole = len(own) == len(task.keys)
                ready = task.keys * is_whole if task.together else [key]
                responses += [_response(task, each, own[each]) for each in ready]
                if is_whole:
                    share_prompt_routes(group := [own[each] for each in task.keys])
                    names.append(task.keys[0])
                    bodies += [each.body() for each in group]
        return responses, ScorerReport([], names, object_store.put(bodies) if names else None, lost)


def _response(task: ScoringTask, key: str, episode: Episode) -> Response:
    response = Response(
        key,
        task.prompt,
        episode.response,
        episode.sampled,
        episode.finish_reason,
        task.progress,
        earned=list(episode.turn_rewards.values()),
        failure=episode.failure,
    )
    if not task.together:
        return response
    ids = episode.tokens[episode.loss_mask.argmax() :].tolist()
    return response._replace(together=len(task.keys), token_ids=ids, turns=episode.turns)


class RewardsWorker(Worker):
    def __init__(
        self,
        scorer: Scorer,
        settings: ScoringSettings,
        examples: list[Prompt],
        timeout_s: float | None = None,
    ) -> None:
        self._pool = pool = RewardPool(scorer, settings)
        try:
            pool.self_test(examples)
        except BaseException:
            pool.close()
            raise
        self._most_submitted = max(_MOST_SUBMITTED, 2 * settings.max_concurrent)
        self._waiting: deque[Response] = deque()
        self._open: dict[Future[list[Score]], list[str]] = {}
        self._done: queue.SimpleQueue[Future[list[Score]]] = queue.SimpleQueue()
        self._stall = Stall(timeout_s, pool.longest_call_s, pool.describe_calls)
        self._groups = OpenGroups()

    def receive(self, arrivals: Sequence[Arrival]) -> ScorerReport:
        """Fetch the episodes that have arrived, and `advance` with them."""
        responses, report = self._groups.add(arrivals)
        return report._replace(scores=self.advance(responses))

    def advance(self, responses: Sequence[Response]) -> list[tuple[str, Score]]:
        """Queue `responses`, wait briefly, and return the scores that have arrived, by id."""
        self._waiting += responses
        start, calls_ended = time.monotonic(), self._pool.calls_ended
        scored: list[tuple[str, Score]] = []
        self._submit()
        with contextlib.suppress(queue.Empty):
            while self._open and (left_s := start + _LONGEST_CALL_S - time.monotonic()) > 0:
                future = self._done.get(timeout=left_s)
                scored += zip(self._open.pop(future), future.result(), strict=True)
                self._submit()
        self._stall.allowed_s = self._pool.longest_call_s
        moved = bool(scored) or self._pool.calls_ended > calls_ended
        self._stall.note(moved or not self._open, time.monotonic() - start)
        return scored

    def close(self) -> None:
        self._pool.close()

    def _submit(self) -> None:
        while self._waiting and len(self._open) < self._most_submitted:
            group = [self._waiting.popleft() for _ in range(self._waiting[0].together)]
            future = self._pool.submit_group(group)
            self._open[future] = [each.id for each in group]
            future.add_done_callback(self._done.put)


class RewardsGroup(WorkerGroup[RewardsWorker]):
    def advance(self, rank: int, arrivals: Sequence[Arrival]) -> Pending[ScorerReport]:
        return self.call(rank, RewardsWorker.receive, arrivals)
