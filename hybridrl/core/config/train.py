"""The settings of the optimizer, and of how the trainers run."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from hybridrl.core.config.own_devices import layout_in
from hybridrl.core.config.section import Auto, Section
from hybridrl.core.layout import ParallelDims

Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Section):
    backend: Literal["fsdp", "megatron"] = "fsdp"
    """What trains the policy. Other roles use FSDP."""
    steps: PositiveInt = 100
    """The length of the run. On a data set's own replies, a run's default is in epochs."""
    epochs: PositiveFloat | None = None
    """Passes over the data, in place of `train.steps`. An override of either wins."""
    rows_per_step: PositiveInt = 32
    """Rows in a step of `sft`, `dpo` or `reward_model`."""
    lr: NonNegativeFloat = 1e-6
    """The learning rate. A run's default depends on the algorithm, and is higher under LoRA."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls towards 0 after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to `train.lr`."""
    updates_per_step: PositiveInt = 1
    """Mini-batches in a step, with an optimizer step after each."""
    passes_per_step: PositiveInt = 1
    """Passes over a step's batch (PPO's epochs)."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """SGD has no momentum."""
    adam_beta1: Beta = 0.9
    """The decay of AdamW's first moment."""
    adam_beta2: Beta = 0.999
    """That of its second."""
    adam_epsilon: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """For every trained weight."""
    max_grad_norm: NonNegativeFloat = 1.0
    """0 turns clipping off."""
    routing_replay: bool = True
    """Train a mixture of experts on the experts that the engine chose for each token."""
    tokens_per_microbatch: PositiveInt | Auto = "auto"
    """Gradient accumulation: it affects memory and speed only."""
    recomputed_layers: NonNegativeInt | Literal["auto", "all"] = "auto"
    """The number of layers under activation checkpointing."""
    offload: Literal["auto", "none", "optimizer", "all"] = "auto"
    """What waits on the host while it is not in use. `all` adds every role's weights."""
    compile: bool = False
    """Run each layer through `torch.compile`."""
    tensor_parallel: PositiveInt | Auto = "auto"
    """Devices of one node that each hold a slice of every layer."""
    sequence_parallel: PositiveInt | Auto = "auto"
    """Devices that share each micro-batch's tokens (context parallel)."""
    pipeline_parallel: PositiveInt | Auto = "auto"
    """Pipeline stages."""
    expert_parallel: PositiveInt | Auto = "auto"
    """Devices that divide a model's experts."""
    replicas: PositiveInt | Auto = "auto"
    """Copies of the sharded model (HSDP)."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("train.steps and train.epochs both set the length. Remove one")
        return self

    @model_serializer(mode="wrap")
    def _with_one_length(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {
            key: value for key, value in dump(self).items() if key != "steps" or not self.epochs
        }

    @property
    def layout(self) -> ParallelDims:
        return layout_in(self)
