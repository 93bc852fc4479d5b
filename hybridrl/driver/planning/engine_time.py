"""The work of one device of an engine: taking the weights, prefilling and decoding."""

import math

from hybridrl.backends.description import EngineDescription
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.core.units import FLOAT32
from hybridrl.driver.planning.job import Job
from hybridrl.driver.planning.lengths import Lengths
from hybridrl.driver.planning.links import ring
from hybridrl.driver.planning.work import Amounts, Work, activations_of, add_to, timed

_STRETCHES = 12
_PREFILL_TOKENS = 2048
_COPIES_OF_LOGITS = 6


def generation(
    job: Job, choices: ResolvedConfig, engine: EngineDescription, lengths: Lengths
) -> Work:
    """Count a step's sampling on one replica.

    Responses thin out as they end, and the cache holds fewer of them as they grow. So the positions
    are cut into stretches, each with its own batch. Without staleness, the step waits for the
    longest response. With it, new responses take the room of those that end.
    """
    rollout, size = job.recipe.rollout, job.workload.group_size
    groups = math.ceil(job.workload.groups / job.engine_replicas)
    in_a_step, responses = job.workload.groups * size, groups * size * lengths.drawn
    usual, longest = lengths.longest_usual_of(in_a_step), lengths.longest_of(in_a_step)
    spans = [((n + 0.5) * usual / _STRETCHES, usual / _STRETCHES) for n in range(_STRETCHES)]
    if longest > usual:
        spans.append(((usual + lengths.limit) / 2, longest - usual))
    stretches = []
    for middle, length in spans:
        alive = responses * lengths.share_beyond(middle)
        room = min(choices.max_sequences, _held(job, choices, engine, lengths, middle))
        stretches.append((lengths.prompt + middle, alive * length, alive / room * length))
    if rollout.max_staleness:
        full = sum(passes for _, _, passes in stretches)
        slack = max(1, longest / (1 + rollout.max_staleness) / full)
        stretches = [(context, tokens, slack * passes) for context, tokens, passes in stretches]
    else:
        pairs = zip(stretches, spans, strict=True)
        stretches = [(at, n, max(passes, length)) for (at, n, passes), (_, length) in pairs]
    prompts = groups * lengths.drawn * (1 if job.workload.shares_prompts else size)
    amounts = _prefill(job, choices, prompts * lengths.prompt, lengths.prompt / 2)
    for context, tokens, passes in stretches:
        add_to(amounts, _decoding(job, tokens / passes, context), passes)
    if rollout.max_staleness and lengths.mean < 0.99 * lengths.limit:
        # A weight update empties the cache, so the open responses are prefilled again.
        in_flight = sum(n for _, n, _ in stretches) / sum(passes for _, _, passes in stretches)
        add_to(amounts, _prefill(job, choices, in_flight * lengths.context, lengths.context / 2))
    return timed(amounts | {"steps": 1}, job.rates, engine.time_costs[job.hardware.kind])


def full_sequences(engine: EngineDescription, cache_bytes: int) -> int:
    """Count the longest sequences that a cache holds, if they share nothing."""
    many = 1024
    return max(1, cache_bytes * many // engine.filled_bytes(many, many, 0, engine.max_tokens))


def is_short_of_cache(
    job: Job, choices: ResolvedConfig, engine: EngineDescription, lengths: Lengths
) -> bool:
    """Tell whether responses of the mean length have to wait for room."""
    responses = math.ceil(job.workload.groups / job.engine_replicas) * job.workload.group_size
    wanted = engine.max_sequences(responses) * lengths.share_beyond(lengths.mean)
    return _held(job, choices, engine, lengths, lengths.mean) < 0.9 * wanted


def _held(
    job: Job, choices: ResolvedConfig, engine: EngineDescription, lengths: Lengths, sampled: float
) -> float:
    """Count the responses of `sampled` tokens that the cache holds."""
    groups, size = 64, job.workload.group_size
    shared = int(lengths.prompt) * job.workload.shares_prompts
    filled = engine.filled_bytes(groups * size, groups, shared, math.ceil(lengths.prompt + sampled))
    return max(1, choices.kv_cache_bytes * groups * size / filled)


def _prefill(job: Job, choices: ResolvedConfig, tokens: float, context: float) -> Amounts:
    passes = math.ceil(tokens / (choices.batched_tokens or _PREFILL_TOKENS))
    return add_to({}, _forward(job, tokens / passes, context), passes)


def _decoding(job: Job, sequences: float, context: float) -> Amounts:
    shape, layers, ranks = job.shapes["policy"], job.layers["policy"], job.arrangement.engine
    amounts = _forward(job, sequences, context)
    cached = job.itemsize * layers.cached(context, ranks) + 2 * FLOAT32 * layers.states / ranks
    amounts["thin matrices"] = amounts.pop("matrices") + 2 * sequences * shape.head / ranks
    amounts["weights"] += job.itemsize * shape.head / ranks
    amounts["cache"], amounts["sequences"] = sequences * cached, sequences
    amounts["logits"] = _COPIES_OF_LOGITS * FLOAT32 * sequences * shape.vocabulary
    del amounts["attention"], amounts["recurrence"]  # Reading the cache takes far longer.
    return amounts


def _forward(job: Job, tokens: float, context: float) -> Amounts:
    shape, layers, ranks = job.shapes["policy"], job.layers["policy"], job.arrangement.engine
    visited, sums = layers.share_visited_by(tokens), 2 * shape.layers
    hidden = job.itemsize * tokens * shape.width
    return {
        **layers.flops(tokens / ranks, context),
        **ring(2 * sums * hidden, ranks, 1, job.node_devices, sums),
        "weights": job.itemsize * (layers.dense + visited * layers.experts) / ranks,
        "activations": job.itemsize * tokens * activations_of(shape, ranks),
        "layers": shape.layers + layers.expert_layers,
        "recurrent layers": layers.recurrent_layers,
        "visited experts": layers.expert_layers * shape.experts * visited,
        "passes": 1,
    }


def weight_sync(job: Job, choices: ResolvedConfig, engine: EngineDescription) -> Work:
    """Count gathering the whole policy on every trainer rank, and copying it into the engine."""
    shape, layout, node = job.shapes["policy"], job.arrangement.trainer, job.node_devices
    size, tensors = job.itemsize * shape.parameters, 10 * shape.layers
    amounts = ring(size, job.policy_devices // layout.replicas, 1, node, tensors)
    if choices.generator_devices:
        add_to(amounts, {"node" if choices.devices <= node else "network": size})
    if choices.offload == "all" and job.on_gpu:
        amounts["host"] = FLOAT32 * shape.parameters * layout.replicas / job.policy_devices
    experts = job.layers["policy"].expert_layers * shape.experts
    amounts |= {"weights": size * (2 if shape.adapters else 1), "layers": shape.layers}
    amounts |= {"visited experts": experts, "steps": 1}
    return timed(amounts, job.rates, engine.sync_costs[job.hardware.kind])
