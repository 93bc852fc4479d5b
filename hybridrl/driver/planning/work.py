"""Counting a device's work by kind of layer, and the seconds that it takes.

Work is counted in FLOPs, in bytes read or sent, and in calls. Each kind takes some multiple of its
time at the device's best rate, and each back end's description gives these costs.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridrl.backends.hf.served import Attention
from hybridrl.backends.hf.shape import Shape
from hybridrl.driver.planning.speeds import Speeds

KINDS = {
    "flops": ("matrices", "thin matrices", "experts", "attention", "recurrence", "head"),
    "bytes_read": ("weights", "cache", "activations", "logits", "optimizer"),
    "bytes_sent": ("node", "network", "host"),
    "calls": (
        *("layers", "recurrent layers", "visited experts", "passes", "sequences"),
        *("collectives", "steps"),
    ),
}
"""Matrices are thin while decoding, with a row for each sequence."""

_AT_THE_CORES_PACE, _FLOPS_A_BYTE = ("cache", "activations", "logits"), 8
"""A CPU works through these in pieces that its caches hold, so its memory is not the limit."""
_SCAN_CHUNK_TOKENS = 64

Amounts = dict[str, float]
"""By kind."""


@dataclass
class Work:
    """What the busiest device does in a phase, and the seconds that nothing else hides."""

    amounts: Amounts = field(default_factory=dict)
    seconds: Amounts = field(default_factory=dict)

    @property
    def total_s(self) -> float:
        return sum(self.seconds.values())

    def add(self, other: "Work", times: float = 1) -> "Work":
        add_to(self.amounts, other.amounts, times)
        add_to(self.seconds, other.seconds, times)
        return self

    def hide_behind(self, seconds: float, kinds: tuple[str, ...], least: float = 0) -> None:
        """Let `kinds` run beside other work of `seconds`. The share `least` of them still shows."""
        if own := sum(self.seconds.get(kind, 0) for kind in kinds):
            share = max(least, 1 - seconds / own)
            self.seconds |= {x: share * self.seconds[x] for x in kinds if x in self.seconds}


def add_to(amounts: Amounts, more: Mapping[str, float], times: float = 1) -> Amounts:
    for kind, amount in more.items():
        amounts[kind] = amounts.get(kind, 0) + times * amount
    return amounts


def rates_of(speeds: Speeds, dtype: str, sharing: int, on_cpu: bool) -> dict[str, float]:
    """Give each kind its rate, on one of `sharing` devices that have the same cores and memory."""
    flops = speeds.float32_flops if dtype == "float32" else speeds.half_flops
    return {
        **dict.fromkeys(KINDS["flops"], flops / sharing),
        **dict.fromkeys(KINDS["bytes_read"], speeds.memory / sharing),
        **dict.fromkeys(
            _AT_THE_CORES_PACE * on_cpu, speeds.float32_flops / _FLOPS_A_BYTE / sharing
        ),
        **{link: getattr(speeds, link) for link in KINDS["bytes_sent"]},
        **dict.fromkeys(KINDS["calls"], speeds.calls),
    }


def timed(amounts: Amounts, rates: Mapping[str, float], costs: Mapping[str, float]) -> Work:
    return Work(
        amounts, {kind: n * costs.get(kind, 1) / rates[kind] for kind, n in amounts.items()}
    )


class Layers(NamedTuple):
    """A model's layers, summed by kind."""

    dense: float
    """Weights that every token meets."""
    experts: float
    """Weights in all experts."""
    visited: float
    """The share of those that a token meets."""
    expert_layers: float
    attention: tuple[tuple[Attention, int], ...]
    """Each kind of attention, and the layers that have it."""
    recurrent_layers: int
    states: int
    """Numbers in the recurrent layers' states, for one sequence."""
    scan_flops: float
    """Those of the recurrent layers, for one token."""
    query_heads: int

    @staticmethod
    def of(shape: Shape) -> "Layers":
        inner, (_, heads, key, value) = shape.parameters - shape.root, shape.recurrence
        by_layers = shape.shares.mlp * shape.layers * shape.expert_block
        experts = min(by_layers, inner * shape.expert_block / max(1, shape.block))
        states = sum(layer.state for layer in shape.served.recurrent)
        in_chunks = len(shape.served.recurrent) * heads * _SCAN_CHUNK_TOKENS * (2 * key + value)
        return Layers(
            dense=inner - experts,
            experts=experts,
            visited=shape.routed_width / shape.width / shape.experts if shape.experts else 0,
            expert_layers=experts / shape.expert_block if experts else 0,
            attention=tuple(Counter(shape.served.attention).items()),
            recurrent_layers=len(shape.served.recurrent),
            states=states,
            scan_flops=6 * states + 2 * in_chunks,
            query_heads=shape.heads,
        )

    def flops(self, tokens: float, context: float) -> Amounts:
        """Count a forward pass over tokens that each follow `context` others."""
        pairs = sum(
            count * min(context, layer.window or context) * (layer.expanded or layer).per_head
            for layer, count in self.attention
        )
        return {
            "matrices": 2 * tokens * self.dense,
            "experts": 2 * tokens * self.experts * self.visited,
            "attention": 2 * tokens * self.query_heads * pairs,
            "recurrence": tokens * self.scan_flops,
        }

    def cached(self, context: float, ranks: int) -> float:
        """Count the keys and values that one of so many tensor ranks reads to decode a token."""
        return sum(
            count * min(context, x.window or context) * -(-x.kv_heads // ranks) * x.per_head
            for x, count in self.attention
        )

    def share_visited_by(self, tokens: float) -> float:
        """Return the share of the experts that any of the tokens visits, under an even router."""
        return float(1 - (1 - self.visited) ** tokens)


def activations_of(shape: Shape, tensor: int, divides_norms: bool = False) -> float:
    """Count the numbers that a token's forward pass reads and writes, between its matmuls."""
    divided = 6 * shape.query_width + 8 * shape.mlp_width + 6 * shape.routed_width
    whole = 16 * shape.width
    return shape.layers * (divided / tensor + whole / (tensor if divides_norms else 1))
