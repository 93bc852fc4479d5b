"""Where each part of a rank's Megatron tensors lies in the tensors of transformers' model.

Megatron's own bridge does not install beside transformers 5, and converts only whole tensors. This
map also serves the slices that the distributed optimizer holds.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Size, Tensor

from hybridrl.backends.training.pieces import Corner

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Transformer Engine keeps a norm's weight in the linear layer that follows it.
_UNDIVIDED = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}
_BY_COLUMNS = {
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
    "mlp.shared_experts.linear_fc2.weight": "mlp.shared_expert.down_proj.weight",
}
_GATE_AND_UP = {
    "mlp.linear_fc1.weight": "mlp",
    "mlp.shared_experts.linear_fc1.weight": "mlp.shared_expert",
}
_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?linear_fc([12])\.weight(\d*)")


class Rows(NamedTuple):
    """Consecutive rows of a Megatron tensor, which begin at `corner` in transformers' `name`."""

    name: str
    corner: Corner
    length: int


class Place(NamedTuple):
    rows: Sequence[Rows]
    """In order, from the first. The rows that pad a vocabulary are left out."""
    is_undivided: bool = False
    """Whether each tensor rank holds the same."""
    is_expert: bool = False


@dataclass(frozen=True)
class TensorMap:
    shapes: Mapping[str, Size]
    """Those of transformers' tensors, a tied one under its first name."""
    head_size: int
    tensor_rank: int
    first_layer: int
    first_expert: int

    def place_of(self, name: str, shape: Size) -> Place:
        rank, rows = self.tensor_rank, shape[0]
        if name == "decoder.final_layernorm.weight":
            return Place([Rows("model.norm.weight", (0,), rows)], is_undivided=True)
        if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
            own = _HEAD if name.startswith("output") and _HEAD in self.shapes else _EMBEDDING
            real = min(rows, self.shapes[own][0] - rank * rows)
            return Place([Rows(own, (rank * rows, 0), real)])
        _, _, index, part = name.split(".", 3)
        layer, zeros = f"model.layers.{self.first_layer + int(index)}.", (0,) * (len(shape) - 1)
        if part in _UNDIVIDED:
            return Place([Rows(layer + _UNDIVIDED[part], (0, *zeros), rows)], is_undivided=True)
        if part in _BY_COLUMNS:
            return Place([Rows(layer + _BY_COLUMNS[part], (0, rank * shape[1]), rows)])
        if part in _GATE_AND_UP:
            halves = (f"{layer}{_GATE_AND_UP[part]}.{x}_proj.weight" for x in ("gate", "up"))
            return Place([Rows(each, (rank * rows // 2, 0), rows // 2) for each in halves])
        if expert := _EXPERT.fullmatch(part):
            stack = f"{layer}mlp.experts.{'gate_up' if expert[2] == '1' else 'down'}_proj"
            corner = self.first_expert + int(expert[1] or expert[3]), 0, 0
            return Place([Rows(stack, corner, rows)], is_expert=True)
        kind = part.removeprefix("self_attention.linear_qkv.")
        return Place(self._by_key_head([f"{layer}self_attn.{x}_proj.{kind}" for x in "qkv"], shape))

    def _by_key_head(self, names: Sequence[str], shape: Size) -> list[Rows]:
        """Megatron puts each key head's queries, key and value side by side."""
        key_heads = self.shapes[names[1]][0] // self.head_size
        lengths = {name: self.shapes[name][0] // key_heads for name in names}
        own, zeros = shape[0] // sum(lengths.values()), (0,) * (len(shape) - 1)
        return [
            Rows(name, (head * length, *zeros), length)
            for head in range(self.tensor_rank * own, (self.tensor_rank + 1) * own)
            for name, length in lengths.items()
        ]


def pieces_of(
    place: Place, shape: Size, start: int, values: Tensor
) -> Iterator[tuple[str, Corner, Tensor]]:
    """Cut a stretch of a flattened Megatron tensor, from `start`, into boxes that view it."""
    width, first = shape[1:].numel(), 0
    for name, corner, length in place.rows:
        at, end = max(start, first), min(start + len(values), first + length * width)
        while at < end:
            row, column = divmod(at - first, width)
            size = min(width - column, end - at)
            rows = (end - at) // width if size == width else 1
            piece = values[at - start :][: rows * size]
            if len(shape) == 1:
                yield name, (corner[0] + row,), piece
            else:
                *expert, top, left = corner
                box = piece.view(*[1] * len(expert), rows, size)
                yield name, (*expert, top + row, left + column), box
            at += rows * size
        first += length * width
