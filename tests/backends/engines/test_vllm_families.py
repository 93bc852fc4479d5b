"""Today's families, in their published form, through vLLM's CPU build."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from hybridrl.backends import selection
from hybridrl.backends.engine import EngineSettings
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.vllm.engine import VllmEngine
from hybridrl.backends.weight_sync.protocol import WeightStream
from tests import published, quantising, ranks, reference
from tests.backends.engines import families
from tests.backends.engines.cases import PROMPT, assert_logprobs_of, requests
from tests.backends.engines.remote import RemoteEngine
from tests.backends.hf.test_adapters import save_adapter
from tests.backends.weight_sync.links import CPU, sent
from tests.cuda_side.families import update_from
from tests.runs import IN_PROCESS, Command, lines, metrics, needs_vllm, toy_recipe

pytestmark = needs_vllm
slow = pytest.mark.slow
LONG = PROMPT * 3
PROMPTS = (LONG, LONG, [7], PROMPT[:5])
"""The second finds the first in the prefix cache. One token alone must start from no state."""
GROUP = 3
_GLM_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_CONVOLVING = {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": True}
LFM2 = "Lfm2ForCausalLM", _CONVOLVING | {"hidden_size": 128}
GLM_4V = (
    "Glm4vForConditionalGeneration",
    {"hidden_size": 128, "rope_parameters": _GLM_ROPE | {"mrope_section": [2, 3, 3]}},
    {"vision_config": {"depth": 1, "num_heads": 2, "out_hidden_size": 128}},
)
"""vLLM builds its biases only if the config has a key that transformers does not write."""


def samples_after_updates(folders, dtype, cache_bytes):
    """Return each folder's completions of each prompt, and the tokens that the cache supplied."""
    source = ModelSource(folders[0])
    updates = [update_from(folder, dtype) for folder in folders]
    engine = VllmEngine(EngineSettings(source, CPU, dtype, 256, kv_cache_bytes=cache_bytes))
    transport, found = selection.transport_for(CPU), []

    def update(end):
        engine.update_weights(WeightStream([end]))

    for tensors in updates:
        sent(tensors, update, transport, 2**15, CPU)
        found.append([])
        for prompt in PROMPTS:
            outputs, take = [], engine._outputs.take
            engine._outputs.take = lambda o=outputs, take=take: o.extend(new := take()) or new
            engine.add(requests(GROUP, prompt=prompt))
            ended = []
            while len(ended) < GROUP:
                ended += engine.step()
            engine._outputs.take = take
            found[-1].append((ended, outputs[0].prefill_stats.num_cached_tokens))
    return found


def text_model(folder):
    model = reference.load(folder)
    for name in ("image_token_id", "video_token_id", "audio_token_id"):
        setattr(model.config, name, -1)  # A sampled placeholder is read as any other token.
    return model


def gap(model, prompt, completion):
    mask = [0] * len(prompt) + [1] * len(completion.tokens)
    expected = reference.logprobs(model, prompt + completion.tokens, mask)
    return (expected - torch.tensor(completion.logprobs)).abs().max()


def least_cache(folder, dtype):
    settings = f"rollout.max_new_tokens=240 model.dtype={str(dtype).removeprefix('torch.')}"
    return families.plan_for(folder, f"{settings} rollout.engine=vllm").choices.least_kv_cache_bytes


# A small state makes vLLM's blocks short enough for a prompt to fill some.
_SMALL_STATE = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_key_value_heads": 4}
_SMALL_STATE |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}


@pytest.mark.parametrize(
    ("family", "changes", "cached"),
    [
        ("Qwen3.5", _SMALL_STATE, True),
        pytest.param("LFM2", {}, True, marks=slow),
        pytest.param("Nemotron-H", {"hybrid_override_pattern": "M-*M"}, False, marks=slow),
        pytest.param("Falcon-H1", {}, False, marks=slow),
        pytest.param("Mamba2", {}, False, marks=slow),
        pytest.param("Gemma 4", {}, True, marks=slow),
        pytest.param("DeepSeek-V3", {}, False, marks=slow),
        pytest.param("MiniCPM3", {}, False, marks=slow),
    ],
)
def test_nothing_of_old_weights_or_other_sequences_reaches_a_sample(
    tmp_path, family, changes, cached
):
    dtype = torch.bfloat16 if family == "Qwen3.5" else torch.float32
    first, second = (
        families.save_model(tmp_path / n, family, dtype, int(n), **changes) for n in "01"
    )
    folders = [first, second, first]
    found = ranks.start(samples_after_updates, folders, dtype, GROUP * least_cache(first, dtype))()
    assert found[2] == found[0]
    for folder, samples in zip(folders[:2], found, strict=False):
        assert [bool(tokens) for _, tokens in samples] == [False, cached, False, False]
        model, limit = text_model(folder), 1e-4 if dtype == torch.float32 else 0.05
        for prompt, (group, _) in zip(PROMPTS, samples, strict=True):
            assert max(gap(model, prompt, each) for each in group) < limit


