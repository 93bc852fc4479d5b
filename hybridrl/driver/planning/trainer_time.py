"""The work of one model on its busiest trainer rank: passes, collectives and optimizer steps."""

import math
from typing import NamedTuple

from hybridrl.core.layout import MICROBATCHES_PER_STAGE
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.core.units import FLOAT32
from hybridrl.driver.planning.job import Job
from hybridrl.driver.planning.lengths import Lengths
from hybridrl.driver.planning.links import all_to_all, ring
from hybridrl.driver.planning.work import KINDS, Amounts, Work, activations_of, add_to, timed

_SHARE_NEVER_HIDDEN = 0.3
"""Of FSDP's traffic, since its kernels take a part of the GPU from the layers beside them."""
_UNEVEN_ROUTING = 1.2
"""The tokens at the fullest expert rank, over the mean."""
_ROWS_IN_A_TILE = 128
_LAUNCHES = ("layers", "recurrent layers", "visited experts")


class _RankWork(NamedTuple):
    """What one data-parallel rank gets of a pass."""

    rows: float
    tokens: float
    scored: float
    context: float
    microbatches: int


def scoring(job: Job, choices: ResolvedConfig, role: str, lengths: Lengths, groups: float) -> Work:
    """Count a forward pass over so many groups."""
    return _pass(job, choices, role, _share(job, choices, role, lengths, groups), False)


def update(job: Job, choices: ResolvedConfig, role: str, lengths: Lengths, groups: float) -> Work:
    """Count a forward and a backward pass over so many groups, and the optimizer's step."""
    work = _pass(job, choices, role, _share(job, choices, role, lengths, groups), True)
    layout, trained = job.layout_of(role), _trained(job, role) / job.layout_of(role).pipeline
    ranks = job.ranks_of(role) // (layout.replicas * layout.pipeline)
    copies = 10 if job.recipe.train.optimizer == "adamw" else 5
    amounts: Amounts = {"optimizer": copies * FLOAT32 * trained / ranks, "steps": 1}
    tensors, stride = 10 * job.shapes[role].layers / layout.pipeline, ranks * layout.pipeline
    summed = 2 * FLOAT32 * trained / ranks
    add_to(amounts, ring(summed, layout.replicas, stride, job.node_devices, tensors))
    if job.trainer_of(role).holds_whole_layers:  # One reduction and one gather for each update.
        add_to(amounts, _sharded_traffic(job, role, FLOAT32 + job.itemsize, 2))
    return work.add(timed(amounts, job.rates, job.trainer_costs(role)))


def offloading(job: Job, choices: ResolvedConfig, role: str, updates: int) -> Work:
    """Count the copies to and from the host around so many updates, or around a forward pass."""
    if choices.offload == "none" or not job.on_gpu:
        return Work()
    ranks = job.ranks_of(role) / job.layout_of(role).replicas
    trained = _trained(job, role) if job.trains(role) else 0
    weights = FLOAT32 * trained + job.itemsize * max(0, job.shapes[role].parameters - trained)
    moved = (weights + FLOAT32 * trained * bool(updates)) * (choices.offload == "all")
    if job.recipe.train.optimizer == "adamw":
        moved += (
            4 * FLOAT32 * trained * (min(1, updates) if "optimizer" in choices.keeps else updates)
        )
    return timed({"host": moved / ranks}, job.rates, {})


def _trained(job: Job, role: str) -> int:
    shape = job.shapes[role]
    return shape.adapters or shape.parameters - shape.tower.frozen


def _share(
    job: Job, choices: ResolvedConfig, role: str, lengths: Lengths, groups: float
) -> _RankWork:
    layout, size, limit = (
        job.layout_of(role),
        job.workload.group_size,
        choices.tokens_per_microbatch,
    )
    sets, packs = layout.data(job.ranks_of(role)), job.shapes[role].packs
    rows = math.ceil(groups * size / sets)
    response = lengths.mean if packs else lengths.longest_of(size)
    # The rank with the longest response has at least that one.
    scored = max(rows * response, lengths.longest_of(groups * size))
    prompts: float = rows
    if packs and job.workload.shares_prompts:  # Each piece of a cut group repeats its prompt.
        together = size if job.workload.from_data else (limit - lengths.prompt) // response
        prompts = max(1, rows / size * math.ceil(size / max(1, together)))
    tokens = prompts * lengths.prompt + scored
    context = (prompts * lengths.prompt**2 / 2 + scored * lengths.context) / tokens
    microbatches = max(min(rows, math.ceil(tokens / limit)), layout.pipeline)
    return _RankWork(rows, tokens, scored, context, microbatches)


