"""The transformers engine as the plan sees it."""

from dataclasses import replace

from hybridrl.backends.description import EngineDescription
from hybridrl.backends.engine import Engine, EngineSettings, ThreadedEngine
from hybridrl.backends.engine_costs import (
    CPU_SYNC_COSTS,
    EAGER_CPU_COSTS,
    GPU_SYNC_COSTS,
    GRAPHED_GPU_COSTS,
)
from hybridrl.backends.transformers.decoders import PREFILL_TOKENS
from hybridrl.backends.transformers.engine import LOGITS_AT_ONCE, TransformersEngine
from hybridrl.core.units import FLOAT32

_COPIES_WHILE_SAMPLING = 12
_EAGER_GPU_COSTS = {"cache": 3, "logits": 3, "layers": 70, "recurrent layers": 70, "passes": 200}
_TIME_COSTS = {"cuda": GRAPHED_GPU_COSTS | _EAGER_GPU_COSTS, "cpu": EAGER_CPU_COSTS}
_SYNC_COSTS = {"cuda": GPU_SYNC_COSTS, "cpu": CPU_SYNC_COSTS}


class TransformersDescription(EngineDescription):
    name = "transformers"
    time_costs = _TIME_COSTS
    sync_costs = _SYNC_COSTS

    @staticmethod
    def start(settings: EngineSettings) -> Engine:
        source = settings.source.for_length(settings.max_tokens)
        return ThreadedEngine(TransformersEngine, replace(settings, source=source))

    @property
    def block_bytes(self) -> int:
        """Count a slot, which has room for the longest sequence even in a layer with a window."""
        served = self.shape.served
        kept = sum(layer.kv_heads * layer.per_head for layer in served.attention)
        # One layer at a time expands its latents, and the keys exist beside their pieces.
        expanded = filter(None, (layer.expanded for layer in served.attention))
        kept += 2 * max((layer.kv_heads * layer.per_head for layer in expanded), default=0)
        inputs = sum(layer.channels * layer.kernel for layer in served.recurrent)
        states = sum(layer.state for layer in served.recurrent)
        return (kept * self.max_tokens + inputs) * self.itemsize + states * FLOAT32

    def least_cache_bytes(self) -> int:
        return self.block_bytes

    def filled_bytes(self, sequences: int, prompts: int, shared_tokens: int, tokens: int) -> int:
        return sequences * self.block_bytes

    def sequences_in(self, cache_bytes: int, most: int) -> int:
        return min(most, cache_bytes // self.block_bytes)

    def max_sequences(self, wanted: int) -> int:
        # Without CUDA graphs, launching a pass costs the same for any batch.
        return min(wanted, 1024 if self.on_gpu else 128)

    def step_bytes(self, sequences: int, batched_tokens: int | None) -> int:
        """Count a pass, the cache of its prompts before it moves into slots, and the logits."""
        shape, device_type = self.shape, "cuda" if self.on_gpu else "cpu"
        # A later turn, or a response that an update has interrupted, comes back as a prompt.
        prefilled = max(self.max_tokens, PREFILL_TOKENS if self.on_gpu else 0)
        own_cache = prefilled * self.block_bytes // self.max_tokens
        logits = sequences * shape.vocabulary
        at_once = min(logits, max(shape.vocabulary, LOGITS_AT_ONCE[device_type]))
        # A soft cap makes a second copy of them, and so does joining new sequences to older ones.
        sampling = 2 * self.itemsize * logits + _COPIES_WHILE_SAMPLING * FLOAT32 * at_once
        return shape.forward_bytes(max(prefilled, sequences), self.itemsize) + own_cache + sampling
