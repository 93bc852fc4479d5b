"""Which settings belong to a run for good, and which may change when it resumes."""

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatch
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError

from hybridrl.algorithms.schedule import Schedule
from hybridrl.core.config import loading, secrets
from hybridrl.core.config.own_devices import layout_keys
from hybridrl.core.config.recipe import BUILT_IN_ROLES, Recipe, StoredRecipe
from hybridrl.core.errors import InputError
from hybridrl.driver.user_code import scoring_code
from hybridrl.outputs.checkpoints.store import Manifest
from hybridrl.tasks.rewards.part import BUILT_INS

log = logging.getLogger(__name__)

LENGTH = ("train.steps", "train.epochs")
LEARNING = (
    *("train.lr", "train.lr_schedule", "train.warmup_steps", "train.max_grad_norm", "critic.lr"),
    *("rollout.max_staleness", "scoring.timeout_s", "scoring.memory", "environment.timeout_s"),
    *("environment.memory", "environment.max_calls", "environment.context_tokens"),
    *("train.routing_replay", "train.adam_beta1", "train.adam_beta2", "train.adam_epsilon"),
)
"""These change what is learnt, so they may change only in a run that the user has named."""
KEEPING = (
    *("checkpoint.keep", "checkpoint.best", "checkpoint.every", "checkpoint.every_s"),
    *("checkpoint.weights_every", "checkpoint.best_is", "checkpoint.patience_steps"),
    *("run.log_rollouts_limit", "run.log_rollouts_every"),
)
"""These decide what is saved and what is deleted."""
MAY_CHANGE = (
    *(*LENGTH, *LEARNING, "cluster.*", "plan.*"),
    *(key for role in BUILT_IN_ROLES for key in layout_keys(role).values()),
    *(f"{role}.devices" for role in BUILT_IN_ROLES[1:]),
    *("rollout.devices", "rollout.tensor_parallel", "rollout.max_concurrent"),
    *("train.tokens_per_microbatch", "train.recomputed_layers", "train.offload", "train.compile"),
    *("rollout.engine", "rollout.kv_cache", "rollout.bucket_size", "rollout.*_args*"),
    "train.backend",
    *("checkpoint.*", "eval.*", "data.eval", "data.eval.*", "scoring.*", "tracking.*"),
    *("run.dir", "run.log_*", "run.profile", "run.savings_off"),
)
# What these name is compared by content, so the files may move.
_BY_FINGERPRINT = (
    *("model.path", "model.revision", "model.tokenizer", "critic.path", "reward_model.path"),
    *("teacher.path", "data.train", "data.train.*", "data.encoding", "data.chat_template"),
    "run.start_from",
)
_SCORING = ("reward.", "data.train rewards", "environment.")
TRUNK = "starting_checkpoint"
"""The name of a branch's fingerprint of `run.start_from`."""
_CODE, _EVALUATION = "the code of ", "the evaluation set "
_CONNECTION = "the connection's "
"""Marks how a built-in reward reaches its server. Such keys change as those of LEARNING do."""


