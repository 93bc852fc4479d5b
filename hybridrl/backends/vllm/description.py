"""vLLM as the plan sees it. Importing vLLM takes many seconds, so this only looks for it."""

import functools
from importlib.util import find_spec
from pathlib import Path

from hybridrl.backends.compiling import check_compiler
from hybridrl.backends.description import VOCABULARY_MULTIPLE, EngineDescription, installed_version
from hybridrl.backends.engine import Engine, EngineSettings, ThreadedEngine
from hybridrl.backends.engine_costs import (
    CPU_SYNC_COSTS,
    EAGER_CPU_COSTS,
    GPU_SYNC_COSTS,
    GRAPHED_GPU_COSTS,
)
from hybridrl.backends.vllm.arguments import (
    BATCHED_TOKENS,
    CPU_BLOCK_TOKENS,
    GRAPHED_SEQUENCES,
    flashinfer_can_run,
)
from hybridrl.backends.vllm.cache import BlockPool
from hybridrl.backends.vllm.engine import VllmEngine
from hybridrl.backends.vllm.support import Support, caches_prefixes_on_cpu
from hybridrl.core.units import FLOAT32, GIB, ceil_div

_COPIES_OF_LOGITS = 6
_CUDA_GRAPH_BYTES = GIB
"""For batches of up to `GRAPHED_SEQUENCES`. It has not been measured."""
# These are vLLM's own limits on a small GPU and on an H100.
_FEW_SEQUENCES, _MANY_SEQUENCES = 256, 1024
_LARGER_BATCHES = (16384, 8192, 4096)
_CACHE_SHARE_FOR_BATCHES = 1 / 8
_FEATURE_COPIES = 8
_CPU_COSTS = {
    "matrices": 0.87,
    "thin matrices": 1.9,
    "attention": 1.5,
    "weights": 0.66,
    "cache": 0.74,
    "activations": 8.2,
    "logits": 0.56,
    "layers": 100,
    "passes": 69,
    "sequences": 4.4,
    "steps": 3200,
}
_CPU_SYNC_COSTS = {"weights": 27, "layers": 1200, "steps": 10000}
_TIME_COSTS = {"cuda": GRAPHED_GPU_COSTS, "cpu": EAGER_CPU_COSTS | _CPU_COSTS}
_SYNC_COSTS = {"cuda": GPU_SYNC_COSTS, "cpu": CPU_SYNC_COSTS | _CPU_SYNC_COSTS}
_RESERVED_ARGS = {
    "model": "model.path",
    "revision": "model.revision",
    "tokenizer": "model.tokenizer",
    "dtype": "model.dtype",
    "trust_remote_code": "model.trust_remote_code",
    "enable_lora": "model.lora_rank",
    "tensor_parallel_size": "rollout.tensor_parallel",
    "kv_cache_memory_bytes": "rollout.kv_cache",
    "gpu_memory_utilization": "rollout.kv_cache",
    "max_model_len": "data.max_prompt_tokens and rollout.max_new_tokens",
    "seed": "run.seed",
    "enable_return_routed_experts": "train.routing_replay",
    **dict.fromkeys(
        (
            *("load_format", "quantization", "quantization_config", "hf_overrides"),
            *("worker_cls", "worker_extension_cls", "distributed_executor_backend"),
            *("pipeline_parallel_size", "data_parallel_size", "enable_sleep_mode"),
            *("cpu_offload_gb", "weight_transfer_config", "speculative_config"),
            *("logprobs_mode", "generation_config", "override_generation_config"),
            *("logits_processors", "skip_tokenizer_init", "kv_transfer_config"),
            *("config_format", "stream_interval", "mm_device_do_normalize"),
        ),
        "",
    ),
}


def vllm_folder() -> Path | None:
    spec = find_spec("vllm")
    return Path(spec.origin).parent if spec and spec.origin else None


