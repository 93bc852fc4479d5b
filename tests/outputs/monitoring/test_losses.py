"""What a user is told of a run that lowers a loss: SFT, DPO, a reward model or distillation."""

import math
import re
from collections import Counter

import pytest

import hybridrl
from hybridrl import Recipe
from hybridrl.core.config.loading import all_keys
from hybridrl.core.config.relevance import why_irrelevant
from hybridrl.outputs.checkpoints.access import find_checkpoint
from hybridrl.outputs.checkpoints.store import CheckpointStore
from hybridrl.outputs.monitoring.diagnoses import CHECKS
from hybridrl.outputs.monitoring.history import History
from hybridrl.outputs.monitoring.statistics import merit_of
from hybridrl.outputs.monitoring.summary import closing_summary
from tests.outputs.monitoring import test_diagnoses
from tests.outputs.monitoring.folders import add_held_out, folder_of, steps_of
from tests.runs import metrics

LATE = "One rank is always late"
HELD_OUT, RISING, STALLED, UNLIKELY, CHANCE, TEACHER = list(CHECKS)[-6:]
ALGORITHMS = ["sft", "dpo", "reward_model", "distill"]


def found(run):
    """Advice must name only keys that the run's algorithm takes."""
    every, algorithm = test_diagnoses.found(run), History.read(run).setting("algorithm.name")
    keys = set(re.findall(r"\w+\.\w+", " ".join(each.text for each in every.values())))
    assert not any(why_irrelevant(key, algorithm, False) for key in keys & set(all_keys(Recipe)))
    return {title: each.text for title, each in every.items()}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_healthy_run_raises_none(algorithm, tmp_path):
    run = folder_of(algorithm, tmp_path, steps_of(algorithm, 300))
    for step, loss in enumerate([0.69, 0.6, 0.55, 0.56]):
        add_held_out(run, 100 * step, loss=loss)
    assert found(run) == {}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_false_alarms_are_rare(algorithm, tmp_path):
    runs = (steps_of(algorithm, 200, seed, noise=0.1 + seed / 150) for seed in range(50))
    raised = [title for steps in runs for title in found(folder_of(algorithm, tmp_path, steps))]
    print(f"In 50 runs: {Counter(raised)}")
    assert len(raised) <= 2


@pytest.mark.parametrize(
    ("algorithm", "level", "title", "advice"),
    [
        ("sft", lambda x: 7 if x else 1.5, RISING, r"1\.\d+ around step 1 to .*train.lr=3e-07"),
        ("sft", lambda x: 2 * math.exp(-9 * x) + 0.5 + (x > 0.8), RISING, "too high"),
        ("sft", lambda x: 1.5, STALLED, "train.lr=5e-06"),
        ("dpo", lambda x: 0, CHANCE, "chosen replies are better"),
        ("reward_model", lambda x: 0, CHANCE, "train.lr=5e-06"),
        ("dpo", lambda x: 20 * x, UNLIKELY, "algorithm.beta=0.3"),
        ("distill", lambda x: 0.5, TEACHER, "too low"),
        ("distill", lambda x: 3 if x else 0.5, TEACHER, "too high"),
    ],
)
def test_each_fault_has_its_diagnosis(algorithm, level, title, advice, tmp_path):
    steps = steps_of(algorithm, 100, level=level, noise=0.02)
    if title == UNLIKELY:
        steps = (row | {"loss": 0.3} for row in steps)
    seen = found(folder_of(algorithm, tmp_path, steps))
    assert list(seen) == [title] and re.search(advice, seen[title])


def test_a_held_out_loss_that_falls_shows_that_a_flat_run_learns(tmp_path):
    run = folder_of("sft", tmp_path, steps_of("sft", 100, level=lambda x: 1.5, noise=0.02))
    add_held_out(run, 0, loss=1.5)
    add_held_out(run, 20, loss=1.47)
    assert found(run) == {}


def test_a_reward_that_rises_may_pull_away_from_the_teacher(tmp_path):
    def with_reward(slope):
        steps = steps_of("distill", 60, level=lambda x: 0.1 + x)
        rows = [x | {"reward/mean": 1 + slope * x["step"], "sampler_entropy": 1} for x in steps]
        return found(folder_of("distill", tmp_path, rows))

    assert with_reward(0.01) == {} and "raise teacher.weight" in with_reward(0)[TEACHER]


@pytest.mark.parametrize(("rows", "expected"), [(500, [HELD_OUT]), (20, [])])
def test_overfitting_names_the_best_step_unless_the_pairs_are_few(rows, expected, tmp_path):
    run = folder_of("dpo", tmp_path, steps_of("dpo", 30))
    for step, loss in enumerate([0.693, 0.5, 0.52, 0.6]):
        add_held_out(run, 10 * step, loss=loss, rows=rows, pair_accuracy=0.5 + step / 10)
    seen = found(run)
    assert list(seen) == expected
    for text in seen.values():
        assert "from 0.5 at step 10 to 0.6 at step 30" in text and "best=eval/test/loss" in text
    assert (
        "  test, held-out loss: 0.693 -> 0.600, pairs right: 0.500 -> 0.800 "
        "(lowest at step 10: 0.500)\n"
    ) in closing_summary(run)


def test_a_late_rank_is_given_more_rows(tmp_path):
    late = {"ranks/slowest": 2, "ranks/slowest_s": 1.5, "ranks/others_s": 1}
    run = folder_of("sft", tmp_path, [row | late for row in steps_of("sft", 10)])
    assert "train.rows_per_step" in found(run)[LATE]


def test_only_a_held_out_loss_is_best_where_it_is_lowest():
    names = ["eval/a/loss", "eval/org/b/loss", "eval/a/parts/loss", "eval/a/margin", "loss"]
    assert [merit_of(name, {name: 2}) for name in names] == [-2, -2, 2, 2, 2]


def train(model, folder, *layers):
    settings = {"model.path": model, "run.dir": str(folder / "run"), "cluster.debug": True}
    return hybridrl.train(Recipe.load(settings, *layers))


def test_a_run_that_overfits_says_so_and_keeps_its_lowest_loss(tiny_model, tmp_path, caplog):
    def rows(letters, completion):
        return [{"prompt": letter, "completion": completion} for letter in letters]

    settings = {
        "algorithm.name": "sft",
        "data": {
            "train": rows("abcd", "1 1 1"),
            "eval": {"name": "x", "rows": rows("efgh", "1 1 2")},
        },
        "train": {"steps": 12, "rows_per_step": 4, "lr": 5e-3},
        "eval.every": 1,
        "checkpoint": {"best": "eval/x/loss", "keep": 1},
    }
    run = train(tiny_model(), tmp_path, settings)
    losses = [row["eval/x/loss"] for row in metrics(run)]
    best = 1 + losses.index(min(losses))
    assert 1 < best < 11 and CheckpointStore(run).steps() == [best, 12]
    assert find_checkpoint(str(run), "best")[1].step == best
    assert re.search(rf"{HELD_OUT}: On x it rose from \S+ at step {best} ", caplog.text)
    line = r"step  1/12  loss \d\.\d+  epoch 1.00  grad \S+  \S+ s  \d+ tokens/s  "
    assert re.search(line, caplog.text) and "a sample" not in caplog.text
    summary = caplog.messages[-1]
    assert "Training loss: " in summary and f"-> {losses[-1]:.3f} (lowest at step {best}" in summary
    assert "reward" not in summary


def test_a_distillation_without_a_reward_speaks_of_none(tiny_model, tmp_path, caplog):
    settings = {
        "algorithm.name": "distill",
        "teacher.path": tiny_model(seed=1),
        "data": {"train": [{"prompt": x} for x in "ab"], "eval": [{"prompt": x} for x in "cd"]},
        "rollout": {"engine": "transformers", "prompts_per_step": 2, "max_new_tokens": 2},
        "train.steps": 5,
    }
    run = train(tiny_model(), tmp_path, settings)
    assert "step 1/5  KL to teacher " in caplog.text and "a sample:" in caplog.text
    assert caplog.messages[-1].count("KL to the teacher: ") == 2
    assert [name for name in metrics(run)[-1] if "reward" in name or "signal" in name] == []
    assert list(found(run)) == ["Most responses are cut off"]
