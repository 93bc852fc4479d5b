"""Whole runs whose data is steered."""

import json
import signal
from collections import Counter

import pytest

import hybridrl
from hybridrl.core.errors import InputError, RunError, StopRequested
from hybridrl.driver.loop import loop
from tests import seeing
from tests.manual.pages import blocks
from tests.runs import (
    IN_PROCESS,
    ROOT,
    Command,
    assert_identical,
    lines,
    metrics,
    rollouts,
    toy_recipe,
    train,
)

OWN = ROOT / "tests/rollout/curricula.py"
BY_LETTER = {"reward": f"{OWN}:by_letter", "scoring.proof": False}
TWO_SOURCES = [
    {"name": name, "rows": [{"prompt": f"{n} {x}", "answer": x} for n in "012" for x in letters]}
    for name, letters in (("easy", "ac"), ("hard", "cd"))
]
EVERYTHING = {
    **BY_LETTER,
    "data.train": TWO_SOURCES,
    "algorithm.name": "dapo",
    "curriculum": {
        "by_difficulty": True,
        "retire_after": 2,
        "weights": {"hard": {1: 0, 3: 2}},
        "max_new_tokens": {1: 4, 4: 8},
        "hook": f"{OWN}:retrying",
    },
}


def prompts_in(run, step):
    return [each["prompt"][-1]["content"] for each in rollouts(run, step)[::4]]


def manifest(run, step):
    return json.loads((run / f"checkpoints/{step:06d}/checkpoint.json").read_text())


def stopping_after(last):
    def stopping(run):
        record = run.record
        run.record = lambda step, *rest: (
            record(step, *rest),
            step == last and run.watchdog.stop.set(),
        )
        loop(run)

    return stopping


def test_every_run_says_how_each_prompt_did(tiny_model, tmp_path):
    run = train(tiny_model(), tmp_path, BY_LETTER, {"train.steps": 6})
    logged = {}
    for step in range(1, 7):
        episodes = rollouts(run, step)
        for group in (episodes[start : start + 4] for start in range(0, 16, 4)):
            logged.setdefault(group[0]["row_id"], []).append(sum(x["reward"] for x in group) / 4)
    rows = {row.pop("row_id"): row for row in lines(run / "pass_rates.jsonl")}
    assert len(rows) == 12
    for name, rates in logged.items():
        expected = dict.fromkeys(("pass_rate", "overall"), sum(rates) / 2)
        assert rows[name] == {"source": "toy", "groups": 2, "retired": False, **expected}
    first, *_, last = metrics(run)
    assert (first["prompts/seen"], last["prompts/seen"]) == (4, 12)
    assert last["prompts/solved"] == sum(rates[-1] == 1 for rates in logged.values()) / 12
    assert last["prompts/never_solved"] == pytest.approx(0.25)


def test_a_retired_prompt_is_not_drawn_again(tiny_model, tmp_path):
    run = train(tiny_model(), tmp_path, BY_LETTER, {"train.steps": 8, "curriculum.retire_after": 1})
    drawn = Counter(x for step in range(1, 9) for x in prompts_in(run, step))
    assert {count for prompt, count in drawn.items() if prompt[-1] in "ab"} == {1}
    assert min(count for prompt, count in drawn.items() if prompt[-1] == "d") > 3
    retired = sum(row["retired"] for row in lines(run / "pass_rates.jsonl"))
    assert metrics(run)[-1]["prompts/retired"] == retired >= 6


