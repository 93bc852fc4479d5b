"""Parallel layouts and dedicated generators: what is refused, and what memory they take."""

import re

import pytest
import transformers

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import InputError
from hybridrl.driver.planning import make_plan
from tests import published
from tests.driver.planning.shapes import GIB, H100_NODE, LAPTOP, PLAIN

QWEN, MOE = "Qwen2.5-7B", "Qwen3-30B-A3B"
QWEN_PARAMETERS, QWEN_EMBEDDING = 7_615_616_512, 152064 * 3584
ABSENT = "cluster.device_memory=80GiB cluster.devices="


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (QWEN, "train.tensor_parallel=8", "the model's 28 attention heads. Use 1, 2 or 4."),
        (QWEN, "train.tensor_parallel=7 cluster.devices=7", "4 key heads. It takes 1, 2 or 4. On"),
        (
            QWEN,
            "train.tensor_parallel=4 train.sequence_parallel=2",
            "7 attention heads on a tensor",
        ),
        (QWEN, "train.sequence_parallel=8", "On the policy's 8 devices, use 1, 2 or 4."),
        (QWEN, f"train.pipeline_parallel=32 {ABSENT}32", "28 layers. It takes 1 to 28."),
        (QWEN, "train.expert_parallel=2", "the model has none. Use 1."),
        (MOE, "train.expert_parallel=3 cluster.devices=6", "divide the model's 128 experts"),
        (MOE, "train.expert_parallel=8 train.replicas=2", "train.expert_parallel=1, 2 or 4, or"),
        (
            QWEN,
            "train.tensor_parallel=2 train.pipeline_parallel=2 rollout.devices=2",
            "a multiple of 4 devices, and it has 6. Use train.tensor_parallel=1, or "
            "train.pipeline_parallel=1 or 3, or raise cluster.devices by 2.",
        ),
        (QWEN, "train.replicas=3", "Use train.replicas=1, 2, 4 or 8"),
        (QWEN, "train.sequence_parallel=2 train.compile=true", "Set train.compile=false"),
        (QWEN, "rollout.devices=8", "to 9 or more, or set rollout.devices to at most 7."),
        (QWEN, "rollout.devices=8 rollout.tensor_parallel=2", "rollout.devices to at most 6."),
        (QWEN, "rollout.devices=1 cluster.devices=1", "or set rollout.devices to 0 to generate"),
        (QWEN, "rollout.devices=1 cluster.debug=true", "Leave cluster.debug out"),
        (QWEN, "rollout.max_concurrent=7", "Use 8 (rollout.group_size) or more."),
        (QWEN, "rollout.max_staleness=1 algorithm.correction=none", "Use truncate or mask"),
        (QWEN, "rollout.max_staleness=1 rollout.top_p=0.9", "under the older weights"),
        (QWEN, "rollout.max_staleness=1 rollout.top_k=50", "under the older weights"),
        (
            QWEN,
            "rollout.devices=6 rollout.tensor_parallel=4",
            "Use rollout.devices=4 or 8, or rollout.tensor_parallel=1 or 2.",
        ),
        (MOE, f"rollout.tensor_parallel=16 {ABSENT}16", "nodes of 8 GPUs. Use 1, 2, 4 or 8."),
        (
            "SmolLM2-135M",
            f"train.tensor_parallel=3 {ABSENT}24",
            "span two nodes of 8 GPUs. Use train.tensor_parallel=1.",
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_sizes_that_do(plan_of, name, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan_of(name, settings, on=H100_NODE)


def test_a_matrix_that_tensor_ranks_cannot_divide_is_named(plan_of):
    with pytest.raises(InputError, match=r"130 features in mlp\.gate_proj\. Use 1 or 2\."):
        plan_of(QWEN, "train.tensor_parallel=4", on=H100_NODE, intermediate_size=130)


@pytest.mark.parametrize(
    ("family", "key", "message"),
    [
        ("GPT2", "tensor", "tensor-parallel plan for gpt2 models is missing"),
        ("GPT2", "pipeline", "places transformer.wte.weight"),
        ("Jamba", "sequence", "neither Mamba2 nor a delta rule"),
    ],
)
def test_every_model_on_the_policys_devices_must_take_the_layout(
    config_folder, tmp_path, family, key, message
):
    getattr(transformers, f"{family}Config")(num_hidden_layers=2).save_pretrained(tmp_path)
    sources = {
        "policy": ModelSource(config_folder(QWEN, num_hidden_layers=2)),
        "reward_model": ModelSource(str(tmp_path), head="score"),
    }
    settings = [f"train.{key}_parallel=2", "reward_model.path=judge", "cluster.devices=4"]
    with pytest.raises(InputError, match=f"does not suit the reward model: .*{message}"):
        make_plan(Recipe.load(settings), sources, 100, {}, H100_NODE)
    apart = Recipe.load([*settings, "reward_model.devices=2"])
    assert getattr(make_plan(apart, sources, 100, {}, H100_NODE).choices.layout, key) == 2


def test_replicas_hold_whole_copies_and_stages_their_own_layers(plan_of):
    def step(settings):
        plan = plan_of(QWEN, f"{PLAIN} train.offload=none {settings}", on=H100_NODE)
        return plan.placements[0].phases["policy step"].total, plan.checkpoint_bytes

    checkpoint = 12 * QWEN_PARAMETERS
    assert step("train.tensor_parallel=2") == (16 * QWEN_PARAMETERS // 8, checkpoint)
    assert step("train.replicas=2") == (16 * QWEN_PARAMETERS // 4, checkpoint)
    # The last of 4 stages has 7 of the 28 layers, the last norm and the head.
    last = (QWEN_PARAMETERS - 2 * QWEN_EMBEDDING - 3584) // 4 + 3584 + QWEN_EMBEDDING
    assert step("train.pipeline_parallel=4") == (16 * last // 2, checkpoint)


def test_a_response_too_long_for_one_device_gets_a_layout_as_suggestion(plan_of):
    settings = f"{PLAIN} {ABSENT}8 rollout.max_new_tokens=250000 train.replicas=2"
    plan = plan_of(QWEN, settings, max_position_embeddings=2**18)
    assert any(each.startswith("train.sequence_parallel=") for each in plan.suggestions)
    for suggestion in plan.suggestions:
        assert plan_of(QWEN, f"{settings} {suggestion}", max_position_embeddings=2**18).fits, (
            suggestion
        )


def test_suggestions_keep_to_the_layouts_multiples_and_widen_a_dedicated_engine(plan_of):
    settings = f"{ABSENT}18 train.tensor_parallel=4 train.pipeline_parallel=2 rollout.devices=2"
    settings = f"{PLAIN} {settings}"
    plan = plan_of("Llama-3.1-70B", settings)
    assert any("rollout.tensor_parallel=4 rollout.devices=4" in each for each in plan.suggestions)
    for suggestion in plan.suggestions:
        assert plan_of("Llama-3.1-70B", f"{settings} {suggestion}").fits, suggestion


def test_dedicated_devices_come_last_and_fill_up_with_cache(plan_of):
    settings = "algorithm.kl_coef=0.1 reference.devices=1 rollout.devices=2"
    plan = plan_of(QWEN, f"{settings} rollout.tensor_parallel=2", on=H100_NODE)
    assert [(each.devices, each.roles) for each in plan.placements] == [
        (range(5), ("policy",)),
        (range(5, 6), ("reference",)),
        (range(6, 8), ("generator",)),
    ]
    trainer, _, generator = plan.placements
    assert not any(usage.engine or usage.kv_cache for usage in trainer.phases.values())
    assert trainer.phases["reshard"].buckets == plan.choices.bucket_bytes
    for usage in generator.phases.values():
        assert (usage.engine, usage.kv_cache) == (QWEN_PARAMETERS, plan.choices.kv_cache_bytes)
        assert usage.buckets == 2 * plan.choices.bucket_bytes
    assert 0 <= H100_NODE.device_bytes - generator.needed_bytes < GIB // 1000
    assert "Generating on 2 more: replicas 1 x tensor 2." in plan.summary()


def test_a_trainer_with_no_engine_beside_it_offloads_nothing(plan_of):
    settings = "model.lora_rank=16 data.max_prompt_tokens=256 cluster.device_memory=24GiB"
    assert plan_of(QWEN, settings).choices.offload == "all"
    dedicated = plan_of(QWEN, f"{settings} cluster.devices=2 rollout.devices=1")
    assert (dedicated.fits, dedicated.choices.offload) == (True, "none")


@pytest.mark.parametrize(
    ("settings", "sequences"),
    [
        ("rollout.max_staleness=2", 16),
        ("rollout.max_staleness=2 rollout.max_concurrent=1000", 48),
        ("rollout.max_staleness=2 rollout.max_concurrent=70", 32),
        ("rollout.max_concurrent=1000", 16),
        ("rollout.max_concurrent=8", 8),
    ],
)
def test_an_engine_is_sized_for_what_may_be_in_flight(plan_of, settings, sequences):
    common = "cluster.devices=3 rollout.devices=2 rollout.prompts_per_step=4"
    plan = plan_of("SmolLM2-135M", f"{common} {settings}", on=LAPTOP)
    assert plan.choices.max_sequences == sequences


def test_the_plan_shows_the_layout(plan_of):
    settings = "train.tensor_parallel=2 train.replicas=2 train.expert_parallel=8"
    shown = plan_of(MOE, f"{PLAIN} {ABSENT}32 {settings} rollout.tensor_parallel=4").render()
    assert (
        "Training on 32: replicas 2 x data 8 x tensor 2, experts over 8. "
        "Generating on the same: replicas 8 x tensor 4."
    ) in shown


@pytest.mark.parametrize(
    ("family", "changes", "key", "message"),
    [
        (
            "Qwen3.5",
            {"linear_num_key_heads": 3, "linear_num_value_heads": 3},
            "sequence",
            "3 heads in a recurrent layer",
        ),
        ("Gemma 4", {}, "pipeline", "its last 2 layers read the keys and values of earlier ones"),
    ],
)
def test_a_layer_that_cannot_take_a_layout_is_named(family, changes, key, message, tmp_path):
    sources = {"policy": ModelSource(published.save_model(tmp_path, family, **changes))}
    recipe = Recipe.load([f"train.{key}_parallel=2", "cluster.devices=2"])
    with pytest.raises(InputError, match=f"train.{key}_parallel=2 .*{message}"):
        make_plan(recipe, sources, 100, {}, H100_NODE)
