"""`hybridrl eval`: evaluating a stored checkpoint, or any other model."""

import hashlib
import json
import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl.core import run_files
from hybridrl.core.config import loading
from hybridrl.core.config.recipe import Recipe, StoredRecipe
from hybridrl.core.errors import InputError
from hybridrl.driver.resume import changes_in_code
from hybridrl.driver.train import check_inputs, started
from hybridrl.driver.user_code import UserCode, hash_of
from hybridrl.outputs.checkpoints.access import find_checkpoint, folder_for_results
from hybridrl.outputs.checkpoints.publishing import url_of_run
from hybridrl.outputs.checkpoints.store import MANIFEST, Manifest
from hybridrl.outputs.monitoring.display import Display, divert_vllm_log
from hybridrl.outputs.monitoring.profiling import Stopwatch
from hybridrl.outputs.monitoring.summary import responses_file
from hybridrl.outputs.ownership import OwnFiles

if TYPE_CHECKING:
    from hybridrl.driver.preflight import Preflight

log = logging.getLogger(__name__)

_OF_THE_ENVIRONMENT = {
    "environment",
    *(f"environment.{each}" for each in ("name", "tools", "agent", "command")),
}


def evaluate_stored(
    target: str | None, step: str | None, overrides: list[str], output: Path | None
) -> dict[str, Any]:
    """Evaluate a run, a checkpoint, a recipe or a model. A run brings its own recipe."""
    path = Path(target or "").expanduser()
    if target and not path.is_file() and _is_a_run(target, path):
        return _evaluate_run(target, step, overrides, output)
    if step is not None:
        raise InputError(f"--step {step} picks one of a run's checkpoints. Name a run's folder.")
    first = path if path.is_file() else {"model.path": target}
    recipe = _for_evaluation(Recipe.load(first, overrides))
    if recipe.algorithm.name == "dpo":
        raise InputError(
            "DPO's figures compare a model with the one that it started from, which only its run "
            "knows. Name the run's folder, or set algorithm.name=sft for the chosen replies' loss."
        )
    check_inputs(recipe)
    with started(recipe, frozen=True) as prepared:
        about = _about(prepared)
        digest = hashlib.sha256(json.dumps(about).encode()).hexdigest()[:6]
        name = f"{Path(recipe.model.required_path()).name}-{digest}"
        folder = output or Path("runs", run_files.MANUAL_EVALS, name)
        return _evaluate(prepared, 0, folder, folder, about)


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
    target: str, step: str | None, overrides: list[str], output: Path | None
) -> dict[str, Any]:
    """Evaluate a checkpoint's weights, written out in the type that the plan computes in."""
    checkpoint, manifest = find_checkpoint(target, step)
    run = folder_for_results(target)
    stored = _with_code_of_the_run({**manifest.recipe, "roles": {}}, manifest, run, overrides)
    given = StoredRecipe.load(stored, overrides)
    recipe = _for_evaluation(given)
    changes = {"model": given.model, "data.chat_template": given.data.chat_template}
    check_inputs(recipe)
    first_rules = manifest.data_rules == 1 and bool(recipe.data.eval_fraction)  # For its split.
    with (
        tempfile.TemporaryDirectory() as scratch,
        started(recipe, frozen=True, first_rules=first_rules) as prepared,
    ):
        from hybridrl.driver.export import export_checkpoint

        model, dtype = Path(scratch, "model"), prepared.plan.choices.dtype
        export_checkpoint(checkpoint, manifest, model, False, changes, dtype)
        policy = replace(prepared.sources["policy"], folder=str(model), adapter=None)
        sources = prepared.sources | {"policy": policy}
        if recipe.algorithm.name == "dpo":
            sources["reference"] = prepared.sources["policy"]
        trained = replace(prepared, sources=sources)
        # A copy does not undo every edit, since it lacks the file's secrets.
        for name in _edited(UserCode.of(recipe), manifest):
            log.warning(
                f"{name}, or a file that it imports, has changed since step {manifest.step} was "
                "saved. These figures may not compare with the run's own."
            )
        folder = output or run / run_files.MANUAL_EVALS / run_files.step_name(manifest.step)
        about = {"run": manifest.run_id or run.name} if output else {}
        return _evaluate(trained, manifest.step, folder, output or run, about)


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


def _evaluate(
    prepared: "Preflight", step: int, output: Path, root: Path, about: dict[str, Any]
) -> dict[str, Any]:
    from hybridrl.driver.build import Builder
    from hybridrl.driver.named_code import algorithm_of
    from hybridrl.driver.nodes import pool_for
    from hybridrl.driver.recorder import evaluate

    files = OwnFiles(root)
    written = [responses_file(output, name) for name in prepared.prompts.eval]
    for path in (*written, output / run_files.SUMMARY) if root == output else ():
        if path.exists() and not files.owns(path.name):
            raise InputError(f"--output: {path} would be overwritten. Name another folder.")
    choices, cluster = prepared.plan.choices, prepared.recipe.cluster
    if prepared.recipe.is_supervised:  # No step will need the reference of a training row.
        prepared = replace(prepared, prompts=replace(prepared.prompts, train=None))
    if cluster.debug:
        divert_vllm_log(output / run_files.LOGS)
    with pool_for(prepared, choices, output / run_files.LOGS) as pool:
        display = Display(live=not cluster.debug)
        with display.loading(pool.weights_read):
            builder = Builder(prepared, choices, pool)
            source = builder.batch_source(display, Stopwatch())
            sender = builder.frozen_policy(prepared.sources["policy"])
            roles = builder.roles(algorithm_of(prepared.recipe))
        source.connect(sender, roles)
        metrics = evaluate(source, sender, step, output, root, about)
        return metrics | ({"responses": str(output)} if prepared.recipe.generates else {})


def _with_code_of_the_run(
    stored: dict[str, Any], manifest: Manifest, run: Path, overrides: list[str]
) -> dict[str, Any]:
    """Name the run's own copy of each file that has been edited or deleted since."""
    step_name = run_files.step_name(manifest.step)

    def as_trained(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: v if k == "args" else as_trained(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(as_trained, value))
        where, _, name = str(value).rpartition(":")
        file = Path(where)
        wanted = manifest.code.get(f"{file.name}:{name}") if where.endswith(".py") else None
        if not wanted or (file.is_file() and not _edited(UserCode([value]), manifest)):
            return value
        versions = [x for x in sorted(run.glob(f"{run_files.CODE}/*")) if x.name <= step_name]
        copies = (each for folder in reversed(versions) for each in folder.rglob(file.name))
        if not (copy := next((each for each in copies if hash_of(each) == wanted), None)):
            return value
        log.info(
            f"{file} is no longer what step {manifest.step} was trained with, so the run's copy is "
            f"used: {copy}. To use the file as it is now, name {value} in this command."
        )
        return f"{copy}:{name}"

    named = {override.partition("=")[0] for override in overrides}
    replaced = {"reward"} & named | ({"environment"} if named & _OF_THE_ENVIRONMENT else set())
    sections = {"reward", "environment", "data"} - replaced
    return stored | {name: as_trained(stored[name]) for name in sections if name in stored}


def _edited(code: UserCode, manifest: Manifest) -> list[str]:
    now = replace(manifest, code=code.hashes, definitions=code.definitions)
    return [name for name, _, _ in changes_in_code(manifest, now)]
