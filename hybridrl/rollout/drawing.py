"""Drawing prompts by their pass rates, and sources by weights that follow a schedule."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from hybridrl.core.config.curriculum import CurriculumSettings, value_at
from hybridrl.core.errors import InputError
from hybridrl.rollout.pass_rates import PassRates
from hybridrl.tasks.data import PromptStream
from hybridrl.tasks.data.stream import random_state

log = logging.getLogger(__name__)

_CERTAIN = 250
"""Chances are whole parts of this, so that their sums are exact."""
_LEAST_CHANCE = 0.02
"""A solved prompt may be forgotten, which only drawing it again can show."""


def chance_by_difficulty(rates: np.ndarray) -> np.ndarray:
    """Return 4 p (1 - p), the variance of a response's outcome over its largest, above p = 0.5.

    Below that it is 1: a prompt that is seldom solved needs many tries before it teaches anything.
    """
    return np.where(rates < 0.5, 1, np.maximum(4 * rates * (1 - rates), _LEAST_CHANCE))


def weights_at(
    step: int, schedules: Mapping[str, Mapping[int, float]], stream: PromptStream
) -> list[float]:
    """Return each source's weight. Beside one that has a weight, one that has none has 1."""
    return [
        value_at(schedules.get(part.name, {}), step, part.weight if stream.is_weighted else 1.0)
        for part in stream.parts
    ]


def check_weights(schedules: Mapping[str, Mapping[int, float]], stream: PromptStream) -> None:
    names = [part.name for part in stream.parts]
    for name in schedules.keys() - set(names):
        raise InputError(
            f"curriculum.weights: data.train has no source '{name}'. It has {', '.join(names)}. "
            "Use one of those, or give a source that `name`."
        )
    for step in sorted({step for schedule in schedules.values() for step in schedule}):
        if not any(weights_at(step, schedules, stream)):
            raise InputError(f"curriculum.weights: in step {step} every weight is 0. Raise one.")


class Drawer:
    """Goes through each source in the stream's order, and takes each prompt with its chance.

    So no prompt comes twice in a pass, and a new one is never passed over. Sources that have
    weights keep their shares. Without weights, a source's share follows its prompts' chances.
    """

    def __init__(
        self,
        settings: CurriculumSettings,
        stream: PromptStream,
        rates: PassRates,
        consumed: int,
        saved: Mapping[str, Any] | None,
    ) -> None:
        self._settings, self._stream, self._rates = settings, stream, rates
        self._places: list[int] = list(saved["places"]) if saved else stream.places_after(consumed)
        self._credits: list[float] = list(saved["credits"]) if saved else [0.0] * len(stream.parts)
        self._lots = functools.lru_cache(2 * len(stream.parts))(self._lots_of)
        self._copies = np.bincount(stream.numbers(), minlength=stream.size)
        self._chances = np.full(stream.size, _CERTAIN, np.uint8)
        starts = stream.first_numbers[:-1]
        self._totals = _CERTAIN * np.add.reduceat(self._copies, starts)
        self._has_warned = False
        self.update(rates.seen)

    def saved(self) -> dict[str, Any]:
        return {"places": list(self._places), "credits": list(self._credits)}

    @property
    def retired(self) -> np.ndarray:
        """For each prompt, whether it is retired."""
        return self._chances == 0

    def update(self, numbers: np.ndarray) -> None:
        """Follow the pass rates of these prompts, none of which is named twice."""
        table, chances = self._rates.table, np.ones(len(numbers))
        if self._settings.by_difficulty:
            chances = chance_by_difficulty(table["rate"][numbers].astype(np.float64))
        if self._settings.retire_after:
            chances[table["streak"][numbers] >= self._settings.retire_after] = 0
        parts = np.rint(chances * _CERTAIN).astype(np.int64)
        sources = np.searchsorted(self._stream.first_numbers, numbers, "right") - 1
        np.add.at(self._totals, sources, (parts - self._chances[numbers]) * self._copies[numbers])
        self._chances[numbers] = parts

    def draw(self, step: int) -> int:
        """Return the number of the next prompt."""
        if not (weights := self._weights(step)).any():
            self._bring_back(step)
            weights = self._weights(step)
        # Smooth weighted round-robin: the source that is furthest behind its share goes next.
        credits = np.where(weights > 0, self._credits + weights / weights.sum(), 0)
        source = int(np.where(weights > 0, credits, -np.inf).argmax())
        credits[source] -= 1
        self._credits = credits.tolist()
        return self._next_of(source)

    def _weights(self, step: int) -> np.ndarray:
        if not (self._stream.is_weighted or self._settings.weights):
            return self._totals
        return (self._totals > 0) * np.array(weights_at(step, self._settings.weights, self._stream))

    def _bring_back(self, step: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Step {step}: every prompt that could be drawn is retired, so all come back, as "
                "they will whenever that happens. The model has solved this data. Add harder data."
            )
        numbers = np.flatnonzero(self.retired)
        self._rates.end_streaks(numbers)
        self.update(numbers)

    def _next_of(self, source: int) -> int:
        span, first = 16, self._stream.first_numbers[source]
        while True:
            passes, at = divmod(self._places[source], len(self._stream.parts[source].rows))
            numbers = first + self._stream.order(source, passes)[at : at + span]
            taken = np.flatnonzero(
                self._lots(source, passes)[at : at + span] < self._chances[numbers]
            )
            self._places[source] += int(taken[0]) + 1 if len(taken) else len(numbers)
            if len(taken):
                return int(numbers[taken[0]])
            span = min(4 * span, self._stream.size)

    def _lots_of(self, source: int, passes: int) -> np.ndarray:
        draws = random_state(self._stream.seed, "lots", source, passes)
        return draws.randint(_CERTAIN, size=len(self._stream.parts[source].rows), dtype=np.uint8)
