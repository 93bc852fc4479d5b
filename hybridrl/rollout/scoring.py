"""Deciding how each group is to be scored."""

from dataclasses import dataclass
from typing import Any

from hybridrl.rollout.group import RolloutGroup
from hybridrl.tasks.rewards import Scorer
from hybridrl.tasks.rewards.score import TrainingProgress
from hybridrl.tasks.rewards.shaping import no_verifier
from hybridrl.workers.rewards import ScoringTask


@dataclass(frozen=True)
class Scoring:
    scorer: Scorer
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
            "max_new_tokens": group.scheduled_limit,
        }
        if any(x.form == "trl" for x in bindings):
            context["progress"] = self._progress(group)._asdict()
        group.context = {name: value for name, value in context.items() if value}

    def task(self, group: RolloutGroup) -> ScoringTask:
        keys = tuple(request.id for request in group.requests)
        return ScoringTask(keys, group.prompt, self._progress(group), group.is_scored_together)

    def _progress(self, group: RolloutGroup) -> TrainingProgress:
        epoch = group.version * self.epochs_per_step
        return TrainingProgress(group.step, group.version, self.steps, epoch)
