"""Importing what the workers need before they exist. This module itself loads without PyTorch."""

import importlib
import os

_FOR_MODELS = (
    "hybridrl.workers.policy",
    "hybridrl.workers.scoring_models",
    "hybridrl.workers.generator",
    "hybridrl.backends.fsdp.trainer",
    "hybridrl.outputs.checkpoints.shards",
    "transformers.modeling_layers",
    "transformers.masking_utils",
)
_FOR_VLLM_ON_CPU = (
    "vllm.v1.engine.llm_engine",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.layers.quantization.online.base",
)


def import_for_models() -> None:
    """Import what trainers and generators have in common, and the little that either adds."""
    for name in _FOR_MODELS:
        importlib.import_module(name)


def import_vllm_for_cpu() -> None:
    from hybridrl.backends.vllm.arguments import environment

    os.environ.update(environment("cpu"))
    for name in _FOR_VLLM_ON_CPU:
        importlib.import_module(name)
