"""Converts between a model's own tensors and its checkpoint's, which engines and exports use.

The two differ where transformers renames or fuses tensors as it loads, and under LoRA.
"""

import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from hybridrl.backends.hf.adapters import bare_name
from hybridrl.backends.hf.rounding import stochastically_rounded

_Parts = list[tuple[str, Any, Any]]
"""Tensors to be fused, each with its name and the pattern that the name matched."""


class StoredParts(NamedTuple):
    """The stored tensors that some of the model's are made from."""

    names: list[str]
    """The model's names, without adapters. There are several only if loading splits a tensor."""
    shapes: dict[str, list[int]]
    """By stored name, in the order in which the conversion gives them back."""
    converter: Any
    written_as: list[str]
    """The stored names, mended if they are a text-only class's under the whole model's config."""


_origins: WeakKeyDictionary[Any, dict[str, StoredParts]] = WeakKeyDictionary()


def stored_tensors(model: Any) -> dict[str, torch.Tensor]:
    """List parameters and persistent buffers in layer order, a tied one under its first name."""
    tensors = model.state_dict(keep_vars=True)
    return {first: tensors[first] for first in first_names(tensors).values()}


def first_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Give each name the first name of the same tensor, which differs only if it is tied."""
    firsts: dict[int, str] = {}
    return {name: firsts.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def without_adapters(name: str) -> str:
    return name.replace(".base_layer.", ".")


def to_checkpoint(
    model: Any,
    whole: Callable[[str, torch.dtype], torch.Tensor],
    dtype: torch.dtype | Mapping[str, torch.dtype],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Stream the model's tensors in the names and shapes that its source has, with LoRA merged.

    `whole(name, dtype)` fetches one of the model's tensors, and one is held at a time. `dtype` is
    that of all parameters, or of each tensor by its name without adapters.
    """
    tensors = {n: t for n, t in model.state_dict(keep_vars=True).items() if not is_adapter(n)}
    first = {without_adapters(name): each for name, each in first_names(tensors).items()}

    def merged(name: str) -> torch.Tensor:
        if isinstance(dtype, Mapping):
            kind = dtype[without_adapters(name)]
        else:
            kind = dtype if isinstance(tensors[name], torch.nn.Parameter) else tensors[name].dtype
        owner, wrapped, _ = name.partition(".base_layer.weight")
        if not wrapped:
            return whole(name, kind)
        layer = model.get_submodule(owner)
        a, b = (whole(f"{owner}.lora_{x}.default.weight", torch.float32) for x in "AB")
        a, b = (b.T, a.T) if layer.fan_in_fan_out else (a, b)
        exact = whole(name, torch.float32).addmm(b, a, alpha=layer.scaling["default"])
        return stochastically_rounded(exact, kind, without_adapters(name))

    origins = origins_of(model)
    covered = {first[name] for name in origins}
    for name in first:
        if (origin := origins.get(name)) is None:
            if first[name] not in covered:  # A new score head.
                covered.add(first[name])
                yield name, merged(first[name])
        elif name == origin.names[0]:
            yield from as_stored(model, origin, [merged(first[each]) for each in origin.names])


