"""Every kind of layer on the packed path, against plain transformers in float64."""

import functools
import logging

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from hybridrl.backends.fsdp import recurrent, scans
from hybridrl.backends.hf.family import Packing
from hybridrl.backends.hf.lora import Lora
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.shape import shape_of
from hybridrl.backends.training import attention
from hybridrl.core.layout import ParallelDims
from tests import family_table, published
from tests.backends.fsdp.cases import (
    PlainObjective,
    assert_same_steps,
    batch_of,
    expected_logprobs,
    float64_model,
    float64_steps,
    logprobs_of,
    make_rows,
    make_trainer,
    make_trees,
    packs,
    update,
    weights_of,
)
from tests.backends.fsdp.more_families import ALL_FAMILIES, PADDED
from tests.ranks import on_ranks

LR = 0.1
ROWS = make_rows([(9, (2, 70, 7)), (1, (3, 5)), (14, (1,))]) + make_trees()
EACH_FAMILY = [
    pytest.param(name, marks=() if name in published.FAMILIES else pytest.mark.slow)
    for name in ALL_FAMILIES
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(family):
        return published.save_model(tmp_path_factory.mktemp("model"), ALL_FAMILIES[family])

    return save


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_two_steps_match_float64(family, folder_of, world, tmp_path):
    trainer = make_trainer(folder_of(family), tokens_per_microbatch=120, recomputed_layers=1)
    wanted = Packing.PADDED if family in PADDED else Packing.SHARED_PREFIXES
    assert trainer.model.packing == wanted
    for _ in range(2):
        update(trainer, ROWS, lr=LR)
    assert_same_steps(*float64_steps(folder_of(family), 2, tmp_path, ROWS, LR), weights_of(trainer))


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_bfloat16_takes_the_same_path_and_rounds_as_transformers_does(family, folder_of, world):
    trainer = make_trainer(folder_of(family), dtype=torch.bfloat16)
    assert (trainer.model.packing == Packing.SHARED_PREFIXES) == (family not in PADDED)
    rows = make_rows([(9, (2, 20, 7))])
    model = float64_model(folder_of(family))
    exact = torch.tensor(expected_logprobs(model, rows))
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits.float())
    plain = torch.tensor(expected_logprobs(model, rows))
    ours, theirs = ((each - exact).abs().median() for each in (logprobs_of(trainer, rows), plain))
    assert ours < 3 * theirs
    assert update(trainer, rows, lr=LR)["skipped"] == 0


def test_a_small_step_of_mamba2_has_no_floor_that_sampling_lacks(world, tmp_path):
    path = f"{published.save_model(tmp_path, 'Nemotron-H')}/model.safetensors"
    stored = load_file(path)
    small = {name: torch.full_like(x, -12.0) for name, x in stored.items() if "dt_bias" in name}
    save_file(stored | small, path, {"format": "pt"})
    rows, model = make_rows([(9, (20, 7))]), float64_model(str(tmp_path))
    floored = torch.tensor(expected_logprobs(model, rows))
    for module in model.modules():
        module.time_step_limit = (0.0, float("inf"))
    exact = torch.tensor(expected_logprobs(model, rows))
    ours = logprobs_of(make_trainer(str(tmp_path)), rows)
    assert (ours - exact).abs().max() < 0.1 * (floored - exact).abs().max()


def test_the_manuals_table_is_up_to_date():
    assert family_table.PAGE.read_text() == family_table.page_with_table()


def step_in_layouts(folder, kinds):
    results = []
    for kind in kinds:
        layout = ParallelDims(**{kind: 2} if kind else {})
        trainer = make_trainer(folder, layout=layout, tokens_per_microbatch=60, recomputed_layers=9)
        update(trainer, ROWS[trainer.data_rank :: layout.data(dist.get_world_size())], lr=LR)
        results.append((trainer.model.packing, weights_of(trainer)))
    return results


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=() if x == "Qwen3.5" else pytest.mark.slow) for x in ALL_FAMILIES],
)
def test_every_layout_that_the_plan_allows_matches_float64(family, folder_of, tmp_path):
    shape = shape_of(ModelSource(folder := folder_of(family)))
    start, end = float64_steps(folder, 1, tmp_path, ROWS, LR)
    for packing, weights in on_ranks(
        2, step_in_layouts, folder, ["", *family_table.layouts_of(shape)]
    )[1]:
        assert (packing == Packing.SHARED_PREFIXES) == shape.packs
        assert_same_steps(start, end, weights)


@pytest.mark.parametrize("operation", ["convolution", "delta_rule"])
def test_the_check_sees_a_leak_that_rounding_hides(operation, world, tmp_path, monkeypatch, caplog):
    model = transformers.Qwen3NextForCausalLM.from_pretrained(
        published.save_model(tmp_path, "Qwen3-Next")
    )
    model.model.layers[0].linear_attn.out_proj.weight.data *= 0.01
    model.save_pretrained(tmp_path)
    assert make_trainer(tmp_path, dtype=torch.bfloat16).model.packing == Packing.SHARED_PREFIXES

    def leaking(self, plain, *arguments, **options):
        return plain(*arguments, **options)

    monkeypatch.setattr(recurrent.PackedRecurrence, operation, leaking)
    with caplog.at_level(logging.WARNING):
        assert make_trainer(tmp_path, dtype=torch.bfloat16).model.packing == Packing.PADDED
    assert "state leaks" in caplog.text and "in padded batches" in caplog.text


