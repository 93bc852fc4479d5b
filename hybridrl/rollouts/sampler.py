"""Scored trajectories for any prompts, from the policy's current weights."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from hybridrl.batch import Trajectory
from hybridrl.generation.engine import Request
from hybridrl.monitoring.display import Display
from hybridrl.monitoring.stopwatch import Stopwatch
from hybridrl.prompt import Prompt
from hybridrl.rewards import ErrorWatch
from hybridrl.rollouts.hybrid import HybridEngine
from hybridrl.rollouts.scheduler import Sample, Scheduler
from hybridrl.sampling import Distribution


@dataclass(frozen=True)
class Draws:
    """How responses are drawn."""

    samples: int
    max_new_tokens: int
    distribution: Distribution


def seed_of(*parts: object) -> int:
    """Hashed, since engines give neighbouring seeds overlapping streams."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


class Sampler:
    def __init__(
        self, engine: HybridEngine, scheduler: Scheduler, display: Display, stopwatch: Stopwatch
    ) -> None:
        self._engine, self._scheduler = engine, scheduler
        self._display, self._stopwatch = display, stopwatch
        self._watch = ErrorWatch()

    def wake(self) -> None:
        with self._stopwatch("reshard"):
            self._engine.wake()

    def sleep(self) -> None:
        with self._stopwatch("reshard"):
            self._engine.sleep()

    def sample(
        self,
        prompts: Sequence[Prompt],
        draws: Draws,
        seed: tuple[object, ...],
        version: int,
        first_group: int = 0,
        activity: str = "generate",
    ) -> list[Trajectory]:
        """A response's draws depend on `seed`, its group's number and its own, and nothing else."""
        self.wake()

        def request(prompt: Prompt, group: int, number: int) -> Request:
            own = seed_of(*seed, group, number)
            tokens = [int(token) for token in prompt.tokens]
            return Request(f"{own:x}", tokens, draws.max_new_tokens, own, draws.distribution)

        groups = [
            (prompt, [request(prompt, group, number) for number in range(draws.samples)])
            for group, prompt in enumerate(prompts, first_group)
        ]
        total = len(prompts) * draws.samples
        with self._stopwatch(activity), self._display.activity(activity, total) as on_progress:
            samples = self._scheduler.run(groups, on_progress)
        self._watch([sample.score for sample in samples.values()])
        return [
            _trajectory(group, prompt, request, samples[request.id], version)
            for group, (prompt, requests) in enumerate(groups, first_group)
            for request in requests
        ]


def _trajectory(
    group: int, prompt: Prompt, request: Request, sample: Sample, version: int
) -> Trajectory:
    completion, score = sample.completion, sample.score
    zeros, count = [0] * len(request.tokens), len(completion.tokens)
    return Trajectory(
        group=group,
        tokens=[*request.tokens, *completion.tokens],
        loss_mask=zeros + [1] * count,
        logprobs=[*zeros, *completion.logprobs],
        versions=zeros + [version] * count,
        reward=score.reward,
        finish_reason=completion.finish_reason,
        prompt=prompt.messages,
        response=sample.text,
        source=prompt.source,
        status=score.status,
        reward_parts=score.parts,
        correct=score.correct,
        answered=score.answered,
    )
