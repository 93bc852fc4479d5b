"""What a user subclasses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Feedback:
    """An environment's answer to one turn."""

    observation: "str | Image | Sequence[str | Image] | None" = None
    """What the model reads or sees next, as a user's message. None ends the episode."""
    reward: float = 0.0
    """For this turn."""


class Environment:
    """One instance serves one episode. An exception in any of these methods fails it."""

    async def reset(
        self, row: Mapping[str, Any], seed: int
    ) -> "str | Image | Sequence[str | Image] | None":
        """Called first. `row` has `prompt` (messages), `answer` and the data's other columns.

        `seed` is the episode's own, and the same in a rerun. What it returns is the first
        observation, which is added to the prompt's last message.
        """
        return None

    async def step(self, text: str) -> Feedback:
        """Called with each turn that tools did not answer, and so always with the last."""
        return Feedback()

    async def close(self) -> None:
        """Called last, however the episode ended."""
