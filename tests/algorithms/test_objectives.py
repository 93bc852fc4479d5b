"""The conformance suite of objectives: what each declares must be true of its loss."""

import pytest
import torch

from hybridrl import Batch, Episode, Recipe, RunError
from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.algorithms.objectives import ValueObjective
from hybridrl.core.config.algorithm import PRESETS, AlgorithmSettings, TeacherSettings
from hybridrl.core.config.recipe import roles_of
from hybridrl.core.microbatch import MicroBatch, ModelOutput

ROWS = torch.arange(12) // 3
CASES = {name: {"name": name} for name in PRESETS} | {
    "kl": {"kl_coef": 0.1, "kl_in": "loss"},
    "by sequence": {"correction_level": "sequence"},
    "own loss": {"loss": lambda inputs: inputs.response_mean(inputs.logprobs) ** 2},
    "value": {"name": "ppo"},
    "forward KL": {"name": "distill"},
}
TEACHERS = {"distill": TeacherSettings(path="x"), "forward KL": TeacherSettings(path="x", top_k=3)}
each_objective = pytest.mark.parametrize("name", CASES)


def algorithm_and_objective(name):
    algorithm = Algorithm(AlgorithmSettings(**CASES[name]), 8, 1, 2, teacher=TEACHERS.get(name))
    return algorithm, ValueObjective(0.2) if name == "value" else algorithm.objective


def summed(objective, parts):
    """Sum the statistics and the gradient over micro-batches that have only the declared fields."""
    generator = torch.Generator().manual_seed(0)
    outputs = torch.randn(4, 12, generator=generator, dtype=torch.float64).requires_grad_()
    fields = {name: torch.randn(12, generator=generator).double() for name in objective.fields}
    fields["teacher_top_logprobs"] = -2 - torch.rand(12, 3, generator=generator).double()
    sums = {}
    for part in parts:
        rows = ROWS[part].unique(return_inverse=True)[1]
        batch = MicroBatch({}, None, None, None, rows, [], {n: x[part] for n, x in fields.items()})
        output = ModelOutput(*outputs[:, part], -2 - outputs[:3, part].T.square())
        loss, statistics = objective(output, batch)
        loss.backward()
        sums = {name: sums.get(name, 0) + value.item() for name, value in statistics.items()}
    return sums, outputs.grad


@each_objective
def test_the_loss_is_a_sum_over_its_unit_and_over_nothing_smaller(name):
    _, objective = algorithm_and_objective(name)
    whole, gradient = summed(objective, [torch.arange(12)])
    by_unit = summed(objective, torch.arange(12).split(1 if objective.unit == "token" else 3))
    assert by_unit[0] == pytest.approx(whole)
    torch.testing.assert_close(by_unit[1], gradient)
    if objective.unit != "token":
        assert not torch.allclose(summed(objective, torch.arange(12).split(1))[1], gradient)


@each_objective
def test_a_step_has_the_objectives_roles_fields_and_metrics(name):
    algorithm, objective = algorithm_and_objective(name)
    teacher = {"teacher": TEACHERS[name]} if name in TEACHERS else {}
    assert set(objective.roles) <= set(roles_of(Recipe(algorithm=algorithm.settings, **teacher)))
    batch = Batch.of([Episode.of([1, 2, 3], [0, 1, 1], reward=each) for each in (0.0, 1.0)])
    batch = batch.with_tokens(advantages=torch.ones(6), returns=torch.ones(6))
    for role, field in objective.roles.items():
        with pytest.raises(RunError, match=f"needs the {role}'s '{field}'"):
            algorithm.plan_step(batch, 1, objective, list)
        batch = batch.with_tokens(**{field: torch.zeros(6)})

    def old_logprobs(parts):
        return [part.only().with_tokens(old_logprobs=part["logprobs"]) for part in parts]

    updates, metrics = algorithm.plan_step(batch, 1, objective, old_logprobs)
    assert len(updates) == 2 and ("old_logprobs" in updates[1]) == (
        "old_logprobs" in objective.fields
    )
    assert set(updates[0].token_fields) <= {"tokens", "loss_mask", *objective.fields}
    statistics, _ = summed(objective, [torch.arange(12)])
    found = metrics([statistics | {"skipped": skipped} for skipped in (0, 1)], 0.1)
    prefix = "critic/" if name == "value" else ""
    assert (found[f"{prefix}loss"], found[f"{prefix}updates_skipped"]) == (statistics["loss"], 1)
    assert "entropy" not in statistics or found["entropy"] == statistics["entropy"] / 4


def test_only_the_policy_gradient_skips_groups_of_equal_rewards():
    algorithm, _ = algorithm_and_objective("grpo")
    batch = algorithm.with_advantages(Batch.of([Episode.of([1, 2], [0, 1], reward=1.0)] * 2))
    assert len(algorithm.updates(batch)[0]) == 0
    algorithm.objective = ValueObjective(0.2)
    assert len(algorithm.updates(batch)[0]) == 2


@pytest.mark.parametrize(("inputs", "expected"), [({}, [0, 0, 1]), ({"routes": {}}, [0, 0, 0])])
def test_a_token_after_stale_routes_does_not_count_in_the_gap(inputs, expected):
    algorithm, objective = algorithm_and_objective("grpo")
    rows = [
        Episode.of([1, 2, 3], [0, 1, 1], versions=[0, first, 1], reward=first, model_inputs=inputs)
        for first in (0, 1)
    ]
    batch = algorithm.with_advantages(Batch.of(rows))
    updates, _ = algorithm.plan_step(batch, 2, objective, lambda parts: parts)
    assert updates[0]["current"].tolist() == [*expected, 0, 1, 1]


@pytest.mark.parametrize(("passes", "scored"), [(1, [False, True]), (2, [True] * 4)])
def test_a_first_update_gets_old_logprobs_only_if_it_is_repeated(passes, scored):
    def old_logprobs(parts):
        return [part.only().with_tokens(old_logprobs=part["logprobs"]) for part in parts]

    algorithm = Algorithm(AlgorithmSettings(), 4, updates_per_step=2, passes_per_step=passes)
    batch = Batch.of([Episode.of([1, 2, 3], [0, 1, 1], reward=each) for each in (0.0, 1.0)])
    batch = batch.with_tokens(advantages=torch.ones(6))
    updates, _ = algorithm.plan_step(batch, 1, algorithm.objective, old_logprobs)
    assert ["old_logprobs" in each for each in updates] == scored
