"""A step, phase by phase, on each device: what given choices come to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hybridrl.backends.description import EngineDescription
from hybridrl.backends.weight_sync.protocol import BUCKETS
from hybridrl.core.layout import ParallelDims
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.core.units import FLOAT32, GIB, MIB
from hybridrl.driver.planning.job import TRAINED_ROLES, Job
from hybridrl.driver.planning.plan import Placement, Plan, Usage
from hybridrl.driver.planning.trainer_memory import (
    Microbatch,
    hardest_microbatches,
    top_k_bytes,
    trainer_memory,
)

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
        checkpoints_on_disk=saving.most_on_disk(job.steps),
        export_bytes=policy.parameters * policy.stored_itemsize,
        engine_replicas=job.engine_replicas,
        notes=job.notes,
    )


def _object_store_bytes(job: Job) -> int:
    """Count the episodes in flight, the trainers' two latest batches, and one rollout log."""
    workload, policy = job.workload, job.shapes["policy"]
    tokens = workload.groups * workload.group_size * workload.row_tokens
    experts = policy.layers * policy.routed_width // policy.width
    replays = job.recipe.train.routing_replay and not workload.from_data
    routes = experts * (1 + (policy.experts > 256)) * replays
    episodes = (job.recipe.rollout.max_staleness + 3) * (_STORED_TOKEN_BYTES + routes)
    # A teacher scores no episode in flight, but has its own copy of the latest batch's scores.
    return tokens * (episodes + 3 * top_k_bytes(job) + _LOGGED_TOKEN_BYTES)


def _placements(job: Job, choices: ResolvedConfig) -> Iterator[Placement]:
    own, (_, size, dedicated) = job.own_devices, job.arrangement
    shared = [role for role in job.shapes if not own.get(role)]
    rollout, end, engine = job.recipe.rollout, job.policy_devices, job.engine
    is_colocated = engine and not (rollout.replay or dedicated)
    generating = end - end % size if is_colocated else 0
    if generating:
        yield _placement(job, choices, range(generating), shared, engine)
    if generating < end:
        yield _placement(job, choices, range(generating, end), shared)
    for role, devices in own.items():
        if devices:
            yield _placement(job, choices, range(end, end + devices), [role])
            end += devices
    if engine and dedicated:
        yield _dedicated(job, choices, range(end, end + dedicated), engine)


def _dedicated(
    job: Job, choices: ResolvedConfig, devices: range, engine: EngineDescription
) -> Placement:
    """Plan dedicated generators. They never sleep, so their cache stays through weight sync."""
    awake = Usage(engine=engine.weight_bytes(), kv_cache=choices.kv_cache_bytes)
    relay = Usage(buckets=BUCKETS * choices.bucket_bytes)
    phases = {
        "reshard": awake.plus(relay, _loading(engine, choices)),
        "generate": awake.plus(relay, _decoding(engine, choices)),
    }
    return Placement(devices, ("generator",), phases, _reserves(job, choices, _NCCL_BYTES, engine))


def _placement(
    job: Job,
    choices: ResolvedConfig,
    devices: range,
    roles: Sequence[str],
    engine: EngineDescription | None = None,
) -> Placement:
    """Plan each phase for the pipeline's fullest stage, which is the first or the last.

    `engine` is the one that generates on these same devices, if any does.
    """
    layout, extra = job.layout_of(roles[0]), job.extra_bytes if "policy" in roles else {}
    stages = [_phases(job, choices, roles, each, engine) for each in {0, layout.pipeline - 1}]
    phases = {name: max((each[name] for each in stages), key=sum) for name in stages[0]}
    # Each direction of a layout has communicators of its own, as has the link to the generators.
    further = sum(size > 1 for size in vars(layout).values()) + _sends_afar(job, roles)
    nccl = _NCCL_BYTES * (job.ranks_of(roles[0]) > 1) + further * _NCCL_BYTES // 2
    names = (*roles, *extra, *["generator"] * bool(engine))
    own = None if "policy" in roles or layout == ParallelDims() else layout
    return Placement(devices, names, phases, _reserves(job, choices, nccl, engine), own)


def _sends_afar(job: Job, roles: Sequence[str]) -> bool:
    return "policy" in roles and job.arrangement.generator_devices > 0


