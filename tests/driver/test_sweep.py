"""Sweeps: their points, how those share a machine, and whole sweeps through the command."""

import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

import hybridrl
from hybridrl.cli import main
from hybridrl.core.config.loading import to_yaml
from hybridrl.driver.sweep.devices import Machine, Need, Share
from hybridrl.driver.sweep.points import points_of
from hybridrl.driver.sweep.process import PointProcess
from hybridrl.outputs.status import read_status
from tests.runs import (
    EXAM,
    IN_PROCESS,
    REWARDS,
    assert_identical,
    metrics,
    toy_recipe,
    wait_until,
)

RATES = {"train.lr": [1e-3, 1e-2]}


@pytest.fixture
def recipe(tiny_model, tmp_path):
    """A file whose `run.dir` is `run` beside it."""
    settings = {"reward": f"{REWARDS}:copies", "rollout.max_new_tokens": 1}
    (tmp_path / "exam.jsonl").write_text("".join(json.dumps(x) + "\n" for x in EXAM["rows"]))
    settings["data.eval"] = str(tmp_path / "exam.jsonl")
    made = toy_recipe(tiny_model(), tmp_path, IN_PROCESS, settings)
    (file := tmp_path / "toy.yaml").write_text(to_yaml(made))
    return file


class Sweep:
    """The command in a process of its own. Every process under it carries a mark."""

    def __init__(self, recipe, *words):
        self._mark, self._log = uuid.uuid4().hex, recipe.with_suffix(".log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "hybridrl", "sweep", recipe, *words],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"RUN_MARK": self._mark},
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    @property
    def messages(self):
        return self._log.read_text()

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.messages

    def finish(self, status=0):
        printed, _ = self.process.communicate(timeout=900)
        assert self.process.returncode == status, self.messages
        wait_until(lambda: not self.processes(), timeout_s=30)
        return printed

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("RUN_MARK") == self._mark]


def ended(run):
    """A killed process loses its mark a moment before it is gone."""
    wait_until(lambda: read_status(run).state != "going", timeout_s=10)
    return read_status(run)


def test_each_point_has_a_folder_a_name_a_group_and_a_url_of_its_own():
    base = {"run.dir": "runs/lr", "checkpoint.url": "s3://bucket/lr", "run.seed": 5}
    folder, points = points_of([base], RATES, 2)
    assert folder == Path("runs/lr")
    assert [(x.recipe.train.lr, x.recipe.run.seed) for x in points] == [
        *((1e-3, 5), (1e-2, 5), (1e-3, 6), (1e-2, 6))
    ]
    last = points[-1].recipe
    assert last.run.dir == "runs/lr/train.lr-0.01/seed-6"
    assert last.checkpoint.url == "s3://bucket/lr/train.lr-0.01/seed-6"
    assert (last.tracking.group, last.tracking.name) == ("lr", "train.lr=0.01 seed 6")


def test_more_values_and_seeds_find_the_same_default_folder_and_another_recipe_does_not():
    def folders(base, *given):
        return {each.folder for each in points_of([base], *given)[1]}

    base, sizes = {"model.path": "m"}, {"rollout.group_size": [4]}
    before = folders(base, RATES | sizes, 1)
    assert before < folders(base, sizes | {"train.lr": [0.1, 0.01, 0.001]}, 2)
    assert not before & folders({"model.path": "other"}, RATES | sizes, 1)


def test_texts_that_differ_only_in_signs_get_folders_apart_and_inside_the_sweeps():
    texts = ["../a b", "../a/b", "x" * 300, "y" + "x" * 300]
    _, points = points_of([{"run.dir": "/s"}], {"data.system_prompt": texts}, None)
    assert len({each.folder for each in points}) == 4
    assert {each.folder.resolve().parents[1] for each in points} == {Path("/s")}


