"""Callbacks, and what a run's folder says of how the run stands."""

import signal

import pytest

import hybridrl
from hybridrl.core.errors import InputError, RunError, StopRequested
from hybridrl.outputs.checkpoints.store import CheckpointStore
from hybridrl.outputs.status import read_status
from tests.runs import EXAM, IN_PROCESS, Command, assert_identical, lines, metrics, toy_recipe


def own_loop(run):
    for step in run.remaining_steps():
        batch = run.algorithm.with_advantages(run.annotate(run.rollouts.next_batch()))
        run.record(step, batch, run.update(batch, step))


class Watcher:
    def __init__(self):
        self.events = []

    def on_step(self, step, metrics, batch, run):
        self.events.append(("step", step, "eval/toy/reward" in metrics))
        if step == 1:
            run.save()
        if step == 3:
            run.stop("it is good enough")
        return {"mine/best": batch["reward"].max()}

    def on_evaluation(self, step, metrics):
        self.events.append(("evaluation", step))
        return {"mine/double": 2 * metrics["eval/toy/reward"]}


@pytest.mark.parametrize("loop", [{}, {"loop": own_loop}], ids=["built-in", "own"])
def test_callbacks_see_log_save_and_stop(tiny_model, tmp_path, caplog, loop):
    settings = IN_PROCESS | {"train.steps": 4, "data.eval": EXAM, "eval.every": 2}
    recipe, watcher = toy_recipe(tiny_model(), tmp_path / "a", settings), Watcher()
    run = hybridrl.train(recipe, callbacks=[watcher], **loop)
    assert watcher.events == [
        *(("evaluation", 0), ("step", 1, False), ("evaluation", 2), ("step", 2, True)),
        *(("step", 3, False), ("evaluation", 3)),
    ]
    best = max(x["reward"] for x in lines(run / "rollouts/000002.jsonl"))
    assert metrics(run)[1]["mine/best"] == pytest.approx(best)
    for row in (metrics(run)[1], *lines(run / "evals/000003/summary.json")):
        assert row["mine/double"] == 2 * row["eval/toy/reward"]
    assert CheckpointStore(run).steps() == [1, 3] and (run / "model/config.json").exists()
    assert str(read_status(run)) == "Finished at step 3: it is good enough"
    assert "Done: 3 steps" in caplog.text and "ended early: it is good enough" in caplog.text

    hybridrl.train(recipe, **loop)
    assert_identical(run, hybridrl.train(toy_recipe(tiny_model(), tmp_path / "b", settings)))
    assert read_status(run) == ("finished", 4, "")


@pytest.mark.parametrize("callback", [lambda trainer: None, Watcher, "name"])
def test_a_wrong_callback_is_refused_before_anything_starts(tiny_model, tmp_path, callback):
    with pytest.raises(InputError, match="callbacks: "):
        hybridrl.train(toy_recipe(tiny_model(), tmp_path), callbacks=[callback])
    assert not (tmp_path / "run").exists()


def test_a_folder_says_why_its_run_ended(tiny_model, tmp_path):
    recipe = toy_recipe(tiny_model(), tmp_path, IN_PROCESS, {"train.steps": 5})
    run, seen = tmp_path / "run", []

    def divide(step):
        seen.append(read_status(run).state)
        return {"ratio": 1 / (2 - step)}

    with pytest.raises(ZeroDivisionError):
        hybridrl.train(recipe, callbacks=divide)
    assert seen == ["going"] * 2 and CheckpointStore(run).steps() == [2]
    assert read_status(run) == ("failed", 2, "ZeroDivisionError: division by zero")
    with pytest.raises(RunError, match=r"call run\.stop"):
        hybridrl.train(recipe, callbacks=[lambda: True])
    assert str(read_status(run)).startswith("Stopped at step 3: the callback ")
    with pytest.raises(StopRequested):
        hybridrl.train(recipe, callbacks=[lambda: signal.raise_signal(signal.SIGTERM)])
    assert read_status(run)[:2] == ("stopped", 4)
    assert "a signal asked it to stop" in (run / "report.html").read_text()


@pytest.mark.slow
def test_a_run_that_was_killed_is_not_taken_for_going(tiny_model, tmp_path):
    recipe = toy_recipe(tiny_model(), tmp_path, IN_PROCESS, {"train.steps": 10_000})
    with Command(recipe) as command:
        command.wait_for_step(2)
        assert read_status(command.run).state == "going"
    assert read_status(command.run)[:2] == ("killed", command.steps_logged())
