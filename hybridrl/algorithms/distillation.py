"""On-policy distillation: the student samples, and a teacher scores the same ids.

The teacher enters either the sampled token's advantage, whose expected gradient is that of the
reverse KL at each position, or a forward KL over its likeliest ids (Agarwal et al.,
arXiv:2306.13649). Both models' log-probabilities are at the rollouts' temperature.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import torch
from torch import Tensor

from hybridrl.algorithms.objectives import PolicyObjective
from hybridrl.core.batch import Batch, Deferred
from hybridrl.core.config.algorithm import TeacherSettings
from hybridrl.core.errors import RunError
from hybridrl.core.microbatch import CANDIDATES, MicroBatch, ModelOutput

_LEAST_REST = 1e-5
"""In float32, 1 less a sum of probabilities is mostly rounding error below this."""


@dataclass(frozen=True)
class DistillationObjective(PolicyObjective):
    """The policy-gradient loss, plus with `teacher.top_k` the forward KL to the teacher."""

    teacher: TeacherSettings

    @property
    def fields(self) -> tuple[str, ...]:
        likeliest = (CANDIDATES, "teacher_top_logprobs") if self.teacher.top_k else ()
        return *super().fields, "teacher_logprobs", *likeliest

    @property
    def roles(self) -> dict[str, str]:
        return super().roles | {"teacher": "teacher_logprobs"}

    @property
    def means(self) -> tuple[str, ...]:
        return *super().means, "teacher_kl", *["teacher_divergence"] * bool(self.teacher.top_k)

    def __call__(self, output: ModelOutput, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        fields, weight = batch.fields, self.teacher.weight
        student = fields.get("old_logprobs", output.main.detach())
        own = {"teacher_kl": (student - fields["teacher_logprobs"]).sum()}
        if not self.teacher.top_k:
            # The advantages have the sampler's log-probabilities, which filters, stale weights and
            # rounding have changed. The trainer's own take their place.
            exact = fields["advantages"] + weight * (fields["logprobs"] - student)
            batch = replace(batch, fields=fields | {"advantages": exact})
        total, statistics = super().__call__(output, batch)
        if self.teacher.top_k:
            assert output.candidate_logprobs is not None
            divergence = forward_kl(fields["teacher_top_logprobs"], output.candidate_logprobs)
            total = total + weight * (divergence * fields["loss_weight"]).sum()
            own |= {"loss": total, "teacher_divergence": divergence.sum()}
        return total, statistics | own


def with_teachers_term(batch: Batch, weight: float) -> Batch:
    """Add weight * (log p_teacher - log p_sampler) to `advantages`, in rows that are scored."""
    if "teacher_logprobs" not in batch:
        raise RunError("The advantages need the teacher's scores. Call run.annotate first.")
    weights = weight * batch["reward"].isfinite().double()
    differences = batch.sums("teacher_logprobs") - batch.sums("logprobs")
    sums = batch.sums("advantages") + weights * differences
    inputs = batch.only("advantages", "teacher_logprobs", "logprobs", "loss_mask")
    inputs = inputs.with_rows(weight=weights.float())
    return batch.with_tokens(advantages=Deferred(inputs, _with_term, sums.tolist()))


def forward_kl(teacher: Tensor, student: Tensor) -> Tensor:
    """Return KL(teacher || student), [tokens], from the log-probabilities of k ids, [tokens, k].

    All other ids together are one more outcome, so this is at most the whole KL, and equals it if
    there are none. An id at which `teacher` is -inf counts among those others.
    """
    is_absent = teacher.isneginf()
    q, p = teacher.exp(), student.masked_fill(is_absent, -torch.inf).exp()
    q_rest, p_rest = (1 - q.sum(1)).clamp(min=0), 1 - p.sum(1)
    log_ratio = q_rest.clamp(min=_LEAST_REST).log() - p_rest.clamp(min=_LEAST_REST).log()
    return (q * (teacher - student).masked_fill(is_absent, 0)).sum(1) + q_rest * log_ratio


def reverse_kl(batch: Batch) -> tuple[float, float, float]:
    """Estimate KL(student || teacher) a token from the student's samples, with a 95% interval.

    A prompt's tokens are not independent, so the interval is over groups, by the delta method.
    """
    index = batch["group"].unique(return_inverse=True)[1]
    counts = index.bincount(batch.sums("loss_mask"))
    sums = index.bincount(batch.sums("logprobs") - batch.sums("teacher_logprobs"))
    mean, error = float(sums.sum() / counts.sum()), math.inf
    if len(counts) > 1:
        error = float((sums - mean * counts).std() / counts.mean()) / math.sqrt(len(counts))
    half = NormalDist().inv_cdf(0.975) * error
    return mean, mean - half, mean + half


def _with_term(inputs: Batch) -> Tensor:
    difference = (inputs["teacher_logprobs"] - inputs["logprobs"]).where(inputs["loss_mask"], 0)
    return inputs["advantages"] + inputs.per_token(inputs["weight"]) * difference
