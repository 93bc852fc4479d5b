"""How tokens are sampled, defined once for the engines and the trainer."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from hybridrl.core.episode import Episode

Ending = Literal["stop", "length"]


class Turn(NamedTuple):
    """One of an agent's calls, which has a context of its own and may run beside others."""

    episode: Episode
    """The context, as a chain to which the sampled tokens are appended."""
    seed: int
    stop_strings: tuple[str, ...]


class Generate(Protocol):
    async def __call__(self, limit: int, turn: Turn | None = None, /) -> Ending:
        """Append at most `limit` sampled tokens to the episode, or to `turn`'s."""


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    max_new_tokens: int = 1
    """The limit of a whole episode. A request to an engine says how much of it is left."""
    n: int = 1
    """The number of episodes for each prompt."""

    @property
    def is_filtered(self) -> bool:
        return self.top_p < 1 or self.top_k > 0


def decode_turn(tokenizer: Any, tokens: Sequence[int], stop_tokens: Collection[int]) -> str:
    """Return the text of sampled tokens, without the stop token that ended them."""
    tokens = tokens[:-1] if tokens[-1] in stop_tokens else tokens
    if not getattr(tokenizer, "is_fast", True):
        # A model has more embeddings than tokens, and only fast tokenizers pass over the others.
        count = len(tokenizer)
        tokens = [token for token in tokens if token < count]
    return tokenizer.decode(tokens)


def seed_of(*parts: object) -> int:
    """Hash `parts` into a seed, since engines give neighbouring seeds overlapping streams."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def filtered(logits: Tensor, sampling: SamplingParams) -> Tensor:
    """Set to -inf the logits [rows, vocabulary] that top-k, and then top-p, leave out."""
    if 0 < sampling.top_k < logits.shape[-1]:
        least = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least, -torch.inf)
    if sampling.top_p < 1:
        ascending, order = logits.sort()
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - sampling.top_p
        dropped[:, -1] = False
        logits = logits.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)
    return logits


def kept_log_mass(likeliest: Tensor, sampling: SamplingParams) -> tuple[Tensor, Tensor]:
    """Find the log of the probability that `filtered` keeps, from the likeliest tokens alone.

    `likeliest` [rows, count] is each row's largest log-probabilities. Also returns whether each
    row's result is certain, which it is if the filters drop any of them, and hence all the rest.
    """
    descending = likeliest.sort(descending=True).values
    masses, total, is_known = descending.exp(), descending.new_ones(()), None
    keeps = torch.ones_like(descending, dtype=torch.bool)
    if 0 < sampling.top_k < descending.shape[1]:
        keeps = descending >= descending[:, sampling.top_k - 1, None]
        total, is_known = (masses * keeps).sum(1, keepdim=True), ~keeps[:, -1]
    if sampling.top_p < 1:
        keeps[:, 1:] &= masses.cumsum(1)[:, :-1] < sampling.top_p * total
    kept = descending.masked_fill(~keeps, -torch.inf).logsumexp(1)
    return kept, ~keeps[:, -1] if is_known is None else is_known


def uniforms(generators: Sequence[torch.Generator | None]) -> Tensor:
    """Draw a float64 number in [0, 1) from each generator."""
    return torch.cat([torch.rand(1, generator=each, dtype=torch.double) for each in generators])


def drawn(logprobs: Tensor, generators: Sequence[torch.Generator | None]) -> Tensor:
    """Sample a token from each row of [rows, vocabulary].

    A row uses one random number, made on the host, so its own seed alone decides its token.
    """
    uniform = uniforms(generators)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.double)
    levels = uniform.to(logprobs.device, non_blocking=True)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, levels, right=True)[:, 0]
