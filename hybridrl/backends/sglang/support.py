"""Where SGLang is installed, and which models it runs as the trainer does."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from hybridrl.backends.hf.shape import Shape


class Implementation(NamedTuple):
    module: str
    """In `sglang.srt.models`."""
    has_windows: bool = False
    """Whether it obeys the config's sliding window. Most attend to every token regardless."""
    has_dense_layers: bool = False
    """Whether it can mix layers without experts among those that have them."""


IMPLEMENTATIONS = {
    "LlamaForCausalLM": Implementation("llama"),
    "MistralForCausalLM": Implementation("mistral"),
    "MixtralForCausalLM": Implementation("mixtral"),
    "Phi3ForCausalLM": Implementation("llama"),
    "Gemma3ForCausalLM": Implementation("gemma3_causal", has_windows=True),
    "Glm4MoeForCausalLM": Implementation("glm4_moe", has_dense_layers=True),
    "Qwen2ForCausalLM": Implementation("qwen2"),
    "Qwen3ForCausalLM": Implementation("qwen3"),
    "Qwen3MoeForCausalLM": Implementation("qwen3_moe"),
}
"""The classes that the tests hold to transformers. SGLang has more, but its classes leave out
whatever settings the published models do not use."""


def side_folder() -> Path:
    """Return the folder in which scripts/install_sglang_cpu.py puts SGLang."""
    return Path(sys.prefix) / "sglang-cpu"


def sglang_folder(on_gpu: bool) -> Path | None:
    """Find the package that serves this kind of device, without importing it."""
    if not on_gpu:
        return folder if (folder := side_folder() / "sglang").is_dir() else None
    spec = find_spec("sglang")
    return Path(spec.origin).parent if spec and spec.origin else None


def why_unsupported(shape: Shape, max_tokens: int) -> str | None:
    model = shape.served
    if shape.tower.parameters:
        return "hybridrl gives SGLang no images. Use another engine"
    if not (known := IMPLEMENTATIONS.get(model.architecture)):
        families = ", ".join(name.removesuffix("ForCausalLM") for name in IMPLEMENTATIONS)
        return (
            f"hybridrl runs SGLang for {families}, and not for {model.architecture}. "
            "Use another engine"
        )
    is_mixed = model.experts and shape.parameters - shape.root != shape.layers * shape.block
    if is_mixed and not known.has_dense_layers:
        return (
            f"SGLang's {model.architecture} has experts in every layer, and the model does not. "
            "Use another engine"
        )
    window = min((layer.window for layer in model.attention if layer.window), default=max_tokens)
    if window < max_tokens and not known.has_windows:
        return (
            f"SGLang's {model.architecture} ignores the model's sliding window of {window} tokens, "
            f"and a sequence may have {max_tokens}. Use shorter sequences"
        )
    return None
