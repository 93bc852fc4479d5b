"""The arguments that most commands share: a recipe or another target, and keys that override it."""

from argparse import ArgumentParser

from hybridrl.core.config.recipe import Recipe, run_of_a_branch

RECIPE = "RECIPE.yaml | key=value"
RECIPE_HELP = "a recipe file, and keys that override it, such as train.lr=1e-6"


def add_settings(parser: ArgumentParser, text: str, metavar: str = "key=value") -> None:
    parser.add_argument("settings", nargs="*", default=[], metavar=metavar, help=text)


def split_settings(words: list[str]) -> tuple[str | None, list[str]]:
    """Return the leading word that is no `key=value`, if there is one, and the overrides."""
    return (words[0], words[1:]) if words and "=" not in words[0] else (None, words)


def recipe_from(words: list[str]) -> Recipe:
    file, overrides = split_settings(words)
    layers = *([file] if file else []), overrides
    if not run_of_a_branch(*layers):
        return Recipe.load(*layers)
    from hybridrl.driver.trunk import recipe_of

    return recipe_of(*layers)
