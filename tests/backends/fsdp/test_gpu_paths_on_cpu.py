"""As much of the GPU's code as a CPU can run."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.attention.varlen
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.backends import selection
from hybridrl.backends.fsdp.model import ShardedModel
from hybridrl.backends.fsdp.recurrent import RecurrentLayers
from hybridrl.backends.fsdp.routing import RoutingReplay
from hybridrl.backends.hf.family import Packing
from hybridrl.backends.hf.meta_model import ModelSource, build_meta_model
from hybridrl.backends.trainer import RuntimeConfig
from hybridrl.backends.training import attention, packing
from hybridrl.backends.training.head import OutputHead
from hybridrl.core.config.algorithm import AlgorithmSettings
from hybridrl.core.layout import ParallelDims
from tests import published, ranks, reference
from tests.backends.fsdp.cases import (
    assert_same_steps,
    batch_of,
    expected_weights,
    float64_steps,
    make_rows,
    make_trainer,
    make_trees,
    packs,
    update,
    weights_of,
)
from tests.backends.fsdp.more_families import ALL_FAMILIES


def flash_semantics(query, key, value, cu_seqlens_q, cu_seqlens_k, causal, scale, window, cap=0):
    """FlashAttention's documented behaviour: masks are aligned to the bottom right."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    left, right = window[0], 0 if causal else window[1]
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    outputs, totals = [], []
    spans = (itertools.pairwise(each.tolist()) for each in (cu_seqlens_q, cu_seqlens_k))
    for (a, b), (c, d) in zip(*spans, strict=True):
        ahead = torch.arange(d - c) - torch.arange(b - a)[:, None] - ((d - c) - (b - a))
        seen = ((ahead <= right) | (right < 0)) & ((-ahead <= left) | (left < 0))
        scores = torch.einsum("qhd,khd->hqk", query[a:b], key[c:d]) * scale
        scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(~seen, -torch.inf)
        totals.append(scores.logsumexp(-1))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[c:d]))
    return torch.cat(outputs), torch.cat(totals, 1)


def register_cpu_kernels():
    def forward(q, k, v, cu_q, cu_k, max_q, max_k, causal=False, scale=None, window=None, *_):
        assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        assert q.shape[-1] == v.shape[-1]
        found = flash_semantics(q, k, v, cu_q, cu_k, causal, scale, window)
        return *found, torch.zeros(2, dtype=torch.uint64)

    def backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, causal, rng, scale, window):
        # Autograd is switched off below an operator, and a new thread has it on again.
        def gradients():
            inputs = [each.detach().requires_grad_() for each in (q, k, v)]
            output, own = flash_semantics(*inputs, cu_q, cu_k, causal, scale, window)
            # The kernel takes P = exp(S - lse) and dS = P (dP - sum(grad out)) as it is given them.
            mass = (own - lse).exp().T[..., None]
            return torch.autograd.grad((output - out) * mass, inputs, grad)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(gradients).result()

    torch.nn.attention.varlen._varlen_attn.register_kernel("cpu")(forward)
    torch.nn.attention.varlen._varlen_attn_backward.register_kernel("cpu")(backward)

    def flash(q, k, v, cu_q, cu_k, max_q, max_k, *, softmax_scale, causal, window_size, softcap):
        return flash_semantics(q, k, v, cu_q, cu_k, causal, softmax_scale, window_size, softcap)[0]

    sys.modules["flash_attn"] = SimpleNamespace(flash_attn_varlen_func=flash)


def step_with(folder, kernel):
    trainer = make_trainer(folder)  # First, or transformers would find the stand-in flash_attn.
    register_cpu_kernels()
    selection.attention_kernel_for = lambda *_: kernel
    attention.blockwise_kernel = None
    trainer = make_trainer(folder)
    assert packs(trainer)
    update(trainer, make_rows() + make_trees(), lr=0.5)
    return weights_of(trainer)


@pytest.mark.parametrize("kernel", [attention.varlen_kernel, attention.flash_kernel])
@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_the_gpu_attention_calls_give_the_float64_gradient(kernel, family, tiny_model, tmp_path):
    (weights,) = ranks.on_ranks(1, step_with, tiny_model(family), kernel)
    reference.assert_same_change(
        *expected_weights(tiny_model(family), make_rows() + make_trees(), 0.5, tmp_path), weights
    )


@pytest.mark.parametrize("family", ["gpt-oss", "Gemma 2", "DeepSeek-V3"])
def test_sinks_soft_caps_and_latent_attention_take_flash_kernels(family, tmp_path):
    folder = published.save_model(tmp_path / "model", ALL_FAMILIES[family])
    (weights,) = ranks.on_ranks(1, step_with, folder, attention.flash_kernel)
    rows = make_rows() + make_trees()
    assert_same_steps(*float64_steps(folder, 1, tmp_path, rows, lr=0.5), weights)


