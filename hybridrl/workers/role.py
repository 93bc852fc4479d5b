"""A worker group that the loop calls in every step."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pydantic import BaseModel

from hybridrl.algorithms.algorithm import lowered_rewards
from hybridrl.cluster.group import Pending, W, WorkerGroup
from hybridrl.cluster.worker import Worker
from hybridrl.core.batch import Batch
from hybridrl.core.config.section import Section


class Role(WorkerGroup[W]):
    """A role of your own is built as `Group(pool, context, settings)`, on the policy's devices.

    Its workers' `state` is saved with every checkpoint.
    """

    Settings: ClassVar[type[BaseModel]] = Section
    """The type of the recipe's `roles.<name>.settings`."""

    @classmethod
    def memory_bytes(cls, settings: Any, devices: int) -> int:
        """Tell the plan how many bytes the role holds on each device."""
        return 0

    def annotate(self, batch: Batch) -> Pending[Batch]:
        """Return new fields for the step's rows, before the advantages are worked out.

        `token_rewards` [tokens] and `extra_reward` [rows] are added to the rewards. The mean of a
        row field called `metrics/<name>` is logged as `<name>`.
        """
        return Pending.of(batch.only())

    def learn(self, batch: Batch, step: int) -> Pending[dict[str, float]]:
        """Train on the step's batch, after the policy has. Returns metrics."""
        return Pending.of({})

    def learns_in_step(self, step: int) -> bool:
        return type(self).learn is not Role.learn

    def mark_step_started(self) -> None:
        """Tell the workers that their state belongs to no step until this one ends."""
        self.post(Worker.mark_step_started)


def annotated(batch: Batch, roles: Sequence[Role[Any]]) -> Batch:
    """Add every role's fields. Roles on devices of their own work at the same time."""
    for added in Pending.all([role.annotate(batch) for role in roles]).result():
        if "token_rewards" in added and "token_rewards" in batch:
            added = added.with_tokens(token_rewards=added["token_rewards"] + batch["token_rewards"])
        if "extra_reward" in added:
            extra = added["extra_reward"]
            so_far = batch["extra_reward"] if "extra_reward" in batch else 0  # noqa: SIM401
            batch = batch.with_rows(reward=batch["reward"] + extra, extra_reward=so_far + extra)
        batch = batch.merge(added.without("extra_reward", "reward"))
    if "extra_reward" in batch:
        ceilings = torch.tensor(batch["penalty"], dtype=torch.float64)
        ceilings += batch["extra_reward"].clamp(max=0)
        batch = batch.with_rows(reward=lowered_rewards(batch, batch["reward"], ceilings))
    return batch
