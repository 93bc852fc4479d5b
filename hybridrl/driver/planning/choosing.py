"""Resolving `auto`: the fastest choices that fit, and smaller ones if a device still runs out."""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from hybridrl.backends.description import EngineDescription
from hybridrl.core.errors import InputError
from hybridrl.core.resolved import NO_ENGINE, Kept, ResolvedConfig
from hybridrl.core.units import GIB, MIB, ceil_div, whole_pages
from hybridrl.driver.planning.job import TRAINED_ROLES, Job
from hybridrl.driver.planning.phases import plan_with
from hybridrl.driver.planning.plan import Plan
from hybridrl.driver.planning.trainer_memory import trainer_memory

Offload = Literal["none", "optimizer", "all"]

_CPU_TOKENS = 1280
_GPU_TOKENS = 16384
_FEWEST_TOKENS = 128
_BUCKET_BYTES = {"cpu": 16 * MIB, "cuda": 256 * MIB}
_MOST_CPU_CACHE_BYTES = 4 * GIB
_SHARE_FOR_AN_ENGINE = 0.8
_SEQUENCES_FOR_EVALUATION = 32
_SEQUENCES_FOR_EVALUATION_ALONE = {"cpu": 32, "cuda": 256}

# Rough costs, which only rank choices that all fit.
_OFFLOAD_SLOWDOWN = {"none": 1.0, "optimizer": 1.05, "all": 1.1}
_MICROBATCH_OVERHEAD_TOKENS = 256
_SEQUENCES_THAT_BUSY_AN_ENGINE = 32


def best_plan(job: Job) -> Plan:
    """Choose the fastest plan that fits, or else the one that misses by least."""
    best, least, misses = None, math.inf, []
    for lean in _lean_choices(job):
        roomiest = replace(lean, recomputed_layers=0, kv_cache_bytes=job.hardware.device_bytes)
        if _slowdown(job, roomiest) >= least:
            continue
        if not (plan := plan_with(job, lean)).fits:
            misses.append(plan)
        elif (slowdown := _slowdown(job, spent := _spent(job, lean))) < least:
            best, least = spent, slowdown
    if best:
        return _with_keeps(job, best)
    return min(reversed(misses), key=lambda plan: plan.missing_bytes)


def can_fit(job: Job) -> bool:
    """Try the choices with the least on a device first. Only the host can fail them alone."""
    leanest = plan_with(job, _leanest(job, _offloads(job)[-1], _microbatch_sizes(job)[-1]))
    if leanest.fits or leanest.missing_device_bytes:
        return leanest.fits
    return any(plan_with(job, each).fits for each in _lean_choices(job))


def roomiest_choices(job: Job) -> ResolvedConfig:
    """Choose as if the trainers took no memory, for a time that the layout cannot beat by much."""
    lean = _leanest(job, "none", _microbatch_sizes(job)[0])
    choices = replace(lean, recomputed_layers=0, keeps=("logits",))
    if not (engine := job.engine):
        return choices
    left = int(_SHARE_FOR_AN_ENGINE * job.hardware.device_bytes) - engine.weight_bytes()
    return _with_cache(job, engine, choices, max(lean.kv_cache_bytes, left))


def _lean_choices(job: Job) -> Iterator[ResolvedConfig]:
    for offload in _offloads(job):
        for tokens in _microbatch_sizes(job):
            yield _leanest(job, offload, tokens)


def _offloads(job: Job) -> list[Offload]:
    if job.recipe.train.offload != "auto":
        return [job.recipe.train.offload]
    return ["none", "optimizer", "all"] if job.on_gpu else ["none"]


def _microbatch_sizes(job: Job) -> list[int]:
    if job.recipe.train.tokens_per_microbatch != "auto":
        return [job.recipe.train.tokens_per_microbatch]
    # A lower limit than what is never cut saves nothing.
    least, group = job.workload.least_tokens, job.workload.group_tokens
    most = max(least, (_GPU_TOKENS if job.on_gpu else _CPU_TOKENS) * _sequence_ranks(job))
    if not job.on_gpu and job.workload.shares_prompts and most < group <= 2 * most:
        most = group
    most = min(most, group * max(map(job.groups_per_rank, job.shapes)))
    halves = (most >> shift for shift in range(most.bit_length()))
    sizes = {most, min(group, most), least}
    return sorted(sizes | {n for n in halves if n >= max(least, _FEWEST_TOKENS)}, reverse=True)


