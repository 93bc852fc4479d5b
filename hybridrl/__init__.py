"""Reinforcement learning for language models. The names here are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridrl.algorithms.losses import LossInputs as LossInputs
    from hybridrl.batch import Batch as Batch
    from hybridrl.batch import Trajectory as Trajectory
    from hybridrl.cli import exit_status_of as exit_status_of
    from hybridrl.config.recipe import Recipe as Recipe
    from hybridrl.controller.group import WorkerGroup as WorkerGroup
    from hybridrl.controller.pending import Pending as Pending
    from hybridrl.controller.pool import ResourcePool as ResourcePool
    from hybridrl.controller.worker import Worker as Worker
    from hybridrl.environments.environment import Environment as Environment
    from hybridrl.environments.environment import Feedback as Feedback
    from hybridrl.errors import HubUnavailableError as HubUnavailableError
    from hybridrl.errors import HybridRLError as HybridRLError
    from hybridrl.errors import InputError as InputError
    from hybridrl.errors import RunError as RunError
    from hybridrl.running.run import Run as Run
    from hybridrl.running.training import train as train
    from hybridrl.workers.context import Context as Context
    from hybridrl.workers.critic import CriticWorker as CriticWorker
    from hybridrl.workers.model import ModelWorker as ModelWorker
    from hybridrl.workers.policy import PolicyWorker as PolicyWorker
    from hybridrl.workers.reference import ReferenceWorker as ReferenceWorker
    from hybridrl.workers.reward_model import RewardModelWorker as RewardModelWorker
    from hybridrl.workers.role import Role as Role

# Each is imported when it is first used, so that `import hybridrl` loads no PyTorch and no Ray.
_MODULES = {
    "Batch": "batch",
    "Context": "workers.context",
    "CriticWorker": "workers.critic",
    "Environment": "environments.environment",
    "Feedback": "environments.environment",
    "HubUnavailableError": "errors",
    "HybridRLError": "errors",
    "InputError": "errors",
    "LossInputs": "algorithms.losses",
    "ModelWorker": "workers.model",
    "Pending": "controller.pending",
    "PolicyWorker": "workers.policy",
    "Recipe": "config.recipe",
    "ReferenceWorker": "workers.reference",
    "ResourcePool": "controller.pool",
    "RewardModelWorker": "workers.reward_model",
    "Role": "workers.role",
    "Run": "running.run",
    "RunError": "errors",
    "Trajectory": "batch",
    "Worker": "controller.worker",
    "WorkerGroup": "controller.group",
    "exit_status_of": "cli",
    "train": "running.training",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'hybridrl' has no attribute '{name}'")
        return getattr(importlib.import_module(f"hybridrl.{_MODULES[name]}"), name)
