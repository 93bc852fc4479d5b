"""`hybridrl eval`: evaluating what a run has stored, or any other model."""

import contextlib
import tempfile
import threading
from pathlib import Path
from typing import Any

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


def evaluate_stored(
    target: str | None, step: str | None, overrides: list[str], output: Path | None
) -> dict[str, Any]:
    """`target` is a run, a checkpoint, a recipe or a model. A run brings its recipe along."""
    path = Path(target or "").expanduser()
    with contextlib.ExitStack() as stack:
        if target and not path.is_file() and _is_a_run(target, path):
            checkpoint, manifest = find_checkpoint(target, step)
            given, number = StoredRecipe.load(manifest.recipe, overrides), manifest.step
            model = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
            recipe = _for_evaluation(given, {"path": str(model), "revision": None})
            changes = {"model": given.model, "data.chat_template": given.data.chat_template}
            export_checkpoint(checkpoint, manifest, model, False, changes)
            default = (
                folder_for_results(target) / run_files.MANUAL_EVALS / run_files.step_name(number)
            )
        elif step is not None:
            raise InputError(
                f"--step {step} picks one of a run's checkpoints. Name a run's folder."
            )
        else:
            first = path if path.is_file() else {"model.path": target}
            recipe, number = _for_evaluation(Recipe.load(first, overrides), {}), 0
            default = Path("runs", run_files.MANUAL_EVALS, Path(recipe.model.required_path()).name)
        return _evaluate(recipe, number, output or default)


def _is_a_run(target: str, path: Path) -> bool:
    marked = any((path / mark).exists() for mark in (run_files.CHECKPOINTS, MANIFEST))
    return "://" in target or marked or bool(url_of_run(path))


def _for_evaluation(recipe: Recipe, model: dict[str, Any]) -> Recipe:
    """Without what only training needs, so that the plan leaves the memory to the engine."""
    if not (recipe.data.eval or recipe.data.eval_fraction):
        raise InputError("There is nothing to evaluate on. Add data.eval=FILE, or a hub data set.")
    values = recipe.model_dump()
    kept = "model", "data", "reward", "scoring", "environment", "rollout", "eval"
    values = {name: values[name] for name in kept}
    values["model"] |= {"lora_rank": 0, "lora_alpha": None, "lora_targets": (), **model}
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


def _evaluate(recipe: Recipe, step: int, output: Path) -> dict[str, Any]:
    check_inputs(recipe)
    with started(recipe, frozen=True) as prepared:
        from hybridrl.monitoring.display import Display
        from hybridrl.monitoring.stopwatch import Stopwatch
        from hybridrl.running.assembly import Assembly
        from hybridrl.running.cluster import pool_for
        from hybridrl.running.evaluation import evaluate

        choices, cluster = prepared.plan.choices, recipe.cluster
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
