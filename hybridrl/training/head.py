"""The output head, a chunk of positions at a time, so that whole logits never exist."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from hybridrl.sampling import Distribution, filtered


class Scores(NamedTuple):
    """One entry for each scored token. A model with a score head fills `values` only."""

    values: Tensor
    """The log-probability at the sampling temperature, or the score head's output."""
    entropy: Tensor | None = None
    kept_log_mass: Tensor | None = None
    """The log of the probability that top-k and top-p keep. It has no gradient."""


@dataclass(frozen=True)
class Head:
    distribution: Distribution = Distribution()  # noqa: RUF009 (it is immutable)
    tokens_per_chunk: int = 256

    def __call__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Scores:
        """`hidden` is [tokens, width], `weight` [vocabulary, width] and `targets` [tokens]."""
        return Scores(*_Chunked.apply(hidden, weight, bias, targets, self))

    def from_logits(self, logits: Tensor, targets: Tensor) -> Scores:
        logprobs = self._logprobs(logits)
        kept = logprobs.new_zeros(len(targets))
        if self.distribution.is_filtered:
            kept = filtered(logprobs.detach(), self.distribution).logsumexp(-1)
        entropy = -torch.linalg.vecdot(logprobs.exp(), logprobs)
        return Scores(logprobs.gather(1, targets[:, None])[:, 0], entropy, kept)

    def _logprobs(self, logits: Tensor) -> Tensor:
        temperature = self.distribution.temperature
        logits = logits.float()
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


class _Chunked(torch.autograd.Function):
    """Keeps no logits for the backward pass, and computes each chunk's again there."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head
    ) -> tuple[Tensor, ...]:
        size = head.tokens_per_chunk
        chunks = [
            head.from_logits(linear(states, weight, bias), wanted)
            for states, wanted in zip(hidden.split(size), targets.split(size), strict=True)
        ]
        logprobs, entropy, kept = (torch.cat(each) for each in zip(*chunks, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.head = head
        ctx.mark_non_differentiable(kept)
        ctx.set_materialize_grads(False)
        return logprobs, entropy, kept

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        d_logprobs, d_entropy, _ = gradients
        if d_logprobs is None:
            d_logprobs = torch.zeros_like(entropy)
        d_logprobs = d_logprobs / ctx.head.distribution.temperature
        d_hidden = torch.empty_like(hidden)
        d_weight, d_bias = (
            torch.zeros_like(each, dtype=torch.float32) if needed else None
            for each, needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        for start in range(0, len(hidden), ctx.head.tokens_per_chunk):
            part = slice(start, start + ctx.head.tokens_per_chunk)
            logprobs = ctx.head._logprobs(linear(hidden[part], weight, bias))
            # d logprob / d logit = onehot - p, and d entropy / d logit = -p (log p + entropy).
            factor = d_logprobs[part, None]
            if d_entropy is not None:
                scaled = d_entropy[part, None] / ctx.head.distribution.temperature
                factor = factor + scaled * (logprobs + entropy[part, None])
            d_logits = logprobs.exp_().mul_(-factor)
            d_logits.scatter_add_(1, targets[part, None], d_logprobs[part, None])
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden[part] = d_logits @ weight
            if d_weight is not None and weight.dtype == torch.float32:
                d_weight.addmm_(d_logits.T, hidden[part])
            elif d_weight is not None:
                d_weight += d_logits.T @ hidden[part]
        return d_hidden, d_weight, d_bias, None, None
