"""One rank of a group."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from hybridrl.layout import Layout

if TYPE_CHECKING:
    import torch


@dataclass
class Pulse:
    """What a process's workers and its heartbeat share."""

    progress: int = 0
    stop_requested: bool = False
    weights_read: float = 1.0
    """The share of the model that is being loaded, and 1 while none is."""

    def note_weights_read(self, share: float) -> None:
        self.weights_read = share


class Worker:
    """Subclass it, and call its methods through a `WorkerGroup`.

    The attributes below are set before `__init__` runs, and `torch.distributed` already spans the
    group's ranks.
    """

    rank: int
    world_size: int
    device_type: str
    _pulse: Pulse
    _takes_layout: ClassVar[bool] = False
    """Whether its ranks divide a model as their pool's layout says, and so share rows."""
    _layout = Layout()
    _collective_timeout_s: float
    """How long a collective of `torch.distributed` waits for the other ranks."""

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device("cuda", 0) if self.device_type == "cuda" else torch.device("cpu")

    def report_progress(self) -> None:
        """Call it now and then in a long method, which then does not count as hung."""
        self._pulse.progress += 1

    def _stop_requested(self) -> bool:
        """Whether the driver has been asked to stop. Ranks learn of it at different times."""
        return self._pulse.stop_requested

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps: each entry is tensors, perhaps nested, or any plain value.

        Sharded tensors may differ between ranks. Everything else must be the same on all of them.
        """
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """Take back what `state` gave. Its tensors have already been filled in place."""

    def rest(self) -> None:
        """Give up the device memory that `state` may have claimed."""

    def close(self) -> None:
        """Called at the end of a run that ends well."""
