"""The functions that `hybridrl` offers, from each kind of recipe and rows."""

import pickle
import subprocess
import sys
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import transformers

import hybridrl
from hybridrl.core.config.loading import to_yaml
from hybridrl.tasks.data.sources import json_lines
from tests.runs import EXAM, IN_PROCESS, lines, metrics, toy_recipe, weights

ROWS = [{"task": f"{n} {x}", "gold": x} for n in "012" for x in "abcd"]
FRAME = pd.DataFrame(EXAM["rows"]).set_axis(["task", "gold"], axis=1)


@pytest.fixture(scope="module")
def settings(tiny_model, tmp_path_factory):
    recipe = toy_recipe(tiny_model(), tmp_path_factory.mktemp("api"), IN_PROCESS)
    data = {"train": pd.DataFrame(ROWS), "eval": datasets.Dataset.from_pandas(FRAME)}
    data |= {"columns": {"prompt": "task", "answer": "gold"}, "prompt_template": "5 {prompt}"}
    return recipe.model_dump(exclude_unset=True) | {"data": data, "checkpoint.every": 1}


@pytest.fixture(scope="module")
def run(settings):
    return hybridrl.train(settings, callbacks=[lambda step: {"twice": 2 * step}])


def test_the_result_is_still_a_path_and_reads_its_metrics(run, settings):
    plain = Path(settings["run"]["dir"])
    assert isinstance(run, Path) and run == plain == pickle.loads(pickle.dumps(run))
    assert {plain: 1}[run] and run / "model" == plain / "model"
    first, *rows = hybridrl.RunPath(str(plain)).metrics()
    assert rows == metrics(plain) and [row["twice"] for row in rows] == [2, 4]
    assert (first["step"], first["eval/rows/prompts"]) == (0, 12)
    assert "reward/mean" in run._repr_html_() and (run / "model")._repr_html_() is None
    with pytest.raises(hybridrl.InputError, match="not a run's folder"):
        (run / "model").metrics()


def test_an_evaluation_repeats_the_runs_own_and_takes_new_rows(run):
    found = hybridrl.evaluate(run, step=[0, 2])
    logged = [row for row in run.metrics() if row["step"] != 1]
    assert [(x["step"], x["eval/rows/score"]) for x in found] == [
        (x["step"], x["eval/rows/score"]) for x in logged
    ]
    new = {"data": {"eval": {"name": "new", "rows": FRAME[:5]}}, "reward": lambda: 0.25}
    (row,) = hybridrl.evaluate(run, new)
    assert (row["eval/new/prompts"], row["eval/new/score"]) == (5, 0.25)


def test_a_recipe_is_evaluated_as_its_model(settings, run, tmp_path):
    (row,) = hybridrl.evaluate(hybridrl.Recipe.load(settings), output=tmp_path)
    assert row["eval/rows/score"] == run.metrics()[0]["eval/rows/score"]


def test_generating_gives_what_transformers_gives_for_the_export(run, tmp_path):
    folder = hybridrl.export(run, step=1, output=tmp_path / "one")
    assert not all(map(torch.equal, weights(folder).values(), weights(run / "model").values()))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(folder), []
    prompts = ["7 a", "8 8 b", "7 a", "9 c"]
    for prompt in prompts:
        chat = [{"role": "user", "content": f"5 {prompt}"}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        made = model.generate(**ids, do_sample=False, max_new_tokens=12, repetition_penalty=1.0)
        expected.append(tokenizer.decode(made[0, ids["input_ids"].shape[1] :], True).strip())
    assert [x.strip() for x in hybridrl.generate(run, prompts, step=1)] == expected


def test_generating_takes_rows_and_several_samples_and_writes_nothing(run):
    before = sorted(run.rglob("*"))
    logged = [row["response"] for row in lines(run / "evals/000002/rows.jsonl")]
    twice = hybridrl.generate(run, FRAME, ["eval.samples=2", "eval.temperature=0"])
    assert twice[::2] == twice[1::2] == logged and len(set(logged)) > 1
    assert sorted(run.rglob("*")) == before and hybridrl.generate(run, []) == []
    with pytest.raises(hybridrl.InputError, match="1 of the 2 prompts are too long"):
        hybridrl.generate(run, ["a", "a " * 40], {"data.max_prompt_tokens": 30})


def test_a_model_that_was_fine_tuned_with_no_reward_generates(tiny_model, tmp_path):
    rows = [{"prompt": "7 a", "completion": "b c"}] * 2
    recipe = {"model.path": tiny_model(), "algorithm.name": "sft", "data.train": rows}
    run = hybridrl.train(
        recipe | IN_PROCESS | {"train": {"steps": 15, "lr": 1e-2}, "run.dir": tmp_path}
    )
    settings = {"rollout": {"engine": "transformers", "max_new_tokens": 6}}
    (response,) = hybridrl.generate(run, [{"role": "user", "content": "7 a"}], settings)
    assert response.strip() == "b c"


def test_a_plan_is_the_same_from_a_recipe_a_mapping_and_a_path(settings, tmp_path):
    recipe = hybridrl.Recipe.load(settings)
    (file := tmp_path / "recipe.yaml").write_text(to_yaml(recipe))
    first, *others = (hybridrl.plan(x).to_json() for x in (recipe, settings, file, str(file)))
    assert first["fits"] and all(x["placements"] == first["placements"] for x in others)
    with pytest.raises(hybridrl.InputError, match="a mapping or a YAML file"):
        hybridrl.plan(["train.lr=1"])


def test_a_recipe_is_changed_by_loading_another():
    recipe = hybridrl.Recipe.load({"algorithm.name": "sft", "train.steps": 3})
    with pytest.raises(hybridrl.InputError, match=r"Recipe\.load\(recipe"):
        recipe.train.lr = 1e-4
    changed = hybridrl.Recipe.load(recipe, {"train.lr": 1e-4})
    assert (changed.algorithm.name, changed.train.model_fields_set) == ("sft", {"steps", "lr"})


def test_a_frame_gives_the_rows_that_one_sees():
    frame = pd.DataFrame(
        {
            "prompt": ["a", "b"],
            "answer": pd.array([0.1, None], "float32"),
            "level": pd.array([3, None], "Int64"),
            "note": ["x", None],
            "tests": [[1, 2], []],
        },
        index=[7, 7],
    )
    (source,) = hybridrl.Recipe.load({"data.train": frame}).data.train
    assert list(json_lines(source.rows, "train")) == [
        '{"prompt": "a", "answer": 0.1, "level": 3, "note": "x", "tests": [1, 2]}',
        '{"prompt": "b", "answer": null, "level": null, "note": null, "tests": []}',
    ]
    with pytest.raises(hybridrl.InputError, match="column prompt twice"):
        hybridrl.Recipe.load({"data.train": frame[["prompt", "prompt"]]})


def test_names_complete_and_load_nothing_heavy():
    program = """
import sys, hybridrl
assert {"train", "evaluate", "sweep", "Recipe"} <= set(dir(hybridrl)) and "ast" not in dir(hybridrl)
assert "pydantic" not in sys.modules
hybridrl.train, hybridrl.sweep, hybridrl.compare
assert not {"torch", "ray", "transformers", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_editor_sees_the_names_and_their_types():
    import jedi

    def completions(text):
        project = jedi.Project(Path(hybridrl.__file__).parents[1])
        script = jedi.Script(f"import hybridrl\n{text}", project=project)
        return {each.name for each in script.complete()}

    assert set(hybridrl.__all__) <= completions("hybridrl.")
    assert {"metrics", "glob"} <= completions("hybridrl.train({}).")
