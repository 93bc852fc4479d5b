"""Learning from a data set: cross-entropy on its replies, and losses on its preferred ones.

As in `objectives.py`, the driver works out each loss's weight over the whole step, so the sum over
micro-batches and ranks is the same however the rows were divided.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from hybridrl.algorithms.objectives import mean_of_updates
from hybridrl.core import plugins
from hybridrl.core.batch import Batch
from hybridrl.core.config.algorithm import AlgorithmSettings
from hybridrl.core.errors import RunError
from hybridrl.core.microbatch import LossUnit, MicroBatch, ModelOutput, Objective
from hybridrl.core.sampling import SamplingParams


@dataclass(frozen=True)
class PairInputs:
    """Some pairs of a chosen and a rejected reply. Each tensor is [pairs]."""

    chosen: Tensor
    """The sum of the reply's log-probabilities, or a reward model's score. It has the gradient."""
    rejected: Tensor
    reference_chosen: Tensor
    """The same sum under the initial model. For a reward model it is 0."""
    reference_rejected: Tensor
    chosen_tokens: Tensor
    """The number of tokens in that sum."""
    rejected_tokens: Tensor
    beta: float

    @property
    def chosen_reward(self) -> Tensor:
        return self.beta * (self.chosen - self.reference_chosen)

    @property
    def rejected_reward(self) -> Tensor:
        return self.beta * (self.rejected - self.reference_rejected)

    @property
    def margin(self) -> Tensor:
        return self.chosen_reward - self.rejected_reward


def sigmoid(pairs: PairInputs) -> Tensor:
    """Return -log sigmoid(margin): Bradley and Terry's loss, and DPO's (arXiv:2305.18290)."""
    return -logsigmoid(pairs.margin)


@dataclass(frozen=True)
class CrossEntropyObjective:
    """The mean of -log p over the step's trained tokens."""

    unit: LossUnit = "token"

    fields = ("loss_weight",)
    sampling = SamplingParams()

    @property
    def roles(self) -> dict[str, str]:
        return {}

    def loss_weight(self, batch: Batch) -> float:
        return 1 / int(batch["loss_mask"].sum())

    def __call__(self, output: ModelOutput, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        assert output.logprobs is not None and output.entropy is not None
        weight = batch.fields["loss_weight"]
        total = -(output.logprobs * weight).sum()
        return total, {"loss": total, "entropy": (output.entropy * weight).sum()}

    def metrics(
        self, updates: Sequence[Mapping[str, float]], batches: Sequence[Batch], lr: float
    ) -> dict[str, Any]:
        return {**mean_of_updates(updates), "lr": lr}

    def held_out(self, sums: Tensor, references: Tensor, counts: Tensor) -> dict[str, float]:
        """Evaluate rows by the sum of each one's outputs, and the number of tokens in it."""
        return {"loss": -float(sums.sum() / counts.sum())}


@dataclass(frozen=True)
class PairObjective:
    """The mean of a loss over the step's pairs. A pair is a group: chosen, and then rejected."""

    loss: Callable[[PairInputs], Tensor]
    beta: float = 1.0
    unit: LossUnit = "group"

    fields = ("loss_weight", "reference_sum")
    sampling = SamplingParams()

    @property
    def roles(self) -> dict[str, str]:
        return {}

    def loss_weight(self, batch: Batch) -> float:
        return 2 / len(batch)

    def __call__(self, output: ModelOutput, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        # In float64, since the margin is a small difference between four large sums.
        values = output.main.double()
        sums = values.new_zeros(len(batch.counts)).index_add(0, batch.row_index, values)
        counts = torch.tensor(batch.counts, device=values.device)
        firsts = counts.cumsum(0) - counts
        found = self._of_pairs(sums, batch.fields["reference_sum"][firsts], counts)
        shares = {name: x.sum() * batch.fields["loss_weight"][0] for name, x in found.items()}
        if torch.is_grad_enabled() and not shares["loss"].requires_grad:
            raise RunError("algorithm.loss has no gradient. Compute it from chosen and rejected.")
        # A loss that is not finite may have a finite gradient. This has its update skipped.
        return shares["loss"] * (1 + 0 * shares["loss"].detach()), shares

    def metrics(
        self, updates: Sequence[Mapping[str, float]], batches: Sequence[Batch], lr: float
    ) -> dict[str, Any]:
        return {**mean_of_updates(updates), "lr": lr}

    def held_out(self, sums: Tensor, references: Tensor, counts: Tensor) -> dict[str, float]:
        """Evaluate pairs by the sum of each row's outputs, the reference's, and their tokens."""
        return {k: float(x.mean()) for k, x in self._of_pairs(sums, references, counts).items()}

    def _of_pairs(self, sums: Tensor, references: Tensor, counts: Tensor) -> dict[str, Tensor]:
        """Return the loss and the statistics, from [rows] to [pairs]. A tie is half right."""
        pairs = PairInputs(
            sums[::2],
            sums[1::2],
            references[::2],
            references[1::2],
            counts[::2],
            counts[1::2],
            self.beta,
        )
        loss = self.loss(pairs)
        if not isinstance(loss, Tensor) or loss.shape != pairs.chosen.shape:
            given = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
            raise RunError(
                f"algorithm.loss gave {given}. It must give a tensor with one value for each of "
                f"the {len(pairs.chosen)} pairs."
            )
        return {
            "loss": loss,
            "margin": pairs.margin,
            "pair_accuracy": (pairs.margin.sign() + 1) / 2,
            "chosen_reward": pairs.chosen_reward,
            "rejected_reward": pairs.rejected_reward,
        }


class SupervisedAlgorithm:
    """Stands where `Algorithm` does, for rows that have no advantages and make one update."""

    def __init__(self, settings: AlgorithmSettings) -> None:
        self.settings = settings = settings.with_preset()
        self.objective: CrossEntropyObjective | PairObjective = CrossEntropyObjective()
        if settings.loss:
            loss = plugins.choose(settings.loss, {"sigmoid": sigmoid}, "algorithm.loss")
            self.objective = PairObjective(loss, settings.beta if settings.name == "dpo" else 1.0)

    def with_advantages(self, batch: Batch) -> Batch:
        return batch

    def plan_step(
        self,
        batch: Batch,
        step: int,
        objective: Objective,
        old_logprobs: Callable[[list[Batch]], list[Batch]],
    ) -> tuple[list[Batch], Callable[[list[dict[str, float]], float], dict[str, Any]]]:
        """Return the step's one update, and the function that makes metrics of its statistics."""
        if isinstance(objective, PairObjective) and not batch["group"][::2].equal(
            batch["group"][1::2]
        ):
            raise RunError("The loop has parted a pair. Select both of a group's rows, or neither.")
        weight = torch.full(batch["loss_mask"].shape, self.objective.loss_weight(batch))
        rows = batch.with_tokens(loss_weight=weight).only("tokens", "loss_mask", *objective.fields)
        trained = {"tokens/trained": int(batch["loss_mask"].sum())}
        return [rows], lambda updates, lr: objective.metrics(updates, [rows], lr) | trained
