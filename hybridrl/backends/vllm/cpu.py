"""What only vLLM's CPU build needs: faster kernels and a faster sampler. A GPU never loads it."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops, envs, ir
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
from vllm.v1.sample import sampler as sampling
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from hybridrl.backends.vllm import cpu_kernels
from hybridrl.core.sampling import drawn, uniforms

_TYPICAL_BATCH = 32
_ONEDNN = torch.ops.mkldnn  # Its operators for packed weights have only private names.
_ROTARY_KERNEL = _custom_ops.rotary_embedding


@contextlib.contextmanager
def reloading(runner: Any) -> Iterator[None]:
    """Pack the weights that the block loads for the CPU's kernels, and install those kernels."""
    model, kernels = runner.get_model(), _kernels()
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):  # vLLM packs experts only when it builds their kernel.
            layer.quant_method.moe_kernel = None
    yield
    ir.ops.fused_add_rms_norm.set_default(["hybridrl", "native"])
    runner.sampler.topk_topp_sampler.forward = functools.partial(_sample, runner)
    runner._bookkeeping_sync = functools.partial(_without_rewinding, runner)  # noqa: SLF001
    _custom_ops.rotary_embedding = _rotate
    # Nothing reads a sampled token's rank, and vLLM would compile a kernel to count it.
    sampling.batched_count_greater_than = lambda x, _: torch.ones(len(x), dtype=torch.int64)
    for layer in model.modules():
        # vLLM keeps a recurrent layer's convolution in a linear layer, with a third dimension.
        matrix = isinstance(layer, LinearBase | ParallelLMHead) and layer.weight.ndim == 2
        if matrix and layer.weight.dtype == torch.float32:
            _speed_up_linear(layer, kernels)
        elif kernels and type(layer) is SiluAndMul:
            layer.forward = kernels.silu_and_mul
        elif kernels and isinstance(layer, Attention) and _is_plain(layer.impl):
            layer.impl.forward = functools.partial(_attend, kernels)
            layer.use_direct_call = True  # The way through PyTorch's dispatcher is for compiling.


@functools.cache
def _kernels() -> cpu_kernels.Kernels | None:
    return cpu_kernels.load(Path(envs.VLLM_CACHE_ROOT, "hybridrl"))


def _speed_up_linear(layer: Any, kernels: cpu_kernels.Kernels | None) -> None:
    """Replace PyTorch's matmul, which spends a third of a decoding step on repacking weights."""
    weight = layer.weight.detach()  # vLLM's class of parameters slows every access down.
    widest = torch.backends.cpu.get_cpu_capability() == "AVX2"  # oneDNN can use wider vectors.
    if kernels and widest and weight.is_contiguous() and weight.shape[1] % 2 == 0:
        layer.cpu_linear = lambda x, _, bias: kernels.linear(x, weight, bias)
    elif torch.backends.mkldnn.is_available():
        packed = _ONEDNN._reorder_linear_weight(weight, _TYPICAL_BATCH)  # noqa: SLF001
        if hasattr(layer, "packed_weight"):
            layer.packed_weight.copy_(packed)  # New ones fragment the heap by gigabytes.
        else:
            layer.packed_weight = packed
        layer.cpu_linear = functools.partial(_packed_linear, layer.packed_weight)


def _is_plain(attention: Any) -> bool:
    """Tell whether a layer takes a softmax of scaled products and nothing else."""
    return (
        type(attention) is CPUAttentionBackendImpl
        and attention.attn_type == AttentionType.DECODER
        and attention.alibi_slopes is None
        and attention.sinks is None
        and not attention.logits_soft_cap
    )


def _attend(
    kernels: cpu_kernels.Kernels,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    batch: Any,
    output: Tensor,
    **scales: Any,
) -> Tensor:
    """Stand in for vLLM's attention, which fetches a shared prompt again for each sample."""
    impl = layer.impl
    suited = (
        batch is not None
        and batch.causal
        and query.dtype == cache.dtype == torch.float32
        and layer.isa == "vec"  # This names the cache's layout, and implies a suitable head size.
        and cache.shape[2] == cpu_kernels.BLOCK_TOKENS
    )
    if not suited:
        return type(impl).forward(impl, layer, query, key, value, cache, batch, output, **scales)
    sequences = batch.query_start_loc, batch.seq_lens, batch.block_table
    kernels.attention(query, cache, output, *sequences, impl.sliding_window, impl.scale)
    return output


def _rotate(positions: Tensor, query: Tensor, key: Tensor | None, *args: Any) -> None:
    """Rotate in place. Given [tokens, heads, size], the CPU's kernel takes heads for tokens."""
    flat = [x if x is None else x.reshape(positions.numel(), -1) for x in (query, key)]
    _ROTARY_KERNEL(positions, *flat, *args)
    for given, rotated in zip((query, key), flat, strict=True):
        if given is not None and rotated is not None and given.data_ptr() != rotated.data_ptr():
            given.copy_(rotated.view_as(given))


def _packed_linear(packed: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _ONEDNN._linear_pointwise(x, packed, bias, "none", [], "")  # noqa: SLF001


def _sample(
    runner: Any,
    logits: Tensor,
    generators: dict[int, torch.Generator],
    k: Tensor | None,
    p: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Draw one random number a token, where vLLM draws one for every word of the vocabulary."""
    logits = apply_top_k_top_p(logits, k, p)
    # vLLM does not use what is drawn for a greedy row, which has no generator, or within a prompt.
    unused = runner.discard_request_mask.np
    own = [None if unused[row] else generators.get(row) for row in range(len(logits))]
    if kernels := _kernels():
        return kernels.sample(logits, uniforms(own))
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    return drawn(logprobs, own), logprobs


def _without_rewinding(runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Hide the generators, which vLLM would rewind after part of a prompt. A CPU's cannot be."""
    batch = runner.input_batch
    generators, batch.generators = batch.generators, {}
    try:
        return type(runner)._bookkeeping_sync(runner, *args, **kwargs)  # noqa: SLF001
    finally:
        batch.generators = generators


def _suits_the_kernel(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    plain = variance_size is None and weight is not None and x.shape[-1] % 16 == 0
    tensors = (x, x_residual, x if weight is None else weight)
    return plain and all(each.is_contiguous() and each.dtype == x.dtype for each in tensors)


@ir.ops.fused_add_rms_norm.register_impl("hybridrl", supports_args=_suits_the_kernel, inplace=True)
def _fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Call the kernel that vLLM builds for a CPU too, but only uses on a GPU."""
    torch.ops._C.fused_add_rms_norm(x, x_residual, weight, epsilon)  # noqa: SLF001 (vLLM's own)
    return x, x_residual
