"""Exporting and evaluating what a run has stored, or any other model."""

import contextlib
import dataclasses
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hybridrl.checkpoints.access import check_client
from hybridrl.checkpoints.mirror import url_of_run
from hybridrl.checkpoints.place import Place, StorageError
from hybridrl.checkpoints.store import MANIFEST, CheckpointStore, Manifest, verified
from hybridrl.config import loading
from hybridrl.config.recipe import Recipe
from hybridrl.config.url import checked_url
from hybridrl.errors import InputError
from hybridrl.monitoring.messages import divert_vllm_log
from hybridrl.running.launch import check_inputs, launched


def find_checkpoint(target: str, step: str | None = None) -> tuple[Place, Manifest]:
    """`target` is a run's folder or URL, or a checkpoint. `step` is a number or `best`."""
    if "://" in target:
        try:
            check_client(checked_url(target))
        except ValueError as error:
            raise InputError(f"Not a usable URL: {error}.") from None
    elif not CheckpointStore(target).steps():
        target = url_of_run(Path(target)) or target
    try:
        return _find_checkpoint(Place(target), step)
    except StorageError as error:
        raise InputError(f"Cannot read {target}: {error}. Check your rights to it.") from None


def folder_for_results(target: str) -> Path:
    """The run's folder on this machine. A URL gets one under `runs/`."""
    place = Place(target if "://" in target else str(Path(target).expanduser().resolve()))
    run = place.parent.parent if (place / MANIFEST).exists() else place
    return run.on_disk or Path("runs", run.name)


def _find_checkpoint(path: Place, step: str | None) -> tuple[Place, Manifest]:
    if (path / MANIFEST).exists():
        return path, verified(path)
    store = CheckpointStore(path.url)
    if not (steps := store.steps()):
        raise InputError(
            f"{path} has no checkpoint. Name a run's folder, or one of its checkpoints."
        )
    if step is None or step == "best":
        latest = store.latest()
        assert latest
        if step is None:
            return store.path(latest.step), latest
        if not (best := store.best(latest.recipe["checkpoint"]["best"])):
            raise InputError("--step best needs a run that was trained with checkpoint.best.")
        step = str(best[1])
    if not step.isdigit() or int(step) not in steps:
        raise InputError(f"--step {step}: {path} has steps {', '.join(map(str, steps))}.")
    return store.path(int(step)), verified(store.path(int(step)))


def export_checkpoint(
    checkpoint: Place,
    manifest: Manifest,
    target: Path,
    adapter: bool,
    overrides: Iterable[str] = (),
) -> None:
    from hybridrl.checkpoints.export import export
    from hybridrl.running import models

    recipe = Recipe.load(manifest.recipe, overrides)
    source = models.policy_source(recipe.model, weights=True)
    if models.fingerprint(source) != manifest.fingerprints["model"]:
        raise InputError(
            f"model.path: {recipe.model.path} is not the model that this run started from. "
            "Add model.path=... to say where that one is now."
        )
    folder = models.tokenizer_folder(recipe.model, source)
    tokenizer = models.load_tokenizer(folder, recipe.model.trust_remote_code)
    tokenizer = models.for_export(tokenizer, recipe.data.chat_template)
    export(checkpoint, source, tokenizer, target, recipe.model.path if adapter else None)


def evaluate_stored(
    target: str | None, step: str | None, overrides: list[str], output: Path | None
) -> dict[str, Any]:
    """`target` is a run, a checkpoint, a recipe or a model. A run brings its recipe along."""
    path = Path(target or "").expanduser()
    with contextlib.ExitStack() as stack:
        layers: list[Any] = [{"model.path": target}] if target else []
        number, exported = 0, {}
        if target and path.is_file():
            layers = [path]
        elif target and _is_a_run(target, path):
            checkpoint, manifest = find_checkpoint(target, step)
            layers, number = [manifest.recipe], manifest.step
            _check_evaluable(Recipe.load(*layers, overrides))
            model = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
            export_checkpoint(checkpoint, manifest, model, False, overrides)
            exported = {"model": {"path": str(model), "revision": None}}
            output = output or folder_for_results(target) / "eval" / f"{number:06d}"
        recipe = _for_evaluation(Recipe.load(*layers, overrides, exported))
        _check_evaluable(recipe)
        output = output or Path("runs", "eval", Path(str(recipe.model.path)).name)
        return _evaluate(recipe, number, output)


def _is_a_run(target: str, path: Path) -> bool:
    marked = any((path / mark).exists() for mark in ("checkpoints", MANIFEST))
    return "://" in target or marked or bool(url_of_run(path))


def _check_evaluable(recipe: Recipe) -> None:
    if not (recipe.data.eval or recipe.data.eval_fraction):
        raise InputError("There is nothing to evaluate on. Add data.eval=FILE, or a hub data set.")


def _for_evaluation(recipe: Recipe) -> Recipe:
    """Without what only training needs, so that the plan leaves the memory to the engine."""
    values = recipe.model_dump()
    kept = "model", "data", "reward", "scoring", "environment", "rollout", "eval"
    values = {name: values[name] for name in kept}
    # A frozen model costs what one with the smallest adapter does, which the plan knows about.
    values["model"] |= {"lora_rank": 1, "lora_alpha": None, "lora_targets": ()}
    values["rollout"] |= {"replay": None, "group_size": max(2, recipe.eval.samples)}
    values["rollout"] |= {"devices": 0, "max_staleness": 0}
    if (most := recipe.rollout.max_concurrent) != "auto":
        values["rollout"]["max_concurrent"] = max(most, values["rollout"]["group_size"])
    if not recipe.data.eval_fraction:
        values["data"]["train"] = None
    placed = "policy", *(["generator"] if values["rollout"]["devices"] else [])
    pins = {role: nodes for role, nodes in recipe.cluster.role_nodes.items() if role in placed}
    cluster = recipe.cluster.model_copy(update={"role_nodes": pins})
    values |= {"cluster": cluster, "run": {"seed": recipe.run.seed}}
    return loading.validate(Recipe, values)


def _evaluate(recipe: Recipe, step: int, output: Path) -> dict[str, Any]:
    check_inputs(recipe)
    with launched(recipe) as prepared:
        from hybridrl.monitoring.display import Display
        from hybridrl.monitoring.stopwatch import Stopwatch
        from hybridrl.running.assembly import Assembly
        from hybridrl.running.cluster import pool_for
        from hybridrl.running.evaluation import evaluate

        choices, cluster = prepared.plan.choices, recipe.cluster
        policy = dataclasses.replace(prepared.sources["policy"], lora=None)
        if cluster.debug:
            divert_vllm_log(output / "logs")
        with pool_for(prepared, choices, output / "logs") as pool:
            assembly = Assembly(prepared, choices, pool)
            assembly.start_generation()
            sender = assembly.frozen_policy(policy)
            sampler = assembly.sampler(sender, Display(), Stopwatch(), threading.Event())
            return {**evaluate(prepared, sampler, step, output), "responses": str(output)}
