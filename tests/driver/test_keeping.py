"""Which steps a run keeps, which is its best, and when it gives up."""

import json
import re
import shlex
import shutil

import pytest
import torch

import hybridrl
from hybridrl.cli import main
from hybridrl.core.errors import InputError
from hybridrl.outputs.checkpoints.store import CheckpointStore
from hybridrl.outputs.status import read_status
from tests.runs import EXAM, IN_PROCESS, assert_identical, metrics, toy_recipe, train, weights

ERRORS = [5, 3, 4, 2, 2, 6, 7, 1, 1]
BY_ERROR = {"checkpoint.best": "error", "checkpoint.best_is": "lowest", "checkpoint.keep": 1}


def with_errors(model, folder, *layers):
    recipe = toy_recipe(model, folder, IN_PROCESS, *layers)
    return hybridrl.train(recipe, callbacks=[lambda step: {"error": ERRORS[step - 1]}])


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.distcp"))


def test_weights_alone_are_evaluated_exported_and_started_from(tiny_model, tmp_path, capsys):
    settings = {"train.steps": 4, "data.eval": EXAM}
    whole = train(
        tiny_model(), tmp_path / "a", settings, ["checkpoint.every=1", "checkpoint.keep=all"]
    )
    run = train(tiny_model(), tmp_path / "b", settings, {"checkpoint.weights_every": 2})
    store = CheckpointStore(run)
    assert CheckpointStore(whole).steps() == [1, 2, 3, 4]
    assert (store.steps(), store.of_weights().steps()) == ([4], [2, 4])
    assert size_of(run / "weights/000004") < 0.4 * size_of(run / "checkpoints/000004")
    assert [main(["export", str(x), "--step=2"]) for x in (run, whole)] == [0, 0]
    expected = weights(whole / "exports/000002")
    torch.testing.assert_close(weights(run / "exports/000002"), expected, rtol=0, atol=0)
    capsys.readouterr()
    assert main(["eval", str(run), "--step=all"]) == 0
    assert [json.loads(x)["step"] for x in capsys.readouterr().out.splitlines()] == [0, 2, 4]
    start = {"run.start_from": str(run / "weights/000002"), "run.weights_only": True}
    (initial,) = (train(tiny_model(), tmp_path / "c", start) / "initial").iterdir()
    torch.testing.assert_close(weights(initial), expected, rtol=0, atol=0)


def test_a_resume_never_takes_weights_alone_and_spares_what_is_the_users(tiny_model, tmp_path):
    settings = {"train.steps": 4, "checkpoint.weights_every": 1, "checkpoint.every": 2}
    run = train(tiny_model(), tmp_path, settings)
    unbroken = shutil.copytree(run, tmp_path / "unbroken")
    shutil.rmtree(run / "checkpoints/000004")
    shutil.copytree(run / "weights/000003", run / "checkpoints/000003")
    (run / "weights/000004/notes.txt").write_text("mine")
    train(tiny_model(), tmp_path, {"train.steps": 4})
    assert_identical(run, unbroken)
    assert CheckpointStore(run).of_weights().steps() == [1, 2, 3, 4]
    assert [x.read_text() for x in run.rglob("notes.txt")] == ["mine"]
    for name in ("checkpoints", "model"):
        shutil.rmtree(run / name)
    train(tiny_model(), tmp_path, {"train.steps": 1})
    assert len(list(run.glob("weights/*.earlier/checkpoint.json"))) == 4


def test_a_run_gives_up_at_the_same_step_across_resumes(tiny_model, tmp_path, caplog):
    settings = BY_ERROR | {"train.steps": 9, "checkpoint.patience_steps": 3}
    unbroken = with_errors(tiny_model(), tmp_path / "a", settings)
    assert str(read_status(unbroken)) == "Finished at step 7: error has not improved since step 4"
    assert CheckpointStore(unbroken).steps() == [4, 7]
    assert "The best step is 4, with error 2." in caplog.text
    words = shlex.split(re.search("To export that: (.*)", caplog.text)[1])
    assert main(words[words.index("export") :]) == 0 and (unbroken / "exports/000004").exists()

    run = with_errors(tiny_model(), tmp_path / "b", settings, {"train.steps": 5})
    for _ in range(2):  # The keys that are left out keep their values, and an ended run stays so.
        with_errors(tiny_model(), tmp_path / "b", {"train.steps": 9})
        assert_identical(run, unbroken)
    start = {"run.start_from": str(unbroken / "checkpoints/000004")}
    assert metrics(with_errors(tiny_model(), tmp_path / "c", settings, start))[-1]["step"] == 7
    with_errors(tiny_model(), tmp_path / "b", settings, {"checkpoint.patience_steps": None})
    assert CheckpointStore(run).steps() == [8, 9]


def test_patience_needs_a_metric(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"needs checkpoint\.best"):
        train(tiny_model(), tmp_path, {"checkpoint.patience_steps": 3})
