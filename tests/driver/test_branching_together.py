"""Branches together with other algorithms, curricula and sweeps."""

import json
import pickle
import shutil
import sys
import types

import pytest

import hybridrl
from hybridrl.cli.arguments import recipe_from
from hybridrl.core.config.loading import to_yaml
from hybridrl.core.errors import InputError
from hybridrl.driver.api import layer_of
from hybridrl.driver.sweep.points import points_of
from hybridrl.driver.sweep.trunks import from_the_same_step
from hybridrl.driver.trunk import recipe_of, with_recipe_of_trunk
from hybridrl.outputs.status import origin_line
from tests.runs import IN_PROCESS, lines, rollouts, toy_recipe, train

CODE = """
def always(response):
    return 1.0

def never(response):
    return 0.0

def twins(prompts):
    return [{"prompt": "9 9 a", "answer": "a"}] * 20
"""


def trunk_with(tmp_path, settings):
    """A folder with a recipe, which is all that a branch's recipe is made from."""
    recipe = toy_recipe("model", tmp_path, settings) if "reward" not in settings else settings
    (tmp_path / "run").mkdir()
    (tmp_path / "run/recipe.yaml").write_text(to_yaml(hybridrl.Recipe.load(recipe)))
    return f"run.start_from={tmp_path / 'run'}"


def test_a_branchs_keys_are_judged_together_with_its_trunks(tmp_path):
    settings = {"algorithm.name": "ppo", "rollout.max_new_tokens": 900}
    start = trunk_with(tmp_path, settings | {"environment.tools": ["calculator"]})
    words = [start, "critic.lr=0.5", "rollout.group_size=1", "curriculum.max_new_tokens={1: 800}"]
    for recipe in (recipe_from(words), with_recipe_of_trunk(hybridrl.Recipe.load(words))):
        assert (recipe.critic.lr, recipe.rollout.group_size) == (0.5, 1)
        assert recipe.curriculum.max_new_tokens == {1: 800}
    with pytest.raises(InputError, match="rows_per_step has no effect"):
        recipe_from([start, "train.rows_per_step=4"])


@pytest.mark.parametrize(
    "way",
    [
        recipe_from,
        lambda words: with_recipe_of_trunk(hybridrl.Recipe.load(words)),
        lambda words: recipe_of(hybridrl.Recipe.load(words[:3]), words[3:]),
        lambda words: recipe_of(layer_of(pickle.loads(pickle.dumps(hybridrl.Recipe.load(words))))),
    ],
)
def test_a_branch_amends_its_trunks_lists_and_sections_however_it_is_loaded(way, tmp_path):
    trunk = {"model.path": "model", "data.train": "a.jsonl", "reward": "exact_match"}
    trunk |= {"environment.tools": ["calculator"], "curriculum.max_new_tokens": {1: 4}}
    words = ["environment.max_turns=3", "data.train.count=5", "reward.weight=2"]
    recipe = way([trunk_with(tmp_path, trunk), *words, "curriculum.max_new_tokens.9=8"])
    assert (recipe.environment.max_turns, recipe.environment.tools) == (3, ("calculator",))
    assert [(x.path, x.count) for x in recipe.data.train] == [("a.jsonl", 5)]
    assert [(x.name, x.weight) for x in recipe.reward] == [("exact_match", 2)]
    assert recipe.curriculum.max_new_tokens == {1: 4, 9: 8}


def test_branches_made_from_one_mapping_keep_their_own_values(tmp_path):
    trunk_with(tmp_path, {})
    keys, branches = {"run.start_from": tmp_path / "run", "data": {"train": {}}}, []
    for count in (1, 2):
        keys["data"]["train"]["count"] = count
        branches.append(hybridrl.Recipe.load(keys))
    assert [with_recipe_of_trunk(x).data.train[0].count for x in branches] == [1, 2]
    assert branches[0].model_dump(exclude_unset=True)["data"] == {"train": {"count": 1}}


def test_a_branchs_keys_can_be_read_checked_and_copied_before_they_meet_the_trunk(tmp_path):
    start = [trunk_with(tmp_path, {}), "data.train.count=5", "train.lr=1e-4"]
    branch = hybridrl.Recipe.load(start, {"data.max_prompt_tokens": 7, "reward": len})
    assert (branch.data.max_prompt_tokens, branch.reward[0].name) == (7, len)
    assert json.loads(branch.model_dump_json())["reward"][0]["name"] == "builtins:len"
    whole = with_recipe_of_trunk(branch.with_value("train.lr", 5e-4))
    assert (whole.train.lr, whole.data.train[0].count) == (5e-4, 5)
    with pytest.raises(InputError, match=r"Did you mean data.max_prompt_tokens"):
        hybridrl.Recipe.load(start, {"data.max_promt_tokens": 7})


def test_a_branch_of_sft_may_set_its_rows_or_go_on_with_rl(tmp_path):
    settings = {"model.path": "model", "algorithm.name": "sft", "reward": "auto"}
    start = trunk_with(tmp_path, settings | {"train.lr": 2e-5, "train.epochs": 2})
    words = [start, "train.rows_per_step=4"]
    assert with_recipe_of_trunk(hybridrl.Recipe.load(words)).train.rows_per_step == 4
    assert recipe_from([start]).train.lr == 2e-5
    recipe = recipe_from([start, "algorithm.name=grpo"])
    assert (recipe.algorithm.name, recipe.train.lr, recipe.train.epochs) == ("grpo", 1e-6, None)


