"""Sampling from SGLang's logits as the trainer defines it.

SGLang's own sampler reports log-probabilities from before top-k and top-p, applies those two side
by side and not in turn, and heeds a request's seed only with its slower deterministic kernels.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from hybridrl.backends.engine import Request
from hybridrl.core.sampling import SamplingParams, filtered, seed_of


def sample(
    logits: Tensor, requests: Sequence[Request], lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return a token and its log-probability for each row of [rows, vocabulary].

    A row's seed and its length so far decide its random number, so all ranks draw alike, and a
    sequence that is computed again after a preemption goes on as it would have. Nothing here waits
    for a GPU.
    """
    rows_of: defaultdict[SamplingParams, list[int]] = defaultdict(list)
    for row, request in enumerate(requests):
        rows_of[request.sampling].append(row)
    # A seed has 63 bits, and a float64 takes 53.
    numbers = [(seed_of(x.seed, n) >> 10) / 2**53 for x, n in zip(requests, lengths, strict=True)]
    uniform = torch.tensor(numbers, dtype=torch.double).to(logits.device, non_blocking=True)
    if len(rows_of) == 1:
        return _sample_alike(logits, requests[0].sampling, uniform)
    tokens = logits.new_empty(len(logits), dtype=torch.long)
    logprobs = logits.new_empty(len(logits), dtype=torch.float32)
    for sampling, rows in rows_of.items():
        own = torch.tensor(rows).to(logits.device, non_blocking=True)
        tokens[own], logprobs[own] = _sample_alike(logits[own], sampling, uniform[own])
    return tokens, logprobs


def _sample_alike(
    logits: Tensor, sampling: SamplingParams, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    logprobs = filtered(logits.float() / (sampling.temperature or 1), sampling).log_softmax(-1)
    if sampling.temperature:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.double)
        tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
        tokens.clamp_(max=logits.shape[1] - 1)  # NaN is reported through the log-probability.
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
