"""A checked recipe on given hardware, with everything decided that does not depend on memory."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from hybridrl.backends.description import EngineDescription
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.shape import Shape
from hybridrl.backends.selection import ENGINES, USUAL_TRAINER
from hybridrl.backends.training.description import TrainerDescription
from hybridrl.core.config.recipe import Recipe, layouts_of, roles_of
from hybridrl.core.devices import flash_attn_error
from hybridrl.core.layout import ParallelDims
from hybridrl.core.units import FLOAT32, ceil_div
from hybridrl.driver.planning import checks, generators
from hybridrl.driver.planning.arrangement import Arrangement
from hybridrl.driver.planning.hardware import DEVICES_ON_A_NODE, Hardware, hardware_for
from hybridrl.driver.planning.lengths import DataSizes, Expected, expected_lengths
from hybridrl.driver.planning.speeds import Speeds, speeds_for
from hybridrl.driver.planning.work import Layers, rates_of
from hybridrl.driver.planning.workload import Workload, workload_of

TRAINED_ROLES = ("policy", "critic")


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    shapes: Mapping[str, Shape]
    hardware: Hardware
    hypothetical: bool
    policy_devices: int
    dtype: str
    trainer: TrainerDescription
    """The policy's."""
    engine: EngineDescription | None
    """None if nothing generates."""
    has_flash_attn: bool
    workload: Workload
    prompt_tokens: int
    """The longest prompt that the engine gets, or 0."""
    sampled_tokens: int
    """The longest sequence that it makes, in training or in evaluation, or 0."""
    extra_bytes: Mapping[str, int]
    notes: tuple[str, ...]
    frozen: bool
    """Nothing is trained: the policy hands its weights to the engine, or scores held-out rows."""
    source: ModelSource
    """The policy's."""
    arrangement: Arrangement
    own_devices: Mapping[str, int]
    """As `roles_of` gives them."""
    own_layouts: Mapping[str, ParallelDims]
    """Of the roles, apart from the policy, that have devices of their own."""
    engine_with: Callable[[int], EngineDescription | None]
    """Describes the engine at another tensor parallel."""
    steps: int
    lengths: Expected
    layers: Mapping[str, Layers]
    speeds: Speeds
    rates: Mapping[str, float]
    """One device's best, for each kind of work."""

    def arranged(self, arrangement: Arrangement) -> "Job":
        """Return the job in another layout, which is not checked."""
        freed = self.arrangement.generator_devices - arrangement.generator_devices
        return replace(
            self,
            arrangement=arrangement,
            policy_devices=self.policy_devices + freed,
            engine=self.engine_with(arrangement.engine),
        )

    @property
    def node_devices(self) -> int:
        usual = min(DEVICES_ON_A_NODE, self.hardware.count) if self.on_gpu else self.hardware.count
        return self.hardware.node_devices or usual

    def trainer_costs(self, role: str) -> Mapping[str, float]:
        return self.trainer_of(role).time_costs[self.hardware.kind]

    def trains(self, role: str) -> bool:
        return role in TRAINED_ROLES and not self.frozen

    @property
    def on_gpu(self) -> bool:
        return self.hardware.kind == "cuda"

    @property
    def itemsize(self) -> int:
        return FLOAT32 if self.dtype == "float32" else 2

    @property
    def max_tokens(self) -> int:
        return max(self.workload.row_tokens, self.sampled_tokens)

    def trainer_of(self, role: str) -> TrainerDescription:
        return self.trainer if role == "policy" else USUAL_TRAINER

    def ranks_of(self, role: str) -> int:
        return self.own_devices.get(role) or self.policy_devices

    def layout_of(self, role: str) -> ParallelDims:
        """Return a role's layout, which is the policy's unless it has devices of its own."""
        return self.own_layouts.get(role, self.arrangement.trainer)

    def groups_per_rank(self, role: str) -> int:
        sets = self.layout_of(role).data(self.ranks_of(role))
        return ceil_div(self.workload.groups, sets)

    @property
    def engine_replicas(self) -> int:
        _, size, dedicated = self.arrangement
        return (dedicated or self.policy_devices) // size if self.engine else 0