def _leanest(job: Job, offload: Offload, tokens: int) -> ResolvedConfig:
    """Choose the least memory: every free layer recomputed, and the smallest cache."""
    layers, workload, engine = job.recipe.train.recomputed_layers, job.workload, job.engine
    chunk = min(max(tokens // 8, 256), 1024) if job.on_gpu else 64
    if "chunk_head" in job.recipe.run.savings_off:
        chunk = max(tokens, workload.least_tokens)
    choices = ResolvedConfig(
        device_type=job.hardware.kind,
        devices=job.hardware.count,
        policy_devices=job.policy_devices,
        dtype=job.dtype,
        engine=engine.name if engine else NO_ENGINE,
        max_tokens=job.max_tokens,
        tokens_per_microbatch=tokens,
        tokens_per_head_chunk=chunk,
        recomputed_layers=min(layers, _depth(job)) if isinstance(layers, int) else _depth(job),
        offload=offload,
        kv_cache_bytes=0,
        max_sequences=0,
        bucket_bytes=_bucket_bytes(job) if engine else 0,
        layout=job.arrangement.trainer,
        backend=job.trainer.name,
        generator_devices=job.arrangement.generator_devices,
        engine_tensor_parallel=job.arrangement.engine,
        least_kv_cache_bytes=engine.least_cache_bytes() if engine else 0,
        least_microbatch_tokens=workload.least_tokens if workload.from_data else 0,
    )
    return _with_cache(job, engine, choices, _first_cache(job, engine)) if engine else choices


def _spent(job: Job, choices: ResolvedConfig) -> ResolvedConfig:
    """Spend what memory is left: first on not recomputing layers, then on the cache."""
    if job.recipe.train.recomputed_layers == "auto":
        options = [replace(choices, recomputed_layers=n) for n in range(_depth(job) + 1)]
        choices = options[bisect.bisect(options, False, key=lambda c: plan_with(job, c).fits)]
    if (engine := job.engine) and job.recipe.rollout.kv_cache == "auto":
        most = _useful_cache(job, engine, _most_sequences(job, engine))
        if not job.on_gpu:
            most = max(choices.kv_cache_bytes, min(most, _MOST_CPU_CACHE_BYTES))
        if job.on_gpu and engine.has_paged_cache and job.arrangement.generator_devices:
            most = job.hardware.device_bytes  # Nothing else has a use for it.
        sizes = range(choices.kv_cache_bytes, most + 1, engine.block_bytes)
        sized = functools.partial(_with_cache, job, engine, choices)
        too_large = bisect.bisect(sizes, False, key=lambda n: not plan_with(job, sized(n)).fits)
        return sized(sizes[too_large - 1])
    return choices


def _with_keeps(job: Job, choices: ResolvedConfig) -> Plan:
    """Keep whatever else fits, unless the user has said what to offload or to recompute."""
    train, plan = job.recipe.train, plan_with(job, choices)
    trained = [trainer_memory(job, role, stage=0) for role in job.shapes if job.trains(role)]
    spends = train.recomputed_layers == "auto" and bool(trained)
    updates = train.updates_per_step * train.passes_per_step
    chunks = job.shapes["policy"].head > 0 and "chunk_head" not in job.recipe.run.savings_off
    useful: dict[Kept, bool] = {
        "optimizer": train.offload == "auto" and choices.offload != "none" and updates > 1,
        "gathered": spends and any(each.uses_fsdp for each in trained),
        "logits": spends and chunks,
    }
    for name in (name for name in useful if useful[name]):
        fuller = plan_with(job, replace(choices, keeps=(*plan.choices.keeps, name)))
        plan = fuller if fuller.fits else plan
    return plan


def _slowdown(job: Job, choices: ResolvedConfig) -> float:
    tokens = choices.tokens_per_microbatch
    computed = sum(job.workload.pieces_of_group(tokens))
    training = computed / job.workload.group_tokens * (1 + _MICROBATCH_OVERHEAD_TOKENS / tokens)
    training *= 1 + choices.recomputed_layers / _depth(job) / 3  # One more pass out of three.
    stages = job.arrangement.trainer.pipeline  # They idle at each end of an update.
    training *= 1 + (stages - 1) * tokens / (computed * job.groups_per_rank("policy"))
    generation = 0.0
    if engine := job.engine:
        busy = min(_most_sequences(job, engine), _SEQUENCES_THAT_BUSY_AN_ENGINE)
        generation = max(1, _useful_cache(job, engine, busy) / choices.kv_cache_bytes)
    return (training + generation) * _OFFLOAD_SLOWDOWN[choices.offload]


def _depth(job: Job) -> int:
    """Count the layers of a pipeline stage, which is as many as can be recomputed."""
    return max(
        len(job.layout_of(role).layers_of(0, shape.layers))
        for role, shape in job.shapes.items()
        if role in TRAINED_ROLES
    )


def _sequence_ranks(job: Job) -> int:
    return min(job.layout_of(role).sequence for role in job.shapes)


def _first_cache(job: Job, engine: EngineDescription) -> int:
    """Return the cache that the recipe gives, or else the smallest."""
    given, least = job.recipe.rollout.kv_cache, engine.least_cache_bytes()
    if given == "auto":
        return least
    if given < least:
        raise InputError(
            f"rollout.kv_cache={given.human_readable()} cannot hold one sequence of "
            f"{engine.max_tokens} tokens. Use {ceil_div(least, MIB)}MiB or more, or auto."
        )
    return int(given)


def _with_cache(
    job: Job, engine: EngineDescription, choices: ResolvedConfig, cache_bytes: int
) -> ResolvedConfig:
    return replace(
        choices,
        kv_cache_bytes=cache_bytes,
        max_sequences=engine.sequences_in(cache_bytes, _most_sequences(job, engine)),
        batched_tokens=engine.batched_tokens(cache_bytes),
    )


def _most_sequences(job: Job, engine: EngineDescription) -> int:
    """Count the responses that one replica has reason to decode at once."""
    rollout = job.recipe.rollout
    if job.workload.from_data:
        if rollout.max_concurrent == "auto":
            return engine.max_sequences(_SEQUENCES_FOR_EVALUATION_ALONE[job.hardware.kind])
        return engine.max_sequences(ceil_div(rollout.max_concurrent, job.engine_replicas))
    groups = rollout.prompts_per_step
    if rollout.max_concurrent != "auto":  # Generation may then decode several steps' at once.
        ahead = groups * (1 + rollout.max_staleness)
        groups = min(ahead, rollout.max_concurrent // rollout.group_size)
    in_step = ceil_div(groups, job.engine_replicas) * rollout.group_size
    return engine.max_sequences(max(in_step, _SEQUENCES_FOR_EVALUATION * _evaluates(job)))


def _useful_cache(job: Job, engine: EngineDescription, sequences: int) -> int:
    """Count the cache that so many sequences fill if all run to their limit."""
    workload = job.workload
    # The prompt's last token is always computed again, so it is not shared.
    shared = job.prompt_tokens - 1 if workload.shares_prompts else 0

    def filled(group_size: int, tokens: int) -> int:
        return engine.filled_bytes(sequences, ceil_div(sequences, group_size), shared, tokens)

    most = 0 if workload.from_data else filled(workload.group_size, workload.row_tokens)
    if _evaluates(job):
        most = max(most, filled(job.recipe.eval.samples, job.sampled_tokens))
    return max(engine.least_cache_bytes(), most)


def _evaluates(job: Job) -> bool:
    return bool(job.recipe.data.eval or job.recipe.data.eval_fraction)


def _bucket_bytes(job: Job) -> int:
    given = job.recipe.rollout.bucket_size
    size = _BUCKET_BYTES[job.hardware.kind] if given == "auto" else int(given)
    size = min(size, job.shapes["policy"].parameters * job.itemsize)
    return whole_pages(size)


def with_less_memory(
    choices: ResolvedConfig, role: str, layers: int, resharding: bool = False
) -> tuple[ResolvedConfig, str]:
    """Choose anew after `role` ran out, and name the settings that would have the same effect."""
    if resharding:
        size = whole_pages(choices.bucket_bytes // 4)
        choices = replace(choices, bucket_bytes=size)
        if choices.generator_devices and role != "policy":  # Its cache stays through an update.
            choices, said = with_less_memory(choices, "generator", layers)
        else:
            choices, said = replace(choices, offload="all"), "train.offload=all"
        return choices, f"rollout.bucket_size={size // 1024}KiB, {said}"
    if role == "generator":  # The trainer has freed its activations by then.
        half = max(choices.least_kv_cache_bytes, choices.kv_cache_bytes // 2)
        fewer = max(1, choices.max_sequences // 2)
        smaller = replace(choices, kv_cache_bytes=half, max_sequences=fewer, batched_tokens=None)
        said = f"rollout.kv_cache={-(-half // MIB)}MiB and {fewer} sequences at a time"
        if choices.generator_devices:
            return smaller, said
        return replace(smaller, offload="all"), f"train.offload=all, {said}"
    least = choices.least_microbatch_tokens or choices.max_tokens
    if choices.tokens_per_microbatch > least:
        tokens = max(least, choices.tokens_per_microbatch // 2)
        said = f"train.tokens_per_microbatch={tokens}"
        if choices.keeps:
            said += f", train.recomputed_layers={choices.recomputed_layers}"
        if "optimizer" in choices.keeps:
            said += f", train.offload={choices.offload}"
        return replace(choices, tokens_per_microbatch=tokens, keeps=()), said
    leanest = replace(choices, recomputed_layers=layers, offload="all", keeps=())
    return leanest, "train.recomputed_layers=all and train.offload=all"
