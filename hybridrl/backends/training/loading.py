"""Reading a rank's parts of the initial weights, and no more of the files than those."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from hybridrl.backends.hf.names import from_checkpoint
from hybridrl.backends.training.mesh import local
from hybridrl.backends.training.pieces import PiecedTensor
from hybridrl.core.errors import InputError


def read_weights(
    model: Any, tensors: Mapping[str, Tensor], on_read: Callable[[float], None]
) -> set[str]:
    """Fill `tensors` from the meta `model`'s source. Returns the names that the source lacks."""
    sizes = {name: sum(x.numel() for _, x in _parts(each)) for name, each in tensors.items()}
    missing, read, total = set(tensors), 0, max(1, sum(sizes.values()))
    for name, stored in from_checkpoint(model, model.source.weights()):
        if name not in tensors:
            continue
        on_read(read / total)
        shape = stored.shape if isinstance(stored, Tensor) else stored.get_shape()
        if list(shape) != list(tensors[name].shape):
            raise InputError(
                f"{model.source.folder}: {name} has shape {list(shape)}, but config.json implies "
                f"{list(tensors[name].shape)}. The weights and the config are from different "
                "models."
            )
        fill(tensors[name], stored)
        missing.discard(name)
        read += sizes[name]
    on_read(1.0)
    return missing


@torch.no_grad()
def fill(target: Tensor, whole: Any) -> None:
    """Copy this rank's parts out of a whole tensor, or out of a lazy slice of a file."""
    for index, part in _parts(target):
        part.copy_(whole[index])


def check_complete(model: Any, missing: Collection[str]) -> None:
    if missing:
        raise InputError(
            f"{model.source.folder} has no weights for {', '.join(sorted(missing)[:3])}, which a "
            f"{type(model).__name__} needs. Use a complete checkpoint of that kind."
        )


def _parts(tensor: Tensor) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(tensor, PiecedTensor):
        yield from tensor.boxes()
    elif not isinstance(tensor, DTensor):
        yield ..., tensor
    elif local(tensor).numel():
        sizes, starts = compute_local_shape_and_global_offset(
            tensor.shape, tensor.device_mesh, tensor.placements
        )
        yield tuple(slice(at, at + n) for at, n in zip(starts, sizes, strict=True)), local(tensor)
