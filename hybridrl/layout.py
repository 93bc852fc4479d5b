"""How the devices that train a model divide it among themselves."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    """Devices that each hold a slice of every layer's matrices."""
    sequence: int = 1
    """Devices that each take a part of every micro-batch's tokens."""
    pipeline: int = 1
    """Stages, each with a run of the layers."""
    expert: int = 1
    """Devices among which the experts are dealt."""
    replicas: int = 1
    """Whole copies of the sharded model."""

    def data(self, devices: int) -> int:
        """Sets of devices that each train on trajectories of their own, over all replicas."""
        return devices // (self.tensor * self.sequence * self.pipeline)
