"""Rankings of runs whose folders are written here, so that the right answer is known."""

import json
import math
import os

import numpy as np
import pytest
import yaml

from hybridrl.core.config.loading import merge
from hybridrl.core.errors import InputError
from hybridrl.outputs.monitoring.comparison import compare
from hybridrl.outputs.monitoring.seed_statistics import interval_of_difference, t_quantile
from hybridrl.outputs.monitoring.statistics import paired_change


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(folder, settings, right=None, prompts=None, state="finished", extra=None, **metrics):
    """Write a run of four steps. `right` has each prompt's outcome, and `metrics` each step's."""
    write(folder / ".hybridrl", [{"recipe.yaml": True}])
    (folder / "recipe.yaml").write_text(yaml.dump(merge({"train.steps": 4}, settings)))
    write(folder / "plan.json", [{"steps": 4}])
    metrics = metrics or {"reward/mean": [0.0] * 4}
    steps = len(next(iter(metrics.values())))
    rows = [{"step": n + 1, **{k: v[n] for k, v in metrics.items()}} for n in range(steps)]
    write(folder / "metrics.jsonl", rows)
    if state:
        write(folder / "status.json", [{"state": state, "step": steps, "reason": "a reason"}])
    if right is not None:
        prompts, evals = prompts or range(len(right)), folder / "evals" / f"{steps:06d}"
        rows = [
            {"group": n, "prompt": [{"content": str(x)}], "correct": y, "row_id": f"row {n}"}
            for n, (x, y) in enumerate(zip(prompts, right, strict=True))
        ]
        write(evals / "exam.jsonl", rows)
        summary = {"eval/exam/accuracy": np.mean(right), "eval/exam/accuracy_low": 0}
        write(evals / "summary.json", [{"step": steps, **summary, **(extra or {})}])
    return folder


def first(count, of=100):
    return [1.0] * count + [0.0] * (of - count)


def grid(folder, counts):
    for rate, own in counts.items():
        for seed, count in enumerate(own):
            run(folder / str(rate) / str(seed), {"train.lr": rate, "run.seed": seed}, first(count))
    return compare(folder)


def test_a_folder_of_runs_is_ranked_by_means_over_seeds(tmp_path):
    found = grid(tmp_path, {1e-4: (20, 22), 1e-3: (80, 82), 1e-2: (40, 41)})
    assert [(x.label, x.mean) for x in found.ranking] == [
        ("train.lr=0.001", pytest.approx(0.81)),
        ("train.lr=0.01", pytest.approx(0.405)),
        ("train.lr=0.0001", pytest.approx(0.21)),
    ]
    assert str(found).endswith("The best is train.lr=0.001, and it beats every other setting.")
    as_json = json.loads(json.dumps(found.to_json(), allow_nan=False))
    assert (as_json["best"], as_json["prompts"]) == ("train.lr=0.001", 100)
    second = as_json["ranking"][1]
    assert second["low"] < second["difference"] < second["high"] < 0 and second["is_worse"]


def test_a_gap_within_the_spread_of_the_seeds_is_no_win(tmp_path):
    assert "beats" in grid(tmp_path / "steady", {1e-3: (60, 60), 1e-2: (45, 45)}).verdict
    verdict = grid(tmp_path / "lucky", {1e-3: (80, 40), 1e-2: (45, 45)}).verdict
    assert "The best is train.lr=0.001, but it cannot be told from train.lr=0.01." in verdict


def test_one_seed_each_gives_the_paired_interval_whatever_the_order_of_the_prompts(tmp_path):
    a = run(tmp_path / "a", {"train.lr": 1e-3}, first(60))
    b = run(tmp_path / "b", {"train.lr": 1e-2}, first(50)[::-1], range(99, -1, -1))
    found, expected = compare(a, b), paired_change(list(zip(first(60), first(50), strict=True)))
    assert (found.ranking[1].low, found.ranking[1].high) == pytest.approx(expected[2:4])
    assert "luck of the seed" in str(found)


@pytest.mark.parametrize("freedom, value", [(1, 12.706), (2, 4.303), (5, 2.571), (120, 1.980)])
def test_the_quantile_is_that_of_the_tables(freedom, value):
    assert t_quantile(freedom) == pytest.approx(value, abs=1e-3)


def test_without_prompts_the_interval_is_welchs():
    ours, theirs = np.array([[1.0], [2.0], [3.0]]), np.array([[5.0], [6.0], [7.0]])
    half = 2.776 * math.sqrt(2 / 3)  # Four degrees of freedom.
    found = interval_of_difference(ours, theirs, [ours, theirs], False)
    assert found == pytest.approx((-4 - half, -4 + half), abs=1e-3)


