"""The paths that differ on a GPU. They need only PyTorch, transformers and pytest:

    python -m pytest tests/gpu

The quick ones also run on a CPU, so that the tests themselves are known to work. With --rehearse,
all do that need no CUDA kernel or counter.
"""

import importlib.util
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from hybridrl.backends import selection
from hybridrl.backends.engine import Request
from hybridrl.backends.trainer import OptimizerConfig
from hybridrl.backends.training import attention, head
from hybridrl.backends.weight_sync.collective import Broadcast
from hybridrl.backends.weight_sync.protocol import WeightSender, receiving
from hybridrl.core.sampling import SamplingParams
from tests import published, ranks, reference
from tests.backends.engines.remote import RemoteEngine
from tests.backends.fsdp.cases import (
    TEMPERATURE,
    PlainObjective,
    Row,
    assert_same_steps,
    batch_of,
    expected_weights,
    float64_steps,
    logprobs_of,
    make_rows,
    make_trainer,
    make_trees,
    own_device,
    pack_all,
    packs,
    update,
    weights_of,
)
from tests.backends.weight_sync.links import awkward_tensors, sent
from tests.gpu.device import DEVICE, ON_GPU, in_a_process_group, needs_cuda, on_each_device


def skip_before_ampere():
    if not ON_GPU or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU, Ampere or later")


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
            selection.transport_for(device),
            device=device,
        )
        torch.testing.assert_close(received, awkward_tensors(), rtol=0, atol=0)
    assert device.type == "cpu" or torch.cuda.memory_allocated() == held


def broadcast_and_relay(path):
    device, transport = own_device(DEVICE.type), selection.transport_for(DEVICE)
    broadcast = Broadcast(dist.FileStore(path, 2), dist.get_rank(), 2, transport, device, 4096, 60)
    if dist.get_rank() == 0:
        return broadcast.send(awkward_tensors(device).items())
    sender = WeightSender(transport, device, 4096, 60)
    with ThreadPoolExecutor(1) as engine:
        received = engine.submit(receive, sender.endpoint, device)
        broadcast.relay(sender, lambda: True)
        return received.result()


@pytest.mark.gpu
def test_buckets_cross_nccl_to_a_dedicated_generator(tmp_path):
    _, received = ranks.on_ranks(2, broadcast_and_relay, str(tmp_path / "store"))
    torch.testing.assert_close(received, awkward_tensors(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [None, [(1, (1,))]], ids=["mixed", "one token"])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("name", ["sdpa_kernel", "varlen_kernel", "flash_kernel"])
def test_an_attention_kernel_agrees_with_float64(name, window, groups):
    if name == "flash_kernel" and not importlib.util.find_spec("flash_attn"):
        pytest.skip("needs flash-attn")
    if name != "sdpa_kernel":
        skip_before_ampere()
    results = []
    for device, dtype, kernel in (
        (torch.device("cpu"), torch.float64, attention.sdpa_kernel),
        (DEVICE, torch.float16, getattr(attention, name)),
    ):
        segments = pack_all(
            make_rows(groups) if groups else make_rows() + make_trees(), device
        ).segments
        torch.manual_seed(0)
        queries, keys = sum(segments.query_lengths), sum(segments.key_lengths)
        shapes = (queries, 4, 32), (keys, 2, 32), (keys, 2, 32)
        inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
        output = kernel(*inputs, attention.PackedAttention(segments, kernel), 0.2, window)
        gradients = torch.autograd.grad(output, inputs, torch.randn(shapes[0]).to(output))
        results.append([each.cpu().double() for each in (output, *gradients)])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize(
    ("dtype", "temperature", "chunk", "tolerance"),
    [
        (torch.float32, 0.7, 64, 1e-4),
        (torch.float32, 0.01, 200, 1e-3),
        (torch.bfloat16, 1.0, 7, 2e-2),
    ],
)
def test_the_head_agrees_with_float64(triton, dtype, temperature, chunk, tolerance):
    kernels = None
    if triton:
        pytest.importorskip("triton")
        skip_before_ampere()
        kernels = head.triton_kernels(DEVICE)
        assert kernels
    torch.manual_seed(0)
    size = 50_257
    shapes = (200, 8), (size, 8), (size,)
    inputs = [(torch.randn(shape) / 2).to(DEVICE, dtype).requires_grad_() for shape in shapes]
    targets, weights = (
        torch.randint(size, (200,), device=DEVICE),
        torch.randn(2, 200, device=DEVICE),
    )
    targets[0], targets[1] = 0, size - 1
    ours = torch.stack(
        head.OutputHead(SamplingParams(temperature), chunk, kernels)(*inputs, targets)[:2]
    )

    hidden, weight, bias = (each.double() for each in inputs)
    dense = ((hidden @ weight.T + bias) / temperature).log_softmax(-1)
    theirs = torch.stack([dense[range(200), targets], -(dense.exp() * dense).sum(-1)])
    results = [(*x, *torch.autograd.grad((x * weights).sum(), inputs)) for x in (ours, theirs)]
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


def step(folder, device, dtype):
    trainer = make_trainer(folder, device=device, dtype=dtype, recomputed_layers=1)
    assert packs(trainer)
    update(trainer, make_rows(), lr=0.5)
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


@on_each_device
@pytest.mark.parametrize("family", ["Qwen3.5", "Nemotron-H", "gpt-oss", "DeepSeek-V3", "Gemma 4"])
def test_each_kind_of_layer_agrees_with_float64_in_half_precision(device, family, tmp_path):
    """Every token visits every expert, so that rounding cannot reroute one."""
    folder = published.save_model(tmp_path / "model", family, num_experts_per_tok=4)
    weights = in_a_process_group(device, step, folder, device, torch.float16)
    assert_same_steps(*float64_steps(folder, 1, tmp_path, make_rows(), 0.5), weights, 0.1)


def compiled_step(folder, dtype):
    settings = {"tokens_per_microbatch": 64, "recomputed_layers": 1}
    trainer = make_trainer(folder, device=DEVICE, dtype=dtype, compile=True, **settings)
    update(trainer, make_rows(), lr=0.5)
    weights = weights_of(trainer)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance("fail_on_recompile"):
        update(trainer, make_rows([(21, (9, 3)), (33, (17, 2))]), lr=0.5)
    return weights


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_compiled_layers_agree_with_float64_and_serve_any_length(
    dtype, tolerance, tiny_model, tmp_path
):
    folder = tiny_model("mistral")
    weights = in_a_process_group(DEVICE, compiled_step, folder, dtype)
    start, expected = expected_weights(folder, make_rows(), 0.5, tmp_path)
    reference.assert_same_change(start, expected, weights, tolerance)


def waits_in_an_update(folder, token_limit):
    """The micro-batches of an update, and the times that the host waits for the GPU in it."""
    settings = {"dtype": torch.bfloat16, "tokens_per_microbatch": token_limit}
    trainer = make_trainer(folder, OptimizerConfig("adamw"), device=DEVICE, **settings)
    update(trainer, make_rows(), lr=1e-3)
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True, action="always") as caught:
        update(trainer, make_rows(), lr=1e-3, should_stop=lambda: False)
    waits = [(w.filename, w.lineno) for w in caught if "synchronizing" in str(w.message)]
    return len(trainer.microbatches(batch_of(make_rows()))[1]), waits


