import subprocess
import sys
import threading

import pytest

import hybridrl
from hybridrl.cli import main
from hybridrl.core.episode import Episode
from hybridrl.core.images import ImageRef, ImageSpan
from hybridrl.driver.loop import loop as built_in_loop
from hybridrl.outputs import report
from hybridrl.outputs.monitoring.rollout_log import lines_of
from tests.outputs.monitoring.folders import (
    HOSTILE,
    add_evaluation,
    add_held_out,
    folder_of,
    healthy_steps,
    run_folder,
    steps_of,
    write,
)
from tests.outputs.report.reading import chart, rows_of
from tests.runs import IN_PROCESS, ROOT, toy_recipe, wait_until
from tests.seeing import noise
from tests.tasks.agents.scripted import Scripted, assistant, user


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    steps = [
        row
        | {f"source/{HOSTILE}/reward": 1}
        | ({"response/truncated": 0.9} if row["step"] > 9000 else {})
        for row in healthy_steps(10_000)
    ]
    run = run_folder(tmp_path_factory.mktemp("long"), steps, {"tracking.name": HOSTILE[:-1]})
    add_evaluation(run, 0, [None] * 100 + [1, 0] * 50)
    add_evaluation(run, 10_000, [1, 0] * 100)
    turns = [{"role": "assistant", "content": "call"}, {"role": "tool", "content": HOSTILE}]
    turns[1] |= {"name": "look", "error": True}
    for step in range(100, 10_001, 100):
        prompt = [{"role": "user", "content": f"{step} {HOSTILE}"}]
        shared = {"group": 0, "prompt": prompt, "source": HOSTILE, "loss_mask": [0, 1, 1]}
        shared["answer"] = 42
        rows = [
            {
                "response": HOSTILE + "x" * 9000,
                "reward": 0,
                "advantage": -0.7,
                "finish_reason": "length",
            },
            {"turns": turns, "turn_rewards": [[2, 0.5]], "reward": 1, "advantage": 0.7},
            {"response": "", "reward": None, "advantage": 0, "status": "timeout"},
        ]
        write(run / f"rollouts/{step:06d}.jsonl", [shared | row for row in rows])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10001, "rew')  # As when a run is in the middle of writing.
    command = [sys.executable, "-X", "importtime", "-m", "hybridrl", "report", run]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"{run / 'report.html'}\n"
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    return run


def test_an_agents_episode_is_drawn_as_its_tree_with_the_diagnosis(tmp_path, opened):
    with Scripted("first", "</script>", "other", "more") as endpoint:
        start = [user("A question"), assistant("first")]
        for messages in (start[:1], [*start, user("on")], [user("A quiz")], [*start, user("no")]):
            endpoint.ask(messages)
    parted = {"calls/reused": 0.1, "calls/parting": "Call 2 leaves call 1 after 3 tokens."}
    run = run_folder(tmp_path, [row | parted for row in healthy_steps(3)])
    (run / "rollouts").mkdir(exist_ok=True)
    (run / "rollouts/000003.jsonl").write_text(
        "".join(lines_of(hybridrl.Batch.of([endpoint.episode])))
    )
    page = opened(report.write_report([run], None))
    (article,) = page.locator("article").all()
    assert f"{endpoint.episode.sampled} tokens" in article.inner_text()
    assert article.locator(".root > .call > b").all_inner_texts() == [
        "call 1",
        "call 2, after call 1",
    ]
    forks = article.locator(".fork .fork b, .root > .fork > .call > b").all_inner_texts()
    assert forks == [
        "call 3, forks from call 1 at token 10",
        "call 4, forks from call 2 at token 42",
    ]
    assert "</script>" in article.locator(".root > .call").last.inner_text()
    finding = page.inner_text(".finding")
    assert "do not share their prefixes" in finding and parted["calls/parting"] in finding


