"""What the loop asks for a step's batch."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from hybridrl.batch import Batch, Trajectory
from hybridrl.data import PromptStream
from hybridrl.monitoring.rollout_log import read_rollouts
from hybridrl.prompt import Prompt
from hybridrl.rollouts.sampler import Draws, Sampler

log = logging.getLogger(__name__)


class Rollouts:
    def __init__(
        self,
        sampler: Sampler,
        prompts: PromptStream,
        prompts_per_step: int,
        draws: Draws,
        rounds: int,
        seed: int,
    ) -> None:
        self._sampler, self._prompts, self._per_step = sampler, prompts, prompts_per_step
        self._draws, self._rounds, self._seed = draws, rounds, seed
        self._begin(1, 0)

    def publish(self) -> None:
        """Wake the generators, and give them the policy's weights, verified."""
        self._sampler.wake()

    def next_batch(self) -> Batch:
        """The step's scored groups. The generators sleep when it returns."""
        groups = self._groups(self.next_prompts(), self._draws)
        if self._rounds > 1:
            groups = self._replace_flat_groups(groups)
        self._sampler.sleep()
        return Batch.of([trajectory for group in groups for trajectory in group])

    def next_prompts(self) -> list[Prompt]:
        """The next `rollout.prompts_per_step` prompts, for a loop that calls `sample` itself."""
        self._consumed += self._per_step
        return [self._prompts[i] for i in range(self._consumed - self._per_step, self._consumed)]

    def sample(
        self,
        prompts: Sequence[Prompt],
        samples: int | None = None,
        temperature: float | None = None,
    ) -> Batch:
        """Scored responses, prompt after prompt. What is not given is as in the recipe."""
        draws = dataclasses.replace(self._draws, samples=samples or self._draws.samples)
        if temperature is not None:
            changed = dataclasses.replace(draws.distribution, temperature=temperature)
            draws = dataclasses.replace(draws, distribution=changed)
        groups = self._groups(prompts, draws)
        self._sampler.sleep()
        return Batch.of([trajectory for group in groups for trajectory in group])

    def _begin(self, step: int, consumed: int) -> None:
        self._step, self._consumed = step, consumed
        self._groups_drawn = 0
        self._metrics: dict[str, float] = {}

    def _groups(self, prompts: Sequence[Prompt], draws: Draws) -> list[list[Trajectory]]:
        seed, version = (self._seed, self._step), self._step - 1
        flat = self._sampler.sample(prompts, draws, seed, version, self._groups_drawn)
        self._groups_drawn += len(prompts)
        return [flat[start : start + draws.samples] for start in range(0, len(flat), draws.samples)]

    def _replace_flat_groups(self, drawn: list[list[Trajectory]]) -> list[list[Trajectory]]:
        """DAPO's dynamic sampling. If no group ever differs, the step has the first round's."""
        for _ in range(self._rounds - 1):
            if sum(map(_differs, drawn)) >= self._per_step:
                break
            drawn += self._groups(self.next_prompts(), self._draws)
        kept = [group for group in drawn if _differs(group)][: self._per_step]
        flat = [group[0].correct or 0 for group in drawn if not _differs(group)]
        right = sum(value > 0 for value in flat) / len(drawn)
        wrong = len(flat) / len(drawn) - right
        rewards = [each.reward for group in drawn for each in group if each.reward is not None]
        self._metrics = {
            "sampling/groups_drawn": len(drawn),
            "sampling/all_right": right,
            "sampling/all_wrong": wrong,
            "sampling/reward": sum(rewards) / max(1, len(rewards)),
        }
        if len(kept) < self._per_step:
            log.warning(
                f"Step {self._step}: only {len(kept)} of {len(drawn)} groups had rewards that "
                f"differ ({right:.0%} all right, {wrong:.0%} all wrong), so it trains on fewer. "
                "Raise algorithm.sampling_rounds, or use data nearer the model's level."
            )
        return kept or drawn[: self._per_step]


class Replay(Rollouts):
    """Another run's saved rollouts, step for step, with no generator."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._begin(1, 0)

    def publish(self) -> None:
        pass

    def next_batch(self) -> Batch:
        return Batch.of(read_rollouts(self._folder, self._step))


def _differs(group: Sequence[Trajectory]) -> bool:
    return len({each.reward for each in group if each.reward is not None}) > 1
