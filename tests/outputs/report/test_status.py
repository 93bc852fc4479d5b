"""The page says first how its run stands."""

import shutil
import time

import pytest
import torch

import hybridrl
from hybridrl.outputs import report
from hybridrl.outputs.report import write_report
from hybridrl.outputs.run_dir import locked
from tests.outputs.monitoring.folders import HOSTILE, healthy_steps, run_folder, write
from tests.outputs.report.reading import (
    chart,
    keys_of,
    line,
    point_at,
    set_status,
    shown_steps,
    zoom_to,
)
from tests.runs import ROOT, train, wait_until

RED_PIXELS = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
    .data.some((red, i, all) => i % 4 == 0 && red - all[i + 2] > 120 && all[i + 3] == 255)"""


def test_a_run_whose_loss_is_not_finite_leaves_a_page_that_says_so(tiny_model, tmp_path, opened):
    class Spoiling(hybridrl.PolicyWorker):
        def update(self, batch, *args):
            spoilt = batch.with_tokens(advantages=batch["advantages"] * torch.nan)
            return super().update(spoilt if self.trainer.updates >= 2 else batch, *args)

    with pytest.raises(hybridrl.RunError):
        train(tiny_model(), tmp_path, {"roles.policy.worker": Spoiling, "train.steps": 9})
    page = opened(tmp_path / "run/report.html")
    status = page.inner_text("header .status").lower()
    assert status.startswith("failed. stopped at step 7: the gradient was not finite")
    assert page.title() == "run · Failed · hybridrl"
    found = page.inner_text("#diagnoses")
    assert "loss was not finite\nFrom step 3 to 7" in found and "Nothing was" not in found
    norm = chart(page, "Gradient norm")
    assert keys_of(norm) == ["grad_norm not finite"] and norm.locator("canvas").evaluate(RED_PIXELS)
    assert point_at(norm, 1 / 6) == 2 and float(keys_of(norm)[0].split()[1]) > 0


def test_a_chart_without_a_finite_value_stays(tmp_path, opened):
    broken = {"grad_norm": None, "loss": None, "logprob_gap": None, "reward/correct": None}
    page = opened(run_folder(tmp_path, [row | broken for row in healthy_steps(5)]))
    assert keys_of(chart(page, "Loss")) == ["loss not finite"]
    assert chart(page, "Gradient norm").locator("canvas").evaluate(RED_PIXELS)
    # A healthy run may have no gap, and no share of right answers.
    assert keys_of(chart(page, "Gap")) == ["logprob_gap no finite value"]
    assert page.locator(".finding").count() == 2 and "Right answers" not in page.inner_text("main")


@pytest.mark.parametrize(
    ("state", "reason", "said"),
    [
        ("finished", "", "Finished at step 5"),
        ("stopped", "it got SIGTERM", "Stopped at step 5: it got SIGTERM"),
        ("failed", HOSTILE, "Failed. Stopped at step 5: </script><img src=x"),
        ("going", "", "Killed at step 5: "),  # Nobody holds its lock.
    ],
    ids=["finished", "stopped", "failed", "killed"],
)
def test_only_a_run_that_is_well_gets_a_green_word(tmp_path, opened, state, reason, said):
    set_status(run := run_folder(tmp_path, healthy_steps(5)), state, 5, reason)
    page = opened(run)
    assert page.inner_text("header .status").startswith(said)
    assert page.locator(".finding.none").count() == (state == "finished")
    assert page.locator("img, [type=checkbox]").count() == 0


@pytest.mark.parametrize("name", ["grpo", "ppo", "lora"])
def test_a_stored_run_opens_and_claims_no_status(tmp_path, opened, name):
    page = opened(shutil.copytree(ROOT / "tests/fixtures/format_1" / name, tmp_path / name))
    assert page.inner_text(".status").startswith("The log ends at step 1.")
    assert keys_of(chart(page, "Reward")) and page.locator("article .why").count() == 4
    assert "Memory: host" in page.inner_text(".plan")


def test_a_live_page_reloads_and_keeps_the_readers_place(tmp_path, opened):
    steps = list(healthy_steps(60))
    set_status(run := run_folder(tmp_path, steps[:40]), "going", 0)
    for step in (10, 40):
        write(run / f"rollouts/{step:06d}.jsonl", [line(0, f"asked at {step}")])
    with locked(run):
        page = opened(run, clock=True)
        assert page.inner_text(".status").startswith("Going at step 40, as of ")
    zoom_to(page, 10, 20)
    page.select_option("[name=step]", "10")
    page.fill("[name=search]", "asked")
    write(run / "metrics.jsonl", steps)
    set_status(run, "finished", 60)
    write_report([run], None)
    with page.expect_event("load"):
        page.clock.fast_forward(31_000)
    assert page.inner_text(".status") == "Finished at step 60" and shown_steps(page) == [10, 20]
    assert "asked at 10" in page.inner_text(".prompt") and page.locator("mark").count() == 3
    assert page.evaluate("scrollY") > 500


def test_a_resumed_run_replaces_its_old_page_before_its_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_REFRESH_EVERY_S", 0)
    monkeypatch.setattr(report, "_FILES_ARRIVE_S", 0.01)
    write_report([run := run_folder(tmp_path, healthy_steps(5))], None)
    set_status(run, "going", 5)
    with locked(run):
        pages = []
        live = report.LiveReport(run, lambda _, text: pages.extend(text))
        assert '"state":"going"' in wait_until(lambda: pages, 20)[0]
        live.close()


def test_the_page_that_a_killed_run_left_stops_saying_that_it_is_going(tmp_path, opened):
    set_status(run := run_folder(tmp_path, healthy_steps(5)), "going", 0)
    with locked(run):
        page = opened(run)
    page.clock.set_fixed_time(time.time() + 3 * 3600)
    page.reload()
    assert page.inner_text(".status").startswith("No news for 3 hours: it was going at step 5")
    assert page.locator(".finding.none").count() == 0
