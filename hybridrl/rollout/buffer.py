"""The rollout buffer: groups of episodes, from their prompt's admission until a step takes them."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from hybridrl.core.errors import RunError
from hybridrl.core.failures import failed
from hybridrl.core.prompt import Prompt
from hybridrl.core.sampling import SamplingParams
from hybridrl.rollout.group import RolloutGroup, rewards_of
from hybridrl.rollout.source import Position
from hybridrl.tasks.data import PromptStream

if TYPE_CHECKING:
    from hybridrl.rollout.curriculum import Curriculum

log = logging.getLogger(__name__)


class Backlog:
    """Bounds staleness, by deciding which prompts may start and which groups a step may take.

    A group that starts under weights of version v must be trained by step v + 1 + max_staleness,
    its deadline. `admit` starts a group only if a step up to that deadline has room. `choose` waits
    for a slow group if skipping it would make it miss its deadline. So none is dropped for its age.

    Prompts go by their place in the stream. `step` is always the next step to take a batch.
    """

    def __init__(self, per_step: int, max_staleness: int, last_step: int, start: Position) -> None:
        self.per_step, self.max_staleness, self._last_step = per_step, max_staleness, last_step
        self._consumed, self._owed = start.consumed, deque(start.owed)
        self._deadlines: dict[int, int] = {}
        """In the order of their start, which is also that of their deadlines."""

    @property
    def position(self) -> Position:
        return Position(self._consumed, (*self._deadlines, *self._owed))

    def draw(self) -> int:
        """Take the next prompt from the stream, with no deadline."""
        if self._owed:
            return self._owed.popleft()
        self._consumed += 1
        return self._consumed - 1

    def admit(self, version: int, step: int) -> int | None:
        """Take the next prompt, if there is room for it in a step that is soon enough."""
        deadline = min(version + 1 + self.max_staleness, self._last_step)
        if len(self._deadlines) >= (deadline - step + 1) * self.per_step:
            return None
        index = self.draw()
        self._deadlines[index] = deadline
        return index

    def choose(self, step: int, is_ready: Callable[[int], bool]) -> list[int] | None:
        """Return the oldest ready groups, if they fill the step and the others can wait."""
        chosen: list[int] = []
        left = 0
        for index, deadline in self._deadlines.items():
            if len(chosen) < self.per_step and is_ready(index):
                chosen.append(index)
            elif (left := left + 1) > (deadline - step) * self.per_step:
                return None
        return chosen if len(chosen) == self.per_step else None

    def remove(self, index: int) -> None:
        del self._deadlines[index]


class RolloutBuffer:
    """Holds the training groups that are in flight, or complete and not yet trained on."""

    def __init__(
        self,
        prompts: PromptStream | Sequence[Prompt],
        backlog: Backlog,
        params: SamplingParams,
        seed: int,
        rounds: int = 1,
        max_decoding: int | None = None,
        curriculum: "Curriculum | None" = None,
    ) -> None:
        """With `rounds` above 1, dynamic sampling replaces groups of equal rewards, as in DAPO.

        A `curriculum` chooses among the `prompts`, and is told how each group has done.
        """
        self.backlog, self.params, self.seed, self.curriculum = backlog, params, seed, curriculum
        self._prompts, self._rounds = prompts, rounds
        self._max_decoding = max(params.n, max_decoding or backlog.per_step * params.n)
        self.step = 0
        self.groups: dict[int, RolloutGroup] = {}
        self._dropped: dict[int, RolloutGroup] = {}
        self._sampled: set[int] = set()
        self._complete: set[int] = set()

    @property
    def position(self) -> Position:
        consumed, owed, _ = self.backlog.position
        if not self.curriculum:
            return Position(consumed, owed)
        if self.curriculum.settings.chooses_prompts:  # It has not heard of the dropped ones yet.
            owed = (*sorted(self._dropped), *owed)
        return Position(consumed, owed, self.curriculum.saved(owed))

    @property
    def settings_of_batches(self) -> list[str]:
        """The settings in use that act only on the groups that `admit` starts."""
        staleness = self.backlog.max_staleness
        return [
            *[f"algorithm.sampling_rounds={self._rounds}"] * (self._rounds > 1),
            *[f"rollout.max_staleness={staleness}"] * (staleness > 0),
            *(self.curriculum.settings.keys_in_use if self.curriculum else ()),
        ]

    def begin(self, step: int) -> None:
        if self.groups and step > self.step:
            raise RunError(
                f"The loop did not call next_batch in step {self.step}, so the groups in flight "
                "would pass rollout.max_staleness. Call it in every step, or set that to 0."
            )
        self.step = step

    def next_prompts(self, step: int) -> list[Prompt]:
        prompts = []
        for _ in range(self.backlog.per_step):
            prompts.append(self._prompt_at(index := self.backlog.draw(), step))
            if self.curriculum:
                self.curriculum.release(index)
        return prompts

    def group_of(
        self,
        prompt: Prompt,
        params: SamplingParams,
        seed: tuple[object, ...],
        version: int,
        step: int,
    ) -> RolloutGroup:
        """Make a group to train on, under the length limit of `step`."""
        limit = self.curriculum.limit(step) if self.curriculum else None
        params = replace(params, max_new_tokens=limit) if limit else params
        group = RolloutGroup(prompt, params, (self.seed, *seed), version + 1, version)
        group.scheduled_limit = limit
        return group

    def admit(self, version: int, decoding: int) -> RolloutGroup | None:
        """Start one more group beside `decoding` episodes, if staleness and concurrency allow."""
        if decoding + self.params.n > self._max_decoding:
            return None
        if (index := self.backlog.admit(version, self.step)) is None:
            return None
        step, place = divmod(index, self.backlog.per_step)
        prompt = self._prompt_at(index, self.step)
        group = self.group_of(prompt, self.params, (step + 1, place), version, self.step)
        group.index, self.groups[index] = index, group
        return group

    def note_sampled(self, group: RolloutGroup) -> None:
        if group.index is not None:
            (self._sampled.add if group.is_sampled else self._sampled.discard)(group.index)

    def filter(self, group: RolloutGroup) -> None:
        """Take in a complete group. Dynamic sampling may drop one of equal rewards."""
        if group.index is None:
            return
        self._complete.add(group.index)
        may_drop = len(self._dropped) < (self._rounds - 1) * self.backlog.per_step
        if may_drop and not group.has_reward_variance:
            self._dropped[group.index] = self._remove(group.index)

    def is_sampled(self) -> bool:
        """Return whether the step's batch waits for nothing but scores."""
        return bool(self._chosen_among(self._sampled))

    def is_complete(self) -> bool:
        return bool(self._chosen_among(self._complete))

    def take(self) -> tuple[list[RolloutGroup], list[RolloutGroup], dict[str, float]]:
        """Remove the step's groups. Return those to train on, all that were drawn, and metrics."""
        chosen = {index: self._remove(index) for index in self._chosen_among(self._complete)}
        drawn = [group for _, group in sorted((chosen | self._dropped).items())]
        complete = [group for group in self.groups.values() if group.is_complete]
        metrics: dict[str, float] = {
            "queue/depth": len(complete),
            "queue/in_flight": len(self.groups) - len(complete),
        }
        kept = drawn
        if self._rounds > 1:
            kept = [group for group in drawn if group.has_reward_variance]
            metrics |= self._sampling_metrics(drawn, len(kept))
        if self.curriculum:
            metrics |= self.curriculum.record(self.step, drawn)
            if self.curriculum.settings.max_new_tokens:
                limit = self.curriculum.limit(self.step)
                metrics["response/limit"] = limit or self.params.max_new_tokens
        self.step, self._dropped = self.step + 1, {}
        for group in complete:
            self.filter(group)  # Again, since the new step has rounds of its own.
        return kept or drawn[: self.backlog.per_step], drawn, metrics

    def _prompt_at(self, index: int, step: int) -> Prompt:
        return self.curriculum.prompt_at(index, step) if self.curriculum else self._prompts[index]

    def _chosen_among(self, ready: set[int]) -> list[int]:
        if len(ready) < self.backlog.per_step:  # Choosing looks at every group.
            return []
        return self.backlog.choose(self.step, ready.__contains__) or []

    def _remove(self, index: int) -> RolloutGroup:
        self.backlog.remove(index)
        self._sampled.discard(index)
        self._complete.discard(index)
        return self.groups.pop(index)

    def _sampling_metrics(self, drawn: list[RolloutGroup], kept: int) -> dict[str, float]:
        flat = [each.scores[each.requests[0].id] for each in drawn if not each.has_reward_variance]
        right = sum((x.correct or 0) > 0 and not failed(x.status) for x in flat) / len(drawn)
        wrong = len(flat) / len(drawn) - right
        rewards = [reward for reward in rewards_of(drawn) if reward is not None]
        if kept < self.backlog.per_step:
            log.warning(
                f"Step {self.step}: only {kept} of {len(drawn)} groups had rewards that "
                f"differ ({right:.0%} all right, {wrong:.0%} all wrong), so it trains on fewer. "
                "Raise algorithm.sampling_rounds, or use data nearer the model's level."
            )
        return {
            "sampling/groups_drawn": len(drawn),
            "sampling/all_right": right,
            "sampling/all_wrong": wrong,
            "sampling/reward": sum(rewards) / max(1, len(rewards)),
        }
