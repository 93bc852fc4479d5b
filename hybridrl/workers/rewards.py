"""A pool of reward processes on each node."""

from collections.abc import Sequence
from concurrent import futures
from typing import NamedTuple

from hybridrl.config.reward import ScoringSettings
from hybridrl.controller.group import WorkerGroup
from hybridrl.controller.pending import Pending
from hybridrl.controller.worker import Worker
from hybridrl.prompt import Prompt
from hybridrl.rewards import RewardPool, Score, Scorer

_LONGEST_CALL_S = 0.1


class Response(NamedTuple):
    id: str
    prompt: Prompt
    text: str
    tokens: int


class RewardsWorker(Worker):
    def __init__(self, scorer: Scorer, settings: ScoringSettings, examples: list[Prompt]) -> None:
        self._pool = RewardPool(scorer, settings)
        self._pool.self_test(examples)
        self._open: dict[futures.Future[Score], str] = {}

    def advance(self, responses: Sequence[Response]) -> list[tuple[str, Score]]:
        for each in responses:
            self._open[self._pool.submit(each.prompt, each.text, each.tokens)] = each.id
        done, _ = futures.wait(self._open, _LONGEST_CALL_S)
        return [(self._open.pop(future), future.result()) for future in done]

    def close(self) -> None:
        self._pool.close()


class RewardsGroup(WorkerGroup[RewardsWorker]):
    def advance(self, rank: int, responses: Sequence[Response]) -> Pending[list[tuple[str, Score]]]:
        return self.call(rank, RewardsWorker.advance, responses)
