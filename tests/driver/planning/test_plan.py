"""Whether a run fits, where its roles sit, and what the plan says about it."""

import json
import subprocess
import sys

import pytest

from hybridrl.core.config.recipe import Recipe
from tests.driver.planning.shapes import GIB, H100_NODE, L4, LAPTOP, RECIPES, T4

NEMO, NEMO_PARAMETERS = "Mistral-Nemo-12B", 12_247_782_400
PPO = "algorithm.name=ppo algorithm.kl_coef=0.1 reward_model.path=judge"


@pytest.mark.parametrize("algorithm", ["", PPO])
def test_mistral_nemo_fits_on_16_large_gpus_and_not_on_one_small(plan_of, algorithm):
    large = plan_of(NEMO, f"{algorithm} cluster.devices=16 cluster.device_memory=80GiB")
    assert (large.fits, large.hypothetical, large.shortfall()) == (True, True, "")
    assert not plan_of(NEMO, f"{algorithm} cluster.devices=1 cluster.device_memory=16GiB").fits


def test_shortfall_says_by_how_much(plan_of):
    plan = plan_of(NEMO, "cluster.device_memory=16GiB")
    # Float32 weights, gradients and two moments meet in the optimizer's step.
    assert plan.peak_bytes_per_device == 16 * NEMO_PARAMETERS
    missing = 16 * NEMO_PARAMETERS / GIB + (1 + 1 + 0.8) - 16
    assert f"by {missing:.1f} GiB a GPU: 'policy step' needs 182.5 GiB" in plan.shortfall()
    assert plan.shortfall() in plan.render()


@pytest.mark.parametrize(
    ("name", "settings", "on", "expected"),
    [
        (NEMO, "cluster.device_memory=16GiB", LAPTOP, "cluster.devices="),
        ("Qwen2.5-7B", "cluster.devices=1", H100_NODE, "model.lora_rank=16"),
        ("Qwen2.5-7B", "rollout.kv_cache=78GiB", H100_NODE, "rollout.kv_cache=auto"),
        (
            "Llama-3.1-70B",
            "cluster.devices=64 cluster.card=H100 rollout.tensor_parallel=1",
            LAPTOP,
            "tensor_par",
        ),
        ("SmolLM2-135M", "cluster.devices=32", LAPTOP, "cluster.devices="),
        (
            "Qwen2.5-0.5B",
            "rollout.max_new_tokens=30000 model.lora_rank=8 cluster.device_memory=6GiB",
            LAPTOP,
            "max_new_tokens=",
        ),
    ],
)
def test_each_suggestion_fits_when_typed_in(plan_of, name, settings, on, expected):
    plan = plan_of(name, settings, on=on)
    assert expected in plan.shortfall()
    for suggestion in plan.suggestions:
        assert plan_of(name, f"{settings} {suggestion}", on=on).fits, suggestion


def test_suggestion_names_the_fewest_devices(plan_of):
    (devices,) = (
        int(each.removeprefix("cluster.devices="))
        for each in plan_of(NEMO, "cluster.devices=1 cluster.device_memory=80GiB").suggestions
        if each.startswith("cluster.devices=")
    )
    assert devices == 3  # 182.5 GiB in the optimizer's step.


def test_reserves_count_against_the_device_and_are_marked_unmeasured(plan_of):
    plan = plan_of("Qwen2.5-7B", "cluster.devices=1 cluster.device_memory=115GiB")
    assert plan.peak_bytes_per_device < 115 * GIB
    assert not plan.fits
    assert "Reserves (unmeasured): CUDA contexts 1.0 GiB, CUDA graphs 1.0 GiB" in plan.render()


