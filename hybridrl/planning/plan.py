"""What a recipe comes to on given hardware: every `auto` decided."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Choices:
    device_type: Literal["cuda", "cpu"]
    devices: int
    policy_devices: int
    """The first devices. Roles with devices of their own follow, in the order of `roles_of`."""
    dtype: str
    engine: Literal["vllm", "transformers"]
    max_tokens: int
    """The longest prompt and response together."""
    tokens_per_microbatch: int
    tokens_per_head_chunk: int
    checkpointed_layers: int
    offload: Literal["none", "optimizer", "all"]
    kv_cache_bytes: int
    max_sequences: int
    """Responses that one replica decodes at once."""
    bucket_bytes: int
