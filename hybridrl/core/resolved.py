"""The settings that the plan has worked out for a run, with every `auto` decided."""

from dataclasses import dataclass, field
from typing import Literal

from hybridrl.core.layout import ParallelDims

Kept = Literal["logits", "gathered", "optimizer"]
"""What a trained model can keep on its device, to save making or fetching it again.

They are the logits, from the forward to the backward pass; the weights that FSDP has gathered or
cast, between micro-batches; and an offloaded optimizer's state, between a step's updates.
"""

NO_ENGINE = "none"


@dataclass(frozen=True)
class ResolvedConfig:
    device_type: Literal["cuda", "cpu"]
    devices: int
    policy_devices: int
    """The first devices. Roles with devices of their own follow, in the order of `roles_of`."""
    dtype: str
    engine: str
    """`NO_ENGINE` if nothing generates. The sizes of the cache and the buckets are then 0."""
    max_tokens: int
    """The longest sequence: a prompt and its response together, or a data set's row."""
    tokens_per_microbatch: int
    tokens_per_head_chunk: int
    recomputed_layers: int
    offload: Literal["none", "optimizer", "all"]
    kv_cache_bytes: int
    max_sequences: int
    """Responses that one replica decodes at once."""
    bucket_bytes: int
    layout: ParallelDims = field(default_factory=ParallelDims)
    generator_devices: int = 0
    """The last devices, which only generate. With 0, the policy's devices generate."""
    least_kv_cache_bytes: int = 0
    """What one longest sequence takes."""
    keeps: tuple[Kept, ...] = ()
    batched_tokens: int | None = None
    """The most tokens in an engine's forward pass, if there is memory for more than its least."""
    least_microbatch_tokens: int = 0
    """A data set's longest row or pair, which is never cut. With 0 that is `max_tokens`."""
    backend: str = "fsdp"
    """What trains the policy."""
    engine_tensor_parallel: int = 1
    """Devices for each replica of the engine."""

    @property
    def generates(self) -> bool:
        return self.engine != NO_ENGINE
