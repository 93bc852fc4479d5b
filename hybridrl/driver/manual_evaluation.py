"""`hybridrl eval`: evaluating a run's checkpoints, or any other model."""

import contextlib
import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl.core import run_files
from hybridrl.core.config import loading
from hybridrl.core.config.recipe import Recipe, StoredRecipe
from hybridrl.core.errors import InputError, RunError
from hybridrl.core.run_files import json_rows
from hybridrl.driver.stored_code import edited_since, with_code_of_the_run
from hybridrl.driver.stored_models import with_exports
from hybridrl.driver.stored_steps import StoredStep, followed_steps, named_steps, refresh_report
from hybridrl.driver.train import check_inputs, started
from hybridrl.driver.user_code import UserCode
from hybridrl.outputs.checkpoints.access import folder_for_results
from hybridrl.outputs.checkpoints.publishing import checksum_of, url_of_run
from hybridrl.outputs.checkpoints.store import MANIFEST, DamagedCheckpoint, Manifest, verified
from hybridrl.outputs.report.later_evaluations import SETTINGS, WEIGHTS

if TYPE_CHECKING:
    from hybridrl.backends.hf.meta_model import ModelSource
    from hybridrl.driver.preflight import Preflight

log = logging.getLogger(__name__)

Show = Callable[[dict[str, Any]], None]
Adapt = Callable[[Recipe], Recipe]


def evaluate_stored(
    target: str | Path | Mapping[str, Any] | None,
    step: str | None,
    overrides: list[str] | Mapping[str, Any],
    output: Path | None,
    follow: bool = False,
    show: Show = lambda _: None,
    adapt: Adapt = lambda recipe: recipe,
) -> dict[str, Any]:
    """Evaluate a run, a checkpoint, a recipe or a model. A run brings its own recipe.

    `step` may list several, and `follow` takes each checkpoint until the run ends. `show` gets
    each step's metrics as they are ready, and the last are returned. `adapt` may change the recipe.
    """
    if not isinstance(overrides, Mapping):
        overrides = loading.parse_overrides(overrides, Recipe)
    values, target = (target, None) if isinstance(target, Mapping) else (None, str(target or ""))
    path = Path(target or "").expanduser()
    if follow and (step is not None or not target or path.is_file()):
        raise InputError("--follow takes every step of a run. Name its folder, and no --step.")
    if target and not path.is_file() and (follow or _is_a_run(target, path)):
        target = target if "://" in target else str(path)
        return _evaluate_run(target, step, overrides, output, follow, show, adapt)
    if step is not None:
        raise InputError(f"--step {step} picks one of a run's checkpoints. Name a run's folder.")
    first = values or (path if path.is_file() else {"model.path": target or None})
    recipe = _for_evaluation(adapt(Recipe.load(first, overrides)))
    if recipe.algorithm.name == "dpo":
        raise InputError(
            "DPO's figures compare a model with the one that it started from, which only its run "
            "knows. Name the run's folder, or set algorithm.name=sft for the chosen replies' loss."
        )
    check_inputs(recipe)
    recipe = with_exports(recipe)
    with started(recipe, frozen=True) as prepared, contextlib.ExitStack() as stack:
        from hybridrl.driver.evaluator import Evaluator

        about = _about(prepared)
        digest = hashlib.sha256(json.dumps(about).encode()).hexdigest()[:6]
        name = f"{Path(recipe.model.required_path()).name}-{digest}"
        folder = output or Path("runs", run_files.MANUAL_EVALS, name)
        model = prepared.sources["policy"]
        show(metrics := Evaluator(prepared, stack).evaluate(model, 0, folder, folder, about, {}))
        return metrics


def _about(prepared: "Preflight") -> dict[str, Any]:
    """Name the model, and the settings that decide its figures on any set."""
    recipe = prepared.recipe
    unplaced = recipe.data.model_copy(update={"train": None, "eval": None})
    stored = recipe.model_copy(update={"data": unplaced}).model_dump(
        mode="json", exclude_defaults=True, exclude={"cluster", "reward_model"}
    )
    model = {"model": recipe.model.path, "fingerprint": prepared.fingerprints["model"]}
    return {**model, "code": UserCode.of(recipe).definitions, "settings": stored}


def _evaluate_run(
    target: str,
    steps: str | None,
    overrides: Mapping[str, Any],
    output: Path | None,
    follow: bool,
    show: Show,
    adapt: Adapt,
) -> dict[str, Any]:
    """Evaluate each step's weights, written out in the type that the plan computes in."""
    # These keys stand by themselves, so a mistake in one need not wait for a first checkpoint.
    alone = "eval", "rollout", "cluster"
    StoredRecipe.load({k: v for k, v in overrides.items() if k.partition(".")[0] in alone})
    newest, chosen = followed_steps(target) if follow else named_steps(target, steps)
    run, is_one = folder_for_results(target), not (follow or steps == "all" or "," in (steps or ""))
    given = _recipe_of_the_run(newest, run, overrides, follow)
    recipe = _for_evaluation(adapt(given))
    check_inputs(recipe)
    first_rules = newest.data_rules == 1 and bool(recipe.data.eval_fraction)  # For its split.
    metrics: dict[str, Any] = {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        started(recipe, frozen=True, first_rules=first_rules) as prepared,
        contextlib.ExitStack() as stack,
    ):
        from hybridrl.driver.evaluator import Evaluator

        # A copy does not undo every edit, since it lacks the file's secrets.
        for name in edited_since(UserCode.of(recipe), newest):
            log.warning(
                f"{name}, or a file that it imports, has changed since step {newest.step} was "
                "saved. These figures may not compare with the run's own."
            )
        evaluator, settings = Evaluator(_with_reference(prepared, newest), stack), _hashes(prepared)
        about = {"run": newest.run_id or run.name} if output else {}
        for each in chosen:
            step, notes = each.manifest.step, _notes(settings, each.manifest)
            folder = (output or run / run_files.MANUAL_EVALS) / run_files.step_name(step)
            folder = output if output and is_one else folder
            if follow and notes.items() <= next(json_rows(folder / run_files.SUMMARY), {}).items():
                continue  # An earlier command has evaluated these weights in this way.
            # The engine starts from the first model's folder, and may read it again.
            place = Path(scratch, "later" if metrics else "first")
            if model := _exported(each, place, given, prepared):
                found = evaluator.evaluate(
                    model, step, folder, folder if output else run, about, notes
                )
                show(metrics := {"step": step, **found})
                if not output:
                    refresh_report(target)
    if follow and not output:  # While the run was going, the report was left to it.
        refresh_report(target)
    return metrics


