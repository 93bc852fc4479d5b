"""The models that a recipe names, found and checked without loading any weights."""

import dataclasses
import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from hybridrl.backends.hf.adapters import SCALING_KEYS
from hybridrl.backends.hf.files import ADAPTER_CONFIG, locate, read_settings, weight_files
from hybridrl.backends.hf.lora import Lora, check_targets
from hybridrl.backends.hf.meta_model import ModelSource, build_meta_model, find_source
from hybridrl.backends.hf.names import sort_unused
from hybridrl.backends.hf.tokenizer import load_tokenizer
from hybridrl.backends.hf.vision import Vision
from hybridrl.core.config.recipe import ModelSettings, Recipe, roles_of
from hybridrl.core.errors import InputError
from hybridrl.driver.seeing import seeing
from hybridrl.tasks.data.templates import read_chat_template

log = logging.getLogger(__name__)


def policy_source(model: ModelSettings, weights: bool, seed: int = 0) -> ModelSource:
    """Find the initial policy. `seed` is the run's, from which random weights are drawn."""
    lora = None
    if model.lora_rank:
        lora = Lora(model.lora_rank, model.alpha, model.lora_targets or "all-linear")
    path, trust = model.required_path(), model.trust_remote_code
    found = find_source(
        path, "model.path", trust, model.revision, weights and not model.random_weights
    )
    if model.random_weights and found.adapter:
        raise InputError(
            f"model.random_weights: {path} is an adapter, which needs its base model's weights. "
            "Name the base model, or remove the key."
        )
    return dataclasses.replace(found, lora=lora, random_seed=seed if model.random_weights else None)


def sources_of(recipe: Recipe, weights: bool, vision: Vision | str = "") -> dict[str, ModelSource]:
    """Find the model of the policy and of each built-in role. Without `weights`, only configs."""
    sources = {"policy": policy_source(recipe.model, weights, recipe.run.seed)}
    if recipe.algorithm.name == "reward_model":
        sources["policy"] = dataclasses.replace(sources["policy"], head="score")
        _check_score_head(sources["policy"], "model", weights)
    plain = dataclasses.replace(sources["policy"], lora=None)
    own: dict[str, str] = {}
    for role in roles_of(recipe):
        path = getattr(getattr(recipe, role), "path", None)
        key, trust = f"{role}.path", plain.trust_remote_code
        found = find_source(path, key, trust, weights=weights) if path else plain
        head: Any = "tokens" if role in ("reference", "teacher") else "score"
        sources[role] = dataclasses.replace(found, head=head)
        if head == "score":
            _check_score_head(sources[role], role, weights)
        own |= {key: role} if path else {}
    sources = seeing(sources, vision)
    for key, role in own.items() if weights else ():
        _report_unused(sources[role], key)
    if weights:
        _report_unused(dataclasses.replace(sources["policy"], lora=None), "model.path")
    return sources


def check_lora_targets(policy: ModelSource) -> None:
    if policy.lora and not isinstance(policy.lora.targets, str):
        with torch.device("meta"):
            model = build_meta_model(dataclasses.replace(policy, lora=None), torch.float32)
        check_targets(model, policy.lora.targets)


def tokenizer_folder(model: ModelSettings, policy: ModelSource) -> str:
    return locate(model.tokenizer, "model.tokenizer") if model.tokenizer else policy.tokenizer


def check_vocabularies(recipe: Recipe, sources: dict[str, ModelSource], tokenizer: Any) -> None:
    trust = recipe.model.trust_remote_code
    if recipe.critic.path:
        other = load_tokenizer(sources["critic"].tokenizer, trust, "critic.path").get_vocab()
        if differing := sum(other.get(token) != i for token, i in tokenizer.get_vocab().items()):
            raise InputError(
                f"critic.path: {differing} of the policy's {len(tokenizer)} tokens have another "
                "id, or none, in the critic's vocabulary. The critic reads the policy's ids, so "
                "start it from a model with the same tokenizer."
            )
    if "reward_model" in sources:
        own = load_tokenizer(sources["reward_model"].tokenizer, trust, "reward_model.path")
        if not own.chat_template:
            raise InputError(
                "reward_model.path: its tokenizer has no chat template, so the conversation cannot "
                "be laid out as it was trained. Add a chat_template.jinja to its folder."
            )


