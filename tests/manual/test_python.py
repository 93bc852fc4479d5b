"""The page on Python as it is printed, and the example notebook in a real Jupyter kernel."""

import ast
import json
import re

import nbclient
import nbformat
import pytest

import hybridrl
from tests.manual.pages import blocks
from tests.runs import ROOT, metrics, weights

SMALL = {
    "rollout.engine": "transformers",
    "rollout.prompts_per_step": 2,
    "rollout.group_size": 2,
    "rollout.max_new_tokens": 2,
    "scoring.processes": 1,
}


def test_the_page_works_as_printed(folder):
    first, *others = blocks("python", page="python.md")
    exec(first.text, names := {})
    names["recipe"] |= SMALL | {"cluster.debug": True, "train.steps": 2}
    for block in others:
        exec(block.text, names)
        assert set(re.findall(r"\bhybridrl\.(\w+)", block.text)) <= set(hybridrl.__all__)
    assert len(names["rewards"]) == 3 and isinstance(names["response"], str)
    assert (names["result"]["step"], names["result"]["eval/rows/prompts"]) == (2, 10)
    assert weights(names["model"]) and "longest" in metrics(names["watched"])[0]


def executed(folder, monkeypatch, settings, without=(), more=()):
    """Return what each cell has shown, by the start of its last line."""
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR"):
        monkeypatch.setenv(name, str(folder / name))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    cells = [x for x in notebook.cells if set(x.metadata.get("tags", ())).isdisjoint(without)]
    notebook.cells = [*cells, *map(nbformat.v4.new_code_cell, more)]
    (parameters,) = (x for x in cells if "parameters" in x.metadata.get("tags", ()))
    parameters.source += f"\nrecipe |= {SMALL | {'train.steps': 3} | settings!r}"
    nbclient.NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": folder}}
    ).execute()
    return {
        re.match(r"[\w.]*", cell.source.splitlines()[-1])[0]: [
            x.data for x in cell.outputs if "data" in x
        ]
        for cell in notebook.cells
        if cell.cell_type == "code"
    }


def test_the_notebook_shows_progress_and_the_report(folder, monkeypatch):
    shown = executed(folder, monkeypatch, {"cluster.debug": True}, without=["sweep"])
    *bars, report = (each["text/html"] for each in shown["folder"])
    assert any('<progress value="3" max="3">' in each for each in bars)
    assert report.startswith("<iframe") and "eval/exam/accuracy" in report
    assert "words" in shown["pd.DataFrame"][-1]["text/html"]
    assert len(ast.literal_eval(shown["hybridrl.generate"][-1]["text/plain"])) == 2
    (run,) = folder.glob("runs/*")
    assert weights(run / "exports/000003") and (run / "manual_evals/000003/larger.jsonl").exists()


@pytest.mark.slow
def test_the_notebook_runs_on_ray_and_sweeps_a_reward_from_a_cell(folder, monkeypatch):
    again = 'again = hybridrl.sweep(recipe, {"train.lr": [1e-6]}, seeds=1)\nagain'
    shown = executed(folder, monkeypatch, {}, more=[again])
    table = shown["hybridrl.sweep"][-1]["text/plain"]
    assert "paired on 60 prompts" in table and "The best is train.lr=" in table
    assert shown["again"][-1]["text/plain"] == table
    points = list(folder.glob("runs/sweep-*/*/seed-?"))
    assert [json.loads((x / "status.json").read_text())["step"] for x in points] == [3] * 4
    assert "def says_the_sum" in (points[0] / "code/000001/interactive.py").read_text()
