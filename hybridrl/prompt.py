"""One row of a data set, as the rest of the program sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Prompt:
    messages: list[dict[str, Any]]
    """The conversation that the model is asked to continue."""
    answer: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns, which a reward function may ask for by name."""
    source: str = "train"
    """The name under which this row's metrics are split."""
    reward: str | None = None
    """The row's own reward, from its source's settings or its data set's name."""
    tokens: Sequence[int] = ()
    """The templated messages. Engine and trainer both see exactly these ids."""
    opens_reasoning: bool = False
    """The template ended inside `<think>`, so the response starts as reasoning."""
