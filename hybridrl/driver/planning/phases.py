"""A step, phase by phase, on each device: what given choices come to."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple

from hybridrl.backends.weight_sync.protocol import BUCKETS
from hybridrl.core.config.recipe import roles_of
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.core.units import FLOAT32, GIB, MIB
from hybridrl.driver.planning.job import TRAINED_ROLES, Job
from hybridrl.driver.planning.plan import Placement, Plan, Usage
from hybridrl.driver.planning.trainer_memory import hardest_microbatches, trainer_memory

# None of these has been measured on a GPU.
_CUDA_CONTEXT_BYTES = 512 * MIB
_NCCL_BYTES = GIB
_FRAGMENTATION_SHARE = 0.05

# Python, PyTorch and transformers, before any tensor.
_PROCESS_BYTES = 384 * MIB
# A token's arrays and text, with the fields that roles add, and its part of a logged line.
_STORED_TOKEN_BYTES, _LOGGED_TOKEN_BYTES = 32, 40


def plan_with(job: Job, choices: ResolvedConfig) -> Plan:
    placements = tuple(_placements(job, choices))
    trained = [trainer_memory(job, role) for role in job.shapes if job.trains(role)]
    checkpoint = sum(FLOAT32 * m.trained_parameters * (3 if m.adamw else 1) for m in trained)
    saving, policy = job.recipe.checkpoint, job.shapes["policy"]
    generators = sum(len(each.devices) for each in placements if "generator" in each.roles)
    return Plan(
        choices=choices,
        hardware=job.hardware,
        hypothetical=job.hypothetical,
        placements=placements,
        host={
            "checkpoint staging": checkpoint,
            "object store": _object_store_bytes(job),
            "offloaded": _offloaded(job, choices),
            "processes": _PROCESS_BYTES * (1 + choices.devices + generators),
        },
        checkpoint_bytes=checkpoint,
        checkpoints_on_disk=saving.keep + 1 + bool(saving.best),
        export_bytes=policy.parameters * policy.stored_itemsize,
        engine_replicas=job.engine_replicas,
        devices_per_replica=job.recipe.rollout.tensor_parallel,
        notes=job.notes,
    )


def _object_store_bytes(job: Job) -> int:
    """Count the episodes in flight, the trainers' two latest batches, and one rollout log."""
    rollout, policy = job.recipe.rollout, job.shapes["policy"]
    tokens = rollout.prompts_per_step * rollout.group_size * job.trajectory_tokens
    experts = policy.layers * policy.routed_width // policy.width
    routes = experts * (1 + (policy.experts > 256)) * job.recipe.train.routing_replay
    return tokens * (
        (rollout.max_staleness + 3) * (_STORED_TOKEN_BYTES + routes) + _LOGGED_TOKEN_BYTES
    )


def _placements(job: Job, choices: ResolvedConfig) -> Iterator[Placement]:
    own = roles_of(job.recipe)
    shared = ["policy", *(role for role, devices in own.items() if not devices)]
    rollout, end = job.recipe.rollout, job.policy_devices
    generating = 0 if rollout.replay or rollout.devices else end - end % rollout.tensor_parallel
    if generating:
        yield _placement(job, choices, range(generating), shared, generates=True)
    if generating < end:
        yield _placement(job, choices, range(generating, end), shared)
    for role, devices in own.items():
        if devices:
            yield _placement(job, choices, range(end, end + devices), [role])
            end += devices
    if rollout.devices:
        yield _dedicated(job, choices, range(end, end + rollout.devices))


def _dedicated(job: Job, choices: ResolvedConfig, devices: range) -> Placement:
    """Plan dedicated generators. They never sleep, so their cache stays through weight sync."""
    engine = Usage(engine=job.engine.weight_bytes(), kv_cache=choices.kv_cache_bytes)
    relay = Usage(buckets=BUCKETS * choices.bucket_bytes)
    phases = {
        "reshard": engine.plus(relay, _loading(job, choices)),
        "generate": engine.plus(relay, _decoding(job, choices)),
    }
    return Placement(
        devices, ("generator",), phases, _reserves(job, choices, _NCCL_BYTES, generates=True)
    )


def _placement(
    job: Job, choices: ResolvedConfig, devices: range, roles: Sequence[str], generates: bool = False
) -> Placement:
    """Plan each phase for the pipeline's fullest stage, which is the first or the last."""
    layout, extra = job.layout_of(roles[0]), job.extra_bytes if "policy" in roles else {}
    stages = [_phases(job, choices, roles, each, generates) for each in {0, layout.pipeline - 1}]
    phases = {name: max((each[name] for each in stages), key=sum) for name in stages[0]}
    # Each direction of a layout has communicators of its own, as has the link to the generators.
    further = sum(size > 1 for size in astuple(layout)) + _sends_afar(job, roles)
    nccl = _NCCL_BYTES * (job.ranks_of(roles[0]) > 1) + further * _NCCL_BYTES // 2
    names = (*roles, *extra, *["generator"] * generates)
    return Placement(devices, names, phases, _reserves(job, choices, nccl, generates))


def _sends_afar(job: Job, roles: Sequence[str]) -> bool:
    return "policy" in roles and job.recipe.rollout.devices > 0


