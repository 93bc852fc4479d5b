"""Why a response got its reward, and finding it."""
# ruff: noqa: RUF001 (the page has a minus sign, a dash and a times sign)

import pytest
import torch

from hybridrl.algorithms.algorithm import overlong_penalty
from hybridrl.cli import main
from hybridrl.outputs.report import contents_of
from tests.outputs.monitoring.folders import add_evaluation, healthy_steps, run_folder, write
from tests.outputs.report.reading import chart, keys_of, line, point_at, rows_of
from tests.runs import EXAM, REWARDS, lines, rollouts, train


def reasons(article):
    names, values = (article.locator(tag).all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def trail(page):
    return [" ".join(text.split()) for text in page.locator(".trail button").all_inner_texts()]


@pytest.fixture(scope="module")
def real_run(tiny_model, tmp_path_factory):
    parts = [{"name": f"{REWARDS}:copies"}, {"name": f"{REWARDS}:varied", "weight": 0.25}]
    settings = {"reward": parts, "data.eval": [EXAM], "train.steps": 4, "eval.every": 4}
    settings |= {"algorithm": {"truncated_penalty": 0.5, "overlong_share": 0.5}}
    settings |= {"checkpoint": {"every": 2, "keep": 2}}
    return train(tiny_model(), tmp_path_factory.mktemp("real"), settings)


def test_a_real_run_shows_its_parts_and_penalties(real_run, opened):
    page = opened(real_run / "report.html")
    assert page.inner_text(".status") == "Finished at step 4"
    page.select_option("[name=group]", "0")
    logged = sorted(rollouts(real_run, 4)[:4], key=lambda row: -row["reward"])
    assert page.inner_text(".answer") == f"reference answer\n{logged[0]['answer']}"
    assert any(row["finish_reason"] == "length" for row in logged)
    for article, row in zip(page.locator("article").all(), logged, strict=True):
        parts = row["reward_parts"]
        expected = {"copies": f"{parts['copies']:g}", "varied": f"{parts['varied']:.3g} × 0.25"}
        if row["finish_reason"] == "length":
            expected["penalty, cut off"] = "−0.5 before the advantage"
        if lost := float(overlong_penalty(torch.tensor(sum(row["loss_mask"])), 12, 0.5)):
            expected["penalty, overlong"] = f"−{lost:.3g} before the advantage"
        assert reasons(article) == expected
    assert page.locator(".tones span").first.inner_text() == "made likelier"
    assert {"Time: step", "Time: train", "Memory: host"} < {x[0] for x in rows_of(page, ".plan")}


def test_what_hybridrl_eval_found_at_several_steps_is_drawn_and_can_be_read(real_run, opened):
    assert main(["eval", str(real_run), "--step=0,2,4"]) == 0
    page, name = opened(real_run / "report.html"), "toy (hybridrl eval)"
    assert page.locator("#evaluation h3").all_inner_texts() == ["toy", name]
    figure = page.locator("#evaluation .grid").last.locator("figure").first
    figure.scroll_into_view_if_needed()
    (summary,) = lines(real_run / "manual_evals/000002/summary.json")
    assert point_at(figure, 0.5) == 2
    assert f" {round(100 * summary['eval/toy/accuracy'], 1):g}% (" in keys_of(figure)[0]
    page.select_option("[name=set]", name)
    assert [x.split(" reward")[0] for x in trail(page) if name in x] == [
        f"{name}, step {step}" for step in (0, 2, 4)
    ]


def test_a_response_shows_the_answer_that_was_read_and_what_failed(tmp_path, opened):
    run = run_folder(tmp_path, healthy_steps(1), ["reward=[{name: auto, weight: 2}, format]"])
    shared = {"answer": {"$type": "Decimal", "value": "1.50"}, "main_part": "gsm8k"}
    judged = [
        {"reward": 2, "extracted": "1.5", "correct": 1, "reward_parts": {"gsm8k": 1}},
        {"reward": 1, "answered": False, "extra_reward": 1, "reward_notes": {"j/why": "<b>vague"}},
        {"status": "error", "error": "It raised", "failed_parts": ["format"], "penalty": -0.5},
        {"reward": None, "status": "unscored"},
    ]
    write(run / "rollouts/000001.jsonl", [line(0, "q", **shared, **each) for each in judged])
    page = opened(run)
    assert page.inner_text(".answer") == "reference answer\n1.50"
    failure = "ranked last in its group, with at most -0.5"
    assert [reasons(each) for each in page.locator("article").all()] == [
        {"answer": "1.5 right", "gsm8k": "1 × 2"},
        {"answer": "none could be read", "j/why": "<b>vague", "other roles": "+1"},
        {"format": "failed", "status error": failure, "error": "It raised"},
        {"status unscored": "left out"},
    ]


def test_a_prompt_is_followed_through_training_and_evaluations(tmp_path, opened):
    run = run_folder(tmp_path, healthy_steps(40))
    for step in range(1, 41):
        groups = [line(group, f"prompt {step}.{group}") for group in range(50)]
        if step in (3, 22, 40):  # The first two are neither chosen steps nor first groups.
            place = 0 if step == 40 else 45
            groups[place] = line(place, "the one", f"said at {step}", reward=step)
        write(run / f"rollouts/{step:06d}.jsonl", groups)
    for step in (0, 20):
        add_evaluation(run, step, [0, 1])
        exam = [line(0, "unseen"), line(1, "the one", f"examined at {step}", correct=1, reward=1)]
        write(run / f"evals/{step:06d}/test.jsonl", exam)
    page = opened(run)
    assert trail(page) == [
        *("test, step 0 reward 1", "step 3 reward 3", "test, step 20 reward 1"),
        *("step 22 reward 22", "step 40 reward 40"),
    ]
    for place, said in enumerate(["examined at 0", "said at 3", "examined at 20", "said at 22"]):
        page.locator(".trail button").nth(place).click()
        assert page.inner_text("article .text") == said
    page.select_option("[name=set]", "test")
    page.select_option("[name=step]", "0")
    assert page.inner_text("article .text") == "examined at 0"


def test_a_search_finds_words_of_prompts_and_responses_and_takes_them_as_text(tmp_path, opened):
    run = run_folder(tmp_path, healthy_steps(2))
    write(run / "rollouts/000001.jsonl", [line(0, "Pears?"), line(1, "Plums?", "f(x) = <b>2</b>")])
    write(run / "rollouts/000002.jsonl", [line(0, "Two pears?")])
    page = opened(run)
    for words, count in {"PEARS": 2, ".*": 0, "f(x) = <b>": 1}.items():
        page.fill("[name=search]", words)
        assert page.locator(".matches button").count() == count
        assert page.inner_text(".matches p").startswith(f"{count} of the page's 3 groups")
    page.click(".matches button")
    assert page.inner_text(".prompt").endswith("Plums?")
    assert page.inner_text("article mark") == "f(x) = <b>"


def test_an_episode_of_many_turns_shows_both_its_ends_with_their_rewards(tmp_path, opened):
    roles = ["assistant", "tool"] * 30
    turns = [{"role": role, "content": f"turn {at}"} for at, role in enumerate(roles)]
    episode = line(0, "q", turns=turns, loss_mask=[0, 1] * 30, turn_rewards=[[59, 0.25]])
    run = run_folder(tmp_path, [row | {"response/turns": 30} for row in healthy_steps(1)])
    write(run / "rollouts/000001.jsonl", [episode])
    page = opened(run)
    shown = page.locator("article .turn").all_inner_texts()
    assert shown[0] == "assistant\nturn 0" and shown[12] == "not shown\n36 messages"
    assert shown[-2:] == ["assistant · reward 0.25\nturn 58", "tool\nturn 59"]
    assert keys_of(chart(page, "Turns")) == ["response/turns 30"]


def test_a_file_that_no_run_wrote_costs_only_its_own_groups(tmp_path):
    run = run_folder(tmp_path, healthy_steps(3))
    write(run / "rollouts/000001.jsonl", [{"group": 0, "prompt": 5, "turns": [1]}, line(1, "q")])
    (run / "rollouts/000002.jsonl").write_bytes(b'\xff{"group": 0, "prompt": [{"ro')
    shown = contents_of(run)["rollouts"]
    assert {step: [x["number"] for x in groups] for step, groups in shown.items()} == {"1": [1]}
