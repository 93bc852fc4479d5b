"""The paths that differ on a GPU. They need only PyTorch, transformers and pytest:

    python -m pytest tests/gpu

Those that can also run on a CPU do, so that the tests themselves are known to work.
"""

import importlib.util

import pytest
import torch

from hybridrl import backend
from hybridrl.generation.engine import Request
from hybridrl.resharding.receiver import receiving
from hybridrl.sampling import Distribution
from hybridrl.training import attention
from hybridrl.training.packing import Row, pack
from hybridrl.training.trainer import Optimization
from tests import ranks, reference
from tests.generation.remote import RemoteEngine
from tests.resharding.links import awkward_tensors, sent
from tests.training.cases import (
    TEMPERATURE,
    expected_weights,
    make_rows,
    make_trainer,
    objective,
    weights_of,
)

CUDA = torch.device("cuda", 0)
on_each_device = pytest.mark.parametrize(
    "device", [torch.device("cpu"), pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str
)


def in_a_process_group(device, function, *arguments):
    collectives = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    return ranks.on_ranks(1, function, *arguments, backend=collectives)[0]


def receive(endpoint, device):
    with receiving(endpoint, device) as tensors:
        return {name: tensor.cpu() for name, tensor in tensors}


@on_each_device
def test_buckets_cross_to_another_process_and_are_given_back(device):
    tensors = awkward_tensors(device)
    held = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    for _ in range(2):
        received = sent(
            tensors.items(),
            lambda endpoint: ranks.start(receive, endpoint, device)(),
            backend.transport_for(device),
            device=device,
        )
        torch.testing.assert_close(received, awkward_tensors(), rtol=0, atol=0)
    assert device.type == "cpu" or torch.cuda.memory_allocated() == held


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("name", ["sdpa_kernel", "varlen_kernel", "flash_kernel"])
def test_an_attention_kernel_agrees_with_float64(name, window):
    if name == "flash_kernel" and not importlib.util.find_spec("flash_attn"):
        pytest.skip("needs flash-attn")
    if name != "sdpa_kernel" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or later")
    results = []
    for device, dtype, kernel in (
        (torch.device("cpu"), torch.float64, attention.sdpa_kernel),
        (CUDA, torch.float16, getattr(attention, name)),
    ):
        segments = pack(make_rows(), True, device).segments
        torch.manual_seed(0)
        queries, keys = sum(segments.query_lengths), sum(segments.key_lengths)
        shapes = (queries, 4, 32), (keys, 2, 32), (keys, 2, 32)
        inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
        output = kernel(*inputs, attention.PackedAttention(segments, kernel), 0.2, window)
        gradients = torch.autograd.grad(output, inputs, torch.randn(shapes[0]).to(output))
        results.append([each.cpu().double() for each in (output, *gradients)])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


def step(folder, device, dtype):
    kernel = backend.attention_kernel_for(device, dtype)
    trainer = make_trainer(folder, device=device, dtype=dtype, kernel=kernel, checkpointed_layers=1)
    assert trainer.model.packs
    trainer.update(make_rows(), objective, lr=0.5)
    return weights_of(trainer)


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 0.02), (torch.bfloat16, 0.1)]
)
def test_a_step_agrees_with_float64(device, dtype, tolerance, tiny_model, tmp_path):
    folder = tiny_model("mistral")
    weights = in_a_process_group(device, step, folder, device, dtype)
    start, expected = expected_weights(folder, make_rows(), 0.5, tmp_path)
    reference.assert_same_change(start, expected, weights, tolerance)


def memory_around_offload(folder):
    trainer = make_trainer(folder, Optimization("adamw"), device=CUDA)
    trainer.update(make_rows(), objective, lr=1e-2)
    before, held = weights_of(trainer), torch.cuda.memory_allocated()
    trainer.model.offloader.offload()
    trainer.offloader.offload()
    freed = held - torch.cuda.memory_allocated()
    trainer.model.offloader.onload()
    torch.testing.assert_close(weights_of(trainer), before, rtol=0, atol=0)
    return freed / sum(tensor.nbytes for tensor in before.values())


@pytest.mark.gpu
def test_offload_gives_back_the_weights_and_both_moments(tiny_model):
    assert in_a_process_group(CUDA, memory_around_offload, tiny_model()) >= 3


def learn_to_say_c(folder, device, engine):
    dtype = torch.bfloat16
    kernel = backend.attention_kernel_for(device, dtype)
    optimization = Optimization("adamw", offload=True)
    trainer = make_trainer(folder, optimization, device=device, dtype=dtype, kernel=kernel)
    prompt, shares, gaps = [1, 4, 9, 5], [], []
    for number in range(12):
        engine.sleep()
        engine.wake_weights()
        trainer.model.offloader.offload()
        engine.load(trainer.model.checkpoint_tensors(dtype))
        engine.wake_cache()
        draws = Distribution(TEMPERATURE)
        drawn = engine.generate(
            [Request(str(i), prompt, 1, 64 * number + i, draws) for i in range(64)]
        )
        right = torch.tensor([float(each.tokens == [8]) for each in drawn])
        rows = [
            Row(torch.tensor(prompt + each.tokens), torch.arange(5) == 4, {"w": weight.expand(5)})
            for each, weight in zip(drawn, right.mean() - right, strict=True)
        ]
        sampler = torch.tensor([each.logprobs[0] for each in drawn])
        gaps.append(float((trainer.model.score(rows).values - sampler).abs().mean()))
        shares.append(float(right.mean()))
        trainer.update(rows, lambda s, p: ((s.values * p.fields["w"]).sum(), {}), lr=3e-3)
    return shares, gaps


@on_each_device
def test_a_short_bfloat16_run_learns_with_the_engine_in_another_process(device, tiny_model):
    with RemoteEngine("transformers", tiny_model(), device, torch.bfloat16) as engine:
        shares, gaps = in_a_process_group(device, learn_to_say_c, tiny_model(), device, engine)
    assert shares[0] < 0.3 and shares[-1] > 0.9
    assert max(gaps) < 0.05
