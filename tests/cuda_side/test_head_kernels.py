"""The output head's Triton kernels: run by Triton's interpreter, and compiled for three GPUs."""

import os

import pytest
import torch

from tests.cuda_side.cards import needs_cuda_build, process

pytestmark = needs_cuda_build


def set_variable(name, value):
    os.environ[name] = value


@pytest.fixture(scope="module")
def interpreter():
    with process(set_variable, "TRITON_INTERPRET", "1") as started:
        yield lambda *call: started.submit(*call).result(timeout=600)


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    with process(set_variable, "TRITON_CACHE_DIR", cache) as started:
        yield lambda *call: started.submit(*call).result(timeout=600)


def both_passes(logits, targets, temperature, terms, cap):
    from hybridrl.backends.training import head_kernels

    found = torch.cat(head_kernels.summarise(logits, targets, temperature, cap), 1)
    return found, head_kernels.differentiate(logits.clone(), targets, temperature, terms, cap)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("width", "temperature", "cap"), [(7, 1.0, 0), (2048, 1.3, 0), (5000, 0.6, 0), (3000, 0.8, 5.0)]
)
def test_a_slice_of_the_vocabulary_matches_float64_autograd(
    interpreter, dtype, width, temperature, cap
):
    torch.manual_seed(0)
    logits, part = (torch.randn(6, width + 20) * 3).to(dtype), slice(10, width + 10)
    logits[1, width + 9] = 25  # The largest comes last, so all earlier sums are scaled down.
    logits[2] -= 40
    targets = torch.tensor([10, width + 9, 13, 9, width + 10, 15])  # Two lie outside the slice.
    exact = logits.double().requires_grad_()
    scaled, weights = exact / temperature, torch.randn(6, 2).double()
    scaled = cap * (scaled / cap).tanh() if cap else scaled
    whole = torch.distributions.Categorical(logits=scaled)
    (torch.stack([whole.log_prob(targets), whole.entropy()], 1) * weights).sum().backward()
    terms = torch.column_stack([scaled.logsumexp(1), whole.entropy(), weights]).detach().float()
    inside = (targets >= part.start) & (targets < part.stop)
    expected = [
        scaled[range(6), targets] * inside,
        scaled[:, part].logsumexp(1),
        torch.distributions.Categorical(logits=scaled[:, part]).entropy(),
    ]

    call = logits[:, part].contiguous(), targets - part.start, temperature, terms, cap
    found, gradient = interpreter(both_passes, *call)
    torch.testing.assert_close(found, torch.stack(expected, 1).float(), rtol=1e-5, atol=1e-5)
    rounding = max(1e-4, torch.finfo(dtype).eps)
    assert gradient.dtype == dtype
    torch.testing.assert_close(gradient.double(), exact.grad[:, part], rtol=rounding, atol=1e-5)


def gradient_at_candidates(hidden, weight, candidates, slopes):
    from hybridrl.backends.training import head_kernels
    from hybridrl.backends.training.head import OutputHead

    head = OutputHead(tokens_per_chunk=2, kernels=head_kernels, soft_cap=9.0)
    output = head(hidden, weight.requires_grad_(), None, candidates[:, 0], candidates[:, 1:])
    scores = torch.column_stack([output.logprobs, output.candidate_logprobs])
    return torch.autograd.grad(scores, weight, slopes)[0]


def test_further_ids_are_differentiated_around_the_kernels(interpreter):
    torch.manual_seed(0)
    hidden, weight, slopes = torch.randn(6, 8), torch.randn(100, 8), torch.randn(6, 4)
    candidates, exact = torch.randint(100, (6, 4)), weight.double().requires_grad_()
    dense = (9 * (hidden.double() @ exact.T / 9).tanh()).log_softmax(-1)
    (dense.gather(1, candidates) * slopes).sum().backward()
    found = interpreter(gradient_at_candidates, hidden, weight, candidates, slopes)
    torch.testing.assert_close(found.double(), exact.grad, rtol=1e-4, atol=1e-5)


def check_with_gradients_scaled_by(factor):
    from unittest import mock

    from hybridrl.backends.training import head_kernels

    sound = head_kernels.differentiate
    with mock.patch.object(head_kernels, "differentiate", lambda *call: sound(*call) * factor):
        head_kernels.check(torch.device("cpu"))


def test_the_check_before_a_run_passes_the_kernels_and_no_wrong_ones(interpreter):
    interpreter(check_with_gradients_scaled_by, 1.0)
    with pytest.raises(AssertionError, match="not close"):
        interpreter(check_with_gradients_scaled_by, 1.01)


def compiled(name, logits_type, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from hybridrl.backends.training import head_kernels

    kernel = getattr(head_kernels, name)
    types = [f"*{logits_type}", "*i64", "*fp32", "fp32", "i32", "constexpr", "constexpr"]
    signature = dict(zip(kernel.arg_names, types, strict=True))
    constants = {"BLOCK": head_kernels._BLOCK, "CAP": 30.0 if logits_type == "bf16" else 0.0}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    code = triton.compile(source, GPUTarget("cuda", capability, 32)).asm
    return code["ptx"], code["cubin"]


@pytest.mark.parametrize("name", ["_summarise", "_differentiate"])
@pytest.mark.parametrize(
    ("capability", "logits_type"),
    [(75, "fp16"), (75, "fp32"), (90, "bf16"), (90, "fp16"), (90, "fp32"), (100, "bf16")],
)
def test_a_kernel_compiles_to_machine_code(compiler, name, capability, logits_type):
    ptx, cubin = compiler(compiled, name, logits_type, capability)
    assert f".target sm_{capability}" in ptx and f".entry {name}" in ptx
    assert cubin.startswith(b"\x7fELF")
