"""The few numbers about a model that decide its memory, counted on the meta device."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from hybridrl.backends.hf.family import Packing, blocks_of, family_of, mixers_of, operations_of
from hybridrl.backends.hf.meta_model import ModelSource, build_meta_model, plain_attention
from hybridrl.backends.hf.names import is_adapter
from hybridrl.backends.hf.plans import (
    SEES_OWN_HEADS,
    LayoutRefused,
    experts_of,
    stage_of_module,
    tensor_styles,
)
from hybridrl.backends.hf.served import Served, served_of
from hybridrl.core.errors import InputError, first_line
from hybridrl.core.layout import ParallelDims


class Recurrence(NamedTuple):
    """The sizes of a recurrent layer. A short convolution alone has no heads."""

    channels: int = 0
    heads: int = 0
    key_size: int = 0
    value_size: int = 0


class LayerShares(NamedTuple):
    """The share of the layers that has each part."""

    attention: float
    recurrence: float
    mlp: float


class Tower(NamedTuple):
    """A vision tower with its projector. The counts of activations are in numbers, not bytes."""

    parameters: int = 0
    is_trained: bool = False
    working: int = 0
    """The activations of one layer, for the largest image."""
    working_by_token: int = 0
    """The same for each placeholder."""
    saved_by_image: int = 0
    """What the backward pass needs of the largest image."""
    saved_by_token: int = 0
    """The same for each placeholder."""
    heads: int = 0

    @property
    def frozen(self) -> int:
        return 0 if self.is_trained else self.parameters


@dataclass(frozen=True)
class Shape:
    parameters: int
    """Without adapters, as are the next six."""
    block: int
    """In the largest layer."""
    expert_block: int
    """In that layer's stacked experts."""
    root: int
    """Outside the layers: the embedding, the last norm, the head and any tower."""
    embedding: int
    head: int
    """In the head over the vocabulary. 0 for a score head."""
    largest_tensor: int
    adapters: int
    tied: bool
    layers: int
    width: int
    mlp_width: int
    """Summed over the experts that a token visits."""
    experts: int
    routed_width: int
    """The inputs of the experts that a token visits."""
    heads: int
    kv_heads: int
    head_size: int
    softmax: Literal["plain", "with_sinks", "capped", "eager"]
    """What attention needs. It is "eager" if the model's own code makes and keeps all scores."""
    recurrence: Recurrence
    shares: LayerShares
    norm_width: int
    """What the average layer normalises for each token, over all its norms."""
    plain_norms: bool
    """Whether those are all Llama's RMSNorm, which the trainer fuses."""
    vocabulary: int
    context: int | None
    stored_itemsize: int
    split_widths: Mapping[str, int]
    """The side of each matrix that tensor parallelism divides."""
    refusals: Mapping[str, str]
    """Why the model cannot take a kind of parallelism: "tensor", "sequence" or "pipeline"."""
    served: Served
    tower: Tower

    @property
    def packs(self) -> bool:
        """Whether the trainer's packed path takes the model, as far as its layers tell."""
        return "sequence" not in self.refusals

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def largest_transfer(self) -> int:
        """The most parameters that weight sync handles at once: a tensor, or a layer's experts."""
        return max(self.largest_tensor, self.block if self.routed_width else 0)

    def forward_bytes(self, tokens: int, itemsize: int) -> int:
        """Count a layer's activations at their peak, inside the MLP, when none are saved."""
        layer = tokens * (4 * self.width + 2 * self.routed_width + 3 * self.mlp_width)
        return itemsize * max(layer, self.tower.working)

    def on_rank(self, layout: ParallelDims, stage: int) -> "Shape":
        """What one rank of a stage computes with, once FSDP has gathered it.

        `parameters` and `adapters` are those of the whole stage.
        """
        first, last = stage == 0, stage == layout.pipeline - 1
        layers = len(layout.layers_of(stage, self.layers))
        after = self.root - (0 if self.tied and not first else self.embedding)
        root = self.embedding * first + after * last
        experts = self.expert_block // layout.expert
        return replace(
            self,
            parameters=root + (self.parameters - self.root) * layers // self.layers,
            block=experts + (self.block - self.expert_block) // layout.tensor,
            expert_block=experts,
            root=root,
            embedding=self.embedding * first,
            head=self.head * last,
            adapters=self.adapters * layers // self.layers,
            tied=self.tied and first and last,
            layers=layers,
            mlp_width=self.mlp_width // layout.tensor,
            routed_width=self.routed_width // layout.tensor,
            heads=self.heads // layout.tensor,
            kv_heads=self.kv_heads // layout.tensor,
        )


