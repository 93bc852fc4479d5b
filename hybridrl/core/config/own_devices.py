"""The keys of a role that may have devices of its own, and a parallel layout on them."""

from pydantic import NonNegativeInt, PositiveInt

from hybridrl.core.config.section import Section
from hybridrl.core.layout import ParallelDims

LAYOUT_KEYS = {
    "tensor": "tensor_parallel",
    "sequence": "sequence_parallel",
    "pipeline": "pipeline_parallel",
    "expert": "expert_parallel",
    "replicas": "replicas",
}
"""The key for each field of `ParallelDims`, under `train` and under each role."""


def layout_in(section: Section) -> ParallelDims:
    """Read the sizes that are set. Those that are `auto` count as 1 until the plan has chosen."""
    sizes = {kind: getattr(section, key) for kind, key in LAYOUT_KEYS.items()}
    return ParallelDims(**{kind: size for kind, size in sizes.items() if size != "auto"})


def layout_keys(role: str) -> dict[str, str]:
    """Name the dotted key that sets each field of a role's `ParallelDims`."""
    section = "train" if role == "policy" else role
    return {kind: f"{section}.{key}" for kind, key in LAYOUT_KEYS.items()}


class OwnDevices(Section):
    devices: NonNegativeInt = 0
    """Its own devices. With 0 it shares the policy's, and their layout."""
    tensor_parallel: PositiveInt = 1
    """As under `train`."""
    sequence_parallel: PositiveInt = 1
    """As under `train`."""
    pipeline_parallel: PositiveInt = 1
    """As under `train`."""
    expert_parallel: PositiveInt = 1
    """As under `train`."""
    replicas: PositiveInt = 1
    """As under `train`."""
