# mypy: allow-untyped-defs
"""The output head's two passes over a slice of logits, each as one Triton kernel.

PyTorch's operators go over the logits a dozen times in float32, which on a GPU takes longer than
the matmuls. These read them once. `logits` is [tokens, width], contiguous, and not yet divided by
the temperature. `labels` [tokens] count from the slice's first column, and may lie outside it.
If `cap` is not 0, a logit x that has been divided by the temperature becomes cap * tanh(x / cap).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def summarise(
    logits: Tensor, labels: Tensor, temperature: float, cap: float = 0.0
) -> tuple[Tensor, ...]:
    """[tokens, 1] each: the label's logit or 0, the log of the slice's mass, and its entropy."""
    tokens, width = logits.shape
    found = logits.new_empty(tokens, 3, dtype=torch.float32)
    _summarise[(tokens,)](logits, labels, found, 1 / temperature, width, _BLOCK, cap)
    return found.split(1, dim=1)


def differentiate(
    logits: Tensor, labels: Tensor, temperature: float, terms: Tensor, cap: float = 0.0
) -> Tensor:
    """Overwrite the logits with their gradient.

    `terms` is [tokens, 4]: the whole vocabulary's log mass and entropy, and the gradients of the
    log-probability and of the entropy.
    """
    tokens, width = logits.shape
    grid = tokens, triton.cdiv(width, _BLOCK)
    _differentiate[grid](logits, labels, terms, 1 / temperature, width, _BLOCK, cap)
    return logits


def check(device: torch.device) -> None:
    """Raises unless both kernels run here, and agree with PyTorch's operators."""
    logits = torch.arange(3.0 * (_BLOCK + 16), device=device).view(3, -1).sin() * 4
    labels = torch.tensor([0, 7, _BLOCK + 15], device=device)
    is_label = torch.arange(_BLOCK + 16, device=device) == labels[:, None]
    logprobs = (logits / 0.5).log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs).sum(1, keepdim=True)
    expected = is_label.float() - logprobs.exp() * (1 + logprobs + entropy)

    chosen, log_total, found = summarise(logits, labels, 0.5)
    terms = torch.cat([log_total, found, logits.new_ones(3, 2)], 1)
    torch.testing.assert_close(
        [(chosen - log_total)[:, 0], found, differentiate(logits, labels, 0.5, terms)],
        [logprobs[is_label], entropy, expected / 0.5],
        rtol=1e-4,
        atol=1e-5,
    )


@triton.jit
def _tempered(raw, scale, CAP: tl.constexpr):
    x = raw.to(tl.float32) * scale
    if CAP > 0:
        x = CAP * (2 * tl.sigmoid(x * (2 / CAP)) - 1)
    return x


@triton.jit
def _summarise(logits, labels, found, scale, width, BLOCK: tl.constexpr, CAP: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    # The largest x so far, and with d = x - top the sums of exp(d) and of d exp(d).
    top = -1e30
    mass = 0.0
    moment = 0.0
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        raw = tl.load(logits + column, column < width)
        x = tl.where(column < width, _tempered(raw, scale, CAP), -1e30)
        new_top = tl.maximum(top, tl.max(x))
        shrink = tl.exp(top - new_top)
        weights = tl.exp(x - new_top)
        moment = shrink * (moment + (top - new_top) * mass) + tl.sum(weights * (x - new_top))
        mass = shrink * mass + tl.sum(weights)
        top = new_top
    label = tl.load(labels + row)
    chosen = tl.load(logits + label, (label >= 0) & (label < width), 0.0)
    tl.store(found + 3 * row, _tempered(chosen, scale, CAP))
    tl.store(found + 3 * row + 1, top + tl.log(mass))
    tl.store(found + 3 * row + 2, tl.log(mass) - moment / mass)


@triton.jit
def _differentiate(logits, labels, terms, scale, width, BLOCK: tl.constexpr, CAP: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = logits + row * width + column
    log_total = tl.load(terms + 4 * row)
    entropy = tl.load(terms + 4 * row + 1)
    d_logprob = tl.load(terms + 4 * row + 2)
    d_entropy = tl.load(terms + 4 * row + 3)
    x = _tempered(tl.load(places, column < width), scale, CAP)
    logprob = x - log_total
    gradient = tl.where(column == tl.load(labels + row), d_logprob, 0.0)
    gradient -= tl.exp(logprob) * (d_logprob + d_entropy * (logprob + entropy))
    if CAP > 0:
        gradient *= 1 - x * x / (CAP * CAP)
    tl.store(places, (gradient * scale).to(logits.dtype.element_ty), column < width)
