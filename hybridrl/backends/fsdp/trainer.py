"""The FSDP2 trainer: a sharded model, and the optimizer of its shards."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hybridrl.backends.fsdp.model import ShardedModel
from hybridrl.backends.fsdp.sharding import shard_count
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig
from hybridrl.backends.training import attention
from hybridrl.backends.training.mesh import local
from hybridrl.backends.training.optimizer import ShardOptimizer
from hybridrl.backends.training.trainer import PackingTrainer


class FsdpTrainer(PackingTrainer):
    def __init__(
        self,
        source: ModelSource,
        config: RuntimeConfig,
        optimizer: OptimizerConfig | None = None,
        attention_kernel: attention.Kernel = attention.sdpa_kernel,
        head_kernels: Any = None,
    ) -> None:
        model = ShardedModel(source, config, optimizer is not None, attention_kernel)
        stepping = FsdpOptimizer(model, optimizer) if optimizer else None
        super().__init__(model, stepping, head_kernels)


class FsdpOptimizer(ShardOptimizer):
    def __init__(self, model: ShardedModel, settings: OptimizerConfig) -> None:
        self._model = model
        self.parameters = {name: p for name, p in model.tensors.items() if p.requires_grad}
        # The tensors of a group must lie on one mesh.
        by_mesh: dict[Any, list[Tensor]] = defaultdict(list)
        for parameter in self.parameters.values():
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        super().__init__(list(by_mesh.values()), settings, model.config)

    def fill_in_gradients(self) -> None:
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _reduced_gradients(self) -> dict[int, list[Tensor]]:
        for group, names in self._model.gradient_sums:
            for gradient in self._gradients(names):
                dist.all_reduce(gradient, group=group)
        ranks = dist.get_world_size() // self._model.config.layout.pipeline
        by_copies: dict[int, list[Tensor]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            stages = 2 if name in self._model.tied else 1
            by_copies[stages * ranks // shard_count(parameter)] += self._gradients([name])
        return by_copies

    def _named_state(self) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
        weights = {name: parameter.detach() for name, parameter in self.parameters.items()}
        return weights, {name: self.inner.state.get(p, {}) for name, p in self.parameters.items()}

    def _gradients(self, names: Iterable[str]) -> list[Tensor]:
        trained = [self.parameters[name] for name in names if name in self.parameters]
        return [local(each.grad) for each in trained if each.grad is not None]
