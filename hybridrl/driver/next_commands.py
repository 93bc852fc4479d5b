"""The commands that a run suggests: at its end, at a refusal to resume, and with a diagnosis."""

import contextlib
import json
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybridrl.core import plugins, run_files
from hybridrl.core.config import secrets
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.config.reward import AUTO
from hybridrl.core.errors import InputError
from hybridrl.driver.branching import misfits
from hybridrl.driver.user_code import scoring_code, training_code
from hybridrl.outputs.checkpoints.store import CheckpointStore, Manifest
from hybridrl.outputs.monitoring.statistics import value_of
from hybridrl.outputs.ownership import unused
from hybridrl.outputs.storage import StoragePath


def best_step(recipe: Recipe, store: CheckpointStore) -> Iterator[str]:
    """Name the best step, and say how to export it."""
    metric, manifests = recipe.checkpoint.best, {x.step: x for x in store.manifests()}
    if best := store.best(metric):
        step = best[1]
        value = value_of(metric, manifests[step].metrics)
        said = f"The best step is {step}, with {metric} {value:.4g}."
        if step == max(manifests):
            yield f"{said} It is the last, and so the trained model."
        else:
            yield said
            words = [*_program(), "export", str(store.run_dir), "--step", "best"]
            yield f"To export that:   {shlex.join(words)}"


def next_commands(
    recipe: Recipe,
    steps: int,
    is_scripted: bool,
    is_out_of_patience: bool = False,
    has_steps_left: bool = False,
) -> Iterator[str]:
    """Yield the commands to suggest once a run has ended, without those that could not work.

    `is_scripted` says that it has a loop or callbacks, which its recipe's file does not name.
    """
    folder, program = Path(str(recipe.run.dir)), _program()
    scores = all(map(plugins.can_be_found, scoring_code(recipe)))
    if scores:
        words = [*program, "eval", str(folder)]
        if not (recipe.data.eval or recipe.data.eval_fraction):
            words.append("data.eval=FILE")
            is_scored = recipe.reward != AUTO or recipe.environment.gives_rewards
            if recipe.reward_model.path and not is_scored:
                words.append("reward=NAME")
        yield f"To evaluate it:   {shlex.join(words)}"
    epochs = recipe.train.epochs
    longer = f"train.epochs={2 * epochs:g}" if epochs else f"train.steps={2 * steps}"
    longer = "checkpoint.patience_steps=null" if is_out_of_patience else longer
    # A falling rate depends on the length, so a longer command would be another run.
    again = longer + f" and run.dir={folder}" * (recipe.train.lr_schedule != "constant")
    if _runs_from_its_file(recipe, is_scripted):
        words = [*program, "train", str(folder / run_files.RECIPE), longer]
        yield f"To train further: {shlex.join(words)}"
    elif has_steps_left and not is_out_of_patience:
        yield f"To train further, {_once_more()}"
    else:
        yield f"To train further, set {again} and {_once_more()}"
    stored = secrets.variables_in(recipe.model_dump(mode="json"))
    for name, key in stored.items():
        if scores and name not in os.environ:
            yield f"{key} is not stored. For these commands, set the environment variable {name}."


def branch_for_advice(recipe: Recipe, is_scripted: bool, settings: list[str], steps: int) -> str:
    """Say how to try `settings` from the run's newest checkpoint, up to step `steps`."""
    keys = [*_branch_keys(recipe, str(recipe.run.dir), settings), *settings, f"train.steps={steps}"]
    return _to_branch(recipe, keys, _runs_from_its_file(recipe, is_scripted))


def branch_for_refusal(
    recipe: Recipe,
    store: CheckpointStore,
    saved: Manifest,
    first: Manifest,
    steps: int,
    is_scripted: bool,
) -> str:
    """Say how to go on from `saved` with `recipe`, which may not resume it. It may be nothing."""
    if saved.fingerprints["model"] != first.fingerprints["model"]:
        return ""
    file, wanted, changed = store.run_dir / run_files.RECIPE, _settings_of(recipe), None
    if _runs_from_its_file(recipe, is_scripted):
        with contextlib.suppress(InputError):  # Overrides cannot take every key out of a file.
            stored = _settings_of(Recipe.load(file))
            words = [_word(key, x) for key, x in wanted.items() if stored.get(key) != x]
            changed = words if _settings_of(Recipe.load(file, words)) == wanted else None
    keys = [*_branch_keys(recipe, str(store.path(saved.step)), changed or []), *(changed or [])]
    if misfits(saved, first):
        keys.append("run.weights_only=true")
    elif steps <= saved.step:
        keys = [x for x in keys if not x.startswith(("train.steps=", "train.epochs="))]
        keys.append(f"train.steps={saved.step + steps}")
    return _to_branch(recipe, keys, changed is not None)


def _settings_of(recipe: Recipe) -> dict[str, Any]:
    """Flatten to `section.name`, without the keys that say which run it is."""
    flat: dict[str, Any] = {}
    for name, value in recipe.model_dump(mode="json").items():
        is_section = isinstance(value, dict) and name != "roles"
        flat |= {f"{name}.{k}": x for k, x in value.items()} if is_section else {name: value}
    if flat["train.epochs"]:  # Each replaces the other.
        del flat["train.steps"]
    own = ("run.dir", "run.start_from", "checkpoint.url", "tracking.push_to", "tracking.name")
    return {key: value for key, value in flat.items() if key not in own}


def _word(key: str, value: Any) -> str:
    if key in ("reward", "data.train", "data.eval") and value:
        value = [{k: x for k, x in each.items() if x not in (None, {})} for each in value]
    text = json.dumps(value, ensure_ascii=False)
    return f"{key}={value if isinstance(value, str) and value.isidentifier() else text}"


def _branch_keys(recipe: Recipe, start: str, settings: list[str]) -> list[str]:
    """Give the branch places of its own, named after the first setting that it changes."""
    folder = StoragePath(str(recipe.run.dir))
    ending = (settings or ["branch"])[0].partition("=")[0].rpartition(".")[2]
    new = unused(folder.parent, f"{folder.name}-{ending}")
    keys = [f"run.start_from={start}", f"run.dir={new}"]
    if url := recipe.checkpoint.url:
        keys.append(f"checkpoint.url={url}{new.name.removeprefix(folder.name)}")
    return keys + [f"tracking.{x}=null" for x in ("name", "push_to") if getattr(recipe.tracking, x)]


def _to_branch(recipe: Recipe, keys: list[str], from_its_file: bool) -> str:
    if not from_its_file:
        return f"To branch, also set {shlex.join(keys)} and {_once_more()}"
    file = Path(str(recipe.run.dir), run_files.RECIPE)
    return f"To branch: {shlex.join([*_program(), 'train', str(file), *keys])}"


def _runs_from_its_file(recipe: Recipe, is_scripted: bool) -> bool:
    code = *scoring_code(recipe), *training_code(recipe)
    return not is_scripted and all(map(plugins.can_be_found, code))


def _once_more() -> str:
    if hasattr(sys.modules["__main__"], "__file__"):
        return f"run this again: {shlex.join(sys.orig_argv)}"
    return "call hybridrl.train again."


def _program() -> list[str]:
    """Return the shortest command that calls this install."""
    ours, found = Path(sysconfig.get_path("scripts"), "hybridrl"), shutil.which("hybridrl")
    if not ours.exists():
        return [sys.executable, "-m", "hybridrl"]
    return ["hybridrl" if found and ours.samefile(found) else str(ours)]
