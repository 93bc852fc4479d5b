"""Handing groups to generators as they free up, and responses to the rewards as they end."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from hybridrl.controller.pending import Pending
from hybridrl.errors import StopRequested
from hybridrl.generation.engine import Completion, Request
from hybridrl.prompt import Prompt
from hybridrl.rewards import Score
from hybridrl.workers.rewards import Response


class Service(Protocol):
    """Ranks that take more work with each call, and return what they have finished."""

    def __len__(self) -> int: ...

    def advance(self, rank: int, work: Any, /) -> Pending[Any]: ...


@dataclass(frozen=True)
class Sample:
    completion: Completion
    text: str
    score: Score


class _Lane:
    """One rank, with one call under way for as long as it has work."""

    def __init__(self, service: Service, rank: int) -> None:
        self._service, self._rank = service, rank
        self._outbox: list[Any] = []
        self.load = 0
        self.call: Pending[list[Any]] | None = None

    def give(self, work: Sequence[Any]) -> None:
        self._outbox += work
        self.load += len(work)

    def keep_busy(self) -> None:
        if self.load and self.call is None:
            self.call = self._service.advance(self._rank, self._outbox)
            self._outbox = []

    def collect(self) -> list[Any]:
        if self.call is None or not self.call.done():
            return []
        finished, self.call = self.call.result(), None
        self.load -= len(finished)
        return finished


@dataclass(frozen=True)
class Scheduler:
    generators: Service
    rewards: Service
    max_sequences: int
    text_of: Callable[[Completion], str]
    stop: threading.Event
    overlap_scoring: bool = True

    def run(
        self,
        groups: Sequence[tuple[Prompt, Sequence[Request]]],
        on_progress: Callable[[int], None] = lambda finished: None,
    ) -> dict[str, Sample]:
        """Every request's outcome, by its id. A group stays on one replica, for its prompt."""
        generators = [_Lane(self.generators, rank) for rank in range(len(self.generators))]
        scorers = [_Lane(self.rewards, rank) for rank in range(len(self.rewards))]
        prompts = {request.id: prompt for prompt, requests in groups for request in requests}
        waiting = deque(requests for _, requests in groups)
        sampled: dict[str, tuple[Completion, str]] = {}
        scores: dict[str, Score] = {}
        while True:
            if self.stop.is_set():
                raise StopRequested("Generation was abandoned.")
            finished = [completion for lane in generators for completion in lane.collect()]
            self._admit(waiting, generators)
            for lane in generators:  # First, so that no device waits for the work below.
                lane.keep_busy()
            for completion in finished:
                key, text = completion.id, self.text_of(completion)
                sampled[key] = completion, text
                response = Response(key, prompts[key], text, len(completion.tokens))
                min(scorers, key=lambda lane: lane.load).give([response])
            if self.overlap_scoring or len(sampled) == len(prompts):
                for lane in scorers:
                    scores.update(lane.collect())
                    lane.keep_busy()
            on_progress(len(sampled))
            if len(scores) == len(prompts):
                return {key: Sample(*sampled[key], scores[key]) for key in prompts}
            Pending.wait_for_any([lane.call for lane in generators + scorers if lane.call])

    def _admit(self, waiting: deque[Sequence[Request]], generators: list[_Lane]) -> None:
        while waiting:
            lane = min(generators, key=lambda lane: lane.load)
            if lane.load and lane.load + len(waiting[0]) > self.max_sequences:
                return
            lane.give(waiting.popleft())
