"""Divides a model by FSDP2, tensor and expert parallelism, and fills each rank's shard."""

import functools
import itertools
import logging
import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hybridrl.backends.hf.meta_model import materialize
from hybridrl.backends.hf.names import is_adapter
from hybridrl.backends.hf.plans import SEES_OWN_HEADS, experts_of, tensor_styles
from hybridrl.backends.training.loading import fill, read_weights
from hybridrl.backends.training.mesh import Mesh
from hybridrl.core.errors import InputError

_GATHERED = functools.partial(ColwiseParallel, output_layouts=Replicate())
_SPLIT = functools.partial(RowwiseParallel, input_layouts=Replicate())
# Each style, and the half of a LoRA adapter that shares the divided side of the matrix.
_STYLES: dict[str, tuple[Any, str]] = {
    "colwise": (ColwiseParallel, "lora_B"),
    "colwise_gather_output": (_GATHERED, "lora_B"),
    "colwise_rep": (_GATHERED, "lora_B"),
    "rowwise": (RowwiseParallel, "lora_A"),
    "rowwise_split_input": (_SPLIT, "lora_A"),
    "rowwise_rep": (_SPLIT, "lora_A"),
}

# PyTorch warns that a tensor divided along two directions takes two gathers. That is as meant.
logging.getLogger("torch.distributed.tensor._redistribute").addFilter(
    lambda record: not str(record.msg).startswith("While redistributing")
)


def shard_count(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def shard(root: nn.Module, blocks: list[nn.Module], mesh: Mesh, dtype: torch.dtype) -> None:
    """Make each block an FSDP unit, which is gathered when it runs.

    The embedding and the head stay with `root`, so the head's chunks need only one gather.
    """
    if mesh.root.size() == 1 and all(each.dtype == dtype for each in root.parameters()):
        return  # With nothing to gather or cast, FSDP would only copy every weight and gradient.
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def as_unit(module: nn.Module, ranks: Any, repeats: int = 1) -> Any:
        unit: Any = fully_shard(module, mesh=ranks, mp_policy=precision)
        if ranks.size() > 1:
            # Losses are already divided by a count over all ranks, so gradients are summed.
            unit.set_gradient_divide_factor(float(repeats))
            unit.set_force_sum_reduction_for_comms(True)
        return unit

    layers, has_expert_mesh = [], mesh.layout.expert > 1 or mesh.layout.tensor > 1
    for block in blocks:
        units = []
        for experts in experts_of(block).values() if has_expert_mesh else ():
            shard_experts(experts, mesh)
            units.append(as_unit(experts, mesh.experts["fsdp"]))
        layers.append([as_unit(block, mesh.blocks), *units])
    as_unit(root, mesh.root, repeats=mesh.layout.tensor)
    if mesh.root.device_type == "cuda":
        for units, following in itertools.pairwise(layers):
            units[0].set_modules_to_forward_prefetch(following)


def keep_gathered(root: nn.Module) -> list[FSDPModule]:
    """Have every unit keep its gathered weights until its `reshard`. Returns the units."""
    units: list[FSDPModule] = [each for each in root.modules() if isinstance(each, FSDPModule)]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.set_reshard_after_backward(False, recurse=False)
    return units


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give parameters memory on `device`, and move the buffers there."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    if isinstance(model, FSDPModule):
        model.to_empty(device=device)
        for name, buffer in buffers.items():
            model.get_buffer(name).copy_(buffer)
    else:
        materialize(model, device)


def load_shards(
    model: Any, tensors: dict[str, Tensor], seed: int, on_read: Callable[[float], None]
) -> set[str]:
    """Read this rank's part of each of `tensors`. Returns the names that the checkpoint lacks."""
    missing = read_weights(model, tensors, on_read)
    for name in filter(is_adapter, tensors):
        fill(tensors[name], _initial_adapter(name, tensors[name].shape, seed))
        missing.discard(name)
    return missing


def _initial_adapter(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Draw peft's initial values whole, so that they do not depend on the number of ranks."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def split_matrices(block: nn.Module, config: Any, mesh: DeviceMesh) -> list[str]:
    """Divide a block. Returns the parameters that stay whole but get only part of their gradient.

    The styles are PyTorch's. transformers' own sum such a gradient again in every backward pass.
    """
    partial = []
    for name, style in tensor_styles(block, config).items():
        part = block.get_submodule(name)
        if style == SEES_OWN_HEADS:
            partial += [f"{name}.{each}" for each, _ in part.named_parameters()]
            continue
        kind, half = _STYLES[style]
        for linear in (getattr(part, "base_layer", part), *getattr(part, half, {}).values()):
            parallelize_module(linear, mesh, kind(), src_data_rank=None)
    return partial


def shard_experts(experts: nn.Module, mesh: Mesh) -> None:
    """Divide the experts among ranks. Tokens travel to them, a part from each tensor rank."""
    try:
        from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

        dispatch = ALL_PARALLEL_STYLES["ep_dispatch_experts"]
    except (ImportError, KeyError):
        raise InputError(
            "This layout of a mixture-of-experts model needs transformers 5.19. Upgrade it."
        ) from None
    for name in dict(experts.named_parameters(recurse=False)):
        ALL_PARALLEL_STYLES["grouped_gemm"].shard_param(experts, name, mesh.experts["expert"])
    dispatch.install_forward(experts, mesh.experts["expert"], tp_mesh=mesh.tensor)
    if mesh.tensor.size() > 1:
        # The output is a view, and a model that added to it in place would drop FSDP's hook.
        experts.register_forward_hook(lambda _, __, output: output.clone())
