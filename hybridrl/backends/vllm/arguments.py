"""The environment variables and arguments with which vLLM starts."""

import functools
import os
from importlib.util import find_spec
from typing import Any

import torch

from hybridrl.backends.compiling import cache_folder, can_compile_cuda, search_path
from hybridrl.backends.engine import EngineSettings
from hybridrl.backends.hf.meta_model import ModelSource, build_meta_model
from hybridrl.backends.hf.served import served_of
from hybridrl.backends.vllm.support import caches_prefixes_on_cpu

BATCHED_TOKENS = 2048
"""The tokens in a forward pass, unless the plan has found memory for more."""
GRAPHED_SEQUENCES = 512
"""The largest batch for which vLLM captures a CUDA graph unless it is told otherwise."""
CPU_BLOCK_TOKENS = 32
"""Samples share their prompt in whole blocks, and vLLM's default on a CPU is 128 tokens."""

_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}
_GRAPH_ARGS = {"compilation_config", "max_cudagraph_capture_size"}
_ATTENTION_WITHOUT_FLASHINFER = {
    "backend_per_kind": {
        "full_attention": "FLASH_ATTN",
        "sliding_window": "FLASH_ATTN",
        "mla_attention": "TRITON_MLA",
    },
    "mla_prefill_backend": "FLASH_ATTN",
}


def environment(device_type: str) -> dict[str, str]:
    """List the variables that must be set before vLLM is imported."""
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        # A replica never spans nodes. Unless told, vLLM finds its address by way of a public one.
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    }
    cache = cache_folder()
    for name, folder in _CACHES.items() if cache else ():  # By default they are in the user's home.
        variables[name] = os.environ.get(name, f"{cache}/{folder}")
    if device_type == "cpu":
        variables |= {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_CPU_SGL_KERNEL": "0",  # It repacks weights out of an update's reach.
        }
    else:
        variables["PATH"] = search_path()
        # vLLM would choose this all-reduce even where it cannot run. Its own is in its wheel.
        name = "VLLM_ALLREDUCE_USE_FLASHINFER"
        variables[name] = os.environ.get(name, "1" if flashinfer_can_run() else "0")
    return variables


def flashinfer_can_run() -> bool:
    """Tell whether FlashInfer's kernels are installed, or it has the tools to compile them."""
    is_installed = find_spec("flashinfer_jit_cache") and find_spec("flashinfer_cubin")
    return bool(is_installed) or can_compile_cuda()


def engine_arguments(settings: EngineSettings) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "model": settings.source.folder,
        "skip_tokenizer_init": True,  # The engine matches stop strings itself.
        "trust_remote_code": settings.source.trust_remote_code,
        "dtype": str(settings.dtype).removeprefix("torch."),
        "load_format": "dummy",
        "config_format": "hf",  # With Mistral's own files, vLLM would expect Mistral's names.
        "hf_overrides": functools.partial(_as_vllm_reads_it, settings.source),
        # The trainer's recurrent states are in float32. Rounding errors would add up in a state.
        "mamba_ssm_cache_dtype": "float32",
        "language_model_only": True,  # In a run with no images, a tower would only take memory.
        "tensor_parallel_size": settings.tensor_parallel,
        "distributed_executor_backend": "mp" if settings.tensor_parallel > 1 else "uni",
        "worker_extension_cls": "hybridrl.backends.vllm.worker.WeightReceiver",
        "max_model_len": settings.max_tokens,
        "max_num_seqs": settings.max_sequences,
        "max_num_batched_tokens": max(
            settings.batched_tokens or BATCHED_TOKENS, settings.max_sequences
        ),
        "kv_cache_memory_bytes": settings.kv_cache_bytes,
        # With the cache's size given, this is only the share that must be free at the start.
        "gpu_memory_utilization": 0.1,
        "enable_prefix_caching": settings.share_prompts,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "disable_log_stats": True,
    }
    if settings.source.vision:
        arguments |= {
            "language_model_only": False,
            "skip_tokenizer_init": False,  # It asks the processor for the largest image's size.
            "limit_mm_per_prompt": {"video": 0, "audio": 0},
            "mm_processor_cache_gb": 0,  # Requests come with their pixels.
            "mm_device_do_normalize": False,  # Those are normalised already.
            "skip_mm_profiling": True,
        }
    if settings.record_routes:  # vLLM keeps routes by the hashes of its prefix cache.
        arguments |= {"enable_return_routed_experts": True, "enable_prefix_caching": True}
        if settings.device.type == "cpu":
            arguments["worker_cls"] = "hybridrl.backends.vllm.cpu_routes.RecordingWorker"
    if settings.device.type == "cuda":
        arguments["enable_sleep_mode"] = True
        # Under cluster.debug the trainer is in this process, and needs its classes uncompiled.
        arguments["enforce_eager"] = torch.distributed.is_initialized()
        if settings.max_sequences > GRAPHED_SEQUENCES and not _GRAPH_ARGS & {*settings.engine_args}:
            arguments["cudagraph_capture_sizes"] = _graph_sizes(settings.max_sequences)
        text = settings.source.config().get_text_config()
        if any(getattr(text, f"linear_{x}_head_dim", 128) != 128 for x in ("key", "value")):
            arguments["gdn_prefill_backend"] = "triton"  # On an H100, the default takes no other.
        if _needs_other_attention(settings):
            arguments["attention_config"] = _ATTENTION_WITHOUT_FLASHINFER
    else:
        arguments |= {"enforce_eager": True, "block_size": CPU_BLOCK_TOKENS}
        with torch.device("meta"):
            model = served_of(build_meta_model(settings.source, torch.float32))
        arguments["enable_prefix_caching"] &= caches_prefixes_on_cpu(model)
        # Prompts go whole, unless a recurrent state must be cached at the end of a block.
        chunks = arguments["enable_prefix_caching"] and bool(model.recurrent)
        arguments["enable_chunked_prefill"] = chunks
        arguments["max_num_batched_tokens"] = max(
            BATCHED_TOKENS, settings.max_sequences, settings.max_tokens
        )
    return arguments | dict(settings.engine_args)


def _graph_sizes(sequences: int) -> list[int]:
    """Continue vLLM's own sizes to a full batch, which would otherwise decode with no graph."""
    own = [1, 2, 4, *range(8, 256, 8), *range(256, GRAPHED_SEQUENCES, 16)]
    return [*own, *range(GRAPHED_SEQUENCES, sequences, 32), sequences]


def _as_vllm_reads_it(source: ModelSource, config: Any) -> Any:
    """Adjust the config. vLLM looks for the scaling of queries only under Mistral's own key."""
    text = source.adjust(config).get_text_config()
    rope, length = getattr(text, "rope_parameters", None) or {}, "original_max_position_embeddings"
    if beta := rope.get("llama_4_scaling_beta"):
        text.llama_4_scaling = {"beta": beta, length: rope[length]}
    return config


def _needs_other_attention(settings: EngineSettings) -> bool:
    """Tell whether vLLM would choose FlashInfer's attention where it cannot run, as on a B200."""
    chosen = settings.engine_args.keys() & {"attention_backend", "attention_config"}
    if chosen or settings.dtype == torch.float32 or flashinfer_can_run():
        return False
    return torch.cuda.get_device_capability(settings.device)[0] == 10
