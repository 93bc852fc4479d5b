"""A checked recipe on given hardware, with everything decided that does not depend on memory."""

from collections.abc import Mapping
from dataclasses import dataclass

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
from hybridrl.driver.planning.hardware import Hardware, hardware_for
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
        return roles_of(self.recipe).get(role) or self.policy_devices

    def layout_of(self, role: str) -> ParallelDims:
        """Return a role's layout, which is the policy's unless it has devices of its own."""
        return layouts_of(self.recipe).get(role, self.recipe.train.layout)

    def groups_per_rank(self, role: str) -> int:
        sets = self.layout_of(role).data(self.ranks_of(role))
        return ceil_div(self.workload.groups, sets)

    @property
    def engine_replicas(self) -> int:
        rollout = self.recipe.rollout
        devices = (rollout.devices or self.policy_devices) if self.engine else 0
        return devices // rollout.tensor_parallel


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
) -> Job:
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
            tensor_parallel=rollout.tensor_parallel,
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
        workload=workload_of(recipe, prompt, row),
        prompt_tokens=prompt,
        sampled_tokens=sampled,
        extra_bytes=extra_bytes,
        notes=(*notes, *unpacked, *([] if rollout.replay else passed_over)),
        frozen=frozen,
    )
