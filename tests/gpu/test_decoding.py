"""How fast vLLM decodes and prefills, with the smallest and the largest batches of a plan."""

import random
import time
from importlib.util import find_spec

import pytest
import torch

if not find_spec("vllm"):  # It must not be imported here, since it patches PyTorch.
    pytest.skip("needs vLLM", allow_module_level=True)

from hybridrl.backends.engine import Request
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.shape import shape_of
from hybridrl.backends.vllm.description import VllmDescription
from hybridrl.core.sampling import seed_of
from tests.backends.engines.remote import RemoteEngine
from tests.gpu.device import DEVICE, ON_GPU
from tests.gpu.example_shape import bytes_on_the_card, save_model

pytestmark = pytest.mark.gpu
# Responses of a step of the example, and long ones as an update under staleness interrupts them.
GROUPS, NEW_TOKENS, INTERRUPTED, LONG = (128, 256, 128, 4000) if ON_GPU else (2, 4, 2, 140)
PROMPT_TOKENS, CACHE_BYTES = 100, 2**32 if ON_GPU else 2**25


def prompts_of(count, tokens):
    chance = random.Random(tokens)
    return [chance.choices(range(16), k=tokens) for _ in range(count)]


def seconds_for(engine, prompts, new_tokens):
    requests = [Request(str(i), each, new_tokens, seed_of(i)) for i, each in enumerate(prompts)]
    start = time.perf_counter()
    completions = engine.generate(requests)
    seconds = time.perf_counter() - start
    assert [len(each.tokens) for each in completions] == [new_tokens] * len(prompts)
    return seconds


def measure(folder, sequences, batched_tokens):
    used = bytes_on_the_card if ON_GPU else lambda: 0
    sizes = {"max_sequences": sequences, "batched_tokens": batched_tokens, "max_tokens": LONG + 1}
    grouped = [each for each in prompts_of(GROUPS, PROMPT_TOKENS) for _ in range(8)]
    before = used()
    with RemoteEngine(
        "vllm", folder, DEVICE, torch.bfloat16, stop_tokens=(), kv_cache_bytes=CACHE_BYTES, **sizes
    ) as engine:
        engine.load(folder)
        seconds_for(engine, grouped, 2)
        decode_s = seconds_for(engine, grouped, NEW_TOKENS)
        prefill_s = seconds_for(engine, prompts_of(INTERRUPTED, LONG), 1)
        held = used() - before
    plan = VllmDescription(shape_of(ModelSource(folder)), True, "bfloat16", LONG + 1, 1, {})
    working = plan.step_bytes(sequences, batched_tokens) + plan.cuda_graph_bytes(sequences)
    return {
        "decode_us_a_token": 1e6 * decode_s / (len(grouped) * NEW_TOKENS),
        "prefill_us_a_token": 1e6 * prefill_s / (INTERRUPTED * LONG),
        "real_bytes_with_context": held,
        "planned_bytes": plan.weight_bytes() + CACHE_BYTES + working,
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("example"))["model"]["path"]


@pytest.mark.parametrize(("sequences", "batched_tokens"), [(256, 2048), (1024, 16384)])
def test_the_examples_shape(folder, sequences, batched_tokens, record_property):
    record_property("engine", measure(folder, sequences, batched_tokens))


def test_the_hosts_own_cost_with_next_to_no_model(tiny_model, record_property):
    found = measure(tiny_model(max_position_embeddings=LONG + 1), 1024, 16384)
    record_property("decode_us_a_token", found["decode_us_a_token"])
