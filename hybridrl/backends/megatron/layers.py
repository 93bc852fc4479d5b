"""The parts of our own inside Megatron's layers: packed attention, a norm, and replayed routes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from hybridrl.backends.training.attention import PackedAttention, attend
from hybridrl.backends.training.norms import normalised
from hybridrl.backends.training.packing import padded
from hybridrl.backends.training.routes import RecordedRoutes
from hybridrl.backends.training.sequence_parallel import by_heads, by_tokens


@dataclass(kw_only=True)
class PassState(PackedSeqParams):
    """What one micro-batch's layers need. Megatron hands it on, to recomputed layers too."""

    attention: PackedAttention
    routes: Tensor | None = None
    """[this rank's tokens, layers with a router, k]."""
    counted: set[int] = field(default_factory=set)
    """The routers whose choices are in the statistics already."""


class TreeAttention(nn.Module):
    """Takes the place of Megatron's core attention, which cannot share a prefix."""

    def __init__(
        self,
        windows: Sequence[int | None],
        layer_number: int,
        softmax_scale: float,
        pg_collection: Any,
        **_: Any,
    ) -> None:
        super().__init__()
        self._window, self._scale = windows[layer_number - 1], softmax_scale
        self._sequence = pg_collection.cp

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _: None, packed_seq_params: PassState, **__: Any
    ) -> Tensor:
        """Take [tokens, 1, heads, size], with padding at the end. Return [tokens, 1, width]."""
        state, group = packed_seq_params.attention, self._sequence
        tokens, ranks = sum(state.segments.query_lengths), group.size()

        def heads_first(each: Tensor) -> Tensor:
            whole = by_heads(each[:, 0], tokens, group) if ranks > 1 else each[:tokens, 0]
            return whole.transpose(0, 1)[None]

        inputs = heads_first(q), heads_first(k), heads_first(v)
        options: dict[str, Any] = {"scaling": self._scale, "sliding_window": self._window}
        output = attend(None, *inputs, None, packed_attention=state, **options)[0][0]
        if tokens < len(q) * ranks:
            output = padded(output, len(q) * ranks)
        return (by_tokens(output, group) if ranks > 1 else output).flatten(1)[:, None]


class SequenceParallelNorm(nn.Module):
    """RMSNorm. Without Transformer Engine, Megatron's own refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self._epsilon = eps
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return normalised(hidden, self.weight, self._epsilon)


class RouteReplayer:
    """Stands in for Megatron's `RouterReplay`, which has no tokens that choose for themselves."""

    def __init__(self, layer: Any, number: int, routing: RecordedRoutes) -> None:
        self._number, self._routing = number, routing
        layer.mlp.router.router_replay = self
        layer.register_forward_pre_hook(self._enter, with_kwargs=True)

    def _enter(self, _: Any, __: Any, options: dict[str, Any]) -> None:
        state: PassState = options["packed_seq_params"]
        self._routes, self._is_new = state.routes, self._number not in state.counted
        state.counted.add(self._number)

    def get_replay_topk(
        self, scores: Tensor, k: int, _: None, __: None, top_k: Callable[..., tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        if self._routes is None:
            return top_k(scores, k)
        own = scores.detach().topk(k).indices
        chosen = self._routing.chosen(self._routes[:, self._number], own, self._is_new)
        return scores.gather(1, chosen), chosen
