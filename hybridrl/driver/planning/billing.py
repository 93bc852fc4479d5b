"""Drawing up the bill for a chosen layout."""

from collections.abc import Sequence

from hybridrl.driver.planning import engine_time
from hybridrl.driver.planning.arrangement import ENGINE_KEY, GENERATORS_KEY, automatic_keys
from hybridrl.driver.planning.bill import Bill, Estimate, Option, PhaseTime
from hybridrl.driver.planning.job import Job
from hybridrl.driver.planning.searching import Candidate
from hybridrl.driver.planning.step_time import StepTime, step_time
from hybridrl.driver.planning.work import KINDS, Work

_NEXT_BEST = 3
# How far off the model may be even with the right lengths. On a GPU that is a judgement.
_ON_A_CALIBRATED_CPU, _ON_A_GPU, _ON_AN_UNKNOWN_CPU = (0.75, 1.35), (0.7, 2.0), (0.3, 3.0)
_BOUNDS = {
    **dict.fromkeys(KINDS["flops"], "arithmetic"),
    **dict.fromkeys(KINDS["calls"], "overheads"),
    **dict.fromkeys(("activations", "logits", "optimizer"), "memory traffic"),
    "weights": "reading weights",
    "cache": "reading the cache",
    "node": "links in a node",
    "network": "the network",
    "host": "offload",
    "bubbles": "pipeline bubbles",
}


def bill_for(chosen: Candidate, others: Sequence[Candidate]) -> Bill:
    job, choices, usual = chosen.job, chosen.plan.choices, chosen.step
    short, long = (step_time(job, choices, x) for x in (job.lengths.short, job.lengths.long))
    least, most = _ON_A_CALIBRATED_CPU if job.speeds.basis == "calibrated" else _ON_AN_UNKNOWN_CPU
    if job.on_gpu:
        least, most = _ON_A_GPU

    def estimate(*seconds: float) -> Estimate:
        return Estimate(seconds[0], least * min(seconds), most * max(seconds))

    phases = {
        name: PhaseTime(
            estimate(*(each.seconds[name] for each in (usual, short, long))),
            work.total_s,
            _bound_of(work),
            {unit: _amounts(work, kinds) for unit, kinds in KINDS.items()},
        )
        for name, work in usual.phases.items()
    }
    workload, lengths = job.workload, job.lengths.usual
    tokens = lengths.mean + lengths.prompt * workload.from_data
    next_best = sorted(others[:_NEXT_BEST], key=lambda each: each.step.total_s)
    return Bill(
        basis=job.speeds.basis,
        device=job.speeds.name,
        caveat=_caveat(job),
        assumptions=(*job.lengths.assumptions, _left_out(job)),
        lengths={
            "groups": workload.groups,
            "prompt_tokens": lengths.prompt,
            "response_tokens": lengths.mean,
            "response_limit": lengths.limit,
        },
        tokens_metric="tokens/total" if workload.from_data else "tokens/sampled",
        tokens=round(workload.groups * workload.group_size * tokens),
        steps=job.steps,
        devices=choices.devices,
        price=job.recipe.plan.price,
        step_s=estimate(usual.total_s, short.total_s, long.total_s),
        phases=phases,
        bound=_bound_of_step(chosen, usual),
        counts_all=not job.shapes["policy"].tower.parameters,
        next_best=tuple(map(_as_option, next_best)),
    )


def _as_option(candidate: Candidate) -> Option:
    job, sizes = candidate.job, candidate.job.arrangement
    irrelevant = (
        {GENERATORS_KEY, *[ENGINE_KEY] * (not job.engine)} if job.workload.from_data else ()
    )
    keys = automatic_keys(job.recipe).difference(irrelevant)
    name = sizes.as_arguments(sizes.unplain_keys()) or "plain data parallel"
    return Option(name, sizes.as_arguments(keys), job.hardware.count, candidate.step.total_s)


def _amounts(work: Work, kinds: Sequence[str]) -> dict[str, float]:
    return {kind: round(work.amounts[kind]) for kind in kinds if work.amounts.get(kind)}


def _bound_of(work: Work) -> str:
    seconds = dict.fromkeys(_BOUNDS.values(), 0.0)
    for kind, each in work.seconds.items():
        seconds[_BOUNDS[kind]] += each
    return max(seconds, key=seconds.__getitem__)


def _bound_of_step(chosen: Candidate, step: StepTime) -> str:
    job, name = chosen.job, max(step.phases, key=step.busy_s)
    said = f"The run is bound by '{name}', and that by {_bound_of(step.phases[name])}."
    if step.overlaps:
        said += " Generation runs beside training."
    if job.engine and name == "generate":
        if engine_time.is_short_of_cache(job, chosen.plan.choices, job.engine, job.lengths.usual):
            said += " Responses wait for room in the cache."
        elif not job.recipe.rollout.max_staleness:
            responses = job.workload.groups * job.workload.group_size
            if job.lengths.usual.longest_of(responses) > 1.5 * job.lengths.usual.mean:
                said += " Each step waits for its longest response: see rollout.max_staleness."
    return said


def _caveat(job: Job) -> str:
    basis, name = job.speeds.basis, job.speeds.name
    if not job.on_gpu:
        if basis == "calibrated":
            return "Times rest on this CPU's measured rates."
        return "Times are a guess until `hybridrl doctor` has measured this CPU."
    rates = {
        "calibrated": f"the measured rates of the {name}",
        "card": f"the {name}'s data sheet",
        "guess": f"the {name}'s data sheet (set cluster.card for another)",
    }[basis]
    return f"Times rest on {rates}, and have never been held to a run on a GPU."


def _left_out(job: Job) -> str:
    parts = ["Start-up", "evaluation", "saving"]
    parts += ["DPO's first pass"] * (job.recipe.algorithm.name == "dpo")
    parts += ["the vision tower"] * bool(job.shapes["policy"].tower.parameters)
    parts += ["waits for rewards or tools"] * (not job.workload.from_data)
    return f"{', '.join(parts[:-1])} and {parts[-1]} are not counted."
