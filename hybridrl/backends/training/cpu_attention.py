"""Attention over packed sequences on a CPU, which reads a shared prefix's keys where they lie.

The kernel runs on blocks: each segment with itself, and all the segments that follow a prefix with
that prefix. Their outputs are joined by their log-sum-exps. So no key is copied, no mask is read,
and a prefix meets many queries at once, which the kernel does faster.
"""

import bisect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridrl.core.microbatch import Segments

# SDPA calls these too, but it does not return the log-sum-exp.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward  # noqa: SLF001


class Block(NamedTuple):
    queries: slice
    keys: slice | Tensor
    is_causal: bool = False
    mask: Tensor | None = None


def blocks_of(
    segments: Segments, window: int | None, mask_of: Callable[[int, int], Tensor]
) -> list[Block]:
    """Cover each pair of a query and a key that it sees once. A query's first block is its own.

    A segment with more keys than the window is one block, masked by `mask_of(queries, keys)`.
    """
    starts = list(itertools.accumulate(segments.query_lengths, initial=0))
    key_starts = list(itertools.accumulate(segments.key_lengths, initial=0))
    blocks: list[Block] = []
    prefixes: list[list[tuple[int, int]]] = []  # The stretches of tokens before each segment.
    readers: dict[tuple[int, int], list[slice]] = {}
    for index, parent in enumerate(segments.parents):
        own, owner = slice(*starts[index : index + 2]), bisect.bisect(starts, parent) - 1
        prefixes.append([*prefixes[owner], (starts[owner], parent + 1)] if parent >= 0 else [])
        if window and (count := segments.key_lengths[index]) > window:
            gathered = slice(*key_starts[index : index + 2])
            keys = gathered if segments.key_index is None else segments.key_index[gathered]
            blocks.append(Block(own, keys, mask=mask_of(own.stop - own.start, count)))
            continue
        blocks.append(Block(own, own, is_causal=True))
        for stretch in prefixes[index]:
            runs = readers.setdefault(stretch, [])
            joins = runs and runs[-1].stop == own.start
            runs.append(slice(runs.pop().start, own.stop) if joins else own)
    return blocks + [Block(run, slice(*keys)) for keys, runs in readers.items() for run in runs]


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [each.transpose(0, 1)[None] for each in tensors]


class BlockAttention(torch.autograd.Function):
    """Takes queries, keys and values of [tokens, heads, head size], the blocks and the scale."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], scale: float | None
    ) -> Tensor:
        q, k, v = (each if each.stride(-1) == 1 else each.contiguous() for each in (q, k, v))
        exact = torch.promote_types(q.dtype, torch.float32)
        output, log_total = q.new_empty(q.shape, dtype=exact), q.new_empty(q.shape[:2], dtype=exact)
        covered = 0
        for queries, keys, is_causal, mask in blocks:
            inputs = _heads_first(q[queries], k[keys], v[keys])
            found = _FORWARD(*inputs, 0.0, is_causal, attn_mask=mask, scale=scale)
            part, log_mass = (each[0].transpose(0, 1) for each in found)
            if queries.start == covered:
                output[queries], log_total[queries], covered = part, log_mass, queries.stop
            else:
                share = (log_mass - log_total[queries]).sigmoid()
                output[queries].lerp_(part.to(exact), share[..., None])
                log_total[queries] = torch.logaddexp(log_total[queries], log_mass)
        output = output.to(q.dtype)
        ctx.save_for_backward(q, k, v, output, log_total)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Given the joined output and log-sum-exp, the kernel gives a block's exact share."""
        q, k, v, output, log_total = ctx.saved_tensors
        gradient, key_heads = gradient.contiguous(), k.shape[1]
        if key_heads % torch.get_num_threads():  # Each of the kernel's threads takes whole ones.
            k, v = (each.repeat_interleave(q.shape[1] // key_heads, 1) for each in (k, v))
        sums = [each.new_zeros(each.shape, dtype=log_total.dtype) for each in (q, k, v)]
        for queries, keys, is_causal, mask in ctx.blocks:
            inputs = _heads_first(
                gradient[queries], q[queries], k[keys], v[keys], output[queries], log_total[queries]
            )
            found = _BACKWARD(*inputs, 0.0, is_causal, attn_mask=mask, scale=ctx.scale)
            for total, places, part in zip(sums, (queries, keys, keys), found, strict=True):
                total[places] += part[0].transpose(0, 1)
        d_keys, d_values = (each.unflatten(1, (key_heads, -1)).sum(2) for each in sums[1:])
        return sums[0], d_keys, d_values, None, None