def shapes_on_devices(owner: str, recipe: Recipe, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the models on the devices of `owner`, with its own first."""
    sharing = [role for role in shapes if not roles_of(recipe).get(role)] * (owner == "policy")
    return {role: shapes[role] for role in (owner, *sharing)}


def job_for(
    recipe: Recipe,
    shapes: Mapping[str, Shape],
    longest_prompt: int,
    longest_row: int,
    extra_bytes: Mapping[str, int],
    present: Hardware,
    data_loaded: bool,
    frozen: bool,
    policy: ModelSource,
    data: DataSizes | None,
) -> Job:
    """Check a recipe. Where the layout's keys are `auto`, the job has the plainest sizes."""
    arrangement = Arrangement.given_in(recipe)
    hardware, hypothetical = hardware_for(recipe.cluster, present)
    trainer = USUAL_TRAINER if frozen else checks.trainer_for(recipe.train, policy, hypothetical)
    devices = checks.policy_devices(recipe, hardware.count)
    if recipe.generates:
        generators.check_generators(recipe.rollout, shapes["policy"], devices, hypothetical)
    for role, layout in layouts_of(recipe).items():
        count = roles_of(recipe).get(role, devices)
        checks.check_layout(layout, shapes_on_devices(role, recipe, shapes), count, hypothetical)
    rollout, notes = recipe.rollout, list[str]()
    prompt = sampled = 0
    if recipe.generates:
        prompt, notes = checks.prompt_that_fits(recipe, shapes, longest_prompt, data_loaded)
        sampled = prompt + checks.longest_response(recipe)[1]
    row = prompt + rollout.max_new_tokens
    if recipe.environment.has_agent and recipe.generates:
        row = sampled = checks.context_of_agents(recipe, shapes, sampled)
        prompt = min(prompt, sampled - 1)
    if recipe.is_supervised:
        row, said = checks.row_to_plan(recipe.data, shapes["policy"], longest_row, data_loaded)
        notes += said
    dtype = checks.compute_type(recipe.model.dtype, hardware)

    def describe(name: str) -> EngineDescription:
        return ENGINES[name](
            shape=shapes["policy"],
            on_gpu=hardware.kind == "cuda",
            dtype=dtype,
            max_tokens=max(row, sampled),
            tensor_parallel=arrangement.engine,
            args=checks.engine_args(rollout, name),
        )

    engine, passed_over = (
        generators.engine_for(rollout, describe, hypothetical) if recipe.generates else (None, [])
    )
    unpacked = [
        f"The {role.replace('_', ' ')} runs in padded batches, which is slower: "
        f"{shape.refusals['sequence']}."
        for role, shape in shapes.items()
        if not shape.packs
    ]

    @functools.cache
    def engine_with(size: int) -> EngineDescription | None:
        return engine and replace(engine, tensor_parallel=size)

    workload, speeds = workload_of(recipe, prompt, row), speeds_for(hardware, recipe.cluster.card)
    sharing = hardware.count if hardware.kind == "cpu" else 1
    return Job(
        recipe=recipe,
        shapes=shapes,
        hardware=hardware,
        hypothetical=hypothetical,
        policy_devices=devices,
        dtype=dtype,
        trainer=trainer,
        engine=engine,
        has_flash_attn=not hypothetical and hardware.kind == "cuda" and not flash_attn_error(),
        workload=workload,
        prompt_tokens=prompt,
        sampled_tokens=sampled,
        extra_bytes=extra_bytes,
        notes=(*notes, *unpacked, *([] if rollout.replay else passed_over)),
        frozen=frozen,
        source=policy,
        arrangement=arrangement,
        own_devices=roles_of(recipe),
        own_layouts={role: each for role, each in layouts_of(recipe).items() if role != "policy"},
        engine_with=engine_with,
        steps=data.steps if data else recipe.train.steps,
        lengths=expected_lengths(recipe, workload, prompt, data),
        layers={role: Layers.of(shape) for role, shape in shapes.items()},
        speeds=speeds,
        rates=rates_of(speeds, dtype, sharing, hardware.kind == "cpu"),
    )
