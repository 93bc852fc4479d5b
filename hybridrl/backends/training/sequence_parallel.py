"""Dividing one micro-batch's tokens among ranks.

Sequence ranks each run a stretch of the tokens, and trade them for heads around attention and
recurrent layers (DeepSpeed-Ulysses, Jacobs et al. 2023). Tensor ranks run the same tokens, and
divide the head's.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

from hybridrl.backends.training.mesh import Mesh
from hybridrl.backends.training.packing import padded
from hybridrl.core.devices import to_device
from hybridrl.core.microbatch import MicroBatch, ModelOutput


def own_slice(batch: MicroBatch, mesh: Mesh) -> tuple[MicroBatch, Tensor | None]:
    """Cut out this rank's inputs and labels, padded to the size of the largest slice.

    Also returns where each loss token lies among all ranks' slices, if there are several.
    """
    if mesh.layout.sequence * mesh.layout.tensor == 1:
        return batch, None
    ranks, device = mesh.sequence.size(), batch.labels.device
    length = -(-batch.inputs["input_ids"].shape[1] // ranks)
    # The first token of a tree's branch is predicted where the branch forks off, further back.
    places, by_place = batch.logit_indices.sort(stable=True)
    bounds = [0, len(places)]
    if ranks > 1:
        starts = torch.arange(ranks + 1, device=device) * length
        bounds = torch.searchsorted(places, starts).tolist()
    parts = [
        part
        for first, last in itertools.pairwise(bounds)
        for part in torch.arange(first, last).tensor_split(mesh.tensor.size())
    ]
    width = max(1, *map(len, parts))
    own = by_place[to_device(parts[mesh.tokens.get_local_rank()], device)]
    order = torch.cat([index * width + torch.arange(len(part)) for index, part in enumerate(parts)])
    start = mesh.sequence.get_local_rank() * length
    ids = batch.candidate_ids
    sliced = replace(
        batch,
        inputs={n: padded(x[0, start:][:length], length)[None] for n, x in batch.inputs.items()},
        logit_indices=padded(batch.logit_indices[own] - start, width),
        labels=padded(batch.labels[own], width),
        candidate_ids=None if ids is None else padded(ids[own], width),
    )
    return sliced, to_device(order, device)[by_place.argsort()]


def gather_output(output: ModelOutput, order: Tensor, mesh: Mesh) -> ModelOutput:
    """Give every rank the output of all slices, so that a loss may look at whole rows."""
    return ModelOutput(
        *(
            each if each is None else _Gather.apply(each, mesh).index_select(0, order)
            for each in output
        )
    )


def by_heads(tensor: Tensor, tokens: int, group: Any) -> Tensor:
    """Trade [own tokens, heads, size] for [tokens, own heads, size], repeating scarce key heads."""
    ranks = group.size()
    if tensor.shape[1] % ranks:
        tensor = tensor.repeat_interleave(ranks // math.gcd(tensor.shape[1], ranks), 1)
    parts = tensor.unflatten(1, (ranks, -1)).transpose(0, 1)
    return _all_to_all(parts, group).flatten(0, 1)[:tokens]


def by_tokens(tensor: Tensor, group: Any) -> Tensor:
    """Undo `by_heads`."""
    ranks = group.size()
    parts = padded(tensor, -(-len(tensor) // ranks) * ranks).unflatten(0, (ranks, -1))
    return _all_to_all(parts, group).transpose(0, 1).flatten(1, 2)


def own_heads(weight: Tensor, group: Any) -> Tensor:
    """Take the rows of a [heads, ...] weight that belong to this rank's heads."""
    return weight if group is None else weight.chunk(group.size())[group.rank()]


def _all_to_all(parts: Tensor, group: Any) -> Tensor:
    return all_to_all_single_autograd(parts.contiguous(), None, None, group)


class _Gather(torch.autograd.Function):
    """All-gathers. Tensor ranks average their gradients, so each part counts for all of them."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, mesh: Mesh) -> Tensor:
        ctx.mesh = mesh
        parts = [torch.empty_like(part) for _ in range(mesh.tokens.size())]
        dist.all_gather(parts, part.contiguous(), mesh.tokens.get_group())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        own = gradient.chunk(ctx.mesh.tokens.size())[ctx.mesh.tokens.get_local_rank()]
        return own * ctx.mesh.tensor.size(), None


class MeanGradient(torch.autograd.Function):
    """Passes a tensor on unchanged, and averages its gradient over the ranks of `mesh`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: Any) -> Tensor:
        ctx.mesh = mesh
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        mean = gradient.contiguous() / ctx.mesh.size()
        dist.all_reduce(mean, group=ctx.mesh.get_group())
        return mean, None
