"""What vLLM makes of the product's arguments and environment, on each card."""

import os
import sys

import pytest
import torch

from hybridrl.backends.vllm import arguments
from tests.cuda_side.cards import CARDS, needs_cuda_build, settings_for
from tests.cuda_side.families import FAMILIES
from tests.driver.planning.shapes import save_config

pytestmark = needs_cuda_build


def choices_for(settings):
    from vllm import envs

    from tests.cuda_side.cuda_models import config_for

    config = config_for(settings)
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    parallel, compilation = config.parallel_config, config.compilation_config
    return {
        "device": config.device_config.device_type,
        "dtype": model.dtype,
        "workers": (parallel.distributed_executor_backend, parallel.world_size),
        "sleeps": model.enable_sleep_mode,
        "logprobs": model.logprobs_mode,
        "sampling defaults": model.get_diff_sampling_param(),
        "cache": (cache.kv_cache_memory_bytes, cache.enable_prefix_caching),
        "limits": (model.max_model_len, scheduler.max_num_seqs),
        "scheduler": (scheduler.get_scheduler_cls().__name__, scheduler.enable_chunked_prefill),
        "model runner V2": config.use_v2_model_runner,
        "CUDA graphs": compilation.cudagraph_mode.name,
        "a graph holds a full batch": compilation.max_cudagraph_capture_size
        >= scheduler.max_num_seqs,
        "all-reduce needs nvcc": envs.VLLM_ALLREDUCE_USE_FLASHINFER
        or compilation.pass_config.fuse_allreduce_rms,
    }


@pytest.mark.parametrize("tensor_parallel", [1, 2, 4, 8])
@pytest.mark.parametrize("card", CARDS)
def test_vllm_takes_the_arguments_and_keeps_its_fast_paths(
    on_card, tmp_path, card, tensor_parallel
):
    folder = save_config(tmp_path, "Llama-3.1-8B", architectures=["LlamaForCausalLM"])
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 20}')
    dtype = torch.float16 if card == "T4" else torch.bfloat16
    settings = settings_for(folder, dtype, tensor_parallel=tensor_parallel, kv_cache_bytes=2**30)
    assert on_card(card, choices_for, settings) == {
        "device": "cuda",
        "dtype": dtype,
        "workers": ("mp" if tensor_parallel > 1 else "uni", tensor_parallel),
        "sleeps": True,
        "logprobs": "processed_logprobs",
        "sampling defaults": {},
        "cache": (2**30, True),
        "limits": (256, settings.max_sequences),
        "scheduler": ("AsyncScheduler", True),
        "model runner V2": True,
        "CUDA graphs": "FULL_AND_PIECEWISE",
        "a graph holds a full batch": True,
        "all-reduce needs nvcc": False,
    }


def sizes_for(settings):
    from tests.cuda_side.cuda_models import config_for

    config = config_for(settings)
    graphs = config.compilation_config.cudagraph_capture_sizes
    return config.scheduler_config.max_num_batched_tokens, graphs


def test_a_large_batch_has_vllms_own_graphs_and_more_up_to_its_size(on_card, checkpoint):
    small, large = (
        on_card("H100", sizes_for, settings_for(checkpoint("llama"), **sizes))
        for sizes in ({}, {"max_sequences": 700, "batched_tokens": 16384})
    )
    assert small[0] == 2048 and small[1][-1] == arguments.GRAPHED_SEQUENCES
    assert large == (16384, [*small[1], 544, 576, 608, 640, 672, 700])


def kernels_of(settings):
    """Name the kernels that a model's attention and experts have been given."""
    from tests.cuda_side.cuda_models import Model

    found = set()
    for layer in Model(settings).module.modules():
        if hasattr(layer, "impl"):
            found.add(layer.attn_backend.get_name())
        if prefill := getattr(layer, "prefill_backend", None):
            found.add(prefill.get_name())
        if hasattr(layer, "w13_weight"):
            found.add(layer.quant_method.unquantized_backend.name)
    return found


@pytest.mark.parametrize("card", CARDS)
def test_attention_needs_no_toolkit(on_card, checkpoint, card):
    dtype = torch.float16 if card == "T4" else torch.bfloat16
    kernels = on_card(card, kernels_of, settings_for(checkpoint("llama"), dtype))
    assert kernels == {"TRITON_ATTN" if card == "T4" else "FLASH_ATTN"}


@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_needs_a_toolkit_on_a_b200(on_card, checkpoint, family):
    kernels = on_card("B200", kernels_of, settings_for(checkpoint(family)))
    assert kernels and kernels <= {"FLASH_ATTN", "TRITON_ATTN", "TRITON_MLA", "TRITON"}


def test_float32_and_a_users_choice_keep_their_attention_on_a_b200(on_card, checkpoint):
    chosen = settings_for(checkpoint("llama"), engine_args={"attention_backend": "TRITON_ATTN"})
    for settings in (chosen, settings_for(checkpoint("llama"), torch.float32)):
        assert on_card("B200", kernels_of, settings) == {"TRITON_ATTN"}


def views_of_flashinfer(toolkit):
    """Ask the product and vLLM, in a venv that is not activated, whether FlashInfer can run."""
    from unittest import mock

    from vllm.utils.flashinfer import has_flashinfer

    with mock.patch.dict(os.environ, PATH=toolkit, CUDA_HOME=toolkit):
        os.environ.update(arguments.environment("cuda"))
        return arguments.flashinfer_can_run(), has_flashinfer.__wrapped__()


def test_vllm_finds_the_ninja_that_pip_installed(on_card, tmp_path):
    assert os.path.exists(f"{os.path.dirname(sys.executable)}/ninja")
    assert on_card("H100", views_of_flashinfer, str(tmp_path)) == (False, False)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert on_card("H100", views_of_flashinfer, str(tmp_path)) == (True, True)
