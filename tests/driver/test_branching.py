"""Runs that go on from another run's checkpoint, or start from its weights."""

import hashlib
import json
import re
import shlex
import shutil

import pytest
import torch

import hybridrl
from hybridrl.cli import main
from hybridrl.core.errors import InputError
from hybridrl.outputs.status import read_origin, read_status
from tests import reference
from tests.runs import (
    EXAM,
    IN_PROCESS,
    REWARDS,
    ROOT,
    lines,
    metrics,
    rollouts,
    toy_recipe,
    train,
    weights,
)

FOUR = {"train.steps": 4, "checkpoint.every": 2, "checkpoint.keep": "all"}


def hashes(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {x: (hashlib.sha256(x.read_bytes()).hexdigest(), x.stat().st_mtime_ns) for x in files}


def at(run, step):
    return {"run.start_from": str(run / "checkpoints" / f"{step:06d}")}


def assert_same_weights(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=0)


def printed_branch(text):
    """The arguments of the first command that `text` offers."""
    words = shlex.split(re.search(r"To branch: (.*)", text)[1])
    return words[words.index("train") :]


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm.kl_coef": 0.1, "data.eval": EXAM, "train.lr_schedule": "cosine"},
        {"algorithm.name": "ppo"},
        pytest.param({"model.lora_rank": 2, "algorithm.kl_coef": 0.1}, marks=pytest.mark.slow),
    ],
    ids=["reference", "critic", "lora"],
)
def test_a_branch_that_changes_nothing_ends_where_its_trunk_does(tiny_model, tmp_path, settings):
    trunk = train(tiny_model(), tmp_path / "a", FOUR, settings)
    before = hashes(trunk)
    branch = train(tiny_model(), tmp_path / "b", FOUR, settings, at(trunk, 2))
    assert_same_weights(branch / "model", trunk / "model")
    assert [(x["step"], x["grad_norm"]) for x in metrics(branch)] == [
        (x["step"], x["grad_norm"]) for x in metrics(trunk)[2:]
    ]
    assert rollouts(branch, 4) == rollouts(trunk, 4) and hashes(trunk) == before
    origin = read_origin(branch)
    assert (origin.run, origin.step) == (str(trunk), 2)
    assert [x["grad_norm"] for x in origin.metrics if x["step"]] == [
        x["grad_norm"] for x in metrics(trunk)[:2]
    ]


@pytest.mark.slow
def test_a_branch_trains_on_with_other_settings_on_more_devices(tiny_model, tmp_path):
    trunk = train(tiny_model(), tmp_path / "a", FOUR)
    before = hashes(trunk)
    (tmp_path / "mine.py").write_text("def size(response):\n    return len(response)\n")
    other = {"reward": f"{tmp_path}/mine.py:size", "rollout.group_size": 3}
    other |= {"rollout.max_new_tokens": 20, "train.steps": 3}
    one = train(tiny_model(), tmp_path / "b", other, at(trunk, 2))
    two = train(tiny_model(), tmp_path / "c", other, at(trunk, 2), {"cluster.devices": 2})
    rows = rollouts(two, 3)
    assert len(rows) == 12 and max(sum(x["loss_mask"]) for x in rows) == 20
    assert [x["reward"] for x in rows] == [len(x["response"]) for x in rows]
    assert [x["prompt"] for x in rows[::3]] == [x["prompt"] for x in rollouts(trunk, 3)[::4]]
    assert metrics(two)[0]["grad_norm"] == pytest.approx(metrics(one)[0]["grad_norm"], rel=1e-3)
    assert hashes(trunk) == before


def test_a_branch_outlives_its_trunk(tiny_model, tmp_path, caplog):
    trunk = train(tiny_model(), tmp_path / "a", FOUR, {"data.eval": EXAM})
    expected = shutil.copytree(trunk / "model", tmp_path / "expected")
    branch = tmp_path / "branch"
    # With no model named, the trunk's recipe is the base. Its rows lie in the trunk's folder.
    command = ["train", f"run.start_from={trunk}/checkpoints/000002", f"run.dir={branch}"]
    assert main([*command, "train.steps=3"]) == 0
    assert "Done: 1 step, from step 2 to 3," in caplog.text
    assert "paired 95%" in caplog.text.rpartition("Done:")[2]
    shutil.rmtree(trunk)
    assert main([*command, "train.steps=4"]) == 0
    assert_same_weights(branch / "model", expected)
    assert main(["train", f"{branch}/recipe.yaml", "train.steps=5"]) == 0
    assert main(["eval", str(branch)]) == main(["export", str(branch)]) == 0
    assert [x["step"] for x in metrics(branch)] == [3, 4, 5] and not trunk.exists()


