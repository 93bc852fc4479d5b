"""Whole runs in parallel layouts. tests/training/test_layouts.py has every combination."""

import pytest

from tests.running.test_float64 import SGD, check_steps
from tests.runs import REWARDS, metrics, needs_vllm, train

pytestmark = pytest.mark.slow


def test_a_run_in_tensor_and_pipeline_resumes_in_sequence(tiny_model, tmp_path):
    common = SGD, {"algorithm.kl_coef": 0.5, "reward": f"{REWARDS}:varied_unless_a"}
    first = {"tensor_parallel": 2, "pipeline_parallel": 2, "offload": "all"}
    train(tiny_model(), tmp_path, *common, {"cluster.devices": 4, "train": first})
    then = {"cluster.devices": 2, "train": {"sequence_parallel": 2, "steps": 3}}
    run = train(tiny_model(), tmp_path, *common, then)
    check_steps(tiny_model(), run, steps=3, kl_coef=0.5)
    assert max(line["logprob_gap"] for line in metrics(run)) < 1e-4


@needs_vllm
def test_dealt_experts_reach_vllm(tiny_model, tmp_path):
    model = tiny_model("qwen3_moe")
    layout = {"cluster.devices": 2, "train.expert_parallel": 2, "rollout.engine": "vllm"}
    run = train(model, tmp_path, SGD, layout)
    check_steps(model, run)
    assert max(line["logprob_gap"] for line in metrics(run)) < 1e-4
