"""Sharding a model with FSDP2, and filling each rank's shard from safetensors."""

import itertools
import zlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from hybridrl.errors import InputError
from hybridrl.models.files import lazy_weights
from hybridrl.models.names import from_checkpoint, is_adapter, stored_tensors
from hybridrl.models.skeleton import blocks_of, materialize


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def shard(root: nn.Module, model: Any, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Each block is gathered when it runs. The embedding and the head stay with `root`, and are
    gathered once a micro-batch however many chunks the head takes."""
    if mesh.size() == 1 and all(each.dtype == dtype for each in root.parameters()):
        return  # With nothing to gather or cast, FSDP would only copy every weight and gradient.
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    blocks = list(blocks_of(model).values())
    units: list[Any] = [fully_shard(each, mesh=mesh, mp_policy=precision) for each in blocks]
    units.append(fully_shard(root, mesh=mesh, mp_policy=precision))
    for unit in units if mesh.size() > 1 else ():
        # Losses are already divided by a count over all ranks, so gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    if mesh.device_type == "cuda":
        for unit, following in itertools.pairwise(units[:-1]):
            unit.set_modules_to_forward_prefetch([following])


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give parameters memory on `device`, and move the buffers there."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    if isinstance(model, FSDPModule):
        model.to_empty(device=device)
        for name, buffer in buffers.items():
            model.get_buffer(name).copy_(buffer)
    else:
        materialize(model, device)


@torch.no_grad()
def load_shards(model: Any, folder: str, mesh: DeviceMesh, seed: int) -> set[str]:
    """Read this rank's rows of each tensor. Returns the names that the checkpoint lacks."""
    tensors = stored_tensors(model)
    missing = set(tensors)

    def fill(name: str, source: Any) -> None:
        target = tensors[name]
        shape = source.shape if isinstance(source, Tensor) else source.get_shape()
        if list(shape) != list(target.shape):
            raise InputError(
                f"{folder}: {name} has shape {list(shape)}, but config.json implies "
                f"{list(target.shape)}. The weights and the config are from different models."
            )
        if not isinstance(target, DTensor):
            target.copy_(source[...])
        elif len(local(target)):
            first = mesh.get_local_rank() * -(-len(target) // mesh.size())
            local(target).copy_(source[first : first + len(local(target))])
        missing.discard(name)

    for name, source in from_checkpoint(model, lazy_weights(folder)):
        if name in tensors:
            fill(name, source)
    for name in filter(is_adapter, tensors):
        fill(name, _initial_adapter(name, tensors[name].shape, seed))
    return missing


def _initial_adapter(name: str, shape: torch.Size, seed: int) -> Tensor:
    """peft's initial values, drawn whole so that they do not depend on the number of ranks."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
