"""The layout that `auto` chooses."""

from dataclasses import replace

import pytest

from hybridrl.core.config.recipe import Recipe
from hybridrl.core.layout import ParallelDims
from hybridrl.driver.planning.arrangement import Arrangement
from tests.driver.planning.shapes import GIB, H100_NODE, LAPTOP, RECIPES
from tests.driver.planning.test_recipes import CLUSTER_RECIPES, HUB

TWO_NODES = "cluster.devices=16 cluster.device_memory=80GiB"
LONG = "rollout.max_new_tokens=16384 rollout.prompts_per_step=128"
MOE = "Qwen3-30B-A3B"


def layout(plan):
    return Arrangement.chosen_in(plan.choices)


@pytest.mark.parametrize("sizes", ["", LONG])
def test_a_large_mixture_of_experts_gets_expert_parallel_and_a_wide_engine(plan_of, sizes):
    plan = plan_of(MOE, f"{TWO_NODES} {sizes}")
    assert plan.fits
    assert layout(plan).trainer.expert > 1 and layout(plan).engine > 1
    plain = " ".join(f"{key}={size}" for key, size in Arrangement().by_key().items())
    assert plan.bill.step_s < plan_of(MOE, f"{TWO_NODES} {sizes} {plain}").bill.step_s


@pytest.mark.parametrize("sizes", ["", LONG])
def test_a_small_model_gets_no_tensor_parallel(plan_of, sizes):
    chosen = layout(plan_of("Qwen2.5-0.5B", sizes, on=H100_NODE))
    assert (chosen.trainer.tensor, chosen.engine) == (1, 1)


@pytest.mark.parametrize("name", [*CLUSTER_RECIPES, "qwen3_30b_megatron_sglang_4x8"])
def test_a_shipped_recipe_is_no_slower_under_auto(plan_of, name):
    written = Recipe.load(RECIPES / f"{name}.yaml")
    automatic = Recipe.load(RECIPES / f"{name}.yaml", dict.fromkeys(Arrangement().by_key(), "auto"))
    ours, theirs = (plan_of(HUB[written.model.path], each).bill for each in (automatic, written))
    assert ours.step_s.predicted <= theirs.step_s.predicted


def test_a_next_best_layout_has_the_time_that_its_settings_give(plan_of):
    options = plan_of(MOE, TWO_NODES).bill.next_best
    assert len(options) == 3
    for option in options:
        assert plan_of(MOE, f"{TWO_NODES} {option.settings}").bill.step_s.predicted == option.step_s


def test_what_the_user_set_is_kept(plan_of):
    given = "train.expert_parallel=1 train.pipeline_parallel=2 rollout.tensor_parallel=2"
    chosen = layout(plan_of(MOE, f"{TWO_NODES} {given}"))
    assert (chosen.trainer.expert, chosen.trainer.pipeline, chosen.engine) == (1, 2, 2)


@pytest.mark.parametrize("settings", ["train.compile=true", "roles.policy.worker=mine.py:Worker"])
def test_a_model_is_not_divided_under_code_that_may_not_take_it(plan_of, settings):
    chosen = layout(plan_of(MOE, f"{TWO_NODES} {settings}"))
    assert replace(chosen.trainer, replicas=1) == ParallelDims()


def test_no_back_end_gets_a_kind_that_it_lacks(plan_of):
    many = "cluster.devices=64 cluster.card=L40S rollout.prompts_per_step=2048"
    many += " cluster.device_memory=48GiB"
    assert layout(plan_of("Qwen2.5-1.5B", many)).trainer.replicas > 1
    assert layout(plan_of("Qwen2.5-1.5B", f"{many} train.backend=megatron")).trainer.replicas == 1
    assert layout(plan_of(MOE, f"{TWO_NODES} rollout.engine=transformers")).engine == 1


def test_tensor_groups_stay_within_the_nodes_that_are_there(plan_of):
    pairs = replace(H100_NODE, count=16, node_devices=2)
    assert layout(plan_of(MOE, LONG, on=pairs)).engine == 2


def test_generators_get_devices_only_if_staleness_is_allowed(plan_of):
    # So few responses leave the engines room, and half of the GPUs decode them nearly as fast.
    settings = f"{TWO_NODES} algorithm.name=ppo algorithm.kl_coef=0.1 rollout.tensor_parallel=1"
    assert layout(plan_of("Mistral-Nemo-12B", settings)).generator_devices == 0
    stale = plan_of("Mistral-Nemo-12B", f"{settings} rollout.max_staleness=1")
    together = plan_of("Mistral-Nemo-12B", f"{settings} rollout.max_staleness=1 rollout.devices=0")
    assert layout(stale).generator_devices > 0 and stale.bill.step_s < together.bill.step_s


def test_a_model_that_only_a_layout_fits_gets_one(plan_of):
    settings = "cluster.devices=32 cluster.device_memory=80GiB"
    assert not plan_of("Llama-3.1-70B", f"{settings} rollout.tensor_parallel=1").fits
    assert plan_of("Llama-3.1-70B", settings).fits


def test_cpu_devices_stay_plain(plan_of):
    settings = "cluster.devices=4 rollout.max_staleness=1"
    plan = plan_of("Qwen2.5-0.5B", settings, on=replace(LAPTOP, host_bytes=256 * GIB))
    assert plan.fits and layout(plan) == Arrangement() and not plan.bill.next_best


def test_a_run_keeps_its_layout_until_its_devices_or_its_keys_change(plan_of):
    kept = plan_of(MOE, f"{TWO_NODES} train.expert_parallel=2 rollout.tensor_parallel=2")
    options = {"kept": kept.layout_by_key}
    assert layout(plan_of(MOE, TWO_NODES, options=options)) == layout(kept)
    for change in ("cluster.devices=32", "train.sequence_parallel=4"):
        anew = plan_of(MOE, f"{TWO_NODES} {change}")
        assert layout(plan_of(MOE, f"{TWO_NODES} {change}", options=options)) == layout(anew)
        assert layout(anew).trainer.expert != 2


def test_a_thousand_gpus_get_a_layout_that_keeps_sharding_to_a_few_nodes(plan_of):
    settings = "cluster.devices=1024 cluster.card=H100 rollout.prompts_per_step=2048"
    plan = plan_of(MOE, f"{settings} rollout.max_new_tokens=4096")
    trainer = layout(plan).trainer
    assert plan.fits and 1024 // (trainer.replicas * trainer.pipeline) <= 128


@pytest.mark.parametrize(
    ("linked", "in_a_slot"),
    [
        ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"),
        ("NVIDIA H100 80GB HBM3", "NVIDIA H100 NVL"),
        ("NVIDIA H800", "NVIDIA RTX PRO 6000 Blackwell Server Edition"),
    ],
)
def test_cards_without_nvlink_are_not_planned_as_if_they_had_it(plan_of, linked, in_a_slot):
    fast, slow = (plan_of("Qwen2.5-7B", on=replace(H100_NODE, name=x)) for x in (linked, in_a_slot))
    assert slow.bill.phases["train"].busy_s > 1.1 * fast.bill.phases["train"].busy_s
