"""Reinforcement learning for language models. docs/python.md says how to use it."""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridrl.algorithms.objectives import LossInputs as LossInputs
    from hybridrl.algorithms.supervised import PairInputs as PairInputs
    from hybridrl.cli import exit_status_of as exit_status_of
    from hybridrl.cluster.group import Pending as Pending
    from hybridrl.cluster.group import WorkerGroup as WorkerGroup
    from hybridrl.cluster.pool import ResourcePool as ResourcePool
    from hybridrl.cluster.worker import Worker as Worker
    from hybridrl.core.batch import Batch as Batch
    from hybridrl.core.config.recipe import Recipe as Recipe
    from hybridrl.core.episode import Episode as Episode
    from hybridrl.core.errors import HubUnavailableError as HubUnavailableError
    from hybridrl.core.errors import HybridRLError as HybridRLError
    from hybridrl.core.errors import InputError as InputError
    from hybridrl.core.errors import RunError as RunError
    from hybridrl.driver.api import evaluate as evaluate
    from hybridrl.driver.api import export as export
    from hybridrl.driver.api import generate as generate
    from hybridrl.driver.api import plan as plan
    from hybridrl.driver.api import train as train
    from hybridrl.driver.run import Run as Run
    from hybridrl.driver.sweep import sweep as sweep
    from hybridrl.outputs.monitoring.comparison import compare as compare
    from hybridrl.outputs.run_path import RunPath as RunPath
    from hybridrl.tasks.environments.environment import Environment as Environment
    from hybridrl.tasks.environments.environment import Feedback as Feedback
    from hybridrl.workers.context import Context as Context
    from hybridrl.workers.model import ModelWorker as ModelWorker
    from hybridrl.workers.policy import PolicyWorker as PolicyWorker
    from hybridrl.workers.role import Role as Role
    from hybridrl.workers.scoring_models import CriticWorker as CriticWorker
    from hybridrl.workers.scoring_models import ReferenceWorker as ReferenceWorker
    from hybridrl.workers.scoring_models import RewardModelWorker as RewardModelWorker
else:
    # Each name above is imported when it is first used, so `import hybridrl` loads no PyTorch.
    _MODULES = {
        node.names[0].name: node.module
        for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hybridrl.")
    }
    __all__ = sorted(_MODULES)

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'hybridrl' has no attribute '{name}'")
        return getattr(importlib.import_module(_MODULES[name]), name)
