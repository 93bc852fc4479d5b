"""A step's time, phase by phase, under the run's schedule."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from hybridrl.core.resolved import ResolvedConfig
from hybridrl.driver.planning import engine_time, trainer_time
from hybridrl.driver.planning.job import Job
from hybridrl.driver.planning.lengths import Lengths
from hybridrl.driver.planning.work import Work

# The driver's own seconds, as scripts/benchmark_scaling.py measures them.
_FOR_A_RANK_S, _FOR_A_TOKEN_S = 0.018, 0.13e-6


@dataclass(frozen=True)
class StepTime:
    phases: Mapping[str, Work]
    """By their names under `time/` in the metrics, and "driver" for the rest."""
    overlaps: bool
    """Whether generators work on later steps while the trainers work on this one."""

    def busy_s(self, *names: str) -> float:
        return sum(self.phases[name].total_s for name in names if name in self.phases)

    @property
    def seconds(self) -> dict[str, float]:
        """What each phase adds to the step."""
        found = {name: work.total_s for name, work in self.phases.items()}
        if self.overlaps:
            found["generate"] = max(0, found["generate"] - self.busy_s("annotate", "train"))
        return found

    @property
    def total_s(self) -> float:
        return sum(self.seconds.values())


def step_time(job: Job, choices: ResolvedConfig, lengths: Lengths) -> StepTime:
    rollout, workload, phases = job.recipe.rollout, job.workload, {}
    if job.engine and not (workload.from_data or rollout.replay):
        phases["reshard"] = engine_time.weight_sync(job, choices, job.engine)
        phases["generate"] = engine_time.generation(job, choices, job.engine, lengths)
    phases |= trainer_phases(job, choices, lengths)
    tokens = workload.groups * workload.group_size * (lengths.prompt + lengths.mean)
    driver_s = _FOR_A_RANK_S * choices.devices + _FOR_A_TOKEN_S * tokens
    phases["driver"] = Work(seconds={"steps": driver_s})
    is_ahead = bool(rollout.max_staleness and choices.generator_devices)
    return StepTime(phases, is_ahead and "generate" in phases)


def trainer_phases(job: Job, choices: ResolvedConfig, lengths: Lengths) -> dict[str, Work]:
    """Count the phases "annotate" and "train". Roles on their own devices work side by side."""
    recipe, groups, own = job.recipe, job.workload.groups, job.own_devices
    scorers = [role for role in job.shapes if role != "policy"]
    if recipe.algorithm.kl_coef and recipe.model.lora_rank:  # Its frozen weights are the reference.
        scorers.append("policy")
    found: dict[str, dict[str, Work]] = defaultdict(lambda: defaultdict(Work))
    for role in scorers:
        work = found["annotate"][role if own.get(role) else "policy"]
        work.add(trainer_time.scoring(job, choices, role, lengths, groups))
        work.add(trainer_time.offloading(job, choices, role, updates=0))
    for role in filter(job.trains, job.shapes):
        found["train"][role if own.get(role) else "policy"].add(
            _learning(job, choices, role, lengths)
        )
    return {name: max(each.values(), key=lambda x: x.total_s) for name, each in found.items()}


def _learning(job: Job, choices: ResolvedConfig, role: str, lengths: Lengths) -> Work:
    train = job.recipe.train
    groups = job.workload.groups * lengths.trained / train.updates_per_step
    updates = train.updates_per_step * train.passes_per_step
    work = trainer_time.offloading(job, choices, role, updates)
    work.add(trainer_time.update(job, choices, role, lengths, groups), updates)
    # A first update that is not repeated gives its own old log-probabilities.
    is_reused = train.passes_per_step == 1 and "reuse_logprobs" not in job.recipe.run.savings_off
    if role == "policy" and not job.workload.from_data and train.updates_per_step > is_reused:
        old = trainer_time.scoring(job, choices, role, lengths, groups)
        work.add(old, train.updates_per_step - is_reused)
    return work
