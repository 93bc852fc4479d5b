"""Checks of the recipe's settings against the models and the devices."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.shape import Shape
from hybridrl.backends.selection import ENGINES, TRAINERS, USUAL_TRAINER
from hybridrl.backends.training.description import TrainerDescription
from hybridrl.core.config.data import DataSettings
from hybridrl.core.config.own_devices import LAYOUT_KEYS, layout_keys
from hybridrl.core.config.recipe import Recipe, roles_of
from hybridrl.core.config.rollout import RolloutSettings
from hybridrl.core.config.train import TrainSettings
from hybridrl.core.errors import InputError
from hybridrl.core.layout import ParallelDims
from hybridrl.core.units import either
from hybridrl.driver.planning.arrangement import generator_sizes
from hybridrl.driver.planning.hardware import DEVICES_ON_A_NODE, Hardware, spans_nodes

_AGENT_CONTEXT_TOKENS = 8192
_ROW_TOKENS_WITHOUT_DATA = 2048


def policy_devices(recipe: Recipe, devices: int) -> int:
    size, dedicated = generator_sizes(recipe.rollout)
    asked = {**roles_of(recipe), "rollout": dedicated}
    own = {role: count for role, count in asked.items() if count}
    taken = sum(own.values())
    if taken >= devices:
        keys = " and ".join(f"{role}.devices={count}" for role, count in own.items())
        fewer = "a role's devices to 0 to share"
        spare = devices - 1 - taken + dedicated
        if spare >= size:
            fewer = f"rollout.devices to at most {spare - spare % size}"
        elif spare >= 0:
            fewer = "rollout.devices to 0 to generate on the policy's"
        more = "Leave cluster.debug out and set" if recipe.cluster.debug else "Set"
        raise InputError(
            f"With {keys}, no device of the run's {devices} is left to train the policy. "
            f"{more} cluster.devices to {taken + 1} or more, or set {fewer}."
        )
    return devices - taken


def compute_type(asked: str, hardware: Hardware) -> str:
    if hardware.kind == "cpu":
        return "float32" if asked == "auto" else asked
    if asked == "bfloat16" and not hardware.bfloat16:
        raise InputError("model.dtype=bfloat16 needs an Ampere GPU or later. Use auto or float16.")
    return ("bfloat16" if hardware.bfloat16 else "float16") if asked == "auto" else asked


def trainer_for(train: TrainSettings, policy: ModelSource, absent: bool) -> TrainerDescription:
    """Return the policy's back end, or raise if it cannot train the policy as the recipe says."""
    trainer, key = TRAINERS[train.backend], f"train.backend={train.backend} cannot work"
    if why := trainer.why_unsuited(policy, train.layout, train.compile):
        raise InputError(f"{key}: {why}. Use train.backend={USUAL_TRAINER.name}.")
    # What is installed here says nothing of a machine that is elsewhere.
    if not absent and (why := trainer.why_unavailable()):
        raise InputError(f"{key}: {why}.")
    return trainer


def engine_args(rollout: RolloutSettings, name: str) -> Mapping[str, Any]:
    key = ENGINES[name].args_key
    return getattr(rollout, key) if key else {}


def allowed_engines(rollout: RolloutSettings) -> tuple[list[str], list[str]]:
    """Check the engines' settings. Return the engines that they allow, and the keys that decide."""
    needs: dict[str, list[str]] = {}
    if rollout.engine != "auto":
        needs[f"rollout.engine={rollout.engine}"] = [rollout.engine]
    if (size := generator_sizes(rollout)[0]) > 1:
        able = [name for name, kind in ENGINES.items() if kind.has_tensor_parallel]
        needs[f"rollout.tensor_parallel={size}"] = able
    problems = []
    for name, kind in ENGINES.items():
        for argument in engine_args(rollout, name):
            needs[key := f"rollout.{kind.args_key}"] = [name]
            if (instead := kind.reserved_args.get(argument)) is not None:
                fix = f"Use {instead}." if instead else "Remove it."
                problems.append(
                    f"{key}.{argument} would set the engine apart from the trainer. {fix}"
                )
    allowed = list(ENGINES)
    for key, able in needs.items():
        if left := [name for name in allowed if name in able]:
            allowed = left
        else:
            problems.append(f"{key} needs rollout.engine={' or '.join(able)}.")
    if problems:
        raise InputError("\n".join(problems))
    return allowed, list(needs)