def unshared_ids(recipe: Recipe, sources: dict[str, ModelSource], tokenizer: Any) -> list[int]:
    """List the ids that only student or teacher has a row for, or that they spell differently.

    Models of one family differ in their padding and in some added tokens. Refuse any other.
    """
    teacher = sources["teacher"]
    other = load_tokenizer(teacher.tokenizer, recipe.model.trust_remote_code, "teacher.path")
    ours, theirs = ({i: token for token, i in x.get_vocab().items()} for x in (tokenizer, other))
    rows = [x.config().get_text_config().vocab_size for x in (sources["policy"], teacher)]
    differing = {i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i)}
    added = {*tokenizer.get_added_vocab().values(), *other.get_added_vocab().values()}
    spelt = set(theirs.values())
    # An added token that only one tokenizer has is an unused row of the other model.
    unshared = {i for i in differing & ours.keys() if i in theirs or ours[i] in spelt}
    unshared = {i for i in unshared if i < rows[0]} | set(range(min(rows), max(rows)))
    mend = "The teacher reads the student's ids, so take one with the same tokenizer."
    if ordinary := (differing | (unshared & ours.keys())) - added:
        raise InputError(
            f"teacher.path: the teacher has another vocabulary. {len(ordinary)} ids differ, of the "
            f"student's {len(ours)} and the teacher's {min(len(theirs), rows[1])}. {mend}"
        )
    template = str(read_chat_template(recipe.data.chat_template) or tokenizer.chat_template)
    for i in sorted(unshared & ours.keys()):
        if i < rows[0] and (i == tokenizer.eos_token_id or ours[i] in template):
            raise InputError(
                f"teacher.path: the student's chats use the token {ours[i]!r}, and the teacher's "
                f"vocabulary does not have it at id {i}. {mend}"
            )
    if ids := [i for i in sorted(unshared) if i < min(len(tokenizer), rows[0])]:
        log.warning(
            f"teacher.path: it lacks {len(ids)} of the student's added tokens, such as "
            f"{tokenizer.decode(ids[:1])!r}. It reads past them, and teaches not to use them."
        )
    return sorted(unshared)


def stop_tokens(
    policy: ModelSource, tokenizer: Any, extra: tuple[int | str, ...]
) -> tuple[int, ...]:
    """Collect every stop token that tokenizer and configs declare, and those in `extra`."""
    config = policy.config().get_text_config()
    declared = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
    for folder in policy.folders:
        declared.append(read_settings(Path(folder, "generation_config.json")).get("eos_token_id"))
    ids = {i for each in declared for i in (each if isinstance(each, list) else [each])}
    for token in extra:
        found = tokenizer.get_vocab().get(token) if isinstance(token, str) else token
        if found is None or found >= config.vocab_size:
            raise InputError(
                f"rollout.stop_tokens: {token!r} is not one token of this model. "
                "For text, use rollout.stop_strings."
            )
        ids.add(found)
    return tuple(sorted(i for i in ids if i is not None and i < config.vocab_size))


def fingerprint(source: ModelSource) -> str:
    """Hash samples from all over the weights, so that a model that was moved is recognised."""
    if source.random_seed is not None:
        drawn_from = source.random_seed, read_settings(Path(source.folder, "config.json"))
        return hashlib.sha256(json.dumps(drawn_from, sort_keys=True).encode()).hexdigest()[:16]
    digest = hashlib.sha256()
    for path in (path for folder in source.folders for path in weight_files(folder)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 256)):
                digest.update(os.pread(file.fileno(), 4096, offset))
    if source.adapter:
        settings = read_settings(Path(source.adapter, ADAPTER_CONFIG))
        digest.update(repr([settings.get(key) for key in SCALING_KEYS]).encode())
    return digest.hexdigest()[:16]


def tokenizer_fingerprints(tokenizer: Any, chat_template: str | None) -> dict[str, str]:
    """Hash the vocabulary and the template's text. Its output could hold today's date."""
    contents = {
        "tokenizer": tokenizer.get_vocab(),
        "chat_template": read_chat_template(chat_template) or tokenizer.chat_template,
    }
    return {
        name: hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest()[:16]
        for name, each in contents.items()
    }


def _report_unused(source: ModelSource, key: str) -> None:
    """Name the stored tensors that are not trained, with a warning if that may change outputs."""
    with torch.device("meta"):
        model = build_meta_model(source, torch.float32)
    expected, others = sort_unused(model)
    if expected:
        log.info(f"{key}: these stored tensors are not needed for text: {_summary(expected)}.")
    if others:
        log.warning(
            f"{key}: config.json describes a model that has no place for these stored tensors, so "
            f"they go unused: {_summary(others)}. Check that it is the config of these weights."
        )


def _summary(names: list[str]) -> str:
    """Name each part of a model once, with the count of its tensors."""
    parts: dict[str, list[str]] = defaultdict(list)
    for name in names:
        match = re.match(r"(model\.)?((language_model\.)?(model\.)?layers\.\d+|[^.]+)", name)
        parts[match[0] if match else name].append(name)
    shown = [f"{part}.* ({len(each)})" if each[1:] else each[0] for part, each in parts.items()]
    return ", ".join(shown[:4]) + (f" and {len(shown) - 4} more parts" if shown[4:] else "")


def _check_score_head(source: ModelSource, role: str, weights: bool) -> None:
    config = source.config()
    classifies = any("SequenceClassification" in name for name in config.architectures or ())
    outputs = config.num_labels
    if (
        source.adapter
        and read_settings(Path(source.adapter, ADAPTER_CONFIG)).get("task_type") == "SEQ_CLS"
    ):
        classifies, outputs = True, 1  # Only its weights tell the number.
    if weights:
        head = dict(source.weights()).get("score.weight")
        classifies, outputs = head is not None, head.get_shape()[0] if head is not None else 1
    if role == "reward_model" and not classifies:
        raise InputError(
            "reward_model.path: this checkpoint has no trained score head (score.weight), so its "
            "scores would be noise. Use a decoder trained as a sequence classifier."
        )
    if classifies and outputs != 1:
        raise InputError(f"{role}.path: its head has {outputs} outputs. It must have one.")
