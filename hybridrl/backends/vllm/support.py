"""Which models the installed vLLM can run, read from its source, since importing it is slow."""

import ast
import functools
import re
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hybridrl.backends.hf.served import Attention, Recurrent, Served
from hybridrl.core.units import either

_CPU_HEAD_SIZES = (32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
_CPU_LATENT_SIZE = 576
_CPU_DELTA_NET_SIZES = (64, 128)
_CPU_DELTA_NET = "qwen_gdn_linear_attn"
"""Of vLLM's modules for gated DeltaNet, only this one has a path for a CPU."""
_CPU_EXPERT_MULTIPLE = 32
_GENERATING = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
_ADAPTER = "transformers"
"""The module in which vLLM runs transformers' own class, with its attention put in."""


@dataclass(frozen=True)
class Support:
    """What the vLLM in `folder` makes of a model. With no folder, what does not depend on that."""

    folder: Path | None
    model: Served
    dtype: str

    @functools.cached_property
    def built(self) -> Served:
        """The model's layers in vLLM, which caches only some models' latents as they are."""
        if not any(layer.expanded for layer in self.model.attention) or self._module == _ADAPTER:
            return self.model
        check = self._defined(
            "transformers_utils/model_arch_config_convertor.py", "is_deepseek_mla"
        )
        if check is None or repr(self.model.model_type) in ast.unparse(check):
            return self.model
        plain = (layer.expanded or layer for layer in self.model.attention)
        # It pads the values to the size of the keys.
        padded = tuple(replace(layer, per_head=2 * layer.head_size) for layer in plain)
        return replace(self.model, attention=padded)

    def why_no_class(self) -> str | None:
        model = self.model
        refusing = self._table("config/model.py", "_FLOAT16_NOT_SUPPORTED_MODELS")
        if self.dtype == "float16" and model.model_type in refusing:
            return f"vLLM refuses {model.architecture} in float16. Set model.dtype=float32"
        if any(layer.norm_spans_groups for layer in model.recurrent):
            return (
                "vLLM normalises each Mamba2 group by itself, and transformers' class for this "
                "model all together. Use a model with one group"
            )
        if not model.tied and _always_ties(self._module_source):
            return (
                f"vLLM's {model.architecture} takes the embedding for its head, and the model has "
                "a head of its own. Use a model that ties them"
            )
        adaptable = model.replaceable_attention and not model.recurrent
        if not self._registry or model.architecture in self._registry or adaptable:
            return None
        plugins = metadata.entry_points(group="vllm.general_plugins")
        if any(not each.value.startswith("vllm.") for each in plugins):  # They add classes.
            return None
        return f"vLLM has no class for {model.architecture}. Install a plug-in that has one"

    def why_no_gpu_kernel(self) -> str | None:
        half_only = self.built.kinds & {"gated DeltaNet", "latent attention", "sparse attention"}
        if half_only and self.dtype == "float32":
            return f"vLLM's kernels for {min(half_only)} do not take float32. Set model.dtype=auto"
        return None

    def why_no_cpu_kernel(self) -> str | None:
        model = self.built
        reasons = [*map(_why_not_attention, model.attention)]
        reasons += map(self._why_not_recurrent, model.recurrent)
        if model.attends_both_ways:
            reasons.append("vLLM has no CPU kernel for this model's attention in images. Use a GPU")
        if model.experts == "ungated":
            reasons.append("vLLM has no CPU kernel for experts without a gate. Use a GPU")
        if model.experts and model.width % _CPU_EXPERT_MULTIPLE:
            reasons.append(
                f"vLLM's CPU kernel for experts needs a hidden size that {_CPU_EXPERT_MULTIPLE} "
                f"divides, and the model's is {model.width}. Use a GPU"
            )
        package = self._module.partition("vllm.models.")[2]  # These have a part for each device.
        if self.folder and package and not (self.folder / "models" / package / "cpu").is_dir():
            reasons.append(f"vLLM's {model.architecture} has no code for a CPU. Use a GPU")
        if model.multimodal and not find_spec("torchvision"):
            reasons.append(
                f"vLLM's {model.architecture} imports torchvision, which is not installed. Run "
                "scripts/setup or scripts/install_vllm_cpu.py again"
            )
        return next(filter(None, reasons), None)

    def _why_not_recurrent(self, layer: Recurrent) -> str | None:
        if layer.kind in ("linear attention", "Mamba"):
            return f"vLLM has no CPU kernel for this model's {layer.kind} layers. Use a GPU"
        if layer.kind != "gated DeltaNet":
            return None
        if self._registry and _CPU_DELTA_NET not in self._module_source:
            return "vLLM has no CPU kernel for this model's gated DeltaNet layers. Use a GPU"
        key, value = layer.head_sizes
        if key != value or key not in _CPU_DELTA_NET_SIZES:
            return (
                f"vLLM's CPU kernel for gated DeltaNet takes keys and values both of "
                f"{either(_CPU_DELTA_NET_SIZES)}, and the model's are of {key} and {value}. "
                "Use a GPU"
            )
        if self.dtype != "bfloat16":
            return "vLLM's CPU kernel for gated DeltaNet needs bfloat16. Set model.dtype=bfloat16"
        return None

    @property
    def _module(self) -> str:
        return self._registry.get(self.model.architecture, [_ADAPTER])[0]

    @functools.cached_property
    def _registry(self) -> dict[str, tuple[str, str]]:
        """The module and the class for each architecture that generates text."""
        tables = (self._table("model_executor/models/registry.py", name) for name in _GENERATING)
        return {name: place for table in tables for name, place in table.items()}

    def _table(self, file: str, name: str) -> dict[str, Any]:
        found = self._defined(file, name)
        return ast.literal_eval(found) if found else {}

    def _defined(self, file: str, name: str) -> Any:
        return _definitions(self.folder / file).get(name) if self.folder else None

    @property
    def _module_source(self) -> str:
        file = f"model_executor/models/{self._module}.py"
        return _text(self.folder / file) if self.folder else ""


def caches_prefixes_on_cpu(model: Served) -> bool:
    """Tell whether the CPU's kernels can begin a prompt from a cached part."""
    return model.kinds.isdisjoint({"latent attention", "Mamba2"})


def _always_ties(source: str) -> bool:
    """Tell whether a module computes logits from its embedding, whatever the config says."""
    unconditional = "tie_weights(" in source and not re.search("tie_word|tying", source)
    return unconditional or bool(re.search(r"logits_processor\(\s*self.model.embed_tokens", source))


def _why_not_attention(layer: Attention) -> str | None:
    if layer.kind == "sparse attention":
        return "vLLM has no CPU kernel for sparse attention. Use a GPU"
    if layer.kind == "latent attention" and layer.head_size != _CPU_LATENT_SIZE:
        return (
            f"vLLM's CPU kernel for latent attention takes a latent of {_CPU_LATENT_SIZE} numbers, "
            f"and the model's has {layer.head_size}. Use a GPU"
        )
    if layer.kind == "attention" and layer.head_size not in _CPU_HEAD_SIZES:
        return (
            f"vLLM's CPU kernels do not take the model's head size of {layer.head_size}. "
            f"Use a model with {either(_CPU_HEAD_SIZES)}"
        )
    return None


@functools.cache
def _definitions(path: Path) -> dict[str, ast.AST]:
    """Find a Python file's dictionaries and methods, by name."""
    found: dict[str, ast.AST] = {}
    for node in ast.parse(_text(path)).body:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict):
            found[ast.unparse(node.targets[0])] = node.value
        elif isinstance(node, ast.ClassDef):  # A base class comes before those that override it.
            found = {x.name: x for x in node.body if isinstance(x, ast.FunctionDef)} | found
    return found


@functools.cache
def _text(path: Path) -> str:
    return path.read_text("utf-8") if path.exists() else ""