class Change(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        """Show long values from shortly before the place where they differ."""
        before, after = str(self.before), str(self.after)
        start = next((n for n, x in enumerate(before) if x != after[n : n + 1]), len(before)) - 20
        if max(len(before), len(after)) > 80 and start > 0:
            before, after = f"...{before[start:]}", f"...{after[start:]}"
        return f"{self.key}: {before:.80} -> {after:.80}"


def changes_between(saved: Manifest, new: Manifest) -> list[Change]:
    """List what differs in the settings, the user's code and the evaluation sets."""
    before, now = comparable(saved), comparable(new)
    changes = [Change(key, before.get(key), now.get(key)) for key in before | now]
    for name in _connection_variables(saved, new):
        hashes = saved.fingerprints.get(name), new.fingerprints.get(name)
        changes.append(Change(_CONNECTION + name, *hashes))
    changes += [each._replace(key=_CODE + each.key) for each in changes_in_code(saved, new)]
    for name in saved.evaluations.keys() & new.evaluations.keys():
        changes.append(Change(_EVALUATION + name, saved.evaluations[name], new.evaluations[name]))
    return [each for each in changes if each.before != each.after]


def changes_in_code(saved: Manifest, new: Manifest) -> list[Change]:
    """Compare by what the code does, or by its file where the two were hashed in different ways."""
    changes = []
    for name in saved.code | saved.definitions:
        versions = saved.definitions.get(name, ""), new.definitions.get(name, "")
        (way, _, ours), (other_way, _, theirs) = (each.partition(" ") for each in versions)
        if way and way == other_way:
            changes.append(Change(name, ours, theirs))
        elif name in saved.code and name in new.code:
            changes.append(Change(name, saved.code[name], new.code[name]))
    return [each for each in changes if each.before != each.after]


def steering_after(saved: Manifest, new: Manifest) -> dict[str, Any] | None:
    """Drop the pass rates of another reward or environment, and what another hook has left."""
    if not saved.steering:
        return None
    steering, keys = dict(saved.steering), [x.key for x in changes_between(saved, new)]
    scorers = scoring_code(loading.validate(StoredRecipe, saved.recipe))
    functions = {str(name).rpartition(":")[2] for name in scorers}
    edited = {each.key.rpartition(":")[2] for each in changes_in_code(saved, new)}
    if edited & functions or any(key.startswith(_SCORING) and is_lasting(key) for key in keys):
        steering["rates"] = None
    if "curriculum.hook" in keys:
        owed = [each for each in steering["owed"] if isinstance(each[1], int)]
        steering |= {"hook": None, "waiting": [], "owed": owed}
    return steering


def refusals(saved: Manifest, new: Manifest) -> list[str]:
    """Say why no command can continue `saved` as `new`."""
    refused = [
        f"the {name if '.' in name else name.replace('_', ' ')} is not the one that it was "
        "started with"
        + (" (evaluation prompts are no part of it)" if name == "data" and new.evaluations else "")
        + (f" (commit {saved.model_commit})" if name == "model" and saved.model_commit else "")
        for name in sorted(
            {*saved.fingerprints, *new.fingerprints} - _connection_variables(saved, new)
        )
        if new.fingerprints.get(name) != saved.fingerprints.get(name)
    ]
    refused += [str(each) for each in changes_between(saved, new) if is_lasting(each.key)]
    if saved.data_rules != new.data_rules:
        refused.append("it began under another release's rules for choosing rows")
    if saved.long_rope not in (None, new.long_rope):
        refused.append(
            "data.eval or eval.max_new_tokens takes the longest sequence across the model's "
            "original context, where LongRoPE changes its frequencies"
        )
    return refused


def changes_in_learning(saved: Manifest, new: Manifest) -> list[Change]:
    falling = any(each.recipe["train"]["lr_schedule"] != "constant" for each in (saved, new))
    return [x for x in changes_between(saved, new) if changes_learning(x.key, falling)]


def changes_learning(key: str, falling_rate: bool) -> bool:
    """Tell whether `key` changes what is learnt. The length does only under a falling rate."""
    by_name = key in LEARNING or key.startswith((_CODE, _CONNECTION))
    return by_name or (falling_rate and key in LENGTH)


def is_lasting(key: str) -> bool:
    """Tell whether `key` must stay the same for the run's whole life."""
    patterns = (
        *MAY_CHANGE,
        *_BY_FINGERPRINT,
        *(f"{x}*" for x in (_CODE, _EVALUATION, _CONNECTION)),
    )
    return not any(fnmatch(key, each) for each in patterns)


def check_resume(
    saved: Manifest, new: Manifest, steps: int, named: bool, branch: Callable[[], str]
) -> None:
    """Refuse a command whose result would not be what it asks for. `steps` is its length.

    `branch` says how to go on with these settings in a new run.
    """
    folder, url = new.recipe["run"]["dir"], new.recipe["checkpoint"]["url"]
    anew = f"start anew with another {'checkpoint.url' if url else 'run.dir'}"

    def refuse(problem: str, causes: Collection[object], fix: str, may_branch: bool = True) -> None:
        if causes:
            listed = "".join(f"\n  {cause}" for cause in causes)
            offer = branch() if may_branch else ""
            raise InputError(f"{url or folder} {problem}:{listed}\n{fix}\n{offer}".rstrip())

    problem = "holds another run, which cannot resume with these changes"
    same_trunk = saved.fingerprints.get(TRUNK) == new.fingerprints.get(TRUNK)
    refuse(problem, refusals(saved, new), f"Undo them, or {anew}.", same_trunk)
    if saved.step > steps:
        raise InputError(
            f"{url or folder} has {saved.step} steps already, and this command asks for {steps}. "
            f"Raise train.steps, or {anew}. `hybridrl export --step` gives a step that was kept."
        )
    learning = changes_in_learning(saved, new)
    if saved.step == steps:
        problem = f"has finished its {steps} steps with other settings"
        refuse(problem, learning, f"To train on with these, raise train.steps. Or {anew}.")
        problem = f"has finished its {steps} steps, and was not evaluated in this way on"
        fix = f"Use `hybridrl eval {url or folder}` with these settings."
        refuse(problem, _evaluated_otherwise(saved, new), fix, may_branch=False)
    if not named:
        fix = f"To continue it with these changes, add run.dir={folder}. Or {anew}."
        refuse("holds a run with other settings", learning, fix)


def log_changes(saved: Manifest, new: Manifest, steps: int) -> list[dict[str, Any]]:
    """Log what changes from the next step on, and return the run's changes with these added."""
    changes = [each for each in changes_between(saved, new) if each.key != "run.dir"]
    for change in changes:
        if change.key.startswith(_CODE):
            log.warning(
                f"{change.key.removeprefix(_CODE)} has changed since step {saved.step} was saved, "
                "and the run goes on with the new code. To train with it from the first step, use "
                f"another {'checkpoint.url' if new.recipe['checkpoint']['url'] else 'run.dir'}."
            )
        else:
            log.info(f"Changed on resume: {change}")
    warn_of_a_jump(saved, new, steps)
    rows = [{"key": key, "from": before, "to": after} for key, before, after in changes]
    return [*saved.changes, *({"step": saved.step + 1, **row} for row in rows)]


def warn_of_a_jump(saved: Manifest, new: Manifest, steps: int) -> None:
    """Warn if a longer run takes a falling rate back up."""
    train, last = new.recipe["train"], saved.metrics.get("lr")
    is_stretched = any(each.key in LENGTH for each in changes_between(saved, new))
    if train["lr_schedule"] != "constant" and last and is_stretched:
        schedule = Schedule(train["lr"], train["lr_schedule"], train["warmup_steps"], steps)
        if (rate := schedule(saved.step + 1)) > last and saved.step > train["warmup_steps"]:
            log.warning(
                f"The {train['lr_schedule']} schedule now spans {steps} steps, so the rate jumps "
                f"from {last:.2g} to {rate:.2g}. To avoid that, set train.lr={last:.2g} and "
                "train.lr_schedule=constant."
            )


def keys_given(recipe: Recipe) -> set[str]:
    sections = ((name, section) for name, section in recipe if isinstance(section, BaseModel))
    keys = {f"{name}.{key}" for name, section in sections for key in section.model_fields_set}
    return keys if recipe.run.dir else keys - {"run.dir"}


def with_values_of(saved: Manifest, keys: Collection[str], recipe: Recipe) -> Recipe:
    """Give `keys`, which the command has left out, the run's values in place of their defaults."""
    stored = loading.validate(StoredRecipe, saved.recipe)
    for key in sorted(keys):
        if (value := attrgetter(key)(stored)) != attrgetter(key)(recipe):
            log.info(f"Kept from the run: {key}={value}")
            recipe = recipe.with_value(key, value)
    return recipe


def spelled_out(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as a checkpoint stores it: with what its empty keys stand for today."""
    empty = type(recipe.algorithm)(name=recipe.algorithm.name)
    implied = {f"algorithm.{k}": v for k, v in empty.with_preset() if getattr(empty, k) is None}
    alpha = recipe.model.model_copy(update={"lora_alpha": None}).alpha
    implied["model.lora_alpha"] = alpha or None
    try:
        values = recipe.model_dump(mode="json")
    except PydanticSerializationError as error:
        raise InputError(
            f"The recipe cannot be stored with the run ({error}). In `args` and `settings`, use "
            "text, numbers, lists and mappings."
        ) from None
    given = _flat(values)
    return loading.merge(values, {k: v for k, v in implied.items() if given.get(k) is None})


def layout_of(manifest: Manifest) -> dict[str, int]:
    """Return the numbers that the layout's keys came to. Before `auto`, the recipe had them."""
    if manifest.layout:
        return manifest.layout
    plain = dict.fromkeys((*layout_keys("policy").values(), "rollout.tensor_parallel"), 1)
    keys, stored = (*plain, "rollout.devices", "cluster.devices"), _flat(manifest.recipe)
    return plain | {"rollout.devices": 0} | {key: stored[key] for key in keys if key in stored}


def comparable(manifest: Manifest) -> dict[str, Any]:
    """Return the settings by dotted key. A user's code is known by its file's name alone."""
    # Through the types, so that a key that is newer than the checkpoint has its default.
    recipe = loading.validate(StoredRecipe, manifest.recipe)
    values = secrets.comparable(spelled_out(recipe))
    values["the loop"] = manifest.loop or "the built-in one"
    # The data's fingerprint covers the rows, and not what is made of them.
    values["data"]["train rewards"] = [each.reward for each in recipe.data.train or ()]
    values["data"]["train columns"] = [each.columns for each in recipe.data.train or ()]
    for key in ("answer_format", "option_key"):
        values["data"][f"train {key}"] = [getattr(each, key) for each in recipe.data.train or ()]
    flat = _flat(json.loads(re.sub(r'"[^"]*/([^/"]+\.py:[\w.<>]+")', r'"\1', json.dumps(values))))
    flat |= {key: size for key, size in layout_of(manifest).items() if flat.get(key) == "auto"}
    connection = _connection_keys(manifest)
    return {_CONNECTION * key.startswith(connection) + key: value for key, value in flat.items()}


def _connection_keys(manifest: Manifest) -> tuple[str, ...]:
    parts = enumerate(BUILT_INS.get(each["name"]) for each in manifest.recipe["reward"])
    return tuple(f"reward.{n}.args.{x}" for n, part in parts if part for x in part.connection)


def _connection_variables(saved: Manifest, new: Manifest) -> set[str]:
    """Name the fingerprints of those keys, where environment variables give their values."""
    names = tuple(f"value of {key}" for key in _connection_keys(saved))
    return {each for each in saved.fingerprints | new.fingerprints if each.startswith(names)}


def _evaluated_otherwise(saved: Manifest, new: Manifest) -> list[str]:
    def is_new(name: str, digest: str) -> bool:
        if saved.evaluations:
            return saved.evaluations.get(name) != digest
        # The checkpoint has no sets, or is from before their hashes were stored.
        data = saved.recipe["data"]
        return not (data["eval"] or data["eval_fraction"])

    return [name for name, digest in new.evaluations.items() if is_new(name, digest)]


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten to dotted keys. A list of mappings, such as the reward's parts, gets indices."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if value and isinstance(value, list) and all(isinstance(x, dict) for x in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        elif value is not None:
            flat[f"{prefix}{name}"] = value
    return flat
