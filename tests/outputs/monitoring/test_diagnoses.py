"""Each diagnosis is provoked in a real run, and must show in the terminal and in the report."""

import random
import re
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

import hybridrl
from hybridrl import Recipe
from hybridrl.core.config.loading import all_keys
from hybridrl.core.errors import WeightUpdateError
from hybridrl.driver.resume import is_lasting
from hybridrl.outputs.monitoring import profiling
from hybridrl.outputs.monitoring.diagnoses import CHECKS, advised_settings, findings
from hybridrl.outputs.monitoring.history import History
from tests.outputs.monitoring.folders import add_evaluation, healthy_steps, run_folder
from tests.runs import EXAM, IN_PROCESS, REWARDS, metrics, toy_recipe, train

PROVOKING = Path(__file__).with_name("provoking.py")
NO_SIGNAL, CONSTANT, FALLING, CUT_OFF, ENTROPY, DRIFT, EVALUATION, TIMEOUTS, ERRORS, _, LATE = list(
    CHECKS
)[:11]
ONE_TOKEN = {"rollout.max_new_tokens": 1}


def found(run):
    every = findings(History.read(run))
    for each in every:  # Advice that a resume would refuse must say so.
        keys = set(re.findall(r"\w+\.\w+", each.text)) & set(all_keys(Recipe))
        assert not any(map(is_lasting, keys)) or "in a branch" in each.text
        assert "in a branch" not in each.text or advised_settings(each.text)
    return {each.title: each for each in every}


def made_up(folder, values, settings=()):
    return found(run_folder(folder, [row | values for row in healthy_steps(10)], settings))


@pytest.fixture
def diagnosed(caplog):
    def both(run):
        said = [record.getMessage().partition(":")[0] for record in caplog.records]
        assert sorted(title for title in said if title in CHECKS) == sorted(found(run))
        assert all(title in (run / "report.html").read_text() for title in found(run))
        return found(run)

    return both


@pytest.mark.parametrize(
    "schedule",
    [
        {},
        {"rollout.max_staleness": 2},
        {"algorithm.sampling_rounds": 3},
    ],
    ids=str,
)
def test_a_healthy_run_raises_none(schedule, tiny_model, tmp_path, diagnosed, request):
    if "rollout.max_staleness" in schedule:
        request.getfixturevalue("token_by_token")
    settings = {
        "reward": f"{PROVOKING}:brief",
        "data.eval": EXAM,
        "rollout": {"group_size": 16, "max_new_tokens": 6, "stop_tokens": list("0123")},
        "train": {"steps": 12, "lr": 5e-4},
        "eval.every": 4,
    }
    run = train(tiny_model(), tmp_path, settings, schedule)
    first, *_, last = rows = metrics(run)
    assert first["reward/mean"] < 0.3 and last["reward/mean"] > 0.5
    assert any(row.get("staleness/max") for row in rows) == ("rollout.max_staleness" in schedule)
    assert ("sampling/reward" in last) == ("algorithm.sampling_rounds" in schedule)
    assert diagnosed(run) == {}


def noisy_run(folder, seed):
    run, rng = run_folder(folder, healthy_steps(1000, seed)), random.Random(seed)
    for step in range(0, 1001, 50):
        skill = min(0.6, 0.2 + step / 500)
        add_evaluation(run, step, [int(rng.random() < skill) for _ in range(200)])
    return run


@pytest.mark.slow
def test_false_alarms_are_rare(tmp_path):
    raised = [title for seed in range(200) for title in found(noisy_run(tmp_path, seed))]
    print(f"In 200 runs: {Counter(raised)}")
    assert len(raised) <= 10


@pytest.mark.parametrize("seed", range(3))
def test_the_noise_of_a_long_healthy_run_raises_none(seed, tmp_path):
    run = noisy_run(tmp_path, seed)
    assert found(run) == {}
    add_evaluation(run, 1000, [1, 0, 0, 0] * 50)
    add_evaluation(run, 100, [1, 1, 0] * 67)
    assert "to 0.25 at step 1000" in found(run)[EVALUATION].text


def test_an_evaluation_that_falls_is_named_though_the_reward_does_not_rise(tmp_path):
    run = run_folder(tmp_path, [row | {"reward/mean": 0.5} for row in healthy_steps(40, 0)])
    add_evaluation(run, 0, [1, 1, 0] * 67)
    add_evaluation(run, 40, [1, 0, 0, 0] * 50)
    assert "to 0.25 at step 40. Try train.lr=" in found(run)["Evaluation is falling"].text
    assert EVALUATION not in found(run)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_no_signal_and_responses_cut_off(algorithm, tiny_model, tmp_path, diagnosed):
    settings = {"reward": f"{REWARDS}:constant", "algorithm.name": algorithm, "train.steps": 5}
    seen = diagnosed(train(tiny_model(), tmp_path, ONE_TOKEN, settings))
    assert set(seen) == {NO_SIGNAL, CUT_OFF}
    assert "rollout.group_size" in seen[NO_SIGNAL].text
    assert "rollout.max_new_tokens=2" in seen[CUT_OFF].text


