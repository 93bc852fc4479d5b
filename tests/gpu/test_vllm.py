"""What only vLLM does: give its memory back between steps, and split a model over GPUs."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

if not find_spec("vllm"):  # It must not be imported here, since it patches PyTorch.
    pytest.skip("needs vLLM", allow_module_level=True)

from hybridrl.backends.engine import Request
from tests import reference, tiny
from tests.backends.engines.remote import RemoteEngine
from tests.gpu.device import DEVICE, IN_HALF, ON_GPU
from tests.gpu.example_shape import bytes_on_the_card, plan_of
from tests.gpu.learning import COPYING, assert_learned
from tests.runs import ROOT, Command, metrics, toy_recipe, weights

pytestmark = pytest.mark.gpu
PROMPT = [tiny.BOS, *(6 + i % 13 for i in range(70))]  # Long enough for the prefix cache.


def gap_to(folder, completions):
    """Return the mean distance of the log-probabilities from this model's in float64."""
    model, gaps = reference.load(folder).requires_grad_(False), []
    for each in completions:
        mask = [0] * len(PROMPT) + [1] * len(each.tokens)
        expected = reference.logprobs(model, PROMPT + each.tokens, mask)
        gaps.append(expected - torch.tensor(each.logprobs))
    return float(torch.cat(gaps).abs().mean())


def test_sleep_and_wake(tiny_model, record_property):
    """Hold each round to its own weights, though sleep has discarded those before them."""
    folders, cache = [tiny_model(), tiny_model(seed=1)], 2**31 if ON_GPU else 2**25
    requests = [Request(str(i), PROMPT, 12, 1000 * i) for i in range(16)]
    used = bytes_on_the_card if ON_GPU else lambda: 0
    rounds = []
    with RemoteEngine("vllm", folders[0], DEVICE, torch.float16, kv_cache_bytes=cache) as engine:
        engine.sleep()
        for number in range(3):
            own, other = folders[number % 2], folders[1 - number % 2]
            engine.wake_weights()
            engine.load((name, tensor.half()) for name, tensor in weights(own).items())
            engine.wake_cache()
            completions, awake = engine.generate(requests), used()
            engine.sleep()
            rounds.append({"awake_bytes": awake, "asleep_bytes": used()})
            rounds[-1] |= {"gap": gap_to(own, completions), "other": gap_to(other, completions)}
    record_property("rounds", rounds)
    assert all(each["gap"] < 0.01 and each["other"] > 0.2 for each in rounds)
    if ON_GPU:  # Nothing sleeps on a CPU.
        assert all(each["awake_bytes"] - each["asleep_bytes"] > 0.9 * cache for each in rounds)
        assert rounds[2]["asleep_bytes"] - rounds[1]["asleep_bytes"] < 2**26


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_a_run_learns_at_tensor_parallel_2(tiny_model, tmp_path, record_property):
    settings = {
        "rollout": {"engine": "vllm", "tensor_parallel": 2},
        "cluster": {"devices": 2, "max_restarts": 0},
    }
    with Command(toy_recipe(tiny_model(), tmp_path, IN_HALF, COPYING, settings)) as command:
        command.finish()
    record_property("rewards", [line["reward/mean"] for line in metrics(command.run)[::4]])
    assert plan_of(command.run)["engine_replicas"] == 1
    assert_learned(command.run)


def test_a_rank_receives_its_slice_of_a_mixture_of_experts(tmp_path, record_property):
    shape = ["--shape=30B-A3B", "--layers=4"] if ON_GPU else ["--shape=tiny", "--repeats=1"]
    script, file = ROOT / "scripts/benchmark_weight_sync.py", tmp_path / "figures.json"
    subprocess.run([sys.executable, script, f"--json={file}", *shape], check=True)
    record_property("updates", found := json.loads(file.read_text()))
    assert all(0.5 <= update["share"] <= 0.6 for update in found["later"])
