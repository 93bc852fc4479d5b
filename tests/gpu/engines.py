"""What vLLM and SGLang are both held to on a GPU."""

import torch

from hybridrl.backends.engine import Request
from tests import reference, tiny
from tests.backends.engines.remote import RemoteEngine
from tests.gpu.device import DEVICE, IN_HALF, ON_GPU
from tests.gpu.example_shape import bytes_on_the_card, plan_of
from tests.gpu.learning import COPYING, assert_learned
from tests.runs import Command, metrics, toy_recipe, weights

PROMPT = [tiny.BOS, *(6 + i % 13 for i in range(70))]  # Long enough for the prefix cache.


def gap_to(folder, completions):
    """Return the mean distance of the log-probabilities from this model's in float64."""
    model, gaps = reference.load(folder).requires_grad_(False), []
    for each in completions:
        mask = [0] * len(PROMPT) + [1] * len(each.tokens)
        expected = reference.logprobs(model, PROMPT + each.tokens, mask)
        gaps.append(expected - torch.tensor(each.logprobs))
    return float(torch.cat(gaps).abs().mean())


def check_sleep_and_wake(name, tiny_model, record_property, **sizes):
    """Hold each round to its own weights, though sleep has discarded those before them."""
    folders, cache = [tiny_model(**sizes, seed=n) for n in (0, 1)], 2**31 if ON_GPU else 2**25
    requests = [Request(str(i), PROMPT, 12, 1000 * i) for i in range(16)]
    used = bytes_on_the_card if ON_GPU else lambda: 0
    rounds = []
    with RemoteEngine(name, folders[0], DEVICE, torch.float16, kv_cache_bytes=cache) as engine:
        engine.sleep()
        for number in range(3):
            own, other = folders[number % 2], folders[1 - number % 2]
            engine.wake_weights()
            engine.load((key, tensor.half()) for key, tensor in weights(own).items())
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


def check_learning(name, ranks, model, folder, record_property):
    settings = {
        "rollout": {"engine": name, "tensor_parallel": ranks},
        "cluster": {"devices": ranks, "max_restarts": 0},
    }
    with Command(toy_recipe(model, folder, IN_HALF, COPYING, settings)) as command:
        command.finish()
    record_property("rewards", [line["reward/mean"] for line in metrics(command.run)[::4]])
    assert plan_of(command.run)["engine_replicas"] == 1
    assert_learned(command.run)
