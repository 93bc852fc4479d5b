"""The sizes of all the layout's keys together."""

from collections.abc import Collection
from dataclasses import asdict
from operator import attrgetter
from typing import NamedTuple

from hybridrl.core.config.own_devices import layout_keys
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.config.rollout import RolloutSettings
from hybridrl.core.layout import ParallelDims
from hybridrl.core.resolved import ResolvedConfig

ENGINE_KEY, GENERATORS_KEY = "rollout.tensor_parallel", "rollout.devices"
TRAINER_KEYS = layout_keys("policy")


class Arrangement(NamedTuple):
    """By default the plainest: FSDP over all devices, each of which also has a whole engine."""

    trainer: ParallelDims = ParallelDims()
    engine: int = 1
    """Devices for each of its replicas."""
    generator_devices: int = 0

    @staticmethod
    def given_in(recipe: Recipe) -> "Arrangement":
        """Read the sizes that are set, and take the plainest for those that are `auto`."""
        return Arrangement(recipe.train.layout, *generator_sizes(recipe.rollout))

    @staticmethod
    def chosen_in(choices: ResolvedConfig) -> "Arrangement":
        return Arrangement(
            choices.layout, choices.engine_tensor_parallel, choices.generator_devices
        )

    def by_key(self) -> dict[str, int]:
        sizes = {TRAINER_KEYS[kind]: size for kind, size in asdict(self.trainer).items()}
        return sizes | {ENGINE_KEY: self.engine, GENERATORS_KEY: self.generator_devices}

    def as_arguments(self, keys: Collection[str]) -> str:
        return " ".join(f"{key}={size}" for key, size in self.by_key().items() if key in keys)

    def unplain_keys(self) -> set[str]:
        return {key for key, _ in self.by_key().items() - Arrangement().by_key().items()}


def generator_sizes(rollout: RolloutSettings) -> tuple[int, int]:
    """Return `rollout.tensor_parallel` and `rollout.devices`, or the plainest for `auto`."""
    size, devices = rollout.tensor_parallel, rollout.devices
    return size if isinstance(size, int) else 1, devices if isinstance(devices, int) else 0


def automatic_keys(recipe: Recipe) -> set[str]:
    return {key for key in Arrangement().by_key() if attrgetter(key)(recipe) == "auto"}