def row_limit(data: DataSettings, context: int | None) -> int | None:
    """Return the most tokens that a data set's row may have, for a model with this `context`."""
    if (limit := data.max_row_tokens) and context and limit > context:
        raise InputError(
            f"data.max_row_tokens={limit} exceeds the model's context. Use {context} or less."
        )
    return limit or context


def row_to_plan(
    data: DataSettings, policy: Shape, longest_row: int, data_loaded: bool
) -> tuple[int, list[str]]:
    """Return the length of a data set's rows to plan for, and a note if that is a guess."""
    limit = row_limit(data, policy.context)
    if longest_row or data_loaded:  # An evaluation's rows may all lack a reply.
        return max(longest_row, 2), []
    if data.max_row_tokens:
        return data.max_row_tokens, []
    tokens = min(limit or _ROW_TOKENS_WITHOUT_DATA, _ROW_TOKENS_WITHOUT_DATA)
    return tokens, [
        f"This plan is for rows of up to {tokens} tokens, and a run plans for its data's longest. "
        "Set data.max_row_tokens to plan for another length."
    ]


def longest_response(recipe: Recipe) -> tuple[str, int]:
    """Return the key that limits the longest response, in training or evaluation, and its value."""
    tokens, evaluated = recipe.rollout.max_new_tokens, recipe.eval.max_new_tokens
    if evaluated and (evaluated > tokens or recipe.is_supervised):
        return "eval.max_new_tokens", evaluated
    return "rollout.max_new_tokens", tokens


def prompt_that_fits(
    recipe: Recipe, shapes: Mapping[str, Shape], longest_prompt: int, data_loaded: bool
) -> tuple[int, list[str]]:
    """Return the longest prompt to plan for, and a note if that is less than was asked."""
    key, new_tokens = longest_response(recipe)
    prompt, notes = longest_prompt, []
    default = DataSettings.model_fields["max_prompt_tokens"].default
    only_the_default = not data_loaded and prompt == recipe.data.max_prompt_tokens == default
    # A reward model has its own tokenizer, and a critic never sees an evaluation.
    for role, owner in (("policy", "model"), ("teacher", "teacher"), ("critic", "critic")):
        if role == "critic":
            key, new_tokens = "rollout.max_new_tokens", recipe.rollout.max_new_tokens
        context = shapes[role].context if role in shapes else None
        if context is None or prompt + new_tokens <= context:
            continue
        limit = f"the {owner}'s context of {context} tokens"
        if new_tokens >= context:
            raise InputError(
                f"{key}={new_tokens} leaves no room for a prompt in {limit}. "
                f"Use {context - prompt if prompt < context else context // 2} or less."
            )
        if not only_the_default:
            shorter = f", or {key}={context - prompt}" if prompt < context else ""
            raise InputError(
                f"A prompt of {prompt} tokens and {key}={new_tokens} exceed {limit}. "
                f"Set data.max_prompt_tokens={context - new_tokens}{shorter}."
            )
        prompt = context - new_tokens
        notes = [f"A prompt may have at most {prompt} tokens, to leave {new_tokens} in {limit}."]
    return prompt, notes


def context_of_agents(recipe: Recipe, shapes: Mapping[str, Shape], least: int) -> int:
    """Return the longest sequence of an agent's. By default it holds the `least` of a row's."""
    contexts = {role: shapes[role].context for role in shapes if role != "reward_model"}
    most = min(filter(None, contexts.values()), default=None)
    if not (given := recipe.environment.context_tokens):
        return max(least, min(_AGENT_CONTEXT_TOKENS, most or _AGENT_CONTEXT_TOKENS))
    if most and given > most:
        owner = "teacher" if contexts.get("teacher") == most != contexts["policy"] else "model"
        raise InputError(
            f"environment.context_tokens={given} exceeds the {owner}'s context. Use {most} or less."
        )
    return given


def fewest_devices(layout: ParallelDims) -> int:
    """Return the number of which a role's devices must be a multiple."""
    stage = math.lcm(layout.tensor * layout.sequence, layout.expert)
    return layout.replicas * layout.pipeline * stage


