"""Work that the trainer leaves out where the result would be the same."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.utils.flop_counter import FlopCounterMode

from hybridrl.backends.trainer import OptimizerConfig
from hybridrl.backends.training import head
from hybridrl.core.sampling import SamplingParams
from tests import reference
from tests.backends.fsdp.cases import (
    OBJECTIVE,
    batch_of,
    expected_weights,
    logprobs_of,
    make_rows,
    make_trainer,
    update,
    weights_of,
)
from tests.backends.fsdp.workers import make_worker
from tests.ranks import on_ranks

ROWS = make_rows([(4, (6, 9))])


def test_weights_go_to_the_host_again_only_after_they_may_have_changed(world, tiny_model):
    trainer, plain = make_trainer(tiny_model(), offload="all"), make_trainer(tiny_model())
    copies = [piece for pieces in trainer.model.offloader._copies.values() for piece in pieces]

    def writes():
        trainer.offload()
        return sum(each._version for each in copies)

    before = writes()
    logprobs_of(trainer, ROWS)
    assert writes() == before
    for each in (trainer, plain):
        update(each, ROWS, lr=0.5)
    assert writes() == before + len(copies)
    assert logprobs_of(trainer, ROWS).equal(logprobs_of(plain, ROWS))
    for each in (trainer, plain):
        each.offload()
        for tensor in each.state()["model"].values():
            tensor.mul_(2)
        each.offload()
    assert logprobs_of(trainer, ROWS).equal(logprobs_of(plain, ROWS))


@pytest.mark.parametrize("is_given", [False, True])
def test_the_filters_are_not_applied_for_a_mass_that_the_batch_has(is_given, world, tiny_model):
    batch, sampling = batch_of(ROWS), SamplingParams(0.7, top_p=0.9)
    batch = batch.with_tokens(kept_log_mass=torch.zeros_like(batch["w"])) if is_given else batch
    objective = replace(OBJECTIVE, fields=("w", "kept_log_mass"), sampling=sampling)
    trainer = make_trainer(tiny_model())
    with mock.patch.object(head, "kept_log_mass", wraps=head.kept_log_mass) as search:
        loss = trainer.forward_backward(batch, objective)["loss"]
    assert search.called != is_given
    assert loss == trainer.forward_backward(batch, OBJECTIVE)["loss"]


def float64_kept_log_mass(logits, sampling):
    """Walk down each row's probabilities, as the definitions of top-k and top-p say."""
    found = []
    for row in (logits.double() / sampling.temperature).softmax(-1).sort(descending=True).values:
        row = row[row >= row[: sampling.top_k][-1]] if sampling.top_k else row
        count = int((row.cumsum(0) < sampling.top_p * row.sum()).sum()) + 1
        found.append(row[:count].sum().log())
    return torch.stack(found).float()


@pytest.mark.parametrize(
    ("filters", "rows_sorted"),
    [
        ({"top_p": 0.9}, 5),
        ({"top_k": 20}, 1),
        ({"top_k": 400, "top_p": 0.8}, 1),
        ({"top_k": 5000, "top_p": 0.9}, 0),
    ],
    ids=str,
)
def test_only_rows_with_a_wide_nucleus_are_sorted(filters, rows_sorted):
    torch.manual_seed(0)
    hidden, weight = torch.randn(20, 8) * 3, torch.randn(3000, 8)
    hidden[3:7] /= 100  # Nearly uniform.
    hidden[11] = 0  # All ids tie, and top-k keeps ties.
    sampling = SamplingParams(0.7, **filters)
    with mock.patch.object(head, "filtered", wraps=head.filtered) as sorting:
        found = head.OutputHead(sampling, 3)(hidden, weight, None, torch.arange(20)).kept_log_mass
    assert sum(len(call.args[0]) for call in sorting.call_args_list) == rows_sorted
    expected, tied = float64_kept_log_mass(hidden @ weight.T, sampling), torch.arange(20) == 11
    torch.testing.assert_close(found[~tied], expected[~tied], rtol=0, atol=1e-5)
    assert abs(found[11] - expected[11]) < 1 / 2000  # One id lies on the threshold.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("temperature", "cap"), [(1.0, None), (0.7, None), (1.0, 3.0)])
def test_kept_logits_save_a_matmul_and_change_no_gradient(temperature, cap, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(x, dtype=dtype, requires_grad=True) for x in [(9, 4), (50, 4), (50,)]]

    def run(keeps):
        scorer = head.OutputHead(SamplingParams(temperature), 3, None, keeps, soft_cap=cap)
        with FlopCounterMode(display=False) as counter:
            logprobs, entropy, _ = scorer(*inputs, torch.arange(9))[:3]
            gradients = torch.autograd.grad(logprobs.sum() + entropy.square().sum(), inputs)
        return counter.get_total_flops() / (2 * 9 * 4 * 50), gradients

    (fewer, found), (more, expected) = run(True), run(False)
    assert (fewer, more) == (3, 4)
    torch.testing.assert_close(found, expected)


def two_updates_that_keep(folder, keeps):
    trainer = make_trainer(folder, keeps=keeps, tokens_per_microbatch=30, offload="all")
    gather = FSDPParam.to_unsharded
    with mock.patch.object(FSDPParam, "to_unsharded", side_effect=gather, autospec=True) as calls:
        logprobs_of(trainer, make_rows())
        update(trainer, make_rows(), lr=0.25)
    trainer.offload()
    first = weights_of(trainer)
    update(trainer, make_rows(), lr=0.25)
    return calls.call_count / len(trainer.optimizer.parameters), first, weights_of(trainer)


def with_and_without_keeping(folder):
    return [two_updates_that_keep(folder, keeps) for keeps in [("gathered", "logits"), ()]]


def test_kept_weights_are_gathered_once_a_pass_and_never_stale(tiny_model, tmp_path):
    kept, plain = on_ranks(2, with_and_without_keeping, tiny_model())[0]
    assert kept[0] == 2 and plain[0] > 10
    start, expected = expected_weights(tiny_model(), make_rows(), 0.5, tmp_path)
    reference.assert_same_change(start, expected, kept[1])  # Both ranks had all the rows.
    torch.testing.assert_close(kept[2], plain[2])


@pytest.mark.parametrize("keeps", [(), ("optimizer",)])
def test_a_model_stays_on_the_device_until_its_steps_last_update(keeps, world, tiny_model):
    worker, batch = make_worker(tiny_model(), 64), batch_of(ROWS)
    adamw, seen = OptimizerConfig(), []
    trainer = worker.trainer = make_trainer(tiny_model(), adamw, offload="all", keeps=keeps)
    weights, moments = trainer.model.offloader, trainer.optimizer.offloader

    def loss(*arguments):
        seen.append(moments.offloaded)
        return OBJECTIVE(*arguments)

    worker.old_logprobs(batch)
    worker.expect_updates(step=1, updates=2)
    for _ in range(2):
        assert not weights.offloaded
        worker.update(batch, replace(OBJECTIVE, loss=loss), 1e-2)
    assert weights.offloaded and moments.offloaded
    assert seen == [True, not keeps]
    plain = make_trainer(tiny_model(), adamw)
    for _ in range(2):
        update(plain, ROWS, lr=1e-2)
    torch.testing.assert_close(weights_of(trainer), weights_of(plain), rtol=0, atol=0)