def test_an_image_stands_in_its_prompt_unless_its_file_is_gone(tmp_path, opened):
    spans = []
    for name in ("here.png", "gone.png"):
        noise(len(spans), (400, 200)).save(file := tmp_path / name)
        spans.append(ImageSpan(ImageRef.of(file.read_bytes(), str(file)), 0, 1))
    file.unlink()
    prompt = [user(f"Compare {spans[0].image.mark} with {spans[1].image.mark}")]
    episode = Episode.of([5, 6], [0, 1], prompt=prompt, model_inputs={"images": spans})
    run = run_folder(tmp_path / "run", healthy_steps(3))
    (run / "rollouts").mkdir(exist_ok=True)
    (run / "rollouts/000003.jsonl").write_text("".join(lines_of(hybridrl.Batch.of([episode]))))
    page = opened(report.write_report([run], None))
    page.wait_for_function("document.querySelector('.prompt img').naturalWidth == 192")
    assert page.locator("img").count() == 1 and spans[1].image.mark in page.inner_text(".prompt")


def test_a_long_run_in_the_browser(long_run, opened):
    page = opened(long_run / "report.html")
    chart(page, "Reward")
    assert "From step 9,005 to 10,000, which is the latest." in page.inner_text(".finding")
    accuracy, answered, correctness = page.locator("#evaluation tr:has(td)").all_inner_texts()
    assert "rose\t25% → 50%\t+18.7 to +30.8 points" in accuracy and "50% → 100%" in answered
    assert "no change\t50% → 50%" in correctness
    assert "reshard (3.9% overall) 0.6 s" in page.inner_text("#resources")
    painted = """canvases => canvases.map(c =>
        c.getContext("2d").getImageData(0, 0, c.width, c.height).data.some(
            (blue, i, all) => i % 4 == 2 && blue - all[i - 2] > 100))"""
    assert page.eval_on_selector_all("#curves canvas", painted) == [True] * 9

    best, worst, unscored = page.locator("article").all()
    assert "reward 1" in best.inner_text() and "advantage +0.7" in best.inner_text()
    assert best.locator(".observed").inner_text().startswith("tool · look · failed\n</script><img")
    assert best.locator(".turn").first.inner_text() == "assistant · reward 0.5\ncall"
    assert "cut off" in worst.inner_text() and "timeout" in unscored.inner_text()
    assert best.bounding_box()["y"] == worst.bounding_box()["y"]
    page.select_option("[name=step]", "100")
    assert page.inner_text(".prompt").startswith("user\n100 </script>")
    assert page.inner_text(".prompt").endswith("reference answer\n42")

    page.click("text=Every other metric")
    chart(page, "capped_share")
    assert page.inner_text("h1").startswith("</script><img")
    assert page.locator("img").count() == 0 and page.evaluate("window.hacked") is None
    assert not {"\x1b", "\u202e"} & set(page.text_content("main"))
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_runs_are_compared_even_if_one_is_old_and_one_has_no_step(opened, tmp_path, capsys):
    settings = ["train.lr=3e-6", "reward={name: own.py:f, args: {limit: .inf}}"]
    runs = [run_folder(tmp_path / "a", healthy_steps(50), settings)]
    write(tmp_path / "a/rollouts/000001 (copy).jsonl", [])
    runs += [run_folder(tmp_path / "empty", []), ROOT / "tests/fixtures/format_1/grpo"]
    assert main(["report", *map(str, runs)]) == 0
    assert capsys.readouterr().out == f"{tmp_path}/a/comparison.html\n"
    page = opened(tmp_path / "a/comparison.html")
    assert [row[1] for row in rows_of(page, "header")] == ["a", "empty", "grpo"]
    page.click("header >> text=Where the recipes differ")
    assert page.locator("#curves figure").first.locator(".key").count() == 2
    assert "train.lr\t0.000003\t0.000001\t0.01" in page.inner_text(".recipe")
    assert "train.weight_decay" not in page.inner_text(".recipe")