@pytest.mark.parametrize(
    "words, said",
    [
        ([], "needs values or seeds"),
        (["--vary", "train.lr"], "a key and its values"),
        (["--vary", "train.lrr=1,2"], "Did you mean train.lr?"),
        (["--vary", "train.lr=1e-3,0.001"], "both 0.001"),
        (["--vary", "rollout.group_size=4,1"], "rollout.group_size=1: "),
        (["--vary", "data.train=toy.jsonl,gone.jsonl"], "gone.jsonl does not exist"),
        (["--vary", f"reward={REWARDS}:copies,{REWARDS}:gone"], "defines no 'gone'"),
        (["--vary", "model.lora_targets=[],[q_proj,v_proj]"], 'targets=["q_proj", "v_proj"]: '),
        (["--vary", "run.dir=a,b"], "cannot vary"),
        (["--seeds", "0"], "how many"),
        (["--seeds", "2", "--jobs", "0"], "1 or more"),
        (["--seeds", "2", "tracking.push_to=me/model"], "push the best"),
    ],
)
def test_a_bad_point_is_refused_before_any_trains(recipe, words, said, capsys, monkeypatch):
    monkeypatch.chdir(recipe.parent)
    assert main(["sweep", str(recipe), *words]) == 2
    assert said in capsys.readouterr().err and not Path("run").exists()


def test_gpus_are_shared_out_and_taken_again(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,GPU-a")
    machine = Machine(5, None, [Need(2, 0)] * 3, None)
    first, second, third = (machine.take(Need(2, 0)) for _ in range(3))
    assert (first.gpus, second.gpus, third) == (("4", "5"), ("6", "7"), None)
    machine.give_back(first)
    assert machine.take(Need(2, 0)).gpus == ("4", "5")


@pytest.mark.parametrize(
    "points, need, jobs, cores",
    [
        (6, Need(1, 10), None, [1] * 6),
        (2, Need(1, 10), None, [4, 4]),
        (6, Need(1, 10), 2, [4, 4]),
        (6, Need(1, 40), None, [4, 4]),
        (6, Need(3, 10), None, [4, 4]),
        (2, Need(12, 500), None, [8]),
    ],
)
def test_cores_are_shared_out_as_far_as_memory_allows(points, need, jobs, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    machine = Machine(0, 100, [need] * points, jobs)
    shares = [share.cores for _ in range(points) if (share := machine.take(need))]
    assert list(map(len, shares)) == cores and len(set().union(*shares)) == sum(cores)


def test_a_points_process_sees_only_its_share(recipe):
    class Probe:
        def __reduce__(self):
            said = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], os.sched_getaffinity(0))"
            return exec, (f"{said}; raise SystemExit(3)",)

    core, (_, (point,)) = max(os.sched_getaffinity(0)), points_of([recipe], {}, 1)
    started = PointProcess(point, {"probe": Probe()}, Share(("6", "7"), (core,)))
    started.send_work()
    assert (started.process.wait(), started.failure()) == (3, f"6,7 {{{core}}}")


def test_a_point_that_fails_stops_no_other_and_a_done_one_is_left_alone(recipe, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "a b c d e f")
    recipe.write_text(
        recipe.read_text().replace("system_prompt: null", "system_prompt: ${env:MY_API_KEY}")
    )

    def fail_at_the_high_rate(run):
        assert run.recipe.train.lr < 1e-2, "too fast"
        return {"mine": 1}

    found = hybridrl.sweep(recipe, RATES, callbacks=[fail_at_the_high_rate])
    assert found.best.keys == {"train.lr": 1e-3} and found.ranking[1].mean is None
    assert "train.lr=0.01 seed 0 failed. AssertionError: too fast" in str(found)
    run = Path(found.best.runs[0].folder)
    assert [row["mine"] for row in metrics(run)] == [1, 1]
    assert (recipe.with_name("run") / "comparison.html").exists()

    assert "system_prompt: ${env:MY_API_KEY}" in (run / "recipe.yaml").read_text()

    output = run.with_name("seed-0.log").read_text()
    assert hybridrl.sweep(recipe, {"train.lr": [0.001]}).best == found.best
    assert run.with_name("seed-0.log").read_text() == output
    for key, value in {"train.max_grad_norm": 0.5, "rollout.group_size": 2}.items():
        with pytest.raises(hybridrl.InputError, match=f"other settings:\n  {key}"):
            hybridrl.sweep(hybridrl.Recipe.load(recipe, {key: value}), RATES)


