"""What a trainer minimises: the policy-gradient and value objectives, and their token losses.

Every token's loss is multiplied by `loss_weight`, which the driver worked out over the whole
update. So the sum over micro-batches and ranks is the same however the rows were divided.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hybridrl.core.batch import Batch
from hybridrl.core.config.algorithm import AlgorithmSettings
from hybridrl.core.microbatch import LossUnit, MicroBatch, ModelOutput
from hybridrl.core.sampling import SamplingParams

_LARGEST_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """The sampled tokens of some whole responses. Each tensor is [tokens]."""

    logprobs: Tensor
    """Under the weights being trained. The gradient flows through these."""
    old_logprobs: Tensor
    """Under the trainer's weights at the start of the step."""
    advantages: Tensor
    row_index: Tensor
    """The number of the response that each token is part of."""
    clip_low: float
    clip_high: float

    def response_sum(self, values: Tensor) -> Tensor:
        """Return, at each token, the sum of `values` over its response."""
        return torch.zeros_like(values).index_add(0, self.row_index, values)[self.row_index]

    def response_mean(self, values: Tensor) -> Tensor:
        return self.response_sum(values) / self.response_sum(torch.ones_like(values))


@dataclass(frozen=True)
class PolicyObjective:
    """A token loss, times the importance weight, plus the KL penalty, less the entropy bonus."""

    settings: AlgorithmSettings
    loss: Callable[[LossInputs], Tensor]
    sampling: SamplingParams

    @property
    def fields(self) -> tuple[str, ...]:
        return (
            *("advantages", "loss_weight", "logprobs", "reference_logprobs"),
            *("old_logprobs", "kept_log_mass", "current"),
        )

    @property
    def roles(self) -> dict[str, str]:
        has_kl = self.settings.kl_coef and self.settings.kl_in == "loss"
        return {"reference": "reference_logprobs"} if has_kl else {}

    @property
    def means(self) -> tuple[str, ...]:
        """The statistics that are logged as means over the trained tokens."""
        return "entropy", "clipped_share", "capped_share"

    @property
    def unit(self) -> LossUnit:
        """A user's loss may look at whole responses, as GSPO does."""
        by_token = self.loss in (clipped, cispo) and self.settings.correction_level != "sequence"
        return "token" if by_token else "row"

    def __call__(self, output: ModelOutput, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        settings, fields = self.settings, batch.fields
        logprobs, entropy, kept_log_mass, *_ = output
        assert logprobs is not None and entropy is not None and kept_log_mass is not None
        assert settings.clip_low is not None and settings.clip_high is not None
        inputs = LossInputs(
            logprobs=logprobs,
            old_logprobs=fields.get("old_logprobs", logprobs.detach()),
            advantages=fields["advantages"],
            row_index=batch.row_index,
            clip_low=settings.clip_low,
            clip_high=settings.clip_high,
        )
        # The sampler's `logprobs` are renormalised over what top-k and top-p kept.
        gap = inputs.old_logprobs - fields.get("kept_log_mass", kept_log_mass) - fields["logprobs"]
        log_ratio = inputs.response_sum(gap) if settings.correction_level == "sequence" else gap
        weight = importance_weight(log_ratio, settings.correction, settings.correction_cap)
        loss = self.loss(inputs) * weight
        if "reference" in self.roles:
            estimate = kl(logprobs, fields["reference_logprobs"], str(settings.kl_estimator))
            loss = loss + settings.kl_coef * estimate
        if settings.entropy_coef:
            loss = loss - settings.entropy_coef * entropy
        total = (loss * fields["loss_weight"]).sum()
        moved = logprobs.detach() - inputs.old_logprobs
        ratio = ratio_of(inputs.response_mean(moved) if settings.loss == "gspo" else moved)
        outside = (ratio < 1 - settings.clip_low) | (ratio > 1 + settings.clip_high)
        return total, {
            "loss": total,
            "logprob_gap": (gap.abs() * fields.get("current", 1)).sum(),
            "entropy": entropy.sum(),
            "clipped_share": outside.sum(),
            "capped_share": (ratio_of(log_ratio) > settings.correction_cap).sum(),
        }

    def metrics(
        self, updates: Sequence[Mapping[str, float]], batches: Sequence[Batch], lr: float
    ) -> dict[str, Any]:
        """Turn sums over tokens into means. Only tokens of the current weights count in the gap."""
        tokens = sum(int(batch.sums("loss_mask").sum()) for batch in batches)
        current = sum(int(batch.sums("current").sum()) for batch in batches)
        means = mean_of_updates(updates)
        for name, count in (dict.fromkeys(self.means, tokens) | {"logprob_gap": current}).items():
            means[name] = means[name] * len(batches) / count if count else None
        return {**means, "lr": lr, "tokens/trained": tokens, "tokens/current": current}


@dataclass(frozen=True)
class ValueObjective:
    """PPO's clipped value loss: max((V - R)^2, (clip(V, V_old +- clip) - R)^2) / 2."""

    clip: float
    unit: LossUnit = "token"

    fields = ("values", "returns", "loss_weight")
    sampling = SamplingParams()

    @property
    def roles(self) -> dict[str, str]:
        return {"critic": "values"}

    def __call__(self, output: ModelOutput, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        values, (old, returns, weight) = output.values, (batch.fields[x] for x in self.fields)
        assert values is not None
        bounded = old + (values - old).clamp(-self.clip, self.clip)
        loss = torch.maximum((values - returns) ** 2, (bounded - returns) ** 2) / 2
        total = (loss * weight).sum()
        return total, {"loss": total}

    def metrics(
        self, updates: Sequence[Mapping[str, float]], batches: Sequence[Batch], lr: float
    ) -> dict[str, Any]:
        return {f"critic/{name}": value for name, value in mean_of_updates(updates).items()}


def ratio_of(log_ratio: Tensor) -> Tensor:
    """Exponentiate, after a clamp that keeps the ratio and its gradient from overflowing."""
    return log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO).exp()


def clipped(inputs: LossInputs) -> Tensor:
    """Return PPO's -min(r A, clip(r) A), with r the token's ratio (arXiv:1707.06347)."""
    return _surrogate(ratio_of(inputs.logprobs - inputs.old_logprobs), inputs)


def gspo(inputs: LossInputs) -> Tensor:
    """Return `clipped`, with r the geometric mean of the response's ratios (arXiv:2507.18071).

    This is the paper's token form, which has the same gradient and allows advantages by token.
    """
    mean = inputs.response_mean(inputs.logprobs.detach() - inputs.old_logprobs)
    return _surrogate(ratio_of(mean + inputs.logprobs - inputs.logprobs.detach()), inputs)


def cispo(inputs: LossInputs) -> Tensor:
    """Return -stop_gradient(clip(r)) A log p, so no token loses its gradient (arXiv:2506.13585)."""
    ratio = ratio_of(inputs.logprobs.detach() - inputs.old_logprobs)
    weight = ratio.clamp(1 - inputs.clip_low, 1 + inputs.clip_high)
    return -weight * inputs.advantages * inputs.logprobs


def kl(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """Estimate the KL. With d = log p - log p_ref: k1 = d, k2 = d^2 / 2, k3 = exp(-d) + d - 1."""
    difference = (logprobs - reference).clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    if estimator == "k1":
        return difference
    return difference**2 / 2 if estimator == "k2" else (-difference).expm1() + difference


def importance_weight(log_ratio: Tensor, correction: str, cap: float) -> Tensor:
    """Return the trainer's probability over the sampler's, truncated at `cap` or masked past it."""
    ratio = ratio_of(log_ratio.detach())
    if correction == "none":
        return torch.ones_like(ratio)
    return ratio.clamp(max=cap) if correction == "truncate" else ratio * (ratio <= cap)


def mean_of_updates(updates: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    names = dict.fromkeys(["loss", *(name for update in updates for name in update)])
    means = {name: sum(update.get(name, 0) for update in updates) / len(updates) for name in names}
    means["updates_skipped"] = round(means.pop("skipped") * len(updates))
    return means


def _surrogate(ratio: Tensor, inputs: LossInputs) -> Tensor:
    bounded = ratio.clamp(1 - inputs.clip_low, 1 + inputs.clip_high)
    return -torch.minimum(ratio * inputs.advantages, bounded * inputs.advantages)