def from_checkpoint(model: Any, tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Rename and fuse a checkpoint's tensors, given layer by layer, into the model's.

    A value may be a lazy slice of a safetensors file. It stays one, as do experts that are stacked.
    Of tied tensors only the first comes out. One that the model lacks comes out unconverted.
    """
    renamer, ties = _Renamer(model), dict[str, str]()
    for _, layer in itertools.groupby(tensors, lambda item: _layer_of(item[0])):
        fusing: dict[str, Any] = {}
        for key, tensor in layer:
            name, converter, pattern = renamer.place_of(key)
            if name is None:
                yield key, tensor
            elif converter is not None:
                fusing.setdefault(name, (converter, []))[1].append((key, pattern, tensor))
            elif ties.setdefault(renamer.own[name], name) == name:
                yield renamer.own[name], tensor
        for first, (converter, parts) in fusing.items():
            fuse = functools.partial(_fused, model, first, converter)
            if not isinstance(parts[0][2], torch.Tensor) and _only_stacks(converter):
                yield renamer.own[first], _LazyStack(fuse, parts)
                continue
            for name, fused in fuse([(key, kind, each[...]) for key, kind, each in parts]).items():
                yield renamer.own.get(name, name), fused


def origins_of(model: Any) -> dict[str, StoredParts]:
    """Say where each of the model's tensors is stored. Those that the source lacks are left out.

    If the weights have not been downloaded, the answer is how transformers would save them.
    """
    if model not in _origins:
        if model.source.has_weights():
            shapes = {key: each.get_shape() for key, each in model.source.weights()}
        else:
            shapes = saved_shapes(model)
        _origins[model] = origins_among(model, shapes)
    return _origins[model]


def saved_shapes(model: Any) -> dict[str, list[int]]:
    """Give the name and the shape of each tensor that transformers would save for the model."""
    blank = {
        without_adapters(name): torch.empty(each.shape, device="meta")
        for name, each in stored_tensors(model).items()
        if not is_adapter(name)
    }
    saved = loading.revert_weight_conversion(model, blank)
    return {key: list(each.shape) for key, each in saved.items()}


def origins_among(model: Any, shapes: Mapping[str, list[int]]) -> dict[str, StoredParts]:
    """Find each of the model's tensors among stored ones, which have these names and shapes."""
    renamer, groups = _Renamer(model), dict[str, Any]()
    for key in shapes:
        name, converter, pattern = renamer.place_of(key)
        if name is not None:
            groups.setdefault(name, (converter, []))[1].append((key, pattern))
    origins: dict[str, Any] = {}
    for name, (converter, keys) in groups.items():
        names = [name]
        if converter is not None and not _only_stacks(converter):
            parts = [(key, kind, torch.empty(shapes[key], device="meta")) for key, kind in keys]
            names = list(_fused(model, name, converter, parts))
        if len(keys) > 1:
            keys.sort(key=lambda each: loading.dot_natural_key(renamer.renamed(each[0])))
        stored = {key: shapes[key] for key, _ in keys}
        origin = StoredParts(
            names, stored, converter, [renamer.mended.get(key, key) for key in stored]
        )
        origins |= dict.fromkeys(names, origin)
    return origins


def unused_tensors(model: Any) -> list[tuple[str, Any]]:
    """List the source's tensors that the model has no place for, such as a tower's."""
    used = {key for origin in origins_of(model).values() for key in origin.shapes}
    return [(key, tensor) for key, tensor in model.source.weights() if key not in used]


def tower_tensors(model: Any) -> list[tuple[str, Any]]:
    """List the source's tensors that belong to the towers that were taken out of the model."""
    renamer, paths = _Renamer(model), tuple(f"{bare_name(path)}." for path in model.towers)
    return [
        (key, tensor)
        for key, tensor in unused_tensors(model)
        if any(f"{bare_name(name)}.".startswith(paths) for name in (key, renamer.renamed(key)))
    ]


def sort_unused(model: Any) -> tuple[list[str], list[str]]:
    """Divide the unused tensors' names into those that published models have, and the rest.

    The former are towers, layers that predict further tokens, and what transformers passes over.
    """
    config, renamer = model.config.get_text_config(), _Renamer(model)
    patterns = [r"^(model\.)?mtp", r"\.(inv_freq|position_ids|masked_bias)$", r"lm_head\.weight$"]
    for module in model.modules():
        patterns += getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    patterns += [rf"^{re.escape(path)}\b" for path in model.towers]
    for extra in range(getattr(config, "num_nextn_predict_layers", None) or 0):
        patterns.append(rf"\blayers\.{config.num_hidden_layers + extra}\.")
    known, found = re.compile("|".join(patterns)), (list[str](), list[str]())
    for key, _ in unused_tensors(model):
        found[not (known.search(key) or known.search(renamer.renamed(key)))].append(key)
    return found


class _Renamer:
    """Applies transformers' rules for loading to the names of a checkpoint's tensors."""

    def __init__(self, model: Any) -> None:
        firsts = first_names(model.state_dict(keep_vars=True))
        self.own = {without_adapters(name): first for name, first in firsts.items()}
        """The name in `stored_tensors` for each name without adapters."""
        # A model with a tower may have been saved from its text-only class.
        self._text_only = {name.replace("language_model.", "", 1): name for name in self.own}
        self.mended: dict[str, str] = {}
        """The name in the whole model's checkpoint, for each such name that has been met."""
        self._prefix = model.base_model_prefix
        rules = get_model_conversion_mapping(model)
        self._renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
        self._by_pattern = {x: each for each in self._converters for x in each.source_patterns}

    def place_of(self, key: str) -> tuple[str | None, Any, str | None]:
        """Return the model's name for a stored tensor, its converter and the matching pattern."""
        name, pattern = loading.rename_source_key(
            key, self._renamings, self._converters, self._prefix, self.own
        )
        if name in self.own:
            return name, self._by_pattern.get(pattern), pattern
        if key in self.own:
            return key, None, None
        if own := self._text_only.get(name):
            before, part, _ = own.partition("language_model.")
            self.mended[key] = before + part + key.removeprefix(before)
        return own, self._by_pattern.get(pattern), pattern

    def renamed(self, key: str) -> str:
        return loading.rename_source_key(key, self._renamings, [])[0]


def as_stored(
    model: Any, origin: StoredParts, tensors: list[torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Turn the model's `tensors` of one origin into the stored ones."""
    if origin.converter is None:
        yield from dict.fromkeys(origin.written_as, tensors[0]).items()
        return
    reverse = origin.converter.reverse_transform()
    places = [reverse.rename_source_key(name) for name in origin.names]
    parts = [(n, place[1], t) for n, place, t in zip(origin.names, places, tensors, strict=True)]
    found = _fused(model, places[0][0], reverse, parts)
    ordered = [found[name] for name in sorted(found, key=loading.dot_natural_key)]
    for key, shape, tensor in zip(origin.written_as, origin.shapes.values(), ordered, strict=True):
        # A rule that transposes only what does not fit the model never transposes back.
        turned = tensor.ndim > 1 and list(tensor.shape) != shape == list(tensor.mT.shape)
        yield key, tensor.mT.contiguous() if turned else tensor


def _fused(model: Any, name: str, converter: Any, parts: _Parts) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for part in parts:
        converter.add_tensor(name, *part)
    fused = converter.convert(name, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in fused.items()}


def _only_stacks(converter: Any) -> bool:
    """Say whether entry i of the result is made of expert i's tensors alone."""
    first, *rest = converter.operations
    joins = all(isinstance(each, loading.Concatenate) and each.dim > 0 for each in rest)
    return isinstance(first, loading.MergeModulelist) and first.dim == 0 and joins


class _LazyStack:
    """Like a safetensors slice: it reads only the experts that are asked for."""

    def __init__(self, fuse: Callable[[_Parts], dict[str, torch.Tensor]], parts: _Parts) -> None:
        kinds = dict.fromkeys(kind for _, kind, _ in parts)
        self._fuse = fuse
        self._columns = [[part for part in parts if part[1] == kind] for kind in kinds]

    def get_shape(self) -> list[int]:
        one = self._stack(slice(1), lambda each: torch.empty(each.get_shape(), device="meta"))
        return [min(map(len, self._columns)), *one.shape[1:]]

    def __getitem__(self, index: Any) -> torch.Tensor:
        experts, *rest = (slice(None),) if index is ... else index
        return self._stack(experts, lambda each: each[:])[:, *rest]

    def _stack(self, experts: slice, read: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        parts = [(key, kind, read(t)) for each in self._columns for key, kind, t in each[experts]]
        (stacked,) = self._fuse(parts).values()
        return stacked


def _layer_of(name: str) -> str:
    match = re.match(r".*?\.\d+\.", name)
    return match.group() if match else name
