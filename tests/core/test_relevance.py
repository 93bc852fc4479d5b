"""A key that means nothing to the algorithm is refused, and is not stored."""

import re

import pytest
import yaml

from hybridrl import InputError, Recipe
from hybridrl.core.config.loading import to_yaml

EVALUATED = ["reward=gsm8k", "data.eval_fraction=0.1"]


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *(("grpo", x) for x in ("algorithm.beta=0.1", "train.rows_per_step=32", "teacher.path=a")),
        *(("ppo", x) for x in ("data.min_reward=1", "data.max_row_tokens=9", "teacher.top_k=0")),
        *(("sft", x) for x in ("rollout.group_size=8", "algorithm.beta=1", "algorithm.loss=a:b")),
        *(("sft", x) for x in ("rollout.engine=vllm", "eval.samples=2", "environment.name=a:b")),
        *(("dpo", x) for x in ("algorithm.kl_coef=1", "reference.devices=1", "data.min_reward=0")),
        *(("dpo", x) for x in ("train.passes_per_step=2", "critic.lr=1", "reward_model.path=a")),
        ("reward_model", "algorithm.beta=0.5"),
        ("distill", "train.rows_per_step=4"),
    ],
)
def test_it_is_refused_by_name_even_at_its_default(name, setting):
    said = f"{setting.partition('=')[0]} has no effect under algorithm.name={name}"
    with pytest.raises(InputError, match=f"^{re.escape(said)}[^\n]*$"):
        Recipe.load([f"algorithm.name={name}", setting])


def test_a_reward_gives_the_keys_of_generation_a_meaning():
    Recipe.load(["algorithm.name=sft", *EVALUATED, "rollout.max_new_tokens=9", "eval.samples=2"])
    for settings, said in (
        (["algorithm.name=sft", *EVALUATED, "rollout.group_size=2"], "rollout.group_size has no"),
        (["algorithm.name=dpo", "reward=gsm8k"], "set data.eval"),
        (["algorithm.name=reward_model", *EVALUATED], "generates nothing"),
        (["algorithm.name=distill"], "needs teacher.path"),
    ):
        with pytest.raises(InputError, match=said):
            Recipe.load(settings)


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["algorithm.name=sft"],
        ["algorithm.name=sft", *EVALUATED, "data.max_prompt_tokens=1024"],
        ["algorithm.name=dpo", "algorithm.beta=0.3"],
        ["algorithm.name=distill", "teacher.path=a", "rollout.group_size=1"],
    ],
    ids=str,
)
def test_a_stored_recipe_loads_as_the_same(settings):
    recipe = Recipe.load(settings)
    again = Recipe.load(yaml.safe_load(to_yaml(recipe)))
    assert again.model_dump() == recipe.model_dump()
    assert again.limits_prompts == recipe.limits_prompts