def test_schedules_set_the_sources_the_length_and_its_penalty(tiny_model, tmp_path):
    schedules = {"weights": {"easy": {3: 0}, "hard": {1: 0, 2: 3}}, "max_new_tokens": {1: 2, 2: 6}}
    settings = {
        "data.train": TWO_SOURCES,
        "algorithm": {"advantage": "group_mean", "overlong_share": 1.0},
        "curriculum": schedules,
        "train.steps": 3,
    }
    run = train(tiny_model(), tmp_path, settings)
    for step, (limit, hard) in enumerate([(2, 0), (6, 12), (6, 16)], 1):
        episodes = rollouts(run, step)
        assert sum(each["source"] == "hard" for each in episodes) == hard
        assert max(sum(each["loss_mask"]) for each in episodes) == limit
        assert metrics(run)[step - 1]["response/limit"] == limit
        totals = [each["reward"] - sum(each["loss_mask"]) / limit for each in episodes]
        expected = [x - sum(totals[n // 4 * 4 :][:4]) / 4 for n, x in enumerate(totals)]
        assert [each["advantage"] for each in episodes] == pytest.approx(expected, abs=1e-6)


def test_a_hook_that_changes_nothing_leaves_the_run_as_it_was(tiny_model, tmp_path):
    plain = train(tiny_model(), tmp_path / "a", {"train.steps": 4})
    settings = {"train.steps": 4, "curriculum.hook": lambda prompts: prompts}
    assert_identical(train(tiny_model(), tmp_path / "b", settings), plain)


def test_a_hook_chooses_edits_and_makes_rows(tiny_model, tmp_path, caplog):
    def hook(step, data, pass_rates, scored):
        if step == 1:
            return data[:4]
        hardest, edited = data[pass_rates[:4].argmin()], data[0]
        assert step > 2 or (scored[3].rewards, hardest.pass_rate) == ([0.0] * 4, 0.0)
        edited["prompt"] += " 9" * 20
        too_long = {"prompt": "a " * 50, "answer": "a"}
        return [hardest, edited, too_long, {"question": "b", "answer": "d", "id": 7}, data[1]]

    settings = {"curriculum.hook": hook, "data.max_prompt_tokens": 40}
    run = train(tiny_model(), tmp_path, BY_LETTER, settings)
    assert prompts_in(run, 2) == ["0 d", "0 a" + " 9" * 20, "b", "0 b"]
    groups = [(x["source"], x["reward"]) for x in rollouts(run, 2)[::4]]
    assert groups == [("toy", 0), ("made", 1), ("made", 0), ("toy", 1)]
    assert rollouts(run, 2)[8]["row_id"] == "7"
    assert [x["groups"] for x in lines(run / "pass_rates.jsonl")] == [1, 2, 1, 2]
    assert [line["prompts/made"] for line in metrics(run)] == [0, 2]
    assert metrics(run)[0]["prompts/too_long"] == 1


def test_killed_and_resumed_under_dynamic_sampling_it_is_bit_identical(tiny_model, tmp_path):
    settings = EVERYTHING, {"train.steps": 14, "checkpoint.every": 3}
    whole = train(tiny_model(), tmp_path / "whole", *settings)
    recipe = toy_recipe(tiny_model(), tmp_path / "killed", IN_PROCESS, *settings)
    with Command(recipe, {"OMP_NUM_THREADS": "1"}) as command:
        command.wait_for_step(7)
        command.process.send_signal(signal.SIGKILL)
        command.process.wait()
    assert 7 <= command.steps_logged() < 14
    resumed = hybridrl.train(recipe)
    assert_identical(resumed, whole)
    assert lines(resumed / "pass_rates.jsonl") == lines(whole / "pass_rates.jsonl")
    assert manifest(resumed, 14)["steering"] == manifest(whole, 14)["steering"]
    logged = metrics(whole)
    assert max(line["sampling/groups_drawn"] for line in logged) > 4
    assert min(logged[-1][f"prompts/{x}"] for x in ("retired", "made")) > 0
    assert not any(x["source"] == "hard" for step in (1, 2) for x in rollouts(whole, step))


def test_made_prompts_in_flight_survive_a_resume(tiny_model, tmp_path, token_by_token):
    def counting(state):
        first = state["next"] = state.get("next", -3) + 3
        return [{"prompt": " ".join(f"{number:02d}")} for number in range(first, first + 3)]

    steered = {"hook": counting, "max_new_tokens": {1: 9, 5: 3}}
    settings = {"curriculum": steered, "rollout.max_staleness": 2, "train.steps": 7}
    recipe, stopping = toy_recipe(tiny_model(), tmp_path, IN_PROCESS, settings), stopping_after(3)
    with pytest.raises(StopRequested):
        hybridrl.train(recipe, stopping)
    saved = manifest(tmp_path / "run", 3)["steering"]
    assert saved["owed"] and saved["waiting"]
    run = hybridrl.train(recipe, stopping)
    trained = [int(x.replace(" ", "")) for step in range(1, 8) for x in prompts_in(run, step)]
    assert sorted(trained) == list(range(28))
    episodes = [each for step in range(1, 8) for each in rollouts(run, step)]
    assert {each["context"]["max_new_tokens"] for each in episodes} == {9, 3}
    assert all(sum(x["loss_mask"]) <= x["context"]["max_new_tokens"] for x in episodes)


@pytest.mark.parametrize(
    "layout",
    [{}, pytest.param({"cluster.devices": 2, "rollout.devices": 1}, marks=pytest.mark.slow)],
    ids=["colocated", "dedicated"],
)
def test_everything_works_under_staleness(layout, tiny_model, tmp_path):
    settings = EVERYTHING, layout, {"rollout.max_staleness": 2}
    train(tiny_model(), tmp_path, *settings, {"train.steps": 4})
    run = train(tiny_model(), tmp_path, *settings, {"train.steps": 8})
    logged = metrics(run)
    assert max(line["staleness/max"] for line in logged) <= 2
    drawn = sum(x["sampling/groups_drawn"] - x["prompts/made"] for x in logged)
    assert sum(row["groups"] for row in lines(run / "pass_rates.jsonl")) == drawn > 0
    assert any(x.endswith(" 9") for step in range(1, 9) for x in prompts_in(run, step))


def sampling(run):
    for step in run.remaining_steps():
        rows = [*run.rollouts.next_prompts(), {"prompt": "a b", "answer": "b"}]
        batch = run.algorithm.with_advantages(run.rollouts.sample(rows))
        run.record(step, batch, run.update(batch, step))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"algorithm.name": "dapo"}, "algorithm.sampling_rounds=4"),
        ({"rollout.max_staleness": 1}, "rollout.max_staleness=1"),
        ({"curriculum.by_difficulty": True}, "curriculum.by_difficulty"),
    ],
)
def test_a_setting_that_a_loop_bypasses_is_refused(settings, named, tiny_model, tmp_path):
    with pytest.raises(InputError, match=f"so {named} would have no effect"):
        hybridrl.train(toy_recipe(tiny_model(), tmp_path, IN_PROCESS, settings), sampling)
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_loop_may_sample_a_row_of_its_own(tiny_model, tmp_path):
    run = hybridrl.train(toy_recipe(tiny_model(), tmp_path, IN_PROCESS), sampling)
    assert prompts_in(run, 2)[4:] == ["a b"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"algorithm.name": "sft"}, "retire_after has no effect under algorithm.name=sft"),
        ({"rollout.replay": "runs/a/rollouts"}, "retire_after has no effect under rollout.replay"),
        ({"curriculum.max_new_tokens.9": 600}, "Set rollout.max_new_tokens=600"),
        ({"curriculum.max_new_tokens": {0: 5}}, "curriculum.max_new_tokens.0: .*greater than 0"),
    ],
)
def test_a_key_that_cannot_work_is_refused(settings, said):
    with pytest.raises(InputError, match=said):
        hybridrl.Recipe.load({"curriculum.retire_after": 2}, settings)


