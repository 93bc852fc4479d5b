"""What is particular to the FSDP trainer. test_trainers.py checks the protocol."""

import pytest
import torch
from torch.profiler import profile

from hybridrl.backends.hf import files, meta_model
from hybridrl.backends.hf.lora import Lora
from hybridrl.backends.trainer import OptimizerConfig
from hybridrl.backends.training.head import OutputHead
from hybridrl.backends.training.mesh import local
from hybridrl.backends.training.offload import Offloader
from hybridrl.core.sampling import SamplingParams
from tests import reference
from tests.backends.fsdp.cases import (
    expected_weights,
    logprobs_of,
    make_rows,
    make_trainer,
    update,
    weights_of,
)
from tests.ranks import on_ranks


def test_packed_neighbours_do_not_see_each_other(world, tiny_model):
    trainer = make_trainer(tiny_model())
    first, second = make_rows([(5, (9,)), (4, (6,))])
    changed = first._replace(tokens=first.tokens.flip(0))
    alone = logprobs_of(trainer, [second])
    for neighbour in (first, changed):
        torch.testing.assert_close(logprobs_of(trainer, [neighbour, second])[9:], alone)


def rows_read(folder):
    read = []

    class Counting:
        def __init__(self, lazy):
            self.lazy, self.get_shape = lazy, lazy.get_shape

        def __getitem__(self, rows):
            read.append(self.lazy[rows].numel())
            return self.lazy[rows]

    meta_model.lazy_weights = lambda at: ((n, Counting(t)) for n, t in files.lazy_weights(at))
    total = sum(p.numel() for p in make_trainer(folder).optimizer.parameters.values())
    return sum(read) / total


def test_each_rank_reads_only_its_shard(tiny_model):
    assert on_ranks(2, rows_read, tiny_model()) == [0.5, 0.5]


def test_offload_frees_memory_and_changes_nothing(world, tiny_model, monkeypatch):
    def train(offload):
        trainer = make_trainer(tiny_model(), OptimizerConfig("adamw"), offload=offload)
        for _ in range(3):
            update(trainer, make_rows(), lr=1e-2)
            trainer.offload()
        return trainer

    expected, freed = weights_of(train("none")), train("all")
    moments = [state["exp_avg"] for state in freed.optimizer.inner.state.values()]
    tensors = [*freed.optimizer.parameters.values(), *moments]
    assert sum(local(each).untyped_storage().nbytes() for each in tensors) == 0
    torch.testing.assert_close(weights_of(freed), expected, rtol=0, atol=0)
    # All bits set is a NaN, so any use of memory that was given up shows.
    monkeypatch.setattr(Offloader, "_free", lambda self, storage: storage.fill_(255))
    torch.testing.assert_close(weights_of(train("all")), expected, rtol=0, atol=0)


def stream(folder, lora):
    expected = weights_of(make_trainer(folder, lora=lora))
    trainer = make_trainer(folder, lora=lora, offload="all")
    parameters = list(trainer.model.module.parameters())
    for name, tensor in trainer.weights(torch.float32):
        assert torch.equal(tensor, expected.pop(name))
        assert not any(local(each).untyped_storage().nbytes() for each in parameters)
    assert not expected


@pytest.mark.parametrize(("ranks", "lora"), [(1, Lora(4, 8)), (2, None)])
def test_an_offloaded_model_streams_its_weights_without_coming_back(tiny_model, ranks, lora):
    on_ranks(ranks, stream, tiny_model(), lora)


@pytest.mark.slow
def test_compiled_blocks_give_the_float64_gradient(world, tiny_model, tmp_path):
    folder = tiny_model("mistral")
    trainer = make_trainer(folder, compile=True, recomputed_layers=1, tokens_per_microbatch=90)
    update(trainer, make_rows(), lr=0.5)
    start, expected = expected_weights(folder, make_rows(), 0.5, tmp_path)
    reference.assert_same_change(start, expected, weights_of(trainer))


@pytest.mark.parametrize("chunk", [16, 64])
def test_the_head_matches_dense_logits_and_its_memory_follows_the_chunk(chunk):
    torch.manual_seed(0)
    shapes = [(200, 4), (150_000, 4), (150_000,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    targets, weights = torch.randint(150_000, (200,)), torch.randn(2, 200)
    with profile(profile_memory=True) as recorded:
        scores = OutputHead(SamplingParams(0.8), chunk)(*inputs, targets)
        found = torch.autograd.grad((torch.stack(scores[:2]) * weights).sum(), inputs)
    largest = max(event.self_cpu_memory_usage for event in recorded.events())
    assert largest == chunk * 150_000 * 4

    hidden, weight, bias = (each.double() for each in inputs)
    dense = ((hidden @ weight.T + bias) / 0.8).log_softmax(-1)
    expected = torch.stack([dense[torch.arange(200), targets], -(dense.exp() * dense).sum(-1)])
    torch.testing.assert_close(torch.stack(scores[:2]), expected.float(), rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(
        found, torch.autograd.grad((expected * weights).sum(), inputs), strict=True
    ):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()
