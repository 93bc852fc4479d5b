"""vLLM giving its memory back between steps, and splitting a model over GPUs."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

if not find_spec("vllm"):  # It must not be imported here, since it patches PyTorch.
    pytest.skip("needs vLLM", allow_module_level=True)

from tests.gpu.device import ON_GPU
from tests.gpu.engines import check_learning, check_sleep_and_wake
from tests.runs import ROOT

pytestmark = pytest.mark.gpu


def test_sleep_and_wake(tiny_model, record_property):
    check_sleep_and_wake("vllm", tiny_model, record_property)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_a_run_learns_at_tensor_parallel_2(tiny_model, tmp_path, record_property):
    check_learning("vllm", 2, tiny_model(), tmp_path, record_property)


def test_a_rank_receives_its_slice_of_a_mixture_of_experts(tmp_path, record_property):
    shape = ["--shape=30B-A3B", "--layers=4"] if ON_GPU else ["--shape=tiny", "--repeats=1"]
    script, file = ROOT / "scripts/benchmark_weight_sync.py", tmp_path / "figures.json"
    subprocess.run([sys.executable, script, f"--json={file}", *shape], check=True)
    record_property("updates", found := json.loads(file.read_text()))
    assert all(0.5 <= update["share"] <= 0.6 for update in found["later"])
