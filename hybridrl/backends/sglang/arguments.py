"""The environment variables and arguments with which SGLang's processes start."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from hybridrl.backends.compiling import cache_folder, search_path
from hybridrl.backends.engine import EngineSettings
from hybridrl.backends.hf.served import Served
from hybridrl.backends.sglang.support import IMPLEMENTATIONS, sglang_folder, side_folder
from hybridrl.core.allocator import allocator_variables
from hybridrl.core.units import ceil_div

BATCHED_TOKENS = 4096
"""The most prompt tokens in a forward pass."""
SPARE_TOKENS = 128
"""SGLang holds back some of its context and its cache: a few tokens, and pages of up to 64."""

_CACHES = {
    "SGLANG_CACHE_DIR": "sglang",
    "SGLANG_JIT_CACHE_DIR": "sglang/jit",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
}
_NEVER_S = 1e9


def token_bytes(model: Served, itemsize: int, ranks: int) -> int:
    """Count what one rank caches of a token. Layers with a window keep every token too."""
    return itemsize * sum(ceil_div(x.kv_heads, ranks) * x.per_head for x in model.attention)


def environment(settings: EngineSettings, model: Served) -> dict[str, str]:
    """List the variables that SGLang's processes have beside those of this one."""
    on_gpu = settings.device.type == "cuda"
    path = ([] if on_gpu else [str(side_folder())]) + [each or os.getcwd() for each in sys.path]
    variables = {
        "PYTHONPATH": os.pathsep.join(path),
        # A replica never spans nodes. Unless told, SGLang finds its address by way of a public one.
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",  # Each rank is sent the requests itself.
        "HF_HUB_OFFLINE": "1",
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # For the spare tokens.
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(_other_modules(model, on_gpu)),
    }
    cache = cache_folder()
    for name, folder in _CACHES.items() if cache else ():  # By default they are in the user's home.
        variables[name] = os.environ.get(name, f"{cache}/{folder}")
    if on_gpu:
        return variables | {
            **allocator_variables(os.environ, trains=False),  # The memory saver refuses others.
            "FLASHINFER_NO_DOWNLOAD": os.environ.get("FLASHINFER_NO_DOWNLOAD", "1"),
            "PATH": search_path(),
            "LD_LIBRARY_PATH": _library_path(),
            # The plan has sized the cache, whatever else each of a replica's GPUs holds.
            "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
        }
    return variables | {
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "TORCHDYNAMO_DISABLE": "1",
        "SGLANG_USE_CPU_ENGINE": "1",
        # It wants a list of cores for each rank, but only its compiled kernels would bind to them.
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * settings.tensor_parallel),
    }


def _library_path() -> str:
    """Add pip's CUDA runtime, which the memory saver needs before PyTorch can load it."""
    spec = find_spec("nvidia")
    roots = (spec.submodule_search_locations if spec else None) or ()
    found = (str(x.parent) for root in roots for x in Path(root).glob("*/lib/libcudart.so.*"))
    return os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *found]))


def _other_modules(model: Served, on_gpu: bool) -> list[str]:
    """List the models that SGLang need not import. All of them would take it many seconds."""
    folder, known = sglang_folder(on_gpu), IMPLEMENTATIONS.get(model.architecture)
    files = folder.glob("srt/models/*.py") if folder and known else ()
    return [each.stem for each in files if known and each.stem != known.module]


def server_arguments(settings: EngineSettings, model: Served, folder: str) -> dict[str, Any]:
    """List the arguments of `ServerArgs`, for a model whose config is in `folder`."""
    per_token = token_bytes(model, settings.dtype.itemsize, settings.tensor_parallel)
    arguments: dict[str, Any] = {
        "model_path": folder,
        "skip_tokenizer_init": True,  # The engine matches stop strings itself.
        "dtype": str(settings.dtype).removeprefix("torch."),
        "load_format": "dummy",
        "device": settings.device.type,
        "host": "127.0.0.1",
        "tp_size": settings.tensor_parallel,
        "context_length": settings.max_tokens + SPARE_TOKENS,
        "max_running_requests": settings.max_sequences,
        "chunked_prefill_size": BATCHED_TOKENS,
        "max_total_tokens": settings.kv_cache_bytes // per_token,
        # With the cache's size given, this is only a bound, which the plan has applied already.
        "mem_fraction_static": 0.99,
        "disable_hybrid_swa_memory": True,
        "disable_radix_cache": not settings.share_prompts,
        "enable_return_routed_experts": settings.record_routes,
        "grammar_backend": "none",
        "random_seed": 0,
        "watchdog_timeout": _NEVER_S,  # The driver watches for hangs, and knows about pauses.
    }
    if settings.device.type == "cuda":
        arguments |= {
            "log_level": "warning",
            "enable_memory_saver": True,
            "cuda_graph_max_bs_decode": settings.max_sequences,
            "disable_prefill_cuda_graph": True,  # Its memory would stay through a sleep.
        }
        # Its default on Blackwell routes in a kernel, and records zeros.
        if settings.record_routes:
            arguments["moe_runner_backend"] = "triton"
    else:
        arguments |= {
            "log_level": "error",  # Its warnings are about the kernels that it lacks.
            "attention_backend": "torch_native",
            "disable_overlap_schedule": True,
            "disable_cuda_graph": True,
        }
    return arguments | dict(settings.engine_args)
