"""The checkpoint that a branch starts from, and the recipe that it inherits."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.config.recipe import Recipe, run_of_a_branch
from hybridrl.core.errors import InputError
from hybridrl.driver.stored_models import absolute, checkpoint_at
from hybridrl.outputs.checkpoints.access import run_of, store_of
from hybridrl.outputs.checkpoints.store import Manifest
from hybridrl.outputs.storage import StoragePath

KEY = "run.start_from"
OF_ONE_RUN = ("run.dir", "checkpoint.url", "tracking.name", "tracking.push_to")


@dataclass(frozen=True)
class Trunk:
    origin: dict[str, Any]
    """What the branch's checkpoints say of it. See `Manifest.origin`."""
    manifest: Manifest | None = None
    """None if it has not been read, since the branch has a checkpoint of its own."""

    @property
    def checkpoint(self) -> StoragePath:
        return StoragePath(self.origin["checkpoint"])


def with_recipe_of_trunk(recipe: Recipe) -> Recipe:
    """Lay a branch's keys over its trunk's recipe, if they name no model of their own."""
    return recipe_of(recipe) if recipe.amends_its_trunk else recipe


def recipe_of(*layers: Any, kind: type[Recipe] = Recipe) -> Recipe:
    """Load a recipe. A branch's keys are checked only once they lie over its trunk's."""
    if not (run := run_of_a_branch(*layers)):
        return kind.load(*layers)
    target, given = str(run.start_from), (dict.fromkeys(OF_ONE_RUN), *layers)
    if run.dir and store_of(own := absolute(run.dir)).steps():
        return kind.amended(Path(own, run_files.RECIPE), *given)
    file = run_of(StoragePath(absolute(target))) / run_files.RECIPE
    if not file.exists():
        checkpoint_at(target, KEY)  # Which says what is wrong, if it is no checkpoint.
        raise InputError(f"{KEY}: there is no {file} to go by. Give a whole recipe.")
    with tempfile.NamedTemporaryFile() as copy:
        Path(copy.name).write_bytes(file.read())
        return kind.amended(file.on_disk or copy.name, *given)
