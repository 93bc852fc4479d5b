"""The protocol of a training back end, and the settings that every back end takes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from hybridrl.core.batch import Batch
from hybridrl.core.layout import ParallelDims
from hybridrl.core.microbatch import ModelOutput, Objective
from hybridrl.core.resolved import Kept
from hybridrl.core.sampling import SamplingParams

COMPUTED = "tokens/computed"
"""Among an update's statistics: the tokens that went through the layers."""
ShouldStop = Callable[[], bool] | None
"""Asked between micro-batches. If it says yes on any rank, all raise `StopRequested`."""


@dataclass(frozen=True)
class RuntimeConfig:
    """How a model runs. Only `dtype`, `seed`, routes and placeholders change what it computes."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    seed: int = 0
    """For the first values of LoRA adapters."""
    tokens_per_microbatch: int = 4096
    tokens_per_head_chunk: int = 256
    recomputed_layers: int = 0
    offload: Literal["none", "optimizer", "all"] = "none"
    keeps: tuple[Kept, ...] = ()
    share_prompts: bool = True
    compile: bool = False
    replays_routes: bool = False
    """Whether a mixture of experts takes the experts that a batch records for its tokens."""
    masks_placeholders: bool = False
    """Whether the head leaves out the ids that stand for images, as the engines do."""
    layout: ParallelDims = field(default_factory=ParallelDims)
    collective_timeout_s: float = 1800.0
    """How long a collective within one of the layout's groups waits for the other ranks."""
    on_progress: Callable[[], None] = field(default=lambda: None)
    """Called after each unit of work, to tell a long phase from a hang."""
    on_weights_read: Callable[[float], None] = field(default=lambda share: None)
    """Called with the share of this rank's weights that has been read, which ends at 1."""


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adamw", "sgd"] = "adamw"
    max_grad_norm: float = 1.0
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8


class Trainer(Protocol):
    """One rank of a model. Built without an `OptimizerConfig`, it is frozen and cannot train.

    All ranks call each method together, and ranks with the same `data_rank` pass the same rows.
    A row may be a tree. A method brings back what it needs from the host, until the next `offload`.
    Only the optimizer's state leaves sooner, to make room for a pass, unless the config keeps it.
    """

    data_rank: int
    updates: int
    """The number of optimizer steps that this process has taken or skipped."""
    is_consistent: bool
    """False after an optimizer step that failed half way."""

    def forward(
        self,
        batch: Batch,
        sampling: SamplingParams,
        after: bool = False,
        should_stop: ShouldStop = None,
        likeliest: int = 0,
    ) -> ModelOutput:
        """Return the output for the batch's loss tokens, in order, on the host.

        A score head's value is that just before each token, or with `after` once it is read.
        A language model also gives so many `likeliest` ids in each one's place, or all that it has.
        """

    def forward_backward(
        self, batch: Batch, objective: Objective, should_stop: ShouldStop = None
    ) -> dict[str, float]:
        """Add the loss's gradient to that of the calls since the last optimizer step.

        Returns the objective's statistics, summed over all ranks. An error drops the gradient.
        """

    def optimizer_step(
        self,
        lr: float,
        should_stop: ShouldStop = None,
        before_step: Callable[[], None] = lambda: None,
    ) -> dict[str, float]:
        """Apply the gradient and clear it. Returns `grad_norm`, and `skipped` if it is not finite.

        After an overflow in float16, the trainer itself repeats the `forward_backward` calls at a
        lower loss scale. `should_stop` is asked for the last time just after `before_step`.
        """

    def dry_run(self, batch: Batch, sampling: SamplingParams) -> None:
        """Check that the fullest micro-batch fits beside a whole gradient. Change no weight."""

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Gather whole tensors one at a time, under their checkpoint names, with LoRA merged.

        An offloaded model stays so, since the engine's copy may leave it no room.
        """

    def state(self) -> dict[str, Any]:
        """Return all that the next update depends on, as live tensors that a load can fill."""

    def offload(self) -> None:
        """Move what `RuntimeConfig.offload` names to the host, and release cached memory."""

    def without_adapters(self) -> AbstractContextManager[None]:
        """Run the model without its LoRA adapters inside this context."""

    def blocks(self) -> list[nn.Module]:
        """Return this rank's layers, for timing them."""
