"""What an engine must know of a model: the class to build, and what each layer caches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from hybridrl.backends.hf.family import blocks_of

Count = tuple[str, int]
"""The name of a layer's parts, in the plural, and their number."""


@dataclass(frozen=True)
class Attention:
    """A layer that keeps some numbers of each token."""

    kind: Literal["attention", "latent attention", "sparse attention"]
    kv_heads: int
    head_size: int
    per_head: int
    """What a key head keeps of a token: its key and value, or the latent that stands for them."""
    window: int | None
    expanded: "Attention | None" = None
    """The heads that a latent stands for."""


@dataclass(frozen=True)
class Recurrent:
    """A layer that keeps a state of one size for each sequence."""

    kind: Literal["gated DeltaNet", "Mamba", "Mamba2", "linear attention", "short convolution"]
    state: int
    channels: int
    """Of its convolution, whose last inputs are kept too."""
    kernel: int
    parts: tuple[Count, ...]
    """What tensor parallelism divides."""
    repeated: int = 0
    """The channels that every tensor-parallel rank holds."""
    head_sizes: tuple[int, int] = (0, 0)
    """Of gated DeltaNet's keys and values."""
    norm_spans_groups: bool = False
    """Whether Mamba2 has several groups, and normalises them together."""


@dataclass(frozen=True)
class Served:
    architecture: str
    """The class that the checkpoint declares."""
    model_type: str
    """Of its text model."""
    multimodal: bool
    """Whether its family has other inputs than text, even if this checkpoint has no tower."""
    replaceable_attention: bool
    tied: bool
    attention: tuple[Attention, ...]
    """A layer that reads another's keys and values is left out."""
    recurrent: tuple[Recurrent, ...]
    experts: Literal["gated", "ungated"] | None
    width: int
    mlp_widths: tuple[int, ...]
    attends_both_ways: bool = False
    """Whether the tokens of an image see the rest of that image."""

    @property
    def kinds(self) -> set[str]:
        return {x.kind for x in self.attention} | {x.kind for x in self.recurrent}


def served_of(model: Any) -> Served:
    """Describe a model on the meta device."""
    whole, config = model.config, model.config.get_text_config()
    blocks = list(blocks_of(model).values())
    kinds = getattr(config, "layer_types", None) or ()
    cached = DynamicCache(config=config).layers or [DynamicLayer()] * len(blocks)
    attention, recurrent = [], []
    for index, cache in enumerate(cached):  # A block may hold two layers of attention.
        kind = kinds[index] if index < len(kinds) else ""
        mixer = _recurrent_module(blocks[index], kind) if index < len(blocks) else None
        if mixer is not None:
            recurrent.append(_recurrent(mixer))
        if isinstance(cache, DynamicLayer) and (mixer is None or kind.startswith("hybrid")):
            differs = getattr(config, "is_heterogeneous", False)
            own = config.per_layer_config[index] if differs else config
            attention.append(_attention(own, getattr(cache, "sliding_window", None)))
    gates = [each.has_gate for each in model.modules() if hasattr(each, "has_gate")]
    return Served(
        architecture=next(iter(whole.architectures or ()), type(model).__name__),
        model_type=config.model_type,
        multimodal=config is not whole or bool(config.base_config_key),
        replaceable_attention=model._can_set_attn_implementation(),  # noqa: SLF001 (vLLM asks it)
        tied=any(getattr(each, "tie_word_embeddings", False) for each in (whole, config)),
        attention=tuple(attention),
        recurrent=tuple(recurrent),
        experts=("gated" if all(gates) else "ungated") if gates else None,
        width=config.hidden_size,
        mlp_widths=tuple(sorted({n for block in blocks for n in _mlp_widths(block)} - {0})),
        attends_both_ways=bool(model.source.vision and model.source.vision.attends_both_ways),
    )


def _attention(config: Any, window: int | None) -> Attention:
    heads = getattr(config, "num_attention_heads", None) or 1
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    value = getattr(config, "v_head_dim", None) or size
    index = getattr(config, "index_head_dim", None) or 0
    if rank := getattr(config, "kv_lora_rank", None):
        latent = rank + config.qk_rope_head_dim
        key = config.qk_nope_head_dim + config.qk_rope_head_dim
        expanded = Attention("attention", heads, key, key + value, window)
        kind: Any = "sparse attention" if index else "latent attention"
        return Attention(kind, 1, latent, latent + index, window, expanded)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    kind = "sparse attention" if index else "attention"
    return Attention(kind, kv_heads, size, size + value + index, window)


def _recurrent_module(block: nn.Module, kind: str) -> Any:
    """Find the module that carries a state from token to token. Nearly all have a convolution."""
    for module in block.modules():
        if _convolutions(module) or (kind == "linear_attention" and hasattr(module, "head_dim")):
            return module
    return None


def _convolutions(module: nn.Module) -> list[nn.Conv1d]:
    return [each for each in module.children() if isinstance(each, nn.Conv1d)]


def _recurrent(mixer: Any) -> Recurrent:
    channels = sum(each.out_channels for each in _convolutions(mixer))
    kernel = max((each.kernel_size[0] for each in _convolutions(mixer)), default=1)

    def layer(kind: Any, state: int, parts: dict[str, int], **more: Any) -> Recurrent:
        named = tuple((f"{kind} {name}", count) for name, count in parts.items())
        return Recurrent(kind, state, channels, kernel, named, **more)

    if hasattr(mixer, "head_k_dim"):
        state = mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim
        parts = {"key heads": mixer.num_k_heads, "value heads": mixer.num_v_heads}
        return layer(
            "gated DeltaNet", state, parts, head_sizes=(mixer.head_k_dim, mixer.head_v_dim)
        )
    if hasattr(mixer, "ssm_state_size"):
        state = mixer.intermediate_size * mixer.ssm_state_size
        if not hasattr(mixer, "n_groups"):
            return layer("Mamba", state, {"channels": channels})
        if mixer.n_groups == 1:  # A lone group is repeated on each rank.
            repeated = 2 * mixer.ssm_state_size
            return layer("Mamba2", state, {"heads": mixer.num_heads}, repeated=repeated)
        norm = getattr(mixer, "norm", None)
        spans = bool(norm) and not any("group" in name for name in vars(norm))
        parts = {"heads": mixer.num_heads, "groups": mixer.n_groups}
        return layer("Mamba2", state, parts, norm_spans_groups=spans)
    heads = getattr(mixer, "num_heads", None) or getattr(mixer, "num_attention_heads", None)
    if heads and hasattr(mixer, "head_dim"):
        return layer("linear attention", heads * mixer.head_dim**2, {"heads": heads})
    return layer("short convolution", 0, {"channels": channels})


def _mlp_widths(block: nn.Module) -> Iterator[int]:
    for module in block.modules():
        down = getattr(module, "down_proj", None)
        if isinstance(down, nn.Parameter):  # Stacked experts.
            yield getattr(module, "intermediate_dim", 0) or getattr(module, "intermediate_size", 0)
        else:
            yield getattr(down, "in_features", 0)
