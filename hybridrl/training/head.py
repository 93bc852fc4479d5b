"""The output head, a chunk of positions at a time, so that whole logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
        """For a model whose own forward pass has to make the logits."""
        logprobs = (logits.float() / self.distribution.temperature).log_softmax(-1)
        return self._scores(logprobs, logprobs.exp() * logprobs, targets)

    def _scores(self, logprobs: Tensor, p_log_p: Tensor, targets: Tensor) -> Scores:
        kept = logprobs.new_zeros(len(targets))
        if self.distribution.is_filtered:
            kept = filtered(logprobs.detach(), self.distribution).logsumexp(-1)
        return Scores(logprobs.gather(1, targets[:, None])[:, 0], -p_log_p.sum(-1), kept)

    def _chunks(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's place, its log-probabilities, and scratch space of the same shape.

        Two buffers serve all chunks: on a CPU, fresh pages cost a third as much as the matmul.
        """
        shape = min(self.tokens_per_chunk, len(hidden)), len(weight)
        raw, output = hidden.new_empty(shape), hidden.new_empty(shape, dtype=torch.float32)
        for start in range(0, len(hidden), self.tokens_per_chunk):
            part = slice(start, start + self.tokens_per_chunk)
            count = len(hidden[part])
            logits = torch.mm(hidden[part], weight.T, out=raw[:count])
            logits = (logits if bias is None else logits.add_(bias)).float()
            if self.distribution.temperature != 1:
                logits.div_(self.distribution.temperature)
            yield part, torch.log_softmax(logits, -1, out=output[:count]), logits


class _Chunked(torch.autograd.Function):
    """Keeps no logits for the backward pass, and computes each chunk's again there."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head
    ) -> tuple[Tensor, ...]:
        chunks = [
            head._scores(logprobs, torch.exp(logprobs, out=scratch).mul_(logprobs), targets[part])
            for part, logprobs, scratch in head._chunks(hidden, weight, bias)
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
        for part, logprobs, _ in ctx.head._chunks(hidden, weight, bias):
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
