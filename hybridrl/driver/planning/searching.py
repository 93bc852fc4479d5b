"""Resolving the layout's `auto`: the fastest that fits, with a handicap on all that is not plain.

There are too many layouts to plan each. So they are ranked by their time with memory to spare, and
planned in that order until none of the rest could win.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import transformers
from packaging.version import Version

from hybridrl.core.layout import ParallelDims
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.core.units import FLOAT32
from hybridrl.driver.planning import checks, engine_time
from hybridrl.driver.planning.arrangement import (
    ENGINE_KEY,
    GENERATORS_KEY,
    TRAINER_KEYS,
    Arrangement,
)
from hybridrl.driver.planning.choosing import best_plan, can_fit, roomiest_choices
from hybridrl.driver.planning.generators import tensor_parallel_sizes
from hybridrl.driver.planning.job import Job, shapes_on_devices
from hybridrl.driver.planning.plan import Plan
from hybridrl.driver.planning.step_time import StepTime, step_time, trainer_phases

# The model of time has not been held to a GPU, so each kind must gain this share of its phases.
_HANDICAPS = {"tensor": 0.08, "sequence": 0.08, "pipeline": 0.08, "expert": 0.03, "replicas": 0.01}
_GATHERED_EXPERTS_HANDICAP, _MANY_EXPERT_WEIGHTS = 0.2, 10**8
"""For a large mixture of experts, expert parallel is the proven layout. Gathering a whole layer of
experts for each micro-batch keeps up only if the arithmetic hides it, as the model assumes."""
_ENGINE_HANDICAP, _DEDICATED_HANDICAP = 0.08, 0.05
_SHARE_ON_THE_STEP = 0.3
"""Of the trainer's handicap, so that a gain in a phase that hardly counts is not enough."""
_MOST_PLANNED_LAYOUTS = 8
_LARGEST = {"tensor": 8, "sequence": 16, "pipeline": 16, "expert": 64}
_DIVIDES_EXPERTS = Version(transformers.__version__).release >= (5, 19)


class Candidate(NamedTuple):
    job: Job
    plan: Plan
    step: StepTime

    @property
    def trainer_s(self) -> float:
        return self.step.busy_s("annotate", "train") * _handicap(self.job)

    @property
    def score(self) -> float:
        """The step's seconds with the handicaps."""
        _, engine, dedicated = self.job.arrangement
        sides = self.trainer_s, self.step.busy_s("generate") * (1 + _ENGINE_HANDICAP * (engine > 1))
        total = (max(sides) if self.step.overlaps else sum(sides)) + self.step.busy_s("reshard")
        total *= 1 + _SHARE_ON_THE_STEP * (_handicap(self.job) - 1)
        return total * (1 + _DEDICATED_HANDICAP * bool(dedicated))


def candidate_for(job: Job) -> Candidate:
    plan = best_plan(job)
    return Candidate(job, plan, step_time(job, plan.choices, job.lengths.usual))


def search(job: Job, automatic: set[str]) -> list[Candidate]:
    """Return layouts that fit, with the best first. If none does, return the plainest.

    `job` has the plainest size for each of the `automatic` keys.
    """
    plain = candidate_for(job)
    # CPU devices share their cores, and an evaluation is over before a search would pay.
    if not automatic or (plain.plan.fits and (job.frozen or not job.on_gpu)):
        return [plain]
    return _Search(plain, automatic).run() or [plain]


