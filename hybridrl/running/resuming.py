"""Which settings belong to a run for good, and which may change when it resumes."""

import contextlib
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import PydanticSerializationError

from hybridrl import plugins
from hybridrl.checkpoints.store import Manifest
from hybridrl.config import loading
from hybridrl.config.recipe import Recipe, StoredRecipe
from hybridrl.data.sources import json_lines
from hybridrl.errors import InputError
from hybridrl.loop import loop as built_in_loop
from hybridrl.models.files import hub_commit

if TYPE_CHECKING:
    from hybridrl.running.preparation import Prepared

log = logging.getLogger(__name__)

MAY_CHANGE = (
    *("train.steps", "train.epochs"),
    *("train.lr", "train.lr_schedule", "train.warmup_steps", "train.max_grad_norm", "critic.lr"),
    *("cluster.*", "train.*_parallel", "train.replicas", "rollout.tensor_parallel"),
    *("rollout.devices", "critic.devices", "reference.devices", "reward_model.devices"),
    *("rollout.max_staleness", "rollout.max_concurrent"),
    *("train.tokens_per_microbatch", "train.recomputed_layers", "train.offload", "train.compile"),
    *("rollout.engine", "rollout.kv_cache", "rollout.bucket_size", "rollout.vllm_args*"),
    *("checkpoint.*", "eval.*", "data.eval", "scoring.*", "tracking.*", "environment.timeout_s"),
    *("run.dir", "run.log_*", "run.profile", "run.savings_off"),
)
# What these name is compared by content, so the files may move.
_BY_FINGERPRINT = (
    *("model.path", "model.revision", "model.tokenizer", "critic.path", "reward_model.path"),
    *("data.train", "data.chat_template"),
)


def default_run_dir(recipe: Recipe, loop: Callable[..., None] = built_in_loop) -> Path:
    """The same for the same run, so that the same command resumes it, and another starts anew.

    Only what differs from the defaults counts, so a release with more keys gives the same name.
    """
    train = [
        each.model_copy(update={"rows": list(json_lines(each.rows, "train"))})
        if each.rows is not None
        else each
        for each in recipe.data.train or ()
    ]
    data = recipe.data.model_copy(update={"train": train or None, "eval": None})
    given = _flat(_as_json(recipe.model_copy(update={"data": data}), exclude_defaults=True))
    implied = _implied(recipe)
    lasting = {
        key: value
        for key, value in given.items()
        if (key == "checkpoint.url" or not _may_change(key)) and (key, value) not in implied.items()
    }
    if name := _name_of_loop(loop):
        lasting["loop"] = name
    # A project may move, with its `runs/`.
    text = json.dumps(lasting, sort_keys=True).replace(json.dumps(f"{os.getcwd()}/")[:-1], '"')
    digest = hashlib.sha256(text.encode()).hexdigest()[:6]
    return Path("runs", f"{Path(recipe.model.path or '').name}-{recipe.algorithm.name}-{digest}")