@pytest.mark.slow
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_sweep_of_branches_groups_its_seeds_and_resumes(recipe, tmp_path, weights_only):
    trunk = hybridrl.train(recipe)
    run = {"start_from": trunk, "weights_only": weights_only, "dir": tmp_path / "branches"}
    found = hybridrl.sweep({"run": run, "train.steps": 3}, seeds=2)
    (setting,) = found.ranking
    assert [(x.seed, x.step, x.left_out) for x in setting.runs] == [(0, 3, None), (1, 3, None)]
    logs = {log: log.read_text() for log in tmp_path.glob("branches/*.log")}
    assert hybridrl.sweep({"run": run, "train.steps": 3}, seeds=2) == found
    assert len(logs) == 2 and all(log.read_text() == text for log, text in logs.items())


@pytest.mark.slow
def test_three_rates_by_two_seeds_survive_a_kill_and_name_the_best_rate(recipe, tmp_path):
    settings = "train.steps=40", "checkpoint.every=5", "rollout.group_size=32"
    words = *settings, "--vary", "train.lr=1e-7,1e-5,1e-2", "--seeds", "2"
    watched = tmp_path / "run/train.lr-0.01/seed-0"
    with Sweep(recipe, *words) as sweep:
        sweep.wait_for(lambda: list(watched.glob("checkpoints/*/checkpoint.json")))
        sweep.process.kill()
        sweep.finish(-signal.SIGKILL)
    assert ended(watched).state == "killed" and ended(watched).step < 40
    with Sweep(recipe, *words) as sweep:
        printed = sweep.finish()
    assert printed.splitlines()[-1].startswith("The best is train.lr=0.01"), printed
    assert "Resuming after step" in watched.with_name("seed-0.log").read_text()
    assert [len(metrics(run)) for run in tmp_path.glob("run/*/seed-?")] == [40] * 6

    with Sweep(recipe, *words, "--vary", "train.lr=1e-9", "--json") as sweep:
        ranking = json.loads(sweep.finish())["ranking"]
        assert sweep.messages.count("started") == 2
    assert [len(each["runs"]) for each in ranking] == [2] * 4

    unbroken = f"run.dir={tmp_path / 'unbroken'}", "--vary", "train.lr=1e-2,1e-9", "--seeds", "1"
    with Sweep(recipe, *settings, *unbroken) as sweep:
        sweep.finish()
    assert_identical(watched, tmp_path / "unbroken/train.lr-0.01/seed-0")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_points_on_ray_and_the_same_command_resumes(recipe, tmp_path, number):
    words = "cluster.debug=false", "checkpoint.every=3", "--seeds", "2"
    runs = [tmp_path / f"run/seed-{seed}" for seed in (0, 1)]
    with Sweep(recipe, *words, "train.steps=100000") as sweep:
        sweep.wait_for(lambda: list(runs[0].glob("checkpoints/*/checkpoint.json")))
        sweep.process.send_signal(number)
        sweep.finish(130 if number == signal.SIGINT else -number)
    assert ended(runs[0]).state == ("stopped" if number == signal.SIGINT else "killed")
    steps = 2 + max(status.step for run in runs if (status := read_status(run)))
    with Sweep(recipe, *words, f"train.steps={steps}") as sweep:
        sweep.finish()
    assert [len(metrics(run)) for run in runs] == [steps] * 2
