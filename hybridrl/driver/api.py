"""The functions that `hybridrl` offers on one run, over which the commands are thin shells.

Each imports what is slow to load only when it is called.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl.core import plugins, run_files
from hybridrl.core.config.loading import parse_overrides
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import InputError
from hybridrl.driver import train as training
from hybridrl.driver.loop import loop as built_in_loop
from hybridrl.driver.manual_evaluation import evaluate_stored
from hybridrl.driver.manual_generation import generate_stored
from hybridrl.driver.trunk import recipe_of, with_recipe_of_trunk
from hybridrl.outputs.checkpoints.access import find_checkpoint, folder_for_results
from hybridrl.outputs.checkpoints.publishing import export_to_output, export_to_run
from hybridrl.outputs.hub import push as push_to_hub
from hybridrl.outputs.monitoring.display import show_messages
from hybridrl.outputs.run_path import RunPath

if TYPE_CHECKING:
    from hybridrl.driver.planning import Plan

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]
"""A recipe, its keys (which may be dotted), or its YAML file."""
Target = RecipeLike
"""A run's folder or URL, a checkpoint, a model, or a recipe that names a model."""
Settings = Mapping[str, Any] | Sequence[str] | None
"""Keys that override those of a target, as a mapping or a list of `key=value`."""


def train(
    recipe: RecipeLike, loop: training.Loop = built_in_loop, callbacks: Iterable[Any] = ()
) -> RunPath:
    """Train, or resume what `run.dir` holds, and return the run's folder.

    A callback is a function, or an object with `on_step` or `on_evaluation`. It takes `step`,
    `metrics`, `batch` or `run` by name, and may return metrics, or call `run.save` or `run.stop`.
    Raises InputError if the recipe or the data is at fault, and RunError for a failure later on.
    """
    return RunPath(training.train(_recipe(recipe), loop, callbacks))


def plan(recipe: RecipeLike) -> "Plan":
    """Check a recipe without its data, and return its plan. `to_json()` gives the figures."""
    plugins.begin_command()
    checked = with_recipe_of_trunk(_recipe(recipe))
    from hybridrl.driver.preflight import plan_without_data

    return plan_without_data(checked)


def evaluate(
    target: Target,
    settings: Settings = None,
    *,
    step: int | str | Sequence[int | str] | None = None,
    output: str | os.PathLike[str] | None = None,
) -> list[dict[str, Any]]:
    """Evaluate a run on its own sets, or any target on `data.eval`. Return a row for each step.

    `step` is a number, "best", a list of those, or "all". The default is the last. The responses
    go to `output`, or else into the run's `manual_evals/`.
    """
    _begin()
    steps = step if step is None or isinstance(step, int | str) else ",".join(map(str, step))
    rows: list[dict[str, Any]] = []
    folder = Path(output).expanduser() if output else None
    evaluate_stored(_target(target), _text(steps), _overrides(settings), folder, show=rows.append)
    return rows


def generate(
    target: Target, prompts: Any, settings: Settings = None, *, step: int | str | None = None
) -> list[str]:
    """Return a response to each prompt, sampled as the target's evaluation samples it.

    A prompt is a text, a list of messages or a row, and rows may come as a DataFrame or a data
    set. Under `eval.samples`, each prompt's responses follow one another.
    """
    _begin()
    return generate_stored(_target(target), _text(step), _overrides(settings), prompts)


def export(
    run: str | os.PathLike[str],
    settings: Settings = None,
    *,
    step: int | str | None = None,
    output: str | os.PathLike[str] | None = None,
    adapter: bool = False,
    push: str | None = None,
) -> Path:
    """Turn a checkpoint into a Hugging Face folder, by default in the run's `exports/`.

    `step` is a number or "best". `adapter` leaves LoRA unmerged, `push` names a hub repository, and
    `settings` may say where `model.path` has moved. Returns the folder.
    """
    _begin()
    source = os.path.expanduser(run)
    checkpoint, manifest = find_checkpoint(source, _text(step))
    run_dir = folder_for_results(source)

    def write(folder: Path) -> None:
        from hybridrl.driver.export import export_checkpoint

        export_checkpoint(checkpoint, manifest, folder, adapter, _overrides(settings))

    if output:
        target = Path(output).expanduser().resolve()
        names = export_to_output(write, target)
    else:
        name = run_files.step_name(manifest.step) + "-adapter" * adapter
        target = (run_dir / run_files.EXPORTS / name).resolve()
        names = export_to_run(write, run_dir, f"{run_files.EXPORTS}/{name}", manifest)
    if push:
        push_to_hub(target, names, push, manifest.step, manifest.run_id or run_dir.name)
    return target


def layer_of(recipe: RecipeLike) -> Recipe | Mapping[str, Any] | Path:
    """Return what `Recipe.load` takes as its first layer."""
    if isinstance(recipe, Recipe | Mapping):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        raise InputError(
            f"A recipe is a Recipe, a mapping or a YAML file's path, not {type(recipe).__name__}. "
            "Recipe.load merges those with lists of key=value."
        )
    path = Path(recipe).expanduser()
    return path / run_files.RECIPE if run_files.is_a_run(path) else path


def _recipe(recipe: RecipeLike) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else recipe_of(layer_of(recipe))


def _target(target: Target) -> str | Mapping[str, Any] | Path:
    if isinstance(target, str | os.PathLike):
        return os.fspath(target)
    layer = layer_of(target)
    return layer.model_dump(exclude_unset=True) if isinstance(layer, Recipe) else layer


def _overrides(settings: Settings) -> Mapping[str, Any]:
    if isinstance(settings, Mapping):
        return settings
    if not isinstance(settings, list | tuple | None):
        raise InputError(
            "settings is a mapping, such as {'data.eval': rows}, or a list of key=value, not "
            f"{type(settings).__name__}."
        )
    return parse_overrides(map(str, settings or ()), Recipe)


def _text(step: int | str | None) -> str | None:
    return None if step is None else str(step)


def _begin() -> None:
    plugins.begin_command()
    show_messages()