class VllmDescription(EngineDescription):
    name = "vllm"
    args_key = "vllm_args"
    reserved_args = _RESERVED_ARGS
    package = "vllm"
    has_tensor_parallel = has_paged_cache = True
    time_costs = _TIME_COSTS
    sync_costs = _SYNC_COSTS

    @staticmethod
    def start(settings: EngineSettings) -> Engine:
        return ThreadedEngine(VllmEngine, settings)

    @staticmethod
    def version() -> str | None:
        return installed_version("vllm")

    @staticmethod
    def check_gpu_machine() -> str | None:
        if not vllm_folder():
            return None
        check_compiler("vLLM")
        return (
            None if flashinfer_can_run() else "no nvcc, so vLLM does without FlashInfer's kernels"
        )

    def why_unavailable(self) -> str | None:
        folder = vllm_folder()
        if folder is None:
            return "vLLM is not installed. Run scripts/setup, or for GPUs install hybridrl[vllm]"
        built = any(folder.glob("_C_AVX*.so")) or any(folder.parent.glob("vllm*cpu*.dist-info"))
        if not (self.on_gpu or built):
            return (
                "the installed vLLM has no CPU kernels, and hybridrl[vllm] brings none. To compile "
                "them, run scripts/install_vllm_cpu.py from a clone of hybridrl"
            )
        return None

    def why_unsuited(self) -> str | None:
        support = self._support
        why_no_kernel = support.why_no_gpu_kernel if self.on_gpu else support.why_no_cpu_kernel
        return support.why_no_class() or why_no_kernel()

    @functools.cached_property
    def _support(self) -> Support:
        return Support(vllm_folder(), self.shape.served, self.dtype)

    def cuda_graph_bytes(self, sequences: int) -> int:
        if self.args.get("enforce_eager"):
            return 0
        return _CUDA_GRAPH_BYTES * max(sequences, GRAPHED_SEQUENCES) // GRAPHED_SEQUENCES

    @functools.cached_property
    def _pool(self) -> BlockPool:
        return self._pool_for(self._least_batched_tokens)

    @functools.cached_property
    def _caches_for_larger_batches(self) -> dict[int, int]:
        """The least cache for each, since a sliding window must also hold a pass's tokens."""
        return {n: self._pool_for(n).least_bytes(self.max_tokens) for n in _LARGER_BATCHES}

    def _pool_for(self, batched_tokens: int) -> BlockPool:
        served = self._support.built
        latent = any(layer.expanded for layer in served.attention)
        if self.on_gpu:  # The kernels for latent attention take blocks of up to 128 tokens.
            block_tokens = 128 if latent else 16
        else:
            block_tokens = 16 if latent else CPU_BLOCK_TOKENS
        caches_prefixes = self.on_gpu or caches_prefixes_on_cpu(self.shape.served)
        return BlockPool(
            served,
            self.itemsize,
            self.tensor_parallel,
            block_tokens=self.args.get("block_size") or block_tokens,
            # On a GPU the next step is scheduled while one runs.
            tokens_in_flight=batched_tokens * (2 if self.on_gpu else 1),
            caches_prefixes=self.args.get("enable_prefix_caching", caches_prefixes),
        )

    @property
    def _least_batched_tokens(self) -> int:
        whole_prompt = 0 if self.on_gpu else self.max_tokens
        return self.args.get("max_num_batched_tokens") or max(BATCHED_TOKENS, whole_prompt)

    @property
    def block_bytes(self) -> int:
        return self._pool.block_bytes

    def least_cache_bytes(self) -> int:
        least = self._pool.least_bytes(self.max_tokens)
        if self.shape.served.recurrent:  # The user's number of sequences must find room.
            return max(least, self.args.get("max_num_seqs", 0) * self.block_bytes)
        return least

    def filled_bytes(self, sequences: int, prompts: int, shared_tokens: int, tokens: int) -> int:
        return self._pool.filled_bytes(sequences, prompts, shared_tokens, tokens)

    def sequences_in(self, cache_bytes: int, most: int) -> int:
        if most > _FEW_SEQUENCES:  # The logits of more are only worth it if they fit half grown.
            filled = self.filled_bytes(most, most, 0, ceil_div(self.max_tokens, 2))
            most = min(most, max(_FEW_SEQUENCES, most * cache_bytes // filled))
        room = self._pool.most_sequences(cache_bytes)
        return self.args.get("max_num_seqs") or min(most, room or most)

    def max_sequences(self, wanted: int) -> int:
        return self.args.get("max_num_seqs") or min(wanted, _MANY_SEQUENCES if self.on_gpu else 128)

    def batched_tokens(self, cache_bytes: int) -> int | None:
        """Spend a share of the cache's size on prefilling in fewer passes.

        That matters most under staleness, where each update has every open response prefilled.
        """
        if not self.on_gpu or self.args.get("max_num_batched_tokens"):
            return None
        least = self.step_bytes(0, None) + self._pool.least_bytes(self.max_tokens)
        for tokens, cache in self._caches_for_larger_batches.items():
            further = self.step_bytes(0, tokens) + cache - least
            if cache <= cache_bytes and further <= _CACHE_SHARE_FOR_BATCHES * cache_bytes:
                return tokens
        return None

    def weight_bytes(self) -> int:
        shape, held = self.shape, self.shape.parameters
        if not self.on_gpu and self.itemsize == FLOAT32:
            # Where oneDNN multiplies, it packs a copy of each matrix but embedding and experts.
            held += shape.layers * (shape.block - shape.expert_block) + shape.head
        return ceil_div(held * self.itemsize, self.tensor_parallel)

    def loading_bytes(self) -> int:
        # It holds a layer's tensors as they came, and builds its own part of the layer beside them.
        layer = max(self.shape.largest_transfer, self.shape.block)
        held = layer + layer // self.tensor_parallel
        if self.shape.vocabulary % VOCABULARY_MULTIPLE:  # Padded embeddings wait for the end.
            held += self.shape.root
        return held * self.itemsize

    def step_bytes(self, sequences: int, batched_tokens: int | None) -> int:
        logits = _COPIES_OF_LOGITS * FLOAT32 * sequences * self.shape.vocabulary
        tokens = batched_tokens or self._least_batched_tokens
        forward = self.shape.forward_bytes(tokens, self.itemsize)
        if tower := self.shape.tower.working_by_token:
            # A pass encodes all its images at once, and their features are cached and copied.
            forward += self.itemsize * tokens * (tower + _FEATURE_COPIES * self.shape.width)
        return forward // self.tensor_parallel + logits
