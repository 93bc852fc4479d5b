import math
import statistics
from types import SimpleNamespace

import pytest
import torch

from hybridrl import Batch, Episode, InputError, RunError
from hybridrl.algorithms import objectives
from hybridrl.algorithms.algorithm import Algorithm, group_std
from hybridrl.algorithms.schedule import Schedule
from hybridrl.core.config.algorithm import PRESETS, AlgorithmSettings
from hybridrl.core.microbatch import ModelOutput
from tests.trees import forked


def algorithm(updates=1, **settings):
    return Algorithm(AlgorithmSettings(**settings), 10, updates)


def group_of(*rewards, finish_reasons=None):
    reasons = finish_reasons or ["stop"] * len(rewards)
    return Batch.of(
        [
            Episode.of([1, 2, 3], [0, 1, 1], reward=reward, finish_reason=reason)
            for reward, reason in zip(rewards, reasons, strict=True)
        ]
    )


def advantages_of(*rewards, **settings):
    return algorithm(**settings).with_advantages(group_of(*rewards))["advantages"][1::3].tolist()


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
@pytest.mark.parametrize("rewards", [[1.0], [1.0, None, None], [None], [0.35] * 8, [0.1] * 3])
def test_a_group_with_nothing_to_compare_gets_exactly_zero(name, rewards):
    assert advantages_of(*rewards, name=name) == [0] * len(rewards)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_rewards_of_any_type_are_standardised_in_float64(dtype):
    rewards = torch.tensor([3.35] * 7 + [0.0]).to(dtype)
    plain = rewards.double().tolist()
    expected = [(r - statistics.mean(plain)) / (statistics.stdev(plain) + 1e-6) for r in plain]
    assert group_std(rewards, torch.zeros(8)).tolist() == pytest.approx(expected, 1e-12)


def test_unscored_responses_are_in_neither_baseline_nor_denominator():
    assert advantages_of(-1, -0.5, None, math.nan) == [*advantages_of(-1, -0.5), 0, 0]
    (update,) = algorithm().updates(algorithm().with_advantages(group_of(-1, -0.5, None)))
    assert len(update) == 2 and update["loss_weight"].unique().tolist() == [1 / 4]


def test_a_response_that_was_cut_off_can_be_penalised_or_masked():
    batch = group_of(1, 1, 0, finish_reasons=["stop", "length", "stop"])
    penalised = algorithm(name="dr_grpo", truncated_penalty=0.5).with_advantages(batch)
    assert penalised["advantages"][1::3].tolist() == [0.5, 0, -0.5]
    (update,) = algorithm(mask_truncated=True).updates(penalised)
    assert update["finish_reason"] == ["stop", "stop"]


@pytest.mark.parametrize("score", [0, -3])
def test_a_score_replaces_the_reward_of_a_response_that_was_cut_off(score):
    batch = group_of(1, 5, -2, 0, finish_reasons=["stop", "length", "length", "stop"])
    replaced = algorithm(name="dr_grpo", truncated_reward=score).with_advantages(batch)
    expected = advantages_of(1, score, score, 0, name="dr_grpo")
    assert replaced["advantages"][1::3].tolist() == expected


@pytest.mark.parametrize(("updates", "sizes"), [(2, [4, 2]), (3, [2, 2, 2]), (4, [2, 2, 1, 1])])
def test_updates_need_not_divide_the_batch(updates, sizes):
    batch = Batch.cat([group_of(0, 1).with_rows(group=torch.tensor([g, g])) for g in range(3)])
    parts = algorithm(updates).updates(algorithm().with_advantages(batch))
    assert [len(part) for part in parts] == sizes
    assert [part.per_row(part["loss_weight"]).sum() for part in parts] == [1] * updates


def test_returns_skip_tokens_that_were_not_sampled():
    trajectory = Episode.of([1] * 6, [0, 1, 0, 0, 1, 0], reward=1.0)
    batch = Batch.of([trajectory]).with_tokens(values=torch.tensor([9e9, 0.2, 9e9, 9e9, 0.5, 9e9]))
    found = algorithm(name="ppo", whiten=False, gae_lambda=0.5).with_advantages(batch)
    assert found["advantages"].tolist() == pytest.approx([0, 0.3 + 0.25, 0, 0, 0.5, 0])


