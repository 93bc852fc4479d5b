"""The JSON schema that editors check a recipe with."""

import json
import runpy

import pytest
from jsonschema import Draft202012Validator

from hybridrl import InputError, Recipe
from hybridrl.core.config.loading import read_yaml
from tests.runs import ROOT

STORED = (ROOT / "hybridrl/recipe.schema.json").read_text()
SCHEMA = Draft202012Validator(json.loads(STORED))


def test_the_schema_is_up_to_date():
    made = runpy.run_path(str(ROOT / "scripts/recipe_schema.py"))["schema"]()
    assert json.loads(STORED) == json.loads(made), "run scripts/recipe_schema.py as it says"
    SCHEMA.check_schema(SCHEMA.schema)


def test_every_ready_recipe_passes_as_written_and_as_a_run_stores_it():
    paths = sorted(ROOT.glob("examples/recipes/*.yaml"))
    assert paths
    for path in paths:
        SCHEMA.validate(read_yaml(path))
        SCHEMA.validate(Recipe.load(path).model_dump(mode="json"))


@pytest.mark.parametrize(
    "values",
    [
        {"train.lr": 1e-6, "rollout": {"kv_cache": "2GiB", "stop_strings": "END"}},
        {"reward": "gsm8k"},
        {"reward": ["gsm8k", {"name": "final_answer", "weight": 0.1}]},
        {"reward.name": "gsm8k", "data.columns.prompt": "task"},
        {"data": {"train": ["a.csv", {"path": "b.csv", "count": 3}], "eval": "c.csv"}},
        {"data.train": [{"prompt": "a", "path": "b"}, {"task": "c"}]},
        {"cluster": {"role_nodes": {"policy": "gpu1"}}, "run.profile": 3},
        {"tracking.trackers": "wandb", "environment.tools": "python"},
    ],
)
def test_short_forms_pass_both_the_schema_and_the_loader(values):
    SCHEMA.validate(values)
    Recipe.load(values)


@pytest.mark.parametrize(
    "values",
    [
        {"trian": {"steps": 1}},
        {"train": {"step": 1}},
        {"train.step": 1},
        {"train.steps": 0},
        {"rollout": {"engine": "tgi"}},
        {"rollout.temperature": 3},
        {"reward": [{"name": "gsm8k", "wieght": 2}]},
        {"data": {"train": {"path": "a.csv", "cuont": 3}}},
        {"cluster": {"role_nodes": {"trainer": "gpu1"}}},
        {"tracking.trackers": ["mlflow"]},
    ],
)
def test_mistakes_fail_both(values):
    assert not SCHEMA.is_valid(values)
    with pytest.raises(InputError):
        Recipe.load(values)
