"""The protocol of a batch source: where a run's batches come from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from hybridrl.core.batch import Batch
from hybridrl.core.prompt import Prompt
from hybridrl.workers.policy import PolicyGroup
from hybridrl.workers.role import Role


class Position(NamedTuple):
    """Where a run stands in its stream of prompts. A checkpoint stores it."""

    consumed: int = 0
    owed: tuple[int, ...] = ()
    """Those of the consumed prompts that were in flight, and that no step has trained on yet."""
    steering: Mapping[str, Any] | None = None
    """What else decides the coming prompts, as JSON values that nobody changes afterwards."""


class BatchSource(Protocol):
    """Gives each step its batch, and owns the workers, metrics and evaluation that this needs.

    A loop sees it as `run.rollouts`, and calls the first four methods. The run calls the others.
    """

    position: Position
    """As of the last batch handed out. A source that starts there gives the batches after it."""

    def publish(self) -> None:
        """Sync the policy's weights to the generators, if the source has any."""

    def next_batch(self) -> Batch:
        """Return the step's batch. The trainer's devices are free when this returns."""

    def next_prompts(self) -> list[Prompt]:
        """Return the step's prompts. A source that cannot sample raises InputError."""

    def sample(
        self,
        prompts: Sequence[Prompt | Mapping[str, Any]],
        samples: int | None = ...,
        temperature: float | None = ...,
    ) -> Batch:
        """Return scored episodes of prompts or rows. A source that cannot raises InputError."""

    def connect(self, policy: PolicyGroup, roles: Mapping[str, Role[Any]]) -> None:
        """Finish starting. This comes first, once the workers are up with their initial weights."""

    def begin_step(self, step: int) -> None: ...

    def check_loop(self) -> None:
        """Before an update, raise InputError if the loop has bypassed a setting in use."""

    def metrics(self, batch: Batch, stats: Mapping[str, Any]) -> dict[str, Any]:
        """Return the step's metrics: the update's `stats`, and the source's own on `batch`."""

    def evaluate(self, step: int) -> Iterator[tuple[str, Batch | None, dict[str, Any]]]:
        """Evaluate the policy after `step`. Yield each set's name, any samples, and its figures."""

    def close(self) -> None:
        """Stop working in the background, without waiting for any worker."""

    def release_devices(self) -> None:
        """Close, and free the trainer's devices so that it can write a last checkpoint."""
