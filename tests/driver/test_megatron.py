"""Whole runs whose policy Megatron trains, against float64."""

import pytest
import torch

from tests.backends.megatron.cases import needs_megatron
from tests.gradients import SGD, check_steps
from tests.runs import (
    REWARDS,
    ROOT,
    assert_identical,
    largest_gap,
    metrics,
    needs_vllm,
    train,
    weights,
)

pytestmark = needs_megatron
MEGATRON = {"train.backend": "megatron", "reward": f"{REWARDS}:varied_unless_a"}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"train.tensor_parallel": 2, "algorithm.kl_coef": 0.5}),
        pytest.param(
            "llama",
            {"train.pipeline_parallel": 2, "rollout.engine": "vllm", "algorithm.kl_coef": 0.5},
            marks=[SLOW, needs_vllm],
        ),
        pytest.param("qwen3_moe", {"train.expert_parallel": 2, "train.offload": "all"}, marks=SLOW),
    ],
    ids=["tensor", "pipeline with vLLM", "expert"],
)
def test_two_steps_on_two_devices(family, settings, tiny_model, tmp_path):
    run = train(tiny_model(family), tmp_path, SGD, MEGATRON, {"cluster.devices": 2}, settings)
    check_steps(tiny_model(family), run, kl_coef=settings.get("algorithm.kl_coef", 0))
    assert largest_gap(run) < 1e-4
    assert ("routes/differing" in metrics(run)[0]) == (family == "qwen3_moe")


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=SLOW)])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(dtype, tiny_model, tmp_path):
    settings = MEGATRON | {"model.dtype": dtype, "algorithm.name": "ppo", "train.steps": 3}
    train(tiny_model(), tmp_path / "resumed", settings, {"train.steps": 1})
    assert_identical(*(train(tiny_model(), tmp_path / x, settings) for x in ("resumed", "whole")))


def test_the_example_of_a_users_own_policy_works(tiny_model, tmp_path):
    worker = {"roles.policy.worker": f"{ROOT}/examples/own_policy.py:MeasuringPolicy"}
    run = train(tiny_model(), tmp_path, MEGATRON, worker, {"train.offload": "all"})
    norm = torch.cat([each.flatten() for each in weights(run / "model").values()]).double().norm()
    assert metrics(run)[-1]["weight_norm"] == pytest.approx(norm.item(), rel=1e-5)


def test_a_run_goes_on_under_the_other_back_end(tiny_model, tmp_path):
    for steps, backend in enumerate(("megatron", "fsdp", "megatron"), 1):
        settings = {"train": {"steps": steps, "backend": backend}}
        run = train(tiny_model(), tmp_path, SGD, MEGATRON, settings)
    check_steps(tiny_model(), run, steps=3)