def test_new_data_starts_at_its_beginning_and_new_roles_afresh(tiny_model, tmp_path, caplog):
    trunk = train(tiny_model(), tmp_path / "a", {"train.optimizer": "sgd"})
    data = {"data.train": {"rows": EXAM["rows"]}, "data.shuffle": False, "train.epochs": 0.5}
    start = {"run.start_from": str(trunk), "algorithm.name": "ppo"}
    branch = train(tiny_model(), tmp_path / "b", data, start)
    assert [x["step"] for x in metrics(branch)] == [3, 4]
    assert [x["prompt"][0]["content"] for x in rollouts(branch, 3)[::4]] == [
        x["prompt"] for x in EXAM["rows"][:4]
    ]
    assert "no such critic" in caplog.text and "policy's optimizer starts afresh" in caplog.text


@pytest.mark.slow
def test_a_default_folder_finds_its_branch_again(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    free = {"run.dir": None}
    trunk = train(tiny_model(), tmp_path, FOUR, free).resolve()
    branch = train(tiny_model(), tmp_path, free, at(trunk, 2), {"train.steps": 3}).resolve()
    shutil.rmtree(trunk)
    assert train(tiny_model(), tmp_path, free, at(trunk, 2), FOUR).resolve() == branch != trunk
    assert [x["step"] for x in metrics(branch)] == [3, 4]


def test_a_run_at_a_url_branches_while_it_is_going(tiny_model, tmp_path):
    url, seen = f"memory://{tmp_path.name}", {}

    def branch_off(step):
        if step == 4:  # The save of step 2 ended before that of step 3 began.
            seen["status"] = read_status(f"{url}/a")
            start = {"run.start_from": f"{url}/a/checkpoints/000002", "checkpoint.url": f"{url}/b"}
            seen["start"] = start
            seen["found"] = main(["export", start["run.start_from"], f"--output={tmp_path}/x"])

    settings = FOUR | {"checkpoint.every": 1, "checkpoint.url": f"{url}/a"}
    recipe = toy_recipe(tiny_model(), tmp_path / "a", IN_PROCESS, settings)
    trunk = hybridrl.train(recipe, callbacks=[branch_off])
    assert seen["status"].state == "going" and seen["found"] == 0
    branch = train(tiny_model(), tmp_path / "b", FOUR, seen["start"], {"train.steps": 3})
    shutil.rmtree(branch)
    train(tiny_model(), tmp_path / "b", FOUR, seen["start"])
    assert_same_weights(branch / "model", trunk / "model")
    assert [x["step"] for x in read_origin(branch).metrics] == [1, 2]
    assert read_status(f"{url}/b") == ("finished", 4, "")


@pytest.mark.parametrize("name", ["grpo", "lora", "ppo"])
def test_a_run_of_the_first_format_branches(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "stored"))
    before = hashes(tmp_path / "stored" / name)
    assert main(["train", f"run.start_from={name}", "run.dir=new", "train.steps=2"]) == 0
    first, second = (weights(f"expected/{name}_{step}") for step in (1, 2))
    trained = {key: value for key, value in first.items() if not value.equal(second[key])}
    reference.assert_same_change(trained, second, weights("new/model"))
    assert hashes(tmp_path / "stored" / name) == before


def test_weights_alone_are_the_initial_model_of_a_new_run(tiny_model, tmp_path):
    trunk = train(tiny_model(), tmp_path / "a")
    before, other = hashes(trunk), {"model.lora_rank": 2, "algorithm.kl_coef": 0.1}
    expected = train(str(trunk / "model"), tmp_path / "b", other)
    alone = {"run.start_from": str(trunk), "run.weights_only": True}
    ways = [(tiny_model(), alone), (str(trunk), {}), (str(trunk / "checkpoints/000002"), {})]
    for number, (model, keys) in enumerate(ways):
        train(model, tmp_path / str(number), other, keys, {"train.steps": 1})
    assert main(["plan", f"model.path={trunk}"]) == 0 and hashes(trunk) == before
    shutil.rmtree(trunk)
    for number, (model, keys) in enumerate(ways):
        run = train(model, tmp_path / str(number), other, keys)
        assert_same_weights(run / "model", expected / "model")
        assert read_origin(run) == (str(trunk), 2, [], True)


