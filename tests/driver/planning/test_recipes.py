"""The recipes for clusters, through the command, on configs with their models' shapes."""

import json
from dataclasses import replace

import pytest

from hybridrl import cli
from hybridrl.backends.hf import meta_model
from hybridrl.driver import models
from hybridrl.driver.planning import planner
from tests.driver.planning.shapes import GIB, H100_NODE, LAPTOP, RECIPES

REWARD_MODEL = "Skywork/Skywork-Reward-V2-Llama-3.1-8B"
HUB = {
    "Qwen/Qwen2.5-Coder-7B-Instruct": "Qwen2.5-7B",
    "Qwen/Qwen2.5-7B": "Qwen2.5-7B",
    "mistralai/Mistral-Nemo-Instruct-2407": "Mistral-Nemo-12B",
    "Qwen/Qwen3-30B-A3B": "Qwen3-30B-A3B",
    REWARD_MODEL: "Llama-3.1-8B",
}
# The policy's devices, the generators' own, and the engine's replicas.
CLUSTER_RECIPES = {
    "coder_7b_grpo_2x8": (16, 0, 16),
    "coder_7b_grpo_2x8_dedicated": (8, 8, 2),
    "nemo_12b_ppo_2x8": (16, 0, 4),
    "nemo_12b_ppo_2x8_dedicated": (15, 1, 1),
    "qwen_7b_dapo_2x8": (16, 0, 16),
    "qwen3_30b_async_4x8": (16, 16, 4),
}


@pytest.fixture
def planned(config_folder, counted_once, vllm_package, monkeypatch, capsys):
    def locate(name, *_, **__):
        head = {"architectures": ("LlamaForSequenceClassification",), "num_labels": 1}
        return config_folder(HUB[name], **head if name == REWARD_MODEL else {})

    def plan(name, hardware):
        monkeypatch.setattr(planner, "local_hardware", lambda: hardware)
        assert not cli.main(["plan", str(RECIPES / f"{name}.yaml"), "--json"])
        return json.loads(capsys.readouterr().out)

    for module in (models, meta_model):
        monkeypatch.setattr(module, "locate", locate)
    monkeypatch.setattr(planner, "shape_of", counted_once)
    return plan


@pytest.mark.parametrize("name", CLUSTER_RECIPES)
def test_a_recipe_fits_when_planned_from_a_laptop_and_on_its_cluster(planned, name):
    policy, generators, replicas = CLUSTER_RECIPES[name]
    devices = policy + generators
    # The files under examples/clusters/ ask for 512 GB on a node.
    cluster = replace(H100_NODE, count=devices, host_bytes=devices // 8 * 512 * 10**9)
    for hardware in (LAPTOP, cluster):
        plan = planned(name, hardware)
        assert (plan["fits"], plan["hypothetical"]) == (True, hardware is LAPTOP)
        assert plan["hardware"]["device_bytes"] <= 80 * GIB
        choices = plan["choices"]
        assert (choices["policy_devices"], choices["generator_devices"]) == (policy, generators)
        assert (choices["engine"], plan["engine_replicas"]) == ("vllm", replicas)


def test_the_recipe_for_megatron_and_sglang_fits_when_planned_from_a_laptop(planned):
    plan = planned("qwen3_30b_megatron_sglang_4x8", LAPTOP)
    choices = plan["choices"]
    assert (plan["fits"], choices["backend"], choices["engine"]) == (True, "megatron", "sglang")
    assert (choices["policy_devices"], plan["engine_replicas"]) == (16, 4)


@pytest.mark.parametrize(
    ("name", "parameters"), [("Qwen3-30B-A3B", 30_532_122_624), ("Llama-3.1-8B", 8_030_261_248)]
)
def test_shapes_have_the_published_number_of_parameters(plan_of, name, parameters):
    plan = plan_of(name, "cluster.devices=16 cluster.device_memory=141GiB")
    assert plan.export_bytes == 2 * parameters
