"""Choosing the engine, and checking how its replicas divide the model and the devices."""

from collections.abc import Callable

from hybridrl.backends.description import VOCABULARY_MULTIPLE, EngineDescription
from hybridrl.backends.hf.shape import Shape
from hybridrl.backends.selection import ENGINES
from hybridrl.core.config.rollout import RolloutSettings
from hybridrl.core.errors import InputError
from hybridrl.core.units import either
from hybridrl.driver.planning.arrangement import generator_sizes
from hybridrl.driver.planning.checks import allowed_engines
from hybridrl.driver.planning.hardware import DEVICES_ON_A_NODE, spans_nodes

_MOST_RANKS = 64


def engine_for(
    rollout: RolloutSettings, describe: Callable[[str], EngineDescription], hypothetical: bool
) -> tuple[EngineDescription, list[str]]:
    """Choose the first engine that the recipe allows and that can run. Say why others cannot."""
    allowed, keys = allowed_engines(rollout)
    if len(allowed) > 1:
        allowed = [name for name in allowed if ENGINES[name].is_automatic()]
    obstacles: list[str] = []
    for engine in map(describe, allowed):
        # What is installed here says nothing of a machine that is elsewhere.
        obstacle = (not hypothetical and engine.why_unavailable()) or engine.why_unsuited()
        if not obstacle:
            return engine, [f"The {engine.name} engine generates, since {o}." for o in obstacles]
        obstacles.append(obstacle)
    raise InputError(f"{keys[0]} cannot work: {obstacles[0]}, or leave that key out.")


def tensor_parallel_sizes(shape: Shape) -> list[int]:
    return [n for n in range(1, _MOST_RANKS + 1) if not _tensor_parallel_fault(n, shape)]


def _tensor_parallel_fault(size: int, shape: Shape) -> str | None:
    """Name the first part of the model that `size` ranks of an engine cannot share evenly."""
    served = shape.served
    if served.attention and shape.heads % size:
        return f"does not divide the model's {shape.heads} attention heads"
    for heads in (layer.kv_heads for layer in served.attention):
        if heads % size and size % heads:
            return f"neither divides nor is a multiple of the model's {heads} key heads"
    parts = [part for layer in served.recurrent for part in layer.parts]
    parts += [("features in an MLP", width) for width in served.mlp_widths]
    parts += [("heads of the vision tower", shape.tower.heads)]
    padded = shape.vocabulary + -shape.vocabulary % VOCABULARY_MULTIPLE
    for what, count in (*parts, ("rows of the embedding, with padding", padded)):
        if count % size:
            return f"does not divide the model's {count} {what}"
    return None


def check_generators(
    rollout: RolloutSettings, shape: Shape, policy_devices: int, absent: bool
) -> None:
    (size, dedicated), sizes = generator_sizes(rollout), tensor_parallel_sizes(shape)
    if fault := _tensor_parallel_fault(size, shape):
        raise InputError(f"rollout.tensor_parallel={size} {fault}. Use {either(sizes)}.")
    devices = dedicated or policy_devices
    sizes = [
        each
        for each in sizes
        if each <= devices and dedicated % each == 0 and not (absent and spans_nodes(each, devices))
    ]
    if dedicated % size:
        fewer = dedicated - dedicated % size
        raise InputError(
            f"rollout.devices={dedicated} is not a multiple of rollout.tensor_parallel="
            f"{size}. Use rollout.devices={either([n for n in (fewer, fewer + size) if n])}, or "
            f"rollout.tensor_parallel={either(sizes)}."
        )
    if size > devices:
        raise InputError(
            f"rollout.tensor_parallel={size} is more than the policy's devices ({devices}). "
            f"Use {either(sizes)}, or raise cluster.devices."
        )
    if size not in sizes:
        raise InputError(
            f"With rollout.tensor_parallel={size}, a replica would span two nodes of "
            f"{DEVICES_ON_A_NODE} GPUs. Use {either(sizes)}."
        )
