"""The output head, a slice of the vocabulary at a time, so that whole logits need not exist."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from hybridrl.backends.training.matmul import matmul
from hybridrl.core.devices import move_triton_cache
from hybridrl.core.microbatch import ModelOutput
from hybridrl.core.sampling import SamplingParams, filtered, kept_log_mass

log = logging.getLogger(__name__)

_SEARCHED = 256
"""Beyond top-k, so many of a token's likeliest ids are searched for the filters' threshold."""
_SORT_BYTES_PER_CHUNK_BYTE = 8


@dataclass(frozen=True)
class OutputHead:
    sampling: SamplingParams = SamplingParams()  # noqa: RUF009 (it is immutable)
    tokens_per_chunk: int = 256
    """At most this many tokens' worth of logits exist at once."""
    kernels: Any = None
    """What `triton_kernels` gave, or None for PyTorch's operators."""
    keeps_logits: bool = False
    """Whether all logits wait for the backward pass instead, which saves a matmul out of four."""
    scale: float = 1.0
    soft_cap: float | None = None
    """The model's logits are soft_cap * tanh(scale * x / soft_cap), where x is the matmul's."""
    likeliest_ids: int = 0
    """Above 0, the candidates are not given, and are so many of the model's own likeliest ids."""

    @property
    def tempered(self) -> tuple[float, float]:
        """What x is divided by, and the soft cap or 0, once the temperature is in both."""
        temperature = self.sampling.temperature
        return temperature / self.scale, (self.soft_cap or 0) / temperature

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        candidates: Tensor | None = None,
    ) -> ModelOutput:
        """Score `labels` [tokens], from `hidden` [tokens, width] and `weight` [ids, width].

        `candidates` [tokens, k] are further ids to score.
        """
        found = _Chunked.apply(hidden, weight, bias, labels, candidates, self)
        logprobs, entropy, likeliest, *of_candidates = found
        if not self.sampling.is_filtered:
            return ModelOutput(logprobs, entropy, torch.zeros_like(logprobs), None, *of_candidates)
        with torch.no_grad():
            kept, is_known = kept_log_mass(likeliest, self.sampling)
            # Only where the filters keep more ids than these is a whole row made again and sorted.
            count = max(1, self.tokens_per_chunk // _SORT_BYTES_PER_CHUNK_BYTE)
            if likeliest.shape[1] < len(weight) and len(open_rows := (~is_known).nonzero()[:, 0]):
                for rows in open_rows.split(count):
                    logits = self.temper(linear(hidden[rows], weight, bias))
                    kept[rows] = self._kept(logits.log_softmax(-1))
        return ModelOutput(logprobs, entropy, kept, None, *of_candidates)

    def from_logits(
        self, logits: Tensor, labels: Tensor, candidates: Tensor | None = None
    ) -> ModelOutput:
        """Score `labels`, for a model whose own forward pass has to make the logits."""
        logprobs = (logits.float() / self.sampling.temperature).log_softmax(-1)
        chosen = logprobs.gather(1, labels[:, None])[:, 0]
        kept = torch.zeros_like(chosen)
        if self.sampling.is_filtered:
            kept = self._kept(logprobs.detach())
        scores, ids = None if candidates is None else logprobs.gather(1, candidates), None
        if self.likeliest_ids:
            scores, ids = _largest(logprobs, self.likeliest_ids)
        return ModelOutput(chosen, -(logprobs.exp() * logprobs).sum(-1), kept, None, scores, ids)

    def temper(self, raw: Tensor, in_place: bool = True) -> Tensor:
        """Turn the matmul's output into float32 logits over the temperature."""
        divisor, cap = self.tempered
        logits = raw.to(torch.float32, copy=not in_place and (divisor, cap) != (1, 0))
        if cap:
            return logits.div_(divisor * cap).tanh_().mul_(cap)
        return logits if divisor == 1 else logits.div_(divisor)

    def _kept(self, logprobs: Tensor) -> Tensor:
        return filtered(logprobs, self.sampling).logsumexp(-1)

    def likeliest(self, logits: Tensor) -> Tensor:
        """Take the largest of each row, in no order, among which the filters mostly cut."""
        return _largest(logits, self.sampling.top_k + _SEARCHED)[0]

    def chunks(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, keeps: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield each slice of the vocabulary, and its logits as the matmul gives them.

        Cut this way, the weight is read and its gradient written once, and not once a chunk. Unless
        the caller `keeps` them, each chunk overwrites the last: on a CPU, fresh pages cost a third
        as much as the matmul.
        """
        tokens, size = len(hidden), len(weight)
        width = self.tokens_per_chunk * size // max(1, tokens)
        alignment = 16 if self.kernels else 8  # For Triton's wide loads, and for tensor cores.
        width = size if width >= size else max(alignment, width - width % alignment)
        buffer = hidden.new_empty(tokens * (size if keeps else width))
        for start in range(0, size, width):
            part = slice(start, min(size, start + width))
            shape, count = (tokens, part.stop - start), tokens * (part.stop - start)
            out = buffer[tokens * start * keeps :][:count].view(shape)
            raw = matmul(hidden, weight[part].T, out=out)
            yield part, raw if bias is None else raw.add_(bias[part])


@functools.cache
def triton_kernels(device: torch.device) -> Any:
    """Try the kernels of `head_kernels` on a GPU. Returns that module, or None if they fail."""
    try:
        from hybridrl.backends.training import head_kernels

        move_triton_cache()
        head_kernels.check(device)
    except Exception as error:  # No Triton, no C compiler, or a GPU that Triton does not know.
        log.warning("The output head is slower, since its Triton kernels do not work: %s", error)
        return None
    return head_kernels


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return at most `count` of each row's largest values, in no order, and their columns."""
    return values.topk(min(count, values.shape[1]), sorted=False)


def _within(ids: Tensor, part: slice) -> tuple[Tensor, Tensor]:
    """Return a column of the slice for each of `ids` [tokens, k], and whether it is that id's."""
    columns = (ids - part.start).clamp(0, part.stop - part.start - 1)
    return columns, columns + part.start == ids


def _summarise(raw: Tensor, labels: Tensor, part: slice, head: OutputHead) -> tuple[Tensor, ...]:
    """Do what `head_kernels.summarise` does, with PyTorch's operators."""
    logits = head.temper(raw, in_place=not head.keeps_logits)
    columns, is_label = _within(labels[:, None], part)
    logit, local = logits.gather(1, columns), logits.log_softmax(-1)
    # Any column tells the slice's mass, but the huge logit of a masked id would lose its digits.
    unmasked = logits[:1].argmax(1, keepdim=True).expand_as(columns)
    log_mass = logits.gather(1, unmasked) - local.gather(1, unmasked)
    weights = local.exp() if logits is raw and head.keeps_logits else torch.exp(local, out=logits)
    return logit * is_label, log_mass, -weights.mul_(local).sum(1, keepdim=True)


def _differentiate(
    raw: Tensor, labels: Tensor, part: slice, head: OutputHead, terms: Tensor, has_entropy: bool
) -> Tensor:
    """Do what `head_kernels.differentiate` does, with PyTorch's operators.

    d logprob / d logit = onehot - p, and d entropy / d logit = -p (log p + entropy).
    """
    logits, (divisor, cap) = head.temper(raw), head.tempered
    log_total, entropy = terms[:, :2].split(1, dim=1)
    d_logprobs, d_entropy = (terms[:, 2:] / divisor).split(1, dim=1)
    slope = (logits / cap).square_().neg_().add_(1) if cap else None
    logprobs, factor = logits.sub_(log_total), -d_logprobs
    if has_entropy:
        factor = (logprobs + entropy).mul_(-d_entropy).add_(factor)
    columns, is_label = _within(labels[:, None], part)
    d_logits = logprobs.exp_().mul_(factor).scatter_add_(1, columns, d_logprobs * is_label)
    return d_logits if slope is None else d_logits.mul_(slope)


class _Chunked(torch.autograd.Function):
    """The backward pass computes each chunk's logits again, unless the head keeps them.

    Under a filter, the third output is the log-probabilities of each token's likeliest ids.
    The last two are `ModelOutput`'s `candidate_logprobs` and `likeliest_ids`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        candidates: Tensor | None,
        head: OutputHead,
    ) -> tuple[Tensor | None, ...]:
        found, ctx.kept, likeliest = [], [], hidden.new_empty(len(hidden), 0)
        ids = labels.new_empty(len(labels), 0) if candidates is None else candidates
        at_ids = hidden.new_zeros(ids.shape)
        for part, raw in head.chunks(hidden, weight, bias, head.keeps_logits):
            if head.likeliest_ids:
                values, columns = _largest(raw, head.likeliest_ids)
                at_ids, places = _largest(torch.cat([at_ids, values], 1), head.likeliest_ids)
                ids = torch.cat([ids, columns + part.start], 1).gather(1, places)
            elif candidates is not None:
                columns, is_here = _within(ids, part)
                at_ids = raw.gather(1, columns).where(is_here, at_ids)
            if head.sampling.is_filtered:
                likeliest = head.likeliest(torch.cat([likeliest, head.likeliest(raw)], 1))
            if head.keeps_logits:
                ctx.kept.append((part, raw))
            if head.kernels:
                found.append(head.kernels.summarise(raw, labels - part.start, *head.tempered))
            else:
                found.append(_summarise(raw, labels, part, head))
        chosen, log_masses, entropies = (torch.cat(each, 1) for each in zip(*found, strict=True))
        log_total = log_masses.logsumexp(1, keepdim=True)
        log_shares = log_masses - log_total
        # The entropy of the choice of a slice, and then of the choice within it.
        entropy = (log_shares.exp() * (entropies - log_shares)).sum(1)
        logits = torch.cat([chosen.sum(1, keepdim=True), head.temper(at_ids)], 1)
        scored = torch.cat([labels[:, None], ids], 1)
        ctx.save_for_backward(hidden, weight, bias, log_total, entropy, scored, logits)
        ctx.head = head
        ctx.set_materialize_grads(False)
        likeliest = head.temper(likeliest).sub_(log_total)
        ctx.mark_non_differentiable(likeliest)
        scores = logits[:, 1:] - log_total if ids.shape[1] else None
        own_ids = ids if head.likeliest_ids else None
        return logits[:, 0] - log_total[:, 0], entropy, likeliest, scores, own_ids

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, log_total, entropy, scored, logits = ctx.saved_tensors
        d_logprobs, d_entropy, _, d_candidates, _ = gradients
        if d_logprobs is None:
            d_logprobs = torch.zeros_like(entropy)
        kernels, (divisor, cap) = ctx.head.kernels, ctx.head.tempered
        d_entropies = torch.zeros_like(entropy) if d_entropy is None else d_entropy
        labels, one_hots = scored[:, 0], None
        if d_candidates is not None:
            # The softmax's term takes the sum of all the gradients. With a label outside the
            # vocabulary it comes alone, and each id's one-hot term is added to it afterwards.
            d_scored = torch.cat([d_logprobs[:, None], d_candidates], 1)
            one_hots = d_scored * (1 - (logits / cap).square() if cap else 1) / divisor
            labels, d_logprobs = torch.full_like(labels, -1), d_scored.sum(1)
        terms = torch.stack([log_total[:, 0], entropy, d_logprobs, d_entropies], 1)
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight, d_bias = (
            torch.empty_like(each) if needed else None
            for each, needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        kept, ctx.kept = ctx.kept, []  # They are overwritten, and freed when this returns.
        for part, raw in kept or ctx.head.chunks(hidden, weight, bias):
            if kernels:
                raw = raw if one_hots is None else raw.float()  # The two terms nearly cancel.
                d_logits = kernels.differentiate(raw, labels - part.start, divisor, terms, cap)
            else:
                d_logits = _differentiate(raw, labels, part, ctx.head, terms, d_entropy is not None)
            if one_hots is not None:
                columns, is_here = _within(scored, part)
                d_logits.scatter_add_(1, columns, one_hots * is_here)
            if d_bias is not None:
                d_bias[part] = d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden += matmul(d_logits, weight[part])
            if d_weight is not None:
                matmul(d_logits.T, hidden, out=d_weight[part])
        return d_hidden, d_weight, d_bias, None, None, None