def _phases(
    job: Job,
    choices: ResolvedConfig,
    roles: Sequence[str],
    stage: int,
    engine: EngineDescription | None,
) -> dict[str, Usage]:
    memories = {role: trainer_memory(job, role, stage, choices.keeps) for role in roles}
    extra = job.extra_bytes if "policy" in roles else {}
    copy = Usage(engine=engine.weight_bytes() if engine else 0)
    cache = Usage(kv_cache=choices.kv_cache_bytes)

    def resident(active: str | None = None, stepping: bool = False) -> Usage:
        usage = Usage(own_roles=sum(extra.values()))
        for role, memory in memories.items():
            if choices.offload != "all" or role == active:
                usage = usage.plus(Usage(weights=memory.weights))
            if choices.offload == "none" or (role == active and stepping):
                usage = usage.plus(Usage(optimizer=memory.moments))
        if engine and not job.on_gpu:  # Nothing sleeps on a CPU.
            return usage.plus(copy, cache if engine.has_paged_cache else Usage())
        return usage

    phases = {}
    if engine or _sends_afar(job, roles):
        sending, policy = _sending(job, choices.bucket_bytes), memories["policy"]
        if choices.offload == "all":  # Each shard comes back for a moment.
            largest = policy.shape.largest_tensor // policy.ranks
            sending = sending._replace(
                weights=largest * (FLOAT32 if policy.trains_all else job.itemsize)
            )
        phases["reshard"] = resident().plus(sending)
    if engine:
        resharding = phases["reshard"].plus(_loading(engine, choices))
        decoding = resident().plus(_decoding(engine, choices))
        phases["reshard"] = resharding._replace(engine=copy.engine)
        phases["generate"] = decoding._replace(engine=copy.engine, kv_cache=cache.kv_cache)
    # A policy that is trained scores held-out rows too, but that takes less than a backward pass.
    held_out = ["policy"] if job.frozen and job.workload.from_data else []
    for role in ("reference", "reward_model", "teacher", "critic", *held_out):
        if role in roles:
            usages = map(memories[role].scoring, _microbatches(job, choices, role))
            phases[f"{role} scores"] = resident(role).plus(max(usages, key=sum))
    for role in TRAINED_ROLES:
        if role in roles and job.trains(role):
            memory, batches = memories[role], _microbatches(job, choices, role)
            backward = [memory.backward(each, choices.recomputed_layers) for each in batches]
            held = resident(role, stepping="optimizer" in choices.keeps)
            phases[f"{role} backward"] = held.plus(max(backward, key=sum))
            phases[f"{role} step"] = resident(role, True).plus(Usage(gradients=memory.gradients))
    return phases


def _microbatches(job: Job, choices: ResolvedConfig, role: str) -> list[Microbatch]:
    if role == "teacher":  # It scores an evaluation's responses too, which may be longer.
        longest = job.sampled_tokens - job.prompt_tokens
        job = replace(job, workload=replace(job.workload, response_tokens=longest))
    limits = choices.tokens_per_microbatch, choices.tokens_per_head_chunk
    return hardest_microbatches(job, role, *limits)


def _decoding(engine: EngineDescription, choices: ResolvedConfig) -> Usage:
    return Usage(activations=engine.step_bytes(choices.max_sequences, choices.batched_tokens))


def _loading(engine: EngineDescription, choices: ResolvedConfig) -> Usage:
    """Count what weight sync adds to the engine, which copies a bucket out before it loads any."""
    stack = choices.bucket_bytes * bool(engine.shape.experts)
    return Usage(gathered=engine.loading_bytes() + choices.bucket_bytes + stack)


def _sending(job: Job, bucket_bytes: int) -> Usage:
    """Count what weight sync adds to the trainer's weights."""
    shape = job.shapes["policy"]
    copies = job.policy_devices > 1 or (job.itemsize < FLOAT32 and not shape.adapters)
    copies |= job.trainer.holds_whole_layers  # Its tensors are laid out otherwise.
    held = shape.largest_transfer * job.itemsize if copies else 0
    if shape.adapters:  # Merged in float32, and a layer's largest matrix is under a third of it.
        held = max(held, (2 * FLOAT32 + job.itemsize) * shape.block // 3)
    ranks = job.arrangement.engine
    sliced = shape.largest_transfer * job.itemsize // ranks if ranks > 1 else 0
    held += max(sliced, bucket_bytes * bool(shape.experts))  # A slice, or a stack of experts.
    # A broadcast takes one bucket at a time.
    buckets = 1 if job.arrangement.generator_devices else BUCKETS
    return Usage(gathered=held, buckets=buckets * bucket_bytes)


def _reserves(
    job: Job, choices: ResolvedConfig, nccl_bytes: int, engine: EngineDescription | None
) -> dict[str, int]:
    """List a GPU's memory that is not tensors. `nccl_bytes` is the trainer's or the relay's."""
    if not job.on_gpu:
        return {}
    graphs = {"CUDA graphs": engine.cuda_graph_bytes(choices.max_sequences) if engine else 0}
    return {
        "CUDA contexts": _CUDA_CONTEXT_BYTES * (1 + bool(engine)),
        "NCCL": nccl_bytes + _NCCL_BYTES * bool(engine and engine.tensor_parallel > 1),
        **(graphs if job.engine else {}),
        "fragmentation": int(_FRAGMENTATION_SHARE * job.hardware.device_bytes),
    }


def _offloaded(job: Job, choices: ResolvedConfig) -> int:
    """Count the host's copies of offloaded state, which stay allocated between uses."""
    if choices.offload == "none":
        return 0
    copies = [(job.layout_of(role).replicas, trainer_memory(job, role)) for role in job.shapes]
    return sum(n * (m.moments + m.weights * (choices.offload == "all")) for n, m in copies)