def shape_of(source: ModelSource) -> Shape:
    try:
        with torch.device("meta"):
            model = build_meta_model(source, torch.float32)
    except (OSError, ValueError) as error:
        cause = first_line(error)
        raise InputError(
            f"{source.folder} has no config.json of a language model that transformers can build "
            f"({cause:.300}). Check the path, and for a model with its own code set "
            "model.trust_remote_code=true."
        ) from None
    config = model.config.get_text_config()
    if getattr(config, "is_heterogeneous", False):  # Gemma 4's layers differ. Count the widest.
        config = max(config.per_layer_config, key=lambda each: getattr(each, "head_dim", 0))
    blocks = list(blocks_of(model).values()) or [model]
    block = max(blocks, key=_count)
    width = config.hidden_size
    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    sizes = (getattr(config, name, None) for name in ("qk_head_dim", "head_dim"))
    head_size = next(filter(None, sizes), width // heads)
    experts = getattr(config, "num_experts_per_tok", None) or 0
    output = model.get_output_embeddings() if source.head == "tokens" else None
    stacked = experts_of(block).values()
    widths = width, heads * head_size, kv_heads * head_size
    split_widths, refusals = _layouts(model, blocks)
    return Shape(
        parameters=_count(model),
        block=_count(block),
        expert_block=sum(map(_count, stacked)),
        root=_count(model) - sum(map(_count, blocks)),
        embedding=_count(model.get_input_embeddings()),
        head=output.weight.numel() if output else 0,
        largest_tensor=max(each.numel() for each in model.parameters()),
        adapters=sum(each.numel() for each in model.parameters()) - _count(model),
        tied=output is not None and output.weight is model.get_input_embeddings().weight,
        layers=len(blocks),
        width=width,
        mlp_width=_mlp_width(config, experts),
        experts=max((len(next(x.parameters())) for x in experts_of(model).values()), default=0),
        routed_width=experts * width,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        softmax=_softmax(model, "sequence" not in refusals),
        recurrence=_recurrence(model),
        shares=_shares(config, blocks),
        norm_width=sum(n for each in blocks for n in _norm_widths(each, *widths)) // len(blocks),
        plain_norms=all(is_plain_rms_norm(norm) for each in blocks for _, norm in _norms(each)),
        vocabulary=config.vocab_size,
        context=context_of(config),
        stored_itemsize=(source.config().dtype or torch.float32).itemsize,
        split_widths=split_widths,
        refusals=refusals,
        served=served_of(model),
        tower=_tower(model),
    )


def _tower(model: Any) -> Tower:
    if not (vision := model.source.vision):
        return Tower()
    own = model.config.vision_config
    width = getattr(own, "embed_dim", None) or own.hidden_size
    mlp = getattr(own, "intermediate_size", None) or 4 * width
    layers = getattr(own, "depth", None) or own.num_hidden_layers
    patches, per_token = vision.most_patches(model.config)
    saved = layers * (8 * width + 2 * mlp)
    parameters = sum(_count(model.get_submodule(path)) for path in model.seeing_parts)
    sizes = [n * each for each in (4 * width + 2 * mlp, saved) for n in (patches, per_token)]
    heads = getattr(own, "num_heads", None) or own.num_attention_heads
    return Tower(parameters, vision.is_trained, *sizes)._replace(heads=heads)


def _count(module: nn.Module) -> int:
    return sum(each.numel() for name, each in module.named_parameters() if not is_adapter(name))


def _layouts(model: Any, blocks: Sequence[Any]) -> tuple[dict[str, int], dict[str, str]]:
    """Return a `Shape`'s `split_widths` and `refusals`."""
    widths, refusals = {}, {}
    try:
        widths = {
            name: block.get_submodule(name).weight.shape[style.startswith("rowwise")]
            for block in blocks
            for name, style in tensor_styles(block, model.config.get_text_config()).items()
            if style != SEES_OWN_HEADS
        }
    except LayoutRefused as error:
        refusals["tensor"] = error.reason
    try:
        stage_of_module(model, ParallelDims())
    except LayoutRefused as error:
        refusals["pipeline"] = error.reason
    packing, reason = family_of(model.config).packing(model)
    if packing < Packing.PACKED:
        refusals["sequence"] = f"it cannot be packed, since {reason}"
    return widths, refusals


def _softmax(model: Any, packs: bool) -> Any:
    if not packs:
        return "eager" if plain_attention(model) == "eager" else "plain"
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        return "capped"
    return "with_sinks" if any(hasattr(each, "sinks") for each in model.modules()) else "plain"


def _recurrence(model: Any) -> Recurrence:
    mixers: list[Any] = list(mixers_of(model).values())
    convolutions = (x for each in mixers for x in each.modules() if isinstance(x, nn.Conv1d))
    channels = max((each.out_channels for each in convolutions), default=0)
    for mixer in (each for each in mixers if operations_of(each) - {"convolution"}):
        key, value = (
            next((getattr(mixer, name) for name in names if hasattr(mixer, name)), 0)
            for names in (("head_k_dim", "ssm_state_size", "head_dim"), ("head_v_dim", "head_dim"))
        )
        return Recurrence(channels, getattr(mixer, "num_v_heads", 0) or mixer.num_heads, key, value)
    return Recurrence(channels)


def _shares(config: Any, blocks: Sequence[nn.Module]) -> LayerShares:
    kinds = list(getattr(config, "layer_types", None) or ()) or ["full_attention"]
    only_mlp = sum(kind in ("mlp", "moe") for kind in kinds) / len(kinds)
    recurrent = sum(kind in ("linear_attention", "conv") for kind in kinds) / len(kinds)
    mixing = sum(bool(mixers_of(block)) for block in blocks) / len(blocks)
    return LayerShares(1 - recurrent - only_mlp, mixing, only_mlp or 1.0)


def _mlp_width(config: Any, experts: int) -> int:
    dense = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if not experts:
        return max(dense) if isinstance(dense, list) else dense
    expert = getattr(config, "moe_intermediate_size", None) or dense
    expert = max(expert) if isinstance(expert, list) else expert
    shared = getattr(config, "shared_expert_intermediate_size", None) or 0
    return (experts + (getattr(config, "n_shared_experts", None) or 0)) * expert + shared


def _norm_widths(block: nn.Module, width: int, query_width: int, kv_width: int) -> Iterable[int]:
    for name, _ in _norms(block):
        yield {"q_norm": query_width, "k_norm": kv_width}.get(name.rpartition(".")[2], width)


def _norms(block: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, x) for name, x in block.named_modules() if type(x).__name__.endswith("Norm")]


def is_plain_rms_norm(module: nn.Module) -> bool:
    """Say whether a module runs the code of Llama's RMSNorm, of which most families hold a copy."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    own, plain = getattr(module.forward, "__code__", None), LlamaRMSNorm.forward.__code__
    parts = "co_code", "co_names", "co_consts"
    is_same = all(getattr(own, part, None) == getattr(plain, part) for part in parts)
    return is_same and module.get_parameter("weight").ndim == 1


def context_of(config: Any) -> int | None:
    context = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if context and rope.get("rope_type") == "yarn" and rope.get("factor"):
        trained = rope.get("original_max_position_embeddings") or context
        return max(context, int(trained * rope["factor"]))
    return context
