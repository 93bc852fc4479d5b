"""SGLang as the plan sees it. Importing SGLang takes many seconds, so this only looks for it."""

from importlib.util import find_spec

from hybridrl.backends.compiling import check_compiler
from hybridrl.backends.description import EngineDescription, installed_version
from hybridrl.backends.engine import Engine, EngineSettings, ThreadedEngine
from hybridrl.backends.engine_costs import (
    CPU_SYNC_COSTS,
    EAGER_CPU_COSTS,
    GPU_SYNC_COSTS,
    GRAPHED_GPU_COSTS,
)
from hybridrl.backends.sglang.arguments import BATCHED_TOKENS, SPARE_TOKENS, token_bytes
from hybridrl.backends.sglang.engine import SglangEngine
from hybridrl.backends.sglang.support import sglang_folder, side_folder, why_unsupported
from hybridrl.core.units import FLOAT32, GIB, ceil_div

_COPIES_OF_LOGITS = 10
_CUDA_GRAPH_BYTES = 3 * GIB // 2
"""For `_FEW_SEQUENCES`, with the attention kernel's workspace. It has not been measured."""
_FEW_SEQUENCES, _MANY_SEQUENCES = 256, 512
_NO_GRAPHS = ("disable_cuda_graph", "disable_decode_cuda_graph")
_CPU_COSTS = {
    "matrices": 1.7,
    "thin matrices": 1.6,
    "attention": 2,
    "weights": 5.6,
    "cache": 19,
    "logits": 1,
    "layers": 110,
    "passes": 110,
    "sequences": 120,
    "steps": 3200,
}
_CPU_SYNC_COSTS = {"weights": 15, "layers": 220, "steps": 220000}
_TIME_COSTS = {"cuda": GRAPHED_GPU_COSTS, "cpu": EAGER_CPU_COSTS | _CPU_COSTS}
_SYNC_COSTS = {"cuda": GPU_SYNC_COSTS, "cpu": CPU_SYNC_COSTS | _CPU_SYNC_COSTS}
_RESERVED_ARGS = {
    "model_path": "model.path",
    "revision": "model.revision",
    "tokenizer_path": "model.tokenizer",
    "dtype": "model.dtype",
    "trust_remote_code": "model.trust_remote_code",
    "enable_lora": "model.lora_rank",
    "lora_paths": "model.lora_rank",
    "tp_size": "rollout.tensor_parallel",
    "max_total_tokens": "rollout.kv_cache",
    "mem_fraction_static": "rollout.kv_cache",
    "context_length": "data.max_prompt_tokens and rollout.max_new_tokens",
    "random_seed": "run.seed",
    "enable_return_routed_experts": "train.routing_replay",
    **dict.fromkeys(
        (
            *("load_format", "quantization", "json_model_override_args", "model_impl", "device"),
            *("pp_size", "dp_size", "ep_size", "enable_dp_attention", "nnodes", "node_rank"),
            *("base_gpu_id", "gpu_id_step", "host", "dist_init_addr", "disaggregation_mode"),
            *("enable_memory_saver", "cpu_offload_gb", "enable_hierarchical_cache"),
            *("speculative_algorithm", "sampling_backend", "skip_tokenizer_init"),
            *("allow_auto_truncate", "max_queued_requests", "watchdog_timeout", "sleep_on_idle"),
        ),
        "",
    ),
}


class SglangDescription(EngineDescription):
    name = package = "sglang"
    args_key = "sglang_args"
    reserved_args = _RESERVED_ARGS
    has_tensor_parallel = has_paged_cache = True
    time_costs = _TIME_COSTS
    sync_costs = _SYNC_COSTS

    @staticmethod
    def start(settings: EngineSettings) -> Engine:
        return ThreadedEngine(SglangEngine, settings)

    @staticmethod
    def version() -> str | None:
        return installed_version("sglang") or installed_version("sglang", str(side_folder()))

    @staticmethod
    def is_automatic() -> bool:
        """Stand in for vLLM in an environment that was made for SGLang on GPUs."""
        return bool(sglang_folder(on_gpu=True)) and not find_spec("vllm")

    @staticmethod
    def check_gpu_machine() -> str | None:
        if sglang_folder(on_gpu=True):
            check_compiler("SGLang")
        return None

    def why_unavailable(self) -> str | None:
        if sglang_folder(self.on_gpu):
            return None
        if self.on_gpu:
            return (
                "SGLang is not installed. In an environment without vLLM, install hybridrl[sglang] "
                "or run HYBRIDRL_EXTRAS=sglang scripts/setup"
            )
        return "SGLang is not installed for a CPU. Run HYBRIDRL_EXTRAS=dev,sglang scripts/setup"

    def why_unsuited(self) -> str | None:
        if self.on_gpu and self.dtype == "float32":
            return "SGLang's GPU kernels do not take float32. Set model.dtype=auto"
        return why_unsupported(self.shape, self.max_tokens)

    def cuda_graph_bytes(self, sequences: int) -> int:
        if any(map(self.args.get, _NO_GRAPHS)):
            return 0
        return _CUDA_GRAPH_BYTES * max(sequences, _FEW_SEQUENCES) // _FEW_SEQUENCES

    @property
    def block_bytes(self) -> int:
        return token_bytes(self.shape.served, self.itemsize, self.tensor_parallel)

    def least_cache_bytes(self) -> int:
        return (self.max_tokens + 2 * SPARE_TOKENS) * self.block_bytes

    def filled_bytes(self, sequences: int, prompts: int, shared_tokens: int, tokens: int) -> int:
        shared = 0 if self.args.get("disable_radix_cache") else shared_tokens
        return (prompts * shared + sequences * (tokens - shared)) * self.block_bytes

    def max_sequences(self, wanted: int) -> int:
        most = _MANY_SEQUENCES if self.on_gpu else 128
        return self.args.get("max_running_requests") or min(wanted, most)

    def sequences_in(self, cache_bytes: int, most: int) -> int:
        # The logits of more than a few are only worth it if those sequences fit half grown.
        fitting = cache_bytes // (ceil_div(self.max_tokens, 2) * self.block_bytes)
        return self.args.get("max_running_requests") or min(most, max(_FEW_SEQUENCES, fitting))

    def step_bytes(self, sequences: int, batched_tokens: int | None) -> int:
        logits = _COPIES_OF_LOGITS * FLOAT32 * sequences * self.shape.vocabulary
        chunk = self.args.get("chunked_prefill_size") or BATCHED_TOKENS
        tokens = chunk if chunk > 0 else max(self.max_tokens, BATCHED_TOKENS)
        return self.shape.forward_bytes(tokens, self.itemsize) // self.tensor_parallel + logits