def train_two_steps(folder, tmp_path, settings):
    recipe = toy_recipe(folder, tmp_path, IN_PROCESS, {"rollout.engine": "auto"}, settings)
    with Command(recipe) as command:
        output = command.finish()
    assert [line["grad_norm"] > 0 for line in metrics(command.run)] == [True, True]
    return command.run, json.loads((command.run / "plan.json").read_text()), output


def assert_sampled_from(model, run, dtype=torch.float32):
    """Hold the first step's samples to the model, and the second's to the trainer."""
    limit = 1e-4 if dtype == torch.float32 else 0.05
    assert max(line["logprob_gap"] for line in metrics(run)) < limit
    gaps = [
        reference.logprobs(model, each["tokens"], each["loss_mask"])
        - reference.sampled(each, "logprobs")
        for each in lines(min((run / "rollouts").iterdir()))
    ]
    assert torch.cat(gaps).abs().mean() < limit


@slow
@pytest.mark.parametrize("family", families.ON_A_CPU)
def test_a_family_trains_through_the_engine_that_the_table_gives(tmp_path, family):
    engine, reason = families.ON_A_CPU[family]
    name = "bfloat16" if engine.endswith("bfloat16") else "float32"
    folder = families.save_model(tmp_path / "model", family, getattr(torch, name))
    run, plan, output = train_two_steps(folder, tmp_path, {"model.dtype": name})
    assert plan["choices"]["engine"] == engine.split()[0]
    assert (f"engine generates, since {reason}" in output) == (engine == "transformers")
    assert_sampled_from(text_model(folder), run, getattr(torch, name))


@slow
@pytest.mark.parametrize(("family", "scheme"), [("gpt-oss", "mxfp4"), ("Qwen3-VL", "blocks")])
def test_a_quantised_checkpoint_is_served_from_its_dequantised_weights(tmp_path, family, scheme):
    folder, plain = (published.save_model(tmp_path / name, family) for name in ("model", "plain"))
    meant = {name: each.float() for name, each in quantising.quantise(folder, scheme).items()}
    save_file(meant, f"{plain}/model.safetensors", {"format": "pt"})
    run, _, _ = train_two_steps(folder, tmp_path, {"rollout.engine": "vllm"})
    assert_sampled_from(text_model(plain), run)


@slow
def test_vllm_scales_queries_as_ministral_does(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "llama_4_scaling_beta": 0.5}
    rope |= {"original_max_position_embeddings": 16}
    settings = {"rope_parameters": rope, "max_position_embeddings": 2048}
    folder = published.save_model(tmp_path, ("Ministral3ForCausalLM", settings))
    with RemoteEngine("vllm", folder) as engine:
        engine.load(update_from(folder, torch.float32))
        assert_logprobs_of(folder, engine.generate(requests(2)))


@slow
@pytest.mark.parametrize(
    ("family", "reason"),
    [
        (LFM2, "cannot build the model: .*conv_dim"),
        (GLM_4V, "no place for all of the biases"),
    ],
)
def test_auto_goes_on_with_transformers_if_vllm_fails_on_the_model(tmp_path, family, reason):
    folder = published.save_model(tmp_path / "model", family)
    run, plan, output = train_two_steps(
        folder, tmp_path, {"cluster.debug": False, "cluster.devices": 1}
    )
    assert re.search(f"{reason}.* So the transformers engine generates", output)
    assert plan["choices"]["engine"] == "transformers"
    assert_sampled_from(text_model(folder), run)


@slow
def test_an_adapters_folder_is_served_merged(tmp_path, tiny_model):
    adapted = save_adapter(tiny_model(), tmp_path / "adapter")
    run, _, _ = train_two_steps(str(tmp_path / "adapter"), tmp_path, {"rollout.engine": "vllm"})
    assert_sampled_from(adapted.double(), run)


@slow
@pytest.mark.parametrize(
    ("family", "error"),
    [
        ("Qwen3.5", "requires BF16"),
        ("Nemotron-H", "is_act_and_mul=False"),
        ("OLMo Hybrid", "triton"),
        ("Jamba", "selective_scan_fwd"),
    ],
)
def test_vllm_does_fail_where_the_table_says(tmp_path, family, error):
    folder = families.save_model(tmp_path, family)
    with pytest.raises(AssertionError, match=error):
        ranks.start(samples_after_updates, [folder], torch.float32, 2**25)()


@slow
def test_a_recurrent_model_with_a_tower_is_served_by_two_ranks(tmp_path):
    folder = families.save_model(tmp_path / "model", "Qwen3.5", torch.bfloat16)
    settings = {"cluster.debug": False, "cluster.devices": 2, "rollout.tensor_parallel": 2}
    run, _, _ = train_two_steps(folder, tmp_path, settings | {"model.dtype": "bfloat16"})
    assert_sampled_from(text_model(folder), run, torch.bfloat16)
