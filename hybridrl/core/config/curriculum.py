"""The recipe's `curriculum` section: how the prompts and the length limit change during a run."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from pydantic import Field, NonNegativeFloat, PositiveInt

from hybridrl.core.config.rollout import RolloutSettings
from hybridrl.core.config.section import Named, Section

T = TypeVar("T")


class CurriculumSettings(Section):
    """In a schedule, each value holds from its step on."""

    by_difficulty: bool = False
    """Draw a prompt less often the nearer its pass rate is to 1."""
    retire_after: PositiveInt | None = None
    """Retire a prompt once so many of its groups in a row were all right."""
    weights: dict[str, dict[PositiveInt, NonNegativeFloat]] = Field(default_factory=dict)
    """Sources' weights by name and first step: `{hard: {1: 0, 50: 2}}`."""
    max_new_tokens: dict[PositiveInt, PositiveInt] = Field(default_factory=dict)
    """Length limits by first step, up to `rollout.max_new_tokens`: `{1: 256, 50: 512}`."""
    hook: Named | None = None
    """A function of your own that chooses or makes prompts."""

    @property
    def keys_in_use(self) -> list[str]:
        return [f"curriculum.{name}" for name, value in self if value]

    @property
    def reads_pass_rates(self) -> bool:
        return self.by_difficulty or self.retire_after is not None

    @property
    def chooses_prompts(self) -> bool:
        return self.reads_pass_rates or bool(self.weights or self.hook)

    def conflicts(self, rollout: RolloutSettings) -> Iterator[str]:
        for key in self.keys_in_use if rollout.replay else ():
            yield f"{key} has no effect under rollout.replay, which samples nothing. Remove one."
        if (most := max(self.max_new_tokens.values(), default=0)) > rollout.max_new_tokens:
            yield (
                f"curriculum.max_new_tokens reaches {most}, past the {rollout.max_new_tokens} "
                f"that memory is planned for. Set rollout.max_new_tokens={most}."
            )


def value_at(schedule: Mapping[int, T], step: int, before: T) -> T:
    """Return the schedule's value in `step`, or `before` if it has not begun."""
    begun = [first for first in schedule if first <= step]
    return schedule[max(begun)] if begun else before
