"""What a trainer tells the plan about itself, without importing its library."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig, Trainer
from hybridrl.backends.training.attention import Kernel
from hybridrl.core.layout import ParallelDims

_GPU_COSTS = {
    "matrices": 1.1,
    "experts": 1.6,
    "attention": 2,
    "recurrence": 8,
    "head": 1.1,
    "layers": 100,
    "recurrent layers": 100,
    "visited experts": 0,
    "passes": 300,
    "sequences": 20,
    "collectives": 3,
    "steps": 5000,
}
_CPU_COSTS = {
    "matrices": 1.1,
    "experts": 1.8,
    "attention": 4,
    "recurrence": 30,
    "head": 2,
    "weights": 1.6,
    "activations": 7,
    "logits": 1.2,
    "layers": 180,
    "recurrent layers": 110,
    "visited experts": 3.8,
    "passes": 110,
    "sequences": 14,
    "collectives": 100,
    "steps": 2800,
    "optimizer": 0.66,
}
_TIME_COSTS = {"cuda": _GPU_COSTS, "cpu": _CPU_COSTS}


class TrainerDescription(ABC):
    name: ClassVar[str]
    """Its value of `train.backend`."""
    package: ClassVar[str | None] = None
    """The distribution that it needs beside PyTorch."""
    holds_whole_layers: ClassVar[bool] = False
    """Whether each data rank holds all of its layers and their gradient during a pass (ZeRO-1)."""
    time_costs: ClassVar[Mapping[str, Mapping[str, float]]] = _TIME_COSTS
    """As an engine's `time_costs`. A GPU's, and those of collectives, are judged and not fitted."""

    @abstractmethod
    def start(
        self,
        source: ModelSource,
        config: RuntimeConfig,
        optimizer: OptimizerConfig | None,
        attention_kernel: Kernel,
        head_kernels: Any,
    ) -> Trainer: ...

    def why_unavailable(self) -> str | None:
        """Say why it cannot run on this machine as that is set up, and what to do about it."""
        return None

    def why_unsuited(self, source: ModelSource, layout: ParallelDims, compiles: bool) -> str | None:
        """Say what it lacks to train this model in this way."""
        return None
