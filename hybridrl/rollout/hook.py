"""The user's function that chooses or makes prompts, and the rows that it is shown."""

import copy
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from hybridrl.core import plugins
from hybridrl.core.errors import HybridRLError, InputError, RunError
from hybridrl.core.prompt import Prompt
from hybridrl.core.sampling import seed_of
from hybridrl.rollout.group import RolloutGroup
from hybridrl.rollout.pass_rates import PassRates
from hybridrl.tasks.data import PromptStream
from hybridrl.tasks.data.made_rows import as_stored, cells_of

KEY = "curriculum.hook"
_ARGUMENTS = ("prompts", "step", "scored", "data", "pass_rates", "state", "seed")

Choice = int | dict[str, Any]
"""A prompt of the data by its number, or a row that was made, as JSON values."""


class ShownRow(dict[str, Any]):
    """A row's cells. What the run knows of it is in attributes, which no column can hide."""

    def __init__(self, choice: Choice, prompt: Prompt, pass_rate: float | None) -> None:
        self._choice, self._cells = choice, cells_of(prompt) if isinstance(choice, int) else choice
        super().__init__(copy.deepcopy(self._cells))
        self.source, self.pass_rate = prompt.source, pass_rate
        self.is_made = not isinstance(choice, int)

    def unless_edited(self) -> Choice | None:
        # A NaN is not equal to itself, but containers compare by identity first.
        return self._choice if self == self._cells else None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class ScoredRow(ShownRow):
    """A row with the group that was just sampled for it. Its `pass_rate` is that group's."""

    def __init__(self, choice: Choice, group: RolloutGroup) -> None:
        super().__init__(choice, group.prompt, group.pass_rate)
        self.rewards = [group.scores[request.id].reward for request in group.requests]
        self._places = group.places

    @functools.cached_property
    def responses(self) -> list[str]:
        """Fetch the texts, which the driver holds only for a hook that reads them."""
        return [stored.fetch()[index]["response"] for stored, index in self._places]


class AllRows(Sequence[ShownRow]):
    """The training rows, each of which is decoded when it is read."""

    def __init__(self, stream: PromptStream, rates: PassRates) -> None:
        self._stream, self._rates, self._numbers = stream, rates, np.unique(stream.numbers())

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> ShownRow: ...
    @overload
    def __getitem__(self, index: slice) -> list[ShownRow]: ...
    def __getitem__(self, index: int | slice) -> ShownRow | list[ShownRow]:
        if isinstance(index, slice):
            return [self.numbered(number) for number in self._numbers[index].tolist()]
        return self.numbered(int(self._numbers[index]))

    def numbered(self, number: int) -> ShownRow:
        return ShownRow(number, self._stream.numbered(number), self._rates.of(number))

    def pass_rates(self) -> np.ndarray:
        table = self._rates.table
        return np.where(table["groups"] > 0, table["rate"], np.nan)[self._numbers]


def hook_of(named: str | Callable[..., Any]) -> tuple[Callable[..., Any], list[str]]:
    """Load the function, and name the arguments that it takes."""
    function = plugins.resolve(named, KEY) if isinstance(named, str) else named
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise InputError(f"{KEY}: {named} must be a plain function that returns a list of rows.")
    own = inspect.signature(function).parameters.values()
    by_name = [x for x in own if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    for each in by_name:
        is_given = each.name in _ARGUMENTS and each.kind != each.POSITIONAL_ONLY
        if each.default is each.empty and not is_given:
            known = ", ".join(_ARGUMENTS)
            raise InputError(f"{KEY} cannot be given '{each.name}'. It may take, by name: {known}.")
    if any(each.kind == each.VAR_KEYWORD for each in own):
        return function, list(_ARGUMENTS)
    return function, [each.name for each in by_name if each.name in _ARGUMENTS]


class PromptHook:
    """Calls the function, and keeps what it needs to give the same answers after a resume."""

    def __init__(
        self,
        named: str | Callable[..., Any],
        stream: PromptStream,
        rates: PassRates,
        saved: Mapping[str, Any] | None,
    ) -> None:
        self._function, self._takes = hook_of(named)
        self._seed, self._rows = stream.seed, AllRows(stream, rates)
        self._calls: int = saved["calls"] if saved else 0
        self._state: str = saved["state"] if saved else "{}"
        """As JSON text, so that the function gets the same values whether or not it resumed."""

    def saved(self) -> dict[str, Any]:
        return {"calls": self._calls, "state": self._state}

    @property
    def takes_prompts(self) -> bool:
        return "prompts" in self._takes

    def __call__(
        self, step: int, offered: Sequence[int], scored: Iterable[tuple[Choice, RolloutGroup]]
    ) -> list[Choice]:
        state = json.loads(self._state)
        arguments: dict[str, Callable[[], Any]] = {
            "prompts": lambda: [self._rows.numbered(number) for number in offered],
            "step": lambda: step,
            "scored": lambda: [ScoredRow(*each) for each in scored],
            "data": lambda: self._rows,
            "pass_rates": self._rows.pass_rates,
            "state": lambda: state,
            "seed": lambda: seed_of(self._seed, "hook", self._calls) % 2**32,
        }
        try:
            rows = self._function(**{name: arguments[name]() for name in self._takes})
            is_a_list = isinstance(rows, Iterable) and not isinstance(rows, str | Mapping)
            rows = list(rows) if is_a_list else rows
        except HybridRLError:
            raise
        except Exception as error:
            raise RunError(f"{KEY} raised {error!r} for step {step}.") from error
        if not is_a_list:
            raise InputError(f"{KEY} returned {rows!r:.60}. Return a list of rows.")
        try:
            self._state, self._calls = json.dumps(state), self._calls + 1
        except (TypeError, ValueError) as error:
            raise InputError(f"{KEY}: its state must hold only JSON values ({error}).") from None
        return [_choice_of(row) for row in rows]


def _choice_of(row: Any) -> Choice:
    if isinstance(row, ShownRow) and (choice := row.unless_edited()) is not None:
        return choice
    return as_stored(row, KEY)
