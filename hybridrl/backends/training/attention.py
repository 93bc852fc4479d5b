"""Attention over packed sequences, registered with transformers in place of a model's own."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from hybridrl.backends.training.cpu_attention import BlockAttention, blocks_of
from hybridrl.backends.training.sequence_parallel import by_heads, by_tokens, own_heads
from hybridrl.core.devices import flash_attn_error
from hybridrl.core.microbatch import Segments

IMPLEMENTATION = "hybridrl_packed"
QUERIES_PER_BLOCK = 256


@dataclass
class PackedAttention:
    """One micro-batch's attention. It travels through the model as a keyword argument."""

    segments: Segments
    kernel: "Kernel"
    sequence: Any = None
    """The process group whose ranks each hold a stretch of the tokens."""
    two_way_blocks: Sequence[tuple[int, int]] = ()
    """Stretches of the tokens that see all of their own stretch, as Gemma 3's images do."""
    masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict)
    windows_seen: set[int | None] = field(default_factory=set)


Kernel = Callable[[Tensor, Tensor, Tensor, PackedAttention, float | None, int | None], Tensor]
"""Attends within segments. Queries, keys, values and the output are [tokens, heads, head size]."""


class UnsupportedAttention(Exception):
    """The model asks for something that the packed kernels do not compute."""


def flash_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: PackedAttention,
    scale: float | None,
    window: int | None,
    softcap: float = 0.0,
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    lengths, sides = _cu_seqlens(state.segments), (window - 1, 0) if window else (-1, -1)
    return flash_attn_varlen_func(
        q, k, v, *lengths, softmax_scale=scale, causal=True, window_size=sides, softcap=softcap
    )


def varlen_kernel(
    q: Tensor, k: Tensor, v: Tensor, state: PackedAttention, scale: float | None, window: int | None
) -> Tensor:
    """Call PyTorch's own flash attention, which needs half precision and Ampere or later."""
    return _varlen(q, k, v, state.segments, scale, window)


def activate_flash_attention_3() -> bool:
    """Have `varlen_kernel` call FlashAttention 3, which needs Hopper. Returns whether it can."""
    try:
        torch.nn.attention.activate_flash_attention_impl("FA3")
    except (ImportError, RuntimeError):  # It is absent, built for another torch, or too old.
        return False
    return True


def sdpa_kernel(
    q: Tensor, k: Tensor, v: Tensor, state: PackedAttention, scale: float | None, window: int | None
) -> Tensor:
    """Call SDPA once for each segment. It runs on any device, in any precision."""
    if q.is_cuda and (repeats := q.shape[1] // k.shape[1]) > 1:
        # The memory-efficient kernel wants equal head counts.
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    queries, keys, outputs = state.segments.query_lengths, state.segments.key_lengths, []
    for query, key, value in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
        square = len(query) == len(key) and (window is None or len(key) <= window)
        output = scaled_dot_product_attention(
            query.transpose(0, 1)[None],
            key.transpose(0, 1)[None],
            value.transpose(0, 1)[None],
            attn_mask=None if square else _mask(state, query, window, len(query), len(key)),
            is_causal=square,
            scale=scale,
            enable_gqa=q.shape[1] != k.shape[1],
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def blockwise_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: PackedAttention,
    scale: float | None,
    window: int | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend with soft caps and sinks, which SDPA lacks, in float32.

    The scores of a block of queries are computed again in the backward pass, and never kept.
    """

    def of_block(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        grouped = query.float().unflatten(1, (key.shape[1], -1)) * (scale or q.shape[-1] ** -0.5)
        scores = torch.einsum("qhgd,khd->hgqk", grouped, key.float())
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        scores = scores.masked_fill(_hidden(query, len(key), window), -torch.inf)
        if sinks is not None:
            sink = sinks.float().view(*scores.shape[:2], 1, 1).expand(-1, -1, len(query), 1)
            scores = torch.cat([scores, sink], -1)
        weights = scores.softmax(-1)[..., : len(key)]
        return torch.einsum("hgqk,khd->qhgd", weights, value.float()).flatten(1, 2).to(q.dtype)

    queries, keys, outputs = state.segments.query_lengths, state.segments.key_lengths, []
    for query, key, value in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
        end = len(key) - len(query)
        for block in query.split(QUERIES_PER_BLOCK):
            seen = slice(max(0, end - window + 1) if window else 0, end := end + len(block))
            inputs = block, key[seen], value[seen]
            outputs.append(
                checkpoint(of_block, *inputs, use_reentrant=False, preserve_rng_state=False)
            )
    return torch.cat(outputs)


class _VarlenWithSinks(torch.autograd.Function):
    """PyTorch's flash attention, with one more logit for each head, whose value is 0.

    A sink only enlarges the softmax's denominator. The kernel gives no gradient for that, but its
    backward pass is exact if it is handed the output and the log-sum-exp that include the sink.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, *settings: Any) -> Tensor:
        from torch.nn.attention.varlen import AuxRequest

        output, without = _varlen(q, k, v, *settings, return_aux=AuxRequest(lse=True))
        log_total = torch.logaddexp(without, sinks.float()[:, None])  # [heads, tokens]
        output.mul_((without - log_total).exp().T[..., None])
        ctx.save_for_backward(q, k, v, output, log_total, sinks)
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, output, log_total, sinks = ctx.saved_tensors
        segments, scale, window = ctx.settings
        no_dropout = gradient.new_zeros(2, dtype=torch.uint64)
        gradients = torch.ops.torch_attn._varlen_attn_backward(  # noqa: SLF001
            *(gradient.contiguous(), *saved, output, log_total, *_cu_seqlens(segments)),
            *(not window, no_dropout, scale, [window - 1 if window else -1, 0]),
        )
        shares = (sinks.float()[:, None] - log_total).exp()
        d_sinks = -(shares * (gradient.float() * output).sum(-1).T).sum(1)
        return *gradients, d_sinks.to(sinks.dtype), None, None, None


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float | None,
    window: int | None,
    **options: Any,
) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    # PyTorch 2.11 takes unequal head counts without being told, and newer releases must be told.
    if "enable_gqa" in (varlen_attn.__kwdefaults__ or ()):
        options["enable_gqa"] = True
    lengths, sides = _cu_seqlens(segments), (window - 1 if window else -1, 0)
    return varlen_attn(q, k, v, *lengths, scale=scale, window_size=sides, **options)


