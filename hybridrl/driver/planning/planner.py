"""From a recipe to its plan, and to the smallest changes that fit if the plan does not."""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybridrl.backends.hf.lora import Lora
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.shape import shape_of
from hybridrl.core.config.own_devices import layout_keys
from hybridrl.core.config.recipe import Recipe, conflicts, layouts_of, roles_of
from hybridrl.core.errors import InputError
from hybridrl.core.units import GIB, MIB, ceil_div
from hybridrl.driver.planning.arrangement import GENERATORS_KEY, automatic_keys
from hybridrl.driver.planning.bill import Option
from hybridrl.driver.planning.billing import bill_for
from hybridrl.driver.planning.cards import card_of
from hybridrl.driver.planning.checks import fewest_devices, sizes_that_work
from hybridrl.driver.planning.choosing import can_fit
from hybridrl.driver.planning.engine_time import full_sequences
from hybridrl.driver.planning.generators import tensor_parallel_sizes
from hybridrl.driver.planning.hardware import DEVICES_ON_A_NODE, Hardware, local_hardware
from hybridrl.driver.planning.job import Job, job_for, shapes_on_devices
from hybridrl.driver.planning.lengths import DataSizes
from hybridrl.driver.planning.plan import Plan
from hybridrl.driver.planning.searching import Candidate, candidate_for, search

Changes = Mapping[str, Any]
"""Values by dotted key."""

_LORA_RANK = 16
_MOST_DEVICES = 1024
_FEWEST_TOKENS = 64
_GPU_SIZES_GIB = (16, 24, 32, 40, 48, 80, 96, 141, 180, 288)
_AUTO_KEYS = (
    "train.tokens_per_microbatch",
    "train.recomputed_layers",
    "train.offload",
    "rollout.kv_cache",
    "rollout.bucket_size",
    "model.dtype",
)


def make_plan(
    recipe: Recipe,
    sources: Mapping[str, ModelSource],
    longest_prompt: int,
    extra_bytes: Mapping[str, int],
    hardware: Hardware | None = None,
    *,
    data_loaded: bool = False,
    longest_row: int = 0,
    frozen: bool = False,
    data: DataSizes | None = None,
    kept: Mapping[str, int] | None = None,
    compares: bool = False,
) -> Plan:
    """Plan a run, and raise InputError for settings that cannot work at any size.

    `sources` has the policy and each role of `roles_of`, and only their configs are read.
    `longest_prompt` is `data.max_prompt_tokens` when no data is loaded, and `data_loaded` tells a
    real prompt of just that length from the limit. `extra_bytes` is what each of the user's own
    roles keeps on every policy device. `frozen` plans an evaluation, which trains nothing.
    `longest_row` is a supervised run's longest sequence, or 0 when no data is loaded. `data` only
    serves the times. `kept` is the `layout_by_key` of a run that resumes. With `compares`, the bill
    also has half and twice the GPUs.
    """
    present = hardware or local_hardware()
    shape = functools.cache(shape_of)

    def job_with(changes: Changes) -> Job:
        changed = _changed(recipe, changes)
        shapes = {role: shape(sources[role]) for role in ("policy", *roles_of(changed))}
        if frozen and recipe.algorithm.name == "dpo":  # In training the initial policy serves.
            shapes["reference"] = shapes["policy"]
        policy = sources["policy"]
        if rank := changes.get("model.lora_rank"):
            shapes["policy"] = shape(policy := replace(policy, lora=Lora(rank, 2 * rank)))
        prompt = changes.get("data.max_prompt_tokens", longest_prompt)
        row = changes.get("data.max_row_tokens", longest_row)
        return job_for(
            changed, shapes, prompt, row, extra_bytes, present, data_loaded, frozen, policy, data
        )

    def fits(changes: Changes) -> bool:
        try:
            return can_fit(job_with(changes))
        except InputError:
            return False

    job, automatic = job_with({}), automatic_keys(recipe)
    chosen, *others = _as_before(job, kept or {}, job_with) or search(job, automatic)
    plan, engine = chosen.plan, chosen.job.engine
    if engine:
        plan = replace(plan, full_sequences=full_sequences(engine, plan.choices.kv_cache_bytes))
    if not plan.fits:
        return replace(plan, suggestions=tuple(map(_as_arguments, _suggestions(job, fits))))
    if frozen:
        return plan
    scaled = tuple(_other_devices(job, job_with)) if compares and job.on_gpu else ()
    return replace(plan, bill=replace(bill_for(chosen, others), other_devices=scaled))


