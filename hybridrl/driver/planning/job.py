"""A checked recipe on given hardware, with everything decided that does not depend on memory."""

from collections.abc import Mapping
from dataclasses import dataclass

from hybridrl.backends.description import EngineDescription
from hybridrl.backends.hf.shape import Shape
from hybridrl.backends.selection import ENGINES
from hybridrl.core.config.recipe import Recipe, roles_of
from hybridrl.core.devices import flash_attn_error
from hybridrl.core.layout import ParallelDims
from hybridrl.core.units import ceil_div
from hybridrl.driver.planning import checks, generators
from hybridrl.driver.planning.hardware import Hardware, hardware_for

TRAINED_ROLES = ("policy", "critic")


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    shapes: Mapping[str, Shape]
    hardware: Hardware
    hypothetical: bool
    policy_devices: int
    dtype: str
    engine: EngineDescription
    has_flash_attn: bool
    prompt_tokens: int
    response_tokens: int
    """The most that follow a prompt in training. An agent may fill the rest of its context."""
    extra_bytes: Mapping[str, int]
    notes: tuple[str, ...]
    frozen: bool
    """Nothing is trained: the policy only hands its weights to the engine."""

    def trains(self, role: str) -> bool:
        return role in TRAINED_ROLES and not self.frozen

    @property
    def on_gpu(self) -> bool:
        return self.hardware.kind == "cuda"

    @property
    def itemsize(self) -> int:
        return self.engine.itemsize

    @property
    def shares_prompts(self) -> bool:
        return "share_prompts" not in self.recipe.run.savings_off

    @property
    def trajectory_tokens(self) -> int:
        """The longest prompt and response that are trained on."""
        return self.prompt_tokens + self.response_tokens

    @property
    def group_tokens(self) -> int:
        size = self.recipe.rollout.group_size
        shared = self.prompt_tokens - 1 if self.shares_prompts else 0
        return shared + size * (self.trajectory_tokens - shared)

    def pieces_of_group(self, token_limit: int) -> list[int]:
        """Count the tokens in each piece of a group that is cut. Each repeats the prompt."""
        shared = self.prompt_tokens - 1 if self.shares_prompts else 0
        own, size = self.trajectory_tokens - shared, self.recipe.rollout.group_size
        together = max(1, (token_limit - shared) // own)
        return [shared + own * min(together, size - first) for first in range(0, size, together)]

    def ranks_of(self, role: str) -> int:
        return roles_of(self.recipe).get(role) or self.policy_devices

    def layout_of(self, role: str) -> ParallelDims:
        """Return a role's layout. One with devices of its own is plain FSDP."""
        return ParallelDims() if roles_of(self.recipe).get(role) else self.recipe.train.layout

    def groups_per_rank(self, role: str) -> int:
        sets = self.layout_of(role).data(self.ranks_of(role))
        return ceil_div(self.recipe.rollout.prompts_per_step, sets)

    @property
    def engine_replicas(self) -> int:
        rollout = self.recipe.rollout
        return (rollout.devices or self.policy_devices) // rollout.tensor_parallel


def shapes_on_policy_devices(recipe: Recipe, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    return {role: shape for role, shape in shapes.items() if not roles_of(recipe).get(role)}


def job_for(
    recipe: Recipe,
    shapes: Mapping[str, Shape],
    longest_prompt: int,
    extra_bytes: Mapping[str, int],
    present: Hardware,
    data_loaded: bool,
    frozen: bool,
) -> Job:
    hardware, hypothetical = hardware_for(recipe.cluster, present)
    devices = checks.policy_devices(recipe, hardware.count)
    generators.check_generators(recipe.rollout, shapes["policy"], devices, hypothetical)
    sharing = shapes_on_policy_devices(recipe, shapes)
    checks.check_layout(recipe.train.layout, sharing, devices, hypothetical)
    prompt, notes = checks.prompt_that_fits(recipe, shapes, longest_prompt, data_loaded)
    dtype, rollout = checks.compute_type(recipe.model.dtype, hardware), recipe.rollout
    response = rollout.max_new_tokens
    longest = prompt + max(response, recipe.eval.max_new_tokens or 0)
    if recipe.environment.has_agent:
        longest = checks.context_of_agents(recipe, shapes, longest)
        prompt = min(prompt, longest - 1)
        response = longest - prompt

    def describe(name: str) -> EngineDescription:
        return ENGINES[name](
            shape=shapes["policy"],
            on_gpu=hardware.kind == "cuda",
            dtype=dtype,
            max_tokens=longest,
            tensor_parallel=rollout.tensor_parallel,
            args=checks.engine_args(rollout, name),
        )

    engine, passed_over = generators.engine_for(rollout, describe, hypothetical)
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
        engine=engine,
        has_flash_attn=not hypothetical and hardware.kind == "cuda" and not flash_attn_error(),
        prompt_tokens=prompt,
        response_tokens=response,
        extra_bytes=extra_bytes,
        notes=(*notes, *unpacked, *([] if rollout.replay else passed_over)),
        frozen=frozen,
    )