def test_a_schedule_replaces_the_one_that_it_overrides():
    base = {"max_new_tokens": {"1": 4, "50": 8}, "weights": {"a": {1: 0, 9: 2}, "b": {1: 3}}}

    def curriculum(word):
        return hybridrl.Recipe.load({"curriculum": base}, [f"curriculum.{word}"]).curriculum

    assert curriculum("max_new_tokens={1: 6}").max_new_tokens == {1: 6}
    assert curriculum("max_new_tokens={}").max_new_tokens == {}
    assert curriculum("max_new_tokens.70=9").max_new_tokens == {1: 4, 50: 8, 70: 9}
    assert curriculum("weights={a: {1: 1}}").weights == {"a": {1: 1}, "b": {1: 3}}
    assert curriculum("weights={}").weights == {}


def test_a_branch_keeps_nothing_of_a_reward_or_a_hook_that_it_replaces(tiny_model, tmp_path):
    (code := tmp_path / "own.py").write_text(CODE)
    steered = {"reward": f"{code}:always", "curriculum.retire_after": 1, "train.steps": 1}
    trunk = train(tiny_model(), tmp_path / "a", steered)
    assert [x["retired"] for x in lines(trunk / "pass_rates.jsonl")] == [True] * 4

    def branch(of, name, step, settings):
        run = {"start_from": of, "dir": tmp_path / name}
        return hybridrl.train({"run": run, "train.steps": step} | settings)

    hooked = branch(trunk, "hooked", 2, {"curriculum.hook": f"{code}:twins"})
    assert len(lines(hooked / "pass_rates.jsonl")) == 4
    mended = branch(hooked, "mended", 3, {"reward": f"{code}:never", "curriculum.hook": None})
    assert "9 9 a" not in json.dumps([x["prompt"] for x in rollouts(mended, 3)])
    rates = lines(mended / "pass_rates.jsonl")
    assert [(x["overall"], x["retired"]) for x in rates] == [(0, False)] * 4


@pytest.mark.parametrize(
    ("key", "edit", "rates"),
    [
        ("reward", "0.0", [0] * 4),
        ("data.train.reward", "0.0", [0] * 4),
        ("reward", "1.0  # Only a comment is new.", [1] * 8),
    ],
)
def test_a_resume_keeps_pass_rates_unless_the_reward_has_changed(
    tiny_model, tmp_path, key, edit, rates
):
    (code := tmp_path / "own.py").write_text(CODE)
    steered = {key: f"{code}:always", "curriculum.retire_after": 1, "train.steps": 1}
    train(tiny_model(), tmp_path, steered)
    code.write_text(CODE.replace("1.0", edit))
    folder = train(tiny_model(), tmp_path, steered | {"train.steps": 2})
    found = lines(folder / "pass_rates.jsonl")
    assert [(x["overall"], x["retired"]) for x in found] == [(x, bool(x)) for x in rates]


def test_a_sweeps_points_start_from_one_step_though_the_trunk_goes_on(tiny_model, tmp_path):
    trunk = train(tiny_model(), tmp_path, {"checkpoint.every": 1}).resolve()

    def starts(key, name):
        layers = [toy_recipe(tiny_model(), tmp_path), {key: str(trunk), "run.dir": str(name)}]
        recipes = [x.recipe for x in from_the_same_step(*points_of(layers, {}, 2))]
        return {x.run.start_from or x.model.path for x in recipes}

    begun = tmp_path / "old/seed-0"
    shutil.copytree(trunk, begun)
    (begun / "origin.json").write_text(origin_line(str(trunk), 1, weights_only=False))
    for key in ("run.start_from", "model.path"):
        assert starts(key, tmp_path / "new") == {str(trunk / "checkpoints/000002")}
        assert starts(key, begun.parent) == {str(trunk / "checkpoints/000001")}


def test_a_run_that_a_callback_stops_is_not_told_to_shorten_itself(tiny_model, tmp_path, caplog):
    recipe = toy_recipe(tiny_model(), tmp_path, IN_PROCESS, {"train.steps": 50})
    with caplog.at_level("INFO", "hybridrl"):
        hybridrl.train(recipe, callbacks=[lambda step, run: run.stop() if step == 2 else None])
    assert "To train further, " in caplog.text and "train.steps=" not in caplog.text
    assert "(the first and last step)" in caplog.text


def test_a_branch_in_a_notebook_takes_the_functions_of_its_cells(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    exec(CODE, vars(notebook))
    named = {"reward": notebook.always, "curriculum.hook": notebook.twins}
    start = trunk_with(tmp_path, {"model.path": "model"} | named)
    assert "__main__:always" in (tmp_path / "run/recipe.yaml").read_text()
    recipe = recipe_from([start])
    assert (recipe.reward[0].name, recipe.curriculum.hook) == (notebook.always, notebook.twins)
