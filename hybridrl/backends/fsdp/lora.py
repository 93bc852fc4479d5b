"""Adds a LoRA adapter's output inside its layer's matmul, before that is rounded to half precision.

peft adds it to the rounded output, which lies on the type's grid. A change of under half a step
is then rounded away every time, and early in a run nearly all changes are that small.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

_PLAIN_LAYERS = ("Linear", "Conv1D", "FalconLinear")
"""Other subclasses of `nn.Linear` may compute something else."""


def add_before_rounding(model: nn.Module) -> None:
    for layer in model.modules():
        base: Any = getattr(layer, "base_layer", None)
        if type(base).__name__ in _PLAIN_LAYERS:
            layer.forward = functools.partial(_adapted, layer)
            base.forward = functools.partial(_product_plus, base, bool(layer.fan_in_fan_out))


def _adapted(layer: Any, hidden: Tensor) -> Tensor:
    if layer.disable_adapters:
        return layer.base_layer(hidden)
    (name,) = layer.active_adapters
    change = layer.lora_B[name](layer.lora_A[name](hidden) * layer.scaling[name])
    return layer.base_layer(hidden, change=change)  # Tensor parallelism hooks into this call.


def _product_plus(base: Any, transposed: bool, x: Tensor, change: Tensor | None = None) -> Tensor:
    """Compute x W^T + change + bias. With no change it rounds alike, so a new policy's KL is 0."""
    weight, rows = base.weight if transposed else base.weight.T, x.reshape(-1, x.shape[-1])
    width = weight.shape[1]
    if change is None:
        change = torch.zeros((len(rows), width), dtype=x.dtype, device=x.device)
    change = change.reshape(-1, change.shape[-1])
    if isinstance(weight, DTensor):
        placement = Replicate() if change.shape[1] == width else Shard(1)
        change = DTensor.from_local(change, weight.device_mesh, [placement])
    output = torch.addmm(change, rows, weight).view(*x.shape[:-1], width)
    return output if base.bias is None else output + base.bias