def sizes_that_work(
    kind: str, layout: ParallelDims, shapes: Mapping[str, Shape], devices: int, absent: bool
) -> list[int]:
    """List the sizes of one `kind` that suit the models and devices, given the other sizes."""
    options = (replace(layout, **{kind: n}) for n in range(1, devices + 1) if devices % n == 0)
    return [
        getattr(each, kind)
        for each in options
        if devices % fewest_devices(each) == 0
        and not (absent and spans_nodes(each.tensor, devices))
        and suits_models(each, shapes)
    ]


def suits_models(layout: ParallelDims, shapes: Mapping[str, Shape]) -> bool:
    return not any(_model_fault(kind, layout, shapes) for kind in LAYOUT_KEYS)


def check_layout(
    layout: ParallelDims, shapes: Mapping[str, Shape], devices: int, absent: bool
) -> None:
    """Raise unless the layout suits models and devices. The pool checks nodes that are present.

    `shapes` has the models on these devices, and first that of the role whose layout it is.
    """
    owner = next(iter(shapes))
    keys, name = layout_keys(owner), f"the {owner.replace('_', ' ')}"
    asked = {kind: size for kind, size in asdict(layout).items() if size > 1}
    working = {kind: sizes_that_work(kind, layout, shapes, devices, absent) for kind in asked}
    problems = []
    for kind, size in asked.items():
        if fault := _model_fault(kind, layout, shapes):
            shape = shapes[owner]
            options = range(1, max(shape.heads, shape.layers, shape.experts) + 1)
            suit = [
                n for n in options if not _model_fault(kind, replace(layout, **{kind: n}), shapes)
            ]
            fix = f"Use {either(suit)}."
            if working[kind] and working[kind] != suit:
                count = f"{name}'s {devices} device{'s' * (devices > 1)}"
                fix = f"It takes {either(suit)}. On {count}, use {either(working[kind])}."
            problems.append(f"{keys[kind]}={size} {fault}. {fix}")
    if problems:
        raise InputError("\n".join(problems))
    fixes = [f"{keys[kind]}={either(sizes)}" for kind, sizes in working.items() if sizes]
    fixes = fixes or [" and ".join(f"{keys[kind]}=1" for kind in asked)]
    if devices % (step := fewest_devices(layout)):
        given = " and ".join(f"{keys[kind]}={size}" for kind, size in asked.items())
        more = "cluster.devices" if owner == "policy" else f"{owner}.devices and cluster.devices"
        raise InputError(
            f"With {given}, {name} needs a multiple of {step} devices, and it has {devices}. "
            f"Use {', or '.join(fixes)}, or raise {more} by {-devices % step}."
        )
    if absent and spans_nodes(layout.tensor, devices):
        raise InputError(
            f"With {keys['tensor']}={layout.tensor}, a group would span two nodes of "
            f"{DEVICES_ON_A_NODE} GPUs. Use {', or '.join(fixes)}."
        )


def _model_fault(kind: str, layout: ParallelDims, shapes: Mapping[str, Shape]) -> str | None:
    size = getattr(layout, kind)
    for role, shape in shapes.items() if size > 1 else ():
        name = "the model" if role == "policy" else f"the {role.replace('_', ' ')}"
        counts: dict[str, int] = {}
        if kind in shape.refusals:
            return f"does not suit {name}: {shape.refusals[kind]}"
        if kind == "tensor":
            counts = {"attention heads": shape.heads, "key heads": shape.kv_heads}
            counts |= {f"features in {matrix}": n for matrix, n in shape.split_widths.items()}
        elif kind == "sequence":
            if layout.tensor > 1 and shape.heads % layout.tensor == 0:
                counts = {"attention heads on a tensor rank": shape.heads // layout.tensor}
            else:
                counts = {"attention heads": shape.heads}
            counts["heads in a recurrent layer"] = shape.recurrence.heads
            counts["channels in a short convolution"] = shape.recurrence.channels
        elif kind == "pipeline":
            if size > shape.layers:
                return f"is more than {name}'s {shape.layers} layers"
        elif kind == "expert":
            # A dense model ignores the expert parallel of the policy whose devices it shares.
            if role == next(iter(shapes)) and not shape.experts:
                return f"needs experts that transformers stacks, and {name} has none"
            counts = {"experts": shape.experts}
        for what, count in counts.items():
            if count % size:
                return f"does not divide {name}'s {count} {what}"
    return None
