"""The attention, norm and matmuls that a CPU runs, against float64 formulas."""

import pytest
import torch
from torch.nn.functional import linear
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

from hybridrl.backends.hf.family import Packing
from hybridrl.backends.training import attention, matmul
from hybridrl.backends.training.norms import fuse_norms
from tests.backends.fsdp.cases import CPU, make_rows, make_trees, packer_of

TOLERANCES = [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)]


def with_gradients(function, inputs):
    """Return the output and its inputs' gradients, and the bytes saved for the backward pass."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = function()
    slopes = torch.arange(output.numel()).sin().view(output.shape).to(output.dtype)
    return [output, *torch.autograd.grad(output, inputs, slopes)], sum(saved.values())


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def dense_attention(q, k, v, segments, window):
    """Each token sees itself and its ancestors, which are found by following the parents."""
    before = torch.arange(len(q)) - 1
    before[segments.cu_seqlens_q[:-1].long()] = torch.tensor(segments.parents)
    sees = torch.zeros(len(q), len(q), dtype=torch.bool)
    for token in range(len(q)):
        place = token
        while place >= 0 and sees[token].sum() < (window or len(q)):
            sees[token, place], place = True, int(before[place])
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k).mul(0.3).masked_fill(~sees, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES, ids=str)
@pytest.mark.parametrize("packing", [Packing.PACKED, Packing.SHARED_PREFIXES])
@pytest.mark.parametrize(("window", "threads"), [(None, 1), (None, 3), (12, 3)])
def test_attention_in_blocks_is_exact_and_copies_no_keys(
    window, threads, packing, dtype, tolerance, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    packer = packer_of(make_rows() + make_trees(), packing)
    segments = packer.pack([x for size in packer.sizes for x in size.rows], CPU).segments
    torch.manual_seed(0)
    tokens = sum(segments.query_lengths)
    inputs = [torch.randn(tokens, heads, 16).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    exact = [each.double() for each in inputs]

    def attend():
        state = attention.PackedAttention(segments, attention.sdpa_kernel)
        options = {"packed_attention": state, "scaling": 0.3, "sliding_window": window}
        heads_first = (each.transpose(0, 1)[None] for each in inputs)
        return attention.attend(None, *heads_first, None, **options)[0][0]

    found, saved_bytes = with_gradients(attend, inputs)
    expected, _ = with_gradients(lambda: dense_attention(*exact, segments, window), exact)
    assert_near(found, expected, tolerance)
    assert saved_bytes == sum(each.nbytes for each in found) + tokens * 4 * 4


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES, ids=str)
def test_a_fused_norm_is_exact_and_saves_only_its_input(dtype, tolerance):
    torch.manual_seed(0)
    norm = Qwen3RMSNorm(32, eps=0.1).to(dtype)
    torch.nn.init.normal_(norm.weight)
    x = torch.randn(1, 9, 4, 32).to(dtype).requires_grad_()
    fuse_norms(norm)
    found, saved_bytes = with_gradients(lambda: norm(x), [x, norm.weight])
    y, weight = x.double(), norm.weight.double()
    expected, _ = with_gradients(
        lambda: weight * y / (y.square().mean(-1, keepdim=True) + 0.1).sqrt(), [y, weight]
    )
    assert_near(found, expected, tolerance)
    assert saved_bytes == x.nbytes + norm.weight.nbytes + 9 * 4 * 4


@pytest.mark.parametrize("kind", [Gemma2RMSNorm, Olmo2RMSNorm, torch.nn.LayerNorm])
def test_a_norm_with_other_code_is_left_alone(kind):
    fuse_norms(norm := kind(8))
    assert "forward" not in vars(norm)


@pytest.fixture
def onednn_calls(monkeypatch):
    """Take oneDNN's path on any processor and at any size."""
    calls, product = [], matmul._product
    monkeypatch.setattr(matmul, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(matmul, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(matmul, "_PIECE", 8)
    monkeypatch.setattr(matmul, "_product", lambda *x: calls.append(1) or product(*x))
    return calls


@pytest.mark.parametrize(("bias", "frozen"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("rows", [(1, 19), (19,), (3, 1)], ids=str)
def test_a_linear_layer_through_onednn_is_exact_and_saves_no_more(rows, bias, frozen, onednn_calls):
    torch.manual_seed(0)
    layer = torch.nn.Linear(12, 20, bias).requires_grad_(not frozen)
    x = torch.randn(*rows, 24)[..., ::2].requires_grad_()
    inputs = [x, *(each for each in layer.parameters() if each.requires_grad)]
    exact = [each.double() for each in (x, *layer.parameters())]
    expected, _ = with_gradients(lambda: linear(*exact) * 2, exact[: len(inputs)])
    matmul.speed_up_linears(layer)
    found, saved_bytes = with_gradients(lambda: layer(x).mul_(2), inputs)  # OLMo clips in place.
    assert_near(found, expected, 1e-6)
    assert len(onednn_calls) == 3 - frozen
    assert saved_bytes == layer.weight.nbytes + (0 if frozen else x.untyped_storage().nbytes())


@pytest.mark.parametrize(("rows", "columns"), [(5, 21), (21, 5), (1, 1)])
def test_a_product_through_onednn_fills_all_of_its_place(rows, columns, onednn_calls):
    torch.manual_seed(0)
    left, right = torch.randn(7, rows).T, torch.randn(7, columns)
    for each in (right, right.T.contiguous().T):
        out = torch.full((rows, columns), torch.nan)
        assert matmul.matmul(left, each, out) is out
        assert_near([out, matmul.matmul(left, each)], [left.double() @ each.double()] * 2, 1e-6)
    onednn_calls.clear()
    assert matmul.matmul(left.double(), right.double()).dtype == torch.float64 and not onednn_calls