def test_no_signal_although_a_kl_in_the_reward_moves_advantages(tiny_model, tmp_path, diagnosed):
    def loop(run):
        for step in run.remaining_steps():
            batch = run.annotate(run.rollouts.next_batch())
            drifted = batch["reference_logprobs"] - 1e-3 * batch["tokens"] * batch["loss_mask"]
            batch = run.algorithm.with_advantages(batch.with_tokens(reference_logprobs=drifted))
            run.record(step, batch, run.update(batch, step))

    settings = {"reward": f"{PROVOKING}:by_prompt", "algorithm": {"name": "rloo", "kl_coef": 0.1}}
    recipe = toy_recipe(tiny_model(), tmp_path, IN_PROCESS, ONE_TOKEN, settings, {"train.steps": 5})
    run = hybridrl.train(recipe, loop)
    assert metrics(run)[-1]["groups/no_signal"] < 0.5
    assert "Equal rewards teach nothing" in diagnosed(run)[NO_SIGNAL].text


def test_a_reward_that_returns_nothing_is_named_as_the_cause(tiny_model, tmp_path, diagnosed):
    settings = {"reward": f"{PROVOKING}:forgets_to_return", "train.steps": 5}
    text = diagnosed(train(tiny_model(), tmp_path, ONE_TOKEN, settings))[NO_SIGNAL].text
    assert "returned None for 100%" in text and "group_size" not in text


STALE, PLAYS = {"rollout.max_staleness": 2}, {"environment.name": "game.py:Game"}
SOLVED = {"groups/no_signal": 1, "reward/mean": 1, "reward/correct": 1}


@pytest.mark.parametrize(
    ("values", "settings", "title", "ending"),
    [
        ({"capped_share": 0.1}, {}, DRIFT, "correction_level=token in a branch."),
        ({"capped_share": 0.1}, STALE, DRIFT, "or a lower train.lr."),
        (
            SOLVED,
            {},
            NO_SIGNAL,
            "If it is right, try a harder data.train=FILE in a branch.",
        ),
        ({"scoring/timeout": 50}, {}, TIMEOUTS, "lower scoring.processes."),
        ({"scoring/timeout": 50}, PLAYS, TIMEOUTS, "raise environment.timeout_s."),
        (
            {"response/truncated": 0.9, "response/turns": 4},
            PLAYS | {"environment.max_turns": 4},
            CUT_OFF,
            "environment.max_turns=8 in a branch.",
        ),
    ],
)
def test_the_advice_fits_the_run(values, settings, title, ending, tmp_path):
    seen = made_up(tmp_path, values, settings)
    assert list(seen) == [title] and seen[title].text.endswith(ending)


@pytest.mark.parametrize(
    ("current", "trained", "expected"), [(63, 900, []), (64, 900, [DRIFT]), (8, 8, [DRIFT])]
)
def test_a_gap_over_a_few_fresh_tokens_among_stale_ones_is_no_drift(
    current, trained, expected, tmp_path
):
    values = {"logprob_gap": 0.2, "tokens/current": current, "tokens/trained": trained}
    assert list(made_up(tmp_path, values, STALE)) == expected


def test_groups_of_one_have_a_signal_where_the_algorithm_needs_no_group(tiny_model, tmp_path):
    settings = {"algorithm.name": "reinforce_pp", "rollout.group_size": 1, "train.steps": 5}
    run = train(tiny_model(), tmp_path, ONE_TOKEN, settings)
    assert metrics(run)[-1]["groups/equal_rewards"] == 1
    assert NO_SIGNAL not in found(run)


def test_entropy_collapses_at_a_rate_far_too_high(tiny_model, tmp_path, diagnosed):
    settings = {"reward": f"{REWARDS}:copies", "rollout.group_size": 16}
    run = train(tiny_model(), tmp_path, ONE_TOKEN, settings, {"train": {"steps": 14, "lr": 0.3}})
    assert "from an earlier checkpoint, with train.lr=0.1" in diagnosed(run)[ENTROPY].text


def with_a_gap(gap):
    def loop(run):
        for step in run.remaining_steps():
            batch = run.rollouts.next_batch()
            batch = batch.with_tokens(logprobs=batch["logprobs"] - gap * step * batch["loss_mask"])
            batch = run.algorithm.with_advantages(batch)
            run.record(step, batch, run.update(batch, step))

    return loop


