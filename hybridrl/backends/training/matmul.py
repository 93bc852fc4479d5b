"""Float32 matmuls through oneDNN on AMD's CPUs, whose AVX-512 units PyTorch's MKL leaves unused."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_PRODUCTS = 2**24
"""oneDNN compiles a kernel for each shape, which smaller matmuls do not repay."""
_PIECE = 2048
"""oneDNN has no `out`. Results of so many rows or columns are small enough to reuse their pages."""


@functools.cache
def _onednn_is_faster() -> bool:
    """Decide by the processor and not by a timing, so that a resumed run gets the same bits."""
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
        and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    )


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiply two matrices as `torch.mm` does, outside autograd."""
    if not _suits_onednn(left, right):
        return torch.mm(left, right, out=out)
    if out is None:
        return _product(left, right)
    for start in range(0, max(out.shape), _PIECE):
        piece = slice(start, start + _PIECE)
        if out.shape[0] > out.shape[1]:
            out[piece] = _product(left[piece], right)
        else:
            out[:, piece] = _product(left, right[:, piece])
    return out


def speed_up_linears(block: nn.Module) -> None:
    for module in block.modules() if _onednn_is_faster() else ():
        if type(module) is nn.Linear and "forward" not in vars(module):
            module.forward = functools.partial(_forward, module)  # type: ignore[method-assign]


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        all(type(x) in (Tensor, nn.Parameter) for x in (left, right))  # It has no rule for shards.
        and left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[-1] >= _LEAST_PRODUCTS
        and _onednn_is_faster()
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    # oneDNN has a fast kernel only for a weight without gaps, in either order.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")  # noqa: SLF001


def _forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
    if not _suits_onednn(hidden, layer.weight.T):
        return nn.Linear.forward(layer, hidden)
    # A model may change the output in place, which autograd forbids for a view made in a Function.
    rows = _Linear.apply(hidden.reshape(-1, hidden.shape[-1]), layer.weight, layer.bias)
    return rows.view(*hidden.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        y = _product(x, weight.T)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(gradient, weight) if of_x else None,
            _product(gradient.T, x) if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )
