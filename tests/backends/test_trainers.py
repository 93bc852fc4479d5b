"""The conformance suite of the `Trainer` protocol: every back end is held to float64.

Only the protocol is used here. What a back end says that it cannot train, it must refuse.
"""

import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils._pytree import tree_leaves, tree_map

from hybridrl.backends.hf.lora import Lora
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.selection import TRAINERS, USUAL_TRAINER
from hybridrl.backends.trainer import OptimizerConfig
from hybridrl.core.errors import InputError, StopRequested
from hybridrl.core.layout import ParallelDims
from hybridrl.core.sampling import SamplingParams
from tests import reference, tiny
from tests.backends.fsdp.cases import (
    OBJECTIVE,
    TEMPERATURE,
    PlainObjective,
    assert_same_steps,
    batch_of,
    expected_logprobs,
    expected_weights,
    logprobs_of,
    make_rows,
    make_trainer,
    make_trees,
    packs,
    path_to,
    update,
    weighted,
    weights_of,
)
from tests.ranks import on_ranks

ADAMW = OptimizerConfig("adamw")
LAYOUTS = [
    {"tokens_per_microbatch": 1},
    {"tokens_per_microbatch": 40, "recomputed_layers": 1},
    {"tokens_per_microbatch": 4096},
    {"tokens_per_microbatch": 4096, "share_prompts": False},
]
ROWS = make_rows() + make_trees()


@pytest.fixture(params=TRAINERS)
def backend(request):
    if why := TRAINERS[request.param].why_unavailable():
        pytest.skip(why)
    return request.param


def is_refused(backend, folder, **changes):
    """Say whether the back end disowns the model, after seeing that it then does not start."""
    source = ModelSource(folder, **changes)
    if why := TRAINERS[backend].why_unsuited(source, ParallelDims(), False):
        assert backend != USUAL_TRAINER.name
        with pytest.raises(InputError, match=re.escape(why)):
            make_trainer(folder, backend=backend, **changes)
    return bool(why)


def step_in_each_layout(backend, folder, rows_of_rank, layouts, units):
    results = []
    for layout in layouts:
        for unit in units:
            trainer = make_trainer(folder, backend=backend, **layout)
            rows = rows_of_rank[trainer.data_rank]
            logprobs = logprobs_of(trainer, rows)
            update(trainer, rows, replace(OBJECTIVE, unit=unit), lr=0.5)
            results.append((packs(trainer), logprobs, weights_of(trainer)))
    return results


def check(backend, folder, rows_of_rank, scratch, layouts=LAYOUTS, packs=True, units=("token",)):
    if is_refused(backend, folder):
        return
    rows = [row for rows in rows_of_rank for row in rows]
    start, expected = expected_weights(folder, rows, 0.5, scratch)
    arguments = backend, folder, rows_of_rank, layouts, units
    results = on_ranks(len(rows_of_rank), step_in_each_layout, *arguments)
    for own, found in zip(rows_of_rank, results, strict=True):
        wanted = expected_logprobs(reference.load(folder), own)
        for packed, logprobs, weights in found:
            assert packed == packs
            assert logprobs.tolist() == pytest.approx(wanted, abs=1e-4)
            assert {n: t.shape for n, t in weights.items()} == {
                n: t.shape for n, t in start.items()
            }
            assert_same_steps(start, expected, weights)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "qwen3_moe", "gemma2"])
def test_every_layout_gives_the_float64_gradient(backend, family, tiny_model, tmp_path):
    check(backend, tiny_model(family), [ROWS], tmp_path)


@pytest.mark.parametrize("family", ["mistral", "qwen3_moe"])
def test_ranks_with_unequal_work_stay_in_step(backend, family, tiny_model, tmp_path):
    check(backend, tiny_model(family), [ROWS[1:2], ROWS[:1] + ROWS[2:], []], tmp_path, LAYOUTS[:3])


@pytest.mark.parametrize("family", ["llama4", "roberta"])
def test_a_model_that_packing_would_get_wrong_trains_unpacked(
    backend, family, tiny_model, tmp_path
):
    shares, units = [ROWS[:3], ROWS[3:]], ("token", "row", "group")
    check(backend, tiny_model(family), shares, tmp_path, LAYOUTS[1:2], packs=False, units=units)


def test_a_loss_of_whole_rows_takes_a_large_tree_in_parts(backend, world, tiny_model, tmp_path):
    def squared(output, batch):
        terms = output.logprobs * batch.fields["w"] + output.entropy / 100
        loss = sum(each.sum() ** 2 for each in terms.split(batch.counts))
        return loss, {"loss": loss}

    def note_tokens(layer, _, output):
        sizes[-1].append(tree_leaves(output)[0].shape[:2].numel())

    objective, found, sizes = PlainObjective(squared, unit="row"), [], []
    for limit in (4096, 20):
        trainer = make_trainer(tiny_model(), backend=backend, tokens_per_microbatch=limit)
        sizes.append([])
        trainer.blocks()[0].register_forward_hook(note_tokens)
        found.append((update(trainer, make_trees(), objective, lr=0.5), weights_of(trainer)))
    (whole, expected), (cut, actual) = found
    assert max(sizes[0]) > 40 and max(sizes[1]) <= 20
    assert cut["loss"] == pytest.approx(whole["loss"], rel=1e-5)
    assert_same_steps(weights_of(make_trainer(tiny_model(), backend=backend)), expected, actual)


@pytest.mark.parametrize("family", ["llama", "llama4"])
@pytest.mark.parametrize("unit", ["row", "group"])
def test_the_loss_sees_its_unit_whole(backend, unit, family, world, tiny_model):
    seen = []

    def loss(output, batch):
        seen.append(batch.fields["owner"].tolist())
        return weighted(output, batch)

    if is_refused(backend, tiny_model(family)):
        return
    batch = batch_of(ROWS)
    owners = batch.per_token(torch.arange(len(batch)) if unit == "row" else batch["group"])
    trainer = make_trainer(tiny_model(family), backend=backend, tokens_per_microbatch=1)
    objective = replace(PlainObjective(loss), unit=unit, fields=("w", "owner"))
    trainer.forward_backward(batch.with_tokens(owner=owners), objective)
    owners = owners[batch["loss_mask"]]
    assert sorted(seen) == [owners[owners == each].tolist() for each in owners.unique()]


def test_each_call_has_its_own_temperature(backend, world, tiny_model):
    trainer, rows = make_trainer(tiny_model(), backend=backend), make_rows([(4, (6, 9))])
    model = reference.load(tiny_model())
    for temperature in (1.0, TEMPERATURE):
        sampling, wanted = SamplingParams(temperature), expected_logprobs(model, rows, temperature)
        found = trainer.forward(batch_of(rows), sampling).logprobs
        assert found.tolist() == pytest.approx(wanted, abs=1e-4)
        summed = PlainObjective(lambda output, _: (total := output.logprobs.sum(), {"sum": total}))
        found = trainer.forward_backward(batch_of(rows), replace(summed, sampling=sampling))
        assert found == pytest.approx({"sum": sum(wanted), "tokens/computed": 4 + 5 + 8}, rel=1e-5)


@pytest.mark.parametrize("after", [False, True])
def test_a_score_head_gives_each_token_of_a_tree_its_value(backend, after, world, tiny_model):
    folder = tiny_model(head="SequenceClassification", num_labels=1, seed=3, pad_token_id=tiny.EOS)
    if is_refused(backend, folder, head="score"):
        return
    model = reference.load(folder, transformers.AutoModelForSequenceClassification)
    expected = []
    for row in make_trees():
        for place in row.loss_mask.nonzero()[:, 0].tolist():
            tokens = row.tokens[path_to(row, place)][: None if after else -1]
            expected.append(model.score(model.model(tokens[None])[0][0, -1]).item())
    frozen = make_trainer(folder, None, head="score", backend=backend, tokens_per_microbatch=20)
    output = frozen.forward(batch_of(make_trees()), SamplingParams(), after)
    assert output.logprobs is None
    assert output.values.tolist() == pytest.approx(expected, abs=1e-4)


def step_from_two_calls(backend, folder, dtype, layout):
    trainer = make_trainer(folder, backend=backend, dtype=dtype, offload="all", **layout)
    steep = PlainObjective(lambda output, batch: (100 * weighted(output, batch)[0], {}))
    for rows in (make_rows()[:4], make_rows()[4:]):
        trainer.forward_backward(batch_of(rows[trainer.data_rank :: dist.get_world_size()]), steep)
        trainer.offload()
    skipped = trainer.optimizer_step(lr=0.005)["skipped"]
    assert trainer.optimizer_step(lr=1)["grad_norm"] == 0 and trainer.updates == 2
    return skipped, float(trainer.state()["loss_scale"]), weights_of(trainer)


def test_calls_add_up_to_one_gradient(backend, tiny_model, tmp_path):
    replicated = ParallelDims(replicas=2)
    is_unsuited = TRAINERS[backend].why_unsuited(ModelSource(tiny_model()), replicated, False)
    layout = {} if is_unsuited else {"layout": replicated}
    results = on_ranks(2, step_from_two_calls, backend, tiny_model(), torch.float32, layout)
    start, expected = expected_weights(tiny_model(), make_rows(), 0.5, tmp_path)
    reference.assert_same_change(start, expected, results[1][2])


def test_float16_lowers_its_loss_scale_and_loses_no_call(backend, world, tiny_model, tmp_path):
    skipped, scale, weights = step_from_two_calls(backend, tiny_model(), torch.float16, {})
    assert skipped == 0 and 1 <= scale < 2**16
    start, expected = expected_weights(tiny_model(), make_rows(), 0.5, tmp_path)
    reference.assert_same_change(start, expected, weights, tolerance=0.02)


def test_a_bfloat16_model_keeps_float32_weights_and_state(backend, world, tiny_model):
    folder = tiny_model(dtype=torch.bfloat16)
    trainer = make_trainer(folder, ADAMW, backend=backend, dtype=torch.bfloat16)
    before = weights_of(trainer)
    for _ in range(20):
        update(trainer, make_rows([(4, (6, 9))]), lr=1e-6)
    moved = torch.cat([(t != before[name]).flatten() for name, t in weights_of(trainer).items()])
    assert moved.float().mean() > 0.99
    states = [t for state in trainer.state()["optimizer"].values() for t in state.values()]
    assert {each.dtype for each in states} == {torch.float32}


def update_with_a_fault_on_rank_one(backend, folder):
    trainer = make_trainer(folder, ADAMW, backend=backend, tokens_per_microbatch=40)
    faulty = dist.get_rank() == 1
    before, asked = weights_of(trainer), iter([False, faulty])

    def poisoned(output, batch):
        return weighted(output, batch)[0] * (torch.nan if faulty else 1), {}

    skipped = update(trainer, make_rows(), PlainObjective(poisoned), lr=1)["skipped"]
    with pytest.raises(StopRequested):
        trainer.forward_backward(batch_of(make_rows()), OBJECTIVE, lambda: next(asked))
    assert trainer.optimizer_step(lr=0)["grad_norm"] == 0
    trainer.forward_backward(batch_of(make_rows()), OBJECTIVE)
    with pytest.raises(StopRequested):
        trainer.optimizer_step(1, lambda: faulty)
    torch.testing.assert_close(weights_of(trainer), before, rtol=0, atol=0)
    return skipped


def test_a_nan_or_a_stop_on_one_rank_leaves_every_ranks_weights_alone(backend, tiny_model):
    assert on_ranks(2, update_with_a_fault_on_rank_one, backend, tiny_model()) == [1, 1]


def test_a_dry_run_offload_and_a_copy_of_the_state_change_nothing(backend, world, tiny_model):
    plain = make_trainer(tiny_model(), ADAMW, backend=backend)
    first, second = (
        make_trainer(tiny_model(), ADAMW, backend=backend, offload="all") for _ in "12"
    )
    first.dry_run(batch_of(make_rows(seed=1)), SamplingParams())
    for trainer in (plain, first):
        update(trainer, make_rows(), lr=1e-2)
        trainer.offload()
    tree_map(torch.Tensor.copy_, second.state(), first.state())
    for trainer in (plain, second):
        update(trainer, make_rows(seed=2), lr=1e-2)
        trainer.offload()
    torch.testing.assert_close(weights_of(second), weights_of(plain), rtol=0, atol=0)


def test_without_its_adapters_a_model_is_the_initial_one(backend, world, tiny_model):
    if is_refused(backend, tiny_model(), lora=Lora(4, 8)):
        return
    trainer, rows = make_trainer(tiny_model(), lora=Lora(4, 8), backend=backend), make_trees()
    initial = logprobs_of(trainer, rows)
    update(trainer, rows, lr=0.5)
    with trainer.without_adapters():
        assert torch.equal(logprobs_of(trainer, rows), initial)
    assert not torch.allclose(logprobs_of(trainer, rows), initial)
    assert len(trainer.blocks()) == 2