def test_roles_with_their_own_devices_follow_the_policys(plan_of):
    settings = f"{PPO} critic.devices=2 reward_model.devices=1 rollout.tensor_parallel=2"
    plan = plan_of("Qwen2.5-1.5B", settings, on=H100_NODE, extra={"judge": GIB})
    assert plan.choices.policy_devices == 5
    assert [(each.devices, each.roles) for each in plan.placements] == [
        (range(4), ("policy", "reference", "judge", "generator")),
        (range(4, 5), ("policy", "reference", "judge")),
        (range(5, 7), ("critic",)),
        (range(7, 8), ("reward_model",)),
    ]
    assert plan.placements[2].phases["critic step"].total == 16 * (1_543_714_304 + 1536) // 2
    assert "Devices 5 to 6: critic" in plan.render()


def test_an_evaluation_may_leave_a_device_idle(plan_of):
    settings = "cluster.devices=3 rollout.tensor_parallel=2"
    plan = plan_of("Qwen2.5-0.5B", settings, on=H100_NODE, frozen=True)
    assert "The run fits" in plan.render() and plan.placements[1].peak_bytes == 0


def test_a_users_role_is_resident_in_every_phase(plan_of):
    without, with_role = (
        plan_of("Qwen2.5-0.5B", on=H100_NODE, extra=extra).placements[0].phases
        for extra in ({}, {"judge": 1000, "tool": 24})
    )
    assert {with_role[name].total - usage.total for name, usage in without.items()} == {1024}


def test_offload_moves_what_waits_to_the_host(plan_of):
    parameters = 494_032_768
    settings = "algorithm.kl_coef=0.1 cluster.devices=1 train.offload="
    for level, weights, moments in (("none", 6, 8), ("optimizer", 6, 0), ("all", 0, 0)):
        plan = plan_of("Qwen2.5-0.5B", settings + level, on=H100_NODE)
        usage = plan.placements[0].phases["generate"]
        assert (usage.weights, usage.optimizer) == (weights * parameters, moments * parameters)
        assert plan.host["offloaded"] == (14 - weights - moments) * parameters


def test_checkpoints_hold_trained_weights_and_moments(plan_of):
    plan = plan_of(NEMO, "checkpoint.keep=3 checkpoint.best=reward/mean", on=H100_NODE)
    assert plan.checkpoint_bytes == plan.host["checkpoint staging"] == 12 * NEMO_PARAMETERS
    assert plan.disk_bytes == (5 * 12 + 2) * NEMO_PARAMETERS
    assert (
        plan_of(NEMO, "train.optimizer=sgd", on=H100_NODE).checkpoint_bytes == 4 * NEMO_PARAMETERS
    )
    adapters = plan_of("Qwen2.5-7B", "model.lora_rank=16", on=H100_NODE)
    assert adapters.checkpoint_bytes == 12 * 40_370_176


def test_json_and_summary_carry_the_figures(plan_of):
    plan = plan_of("Qwen2.5-0.5B", on=H100_NODE)
    fields = json.loads(json.dumps(plan.to_json()))
    totals = [sum(usage.values()) for usage in fields["placements"][0]["phases"].values()]
    assert (fields["fits"], fields["peak_bytes_per_device"]) == (True, max(totals))
    assert len(plan.summary().splitlines()) == 4
    assert f"{max(totals) / GIB:.1f} GiB of tensors" in plan.summary()


@pytest.mark.parametrize(
    ("file", "name", "gpu"),
    [
        ("lora_t4.yaml", "Qwen2.5-1.5B", T4),
        ("lora_7b_24gib.yaml", "Qwen2.5-7B", L4),
    ],
)
def test_shipped_lora_recipes_fit_their_gpus(plan_of, file, name, gpu):
    recipe = Recipe.load(RECIPES / file)
    assert name in recipe.model.path
    present = plan_of(name, recipe, on=gpu)
    assert (present.fits, present.hypothetical) == (True, False)
    assert plan_of(name, recipe, on=LAPTOP).fits


def test_planning_imports_no_ray_or_vllm():
    code = "import sys, hybridrl.driver.planning\n"
    code += "print({'ray', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