class WithoutDeviceGuards(TorchFunctionMode):
    """These two methods ask a CPU build for a CUDA device guard, which it lacks."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.contiguous:
            return args[0].clone(memory_format=torch.contiguous_format)
        if function is torch.Tensor.__getitem__:
            shape = torch.empty(args[0].shape, device="meta")[args[1]].shape
            return args[0].new_empty(shape)
        return function(*args, **(kwargs or {}))


def forward_on_fake_cuda(folder, kernel):
    """Fake tensors raise on mixed devices, and on any read of a value by the host."""
    cuda, fields = (
        torch.device("cuda", 0),
        ("advantages", "loss_weight", "logprobs", "reference_logprobs"),
    )
    batch = batch_of(make_rows() + make_trees())
    batch = batch.with_tokens(**dict.fromkeys(fields, batch["w"]))
    source = ModelSource(folder)
    model = build_meta_model(source, torch.bfloat16)
    model.config._attn_implementation = attention.IMPLEMENTATION
    sharded = ShardedModel.__new__(ShardedModel)
    vars(sharded).update(
        source=source, module=model, root=lambda compute: compute(), _kernel=kernel
    )
    sharded._decoder, sharded._recurrent = model.model, RecurrentLayers(model.model.layers)
    sharded.config, sharded.packing = RuntimeConfig(cuda, torch.bfloat16), Packing.SHARED_PREFIXES
    sharded.mesh, sharded.routing = SimpleNamespace(layout=ParallelDims()), RoutingReplay()
    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def to_fake(tensor, device=cuda):
        with fake:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: to_fake(t) for name, t in tensors.items() if t is not None})
    packing.to_device = to_fake
    packer = packing.Packer(
        batch, {"input_ids": batch["tokens"]}, sharded.packing, 999, "row", fields
    )
    packed = packer.pack(range(len(batch)), cuda)
    settings = AlgorithmSettings(name="gspo", kl_coef=0.1, correction_level="sequence")
    with fake, WithoutDeviceGuards(), torch.no_grad():
        output = sharded.forward(packed, OutputHead(tokens_per_chunk=16))
        loss, statistics = Algorithm(settings, 8).objective(output, packed)
    return {each.device.type for each in (loss, *statistics.values())}


@pytest.mark.parametrize("kernel", [attention.varlen_kernel, attention.sdpa_kernel])
def test_a_forward_pass_stays_on_the_gpu_and_never_waits_for_it(kernel, tiny_model):
    assert ranks.start(forward_on_fake_cuda, tiny_model("mistral"), kernel)() == {"cuda"}


@pytest.mark.parametrize(
    ("capability", "dtype", "has_flash", "kernel"),
    [
        ((9, 0), torch.bfloat16, True, attention.flash_kernel),
        ((8, 0), torch.bfloat16, False, attention.varlen_kernel),
        ((7, 5), torch.float16, True, attention.sdpa_kernel),
        ((9, 0), torch.float32, True, attention.sdpa_kernel),
    ],
)
def test_each_gpu_gets_a_kernel_that_it_can_run(capability, dtype, has_flash, kernel, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(selection, "flash_attn_error", lambda: None if has_flash else "absent")
    assert selection.attention_kernel_for(torch.device("cuda"), dtype) is kernel


def choices_with_flash_attention_3():
    """PyTorch asks only that the package declares its two operators."""
    sys.modules["flash_attn_interface"] = SimpleNamespace(__spec__=None)
    for name in ("fwd", "bwd"):
        torch.library.define(f"flash_attn_3::{name}", "(Tensor q) -> Tensor")
    selection.flash_attn_error = attention.flash_attn_error = lambda: None
    found = []
    for major in (8, 10, 9):
        torch.cuda.get_device_capability = lambda _, major=major: (major, 0)
        kernel = selection.attention_kernel_for(torch.device("cuda"), torch.bfloat16)
        found.append((kernel.__name__, torch.nn.attention.current_flash_attention_impl()))
    return found, attention._kernel_for(kernel, 128, 30.0, None).func.__name__


def test_hopper_alone_takes_flash_attention_3_and_soft_caps_stay_with_flash_attn():
    found, with_soft_caps = ranks.start(choices_with_flash_attention_3)()
    assert found == [("flash_kernel", None), ("flash_kernel", None), ("varlen_kernel", "FA3")]
    assert with_soft_caps == "flash_kernel"
