"""Runs that read from a stand-in for the hub, and push to it."""

import os
import subprocess
import sys
import threading
import time

import psutil
import pytest

import hybridrl
from hybridrl.cli import main
from hybridrl.core.config.recipe import TrackingSettings
from hybridrl.driver import export
from hybridrl.driver import recovery as attempts
from hybridrl.driver.loop import loop as built_in_loop
from tests.backends.hf.writable_hub import NAME, READER, Refusal
from tests.backends.hf.writable_hub import hub as hub
from tests.runs import IN_PROCESS, metrics, toy_recipe, train, wait_until

PUSHED = {"rollout.max_new_tokens": 2, "tracking.push_to": NAME}


def titles(hub):
    return [commit["title"] for commit in hub.commits[1:]]


@pytest.mark.parametrize(("push_at", "steps"), [("checkpoints", [1]), ("end", [])])
def test_what_is_pushed_and_when(push_at, steps, hub, tiny_model, tmp_path, monkeypatch):
    checkpoints = []
    monkeypatch.setattr(export, "_push", lambda folder, step, *_: checkpoints.append(step))
    monkeypatch.setattr(export, "_LOOK_EVERY_S", 0.01)

    def loop(run):
        built_in_loop(run)
        run.save_last_step()
        wait_until(lambda: checkpoints, 60) if steps else time.sleep(0.5)

    settings = {"tracking.push_at": push_at, "train.steps": 1}
    run = hybridrl.train(toy_recipe(tiny_model(), tmp_path, IN_PROCESS, PUSHED, settings), loop)
    assert (checkpoints, titles(hub)) == (steps, ["Step 1"])
    assert hub.stored() == {(run / "model/model.safetensors").read_bytes()}


def test_a_finished_command_pushes_again_only_if_its_push_failed(hub, tiny_model, tmp_path):
    settings = {**PUSHED, "tracking.push_at": "end", "checkpoint.every": 1}
    hub.faults = [("/commit/", Refusal(400, "No"))]
    with pytest.raises(hybridrl.RunError, match="400: No"):
        train(tiny_model(), tmp_path, settings)
    for uploads in (True, False):
        hub.requests.clear()
        run = train(tiny_model(), tmp_path, settings)
        assert any("preupload" in each for each in hub.requests) == uploads
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= set(hub.head)
    assert main(["export", str(run), "--step=1", "--push", NAME]) == 0
    assert titles(hub) == ["Step 2", "Step 1"] and len(hub.stored()) == 1


@pytest.mark.parametrize("token", ["", READER], ids=["none", "reader"])
def test_a_token_that_cannot_push_is_refused_before_training(
    token, hub, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(attempts, "_attempt", lambda *_: pytest.fail("it trained"))
    with pytest.raises(hybridrl.InputError, match="Set an HF_TOKEN that may write"):
        train(tiny_model(), tmp_path, PUSHED)


def test_another_revision_of_the_data_resumes_if_it_has_the_same_rows(hub, tiny_model, tmp_path):
    def train_at(revision, steps):
        source = {"data.train": {"path": NAME, "revision": revision}, "train.steps": steps}
        return train(tiny_model(), tmp_path, {"rollout.max_new_tokens": 2}, source)

    toy_recipe(tiny_model(), tmp_path)
    rows = (tmp_path / "toy.jsonl").read_bytes()
    first, same = hub.commit({"train.jsonl": rows}), hub.commit({"LICENSE": b"MIT"})
    fewer = hub.commit({"train.jsonl": rows.partition(b"\n")[2]})
    before = metrics(train_at(first, 1))
    with pytest.raises(hybridrl.InputError, match="data"):
        train_at(fewer, 2)
    assert metrics(train_at(same, 2))[:-1] == before


@pytest.mark.slow
def test_checkpoints_are_pushed_in_the_background_once_each_though_the_first_is_refused(
    hub, tiny_model, tmp_path, monkeypatch, caplog
):
    def loop(run):
        record = run.record
        said = {1: "Step 1 was not pushed", 2: "Step 2 is on the hub"}

        def record_and_wait(step, *rest):
            record(step, *rest)
            wait_until(lambda: said.get(step, "") in caplog.text, 180)

        run.record = record_and_wait
        built_in_loop(run)

    hub.faults = [("/preupload/", Refusal(400, "Not yet"))]
    monkeypatch.setattr(export, "_LOOK_EVERY_S", 0.1)
    settings = {"checkpoint.every": 1, "train.steps": 3, "train.lr": 0.1}
    run = hybridrl.train(toy_recipe(tiny_model(), tmp_path, IN_PROCESS, PUSHED, settings), loop)
    assert any("Step 1 was not" in each and "400: Not yet" in each for each in caplog.messages)
    assert titles(hub) == ["Step 2", "Step 3"] and not list(run.glob(".hybridrl-partial-*"))
    assert hub.stored() == {(run / "model/model.safetensors").read_bytes()}

    pushed, looks = [], [[2], [2, 4]]
    monkeypatch.setattr(export, "_push", lambda folder, step, *_: pushed.append(step))
    with export.pushing_checkpoints(TrackingSettings(push_to=NAME), run, lambda: looks.pop(0)):
        wait_until(lambda: pushed)
    assert pushed == [4]


def test_a_push_runs_no_python_in_a_fork_of_the_driver(tmp_path, caplog):
    """There, the destructor of a gloo group waits for ever for threads that the fork lacks."""
    forks = []
    os.register_at_fork(before=lambda: forks.append(1))
    export._push(tmp_path, 1, NAME, threading.Event())
    assert "Step 1 was not pushed" in caplog.text and "hybridrl: " in caplog.text
    assert not forks


@pytest.mark.parametrize("waits", [True, False])
def test_a_push_ends_with_a_driver_that_is_killed(tmp_path, waits):
    (tmp_path / "endless.py").write_text("import time\nprint(flush=True)\ntime.sleep(120)")
    program = f"""
import os, subprocess
from hybridrl.core.processes import module_that_dies_with_us
child = subprocess.Popen(module_that_dies_with_us("endless"), stdout=subprocess.PIPE)
assert not {waits} or child.stdout.readline()
print(child.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    (working := tmp_path / "working").mkdir()
    (working / "endless.py").write_text("")  # A user's file must not stand in for a module.
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=working, env=variables, stdout=subprocess.PIPE
    ) as driver:
        pid = int(driver.stdout.readline())

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, 20)
