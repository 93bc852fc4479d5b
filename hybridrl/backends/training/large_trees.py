"""A loss that needs whole episodes, on a tree that is too large for one micro-batch.

A pass without gradients gives every token's output, and the loss gives its slope by each. The sum
of slope times output then has the same gradient, and is a sum over tokens, so the tree can be cut.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hybridrl.backends.hf.family import Packing
from hybridrl.backends.training.packing import Packer
from hybridrl.core.batch import Batch
from hybridrl.core.microbatch import MicroBatch, ModelOutput, Objective

Loss = Callable[[ModelOutput, MicroBatch], tuple[Tensor, dict[str, Tensor]]]

SLOPES = tuple(f"slope/{name}" for name in ModelOutput._fields)
_NUMBER = "number among the loss tokens"


def with_slopes(
    batch: Batch,
    output: ModelOutput,
    objective: Objective,
    device: torch.device,
    count: Callable[[dict[str, Tensor]], None],
) -> Batch:
    """Add the loss's derivative by each output that it reads, and `count` its statistics."""
    mask, inputs = batch["loss_mask"], {"input_ids": batch["tokens"]}
    numbered = batch.with_tokens(**{_NUMBER: mask.cumsum(0) - 1})
    fields = (*objective.fields, _NUMBER)
    packer = Packer(numbered, inputs, Packing.PACKED, 1, objective.unit, fields)
    leaves = [x if x is None else x.detach().to(device).requires_grad_() for x in output]
    for size in packer.sizes:
        microbatch = packer.pack(size.rows, device)
        own = ModelOutput(*(x if x is None else x[microbatch.fields[_NUMBER]] for x in leaves))
        loss, statistics = objective(own, microbatch)
        loss.sum().backward()
        count(statistics)
    slopes = {
        name: batch.spread(leaf.grad.float().cpu())
        for name, leaf in zip(SLOPES, leaves, strict=True)
        if leaf is not None and leaf.grad is not None
    }
    return batch.with_tokens(**slopes)


def linear_loss(output: ModelOutput, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
    pairs = zip(SLOPES, output, strict=True)
    terms = [batch.fields[name] * x for name, x in pairs if name in batch.fields and x is not None]
    return torch.stack([term.sum() for term in terms]).sum(), {}