def first_manifest(prepared: "Prepared", loop: Callable[..., None]) -> Manifest:
    """What every checkpoint of this sitting says of the run, with no step done."""
    recipe, versions = prepared.recipe, {}
    policy, choices = prepared.sources["policy"], prepared.plan.choices
    for package in ("hybridrl", "torch", "transformers", *["peft"] * bool(recipe.model.lora_rank)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Manifest(
        step=0,
        prompts_consumed=0,
        recipe=_spelled_out(recipe),
        fingerprints=prepared.fingerprints,
        metrics={},
        state={},
        loop=_name_of_loop(loop),
        code=_hashes_of([*scoring_code(recipe), *training_code(recipe), loop]),
        model_commit=hub_commit(policy.folder),
        dtype=choices.dtype,
        long_rope=policy.for_length(choices.max_tokens).long_rope,
        versions=versions,
    )


def check_resume(saved: Manifest, new: Manifest) -> None:
    """Log each change that is allowed, and refuse the others."""
    before, now = _comparable(saved), _comparable(new)
    changed = {key: (before.get(key), now.get(key)) for key in before | now}
    changes = {k: f"{k}: {a!s:.80} -> {b!s:.80}" for k, (a, b) in changed.items() if a != b}
    refused = [
        f"the {name.replace('_', ' ')} is not the one that it was started with"
        + (f" (commit {saved.model_commit})" if name == "model" and saved.model_commit else "")
        for name in sorted({*saved.fingerprints, *new.fingerprints})
        if new.fingerprints.get(name) != saved.fingerprints.get(name)
    ]
    refused += [
        text for key, text in changes.items() if not (_may_change(key) or key in _BY_FINGERPRINT)
    ]
    if saved.long_rope not in (None, new.long_rope):
        refused.append(
            "data.eval or eval.max_new_tokens takes the longest sequence across the model's "
            "original context, where LongRoPE changes its frequencies"
        )
    url = now["checkpoint.url"]
    mend = f"start anew with another {'checkpoint.url' if url else 'run.dir'}"
    if refused:
        raise InputError(
            f"{url or now['run.dir']} holds another run, which cannot resume with these "
            "changes:\n  " + "\n  ".join(refused) + f"\nUndo them, or {mend}."
        )
    for text in changes.values():
        log.info(f"Changed on resume: {text}")
    edited = [name for name, found in new.code.items() if saved.code.get(name, found) != found]
    for file in sorted({name.rpartition(":")[0] for name in edited}):
        log.warning(
            f"{file} has changed since step {saved.step} was saved, and the run goes on with the "
            f"new code. To train with it from the first step, {mend}."
        )


def scoring_code(recipe: Recipe) -> list[Any]:
    """The names and objects that an evaluation needs too."""
    named = [part.name for part in recipe.reward]
    own = [source.reward for source in recipe.data.train or ()]
    return [x for x in (*named, *own, recipe.environment.name, *recipe.environment.tools) if x]


def training_code(recipe: Recipe) -> list[Any]:
    roles = [role.group or role.worker for role in recipe.roles.values()]
    return [x for x in (recipe.algorithm.advantage, recipe.algorithm.loss, *roles) if x]


def _hashes_of(targets: list[Any]) -> dict[str, str]:
    hashes = {}
    for target in targets:
        if target is not built_in_loop and (file := plugins.file_of(target)):
            name = (target if isinstance(target, str) else plugins.name_of(target)).rpartition(":")
            hashes[f"{file.name}:{name[2]}"] = hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    return hashes


def _name_of_loop(loop: Callable[..., None]) -> str | None:
    return None if loop is built_in_loop else plugins.name_of(loop)


def _implied(recipe: Recipe) -> dict[str, Any]:
    """What keys that are left empty stand for today."""
    empty = type(recipe.algorithm)(name=recipe.algorithm.name)
    preset = {f"algorithm.{k}": v for k, v in empty.with_preset() if getattr(empty, k) is None}
    alpha = recipe.model.model_copy(update={"lora_alpha": None}).alpha
    return preset | {"model.lora_alpha": alpha or None}


def _spelled_out(recipe: Recipe) -> dict[str, Any]:
    values = _as_json(recipe)
    given = _flat(values)
    return loading.merge(values, {k: v for k, v in _implied(recipe).items() if given[k] is None})


def _as_json(recipe: Recipe, exclude_defaults: bool = False) -> dict[str, Any]:
    try:
        return recipe.model_dump(mode="json", exclude_defaults=exclude_defaults)
    except PydanticSerializationError as error:
        raise InputError(
            f"The recipe cannot be stored with the run ({error}). In `args` and `settings`, use "
            "text, numbers, lists and mappings."
        ) from None


def _comparable(manifest: Manifest) -> dict[str, Any]:
    """A user's code is known by its file's name, wherever that file is now."""
    # Through the types, so that a key that is newer than the checkpoint has its default.
    recipe = StoredRecipe.load(manifest.recipe)
    values = _spelled_out(recipe)
    values["the loop"] = manifest.loop or "the built-in one"
    # The data's fingerprint covers the rows, and not what is made of them.
    values["data"]["train rewards"] = [each.reward for each in recipe.data.train or ()]
    values["data"]["train columns"] = [each.columns for each in recipe.data.train or ()]
    return _flat(json.loads(re.sub(r'"[^"]*/([^/"]+\.py:[\w.<>]+")', r'"\1', json.dumps(values))))


def _may_change(key: str) -> bool:
    return any(fnmatch(key, pattern) for pattern in MAY_CHANGE)


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat
