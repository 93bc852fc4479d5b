"""`hybridrl eval`: evaluating what a run has stored, or any other model."""

import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl import run_files
from hybridrl.checkpoints.mirror import url_of_run
from hybridrl.checkpoints.store import MANIFEST
from hybridrl.config import loading
from hybridrl.config.recipe import Recipe, StoredRecipe
from hybridrl.errors import InputError
from hybridrl.monitoring.messages import divert_vllm_log
from hybridrl.running.exporting import export_checkpoint
from hybridrl.running.starting import check_inputs, started
from hybridrl.running.stored import find_checkpoint, folder_for_results

if TYPE_CHECKING:
    from hybridrl.running.preparation import Prepared


def evaluate_stored(
    target: str | None, step: str | None, overrides: list[str], output: Path | None
) -> dict[str, Any]:
    """`target` is a run, a checkpoint, a recipe or a model. A run brings its recipe along."""
    path = Path(target or "").expanduser()
    if target and not path.is_file() and _is_a_run(target, path):
        return _evaluate_run(target, step, overrides, output)
    if step is not None:
        raise InputError(f"--step {step} picks one of a run's checkpoints. Name a run's folder.")
    first = path if path.is_file() else {"model.path": target}
    recipe = _for_evaluation(Recipe.load(first, overrides))
    default = Path("runs", run_files.MANUAL_EVALS, Path(recipe.model.required_path()).name)
    check_inputs(recipe)
    with started(recipe, frozen=True) as prepared:
        return _evaluate(prepared, 0, output or default)


def _evaluate_run(
    target: str, step: str | None, overrides: list[str], output: Path | None
) -> dict[str, Any]:
    """Evaluate a checkpoint's weights, written out in the type that the plan computes in."""
    checkpoint, manifest = find_checkpoint(target, step)
    given = StoredRecipe.load(manifest.recipe, overrides)
    recipe = _for_evaluation(given)
    changes = {"model": given.model, "data.chat_template": given.data.chat_template}
    results = folder_for_results(target) / run_files.MANUAL_EVALS
    check_inputs(recipe)
    with tempfile.TemporaryDirectory() as scratch, started(recipe, frozen=True) as prepared:
        model, dtype = Path(scratch, "model"), prepared.plan.choices.dtype
        export_checkpoint(checkpoint, manifest, model, False, changes, dtype)
        policy = replace(prepared.sources["policy"], folder=str(model))
        trained = replace(prepared, sources={"policy": policy})
        default = results / run_files.step_name(manifest.step)
        return _evaluate(trained, manifest.step, output or default)


def _is_a_run(target: str, path: Path) -> bool:
    marked = any((path / mark).exists() for mark in (run_files.CHECKPOINTS, MANIFEST))
    return "://" in target or marked or bool(url_of_run(path))


def _for_evaluation(recipe: Recipe) -> Recipe:
    """Without what only training needs, so that the plan leaves the memory to the engine."""
    if not (recipe.data.eval or recipe.data.eval_fraction):
        raise InputError("There is nothing to evaluate on. Add data.eval=FILE, or a hub data set.")
    values = recipe.model_dump()
    kept = "model", "data", "reward", "scoring", "environment", "rollout", "eval"
    values = {name: values[name] for name in kept}
    values["model"] |= {"lora_rank": 0, "lora_alpha": None, "lora_targets": ()}
    # It is not loaded, and only explains why a recipe may have no reward.
    values["reward_model"] = {"path": recipe.reward_model.path, "weight": 0}
    values["rollout"] |= {"replay": None, "group_size": max(2, recipe.eval.samples)}
    values["rollout"] |= {"devices": 0, "max_staleness": 0}
    if (most := recipe.rollout.max_concurrent) != "auto":
        values["rollout"]["max_concurrent"] = max(most, values["rollout"]["group_size"])
    if not recipe.data.eval_fraction:
        values["data"]["train"] = None
    pins = {role: nodes for role, nodes in recipe.cluster.role_nodes.items() if role == "policy"}
    cluster = recipe.cluster.model_copy(update={"role_nodes": pins})
    values |= {"cluster": cluster, "run": {"seed": recipe.run.seed}}
    return loading.validate(Recipe, values)


def _evaluate(prepared: "Prepared", step: int, output: Path) -> dict[str, Any]:
    from hybridrl.monitoring.display import Display
    from hybridrl.monitoring.stopwatch import Stopwatch
    from hybridrl.running.assembly import Assembly
    from hybridrl.running.cluster import pool_for
    from hybridrl.running.evaluation import evaluate

    choices, cluster = prepared.plan.choices, prepared.recipe.cluster
    if cluster.debug:
        divert_vllm_log(output / run_files.LOGS)
    with pool_for(prepared, choices, output / run_files.LOGS) as pool:
        display = Display(live=not cluster.debug)
        with display.loading(pool._weights_read):
            assembly = Assembly(prepared, choices, pool)
            assembly.start_generation()
            sender = assembly.frozen_policy(prepared.sources["policy"])
        sampler = assembly.sampler(sender, display, Stopwatch(), threading.Event())
        return {**evaluate(prepared, sampler, step, output), "responses": str(output)}
