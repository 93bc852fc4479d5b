"""The few numbers about a model that decide its memory, counted on its skeleton."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hybridrl.errors import InputError
from hybridrl.models.names import is_adapter
from hybridrl.models.skeleton import ModelSource, blocks_of, build_skeleton


@dataclass(frozen=True)
class Shape:
    parameters: int
    """Without adapters, as are the next four."""
    block: int
    """In the largest layer."""
    root: int
    """Outside the layers: the embedding, the last norm and the head."""
    head: int
    """In the head over the vocabulary. 0 for a score head."""
    largest_tensor: int
    adapters: int
    tied: bool
    layers: int
    width: int
    mlp_width: int
    """Summed over the experts that a token visits."""
    experts_per_token: int
    heads: int
    kv_heads: int
    head_size: int
    norm_width: int
    """What a layer normalises for each token, over all its norms."""
    vocabulary: int
    context: int | None
    packs: bool
    """Whether the trainer's packed path takes the model, as far as its config tells."""
    stored_itemsize: int

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size


def shape_of(source: ModelSource) -> Shape:
    try:
        with torch.device("meta"):
            model = build_skeleton(source, torch.float32)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{source.folder} has no config.json of a language model that transformers can build "
            f"({cause:.300}). Check the path, and for a model with its own code set "
            "model.trust_remote_code=true."
        ) from None
    config = model.config.get_text_config()
    blocks = list(blocks_of(model).values()) or [model]
    block = max(blocks, key=_count)
    width = config.hidden_size
    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or width // heads
    experts = getattr(config, "num_experts_per_tok", None) or 0
    output = model.get_output_embeddings() if source.head == "tokens" else None
    return Shape(
        parameters=_count(model),
        block=_count(block),
        root=_count(model) - sum(map(_count, blocks)),
        head=output.weight.numel() if output else 0,
        largest_tensor=max(each.numel() for each in model.parameters()),
        adapters=sum(each.numel() for each in model.parameters()) - _count(model),
        tied=output is not None and output.weight is model.get_input_embeddings().weight,
        layers=len(blocks),
        width=width,
        mlp_width=_mlp_width(config, experts),
        experts_per_token=experts,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_width=sum(_norm_widths(block, width, heads * head_size, kv_heads * head_size)),
        vocabulary=config.vocab_size,
        context=_context(config),
        packs=_packs(model, config),
        stored_itemsize=(source.config().dtype or torch.float32).itemsize,
    )


def _count(module: nn.Module) -> int:
    return sum(each.numel() for name, each in module.named_parameters() if not is_adapter(name))


def _mlp_width(config: Any, experts: int) -> int:
    dense = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if not experts:
        return max(dense) if isinstance(dense, list) else dense
    expert = getattr(config, "moe_intermediate_size", None) or dense
    shared = getattr(config, "shared_expert_intermediate_size", None) or 0
    return (experts + (getattr(config, "n_shared_experts", None) or 0)) * expert + shared


def _norm_widths(block: nn.Module, width: int, query_width: int, kv_width: int) -> Iterable[int]:
    for name, module in block.named_modules():
        if type(module).__name__.endswith("Norm"):
            yield {"q_norm": query_width, "k_norm": kv_width}.get(name.rpartition(".")[2], width)


def _context(config: Any) -> int | None:
    context = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if context and rope.get("rope_type") == "yarn" and rope.get("factor"):
        trained = rope.get("original_max_position_embeddings") or context
        return max(context, int(trained * rope["factor"]))
    return context


def _packs(model: Any, config: Any) -> bool:
    kinds = set(getattr(config, "layer_types", None) or ())
    caps = ("final_logit_softcapping", "attn_logit_softcapping")
    scales = ("logits_scaling", "logit_scale")
    return (
        kinds <= {"full_attention", "sliding_attention"}
        and not any(getattr(config, cap, None) for cap in caps)
        and all(getattr(config, scale, None) in (None, 1) for scale in scales)
        and getattr(model, "_supports_attention_backend", False)
    )