@pytest.mark.slow
def test_a_run_is_a_teacher(tiny_model, tmp_path):
    teacher = train(tiny_model(), tmp_path / "a")
    one, other = (
        train(
            tiny_model(),
            tmp_path / x.name / "b",
            {"algorithm.name": "distill", "teacher.path": str(x)},
        )
        for x in (teacher / "checkpoints/000002", teacher / "model")
    )
    assert metrics(one)[0]["teacher_kl"] == metrics(other)[0]["teacher_kl"] != 0


def test_what_cannot_branch_is_refused_with_its_mend(tiny_model, tmp_path):
    trunk = train(tiny_model(), tmp_path / "a", {"checkpoint.weights_every": 2})
    before, start = hashes(trunk), at(trunk, 2) | {"train.steps": 3}
    for keys, said in [
        ({"run.dir": str(trunk)}, "names that same run"),
        ({"train.steps": 2}, "Set train.steps above 2"),
        ({"model.lora_rank": 2}, "add run.weights_only=true"),
        ({"model.path": str(trunk / "model")}, "model.path is another model"),
        ({"run.start_from": str(trunk / "weights/000002")}, "has weights alone"),
        (at(trunk, 7), "The run has steps 2"),
    ]:
        with pytest.raises(InputError, match=said):
            train(tiny_model(), tmp_path / "b", start, keys)
    assert hashes(trunk) == before and not (tmp_path / "b/run").exists()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_refusal_prints_a_command_that_branches(tiny_model, tmp_path, rank):
    trunk = train(tiny_model(), tmp_path)
    changes = {"reward": f"{REWARDS}:varied_unless_a", "rollout.group_size": 3}
    with pytest.raises(InputError, match="holds another run") as refusal:
        train(tiny_model(), tmp_path, changes, {"model.lora_rank": rank})
    words = printed_branch(str(refusal.value))
    assert main(words) == 0
    (branch,) = (tmp_path / x.partition("=")[2] for x in words if x.startswith("run.dir="))
    assert [x["step"] for x in metrics(branch)] == ([1, 2] if rank else [3, 4])
    rows = [x for step in metrics(branch) for x in rollouts(branch, step["step"])]
    assert len(rows) == 24 and "varied_unless_a" in (branch / "recipe.yaml").read_text()
    assert read_origin(branch).run == str(trunk)


def test_a_diagnosis_prints_a_command_that_branches(tiny_model, tmp_path, caplog):
    train(tiny_model(), tmp_path, {"rollout.max_new_tokens": 1, "train.steps": 5})
    assert main(printed_branch(caplog.text.partition("Most responses are cut off")[2])) == 0
    branch = tmp_path / "run-max_new_tokens"
    assert max(sum(x["loss_mask"]) for x in rollouts(branch, 6)) == 2
    assert json.loads((branch / "origin.json").read_text())["step"] == 5


def test_dpo_branches_with_another_size_of_step(tiny_model, tmp_path):
    rows = [{"prompt": f"{n} {x}", "chosen": x, "rejected": "1"} for n in "0123" for x in "abcd"]

    def run(name, *layers):
        settings = {"model.path": tiny_model(), "algorithm.name": "dpo", "train.lr": 1e-3}
        settings |= {"data.train": {"rows": rows}, "run.dir": str(tmp_path / name)}
        return hybridrl.train(hybridrl.Recipe.load(settings, IN_PROCESS, FOUR, *layers))

    trunk = run("a", {"train.rows_per_step": 5})
    same = run("b", {"train.rows_per_step": 5}, at(trunk, 2))
    assert_same_weights(same / "model", trunk / "model")
    other = run("c", {"train.rows_per_step": 3}, at(trunk, 2))
    assert [x["epoch"] for x in lines(other / "metrics.jsonl")] == [13 / 16, 1]
