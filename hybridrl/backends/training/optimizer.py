"""AdamW or SGD on a rank's shards, with gradient clipping and float16's loss scale."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig
from hybridrl.backends.training.mesh import local
from hybridrl.backends.training.offload import Offloader

_FIRST_LOSS_SCALE = 2.0**16
_UPDATES_BEFORE_SCALE_GROWS = 200


class ShardOptimizer(ABC):
    """A back end says where the gradient is. One kernel steps each of the `groups` of shards."""

    def __init__(
        self, groups: Sequence[list[Tensor]], settings: OptimizerConfig, config: RuntimeConfig
    ) -> None:
        self._settings, self._shards = settings, [each for group in groups for each in group]
        grouped = [{"params": each} for each in groups]
        self.inner: torch.optim.Optimizer
        if settings.kind == "sgd":
            self.inner = torch.optim.SGD(grouped, weight_decay=settings.weight_decay)
        else:
            self.inner = torch.optim.AdamW(
                grouped,
                betas=settings.betas,
                eps=settings.epsilon,
                weight_decay=settings.weight_decay,
                fused=True,
            )
            # Made now, not in the first step, so that a checkpoint has somewhere to load into.
            for shard in self._shards:
                self.inner.state[shard] = {
                    "step": torch.zeros((), device=config.device),
                    "exp_avg": torch.zeros_like(shard),
                    "exp_avg_sq": torch.zeros_like(shard),
                }
        moments = [t for state in self.inner.state.values() for t in state.values() if t.ndim]
        self.offloader = Offloader(moments, config.device)
        self._scales_loss = config.dtype == torch.float16
        self.loss_scale = torch.tensor(_FIRST_LOSS_SCALE if self._scales_loss else 1.0)
        self._updates_at_scale = torch.tensor(0)

    @abstractmethod
    def fill_in_gradients(self) -> None:
        """Allocate the whole gradient, with zeros where no pass has left one."""

    @abstractmethod
    def _reduced_gradients(self) -> Mapping[int, list[Tensor]]:
        """Finish the sums over ranks. Group this rank's parts by how many ranks hold each."""

    @abstractmethod
    def _named_state(self) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
        """Return the weights and each one's state, under the names that transformers uses."""

    def state(self) -> dict[str, Any]:
        self.offloader.onload()
        weights, states = self._named_state()
        return {
            "model": weights,
            "optimizer": states,
            "loss_scale": self.loss_scale,
            "updates_at_scale": self._updates_at_scale,
        }

    def drop_gradient(self) -> None:
        self.inner.zero_grad()

    def finish_gradient(self) -> float:
        """Make the sums over ranks that the passes leave open, and return the unscaled norm."""
        self.fill_in_gradients()  # The optimizer steps even if every row was skipped.
        squares = torch.zeros((), dtype=torch.float64)
        for copies, gradients in self._reduced_gradients().items():
            # A CPU's float32 norm of a whole matrix loses digits, so take the rows' norms first.
            rows = [torch.linalg.vector_norm(each, dim=-1).flatten() for each in gradients]
            squares += torch.cat(rows).double().square().sum().cpu() / copies
        dist.all_reduce(squares)
        return float(squares.sqrt()) / float(self.loss_scale)

    def lower_loss_scale(self) -> bool:
        """Lower the scale and clear the gradient. Returns False if it cannot go lower."""
        if not self._scales_loss or self.loss_scale <= 1:
            return False
        self.loss_scale /= 4
        self._updates_at_scale.zero_()
        self.drop_gradient()
        return True

    def step(self, lr: float, norm: float) -> None:
        """Unscale the gradient, clip it by its `norm`, and apply it."""
        factor = 1 / float(self.loss_scale)
        if 0 < self._settings.max_grad_norm < norm:
            factor *= self._settings.max_grad_norm / norm
        gradients = [local(each.grad) for each in self._shards if each.grad is not None]
        if factor != 1 and gradients:
            torch._foreach_mul_(gradients, factor)
        for group in self.inner.param_groups:
            group["lr"] = lr
        self._apply()
        if self._scales_loss:
            self._updates_at_scale += 1
            if self._updates_at_scale % _UPDATES_BEFORE_SCALE_GROWS == 0:
                self.loss_scale *= 2

    def _apply(self) -> None:
        self.inner.step()
