"""The Megatron trainer: a model in Megatron's layers, and the optimizer of its shards."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.megatron.model import MegatronModel
from hybridrl.backends.megatron.probe import check_a_layer
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig
from hybridrl.backends.training.attention import Kernel
from hybridrl.backends.training.optimizer import ShardOptimizer
from hybridrl.backends.training.trainer import PackingTrainer

_ROW = 4096


class MegatronTrainer(PackingTrainer):
    def __init__(
        self,
        source: ModelSource,
        config: RuntimeConfig,
        optimizer: OptimizerConfig,
        attention_kernel: Kernel,
        head_kernels: Any = None,
    ) -> None:
        model = MegatronModel(source, config, attention_kernel)
        check_a_layer(model)
        super().__init__(model, MegatronOptimizer(model, optimizer), head_kernels)


class MegatronOptimizer(ShardOptimizer):
    """Steps the distributed optimizer's shards as FSDP's are stepped, so both have one state."""

    def __init__(self, model: MegatronModel, settings: OptimizerConfig) -> None:
        self._masters = masters = model.masters
        super().__init__([[each.values for each in masters.shards]], settings, model.config)
        # One of transformers' tensors has several shards, so all take their count from this one.
        self._steps = torch.zeros((), device=model.config.device)
        self._states: dict[str, dict[str, Tensor]] = {name: {} for name in masters.tensors}
        for kind in ("exp_avg", "exp_avg_sq") if settings.kind == "adamw" else ():
            moments = {values: state[kind] for values, state in self.inner.state.items()}
            for name, moment in masters.by_name(masters.shards, moments.__getitem__).items():
                self._states[name] |= {"step": self._steps, kind: moment}

    def fill_in_gradients(self) -> None:
        self._masters.allocate_gradient()

    def drop_gradient(self) -> None:
        super().drop_gradient()
        self._masters.free_gradient()

    def _reduced_gradients(self) -> dict[int, list[Tensor]]:
        self._masters.reduce_gradient()
        by_copies: dict[int, list[Tensor]] = defaultdict(list)
        for shard in self._masters.shards:
            gradient = shard.values.grad
            assert gradient is not None
            rest = len(gradient) % _ROW
            by_copies[shard.copies] += [gradient[:rest], gradient[rest:].view(-1, _ROW)]
        return by_copies

    def _apply(self) -> None:
        if steps := [state["step"] for state in self.inner.state.values()]:
            torch._foreach_copy_(steps, [self._steps] * len(steps))
        self.inner.step()
        self._steps += 1

    def _named_state(self) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
        self._masters.release()  # A checkpoint may be loaded into the shards.
        return dict(self._masters.tensors), {name: dict(x) for name, x in self._states.items()}
