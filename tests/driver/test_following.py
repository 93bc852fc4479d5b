"""`hybridrl eval` on several steps of a run, and on a run that is going."""

import json
import os
import shutil
import subprocess
import sys
import threading

import fsspec
import pytest

from hybridrl.backends import selection
from hybridrl.cli import main
from hybridrl.driver import export
from hybridrl.outputs.checkpoints import following
from hybridrl.outputs.checkpoints.store import CheckpointStore
from hybridrl.outputs.report import contents_of
from hybridrl.outputs.run_dir import locked
from tests.runs import (
    EXAM,
    Command,
    assert_identical,
    lines,
    needs_vllm,
    toy_recipe,
    train,
    wait_until,
)

SAVING = {"train": {"steps": 3, "lr": 0.02}, "checkpoint": {"every": 1, "keep": 3}}
EXAMINED = {"data.eval": EXAM, "eval": {"every": 1, "samples": 2}}
LATER = [f"data.eval={json.dumps(EXAM)}", "eval.samples=2"]


@pytest.fixture(scope="module")
def examined(tiny_model, tmp_path_factory):
    """A run that has evaluated each of its steps by itself."""
    return train(tiny_model(), tmp_path_factory.mktemp("examined"), SAVING, EXAMINED)


@pytest.fixture
def run(examined, tmp_path):
    return shutil.copytree(examined, tmp_path / "run")


def evaluated(capsys, *words):
    capsys.readouterr()
    assert main(["eval", *map(str, words)]) == 0
    return [json.loads(line)["step"] for line in capsys.readouterr().out.splitlines()]


def assert_sampled_as_in(examined, folder, steps):
    for step in steps:
        ours, theirs = (lines(x / f"{step:06d}/toy.jsonl") for x in (folder, examined / "evals"))
        assert [x["tokens"] for x in ours] == [x["tokens"] for x in theirs]
        for one, other in zip(ours, theirs, strict=True):
            assert one["logprobs"] == pytest.approx(other["logprobs"], abs=1e-4)


def test_several_steps_take_one_engine_and_show_in_the_report(run, capsys, monkeypatch):
    starts, start = [], selection.start_engine
    monkeypatch.setattr(selection, "start_engine", lambda *x: starts.append(x) or start(*x))
    assert evaluated(capsys, run, "--step=3,0", "--step=1") == [0, 1, 3]
    assert len(starts) == 1
    assert_sampled_as_in(run, run / "manual_evals", [0, 1, 3])
    shown, name = contents_of(run), "toy (hybridrl eval)"
    steps, scores = shown["columns"][f"eval/{name}/score"]
    assert (steps, scores) == ([0, 1, 3], [shown["columns"]["eval/toy/score"][1][x] for x in steps])
    assert shown["evaluations"][name]["3"] == shown["evaluations"]["toy"]["3"]
    assert name in (run / "report.html").read_text()

    # Figures from other settings do not join that curve.
    assert evaluated(capsys, run, "--step=1,2", "eval.max_new_tokens=3") == [1, 2]
    assert contents_of(run)["columns"][f"eval/{name}/score"][0] == 1
    assert len(contents_of(run)["columns"][f"eval/{name}/score"][1]) == 2


def test_a_follower_passes_over_a_pruned_step_and_does_not_repeat_itself(
    run, tmp_path, capsys, monkeypatch
):
    last, report = run / "checkpoints/000003", (run / "report.html").read_bytes()
    last.rename(tmp_path / "unsaved")
    export_checkpoint, is_locked, reports = export.export_checkpoint, threading.Event(), []

    def pruning(checkpoint, manifest, *arguments):
        if manifest.step == 1:
            CheckpointStore(run).prune(1, None)
        export_checkpoint(checkpoint, manifest, *arguments)

    def go_on():
        with locked(run):
            is_locked.set()
            wait_until((run / "manual_evals/000002/summary.json").exists, 60)
            reports.append((run / "report.html").read_bytes())
            (tmp_path / "unsaved").rename(last)

    monkeypatch.setattr(export, "export_checkpoint", pruning)
    (thread := threading.Thread(target=go_on)).start()
    is_locked.wait()
    assert evaluated(capsys, run, "--follow") == [2, 0, 3]
    thread.join()
    assert reports == [report] and (run / "report.html").read_bytes() != report
    assert_sampled_as_in(run, run / "manual_evals", [0, 2, 3])
    (run / "manual_evals/000002/summary.json").unlink()
    assert evaluated(capsys, run, "--follow") == [2]


def test_a_bucket_is_only_read_and_its_report_is_made_here(
    examined, tiny_model, tmp_path, capsys, monkeypatch
):
    url, bucket = f"memory://{tmp_path.name}/mine", fsspec.filesystem("memory")
    train(tiny_model(), tmp_path, SAVING, {"checkpoint.url": url})
    before = bucket.cat(url, recursive=True, on_error="omit")
    monkeypatch.chdir(tmp_path)
    assert evaluated(capsys, url, "--follow", *LATER) == [1, 2, 3, 0]
    assert_sampled_as_in(examined, tmp_path / "runs/mine/manual_evals", range(4))
    page = (tmp_path / "runs/mine/report.html").read_text()
    assert '"eval/toy/score"' in page and '"reward/mean":' in page
    assert before and bucket.cat(url, recursive=True, on_error="omit") == before


def test_a_run_is_over_once_its_lock_or_its_heartbeat_stands_still(tmp_path, monkeypatch):
    on_disk, at_url = (following.FollowedRun(x) for x in (str(tmp_path), f"file://{tmp_path}"))
    with locked(tmp_path):
        assert on_disk.is_going()
        os.utime(tmp_path / ".lock", (0, 0))
        assert not on_disk.is_going()
    with following.heartbeat_at_url(CheckpointStore(tmp_path, f"file://{tmp_path}")):
        wait_until(at_url.is_going, 10)
    assert not at_url.is_going()
    (tmp_path / ".alive").write_text("of a killed run")
    assert at_url.is_going()
    monkeypatch.setattr(following, "LOCK_EXPIRES_S", 0)
    assert not at_url.is_going()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("RUN --step=0,7", "has steps 1, 2, 3"),
        ("RUN --follow --step=1", "no --step"),
        ("RUN/checkpoints/000001 --step=0", "is one checkpoint"),
        ("RUN/absent --follow", "no run is going there"),
        ("RUN/absent --follow eval.sample=2", "eval.samples"),
    ],
)
def test_mistakes_are_refused(words, message, examined, capsys, monkeypatch):
    monkeypatch.setitem(following._STARTS_WITHIN_S, "disk", 0)
    assert main(["eval", *words.replace("RUN", str(examined)).split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "url"])
def test_a_job_of_its_own_follows_a_run_to_its_end(place, tiny_model, tmp_path):
    url = {"checkpoint.url": f"file://{tmp_path}/bucket/mine"} if place == "url" else {}
    recipe = toy_recipe(tiny_model(), tmp_path, SAVING, url)
    target = url.get("checkpoint.url", recipe.run.dir)
    command = [sys.executable, "-m", "hybridrl", "eval", target, "--follow", *LATER]
    with Command(recipe) as training:
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        training.finish()
    assert done.returncode == 0, done.stderr
    assert sorted(json.loads(line)["step"] for line in done.stdout.splitlines()) == [0, 1, 2, 3]
    with Command(toy_recipe(tiny_model(), tmp_path / "alone", SAVING, EXAMINED)) as alone:
        alone.finish()
    results = tmp_path / "bucket/mine" if url else training.run
    assert_sampled_as_in(alone.run, results / "manual_evals", range(4))
    assert "eval/toy/score" in (results / "report.html").read_text()
    assert_identical(training.run, alone.run)


@needs_vllm
@pytest.mark.slow
def test_vllm_on_two_devices_takes_each_steps_weights(tiny_model, tmp_path, capsys):
    on_vllm = {"cluster.devices": 2, "rollout.engine": "vllm", "eval.temperature": 0}
    run = train(tiny_model(), tmp_path, SAVING, EXAMINED, on_vllm)
    assert evaluated(capsys, run, "--step=all", f"--output={tmp_path / 'out'}") == [0, 1, 2, 3]
    assert_sampled_as_in(run, tmp_path / "out", range(4))
