"""What the plan makes of SGLang, how it samples, and how its processes fail."""

import sys
from dataclasses import replace

import pytest
import torch

from hybridrl.backends import selection
from hybridrl.backends.engine import EngineSettings, Request
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.shape import Tower, shape_of
from hybridrl.backends.sglang import description, support
from hybridrl.backends.sglang.arguments import environment, server_arguments
from hybridrl.backends.sglang.sampling import sample
from hybridrl.backends.vllm import description as vllm_description
from hybridrl.core.errors import InputError, UnsuitedEngineError
from hybridrl.core.sampling import SamplingParams
from tests import published, tiny
from tests.backends.engines.cases import PROMPT, assert_logprobs_of, requests
from tests.backends.engines.families import plan_for
from tests.backends.engines.kinds import needs_sglang
from tests.backends.engines.remote import RemoteEngine
from tests.backends.weight_sync.links import CPU
from tests.driver.planning.shapes import H100_NODE, LAPTOP
from tests.runs import needs_vllm

SGLANG = "rollout.engine=sglang"


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Has SGLang found for both kinds of device."""
    monkeypatch.setattr(description, "sglang_folder", lambda on_gpu: tmp_path)


@pytest.mark.parametrize(
    ("machine", "mend"),
    [(LAPTOP, "HYBRIDRL_EXTRAS=dev,sglang scripts/setup"), (H100_NODE, r"hybridrl\[sglang\]")],
)
def test_without_the_extra_the_command_that_installs_it_is_given(
    machine, mend, tiny_model, monkeypatch, tmp_path
):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(InputError, match=f"{SGLANG} cannot work: SGLang is not installed.*{mend}"):
        plan_for(tiny_model(), SGLANG, machine)


@needs_vllm
def test_auto_takes_it_only_where_there_is_no_vllm(installed, tiny_model, monkeypatch):
    assert plan_for(tiny_model(), on=H100_NODE).choices.engine == "vllm"
    assert plan_for(tiny_model(head_dim=16)).choices.engine == "transformers"
    for module in (description, vllm_description):
        monkeypatch.setattr(module, "find_spec", lambda _: None)
    plan = plan_for(tiny_model(), on=H100_NODE)
    assert plan.choices.engine == "sglang" and not any("vLLM" in note for note in plan.notes)
    assert plan_for(tiny_model("gemma2"), on=H100_NODE).choices.engine == "transformers"


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gemma2", "", "and not for Gemma2ForCausalLM. Use another engine"),
        ("mistral", "", "ignores the model's sliding window of 5 tokens, and a sequence may"),
        ("llama", "model.dtype=float32", "do not take float32. Set model.dtype=auto"),
        ("llama", "rollout.sglang_args.tp_size=2", "Use rollout.tensor_parallel"),
        ("llama", "rollout.sglang_args.speculative_algorithm=EAGLE", "Remove it"),
    ],
)
def test_what_it_cannot_do_is_refused_in_the_plan(family, settings, message, installed, tiny_model):
    with pytest.raises(InputError, match=message):
        plan_for(tiny_model(family), f"{SGLANG} {settings}", H100_NODE)


def test_dense_layers_among_experts_are_refused_where_its_class_has_none(installed, tiny_model):
    assert plan_for(tiny_model("qwen3_moe"), SGLANG).choices.engine == "sglang"
    with pytest.raises(InputError, match="has experts in every layer, and the model does not"):
        plan_for(tiny_model("qwen3_moe", decoder_sparse_step=2), SGLANG)


def test_images_are_refused_and_a_window_that_no_sequence_fills_is_not(tiny_model):
    shape = shape_of(ModelSource(tiny_model("mistral")))
    assert support.why_unsupported(shape, 5) is None
    assert "no images" in support.why_unsupported(replace(shape, tower=Tower(1)), 5)


def test_on_a_gpu_it_can_sleep_without_a_cuda_toolkit(installed, tiny_model, monkeypatch, tmp_path):
    (libraries := tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    (libraries / "libcudart.so.13").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/mine")
    source, device = ModelSource(tiny_model()), torch.device("cuda")
    settings = EngineSettings(source, device, torch.bfloat16, 64, kv_cache_bytes=2**20)
    model = shape_of(source).served
    assert environment(settings, model)["LD_LIBRARY_PATH"].startswith(f"/mine:{libraries}")
    arguments = server_arguments(settings, model, "")
    # Each of 2 layers keeps a key and a value for 2 heads of 32.
    assert arguments["enable_memory_saver"] and arguments["max_total_tokens"] == 2**20 // 512


def test_rows_of_one_batch_keep_their_own_distributions():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(3000, 4)
    kinds = SamplingParams(0), SamplingParams(0.5), SamplingParams(top_k=3, top_p=0.75)
    chances = [0, 0, 0, 1], [1 / 30, 4 / 30, 9 / 30, 16 / 30], [0, 0, 3 / 7, 4 / 7]
    rows = [Request("", [], 1, 7, kinds[n % 3]) for n in range(len(logits))]
    tokens, logprobs = sample(logits, rows, range(len(rows)))  # One seed, at every length.
    for n, expected in enumerate(map(torch.tensor, chances)):
        assert (tokens[n::3].bincount() / 1000).tolist() == pytest.approx(expected, abs=0.05)
        reported = expected[tokens[n::3]] if n else torch.full((1000,), 0.4)
        torch.testing.assert_close(logprobs[n::3].exp(), reported)


def test_a_row_of_nan_gives_a_valid_token_and_shows_in_its_logprob():
    tokens, logprobs = sample(torch.full((1, 4), torch.nan), requests(1), [1])
    assert 0 <= tokens.item() < 4 and logprobs.isnan().all()


@needs_sglang
@pytest.mark.slow
def test_an_unknown_argument_is_named(tiny_model):
    settings = EngineSettings(ModelSource(tiny_model()), CPU, torch.float32, 64)
    with pytest.raises(InputError, match=r"rollout.sglang_args: .*page_sise"):
        selection.start_engine("sglang", replace(settings, engine_args={"page_sise": 2}))


@needs_sglang
@pytest.mark.slow
def test_a_bias_that_its_class_would_drop_is_an_error(tmp_path):
    folder = published.save_model(tmp_path, ("LlamaForCausalLM", {"mlp_bias": True}))
    with RemoteEngine("sglang", folder) as engine, pytest.raises(UnsuitedEngineError, match="bias"):
        engine.load(folder)


@needs_sglang
@pytest.mark.slow
@pytest.mark.parametrize("overlaps", [False, True], ids=["in turn", "overlapping, as on a GPU"])
def test_the_least_cache_holds_a_sequence_as_long_as_the_models_context(overlaps, tiny_model):
    folder = tiny_model(max_position_embeddings=256, initializer_range=0.15)
    kind = description.SglangDescription(
        shape_of(ModelSource(folder)), False, "float32", 256, 1, {}
    )
    arguments = {"disable_overlap_schedule": not overlaps, "chunked_prefill_size": 32}
    settings = {"kv_cache_bytes": kind.least_cache_bytes(), "engine_args": arguments}
    with RemoteEngine("sglang", folder, stop_tokens=(), tokenizer_folder=folder, **settings) as it:
        it.load(folder)
        batch = requests(6, 256 - len(PROMPT))
        whole = it.generate(batch)
        assert {len(each.tokens) for each in whole} == {256 - len(PROMPT)}
        assert_logprobs_of(folder, whole)
        batch = [replace(batch[0], stop_strings=("8",)), *batch[1:]]
        stopped, *paused = it.generate(batch, "pause")
        assert stopped.tokens == whole[0].tokens[: whole[0].tokens.index(tiny.WORDS.index("8")) + 1]
        for each, unbroken in zip(paused, whole[1:], strict=True):
            assert each.tokens == unbroken.tokens[: len(each.tokens)]
        it.load(folder)
        assert len(it.generate(requests(1, 1, [6] * 255))[0].tokens) == 1
