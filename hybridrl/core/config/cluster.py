"""The settings of the devices and the nodes."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from hybridrl.core.config.section import Location, OneOrMany, Section, Size

Pinned = Literal["policy", "generator", "reference", "critic", "reward_model", "teacher"]


class ClusterSettings(Section):
    devices: PositiveInt | None = None
    """By default every GPU, else one CPU device. CPU devices may outnumber cores."""
    address: str | None = None
    """A running Ray cluster to join. By default a private one starts and stops with the run."""
    role_nodes: dict[Pinned, Annotated[tuple[Location, ...], OneOrMany, Field(min_length=1)]] = (
        Field(default_factory=dict)
    )
    """For a role, the host names or addresses of the nodes that its devices must be on."""
    interface: Location | None = None
    """The network interface for gloo and NCCL. By default the one with the node's address."""
    device_memory: Size | None = None
    """Such as `80GiB`. It lets `plan` answer for GPUs that are not present."""
    card: str | None = None
    """Such as `H100`. It gives `plan` the speed and the memory of GPUs that are not present."""
    timeout_s: PositiveFloat = 600.0
    """Time without any progress after which workers count as hung."""
    max_restarts: NonNegativeInt = 3
    """Times that dead or hung workers are started again."""
    debug: bool = False
    """Run one device's workers in this process, with no deadlines or restarts."""
