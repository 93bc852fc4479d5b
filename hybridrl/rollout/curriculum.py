"""The curriculum: which prompt each place in the stream gets, and how long its responses may be.

What it knows changes only when a step takes its groups. So without staleness the prompts of a step,
the replacements of dynamic sampling included, do not depend on the order in which groups end.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hybridrl.core.config.curriculum import CurriculumSettings, value_at
from hybridrl.core.errors import InputError
from hybridrl.core.prompt import Prompt
from hybridrl.rollout.drawing import Drawer, check_weights
from hybridrl.rollout.group import RolloutGroup
from hybridrl.rollout.hook import KEY, Choice, PromptHook, hook_of
from hybridrl.rollout.pass_rates import PassRates
from hybridrl.rollout.source import Position
from hybridrl.tasks.data import PromptStream
from hybridrl.tasks.data.made_rows import PromptTooLong

log = logging.getLogger(__name__)

Reader = Callable[[Mapping[str, Any], str], Prompt]
"""Makes a prompt of a row. The text names who made the row, for errors."""

_EMPTY_CALLS = 100
"""The hook may give nothing so many times in a row, beside one pass over the data."""


def check_curriculum(settings: CurriculumSettings, stream: PromptStream | None) -> None:
    if settings.hook:
        hook_of(settings.hook)
    if stream:
        check_weights(settings.weights, stream)


class Curriculum:
    """Keeps the pass rates. With no setting it gives the stream's own order."""

    def __init__(
        self,
        settings: CurriculumSettings,
        stream: PromptStream,
        per_step: int,
        read: Reader,
        start: Position,
    ) -> None:
        """`start` may be from a run with other settings, from which this one branches."""
        self.settings, self._stream, self._per_step, self.read = settings, stream, per_step, read
        saved = start.steering or {}
        saved = saved if saved.get("data") == stream.fingerprint else {}
        self._rates = PassRates(stream.size, saved.get("rates"))
        self._drawer, self._hook = None, None
        if settings.chooses_prompts:
            self._drawer = Drawer(settings, stream, self._rates, start.consumed, saved.get("drawn"))
        if settings.hook:
            self._hook = PromptHook(settings.hook, stream, self._rates, saved.get("hook"))
        owed = dict(saved.get("owed", ()))
        self._chosen: dict[int, tuple[Choice, Prompt | None]] = {
            index: (owed[index] if index in owed else stream.number_at(index), None)
            for index in start.owed
        }
        """By place in the stream, what has been handed out and no step has taken."""
        self._waiting: deque[tuple[Choice, Prompt | None]] = deque(
            (choice, None) for choice in saved.get("waiting", ())
        )
        """What the hook has returned, and no place has yet."""
        self._too_long, self._has_warned = 0, False

    def limit(self, step: int) -> int | None:
        """Return the most tokens of a response that starts in `step`, if a schedule says so."""
        return value_at(self.settings.max_new_tokens, step, None)

    def prompt_at(self, index: int, step: int) -> Prompt:
        """Choose the prompt of a place in the stream. New places must come in order."""
        while True:
            is_owed = index in self._chosen
            choice, prompt = self._chosen.pop(index) if is_owed else self._next(index, step)
            if prompt := prompt or self._prompt_of(choice):
                self._chosen[index] = choice, prompt
                return prompt

    def release(self, index: int) -> None:
        """Forget a place whose prompt went to a user's loop, and so gets no pass rate."""
        del self._chosen[index]

    def record(self, step: int, groups: Sequence[RolloutGroup]) -> dict[str, float]:
        """Take in all groups that `step` drew, have the hook choose for the next, give metrics."""
        scored = [(self._chosen.pop(x.index)[0], x) for x in groups if x.index is not None]
        if self.settings.reads_pass_rates:
            self._check_scale(groups)
        numbers = []
        for choice, group in scored:
            if isinstance(choice, int) and (rate := group.pass_rate) is not None:
                self._rates.add(choice, rate)
                numbers.append(choice)
        metrics = self._rates.metrics()
        if self._drawer:
            self._drawer.update(np.unique(np.array(numbers, int)))
            if self.settings.retire_after:
                metrics["prompts/retired"] = int(np.count_nonzero(self._drawer.retired))
        if self._hook:
            # Now, and not when the next step begins: a checkpoint does not keep these groups.
            self._ask_hook(step + 1, scored)
            metrics["prompts/made"] = sum(not isinstance(choice, int) for choice, _ in scored)
            metrics["prompts/waiting"] = len(self._waiting)
            metrics["prompts/too_long"], self._too_long = self._too_long, 0
        return metrics

    def saved(self, owed: Iterable[int]) -> dict[str, Any]:
        """Return `Position.steering` for a position that owes these places."""
        saved = {"data": self._stream.fingerprint, "rates": self._rates.saved()}
        return saved | {
            "owed": [[index, self._chosen[index][0]] for index in owed],
            "waiting": [choice for choice, _ in self._waiting],
            "drawn": self._drawer and self._drawer.saved(),
            "hook": self._hook and self._hook.saved(),
        }

    def rows(self) -> Iterator[dict[str, Any]]:
        """Describe each prompt that has a pass rate."""
        table, retired = self._rates.table, self._drawer.retired if self._drawer else None
        for number in self._rates.seen.tolist():
            prompt, groups = self._stream.numbered(number), int(table["groups"][number])
            yield {
                "row_id": prompt.id,
                "source": prompt.source,
                "pass_rate": round(float(table["rate"][number]), 6),
                "overall": round(float(table["passed"][number]) / groups, 6),
                "groups": groups,
                "retired": retired is not None and bool(retired[number]),
            }

    def _next(self, index: int, step: int) -> tuple[Choice, Prompt | None]:
        if self._hook:
            calls = _EMPTY_CALLS + self._stream.epoch_size // self._per_step
            while not self._waiting and calls:
                self._ask_hook(step, [])
                calls -= 1
            if not self._waiting:
                raise InputError(
                    f"{KEY} gives no usable prompt for step {step}, though it was asked for more "
                    "than a pass over the data. Have it return its `prompts` when it has no others."
                )
        if self._waiting:
            return self._waiting.popleft()
        return self._drawer.draw(step) if self._drawer else self._stream.number_at(index), None

    def _ask_hook(self, step: int, scored: Sequence[tuple[Choice, RolloutGroup]]) -> None:
        assert self._hook and self._drawer
        count = self._per_step - len(self._waiting) if self._hook.takes_prompts else 0
        for choice in self._hook(step, [self._drawer.draw(step) for _ in range(count)], scored):
            if prompt := self._prompt_of(choice):
                self._waiting.append((choice, prompt))

    def _prompt_of(self, choice: Choice) -> Prompt | None:
        """Return None for a made row that is too long, which is dropped as the data's are."""
        if isinstance(choice, int):
            return self._stream.numbered(choice)
        try:
            return self.read(choice, KEY)
        except PromptTooLong as error:
            if not self._has_warned:
                log.warning(f"{error} Such rows are dropped, and counted in prompts/too_long.")
            self._too_long, self._has_warned = self._too_long + 1, True
            return None

    def _check_scale(self, groups: Sequence[RolloutGroup]) -> None:
        key = self.settings.keys_in_use[0]
        scores = [x for group in groups for x in group.scores.values() if x.status == "ok"]
        if scores and not any(x.main_part for x in scores) and not len(self._rates.seen):
            raise InputError(
                f"{key} needs pass rates, and no part of the reward says whether a response is "
                "right. Set `reward`, or remove that key."
            )
        for score in scores:
            if (score.correct or 0) > 1 + 1e-6:
                raise InputError(
                    f"{key} takes 1 for a right response, and {score.main_part} gave "
                    f"{score.correct:g}. Have it give at most 1, and scale it with its `weight`."
                )
