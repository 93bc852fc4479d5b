"""What makes a run the same run, in this release and in later ones."""

import dataclasses
import functools
import json
import logging
import runpy
import shlex
import shutil
import sys
import types
from importlib.metadata import version
from pathlib import Path

import pytest

import hybridrl
from hybridrl import InputError, Recipe, RunError
from hybridrl.cli import main
from hybridrl.core.config import algorithm
from hybridrl.core.config.loading import to_yaml
from hybridrl.driver.loop import loop
from hybridrl.driver.next_commands import next_commands
from hybridrl.driver.resume import refusals
from hybridrl.outputs.checkpoints.store import MANIFEST, _crc_of, read_manifest
from hybridrl.outputs.storage import StoragePath
from tests import toy_rewards
from tests.cluster.launch import hub
from tests.runs import IN_PROCESS, REWARDS, metrics, toy_recipe, train

ONE = {"train.steps": 1}


def own_loop(run):
    loop(run)


@pytest.fixture(scope="module")
def stored(tiny_model, tmp_path_factory):
    """Of one step, from a model in the hub's cache."""
    root = tmp_path_factory.mktemp("stored")
    return train(str(hub.cached(tiny_model(), root / "cache")), root, ONE)


@pytest.fixture
def run(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "run")


def manifest_of(run):
    return read_manifest(StoragePath(f"{run}/checkpoints/000001"))


def rewrite(run, change):
    path = run / "checkpoints/000001" / MANIFEST
    values = json.loads(path.read_text())
    del values["crc32"]
    change(values)
    path.write_text(json.dumps(values | {"crc32": _crc_of(values)}))


def resume(run, *overrides):
    return main(["train", str(run / "recipe.yaml"), f"run.dir={run}", *overrides])


def test_a_checkpoint_says_what_wrote_it(stored):
    manifest = manifest_of(stored)
    assert manifest.versions == {x: version(x) for x in ("hybridrl", "torch", "transformers")}
    assert manifest.model_commit == Path(manifest.recipe["model"]["path"]).name
    assert manifest.loop is None and list(manifest.code) == ["toy_rewards.py:varied"]


def test_fields_and_keys_may_be_added_later(run):
    def change(values):
        values["added_later"] = 1
        recipe = values["recipe"]
        del recipe["train"]["optimizer"], recipe["critic"], recipe["algorithm"]["whiten"]
        del recipe["reward"][0]["on_timeout"], recipe["data"]["train"][0]["columns"]

    rewrite(run, change)
    assert resume(run) == 0


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_encoding_is_no_part_of_a_run(encoding, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = tmp_path / "a.csv"
    text = "prompt,answer,note\n" + "".join(f"1 {x},{x},café €\n" for x in "abcd")
    data.write_text(text, encoding)
    settings = {**ONE, "data.train": str(data), "run.dir": None}
    run = train(tiny_model(), tmp_path, settings, {"data.encoding": encoding})
    # As a release wrote it that guessed the encoding.
    rewrite(run, lambda values: values["recipe"]["data"].pop("encoding"))
    assert resume(run, "data.encoding=utf-8") == 2 and "data.encoding" in capsys.readouterr().err
    assert resume(run, f"data.encoding={encoding}", "train.steps=2") == 0
    data.write_text(text, "utf-8")
    assert train(tiny_model(), tmp_path, settings, {"train.steps": 3}) == run
    assert [row["step"] for row in metrics(run)] == [1, 2, 3]


def test_a_later_rule_strands_no_checkpoint(run, monkeypatch):
    def conflicts(recipe):
        return ["No longer allowed."] * (recipe.train.lr == 1e-3 or not recipe.data.train)

    monkeypatch.setattr("hybridrl.core.config.recipe.conflicts", conflicts)
    assert resume(run) == 2 and resume(run, "train.lr=1e-4", "train.steps=2") == 0
    rewrite(run, lambda values: values["recipe"]["train"].update(added_later=1))
    assert main(["export", str(run)]) == 0


def test_a_preset_is_stored_with_its_values(run, monkeypatch, capsys):
    assert Recipe.load(run / "recipe.yaml", ["algorithm.name=dapo"]).algorithm.clip_high is None
    assert resume(run, "algorithm.clip_low=0.2") == 0
    monkeypatch.setitem(algorithm.PRESETS, "grpo", {"clip_high": 0.3})
    assert resume(run) == 2
    assert "algorithm.clip_high: 0.2 -> 0.3" in capsys.readouterr().err


def test_another_loop_is_refused_and_a_moved_one_is_not(run):
    with pytest.raises(InputError, match=r"the loop: the built-in one -> .*:own_loop"):
        hybridrl.train(Recipe.load(run / "recipe.yaml", {"run.dir": run}), own_loop)
    here, there = (dataclasses.replace(manifest_of(run), loop=f"/{x}/a.py:<lambda>") for x in "xy")
    assert refusals(here, there) == []


def test_an_edited_file_is_named_on_resume(run, tmp_path, caplog):
    moved = Path(shutil.copy(REWARDS, tmp_path))
    assert resume(run, f"reward={moved}:varied") == 0 and "has changed" not in caplog.text
    moved.write_text(REWARDS.read_text() + "\nEDITED = True\n")
    assert resume(run, f"reward={moved}:varied", "train.steps=2") == 0
    (warning,) = (each.message for each in caplog.records if each.levelno == logging.WARNING)
    assert (
        "toy_rewards.py:varied has changed since step 1" in warning and "another run.dir" in warning
    )


def test_a_step_is_picked_from_a_run_only(stored, tiny_model, capsys):
    for target in (stored / "checkpoints/000001", stored / "recipe.yaml", tiny_model()):
        assert main(["eval", str(target), "--step=1", "data.eval=absent.jsonl"]) == 2
        assert "--step 1" in capsys.readouterr().err


def test_a_script_with_no_main_guard_does_not_train_again(tiny_model, tmp_path, capsys, caplog):
    (tmp_path / "toy.yaml").write_text(to_yaml(toy_recipe(tiny_model(), tmp_path, IN_PROCESS, ONE)))
    (tmp_path / "script.py").write_text(
        "import hybridrl\n"
        "def brief(response): return -len(response)\n"
        f"hybridrl.train(hybridrl.Recipe.load('{tmp_path}/toy.yaml', dict(reward=brief)))\n"
    )
    runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
    assert "To evaluate" not in caplog.text and "run this again" in caplog.text
    assert main(["eval", str(tmp_path / "run"), f"data.eval={tmp_path}/toy.jsonl"]) == 2
    assert "script.py starts a training run when it is loaded" in capsys.readouterr().err


def commands(settings, is_scripted=False):
    return list(next_commands(Recipe.load({"run.dir": "r"}, settings), 5, is_scripted))


def test_only_commands_that_work_are_offered(monkeypatch):
    evaluate, further = commands({"reward": toy_rewards.varied})
    assert evaluate.endswith("hybridrl eval r data.eval=FILE")
    assert further.endswith("hybridrl train r/recipe.yaml train.steps=10")
    assert commands({"reward_model.path": "m"})[0].endswith("data.eval=FILE reward=NAME")

    monkeypatch.setattr(sys, "orig_argv", ["python", "mine.py", "a b.yaml"])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "mine.py", raising=False)
    again = "To train further, set train.steps=10 and run this again: python mine.py 'a b.yaml'"
    assert commands({}, True) == commands({"algorithm.loss": lambda x: x}) == [evaluate, again]
    for reward in (lambda: 0, functools.partial(toy_rewards.varied)):
        assert commands({"reward": reward}) == [again]

    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec("def cell(): return 0", vars(notebook))
    (further,) = commands({"reward": notebook.cell})
    assert further.endswith("call hybridrl.train again.")


