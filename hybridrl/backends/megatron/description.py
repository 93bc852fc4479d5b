"""The Megatron trainer, as the plan sees it: what it can train, and how it starts."""

import contextlib
import warnings
from importlib import metadata
from typing import Any

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig, Trainer
from hybridrl.backends.training.attention import Kernel
from hybridrl.backends.training.description import TrainerDescription
from hybridrl.core.errors import InputError
from hybridrl.core.layout import ParallelDims

_RELEASE = "0.16."
_MODEL_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")
_USUAL_COSTS = TrainerDescription.time_costs
_CPU_COSTS = {
    "matrices": 1.9,
    "attention": 2.5,
    "head": 1.2,
    "weights": 1,
    "activations": 17,
    "logits": 1,
    "optimizer": 1,
    "layers": 31,
    "passes": 100,
    "sequences": 10,
    "steps": 3100,
}
_TIME_COSTS = {**_USUAL_COSTS, "cpu": {**_USUAL_COSTS["cpu"], **_CPU_COSTS}}


class MegatronDescription(TrainerDescription):
    name = "megatron"
    package = "megatron-core"
    holds_whole_layers = True
    time_costs = _TIME_COSTS

    def start(
        self,
        source: ModelSource,
        config: RuntimeConfig,
        optimizer: OptimizerConfig | None,
        attention_kernel: Kernel,
        head_kernels: Any,
    ) -> Trainer:
        assert optimizer, "Frozen models run on FSDP."
        if why := self.why_unavailable() or self.why_unsuited(
            source, config.layout, config.compile
        ):
            raise InputError(f"Megatron cannot train the model: {why}.")
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="megatron")
        with contextlib.ExitStack() as stack:
            # It warns a dozen times of each optional package that is absent.
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            if config.device.type == "cpu":
                from hybridrl.backends.megatron import cpu

                cpu.import_megatron()
                stack.enter_context(cpu.building())
            from hybridrl.backends.megatron.trainer import MegatronTrainer

            return MegatronTrainer(source, config, optimizer, attention_kernel, head_kernels)

    def why_unavailable(self) -> str | None:
        found = next((each.version for each in metadata.distributions(name=self.package)), None)
        if found and found.startswith(_RELEASE):
            return None
        fault = f"is at {found}, not {_RELEASE}x" if found else "is not installed"
        return (
            f"{self.package} {fault}. Run `pip install 'hybridrl[megatron]'`, or in a clone "
            "`HYBRIDRL_EXTRAS=dev,megatron scripts/setup`"
        )

    def why_unsuited(self, source: ModelSource, layout: ParallelDims, compiles: bool) -> str | None:
        config = source.config()
        if config.model_type not in _MODEL_TYPES:
            return f"it takes {', '.join(_MODEL_TYPES)}, and the model is {config.model_type}"
        rotation = config.rope_parameters["rope_type"]
        has_biases = any(getattr(config, f"{part}_bias", False) for part in ("attention", "mlp"))
        is_top_1 = getattr(config, "num_experts_per_tok", None) == 1
        lacks = {
            "LoRA (model.lora_rank)": source.lora,
            "score head (algorithm.name=reward_model)": source.head != "tokens",
            "train.replicas": layout.replicas > 1,
            "train.compile": compiles,
            f"rotary embedding of the model's type, {rotation}": rotation not in _FIXED_ROTATIONS,
            f"activation of the model's kind, {config.hidden_act}": config.hidden_act != "silu",
            "place for the model's attention_bias or mlp_bias": has_biases,
            "router that gives one expert all the weight": is_top_1
            and getattr(config, "norm_topk_prob", True),
        }
        return next((f"it has no {what}" for what, is_needed in lacks.items() if is_needed), None)