def test_a_growing_gap_is_diagnosed_and_then_stops_the_run(tiny_model, tmp_path, diagnosed):
    recipe = toy_recipe(tiny_model(), tmp_path, IN_PROCESS, ONE_TOKEN, {"train.steps": 9})
    with pytest.raises(WeightUpdateError, match=r"In step 6, .* 0.011 a token"):
        hybridrl.train(recipe, with_a_gap(0.0018))
    drift = diagnosed(tmp_path / "run")[DRIFT]
    assert (drift.first_step, drift.last_step) == (2, 6)


def test_gradients_that_stay_non_finite_stop_the_run(tiny_model, tmp_path, caplog):
    settings = {"algorithm.loss": lambda inputs: inputs.logprobs * torch.nan, "train.steps": 9}
    with pytest.raises(hybridrl.RunError, match="not finite in 5 steps in a row"):
        train(tiny_model(), tmp_path, ONE_TOKEN, settings)
    assert "Step 1 skipped an update" in caplog.text


def test_training_reward_rises_while_evaluation_falls(tiny_model, tmp_path, diagnosed):
    settings = {
        "reward": f"{PROVOKING}:starts_with_a",
        "data.eval": [{"prompt": letter, "wanted": False} for letter in "bcdefghijk"],
        "rollout.group_size": 16,
        "train": {"steps": 10, "lr": 1e-3},
    }
    seen = diagnosed(train(tiny_model(), tmp_path, ONE_TOKEN, settings))
    assert "at step 0 to 0 at step 10" in seen[EVALUATION].text
    assert ENTROPY not in seen


def test_rewards_that_time_out_or_fail(tiny_model, tmp_path, diagnosed):
    settings = {
        "reward": f"{PROVOKING}:unreliable",
        "data": {"train": [{"prompt": "a", "answer": x} for x in "cab"], "shuffle": False},
        "rollout": {"prompts_per_step": 3, "group_size": 1},
        "algorithm.name": "reinforce_pp",
        "scoring.timeout_s": 0.2,
        "train.steps": 3,
    }
    seen = diagnosed(train(tiny_model(), tmp_path, ONE_TOKEN, settings))
    assert "33% of the responses. Try scoring.timeout_s=0.4" in seen[TIMEOUTS].text
    assert "33% of the responses" in seen[ERRORS].text


def test_a_rank_is_late_only_if_it_is_the_same_one_by_a_margin(tmp_path):
    def with_ranks(seconds):
        steps = healthy_steps(20)
        rows = [row | profiling.rank_metrics(seconds(row["step"])) for row in steps]
        return found(run_folder(tmp_path, rows))

    assert "Rank 2 on b was" in with_ranks(lambda step: [1.0, 1.1, 1.5, 0.9])[LATE].text
    assert with_ranks(lambda step: [1.0, 1.0, 1.1, 1.0]) == {}
    assert with_ranks(lambda step: [1 + (rank == step % 4) for rank in range(4)]) == {}


@pytest.mark.slow
def test_a_late_rank_is_told_from_the_one_that_waits_for_it(tiny_model, tmp_path, diagnosed):
    class SlowOnRank1(hybridrl.PolicyWorker):
        def __init__(self, *args):
            super().__init__(*args)
            mlp = self.trainer.blocks()[0].mlp
            mlp.register_forward_hook(lambda *_: time.sleep(0.5 * self.rank))

    settings = {"cluster.devices": 2, "roles.policy.worker": SlowOnRank1, "train.steps": 10}
    run = train(tiny_model(), tmp_path, ONE_TOKEN, settings)
    assert "Rank 1 on " in diagnosed(run)[LATE].text
    assert all(row["ranks/others_s"] < 0.5 <= row["ranks/slowest_s"] for row in metrics(run))


def test_a_dead_part_and_a_falling_reward(tiny_model, tmp_path, diagnosed):
    def dead(response):
        return 0

    def sinking(response, step):
        return (13 - step) / 10 + len(response) % 2 / 100

    settings = {
        "reward": [dead, sinking, {"name": "length", "args": {"max_tokens": 99, "free_tokens": 50}}]
    }
    seen = diagnosed(train(tiny_model(), tmp_path, settings, {"train.steps": 12}))
    assert seen[CONSTANT].first_step == 5 and "The part dead has been 0" in seen[CONSTANT].text
    assert seen[FALLING].first_step == 10 and "It fell from 1" in seen[FALLING].text


def test_a_reward_that_is_right_from_the_start_is_suspect(tmp_path):
    right = {"reward/mean": 1, "reward/correct": 1, "groups/no_signal": 1}
    assert "Check the reward on a wrong one" in made_up(tmp_path, right)[NO_SIGNAL].text
