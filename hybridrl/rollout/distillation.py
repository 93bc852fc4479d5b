"""Rollouts for distillation, whose evaluation measures how far the student is from its teacher."""

import logging
from collections.abc import Mapping
from typing import Any

from hybridrl.algorithms.distillation import reverse_kl
from hybridrl.core.batch import Batch
from hybridrl.core.sampling import SamplingParams
from hybridrl.rollout.manager import RolloutManager
from hybridrl.workers.policy import PolicyGroup
from hybridrl.workers.role import Role
from hybridrl.workers.teacher import TeacherGroup

log = logging.getLogger(__name__)


class DistillationManager(RolloutManager):
    """Adds the held-out loss to each set's figures. Without a reward it has no accuracy."""

    def __init__(self, *arguments: Any, has_reward: bool) -> None:
        super().__init__(*arguments)
        self._has_reward = has_reward

    def connect(self, policy: PolicyGroup, roles: Mapping[str, Role[Any]]) -> None:
        super().connect(policy, roles)
        teacher = roles["teacher"]
        assert isinstance(teacher, TeacherGroup)
        teacher.ready.result()
        self._teacher = teacher

    def _evaluate_set(self, name: str, step: int) -> tuple[Batch, dict[str, Any]]:
        """Estimate the reverse KL, which takes samples from the student's whole distribution."""
        judged = super()._evaluate_set(name, step) if self._has_reward else None
        limit, samples = self._eval_params.max_new_tokens, self._eval_params.n
        params = SamplingParams(self._buffer.params.temperature, max_new_tokens=limit, n=samples)
        batch, figures = self._sample_set(name, step, params, "held-out loss")
        if self._sync.is_colocated:
            self._sleep()
        loss, low, high = reverse_kl(batch.merge(self._teacher.score(batch).result()))
        log.info(
            f"eval {name} after step {step}: loss {loss:.4g} (95%: {low:.4g} to {high:.4g}), "
            f"the KL to the teacher a token, on {len(batch) // samples:,} prompts"
        )
        plain = {key: figures[key] for key in ("length", "truncated", "prompts", "too_long")}
        batch, found = judged or (batch, plain)
        return batch, {"loss": loss, "loss_low": low, "loss_high": high, **found}
