"""Mixtures of experts in every engine, and the routes that it reports, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hybridrl.core.errors import WeightUpdateError
from tests import reference, tiny
from tests.backends.engines.cases import PROMPT, assert_logprobs_of, requests
from tests.backends.engines.families import AS_PUBLISHED
from tests.backends.engines.remote import RemoteEngine
from tests.backends.engines.test_conformance import EVERY_ENGINE, FOUR_TOKENS
from tests.cuda_side.families import update_from
from tests.routes import own_routes, save_mixture
from tests.runs import needs_vllm


@pytest.fixture(scope="module", params=EVERY_ENGINE)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folders(name, tmp_path_factory):
    """SGLang's class has experts in every layer, and the plan says so."""
    changes, new = {"mlp_only_layers": []} if name == "sglang" else {}, tmp_path_factory.mktemp
    return [save_mixture(new("moe"), "Qwen3-MoE", seed=n, **changes) for n in (0, 1)]


@pytest.fixture(scope="module")
def started(name, folders):
    # Room for 640 tokens, so that vLLM has to preempt long responses.
    settings = {"tokenizer_folder": folders[0], "kv_cache_bytes": 640 * 1536, "stop_tokens": ()}
    with RemoteEngine(name, folders[0], record_routes=True, **settings) as engine:
        yield engine


@pytest.fixture
def engine(started, folders):
    started.load(folders[0])
    return started


def assert_routes_of(folder, batch, completions):
    model = reference.load(folder)
    for request, each in zip(batch, completions, strict=True):
        expected = own_routes(model, [*request.tokens, *each.tokens])[request.routes_from : -1]
        np.testing.assert_array_equal(np.sort(each.routes), expected)


def test_each_update_replaces_every_expert_and_every_cached_route(engine, folders):
    for folder in folders:
        engine.load(folder)
        for batch in (requests(4), requests(2, seed=1)):  # The second finds its prompt cached.
            assert_logprobs_of(folder, completions := engine.generate(batch))
            assert_routes_of(folder, batch, completions)
    tensors = load_file(f"{folder}/model.safetensors")
    del tensors["model.layers.2.mlp.experts.2.down_proj.weight"]
    with pytest.raises(WeightUpdateError, match=r"layers.2.mlp.experts"):
        engine.load(tensors.items())


def test_routes_begin_where_they_are_asked_to(engine, folders):
    starts = 5, 40, len(PROMPT) - 1, None
    batch = [replace(x, routes_from=at) for x, at in zip(requests(4), starts, strict=True)]
    *completions, unrecorded = engine.generate(batch)
    assert_routes_of(folders[0], batch[:3], completions)
    assert unrecorded.routes is None


def test_routes_are_right_when_the_cache_is_too_small_for_all(engine, folders):
    batch = requests(8, 60)
    assert_routes_of(folders[0], batch, engine.generate(batch))


def test_a_response_that_is_cut_short_has_its_routes(engine, folders):
    (request,) = requests(1, 180)
    (whole,) = engine.generate([replace(request, max_new_tokens=8)])
    stopped = replace(request, stop_strings=(tiny.tokenizer().decode(whole.tokens[:3]),))
    assert_routes_of(folders[0], [stopped], ended := engine.generate([stopped]))
    batch = [FOUR_TOKENS, request]
    assert_routes_of(folders[0], batch, paused := engine.generate(batch, "pause"))
    assert (ended[0].finish_reason, paused[1].finish_reason) == ("stop", "abort")


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Mixtral", {"share_prompts": False}),
        ("gpt-oss", {}),
        ("Gemma 4", {}),
        ("DeepSeek-V3", {}),  # On a CPU it has no prefix cache.
        ("Qwen3-Next", {"dtype": torch.bfloat16}),
    ],
)
def test_vllm_reports_the_routes_of_every_kind_of_layer(family, settings, tmp_path):
    dtype, sizes = settings.get("dtype", torch.float32), AS_PUBLISHED.get(family, {})
    folder, batch = save_mixture(tmp_path, family, dtype=dtype, **sizes), requests(12, 150)
    with RemoteEngine("vllm", folder, record_routes=True, stop_tokens=(), **settings) as engine:
        engine.load(update_from(folder, dtype))
        completions = engine.generate(batch)
    model = reference.load(folder)
    for each in completions[::5]:
        same = np.sort(each.routes) == own_routes(model, PROMPT + each.tokens)[:-1]
        assert same.all(-1).mean() > (0.995 if dtype == torch.float32 else 0.9)