class _Search:
    def __init__(self, plain: Candidate, automatic: set[str]) -> None:
        self._job, self._automatic = plain.job, automatic
        self._tried: dict[Arrangement, Candidate | None] = {
            plain.job.arrangement: plain if plain.plan.fits else None
        }

    def run(self) -> list[Candidate]:
        self._try_split(self._job.arrangement.generator_devices)
        if self._may_dedicate():
            self._try_splits()
        return sorted(filter(None, self._tried.values()), key=lambda each: each.score)

    def _may_dedicate(self) -> bool:
        recipe = self._job.recipe
        # Pinned nodes and a user's own roles were sized for the devices that the policy has now,
        # and a later role's tensor groups were aligned with the nodes.
        is_aligned = any(each.tensor > 1 for each in self._job.own_layouts.values())
        is_free = not (recipe.cluster.role_nodes or recipe.roles or is_aligned)
        is_allowed = GENERATORS_KEY in self._automatic and recipe.rollout.max_staleness > 0
        return is_allowed and is_free and self._job.on_gpu and not recipe.rollout.replay

    def _try_splits(self) -> None:
        """Find a split that fits, and then try those near where both sides take equally long."""
        total, node = self._job.policy_devices, self._job.node_devices
        firsts = (total // 2, total // 4, total // 8)
        first = next(filter(None, (self._try_split(n) for n in firsts if n)), None)
        if not first:
            return
        own = first.job.arrangement.generator_devices
        generating = own * first.step.busy_s("generate")
        balanced = total * generating / (generating + (total - own) * first.trainer_s)
        units = {node, max(node, total // 8)} if total > 4 * node else {1, 2, 4, node}
        near = {(int(balanced // unit) + up) * unit for unit in units for up in (0, 1)}
        for devices in sorted(near - {own}):
            if 0 < devices < total:
                self._try_split(devices)

    def _try_split(self, devices: int) -> Candidate | None:
        job = self._job.arranged(self._job.arrangement._replace(generator_devices=devices))
        if not (engines := self._engine_sizes(job)):
            return None
        ranked = self._ranked_layouts(job)
        for size in dict.fromkeys((engines[0], max(engines))):
            if best := self._best_layout(job.arrangement._replace(engine=size), ranked):
                others = (self._try(best.job.arrangement._replace(engine=n)) for n in engines)
                return min(filter(None, others), key=lambda each: each.score)
        return None

    def _best_layout(
        self, start: Arrangement, ranked: list[tuple[float, ParallelDims]]
    ) -> Candidate | None:
        found = [each for each in [self._try(start)] if each] if self._divides(start) else []
        for least_s, layout in ranked:
            cannot_win = len(found) > 2 and least_s > min(each.trainer_s for each in found)
            if cannot_win or len(found) > _MOST_PLANNED_LAYOUTS:
                break
            if layout != start.trainer and (each := self._try(start._replace(trainer=layout))):
                found.append(each)
        return min(found, key=lambda each: each.score, default=None)

    def _divides(self, arrangement: Arrangement) -> bool:
        devices = self._job.arranged(arrangement).policy_devices
        return devices % checks.fewest_devices(arrangement.trainer) == 0

    def _try(self, arrangement: Arrangement) -> Candidate | None:
        if arrangement not in self._tried:
            job = self._job.arranged(arrangement)
            self._tried[arrangement] = candidate_for(job) if can_fit(job) else None
        return self._tried[arrangement]

    def _engine_sizes(self, job: Job) -> list[int]:
        """List the sizes that the engine can take, with the most promising first."""
        engine, given = job.engine, job.arrangement.engine
        devices = job.arrangement.generator_devices or job.policy_devices
        is_free = ENGINE_KEY in self._automatic and not job.recipe.rollout.replay
        if not (engine and engine.has_tensor_parallel and is_free):
            divides = job.arrangement.generator_devices % given == 0 and devices >= given
            return [given] * divides
        seconds = {}
        for size in tensor_parallel_sizes(job.shapes["policy"]):
            if devices % size == job.node_devices % size == 0:
                wider = job.arranged(job.arrangement._replace(engine=size))
                assert wider.engine
                choices, lengths = roomiest_choices(wider), job.lengths.usual
                work = engine_time.generation(wider, choices, wider.engine, lengths)
                seconds[size] = work.total_s
        return sorted(seconds, key=seconds.__getitem__)

    def _ranked_layouts(self, job: Job) -> list[tuple[float, ParallelDims]]:
        choices: dict[int, ResolvedConfig] = {}
        ranked = []
        for layout in self._layouts(job):
            each = job.arranged(job.arrangement._replace(trainer=layout))
            if layout.sequence not in choices:
                choices[layout.sequence] = roomiest_choices(each)
            phases = trainer_phases(each, choices[layout.sequence], job.lengths.usual).values()
            ranked.append((sum(x.total_s for x in phases) * _handicap(each), layout))
        return sorted(ranked, key=lambda pair: pair[0])

    def _layouts(self, job: Job) -> Iterator[ParallelDims]:
        """Yield those that suit the models and devices, and have room for weights and gradients."""
        devices, shapes = job.policy_devices, shapes_on_devices("policy", job.recipe, job.shapes)
        sizes = {kind: self._sizes(job, kind) for kind in TRAINER_KEYS}
        policy = shapes["policy"]
        least = policy.parameters * (job.itemsize if policy.adapters or job.frozen else 2 * FLOAT32)
        for tensor, sequence in itertools.product(sizes.pop("tensor"), sizes.pop("sequence")):
            if not checks.suits_models(ParallelDims(tensor, sequence), shapes):
                continue
            for others in itertools.product(*sizes.values()):
                layout = ParallelDims(tensor, sequence, **dict(zip(sizes, others, strict=True)))
                has_room = least * layout.replicas / devices < job.hardware.device_bytes
                if has_room and devices % checks.fewest_devices(layout) == 0:
                    yield layout

    def _sizes(self, job: Job, kind: str) -> list[int]:
        recipe, devices = job.recipe, job.policy_devices
        shapes, node = shapes_on_devices("policy", recipe, job.shapes), job.node_devices
        divided = replace(job.arrangement.trainer, **{kind: 2})
        has_experts = any(shape.experts for shape in shapes.values())
        if (
            TRAINER_KEYS[kind] not in self._automatic
            or recipe.roles  # A user's own code may count on each rank having rows of its own.
            or (recipe.train.compile and kind != "replicas")
            or (has_experts and kind in ("tensor", "expert") and not _DIVIDES_EXPERTS)
            or job.trainer.why_unsuited(job.source, divided, recipe.train.compile)
        ):
            return [getattr(job.arrangement.trainer, kind)]
        divisors = [n for n in range(2, devices + 1) if devices % n == 0]
        if kind == "replicas":  # Each is whole nodes, or lies within one.
            return [
                1,
                *(n for n in divisors if devices // n % node == 0 or node % (devices // n) == 0),
            ]
        most = _LARGEST[kind]
        suited = (n for n in divisors if n <= most and (kind != "tensor" or node % n == 0))
        return [1, *(n for n in suited if checks.suits_models(ParallelDims(**{kind: n}), shapes))]


def _handicap(job: Job) -> float:
    layout, is_large = (
        job.arrangement.trainer,
        job.shapes["policy"].expert_block > _MANY_EXPERT_WEIGHTS,
    )
    gathers = is_large and not job.trainer.holds_whole_layers
    handicap = sum(_HANDICAPS[kind] for kind, size in vars(layout).items() if size > 1)
    return 1 + handicap + gathers * _GATHERED_EXPERTS_HANDICAP / layout.expert
