"""Which settings belong to a run for good, and which may change when it resumes."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from hybridrl.checkpoints.store import Manifest
from hybridrl.config import loading
from hybridrl.config.recipe import Recipe
from hybridrl.errors import InputError

log = logging.getLogger(__name__)

MAY_CHANGE = (
    *("train.steps", "train.epochs"),
    *("train.lr", "train.lr_schedule", "train.warmup_steps", "train.max_grad_norm", "critic.lr"),
    *("cluster.*", "*.devices", "*_parallel", "train.replicas"),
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


def default_run_dir(recipe: Recipe) -> Path:
    """The same for the same run, so that the same command resumes it, and another starts anew."""
    defaults = _flat(Recipe().model_dump(mode="json"))
    lasting = {
        key: value
        for key, value in _flat(recipe.model_dump(mode="json")).items()
        if (key == "checkpoint.url" or not _may_change(key)) and value != defaults.get(key)
    }
    digest = hashlib.sha256(json.dumps(lasting, sort_keys=True).encode()).hexdigest()[:6]
    return Path("runs", f"{Path(recipe.model.path or '').name}-{recipe.algorithm.name}-{digest}")


def check_resume(saved: Manifest, recipe: Recipe, fingerprints: Mapping[str, str]) -> None:
    """Log each change that is allowed, and refuse the others."""
    # Through the types, so that a key that is newer than the checkpoint has its default.
    before, now = _comparable(loading.validate(Recipe, saved.recipe)), _comparable(recipe)
    changed = {key: (before.get(key), now.get(key)) for key in before | now}
    changes = {k: f"{k}: {a!s:.80} -> {b!s:.80}" for k, (a, b) in changed.items() if a != b}
    refused = [
        f"the {name.replace('_', ' ')} is not the one that it was started with"
        for name in sorted({*saved.fingerprints, *fingerprints})
        if fingerprints.get(name) != saved.fingerprints.get(name)
    ]
    refused += [
        text for key, text in changes.items() if not (_may_change(key) or key in _BY_FINGERPRINT)
    ]
    if refused:
        url = recipe.checkpoint.url
        key = "checkpoint.url" if url else "run.dir"
        raise InputError(
            f"{url or recipe.run.dir} holds another run, which cannot resume with these "
            "changes:\n  "
            + "\n  ".join(refused)
            + f"\nUndo them, or start anew with another {key}."
        )
    for text in changes.values():
        log.info(f"Changed on resume: {text}")


def _comparable(recipe: Recipe) -> dict[str, Any]:
    """A user's code is known by its file's name, wherever that file is now."""
    values = recipe.model_dump(mode="json")
    # The data's fingerprint covers the rows, and not what is made of them.
    values["data"]["train rewards"] = [each.reward for each in recipe.data.train or ()]
    values["data"]["train columns"] = [each.columns for each in recipe.data.train or ()]
    return _flat(json.loads(re.sub(r'"[^"]*/([^/"]+\.py:\w+")', r'"\1', json.dumps(values))))


def _may_change(key: str) -> bool:
    return not key.startswith("roles.") and any(fnmatch(key, pattern) for pattern in MAY_CHANGE)


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat
