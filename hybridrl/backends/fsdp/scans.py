"""The scan of a recurrent layer, by flash-linear-attention's kernels or in plain PyTorch.

One recurrence covers Mamba2, gated DeltaNet and Kimi's delta attention. For each head,

    S <- exp(g) S,    S <- S + k u^T,    output = S^T q,

where u is v, or under the delta rule beta (v - S^T k) (Yang et al. 2024).
"""

import functools
import itertools
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridrl.core.devices import move_triton_cache, to_device

log = logging.getLogger(__name__)

CHUNK_TOKENS = 64


class ScanInputs(NamedTuple):
    """[tokens, heads, ...] each. The delta rule normalises `q` and `k`, and scales `q`."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    """The log of the decay: one for each head, or one for each entry of a key."""
    beta: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "ScanInputs":
        return ScanInputs._make(x if x is None else function(x) for x in self)


class ScanLengths:
    """The lengths of sequences that lie end to end."""

    def __init__(self, each: list[int], device: torch.device) -> None:
        self.each = each
        self.cu_seqlens_cpu = torch.tensor([0, *itertools.accumulate(each)])
        self.cu_seqlens = to_device(self.cu_seqlens_cpu, device)


Scan = Callable[[ScanInputs, ScanLengths, Tensor | None], tuple[Tensor, Tensor]]
"""Takes each sequence's first state, or None for zeros. Returns the outputs and the last states.

States are [sequences, heads, key size, value size], in float32.
"""


def scan_for(inputs: ScanInputs) -> Scan:
    """Choose flash-linear-attention where it runs and agrees with PyTorch. It has no float32."""
    if not inputs.v.is_cuda or inputs.v.dtype == torch.float32:
        return torch_scan
    forms = tuple((x.shape[1:], x.dtype) for x in inputs if x is not None)
    return _checked_scan(forms, inputs.v.device)


def fla_scan(
    inputs: ScanInputs, lengths: ScanLengths, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    # vLLM brings TileLang, whose kernels would need a whole CUDA toolkit. Triton's need none.
    os.environ.setdefault("FLA_TILELANG", "0")
    # It waits for the GPU whenever it indexes lengths anew, and each depth of a tree has its own.
    os.environ.setdefault("FLA_TENSOR_CACHE_SIZE", "64")
    from fla.ops import chunk_gated_delta_rule, chunk_kda, chunk_simple_gla

    if inputs.beta is None:
        kernel = functools.partial(chunk_simple_gla, scale=1.0)
    else:
        rule = chunk_gated_delta_rule if inputs.g.ndim == 2 else chunk_kda
        kernel = functools.partial(rule, use_qk_l2norm_in_kernel=True)
    output, last = kernel(
        *(x[None] for x in inputs if x is not None),
        initial_state=states,
        output_final_state=True,
        cu_seqlens=lengths.cu_seqlens,
        cu_seqlens_cpu=lengths.cu_seqlens_cpu,
    )
    return output[0], last


def torch_scan(
    inputs: ScanInputs, lengths: ScanLengths, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Scan in float32, a chunk of one sequence at a time."""
    q, k, v, g, beta = inputs.map(lambda x: torch.atleast_3d(x.float()).transpose(0, 1))
    if beta is not None:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q = q * q.shape[-1] ** -0.5
    sizes = [[min(CHUNK_TOKENS, n - at) for at in range(0, n, CHUNK_TOKENS)] for n in lengths.each]
    flat = list(itertools.chain(*sizes))
    chunks = zip(*(x.split(flat, 1) for x in (q, k, v, g, beta) if x is not None), strict=True)
    zeros = q.new_zeros(len(q), q.shape[-1], v.shape[-1]).expand(len(sizes), -1, -1, -1)
    outputs, last = [], []
    for state, own in zip(zeros if states is None else states, sizes, strict=True):
        for chunk in itertools.islice(chunks, len(own)):
            output, state = _scan_chunk(state, *chunk)
            outputs.append(output.transpose(0, 1))
        last.append(state)
    return torch.cat(outputs).to(inputs.v.dtype), torch.stack(last)


def _scan_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Advance `state` [heads, key size, value size] over inputs of [heads, tokens, size]."""
    decay = g.cumsum(1)
    future = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).triu(1)
    between = (decay[:, :, None] - decay[:, None]).masked_fill(future[..., None], -torch.inf).exp()
    from_start = decay.exp()

    def scores(x: Tensor) -> Tensor:
        """Multiply each token's `x` with the decayed keys up to its own."""
        if g.shape[-1] == 1:
            return x @ k.mT * between[..., 0]
        return ((between * k[:, None]) @ x[..., None])[..., 0]

    if beta is not None:  # Each token's u depends on the earlier ones: a triangular system.
        errors = beta * (v - (k * from_start) @ state)
        v = torch.linalg.solve_triangular(beta * scores(k), errors, upper=False, unitriangular=True)
    output = scores(q) @ v + (q * from_start) @ state
    return output, (state * from_start[:, -1, :, None]).baddbmm((k * between[:, -1]).mT, v)


@functools.cache
def _checked_scan(forms: tuple[Any, ...], device: torch.device) -> Scan:
    move_triton_cache()
    try:
        check_scan(fla_scan, forms, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It is absent, there is no C compiler, or it refuses this GPU.
        log.warning(
            "Recurrent layers are much slower, since flash-linear-attention's kernels (fla-core) "
            "do not work: %s",
            error,
        )
        return torch_scan
    return fla_scan


@torch.enable_grad()
def check_scan(scan: Scan, forms: tuple[Any, ...], device: torch.device) -> None:
    """Raise unless outputs and gradients are PyTorch's. `forms` has each input's shape and type."""
    generator = torch.Generator().manual_seed(0)
    lengths = ScanLengths([3, CHUNK_TOKENS + 5], device)

    def draw(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return (torch.rand(shape, generator=generator) - 0.5).to(device, dtype)

    q, k, v, g, *beta = (draw((sum(lengths.each), *shape), dtype) for shape, dtype in forms)
    inputs = ScanInputs(q, k, v, -g.abs() / 8, *(each + 0.5 for each in beta))
    states = draw((2, *k.shape[1:], v.shape[-1]))
    leaves = [x.requires_grad_() for x in (*inputs, states) if x is not None]
    weights = draw(v.shape, v.dtype), draw(states.shape)

    def results(function: Scan) -> list[Tensor]:
        outputs = function(inputs, lengths, states)
        return [x.float() for x in (*outputs, *torch.autograd.grad(outputs, leaves, weights))]

    for found, expected in zip(results(scan), results(torch_scan), strict=True):
        if not (error := float(((found - expected).norm() / expected.norm()).detach())) < 0.05:
            raise ArithmeticError(f"their results are off by {error:.0%}")
