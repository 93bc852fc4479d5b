"""The plan's cache, held to vLLM's own layers, block pool and scheduler."""

import dataclasses
import functools

import pytest
import torch

from hybridrl.backends.engine import Request
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.shape import shape_of
from hybridrl.backends.vllm.description import VllmDescription
from hybridrl.backends.vllm.engine import VllmEngine
from tests.backends.engines.families import save_model
from tests.cuda_side.cards import needs_cuda_build, settings_for

pytestmark = needs_cuda_build


def pattern(kind, every, layers):
    kinds = ["full_attention" if (index + 1) % every == 0 else kind for index in range(layers)]
    return {"layer_types": kinds, "num_hidden_layers": layers}


# The layers keep what published models' do, in their proportions. The rest is tiny.
_SLIDING = {"sliding_window": 128, "head_dim": 256}
MODELS = {
    "GLM-4-MoE": {"head_dim": 128},
    "Qwen3-Next": pattern("linear_attention", 4, 8)
    | {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "Nemotron-H": {"hybrid_override_pattern": "MEM*EMM*M", "num_hidden_layers": 9, "head_dim": 128}
    | {"mamba_num_heads": 32, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8},
    "Gemma 3": pattern("sliding_attention", 6, 13) | _SLIDING,
    "Gemma 4": pattern("sliding_attention", 5, 15)
    | _SLIDING
    | {"global_head_dim": 512, "num_kv_shared_layers": 5},
    "gpt-oss": pattern("sliding_attention", 2, 4) | {"sliding_window": 128, "head_dim": 64},
    "DeepSeek-V3": {},
}


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    @functools.cache
    def folder_and_shape(family):
        long = {"max_position_embeddings": 8192} if family != "DeepSeek-V3" else {}
        changes = MODELS[family] | long
        folder = save_model(tmp_path_factory.mktemp("model"), family, torch.bfloat16, **changes)
        return folder, shape_of(ModelSource(folder))

    def settings_and_description(family, tokens, tensor_parallel=1):
        folder, shape = folder_and_shape(family)
        settings = settings_for(folder, tensor_parallel=tensor_parallel)
        description = VllmDescription(shape, True, "bfloat16", tokens, tensor_parallel, {})
        return dataclasses.replace(settings, max_tokens=tokens), description

    return settings_and_description


def least_that_vllm_takes(settings):
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.engine.core import resolve_kv_cache_layout
    from vllm.v1.worker import worker_base
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

    from tests.cuda_side.cuda_models import Model

    config = Model(settings).config
    with set_current_vllm_config(config):
        current_platform.update_block_size_for_backend(config)
        specs, backends = get_kv_cache_spec(config), worker_base.get_current_attn_backends(config)
        layouts = [each.name for each in worker_base.get_supported_kv_cache_layouts(backends)]
        resolve_kv_cache_layout(config, [layouts], list(specs.values()))
    groups = kv_cache_utils.get_kv_cache_groups(config, specs)
    kept_back = kv_cache_utils._pool_bytes_per_block(config, groups)
    return kv_cache_utils._max_memory_usage_bytes_from_groups(config, groups) + kept_back


@pytest.mark.parametrize(
    ("card", "tokens", "tensor_parallel"), [("H100", 2000, 1), ("H100", 700, 2), ("A100", 8000, 1)]
)
@pytest.mark.parametrize("family", MODELS)
def test_the_smallest_planned_cache_is_enough_and_not_much_more(
    on_card, planned, family, card, tokens, tensor_parallel
):
    tokens = min(tokens, 2048) if family == "DeepSeek-V3" else tokens
    settings, description = planned(family, tokens, tensor_parallel)
    least = on_card(card, least_that_vllm_takes, settings)
    # Only some kinds of recurrent layer take a third page for their state.
    assert least <= description.least_cache_bytes() <= 1.35 * least


@pytest.mark.parametrize("family", ["gpt-oss", "Gemma 4"])
def test_a_cache_that_gets_a_larger_batch_has_room_for_it_in_its_windows(on_card, planned, family):
    settings, description = planned(family, 8000)
    least = on_card(
        "H100", least_that_vllm_takes, dataclasses.replace(settings, batched_tokens=4096)
    )
    assert description.least_cache_bytes() < least <= description._caches_for_larger_batches[4096]
    assert description.batched_tokens(least - 1) is None


def sample_groups(settings, groups, size, prompt_tokens):
    """Return the steps, the preemptions and the largest share of the cache in use."""
    worker = {"worker_cls": "tests.cuda_side.paged_worker.PagedWorker", "worker_extension_cls": ""}
    engine = VllmEngine(dataclasses.replace(settings, engine_args=worker))
    core = engine._engine.engine_core.engine_core
    scripted = core.model_executor.driver_worker.worker
    scripted.version, new_tokens = 0, settings.max_tokens - prompt_tokens
    count = groups * size
    engine.add([Request(str(i), [i // size] * prompt_tokens, new_tokens, i) for i in range(count)])
    steps, ended, fullest = 0, [], 0.0
    while len(ended) < count:
        ended += engine.step()
        steps, fullest = steps + 1, max(fullest, core.scheduler.kv_cache_manager.usage)
        assert steps < 10 * new_tokens, "it is stuck"
    assert {len(each.tokens) for each in ended} == {new_tokens}
    return steps, scripted.seen["preemptions"], fullest


@pytest.mark.parametrize("family", MODELS)
def test_the_planned_cache_holds_every_sequence_at_once(on_card, planned, family):
    settings, description = planned(family, 1500)
    cache = description.filled_bytes(sequences=32, prompts=4, shared_tokens=699, tokens=1500)
    assert description.sequences_in(cache, 32) == 32
    settings = dataclasses.replace(settings, kv_cache_bytes=cache, max_sequences=32)
    steps, preemptions, fullest = on_card("H100", sample_groups, settings, 4, 8, 700)
    # There are 800 new tokens, and a group's samples wait only for the first one's prompt.
    assert steps <= 820 and not preemptions and fullest > 0.6


@pytest.mark.parametrize("family", ["Qwen3-Next", "Nemotron-H", "Gemma 4"])
def test_a_longest_sequence_ends_in_the_smallest_cache(on_card, planned, family):
    settings, description = planned(family, 1500)
    cache = description.least_cache_bytes()
    sequences = description.sequences_in(cache, 256)
    if description.shape.served.recurrent:  # vLLM captures CUDA graphs only with a block for each.
        assert 1 <= sequences <= cache // description.block_bytes
    settings = dataclasses.replace(settings, kv_cache_bytes=cache, max_sequences=sequences)
    on_card("H100", sample_groups, settings, 1, 2, 700)