@pytest.mark.parametrize("seeds", [(2, 2), (3, 3), (1, 3)])
@pytest.mark.parametrize("spread", [0.0, 1.0])
def test_equal_settings_are_seldom_told_apart(seeds, spread):
    draw, wrong = np.random.default_rng(0), 0
    for _ in range(400):
        ease = draw.normal(0, 1.5, 60)
        tables = [
            (draw.logistic(size=(n, 60)) < ease + draw.normal(0, spread, (n, 1))).astype(float)
            for n in seeds
        ]
        low, high = interval_of_difference(*tables, tables, True)
        wrong += not low <= 0 <= high
    assert wrong / 400 < 0.08


def test_runs_are_ranked_on_the_prompts_that_they_share(tmp_path):
    a = run(tmp_path / "a", {"train.lr": 1e-3}, first(50), range(100))
    b = run(tmp_path / "b", {"train.lr": 1e-2}, first(10), range(50, 150))
    found = compare(a, b)
    assert [(x.keys["train.lr"], x.mean) for x in found.ranking] == [(1e-2, 0.2), (1e-3, 0.0)]
    assert "share only 50 of 100" in str(found)
    apart = compare(a, run(tmp_path / "c", {"train.lr": 1.0}, first(1), range(100, 200)))
    assert "judged on different prompts" in apart.verdict and apart.ranking[1].low is None


def test_prompts_that_are_worded_differently_pair_by_their_rows(tmp_path):
    run(tmp_path / "a", {"data.system_prompt": "Think."}, first(50), range(100))
    run(tmp_path / "b", {"data.system_prompt": "Guess."}, first(10), range(100, 200))
    assert compare(tmp_path).prompts == 100


def test_a_prompt_that_was_too_long_for_one_run_is_wrong_there(tmp_path):
    run(tmp_path / "a", {"train.lr": 1.0}, [1.0] * 5, extra={"eval/exam/too_long": 5})
    run(tmp_path / "b", {"train.lr": 2.0}, first(8, 9), extra={"eval/exam/too_long": 1})
    assert [x.mean for x in compare(tmp_path).ranking] == [0.8, 0.5]


@pytest.mark.parametrize("state", ["failed", "stopped", "going", None])
def test_a_run_that_has_not_finished_is_left_out_unless_a_step_is_named(tmp_path, state):
    run(tmp_path / "a", {"train.lr": 1.0}, **{"reward/mean": [0.1, 0.2, 0.3, 0.4]})
    run(tmp_path / "b", {"train.lr": 2.0}, state=state, **{"reward/mean": [0.8, 0.9]})
    found = compare(tmp_path)
    assert [x.mean for x in found.ranking] == [pytest.approx(0.35), None]
    assert f"Left out: {tmp_path / 'b'}." in str(found)
    assert [x.mean for x in compare(tmp_path, step=2).ranking] == [0.9, 0.2]


def test_a_loss_is_best_when_lowest_and_one_that_is_not_finite_never_wins(tmp_path):
    for rate, last in {1.0: 2.0, 2.0: 1.0, 3.0: None, 4.0: 1e300}.items():
        losses = {"eval/exam/loss": [3.0, 3.0, 0.1, last]}
        run(tmp_path / str(rate), {"algorithm.name": "sft", "train.lr": rate}, **losses)
    found = compare(tmp_path)
    assert [x.mean for x in found.ranking] == [1.0, 2.0, 1e300, None]
    assert "not finite at step 4" in str(found) and "cannot be told" in found.verdict
    assert compare(tmp_path, lowest=False).best.keys == {"train.lr": 4.0}


def test_labels_name_what_differs_and_fall_back_on_folders(tmp_path):
    one = run(tmp_path / "one", {"cluster.devices": 1})
    other_seed = run(tmp_path / "seed", {"cluster.devices": 2, "run.seed": 1})
    two = run(tmp_path / "two", {"cluster.devices": 2})
    copy = run(tmp_path / "copy", {"cluster.devices": 1})

    def labels(*runs):
        return [x.label for x in compare(*runs).ranking]

    assert labels(one, other_seed, one) == [os.path.relpath(tmp_path)]
    assert labels(one, two) == ["cluster.devices=1", "cluster.devices=2"]
    assert labels(one, copy) == ["one", "copy"]
    write(copy / "changes.jsonl", [{"step": 3, "key": "train.lr", "from": 0.5, "to": 1e-6}])
    assert labels(one, copy)[1].startswith("train.lr=0.5, ")


def test_bad_input_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no readable recipe\.yaml"):
        compare(tmp_path)
    run(tmp_path / "a", {}, first(3))
    with pytest.raises(InputError, match="Did you mean eval/exam/accuracy"):
        compare(tmp_path, metric="eval/exam/acuracy")
