"""Failing never pays."""

import json
import math
from types import SimpleNamespace

import pytest

from hybridrl import Pending
from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.cli import main
from hybridrl.core.batch import Batch
from hybridrl.core.config.algorithm import AlgorithmSettings
from hybridrl.core.episode import Episode
from hybridrl.core.failures import with_failures_last
from hybridrl.workers.role import annotated
from tests.runs import metrics, rollouts, train
from tests.tasks.rewards.pools import pool_of, scores
from tests.toy_rewards import varied

FAILED = object()


@pytest.mark.parametrize(
    ("groups", "settled"),
    [
        ([[1, 0, FAILED]], [1, 0, 0]),
        ([[1, 1, FAILED]], [1, 1, 0]),
        ([[0, 0, FAILED, FAILED]], [0, 0, -1, -1]),
        ([[-5, -1, FAILED]], [-5, -1, -5]),
        ([[-5, math.nan, FAILED]], [-5, math.nan, -10]),
        ([[FAILED, FAILED], [-3, 1]], [-3, -3, -3, 1]),
        ([[FAILED]], [0]),
    ],
)
def test_a_failed_response_gets_the_lowest_reward_of_its_group(groups, settled):
    numbers, values = zip(*((n, x) for n, group in enumerate(groups) for x in group), strict=True)
    rewards = [0 if x is FAILED else x for x in values]
    ceilings = [0 if x is FAILED else None for x in values]
    assert with_failures_last(rewards, numbers, ceilings) == pytest.approx(settled, nan_ok=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"truncated_penalty": 5},
        {"name": "rloo", "kl_coef": 1, "kl_in": "reward"},
        {"name": "ppo"},
        {"advantage": lambda batch: -batch["reward"]},
    ],
)
def test_no_penalty_critic_or_advantage_lifts_a_failed_response(settings):
    def row(reward, status="ok", finish_reason="length"):
        lists = [1, 2, 3], [0, 1, 1], [0, -1, -1], [0] * 3
        return Episode.of(*lists, reward=reward, finish_reason=finish_reason, status=status)

    batch = Batch.of([row(1), row(0), row(0, "error", "stop")])
    favour = batch.per_token(batch["reward"].new_tensor([0, 0, 1])).float()
    batch = batch.with_tokens(values=-9 * favour, reference_logprobs=favour - 2)
    batch = Algorithm(AlgorithmSettings(**settings), 8).with_advantages(batch)
    *others, failed = batch.per_row(batch["advantages"]).tolist()
    assert failed <= min(others) + 1e-6 < max(others)


def test_the_score_of_an_unfinished_response_does_not_lift_a_failed_one():
    lists, ends = ([1, 2], [0, 1], [0, -1], [0, 0]), (("ok", "stop"), ("error", "length"))
    batch = Batch.of([Episode.of(*lists, reward=0, status=x, finish_reason=y) for x, y in ends])
    batch = Algorithm(AlgorithmSettings(truncated_reward=5), 8).with_advantages(batch)
    finished, failed = batch.per_row(batch["advantages"]).tolist()
    assert failed < finished


def test_a_roles_reward_does_not_lift_a_failed_response():
    lists = [1, 2], [0, 1], [0, -1], [0, 0]
    batch = Batch.of([Episode.of(*lists, reward=0, status=x) for x in ("ok", "ok", "crash")])
    added = batch.only().with_rows(extra_reward=batch["reward"].new_tensor([-2, 1, 9]))
    role = SimpleNamespace(annotate=lambda _: Pending.of(added))
    assert annotated(batch, [role])["reward"].tolist() == [-2, 1, -2]


def test_a_minor_part_that_fails_leaves_the_verifiers_verdict():
    with pool_of(["gsm8k", {"name": lambda: 1 / 0, "weight": 0.1}]) as pool:
        results = scores(pool, ["#### 7", "#### 8"])
    assert [(x.status, x.correct, x.parts) for x in results] == [
        ("error", 1, {"gsm8k": 1}),
        ("error", 0, {"gsm8k": 0}),
    ]


def test_a_run_learns_where_raising_is_the_only_way_to_be_wrong(tiny_model, tmp_path, capfd):
    def readable(response):
        if varied(response) < 0.4:
            raise ValueError("It cannot be read.")
        return 1

    settings = {"reward": readable, "rollout.group_size": 8, "train.steps": 1}
    run = train(tiny_model(), tmp_path, settings, {"algorithm.name": "dapo"})
    rows = rollouts(run, 1)
    for row in rows:
        raised = varied(row["response"]) < 0.4
        assert (row["status"], row["reward"]) == (("error", 0) if raised else ("ok", 1))
        assert ("It cannot be read." in (row["error"] or "")) == raised
        lowest = min(x["advantage"] for x in rows if x["group"] == row["group"])
        assert not raised or (row["advantage"] == pytest.approx(lowest) and lowest < 0)
    (line,) = metrics(run)
    share = sum(row["status"] == "ok" for row in rows) / len(rows)
    assert line["grad_norm"] > 0 and line["reward/mean"] == line["reward/correct"] == share < 1
    assert line["reward/parts/readable"] == share

    mended = tmp_path / "mended.py"
    mended.write_text("def same(prompt, answer): return answer in prompt[-1]['content']")
    capfd.readouterr()
    assert main(["score", str(run / "rollouts/000001.jsonl"), "--reward", f"{mended}:same"]) == 0
    assert [json.loads(x)["reward"] for x in capfd.readouterr().out.splitlines()] == [1] * len(rows)