def test_a_command_names_this_install(monkeypatch, tmp_path):
    ours = Path(sys.executable).with_name("hybridrl")
    for path, program in ((ours.parent, "hybridrl"), (tmp_path, str(ours))):
        monkeypatch.setenv("PATH", str(path))
        assert shlex.split(commands({})[0].partition(":")[2])[0] == program


KEEPER = """
import threading, torch, hybridrl

class Tally:
    steps = 0

class Keeper(hybridrl.Worker):
    def __init__(self):
        self.tally = Tally()
    def count(self):
        self.tally.steps += 1
        return self.tally.steps
    def state(self):
        return {"tally": %s}
    def load_state(self, state):
        self.tally = state["tally"]

class Group(hybridrl.Role):
    def __init__(self, pool, context, settings):
        super().__init__(pool, Keeper)
    def learn(self, batch, step):
        return self.call(0, Keeper.count).then(lambda steps: {"counted": steps})
"""


def test_a_state_may_hold_an_object_from_a_users_file(tiny_model, tmp_path):
    file = tmp_path / "keeper.py"
    for steps in (1, 2):  # The edit gives the module another name, as a new process may.
        file.write_text(KEEPER % "self.tally" + "#" * steps)
        run = train(
            tiny_model(), tmp_path, {"roles.k.group": f"{file}:Group", "train.steps": steps}
        )
        for name in [name for name in sys.modules if name.startswith("hybridrl_user_")]:
            if sys.modules[name].__file__ == str(file):
                del sys.modules[name]
    assert [line["counted"] for line in metrics(run)] == [1, 2]


@pytest.mark.parametrize(
    ("entry", "message"),
    [("threading.Lock()", "cannot be saved"), ("[torch.ones(1), Tally()]", "holds a Tally beside")],
)
def test_a_state_that_cannot_be_kept_is_refused_at_the_start(entry, message, tiny_model, tmp_path):
    (tmp_path / "keeper.py").write_text(KEEPER % entry)
    with pytest.raises(RunError, match=f"state 'tally' {message}"):
        train(tiny_model(), tmp_path, {"roles.k.group": f"{tmp_path}/keeper.py:Group"})
    assert not (tmp_path / "run/rollouts").exists()
