"""What every engine must do, judged by plain transformers."""

import functools
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hybridrl.backends.engine import Request
from hybridrl.backends.selection import ENGINES
from hybridrl.backends.vllm import cpu_kernels
from hybridrl.core.errors import InputError, WeightUpdateError
from hybridrl.core.sampling import SamplingParams
from tests import reference, tiny
from tests.backends.engines.cases import PROMPT, assert_logprobs_of, requests
from tests.backends.engines.kinds import NEEDS
from tests.backends.engines.remote import RemoteEngine
from tests.runs import needs_vllm

STOP_STRINGS = ("a b", "9")
EVERY_ENGINE = [pytest.param(x, marks=NEEDS[x]) for x in reversed(ENGINES)]
only_vllm = pytest.mark.parametrize("name", [pytest.param("vllm", marks=needs_vllm)], indirect=True)
FOUR_TOKENS = Request("first", PROMPT, 4, 0, SamplingParams(0))


@pytest.fixture(scope="module", params=EVERY_ENGINE)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name, tiny_model):
    """A function from a seed to a folder. SGLang's Mistral has no window, and the plan says so."""
    changes = {"sliding_window": None} if name == "sglang" else {}
    return functools.partial(tiny_model, "mistral", initializer_range=0.15, **changes)


@pytest.fixture(scope="module")
def folder(model):
    return model()


@pytest.fixture(scope="module")
def started(name, folder):
    with RemoteEngine(name, folder, tokenizer_folder=folder) as engine:
        yield engine


@pytest.fixture
def engine(started, folder):
    started.load(folder)
    return started


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_logprobs_are_taken_at_the_sampling_temperature(engine, folder, temperature):
    completions = engine.generate(requests(6, temperature=temperature))
    assert_logprobs_of(folder, completions, temperature=temperature)


@pytest.mark.parametrize(
    "settings", [{"temperature": 1.3}, {"temperature": 0.8, "top_k": 6, "top_p": 0.8}], ids=str
)
def test_tokens_are_drawn_with_the_probabilities_reported(engine, folder, settings):
    count, prompt = 3000, PROMPT[:4]
    logits = reference.load(folder)(input_ids=torch.tensor([prompt])).logits[:, -1].detach()
    logits = TemperatureLogitsWarper(settings["temperature"])(None, logits)
    if "top_k" in settings:
        logits = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(6)(None, logits))
    chances = logits.softmax(-1)[0]
    completions = engine.generate(requests(count, 1, prompt, **settings))
    for each in completions:
        assert each.logprobs[0] == pytest.approx(chances[each.tokens[0]].log().item(), abs=1e-4)
    seen = Counter(each.tokens[0] for each in completions)
    for token, chance in enumerate(chances.tolist()):
        assert abs(seen[token] - count * chance) <= 4.5 * (count * chance) ** 0.5 + (chance > 0)


def test_temperature_zero_takes_the_likeliest_token(engine, folder):
    (completion,) = engine.generate(requests(1, temperature=0))
    mask = [0] * len(PROMPT) + [1] * len(completion.tokens)
    everything = reference.distributions(reference.load(folder), PROMPT + completion.tokens, mask)
    assert completion.tokens == everything.argmax(-1).tolist()


def test_a_response_depends_on_its_seed_and_not_on_its_company(engine):
    def tokens(batch):
        return [each.tokens for each in engine.generate(batch)]

    together = tokens(requests(8))
    assert tokens(requests(8)[:4]) + tokens(requests(8)[4:]) == together
    assert len(set(map(tuple, together))) > 5
    assert tokens(requests(8, seed=1)) != together


def test_every_ending_stops_a_response_also_at_the_length_limit(engine):
    tokenizer, kinds = tiny.tokenizer(), set()

    def ending(tokens):
        text = tokenizer.decode(tokens)
        endings = [token for token in (tiny.EOS, tiny.SECOND_EOS) if token in tokens]
        return endings + [string for string in STOP_STRINGS if string in text]

    batch = requests(1200, 4, PROMPT[:4], temperature=2)
    for each in engine.generate([replace(x, stop_strings=STOP_STRINGS) for x in batch]):
        assert not ending(each.tokens[:-1])
        assert each.finish_reason == ("stop" if ending(each.tokens) else "length")
        assert each.finish_reason == "stop" or len(each.tokens) == 4
        kinds |= {(end, len(each.tokens) == 4) for end in ending(each.tokens)}
    assert {(end, last) for end in (2, 3, "9") for last in (False, True)} <= kinds
    assert "a b" in {end for end, _ in kinds}


def test_a_request_stops_at_its_own_stop_strings_only(engine):
    whole = next(each for each in engine.generate(requests(8)) if len(each.tokens) > 8)
    request, tokenizer = requests(8)[int(whole.id)], tiny.tokenizer()
    stop = tokenizer.decode(whole.tokens[3:5])
    count = next(n for n in range(6) if stop in tokenizer.decode(whole.tokens[:n]))
    cut, uncut = engine.generate([replace(request, stop_strings=(stop,)), request])
    assert (cut.tokens, cut.finish_reason) == (whole.tokens[:count], "stop")
    assert uncut.tokens == whole.tokens and len(cut.logprobs) == count