def _recipe_of_the_run(
    manifest: Manifest, run: Path, overrides: Mapping[str, Any], follow: bool
) -> Recipe:
    stored = with_code_of_the_run({**manifest.recipe, "roles": {}}, manifest, run, overrides)
    if follow:  # The run still has its cluster and its devices.
        stored["cluster"] = {key: stored["cluster"][key] for key in ("debug", "timeout_s")}
    return StoredRecipe.load(stored, overrides)


def _with_reference(prepared: "Preflight", manifest: Manifest) -> "Preflight":
    """Add DPO's reference: the initial model, even if the command samples with another seed."""
    if prepared.recipe.algorithm.name != "dpo":
        return prepared
    initial = prepared.sources["policy"]
    if initial.random_seed is not None:
        initial = replace(initial, random_seed=manifest.recipe["run"]["seed"])
    return replace(prepared, sources=prepared.sources | {"reference": initial})


def _hashes(prepared: "Preflight") -> dict[str, str]:
    """Hash each set's prompts, with the settings and the code that decide its figures."""
    about = _about(prepared)
    return {
        name: hashlib.sha256(
            json.dumps(
                [about, [(x.messages, x.answer, x.columns) for x in prompts]],
                skipkeys=True,
                default=str,
            ).encode()
        ).hexdigest()[:16]
        for name, prompts in prepared.prompts.eval.items()
    }


def _notes(settings: dict[str, str], manifest: Manifest) -> dict[str, str]:
    notes = {f"eval/{name}/{SETTINGS}": digest for name, digest in settings.items()}
    return notes | {f"eval/{name}/{WEIGHTS}": f"{checksum_of(manifest):08x}" for name in settings}


def _exported(
    stored: StoredStep, folder: Path, given: Recipe, prepared: "Preflight"
) -> "ModelSource | None":
    """Write a step's weights into `folder`, unless the run prunes its checkpoint first."""
    from hybridrl.driver.export import export_checkpoint

    checkpoint, manifest, is_named = stored
    changes = {"model": given.model, "data.chat_template": given.data.chat_template}
    shutil.rmtree(folder, ignore_errors=True)
    try:
        if checkpoint and not is_named:
            verified(checkpoint)
        export_checkpoint(checkpoint, manifest, folder, False, changes, prepared.plan.choices.dtype)
    except Exception as error:  # Files that vanish raise many unrelated kinds.
        is_pruned = checkpoint and not (checkpoint / MANIFEST).exists()
        if not (is_pruned or (isinstance(error, DamagedCheckpoint) and not is_named)):
            raise
        cause = "The run has pruned its checkpoint. Raise checkpoint.keep." if is_pruned else error
        said = f"Step {manifest.step} is not evaluated. {cause}"
        if is_named:
            raise RunError(said) from None
        log.warning(said)
        return None
    return replace(prepared.sources["policy"], folder=str(folder), adapter=None, random_seed=None)


def _is_a_run(target: str, path: Path) -> bool:
    marked = any((path / mark).exists() for mark in (run_files.CHECKPOINTS, MANIFEST))
    return "://" in target or marked or bool(url_of_run(path))


def _for_evaluation(recipe: Recipe) -> Recipe:
    """Drop what only training needs, so that the plan leaves the memory to the engine."""
    if not (recipe.data.eval or recipe.data.eval_fraction):
        raise InputError("There is nothing to evaluate on. Add data.eval=FILE, or a hub data set.")
    values = recipe.model_dump()
    kept = "model", "data", "reward", "scoring", "environment", "rollout", "eval"
    values = {name: values[name] for name in kept if name in values}
    values["model"] |= {"lora_rank": 0, "lora_alpha": None, "lora_targets": ()}
    if recipe.is_supervised:
        values["algorithm"] = recipe.model_dump()["algorithm"]
    else:
        # It is not loaded, and only explains why a recipe may have no reward.
        values["reward_model"] = {"path": recipe.reward_model.path, "weight": 0}
        values["rollout"] |= {"replay": None, "group_size": max(2, recipe.eval.samples)}
        values["rollout"] |= {"devices": 0, "max_staleness": 0}
        if (most := recipe.rollout.max_concurrent) != "auto":
            values["rollout"]["max_concurrent"] = max(most, values["rollout"]["group_size"])
    if recipe.algorithm.name == "distill":
        values["algorithm"], values["teacher"] = {"name": "distill"}, {"path": recipe.teacher.path}
    if not recipe.data.eval_fraction:
        values["data"]["train"] = None
    pins = {role: nodes for role, nodes in recipe.cluster.role_nodes.items() if role == "policy"}
    cluster = recipe.cluster.model_copy(update={"role_nodes": pins})
    values |= {"cluster": cluster, "run": {"seed": recipe.run.seed}}
    return loading.validate(Recipe, values)