def _as_before(
    job: Job, kept: Mapping[str, int], job_with: Callable[[Changes], Job]
) -> list[Candidate]:
    """Return a run's own layout, unless its devices or a key of it have changed, or it fails."""
    automatic, given = automatic_keys(job.recipe), job.arrangement.by_key()
    sizes = {key: kept[key] for key in given if key in kept}
    is_same = kept.get("cluster.devices", job.hardware.count) == job.hardware.count
    if not (
        sizes and is_same and all(key in automatic or given[key] == sizes[key] for key in sizes)
    ):
        return []
    is_stale = job.recipe.rollout.max_staleness > 0
    if sizes.get(GENERATORS_KEY) and GENERATORS_KEY in automatic and not is_stale:
        return []  # Each side would now wait for the other.
    try:
        found = candidate_for(job_with({key: n for key, n in sizes.items() if n != given[key]}))
    except InputError:
        return []
    return [found] if found.plan.fits else []


def _other_devices(job: Job, job_with: Callable[[Changes], Job]) -> Iterator[Option]:
    """Plan for half and twice the GPUs, with dedicated generators in the same proportion."""
    count, dedicated = job.hardware.count, job.arrangement.generator_devices
    absent: dict[str, Any] = {"cluster.device_memory": job.hardware.device_bytes}
    if card_of(job.hardware.name):
        absent["cluster.card"] = job.hardware.name  # The whole name also tells its link.
    for devices in (count // 2, 2 * count) if count > 1 else (2,):
        changes = {"cluster.devices": devices}
        if dedicated:
            changes[GENERATORS_KEY] = max(1, dedicated * devices // count)
        settings, step_s = _as_arguments(changes), None
        with contextlib.suppress(InputError):  # The sizes that are set may not divide them.
            best = search(job_with(changes | absent), automatic_keys(job.recipe))[0]
            step_s = best.step.total_s if best.plan.fits else None
        yield Option(settings, settings, devices, step_s)


def _changed(recipe: Recipe, changes: Changes) -> Recipe:
    for key, value in changes.items():
        section, name = key.split(".")
        settings = getattr(recipe, section).model_copy(update={name: value})
        recipe = recipe.model_copy(update={section: settings})
    if problems := list(conflicts(recipe)):
        raise InputError("\n".join(problems))
    return recipe


def _suggestions(job: Job, fits: Callable[[Changes], bool]) -> list[Changes]:
    """Find the changes that fit by planning again. Those that change only speed come first."""
    freed: dict[str, Any] = {key: "auto" for key in _AUTO_KEYS if _value(job, key) != "auto"}
    if job.recipe.run.savings_off:
        freed["run.savings_off"] = ()
    singles: list[Changes] = [{key: value} for key, value in freed.items()]
    if alone := list(filter(fits, singles)):
        return alone

    def trimmed(changes: Changes) -> Changes:
        kept = {**freed, **changes}
        for key in freed:
            if fits(fewer := {k: v for k, v in kept.items() if k != key}):
                kept = fewer
        return kept

    if freed and fits(freed):
        return [trimmed({})]

    def climbed(given: Changes) -> list[Changes]:
        ladders = ([{**given, **step} for step in ladder] for ladder in _ladders(job))
        firsts = (_first(ladder, lambda changes: fits({**freed, **changes})) for ladder in ladders)
        found: list[Changes] = []
        for changes in filter(None, firsts):
            # A wider engine is worth naming only if it saves devices.
            fewest = min((c.get("cluster.devices", math.inf) for c in found), default=math.inf)
            if changes.get("cluster.devices", 0) < fewest:
                found.append(trimmed(changes))
        return found

    # A layout's memory does not fall steadily with its size, so each size is tried.
    layouts = (next((c for c in each if fits({**freed, **c})), None) for each in _layouts(job))
    found = [*map(trimmed, filter(None, layouts)), *climbed({})]
    if not (job.recipe.model.lora_rank or job.frozen):
        lora = {"model.lora_rank": _LORA_RANK}
        if fits({**freed, **lora}):
            found.append(trimmed(lora))
        elif not found:
            found = climbed(lora)
    return found


def _layouts(job: Job) -> Iterator[Sequence[Changes]]:
    """List, for each key of each layout, the sizes that divide the model further."""
    for role, layout in layouts_of(job.recipe).items() if job.on_gpu else ():
        shapes = shapes_on_devices(role, job.recipe, job.shapes)
        for kind, key in layout_keys(role).items():
            sizes = sizes_that_work(kind, layout, shapes, job.ranks_of(role), job.hypothetical)
            if kind == "replicas":
                yield [{key: n} for n in reversed(sizes) if n < layout.replicas]
            else:
                yield [{key: n} for n in sizes if getattr(layout, kind) < n <= DEVICES_ON_A_NODE]


def _ladders(job: Job) -> Iterator[Sequence[Changes]]:
    """List ever larger changes of each kind, so that once one fits, all later ones do."""
    recipe, count, step = job.recipe, job.hardware.count, fewest_devices(job.recipe.train.layout)
    _, size, dedicated = job.arrangement
    if job.on_gpu:
        can_widen = job.engine and job.engine.has_tensor_parallel
        sizes = tensor_parallel_sizes(job.shapes["policy"]) if can_widen else []
        engines: dict[int, Changes] = {size: {}}
        for each in (n for n in sizes if n > size and DEVICES_ON_A_NODE % n == 0):
            more = {"rollout.devices": ceil_div(dedicated, each) * each} if dedicated % each else {}
            engines[each] = {"rollout.tensor_parallel": each, **more}
        yield [
            wider
            for each, wider in engines.items()
            if wider and (dedicated % each == 0 if dedicated else each <= job.policy_devices)
        ]
        memory = job.hardware.device_bytes
        absent = {} if recipe.cluster.device_memory else {"cluster.device_memory": memory}
        for each, wider in engines.items():
            taken = count - job.policy_devices + wider.get("rollout.devices", dedicated) - dedicated
            # A wider engine that needs more devices of its own may take them from the policy.
            fewest = max(count - taken + ("rollout.devices" not in wider), 1 if dedicated else each)
            policy = range(ceil_div(fewest, step) * step, _MOST_DEVICES + 1 - taken, step)
            yield [{"cluster.devices": taken + n, **absent, **wider} for n in policy]
        if own := recipe.teacher.devices:
            unit = fewest_devices(job.layout_of("teacher"))
            yield [
                {"teacher.devices": own + n, "cluster.devices": count + n, **absent}
                for n in range(unit, _MOST_DEVICES + 1 - count, unit)
            ]
        yield [{"cluster.device_memory": n * GIB} for n in _GPU_SIZES_GIB if n * GIB > memory]
    else:
        fewest = count - job.policy_devices + (1 if dedicated else size)
        yield [{"cluster.devices": n} for n in range(count - step, fewest - 1, -step)]
    if recipe.environment.has_agent:
        shorter = range(_FEWEST_TOKENS, job.sampled_tokens, _FEWEST_TOKENS)
        yield [{"environment.context_tokens": n} for n in reversed(shorter)]
    for key, tokens in (
        ("data.max_row_tokens", job.workload.row_tokens if recipe.is_supervised else 0),
        ("rollout.max_new_tokens", recipe.rollout.max_new_tokens if job.engine else 0),
        ("eval.max_new_tokens", recipe.eval.max_new_tokens or 0),
        ("data.max_prompt_tokens", job.prompt_tokens),
    ):
        yield [{key: n} for n in reversed(range(_FEWEST_TOKENS, tokens, _FEWEST_TOKENS))]


def _first(ladder: Sequence[Changes], fits: Callable[[Changes], bool]) -> Changes | None:
    if not ladder or not fits(ladder[-1]):
        return None
    return ladder[bisect.bisect(ladder, False, key=fits)]


def _value(job: Job, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(job.recipe, section), name)


def _as_arguments(changes: Changes) -> str:
    """Write changes as they are typed after `hybridrl plan`."""

    def text(key: str, value: Any) -> str:
        if key == "cluster.device_memory":
            return f"{value // GIB}GiB" if value % GIB == 0 else f"{value // MIB}MiB"
        return "[]" if value == () else str(value)

    return " ".join(f"{key}={text(key, value)}" for key, value in changes.items())
