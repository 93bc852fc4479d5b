"""Reads a PEFT adapter's folder as a model: its base's weights, with the adapter merged in."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from hybridrl.backends.hf.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    in_layer_order,
    read_settings,
    slices_of,
)
from hybridrl.backends.hf.quantised import DTYPES
from hybridrl.backends.hf.rounding import stochastically_rounded
from hybridrl.core.errors import InputError

MERGE_IT = "Merge it with peft's merge_and_unload(), and give the folder that you save."
SCALING_KEYS = ("lora_alpha", "alpha_pattern", "use_rslora")
"""The settings that, beside its weights, decide what an adapter computes."""

_UNMERGEABLE = (
    *("target_parameters", "layer_replication", "trainable_token_indices", "lora_bias"),
    *("alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora", "kasa_config"),
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|(word_)?embeddings)\.weight$")
_WRAPPERS = {"base_model", "base_layer", "model", "language_model", "backbone", "transformer"}
"""Parts of a tensor's name that depend on which class, of which transformers, held the model."""


def adapter_settings(folder: str, key: str) -> dict[str, Any]:
    """Read an adapter's config, and refuse one that is not a sum of its base and two factors."""
    settings = read_settings(Path(folder, ADAPTER_CONFIG))
    faults = [f"sets {name}" for name in _UNMERGEABLE if settings.get(name)]
    if (kind := settings.get("peft_type")) != "LORA":
        faults.append(f"is of the type {kind}, not LORA")
    if (start := settings.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
        faults.append(f"began with {start}, which may change the base's weights")
    if not settings.get("base_model_name_or_path"):
        faults.append("does not name its base model")
    if not isinstance(alpha := settings.get("lora_alpha"), int | float):
        faults.append(f"has {alpha!r} for lora_alpha, which is not a number")
    if faults:
        raise InputError(f"{key}: the adapter in {folder} {faults[0]}. {MERGE_IT}")
    return settings


def with_adapter(
    weights: list[tuple[str, Any]], base: str, adapter: str | None
) -> list[tuple[str, Any]]:
    """Apply an adapter, if there is one, to the lazy weights of the folder `base`."""
    if adapter is None:
        return weights
    settings, tensors = read_settings(Path(adapter, ADAPTER_CONFIG)), dict(weights)
    factors, whole = _tensors_in(adapter)
    keys = {bare_name(key): key for key in tensors}
    touched = {bare_name(name) for name in (*factors, *whole)}
    embeddings = [key for key in tensors if _EMBEDDING.search(key)]
    if embeddings and "lm_head.weight" not in keys:
        # The base ties its head to its embedding, and peft adapts each apart from the other.
        embedding = max(embeddings, key=lambda key: tensors[key].get_shape())
        parted = bare_name(embedding) in touched and not settings.get("ensure_weight_tying")
        if parted or "lm_head.weight" in touched:
            owner = "language_model." if embedding.startswith("language_model.") else ""
            head = keys["lm_head.weight"] = f"{owner}lm_head.weight"
            tensors[head] = tensors[embedding]

    def place_of(name: str, shape: list[int]) -> str:
        if (key := keys.get(bare_name(name))) is None:
            raise InputError(f"{adapter} adapts {name}, which {base} does not store. {MERGE_IT}")
        if shape != tensors[key].get_shape():
            raise InputError(
                f"{adapter} makes {name} of shape {shape}, and {base} has "
                f"{tensors[key].get_shape()}. If that is the base it was trained on: {MERGE_IT}"
            )
        return key

    for name, tensor in whole.items():
        is_new_head = name.startswith("score.") and name not in keys
        tensors[name if is_new_head else place_of(name, tensor.get_shape())] = tensor
    for name, parts in factors.items():
        transposed = bool(settings.get("fan_in_fan_out")) and not name.endswith("lm_head.weight")
        transposed |= bool(_EMBEDDING.search(name))
        shape = [parts["B"].get_shape()[0], parts["A"].get_shape()[1]]
        key = place_of(name, shape[::-1] if transposed else shape)
        scale = _scale_of(name, parts["A"].get_shape()[0], settings)
        tensors[key] = _Merged(name, tensors[key], parts, scale, transposed)
    return in_layer_order(tensors)


def plain_factors(folder: str) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Return each adapted layer's A and scaled B, if the adapter consists of nothing else.

    A score head is left out, since a run trains it whole.
    """
    settings, (factors, whole) = read_settings(Path(folder, ADAPTER_CONFIG)), _tensors_in(folder)
    for tensors in (factors, whole):
        tensors.pop("score.weight", None)
    if whole or any(len(parts) > 2 or _EMBEDDING.search(name) for name, parts in factors.items()):
        raise InputError(
            f"This run began from the adapter in {folder}, which has more than plain LoRA on "
            "linear layers, so the two cannot be joined into one. Drop --adapter."
        )
    found = {}
    for name, parts in factors.items():
        a, b = (parts[x][...].float() for x in "AB")
        found[name.removesuffix(".weight")] = a, b * _scale_of(name, len(a), settings)
    return found


def bare_name(name: str) -> str:
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    # At the top this is the tower's own name, and inside a tower one more wrapper.
    return ".".join(parts[:1] + [part for part in parts[1:] if part != "vision_model"])


def _tensors_in(folder: str) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Return LoRA's factors by the name of the weight they adapt, and the tensors saved whole."""
    factors: dict[str, dict[str, Any]] = defaultdict(dict)
    whole = {}
    for key, tensor in slices_of(Path(folder, ADAPTER_WEIGHTS)).items():
        name = key.removeprefix("base_model.model.")
        if match := _PART.fullmatch(name):
            factors[f"{match[1]}.weight"][match[2]] = tensor
        else:
            whole[name] = tensor
    if halves := [name for name, parts in factors.items() if not {"A", "B"} <= set(parts)]:
        raise InputError(f"{folder} lacks one of the two factors for {halves[0]}. Save it again.")
    return factors, whole


def _scale_of(name: str, rank: int, settings: dict[str, Any]) -> float:
    """Return the factor on the product of an adapter's two matrices for the weight `name`."""
    module, patterns = name.removesuffix(".weight"), settings.get("alpha_pattern") or {}
    alphas = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = next(alphas, settings["lora_alpha"])
    return float(alpha / (rank**0.5 if settings.get("use_rslora") else rank))


class _Merged:
    """A lazy slice of an adapted weight, in the type that its base is stored in."""

    def __init__(
        self, name: str, base: Any, parts: dict[str, Any], scale: float, transposed: bool
    ) -> None:
        self._name, self._base, self._parts = name, base, parts
        self._scale, self._transposed = scale, transposed
        self.get_shape, self.get_dtype = base.get_shape, base.get_dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        parts = {name: each[...].float() for name, each in self._parts.items()}
        weight = self._base[...].float()
        weight = weight.T if self._transposed else weight
        weight = weight.addmm(parts["B"], parts["A"], alpha=self._scale)
        if "magnitude_vector" in parts:  # DoRA learns each row's length apart from its direction.
            weight *= (parts["magnitude_vector"] / weight.norm(dim=1))[:, None]
        weight = weight.T.contiguous() if self._transposed else weight
        return stochastically_rounded(weight, DTYPES[self.get_dtype()], self._name)[index]
