"""The estimate against what the real trainer and engines allocate."""

import pytest
import torch

from hybridrl.backends.engine import EngineSettings, Request
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.core.config.own_devices import layout_keys
from hybridrl.core.config.recipe import Recipe
from hybridrl.driver.planning import make_plan
from tests import published
from tests.driver.planning import measuring
from tests.driver.planning.shapes import LAPTOP
from tests.ranks import on_ranks, start
from tests.runs import needs_vllm

SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "vocab_size": 2048}
STEP = "rollout.group_size=4 rollout.max_new_tokens=48 train.tokens_per_microbatch=256"


def assert_close_and_safe(phases):
    assert phases
    for phase, (planned, measured) in phases.items():
        assert 0.97 <= planned / measured <= 1.15, (phase, planned, measured)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", "algorithm.kl_coef=0.1"),
        ("qwen3", "train.recomputed_layers=2"),
        ("qwen3_moe", "train.optimizer=sgd"),
        ("llama4", ""),
    ],
)
def test_estimate_is_within_15_percent_of_a_real_update(tiny_model, family, settings):
    arguments = f"{STEP} rollout.prompts_per_step=2 {settings}".split()
    folder = tiny_model(family, **SMALL, intermediate_size_mlp=SMALL["intermediate_size"])
    assert_close_and_safe(on_ranks(1, measuring.against_allocator, folder, arguments, 64)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ("algorithm.name=sft train.tokens_per_microbatch=512", [128] * 4 + [32] * 16),
        ("algorithm.name=dpo train.tokens_per_microbatch=64", [128] * 4 + [32] * 36),
    ],
)
def test_estimate_is_within_15_percent_of_a_supervised_update(tiny_model, settings, lengths):
    """Short rows fill a large micro-batch, and a long pair overfills a small one."""
    arguments = tiny_model(**SMALL), f"{settings} train.rows_per_step=20".split(), 128, lengths
    assert_close_and_safe(on_ranks(1, measuring.against_allocator_on_data, *arguments)[0])


@pytest.mark.parametrize("family", ["Qwen3.5", "Nemotron-H", "DeepSeek-V3", "gpt-oss"])
def test_estimate_knows_other_kinds_of_layer(tmp_path, family):
    folder = published.save_model(tmp_path, family)
    arguments = f"{STEP} rollout.prompts_per_step=2 rollout.engine=transformers".split()
    (phases,) = on_ranks(1, measuring.against_allocator, folder, arguments, 64)
    planned, measured = phases["policy backward"]
    assert 0.97 <= planned / measured <= 1.3


def test_estimate_holds_on_each_of_two_real_ranks(tiny_model):
    arguments = f"{STEP} rollout.prompts_per_step=4 cluster.devices=2".split()
    for phases in on_ranks(2, measuring.against_real_ranks, tiny_model(**SMALL), arguments, 64):
        assert_close_and_safe({"backward": phases["policy backward"]})


@pytest.mark.slow
def test_estimate_holds_for_the_fullest_rank_of_each_layout(tiny_model):
    layouts = [  # With the prompts that bring each to its steady state.
        ("llama", 4, "train.tensor_parallel=2"),
        ("llama", 2, "train.sequence_parallel=4"),
        ("llama", 6, "train.pipeline_parallel=2"),
        ("llama", 8, "train.replicas=2"),
        ("qwen3", 3, "train.tensor_parallel=2 train.pipeline_parallel=2"),
        ("qwen3_moe", 8, "train.expert_parallel=2"),
    ]
    step = f"{STEP} cluster.devices=4 train.tokens_per_microbatch=259"  # A group just fills one.
    sizes = SMALL | {"num_hidden_layers": 4}
    cases = [
        (tiny_model(family, **sizes), f"{step} rollout.prompts_per_step={prompts} {keys}".split())
        for family, prompts, keys in layouts
    ]
    ranks = on_ranks(4, measuring.against_real_ranks_each, cases, 64)
    fullest = {
        keys: max(rank[index]["policy backward"] for rank in ranks)
        for index, (*_, keys) in enumerate(layouts)
    }
    print({keys: round(planned / measured, 2) for keys, (planned, measured) in fullest.items()})
    assert_close_and_safe(fullest)


