"""The defaults that depend on the algorithm."""

from hybridrl.core.config.recipe import Recipe

_RATES = {"sft": 2e-5, "reward_model": 1e-5, "distill": 1e-5}
"""Default rates, where they are not that of `train.lr`."""
_LORA_FACTOR = 10  # An adapter hardly moves at the default rate of a full fine-tune.
_EPOCHS = {"sft": 2.0, "dpo": 1.0, "reward_model": 1.0}


def with_defaults(recipe: Recipe, given: set[str]) -> Recipe:
    """Fill in the rate and the length that suit the algorithm, unless they are `given`."""
    name = recipe.algorithm.name
    if "train.lr" not in given:
        rate = _RATES.get(name, recipe.train.lr) * (_LORA_FACTOR if recipe.model.lora_rank else 1)
        recipe = recipe.with_value("train.lr", float(f"{rate:g}"))
    if name in _EPOCHS and "train.steps" not in given and not recipe.train.epochs:
        recipe = recipe.with_value("train.epochs", _EPOCHS[name])
    return recipe
