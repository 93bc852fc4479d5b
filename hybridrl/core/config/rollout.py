"""The settings of generation."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
)

from hybridrl.core.config.section import Auto, Location, OneOrMany, Section, Size, TopP

EngineName = Literal["vllm", "sglang", "transformers"]


class RolloutSettings(Section):
    engine: Literal["auto", EngineName] = "auto"
    """`auto` is vLLM if it is installed and, on a CPU, has kernels for the model."""
    prompts_per_step: PositiveInt = 32
    """Groups in a step."""
    group_size: PositiveInt = 8
    """Responses to each prompt."""
    max_new_tokens: PositiveInt = 512
    """The longest response, with all of its turns and observations."""
    temperature: Annotated[float, Field(ge=0.01, le=2)] = 1.0
    """For the sampler and for every log-probability. vLLM takes 0.01 to 2."""
    top_p: TopP = 1.0
    """The threshold of nucleus sampling."""
    top_k: NonNegativeInt = 0
    """Sample among so many of the likeliest tokens. 0 keeps all."""
    stop_strings: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], OneOrMany] = ()
    """Text that ends a response, and stays part of it."""
    stop_tokens: Annotated[tuple[NonNegativeInt | str, ...], OneOrMany] = ()
    """Tokens or ids that end a response, beside the endings that the model declares."""
    devices: NonNegativeInt | Auto = "auto"
    """Devices for generation alone. 0 generates on the policy's, in turns with training.
    `auto` is 0 unless staleness is allowed."""
    max_staleness: NonNegativeInt = 0
    """How many steps old a trained token may be. Above 0, training is off-policy."""
    max_concurrent: PositiveInt | Auto = "auto"
    """The most responses in flight, over all replicas. `auto` decodes one step's at a time."""
    tensor_parallel: PositiveInt | Auto = "auto"
    """Devices for each replica of vLLM or SGLang."""
    kv_cache: Size | Auto = "auto"
    """The engine's cache on each device, such as `8GiB`."""
    bucket_size: Size | Auto = "auto"
    """Each of the two buffers for weight sync."""
    vllm_args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for vLLM's `EngineArgs`."""
    sglang_args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for SGLang's `ServerArgs`."""
    replay: Location | None = None
    """Another run's `rollouts` folder, to train on in place of generating."""

    @property
    def likely_engine(self) -> str:
        """Guess the engine from the settings alone, before the plan has chosen it."""
        if self.engine != "auto":
            return self.engine
        names: tuple[str, ...] = get_args(EngineName)
        return next((name for name in names if getattr(self, f"{name}_args", None)), names[0])