def _phases(
    job: Job, choices: ResolvedConfig, roles: Sequence[str], stage: int, generates: bool
) -> dict[str, Usage]:
    memories = {role: trainer_memory(job, role, stage, choices.keeps) for role in roles}
    extra = job.extra_bytes if "policy" in roles else {}
    engine = Usage(engine=job.engine.weight_bytes())
    cache = Usage(kv_cache=choices.kv_cache_bytes)

    def resident(active: str | None = None, stepping: bool = False) -> Usage:
        usage = Usage(own_roles=sum(extra.values()))
        for role, memory in memories.items():
            if choices.offload != "all" or role == active:
                usage = usage.plus(Usage(weights=memory.weights))
            if choices.offload == "none" or (role == active and stepping):
                usage = usage.plus(Usage(optimizer=memory.moments))
        if generates and not job.on_gpu:  # Nothing sleeps on a CPU.
            return usage.plus(engine, cache if job.engine.has_paged_cache else Usage())
        return usage

    phases = {}
    if generates or _sends_afar(job, roles):
        sending, policy = _sending(job, choices.bucket_bytes), memories["policy"]
        if choices.offload == "all":  # Each shard comes back for a moment.
            largest = policy.shape.largest_tensor // policy.ranks
            sending = sending._replace(
                weights=largest * (FLOAT32 if policy.trains_all else job.itemsize)
            )
        phases["reshard"] = resident().plus(sending)
    if generates:
        resharding = phases["reshard"].plus(_loading(job, choices))
        decoding = resident().plus(_decoding(job, choices))
        phases["reshard"] = resharding._replace(engine=engine.engine)
        phases["generate"] = decoding._replace(engine=engine.engine, kv_cache=cache.kv_cache)
    limits = choices.tokens_per_microbatch, choices.tokens_per_head_chunk
    for role in ("reference", "reward_model", "critic"):
        if role in roles:
            usages = map(memories[role].scoring, hardest_microbatches(job, role, *limits))
            phases[f"{role} scores"] = resident(role).plus(max(usages, key=sum))
    for role in TRAINED_ROLES:
        if role in roles and job.trains(role):
            memory, batches = memories[role], hardest_microbatches(job, role, *limits)
            backward = [memory.backward(each, choices.recomputed_layers) for each in batches]
            held = resident(role, stepping="optimizer" in choices.keeps)
            phases[f"{role} backward"] = held.plus(max(backward, key=sum))
            phases[f"{role} step"] = resident(role, True).plus(Usage(gradients=memory.gradients))
    return phases


def _decoding(job: Job, choices: ResolvedConfig) -> Usage:
    return Usage(activations=job.engine.step_bytes(choices.max_sequences, choices.batched_tokens))


def _loading(job: Job, choices: ResolvedConfig) -> Usage:
    """Count what weight sync adds to the engine, which copies a bucket out before it loads any."""
    stack = choices.bucket_bytes * bool(job.shapes["policy"].experts)
    return Usage(gathered=job.engine.loading_bytes() + choices.bucket_bytes + stack)


def _sending(job: Job, bucket_bytes: int) -> Usage:
    """Count what weight sync adds to the trainer's weights."""
    shape = job.shapes["policy"]
    copies = job.policy_devices > 1 or (job.itemsize < FLOAT32 and not shape.adapters)
    held = shape.largest_transfer * job.itemsize if copies else 0
    if shape.adapters:  # Merged in float32, and a layer's largest matrix is under a third of it.
        held = max(held, (2 * FLOAT32 + job.itemsize) * shape.block // 3)
    ranks = job.recipe.rollout.tensor_parallel
    sliced = shape.largest_transfer * job.itemsize // ranks if ranks > 1 else 0
    held += max(sliced, bucket_bytes * bool(shape.experts))  # A slice, or a stack of experts.
    buckets = 1 if job.recipe.rollout.devices else BUCKETS  # A broadcast takes one at a time.
    return Usage(gathered=held, buckets=buckets * bucket_bytes)


def _reserves(
    job: Job, choices: ResolvedConfig, nccl_bytes: int, generates: bool
) -> dict[str, int]:
    """List a GPU's memory that is not tensors. `nccl_bytes` is the trainer's or the relay's."""
    if not job.on_gpu:
        return {}
    rollout = job.recipe.rollout
    return {
        "CUDA contexts": _CUDA_CONTEXT_BYTES * (1 + generates),
        "NCCL": nccl_bytes + _NCCL_BYTES * (generates and rollout.tensor_parallel > 1),
        "CUDA graphs": job.engine.cuda_graph_bytes(choices.max_sequences) * generates,
        "fragmentation": int(_FRAGMENTATION_SHARE * job.hardware.device_bytes),
    }


def _offloaded(job: Job, choices: ResolvedConfig) -> int:
    """Count the host's copies of offloaded state, which stay allocated between uses."""
    if choices.offload == "none":
        return 0
    copies = [(job.layout_of(role).replicas, trainer_memory(job, role)) for role in job.shapes]
    return sum(n * (m.moments + m.weights * (choices.offload == "all")) for n, m in copies)
