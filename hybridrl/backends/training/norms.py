"""RMSNorm in fewer passes over the activations, which saves only its input for the gradient."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from hybridrl.backends.hf.shape import is_plain_rms_norm


def fuse_norms(block: nn.Module) -> None:
    for module in filter(is_plain_rms_norm, block.modules()):
        module.forward = functools.partial(_forward, module)


def _forward(norm: Any, hidden: Tensor) -> Tensor:
    if hidden.dtype != norm.weight.dtype:  # Some decoders carry their residual in float32.
        return type(norm).forward(norm, hidden)
    return normalised(hidden, norm.weight, norm.variance_epsilon)


def normalised(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if hidden.is_cuda:
        return rms_norm(hidden, weight.shape, weight, epsilon)
    return _RmsNorm.apply(hidden, weight, epsilon)


class _RmsNorm(torch.autograd.Function):
    """y = w x / sqrt(mean(x^2) + epsilon), for a CPU, where PyTorch has no fused kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        factor = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return (x * factor).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, factor = ctx.saved_tensors
        weight, products = weight.float(), gradient.float() * x
        along = (products @ weight)[..., None] * factor.square() / x.shape[-1]
        d_weight = factor.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
        d_x = torch.mul(gradient, weight, out=products).addcmul_(x, along, value=-1).mul_(factor)
        return d_x, d_weight, None