def test_estimate_covers_whole_logits_when_the_head_is_not_chunked(tiny_model):
    arguments = [*STEP.split(), "rollout.prompts_per_step=4", "train.tokens_per_microbatch=384"]
    arguments.append("run.savings_off=[chunk_head]")
    folder = tiny_model("llama", vocab_size=16384)
    assert_close_and_safe(
        on_ranks(1, measuring.against_allocator, folder, arguments, 8, (1, 48))[0]
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Qwen2.5-0.5B", "cluster.devices=1"),
        ("Qwen2.5-7B", "cluster.devices=1 model.lora_rank=16"),
        ("Mistral-Nemo-12B", "cluster.devices=16"),
        ("Llama-3.1-70B", "cluster.devices=64 train.recomputed_layers=all"),
    ],
)
def test_estimate_is_within_15_percent_of_the_memory_tracker(config_folder, name, settings):
    """Three layers deep. compare.py does the same at full depth."""
    common = (
        "cluster.device_memory=80GiB rollout.prompts_per_step=512 train.tokens_per_microbatch=4700"
    )
    folder = config_folder(name, num_hidden_layers=3)
    arguments = f"{common} train.recomputed_layers=0 {settings}".split()  # So nothing is kept.
    arguments += [f"{key}=1" for key in layout_keys("policy").values()]  # Fakes make no mesh.
    assert_close_and_safe(start(measuring.against_tracker, folder, arguments, 1024, (1024, 16))())


@pytest.mark.parametrize("devices", [1, 8])
def test_estimate_counts_kept_logits_and_weights(config_folder, devices):
    """Kept logits make the micro-batch with the most response tokens the fullest."""
    sizes = (
        "rollout.prompts_per_step=64 rollout.max_new_tokens=512 train.tokens_per_microbatch=4200"
    )
    arguments = f"cluster.device_memory=80GiB cluster.devices={devices} {sizes}".split()
    folder = config_folder("Qwen2.5-7B", num_hidden_layers=3)
    assert_close_and_safe(start(measuring.against_tracker, folder, arguments, 64)())


def test_weights_and_cache_are_those_of_transformers(tiny_model):
    from transformers import AutoModelForCausalLM

    folder = tiny_model("llama")
    recipe = Recipe.load(f"{STEP} rollout.engine=transformers rollout.prompts_per_step=3".split())
    plan = make_plan(recipe, {"policy": ModelSource(folder)}, 20, {}, LAPTOP)

    model = AutoModelForCausalLM.from_pretrained(folder)
    cache = model(torch.zeros(12, 68, dtype=torch.long), use_cache=True).past_key_values
    generating = plan.placements[0].phases["generate"]
    assert generating.kv_cache == sum(x.keys.nbytes + x.values.nbytes for x in cache.layers)
    assert generating.engine == sum(each.nbytes for each in model.parameters())


def _longest_response(folder, choices):
    from hybridrl.backends.vllm.engine import VllmEngine

    settings = EngineSettings(
        ModelSource(folder),
        torch.device("cpu"),
        torch.float32,
        choices.max_tokens,
        kv_cache_bytes=choices.kv_cache_bytes,
        max_sequences=choices.max_sequences,
    )
    engine = VllmEngine(settings)
    engine.add([Request("only", [5] * 16, 48, seed=0)])
    finished = [each for _ in range(60) for each in engine.step()]
    return [len(each.tokens) for each in finished]


@pytest.mark.slow
@needs_vllm
def test_vllm_finishes_a_longest_sequence_in_the_smallest_cache(tiny_model):
    folder = tiny_model("llama")
    settings = "algorithm.name=reinforce_pp rollout.group_size=1 rollout.prompts_per_step=1"
    recipe = Recipe.load(f"{STEP} {settings} rollout.engine=vllm".split())
    choices = make_plan(recipe, {"policy": ModelSource(folder)}, 16, {}, LAPTOP).choices
    assert start(_longest_response, folder, choices)() == [48]


def test_a_frozen_policy_holds_its_weights_and_nothing_of_training(tiny_model):
    recipe, sources = (
        Recipe.load({"rollout.engine": "transformers"}),
        {"policy": ModelSource(tiny_model())},
    )
    plan = make_plan(recipe, sources, 16, {}, LAPTOP, frozen=True)
    (placement,) = plan.placements
    assert list(placement.phases) == ["reshard", "generate"] and plan.checkpoint_bytes == 0
    usage = placement.phases["generate"]
    assert (usage.weights, usage.optimizer) == (plan.export_bytes, 0)