def _pass(job: Job, choices: ResolvedConfig, role: str, share: _RankWork, backward: bool) -> Work:
    costs, stages = job.trainer_costs(role), job.layout_of(role).pipeline
    shape, whole_layers = job.shapes[role], job.trainer_of(role).holds_whole_layers
    recomputed = min(1, choices.recomputed_layers * stages / shape.layers) * backward
    work = timed(_computed(job, choices, role, share, backward, recomputed), job.rates, costs)
    if job.on_gpu:  # Python launches a layer's kernels while the GPU runs earlier ones.
        busy = sum(work.seconds.get(x, 0) for x in (*KINDS["flops"], *KINDS["bytes_read"]))
        work.hide_behind(busy, _LAUNCHES)
    if not whole_layers:
        is_kept = "gathered" in choices.keeps and job.trains(role)
        gathers = 1 if is_kept else share.microbatches * (1 + backward)
        reductions = share.microbatches * backward * _trained(job, role) / shape.parameters
        size, calls = job.itemsize * gathers + FLOAT32 * reductions, gathers + reductions
        traffic = timed(_sharded_traffic(job, role, size, calls), job.rates, costs)
        if job.on_gpu:
            traffic.hide_behind(work.total_s, tuple(traffic.seconds), _SHARE_NEVER_HIDDEN)
        work.add(traffic)
    passes = 1 + backward + recomputed
    work.add(timed(_exchanged(job, role, share, passes), job.rates, costs))
    if stages > 1:  # Stages idle at both ends of each round, and for longer if rows are too few.
        rounds = math.ceil(share.microbatches / (MICROBATCHES_PER_STAGE * stages))
        filled = min(share.microbatches, share.rows)
        work.seconds["bubbles"] = work.total_s * rounds * (stages - 1) / filled
    return work


def _computed(
    job: Job,
    choices: ResolvedConfig,
    role: str,
    share: _RankWork,
    backward: bool,
    recomputed: float,
) -> Amounts:
    """Count the last stage, which has the head."""
    shape, layers, layout = job.shapes[role], job.layers[role], job.layout_of(role)
    whole_layers = job.trainer_of(role).holds_whole_layers
    stage = math.ceil(shape.layers / layout.pipeline) / shape.layers
    tokens = stage * share.tokens / layout.sequence
    # A frozen matrix needs no gradient of its own.
    products = 1 + backward * (1 if shape.adapters else 2)
    amounts = add_to({}, layers.flops(tokens / layout.tensor, share.context), products + recomputed)
    amounts["attention"] *= (1 + 2.5 * backward + recomputed) / (products + recomputed)
    amounts["experts"] *= _UNEVEN_ROUTING if layout.expert > 1 else 1
    if job.on_gpu and layers.experts:  # Each expert's last tile of rows is partly empty.
        rows = tokens / stage / layout.tensor / share.microbatches * layers.visited * layout.expert
        amounts["experts"] *= 1 + _ROWS_IN_A_TILE / 2 / max(1, rows)
    scored = share.scored / (layout.sequence * layout.tensor) * bool(shape.head)
    logits = 1 + (backward and "logits" not in choices.keeps)
    passes = 1 + 2 * backward + recomputed
    moved = activations_of(shape, layout.tensor, whole_layers) * (1.5 if shape.adapters else 1)
    own = stage * (layers.dense / layout.tensor + layers.experts / layout.expert) + shape.head
    is_sharded = job.ranks_of(role) > layout.pipeline * layout.replicas and not whole_layers
    copied = (2 * job.itemsize * ("gathered" not in choices.keeps) + FLOAT32) * is_sharded
    added = (job.itemsize + 2 * FLOAT32 + copied) * (backward and not shape.adapters)
    calls = share.microbatches * stage * passes
    return amounts | {
        "head": 2 * scored * shape.head * (products + logits - 1),
        "logits": scored * shape.vocabulary * (job.itemsize + FLOAT32) * (logits + backward),
        "activations": tokens * moved * job.itemsize * passes,
        "weights": share.microbatches * own * (job.itemsize * (products + recomputed) + added),
        "layers": calls * (shape.layers * (2 if shape.adapters else 1) + layers.expert_layers),
        "recurrent layers": calls * layers.recurrent_layers,
        "visited experts": calls * layers.expert_layers * shape.experts / layout.expert,
        "passes": share.microbatches,
        "sequences": share.rows,
    }


def _sharded_traffic(job: Job, role: str, bytes_a_weight: float, calls: float) -> Amounts:
    """Count what the ranks that shard a stage send, to gather weights or reduce gradients."""
    shape, layers, layout = job.shapes[role], job.layers[role], job.layout_of(role)
    ranks, node = job.ranks_of(role) // (layout.replicas * layout.pipeline), job.node_devices
    size, calls = bytes_a_weight / layout.pipeline, calls * shape.layers / layout.pipeline
    amounts = ring(bytes_a_weight * shape.root / min(2, layout.pipeline), ranks, 1, node)
    for weights, parts in ((layers.dense, layout.tensor), (layers.experts, layout.expert)):
        if weights:
            add_to(amounts, ring(size * weights / parts, ranks // parts, parts, node, calls))
    return amounts


def _exchanged(job: Job, role: str, share: _RankWork, passes: float) -> Amounts:
    """Count the activations that travel, for which the layers wait."""
    shape, layers, layout = job.shapes[role], job.layers[role], job.layout_of(role)
    node, depth = job.node_devices, passes * shape.layers / layout.pipeline
    size, calls = job.itemsize * share.tokens / layout.sequence, depth * share.microbatches
    amounts = ring(4 * depth * size * shape.width, layout.tensor, 1, node, 2 * calls)
    heads = 2 * depth * size * (shape.query_width + shape.kv_width) / layout.tensor
    add_to(amounts, all_to_all(heads, layout.sequence, layout.tensor, node, 4 * calls))
    routed = 2 * depth * size * shape.routed_width / layout.tensor * _UNEVEN_ROUTING
    ranks = layout.expert if layers.experts else 1
    add_to(
        amounts, all_to_all(routed, ranks, 1, node, 3 * calls), layers.expert_layers / shape.layers
    )
    if layout.pipeline > 1:
        link = "node" if job.ranks_of(role) // layout.replicas <= node else "network"
        add_to(amounts, {link: min(2, passes) * size * shape.width})
    return amounts