@pytest.mark.parametrize(
    ("settings", "error", "said"),
    [
        ({"weights": {"hard": {1: 1}}}, InputError, "no source 'hard'. It has toy"),
        ({"weights": {"toy": {9: 0}}}, InputError, "in step 9 every weight is 0"),
        ({"hook": lambda rows: rows}, InputError, "cannot be given 'rows'. It may take"),
        ({"hook": lambda: None}, InputError, "returned None. Return a list of rows"),
        ({"hook": lambda prompts: []}, InputError, "no usable prompt for step 1"),
        ({"hook": lambda: ["a b"]}, InputError, "a row must have named columns"),
        ({"hook": lambda: [{"prompt": "a"}]}, InputError, "cannot be used: .*needs 'answer'"),
        ({"hook": lambda state: state.update(a={1}) or []}, InputError, "only JSON values"),
        ({"hook": lambda: 1 / 0}, RunError, "raised ZeroDivisionError.* for step 1"),
    ],
)
def test_a_bad_curriculum_says_what_is_wrong(settings, error, said, tiny_model, tmp_path):
    with pytest.raises(error, match=said):
        train(tiny_model(), tmp_path, BY_LETTER, {"curriculum": settings})


def test_a_reward_that_gives_no_pass_rate_is_refused(tiny_model, tmp_path):
    settings = {"reward": f"{OWN}:out_of_ten", "curriculum.retire_after": 1}
    with pytest.raises(InputError, match="takes 1 for a right response, and out_of_ten gave 7"):
        train(tiny_model(), tmp_path, settings)


def test_a_branch_steers_by_the_pass_rates_of_its_trunk(tiny_model, tmp_path):
    trunk = train(tiny_model(), tmp_path / "a", BY_LETTER, {"train.steps": 3})
    settings = {"run.start_from": str(trunk / "checkpoints/000003"), "train.steps": 5}
    run = train(tiny_model(), tmp_path / "b", BY_LETTER, settings, {"curriculum.retire_after": 1})
    assert {x[-1] for step in (4, 5) for x in prompts_in(run, step)} == {"c", "d"}


def test_a_row_that_is_edited_keeps_its_image(vision_model, tmp_path):
    model = vision_model(next(iter(seeing.FAMILIES)))
    rows = [{"prompt": "<image> a", "answer": "a", "images": [seeing.noise(0)]}]
    settings = {
        "data.train": seeing.save_rows(tmp_path / "data", rows),
        "rollout": {"prompts_per_step": 2, "max_new_tokens": 2},
        "curriculum.hook": lambda data: [data[0], {**data[0], "prompt": "<image> a b"}],
        "train.steps": 1,
    }
    plain, made = rollouts(train(model, tmp_path, settings), 1)[::4]
    assert made["source"] == "made" and made["images"] == plain["images"] != []


def test_the_hook_of_the_manual_works_as_printed(tiny_model, tmp_path):
    (block,) = blocks("python", page="curriculum.md")
    exec(block.text, names := {})
    rows = [{"prompt": x, "answer": x, "hint": "9"} for x in "abcd"]
    settings = {"data.train": rows, "curriculum.hook": names["choose"]}
    run = train(tiny_model(), tmp_path, BY_LETTER, settings)
    assert "d Hint: 9" in prompts_in(run, 2)
