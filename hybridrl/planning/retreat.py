"""What to give up when a device runs out of memory in spite of the plan."""

from dataclasses import replace

from hybridrl.planning.plan import Choices
from hybridrl.planning.units import MIB


def with_less_memory(choices: Choices, role: str, layers: int) -> tuple[Choices, str]:
    """For a restart after `role` ran out, and the settings that would have the same effect."""
    if role == "generator":  # The trainer has freed its activations by then.
        half = max(choices.least_kv_cache_bytes, choices.kv_cache_bytes // 2)
        fewer = max(1, choices.max_sequences // 2)
        smaller = replace(choices, kv_cache_bytes=half, max_sequences=fewer)
        said = f"rollout.kv_cache={-(-half // MIB)}MiB and {fewer} sequences at a time"
        if choices.generator_devices:
            return smaller, said
        return replace(smaller, offload="all"), f"train.offload=all, {said}"
    if choices.tokens_per_microbatch > choices.max_tokens:
        tokens = max(choices.max_tokens, choices.tokens_per_microbatch // 2)
        said = f"train.tokens_per_microbatch={tokens}"
        return replace(choices, tokens_per_microbatch=tokens), said
    leanest = replace(choices, recomputed_layers=layers, offload="all")
    return leanest, "train.recomputed_layers=all and train.offload=all"
