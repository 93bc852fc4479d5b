"""The form in which tensors travel: cut to what an engine rank reads, and with experts stacked.

The receiver gives each tensor its name and its whole shape back, so an engine's loaders see a
checkpoint.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")


class Slice(NamedTuple):
    """Some runs of indices along one dimension of a tensor, each as its start and its length."""

    dim: int
    runs: tuple[tuple[int, int], ...]

    def cut(self, tensor: Tensor) -> Tensor:
        parts = [tensor.narrow(self.dim, *run) for run in self.runs or [(0, 0)]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)


Slices = Mapping[str, Slice]
"""What an engine rank reads of each tensor, by `slice_key`. It reads the others whole."""


class Label(NamedTuple):
    """What a parcel holds: the same slice of one or more tensors of one shape."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    slice: Slice | None

    def is_for(self, slices: Slices) -> bool:
        return self.slice is None or self.slice == slices.get(slice_key(self.names[0]))


def slice_key(name: str) -> str:
    """Give a layer's experts one name, so that a model's slices are few enough to send often."""
    return _EXPERT_NUMBER.sub("*", name)


def pack(
    tensors: Iterable[tuple[str, Tensor]], readers: Sequence[Slices], stack_bytes: int
) -> Iterator[tuple[Label, Tensor]]:
    """Yield a parcel for each different slice that the readers want, with a first dimension added.

    If any of them wants a tensor whole, all get it whole. Neighbouring experts that are cut alike
    share a parcel of at most `stack_bytes`.
    """
    known: dict[str, tuple[Slice | None, ...]] = {}

    def cuts_of(name: str) -> tuple[Slice | None, ...]:
        if (key := slice_key(name)) not in known:
            wanted = dict.fromkeys(slices.get(key) for slices in readers)
            known[key] = (None,) if None in wanted else tuple(wanted)
        return known[key]

    def kind_of(item: tuple[str, Tensor]) -> tuple[object, ...]:
        name, tensor = item
        return _EXPERT_NUMBER.split(name)[0], tensor.shape, tensor.dtype, cuts_of(name)

    for _, alike in itertools.groupby(tensors, kind_of):
        for name, first in (rest := iter(alike)):
            further = stack_bytes // max(first.nbytes, 1) - 1 if slice_key(name) != name else 0
            stack = [(name, first), *itertools.islice(rest, max(further, 0))]
            names = tuple(each for each, _ in stack)
            for cut in cuts_of(name):
                yield Label(names, tuple(first.shape), cut), _stacked(stack, cut)


def _stacked(stack: list[tuple[str, Tensor]], cut: Slice | None) -> Tensor:
    parts = [cut.cut(each) if cut else each for _, each in stack]
    return parts[0][None].contiguous() if len(parts) == 1 else torch.stack(parts)


def unpack(label: Label, parcel: Tensor) -> list[tuple[str, Tensor]]:
    """Give the tensors their whole shapes. What was not sent is NaN, which no reader can miss."""
    if label.slice:
        dim, runs = label.slice.dim + 1, label.slice.runs
        parts = parcel.split([length for _, length in runs], dim)
        parcel = parcel.new_full((len(label.names), *label.shape), torch.nan)
        for run, part in zip(runs, parts, strict=True):
            parcel.narrow(dim, *run).copy_(part)
    return list(zip(label.names, parcel.unbind(), strict=True))
