"""Importing what the workers need before they exist. This module itself loads without PyTorch."""

import importlib
from pathlib import Path

from hybridrl import backends

_FOR_MODELS = (
    "hybridrl.workers.policy",
    "hybridrl.workers.scoring_models",
    "hybridrl.workers.generator",
    "hybridrl.backends.fsdp.trainer",
    "hybridrl.outputs.checkpoints.shards",
    "transformers.modeling_layers",
    "transformers.masking_utils",
)


def import_for_models() -> None:
    """Import what trainers and generators have in common, and the little that either adds."""
    for name in _FOR_MODELS:
        importlib.import_module(name)


def preloading_module(engine: str) -> str | None:
    """Name the module whose import loads an engine's library, if the engine's folder has one."""
    has_one = Path(backends.__file__).with_name(engine).joinpath("preloading.py").exists()
    return f"{backends.__name__}.{engine}.preloading" if has_one else None