def test_a_request_that_is_too_long_is_refused_and_the_engine_goes_on(engine):
    with pytest.raises(InputError, match="71 tokens and 186 new ones are more than the 256"):
        engine.generate(requests(1, 186))
    before = engine.progress(), engine.busy_s()
    assert engine.generate(requests(1))[0].tokens
    assert engine.progress() > before[0] and engine.busy_s() > before[1]


def test_an_update_replaces_the_weights_and_all_that_was_cached(engine, model):
    engine.generate(requests(2))
    other = model(seed=1)
    engine.load(other, version=7)
    assert_logprobs_of(other, completions := engine.generate(requests(2)))
    assert {each.version for each in completions} == {7}


@pytest.mark.skipif(not cpu_kernels.CAN_RUN, reason="needs AVX2")
@only_vllm
def test_vllm_decodes_with_our_own_kernels(engine, folder):
    before = engine.calls_of_vllms_attention()
    assert_logprobs_of(folder, engine.generate(requests(10)))
    assert engine.calls_of_vllms_attention() == before
    assert bool(engine.packed_addresses()) == (torch.backends.cpu.get_cpu_capability() != "AVX2")


@only_vllm
def test_vllm_forgets_a_request_however_it_ends(engine):
    stopped = [replace(each, stop_strings=STOP_STRINGS) for each in requests(8, 40)]
    assert "stop" in {each.finish_reason for each in engine.generate([FOUR_TOKENS, *stopped])}
    assert engine.requests_in_vllm() == 0
    engine.generate([FOUR_TOKENS, *requests(8, 150)], "pause")
    assert engine.requests_in_vllm() == 0


@only_vllm
def test_without_own_kernels_an_update_reuses_the_memory_of_packed_weights(folder, model):
    other = model(seed=1)
    with RemoteEngine("vllm", folder) as engine:
        engine.without_own_kernels()
        engine.load(folder)
        before = engine.packed_addresses()
        engine.load(other)
        assert before and engine.packed_addresses() == before
        assert_logprobs_of(other, engine.generate(requests(2)))


def test_nothing_depends_on_memory_that_sleep_gives_up(engine, folder):
    before = engine.generate(requests(3))
    engine.generate([FOUR_TOKENS, *requests(8, 100, seed=5)], "sleep")
    engine.poison()
    engine.wake_weights()
    engine.load(folder)
    engine.wake_cache()
    assert engine.generate(requests(3)) == before


@pytest.mark.parametrize(
    ("drop", "add", "message"),
    [
        ("model.norm.weight", None, "model.norm"),
        ("model.layers.1.self_attn.k_proj.weight", None, r"layers.1.self_attn.\w+_proj"),
        ("model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.side_proj.weight", "side_proj"),
        (None, "model.surplus.weight", "surplus"),
    ],
)
def test_a_missing_or_unknown_tensor_is_an_error(engine, folder, drop, add, message):
    tensors = load_file(f"{folder}/model.safetensors")
    moved = tensors.pop(drop, torch.zeros(4))
    with pytest.raises(WeightUpdateError, match=message):
        engine.load([*tensors.items(), *([(add, moved)] if add else [])])


def test_a_tensor_that_is_too_large_is_an_error(engine, folder):
    tensors, name = load_file(f"{folder}/model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    tensors[name] = tensors[name].repeat(2, 1)
    with pytest.raises(WeightUpdateError, match=name):
        engine.load(tensors.items())


def test_a_pause_returns_what_was_sampled_and_leaves_the_engine_ready_for_new_weights(
    engine, folder
):
    batch = [FOUR_TOKENS, *requests(40, 180)]
    whole, paused = engine.generate(batch), engine.generate(batch, "pause")
    assert [each.id for each in paused] == [each.id for each in batch]
    for each, unbroken in zip(paused, whole, strict=True):
        assert each.tokens == unbroken.tokens[: len(each.tokens)]
        assert each.finish_reason == (
            "abort" if each.tokens != unbroken.tokens else unbroken.finish_reason
        )
    partial = [each for each in paused if each.finish_reason == "abort" and each.tokens]
    assert partial
    assert_logprobs_of(folder, partial[:4])
    engine.load(folder)
    assert engine.generate(batch[:2])[1].tokens == whole[1].tokens


def test_a_request_waits_through_a_pause(engine):
    waited, completion = engine.held_back(*requests(1))
    engine.clear_cache()  # A prompt that is found in the cache may be rounded differently.
    assert waited and [completion] == engine.generate(requests(1))


def test_more_prompt_tokens_than_one_pass_takes(engine, folder):
    prompts = [[tiny.BOS, *(6 + (i + n * n) % 23 for i in range(190))] for n in range(1, 12)]
    prompts += [prompt[:1] + prompt[:0:-1] for prompt in prompts]
    completions = engine.generate([Request(str(n), p, 2, n) for n, p in enumerate(prompts)])
    for prompt, completion in zip(prompts[::5], completions[::5], strict=True):
        assert_logprobs_of(folder, [completion], prompt)