def test_a_shared_prompt_goes_through_a_recurrent_layer_once(folder_of, world):
    trainer, seen = make_trainer(folder_of("Qwen3.5")), []
    layer = trainer.blocks()[0].linear_attn
    layer.register_forward_hook(lambda _, __, output: seen.append(output.shape[:2]))
    logprobs_of(trainer, make_rows([(50, (4,) * 8)]))
    assert seen == [(1, 50 + 8 * 3)]


def test_padded_batches_hold_rows_of_like_length_within_the_limit(folder_of, world):
    trainer = make_trainer(folder_of("Jamba"), tokens_per_microbatch=64)
    packer, chosen = trainer.microbatches(batch_of(make_rows([(3, (4, 30, 5, 90, 28, 6))])))
    shapes = [packer.pack(each, torch.device("cpu")).inputs["input_ids"].shape for each in chosen]
    assert shapes == [(1, 92), (2, 32), (3, 8)]


def token_by_token(inputs, state):
    outputs = []
    for q, k, v, g, *beta in zip(*(x for x in inputs if x is not None), strict=True):
        state = state * g.exp().reshape(len(g), -1, 1)
        if beta:
            q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            q, v = q / q.shape[-1] ** 0.5, beta[0][:, None] * (v - (k[..., None] * state).sum(1))
        state = state + k[..., None] * v[:, None]
        outputs.append((q[..., None] * state).sum(1))
    return torch.stack(outputs), state


@pytest.mark.parametrize("rule", ["Mamba2", "gated DeltaNet", "Kimi"])
def test_the_scan_is_the_recurrence(rule):
    torch.manual_seed(0)
    q, k, v = (torch.randn(150, 2, size).double() for size in (8, 8, 6))
    g = -(torch.rand(150, 2, *[8] * (rule == "Kimi")).double() ** 8) * 20  # Some forget all.
    inputs = scans.ScanInputs(q, k, v, g, None if rule == "Mamba2" else torch.rand(150, 2).double())
    states = torch.randn(2, 2, 8, 6)
    found = scans.torch_scan(inputs, scans.ScanLengths([1, 149], q.device), states)
    first = token_by_token(inputs.map(lambda x: x[:1]), states[0])
    second = token_by_token(inputs.map(lambda x: x[1:]), states[1])
    expected = torch.cat([first[0], second[0]]), torch.stack([first[1], second[1]]).float()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_kernel_that_is_missing_or_wrong_is_not_used(monkeypatch, caplog):
    forms = (*[((2, 8), torch.bfloat16)] * 3, ((2,), torch.float32), ((2,), torch.bfloat16))

    def chosen(scan):
        monkeypatch.setattr(scans, "fla_scan", scan)
        return scans._checked_scan.__wrapped__(forms, torch.device("cpu"))

    def no_gradient_for_states(inputs, lengths, states):
        return scans.torch_scan(inputs, lengths, states.detach() + states * 0)

    right = functools.partial(scans.torch_scan)
    assert chosen(right) is right
    with caplog.at_level(logging.WARNING):
        assert chosen(no_gradient_for_states) is scans.torch_scan
    assert "much slower" in caplog.text and "off by 100%" in caplog.text


@pytest.mark.parametrize("family", ["gpt-oss", "Gemma 2"])
def test_blocks_of_queries_change_no_score(family, folder_of, world, monkeypatch):
    monkeypatch.setattr(attention, "QUERIES_PER_BLOCK", 5)
    found = logprobs_of(make_trainer(folder_of(family)), ROWS[:3])
    expected = expected_logprobs(float64_model(folder_of(family)), ROWS[:3])
    assert found.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_compiled_recurrent_blocks_match_float64(folder_of, world, tmp_path):
    trainer = make_trainer(folder_of("Qwen3.5"), compile=True, recomputed_layers=1)
    update(trainer, ROWS, lr=LR)
    expected = float64_steps(folder_of("Qwen3.5"), 1, tmp_path, ROWS, LR)
    assert_same_steps(*expected, weights_of(trainer))


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_every_adapter_and_a_critic_learn_on_the_same_path(family, folder_of, world):
    policy = make_trainer(folder_of(family), lora=Lora(4, 8))
    critic = make_trainer(folder_of(family), head="score")
    assert packs(policy) == packs(critic) == (family not in PADDED)
    update(policy, ROWS[:3], lr=LR)
    assert all(x.any() for name, x in policy.state()["model"].items() if ".lora_B." in name)
    values = PlainObjective(lambda output, batch: (output.values @ batch.fields["w"], {}))
    assert update(critic, ROWS[:3], values, lr=LR)["grad_norm"] > 0
