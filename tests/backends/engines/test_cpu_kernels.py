"""The CPU's own kernels, against formulas in float64."""

import itertools
import logging

import pytest
import torch

from hybridrl.backends.vllm import cpu_kernels
from hybridrl.backends.vllm.cpu_kernels import BLOCK_TOKENS
from hybridrl.core.units import ceil_div

pytestmark = pytest.mark.skipif(not cpu_kernels.CAN_RUN, reason="needs AVX2")


@pytest.fixture(scope="module")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def kernels(request, cache_folder, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)
    return cpu_kernels.load(cache_folder)


def assert_near(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize(("features", "depth"), [(1, 2), (7, 10), (96, 64), (331, 134)])
def test_a_linear_layer_of_any_shape(kernels, features, depth):
    weight, bias = torch.randn(features, depth) / depth**0.5, torch.randn(features)
    for tokens in (0, 1, 8, 9, 16, 29, 64, 137):
        x = torch.randn(tokens, 2, depth)[:, :1]
        expected = x.double() @ weight.double().T
        assert_near(kernels.linear(x, weight, None), expected)
        assert_near(kernels.linear(x, weight, bias), expected + bias)


def test_a_row_does_not_depend_on_its_company(kernels):
    x, weight = torch.randn(70, 64), torch.randn(50, 64)
    alone = torch.cat([kernels.linear(row[None], weight, None) for row in x])
    assert torch.equal(kernels.linear(x, weight, None), alone)


def test_a_linear_layer_refuses_what_it_would_misread(kernels):
    for x in (torch.ones(2, 6), torch.ones(2, 8, dtype=torch.bfloat16)):
        with pytest.raises(ValueError, match="8 inputs"):
            kernels.linear(x, torch.ones(4, 8), None)


@pytest.mark.parametrize("width", [3, 64, 77])
def test_the_gated_activation_also_of_huge_gates(kernels, width):
    gate, up = 4 * torch.randn(2, 5, width), torch.randn(2, 5, width)
    gate[0, 0, :3] = torch.tensor([-1e4, 0, 1e4])
    x, expected = torch.cat([gate, up], -1), gate.double() * gate.double().sigmoid() * up
    torch.testing.assert_close(kernels.silu_and_mul(x).double(), expected, rtol=5e-7, atol=0)
    torch.testing.assert_close(kernels.silu_and_mul(x.double()), expected)


def paged(keys, values):
    """Lay sequences of [tokens, heads, size] out as vLLM does, with NaN where no token is."""
    counts, (_, heads, size) = [ceil_div(len(k), BLOCK_TOKENS) for k in keys], keys[0].shape
    cache = torch.full((sum(counts), heads, 2, BLOCK_TOKENS * size), torch.nan)
    tables = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    for table, k, v in zip(tables, keys, values, strict=True):
        for place in range(len(k)):
            block, slot = cache[table[place // BLOCK_TOKENS]], place % BLOCK_TOKENS
            block[:, 0, slot::BLOCK_TOKENS] = k[place]
            block[:, 1, slot * size : (slot + 1) * size] = v[place]
    tables = torch.nn.utils.rnn.pad_sequence(tables, batch_first=True)
    return cache.view(-1, heads, BLOCK_TOKENS, 2 * size), tables


@pytest.mark.parametrize("window", [-1, 5, 36])
@pytest.mark.parametrize(("group", "size"), [(1, 32), (3, 64), (5, 96), (7, 32)])
def test_attention_over_prompts_and_single_tokens_in_one_batch(kernels, group, size, window):
    lengths, new = [1, 32, 33, 70, 45, 100, 9], [1, 1, 1, 70, 13, 1, 2]
    keys, values = ([torch.randn(n, 2, size) for n in lengths] for _ in range(2))
    query = torch.randn(sum(new), 2 * group + 4, size)[:, : 2 * group]  # As it lies beside k and v.
    cache, tables = paged(keys, values)
    starts = torch.tensor([0, *itertools.accumulate(new)], dtype=torch.int32)
    out = torch.full(query.shape, torch.nan)
    kernels.attention(query, cache, out, starts, torch.tensor(lengths).int(), tables, window, 0.2)
    for found, q, k, v in zip(out.split(new), query.split(new), keys, values, strict=True):
        k, v = (each.double().repeat_interleave(group, 1) for each in (k, v))
        back = torch.arange(len(k))[-len(q) :, None] - torch.arange(len(k))
        hidden = (back < 0) | (back >= (window if window > 0 else len(k)))
        scores = 0.2 * torch.einsum("qhd,khd->hqk", q.double(), k).masked_fill(hidden, -torch.inf)
        assert_near(found, torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))


@pytest.mark.parametrize("words", [3, 128, 1003])
def test_a_number_draws_the_word_whose_share_of_the_probability_it_falls_in(kernels, words):
    logits = 3 * torch.randn(words) + 100
    logits[::2] = -torch.inf  # As top-p leaves them, among them the first word.
    expected = logits.double().log_softmax(-1)
    shares = expected.exp()
    likely, possible = (shares > 1e-5).nonzero()[:, 0], shares.nonzero()[:, 0]
    ends = torch.tensor([0, 1 - 2**-53], dtype=torch.double)
    uniform = torch.cat([(shares.cumsum(0) - shares / 2)[likely], ends])
    drawn, logprobs = kernels.sample(logits.repeat(len(uniform), 1), uniform)
    assert drawn[:-1].tolist() == [*likely.tolist(), possible[0]] and drawn[-1] in possible
    assert_near(logprobs, expected.expand_as(logprobs))


def test_logits_that_are_not_numbers_give_such_log_probabilities(kernels):
    logits = torch.randn(2, 300)
    logits[0], logits[1, 170] = torch.nan, torch.nan
    drawn, logprobs = kernels.sample(logits, torch.full((2,), 0.5, dtype=torch.double))
    assert logprobs.isnan().all() and drawn.min() >= 0 and drawn.max() < 300


def test_a_compiler_is_needed_once_for_each_source(cache_folder, tmp_path, monkeypatch, caplog):
    assert cpu_kernels.load(cache_folder)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cpu_kernels.load(cache_folder)
    (edited := tmp_path / "edited.cpp").write_text(cpu_kernels._SOURCE.read_text() + "\n")
    monkeypatch.setattr(cpu_kernels, "_SOURCE", edited)
    with caplog.at_level(logging.WARNING):
        assert cpu_kernels.load(cache_folder) is None
    assert "g++" in caplog.text