@pytest.mark.parametrize("staleness", [0, 0.5])
def test_what_has_nothing_to_show_is_passed_over(opened, tmp_path, staleness):
    run = run_folder(tmp_path, [row | {"staleness/mean": staleness} for row in healthy_steps(3)])
    shared = {"prompt": [], "source": "s", "response": "r", "reward": 1, "loss_mask": [1]}
    rows = [shared | {"group": group, "advantage": group % 2} for group in range(3)]
    write(run / "rollouts/000003.jsonl", rows)
    assert main(["report", str(run)]) == 0
    page = opened(run / "report.html")
    assert ("Staleness" in page.inner_text("#curves")) == bool(staleness)
    assert "advantage +1" in page.inner_text("article")


def test_each_objective_opens_with_its_own_charts_and_names_its_rows(opened, tmp_path):
    def titles(section):
        captions = page.locator(f"#{section} figcaption").all_inner_texts()
        return [each.partition("\n")[0] for each in captions]

    runs = {x: folder_of(x, tmp_path / x, steps_of(x, 9)) for x in ("dpo", "sft", "distill")}
    shared = {"group": 0, "prompt": [], "source": "s", "response": "r", "loss_mask": [1]}
    for (name, run), rewards in zip(runs.items(), ([1, 0], [None], [0]), strict=True):
        write(run / "rollouts/000009.jsonl", [shared | {"reward": each} for each in rewards])
        for step, loss in ((0, 0.7), (9, 0.5)):
            add_held_out(
                run, step, loss=loss, **{"pair_accuracy": 1.2 - loss} if name == "dpo" else {}
            )

    page = opened(report.write_report([runs["dpo"]], None))
    assert titles("curves")[:3] == ["Loss", "Pairs right", "Margin"]
    assert titles("evaluation") == ["Held-out loss", "Pairs right"]
    assert "Pairs right on test\n50% → 70%" in page.inner_text(".tiles")
    assert page.locator(".scores b").all_inner_texts() == ["chosen", "rejected"]
    assert "reward" not in page.inner_text("#groups") and "sampled" not in page.inner_text("main")
    for name, first in (("sft", "Loss"), ("distill", "KL to the teacher")):
        page = opened(report.write_report([runs[name]], None))
        assert titles("curves")[0].startswith(first) and "0.7 → 0.5" in page.inner_text(".tiles")
        assert "reward" not in page.inner_text("main").lower()

    grpo = run_folder(tmp_path / "grpo", [row | {"loss": 0} for row in healthy_steps(9)])
    page = opened(report.write_report([grpo, runs["sft"], runs["distill"]], None))
    assert page.locator("#curves figure").first.locator(".key").count() == 1
    assert titles("evaluation") == ["Held-out loss", "KL to the teacher"]
    assert "Reward" in titles("curves")


def test_what_is_no_run_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "Name a run's folder" in capsys.readouterr().err


def test_the_report_is_refreshed_beside_a_loop_that_never_waits_for_it(
    tiny_model, tmp_path, monkeypatch
):
    page_of, released = report.page_of, threading.Event()
    monkeypatch.setattr(report, "_REFRESH_EVERY_S", 0)
    monkeypatch.setattr(report, "_FILES_ARRIVE_S", 0.01)
    monkeypatch.setattr(report, "page_of", lambda *a: released.wait() and page_of(*a))
    page = tmp_path / "run/report.html"

    def loop(run):
        try:
            built_in_loop(run)
            assert not page.exists()
        finally:
            released.set()
        wait_until(lambda: page.exists() and '"step":2' in page.read_text(), 60)

    hybridrl.train(toy_recipe(tiny_model(), tmp_path, IN_PROCESS), loop)


def test_a_url_is_refused_as_one(capsys):
    assert main(["report", "s3://bucket/run"]) == 2
    assert "not from a URL" in capsys.readouterr().err