@pytest.mark.gpu
@needs_cuda
def test_the_host_never_waits_between_micro_batches(tiny_model):
    (few, waits), (many, more_waits) = (
        in_a_process_group(DEVICE, waits_in_an_update, tiny_model(), limit) for limit in (4096, 32)
    )
    assert few == 1 and many > 3
    assert 0 < len(waits) <= 3 and more_waits == waits  # For the statistics and the norm.


def memory_around_offload(folder):
    trainer = make_trainer(folder, OptimizerConfig("adamw"), device=DEVICE, offload="all")
    update(trainer, make_rows(), lr=1e-2)
    before, held = weights_of(trainer), torch.cuda.memory_allocated()
    trainer.offload()
    freed = held - torch.cuda.memory_allocated()
    trainer.model.offloader.onload()
    torch.testing.assert_close(weights_of(trainer), before, rtol=0, atol=0)
    return freed / sum(tensor.nbytes for tensor in before.values())


@pytest.mark.gpu
@needs_cuda
def test_offload_gives_back_the_weights_and_both_moments(tiny_model):
    assert in_a_process_group(DEVICE, memory_around_offload, tiny_model()) >= 3


def learn_to_say_c(folder, device, engine):
    dtype = torch.bfloat16
    optimization = OptimizerConfig("adamw")
    trainer = make_trainer(folder, optimization, device=device, dtype=dtype, offload="all")
    prompt, shares, gaps = [1, 4, 9, 5], [], []
    for number in range(12):
        engine.sleep()
        engine.wake_weights()
        trainer.offload()
        engine.load(trainer.weights(dtype))
        engine.wake_cache()
        draws = SamplingParams(TEMPERATURE)
        drawn = engine.generate(
            [Request(str(i), prompt, 1, 64 * number + i, draws) for i in range(64)]
        )
        right = torch.tensor([float(each.tokens == [8]) for each in drawn])
        rows = [
            Row(torch.tensor(prompt + each.tokens), torch.arange(5) == 4, weight.expand(5))
            for each, weight in zip(drawn, right.mean() - right, strict=True)
        ]
        sampler = torch.tensor([each.logprobs[0] for each in drawn])
        gaps.append(float((logprobs_of(trainer, rows) - sampler).abs().mean()))
        shares.append(float(right.mean()))
        objective = PlainObjective(lambda out, batch: (out.logprobs @ batch.fields["w"], {}))
        update(trainer, rows, objective, lr=3e-3)
    return shares, gaps


@on_each_device
def test_a_short_bfloat16_run_learns_with_the_engine_in_another_process(device, tiny_model):
    with RemoteEngine("transformers", tiny_model(), device, torch.bfloat16) as engine:
        shares, gaps = in_a_process_group(device, learn_to_say_c, tiny_model(), device, engine)
    assert shares[0] < 0.3 and shares[-1] > 0.9
    assert max(gaps) < 0.05