def loss_and_gradient(logprobs, fields, kept=0.0, **settings):
    logprobs = torch.tensor(logprobs, requires_grad=True)
    given = {"advantages": [1.0] * 2, "loss_weight": [1.0] * 2, "logprobs": [0.0] * 2} | fields
    packed = SimpleNamespace(
        fields={name: torch.tensor(values) for name, values in given.items()},
        row_index=torch.zeros(2, dtype=torch.long),
    )
    scores = ModelOutput(logprobs, -2 * logprobs, torch.full((2,), kept))
    loss, stats = algorithm(**settings).objective(scores, packed)
    return stats, torch.autograd.grad(loss, logprobs)[0].tolist()


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_huge_log_ratio_leaves_the_gradient_finite(name, sign):
    far = [-200.0 * sign, 200.0 * sign]
    fields = {"old_logprobs": far, "reference_logprobs": far, "advantages": [-1.0, 1.0]}
    kl = {"kl_coef": 1, "kl_in": "loss", "kl_estimator": "k3"}
    stats, gradient = loss_and_gradient([0.0, 0.0], fields, name=name, **kl)
    assert all(map(math.isfinite, [stats["loss"].item(), *gradient]))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [2, 0.5]),
        ({"correction": "none"}, [1, 1]),
        ({"correction": "mask"}, [0, 0.5]),
        ({"correction_level": "sequence"}, [1.5, 1.5]),
        ({"correction_level": "sequence", "correction": "mask", "correction_cap": 1.2}, [0, 0]),
        ({"correction": "none", "entropy_coef": 0.25}, [0.5, 0.5]),
    ],
)
def test_the_samplers_mismatch_weighs_each_token(settings, weights):
    _, gradient = loss_and_gradient([math.log(3), math.log(0.5)], {}, **settings)
    assert gradient == pytest.approx([-weight for weight in weights])


def test_the_kl_estimators():
    ours, theirs = torch.tensor([0.5]).log(), torch.tensor([0.25]).log()
    found = [objectives.kl(ours, theirs, name).item() for name in ("k1", "k2", "k3")]
    assert found == pytest.approx([math.log(2), math.log(2) ** 2 / 2, math.log(2) - 0.5])


@pytest.mark.parametrize(
    ("shape", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_schedules_warm_up_and_then_fall(shape, rates):
    schedule = Schedule(1.0, shape, warmup_steps=2, steps=5)
    assert [schedule(step) for step in range(1, 6)] == pytest.approx([0.5, 1, *rates])


def test_a_faulty_advantage_of_ones_own_is_explained():
    with pytest.raises(InputError, match="'grup_std' is not group_std"):
        algorithm(advantage="grup_std")
    with pytest.raises(RunError, match="each of the 2 rows, or for each of the 6 tokens"):
        advantages_of(0, 1, advantage=lambda batch: torch.zeros(5))
    with pytest.raises(RunError, match="NaN"):
        advantages_of(0, 1, advantage=lambda batch: batch["reward"] / 0)


def a_tree_and_a_chain():
    return Batch.of([forked(reward=1.0), Episode.of([1, 2, 3], [0, 0, 1], reward=0.0)])


@pytest.mark.parametrize(
    ("aggregation", "weights"),
    [("token_mean", [1 / 6] * 6), ("sequence_mean", [1 / 10] * 5 + [1 / 2])],
)
def test_an_episode_that_forks_counts_once_and_so_does_each_of_its_tokens(aggregation, weights):
    chosen = algorithm(advantage="group_mean", aggregation=aggregation)
    (update,) = chosen.updates(chosen.with_advantages(a_tree_and_a_chain()))
    assert update["advantages"][update["loss_mask"]].tolist() == [0.5] * 5 + [-0.5]
    assert update["loss_weight"][update["loss_mask"]].tolist() == pytest.approx(weights)


def test_the_overlong_penalty_of_an_agent_is_that_of_its_longest_reply():
    settings = AlgorithmSettings(advantage=lambda batch: batch["reward"], overlong_share=0.5)
    batch = a_tree_and_a_chain().with_rows(calls=[[{"tokens": 2}, {"tokens": 3}], []])
    found = Algorithm(settings, max_new_tokens=4).with_advantages(batch)
    assert found["advantages"][found["loss_mask"]].tolist() == [0.5] * 5 + [0]


def test_gae_takes_the_tokens_of_a_fork_in_the_order_of_their_sampling():
    chosen = algorithm(name="ppo", gamma=0.5, gae_lambda=0.0, whiten=False)
    batch = Batch.of([forked(reward=1.0)]).with_tokens(values=torch.arange(9.0))
    found = chosen.with_advantages(batch)
    values, following = [2, 3, 5, 7, 8], [3 / 2, 5 / 2, 7 / 2, 8 / 2, 1]
    expected = [after - own for own, after in zip(values, following, strict=True)]
    assert found["advantages"][found["loss_mask"]].tolist() == expected