def _cu_seqlens(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    longest = max(segments.query_lengths), max(segments.key_lengths)
    return segments.cu_seqlens_q, segments.cu_seqlens_k, *longest


def _mask(
    attention: PackedAttention, like: Tensor, window: int | None, queries: int, keys: int
) -> Tensor:
    """Make an additive mask, once for all layers. SDPA would copy a boolean one in each."""
    shape = (queries, keys, window)
    if shape not in attention.masks:
        hidden = _hidden(like[:queries], keys, window)
        attention.masks[shape] = like.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    return attention.masks[shape]


def _hidden(query: Tensor, keys: int, window: int | None) -> Tensor:
    """Mark the keys that each query cannot see, given that the last query is the last key."""
    place = torch.arange(keys, device=query.device)
    behind = place[keys - len(query) :, None] - place
    return (behind < 0) | (behind >= (window or keys))


def _both_ways(
    output: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: PackedAttention,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Replace the causal `output` of each two-way block. A window still limits how far back."""
    segments, pieces, done = state.segments, [], 0
    query_ends = list(itertools.accumulate(segments.query_lengths))
    key_ends = list(itertools.accumulate(segments.key_lengths))
    for start, end in state.two_way_blocks:
        own = bisect.bisect_right(query_ends, start)
        last = key_ends[own] - (query_ends[own] - end)
        seen: Any = slice(key_ends[own] - segments.key_lengths[own], last)
        place = torch.arange(last - seen.start, device=q.device)
        mask = place[start - end :, None] - place < window if window else None
        seen = seen if segments.key_index is None else segments.key_index[seen]
        query, key, value = (x.transpose(0, 1)[None] for x in (q[start:end], k[seen], v[seen]))
        block = scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
        pieces += [output[done:start], block[0].transpose(0, 1)]
        done = end
    return torch.cat([*pieces, output[done:]])


def _kernel_for(kernel: Kernel, size: int, softcap: float | None, sinks: Tensor | None) -> Kernel:
    """Take the device's `kernel`, or the fastest other one that has what the layer needs."""
    if size % 8 or size > 256:  # Flash kernels do not take these head sizes.
        kernel = sdpa_kernel
    if sinks is None and not softcap:
        return kernel
    has_soft_caps = kernel is flash_kernel or (kernel is varlen_kernel and not flash_attn_error())
    if sinks is None and has_soft_caps:
        return functools.partial(flash_kernel, softcap=softcap or 0.0)
    if not softcap and kernel is not sdpa_kernel:
        return lambda q, k, v, state, *rest: _VarlenWithSinks.apply(
            q, k, v, sinks, state.segments, *rest
        )
    return functools.partial(blockwise_kernel, softcap=softcap, sinks=sinks)


@torch.compiler.disable  # It would be compiled anew for every count of segments.
def attend(
    module: torch.nn.Module | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_attention: PackedAttention | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size] and returns [1, tokens, heads, head size]."""
    if packed_attention is None:
        raise UnsupportedAttention("its layers pass no keywords on to their attention")
    if attention_mask is not None:
        raise UnsupportedAttention("it builds its own attention mask")
    for option in ("position_bias", "indices"):
        if options.get(option) is not None:
            raise UnsupportedAttention(f"its attention uses {option}")
    packed_attention.windows_seen.add(sliding_window)
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    if (group := packed_attention.sequence) is not None:
        tokens = sum(packed_attention.segments.query_lengths)
        query, key, value = (by_heads(each, tokens, group) for each in (query, key, value))
    size, value_size = query.shape[-1], value.shape[-1]
    if value_size < size:  # Latent attention has smaller values, and fused kernels want one size.
        value = pad(value, (0, size - value_size))
    sinks = None if s_aux is None else own_heads(s_aux, group)
    fastest = sdpa_kernel if value_size > size else packed_attention.kernel
    kernel = _kernel_for(fastest, size, softcap, sinks)
    if kernel is sdpa_kernel and query.is_cpu and value_size <= size:
        mask_of = functools.partial(_mask, packed_attention, query, sliding_window)
        blocks = blocks_of(packed_attention.segments, sliding_window, mask_of)
        output = BlockAttention.apply(query, key, value, blocks, scaling)
    else:
        index = packed_attention.segments.key_index
        seen = (x if index is None else x.index_select(0, index) for x in (key, value))
        output = kernel(query, next(seen), next(seen), packed_attention, scaling, sliding_window)
    if packed_attention.two_way_blocks:
        output = _both_ways(output, query, key, value, packed_attention, scaling, sliding_window)
    output = output[..., :value_size]
    return (output if group is None else by_tokens(output, group))[None], None


AttentionInterface.register(IMPLEMENTATION, attend)
