"""Runs of every format version. `tests/fixtures/make_checkpoint.py` made each, once and for all."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch

from hybridrl.cli import main
from hybridrl.outputs.checkpoints.store import FORMAT_VERSION
from hybridrl.outputs.monitoring.statistics import merit_of
from hybridrl.outputs.report import contents_of
from tests import reference
from tests.runs import ROOT, lines, metrics, weights

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("name", ["grpo", "lora", "ppo"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_is_exported_evaluated_reported_and_resumed(
    version, name, tmp_path, monkeypatch, capsys, caplog
):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format_{version}", tmp_path / "stored"))
    run, first, second = Path(name), *(weights(f"expected/{name}_{step}") for step in (1, 2))

    assert main(["export", name, "--output=exported"]) == 0
    exact = {} if name == "lora" else {"rtol": 0, "atol": 0}  # Merging an adapter rounds.
    torch.testing.assert_close(weights("exported"), first, **exact)

    capsys.readouterr()
    assert main(["eval", name]) == 0
    (summary,) = lines(run / "evals/000001/summary.json")
    accuracy = json.loads(capsys.readouterr().out)["eval/letters/accuracy"]
    assert accuracy == pytest.approx(summary["eval/letters/accuracy"])

    assert main(["report", name]) == 0 and (run / "report.html").exists()
    contents = contents_of(run)
    assert list(contents["rollouts"]) == ["1"] and "eval/letters/accuracy" in json.dumps(contents)

    before = metrics(run)
    assert main(["train", f"{name}/recipe.yaml", "train.steps=2"]) == 0
    assert metrics(run)[:-1] == before and "paired 95%" in caplog.text
    numbers = [key for key, value in before[-1].items() if value is not None]
    lost = [key for key in numbers if merit_of(key, metrics(run)[-1]) is None]
    assert lost == [], "checkpoint.best may name any of these"
    warnings = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert [each for each in warnings if "were cut off" not in each] == []
    resumed = weights(run / "model")
    trained = {key: value for key, value in first.items() if not value.equal(second[key])}
    assert trained and (name == "lora" or trained.keys() == first.keys())
    assert all(resumed[key].equal(first[key]) for key in first.keys() - trained.keys())
    reference.assert_same_change(trained, second, resumed)


def test_no_stored_run_names_a_path_of_the_machine_that_made_it():
    files = [path for path in FIXTURES.glob("format_*/**/*") if path.suffix in (".json", ".yaml")]
    assert files and not [x for x in files if '"/' in x.read_text() or ": /" in x.read_text()]
