"""A prompt's group of responses, while they are sampled and scored."""

import math
from collections.abc import Sequence
from typing import Any

from hybridrl.backends.engine import Request
from hybridrl.core.episode import Episode
from hybridrl.core.failures import failed, with_failures_last
from hybridrl.core.prompt import Prompt
from hybridrl.core.sampling import SamplingParams, seed_of
from hybridrl.core.stored import Place
from hybridrl.tasks.rewards import Score


class RolloutGroup:
    """One prompt's requests, and the headers and scores that have arrived, by request id."""

    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        seed: tuple[object, ...],
        step: int,
        version: int,
        is_trained: bool = True,
    ) -> None:
        """Make the requests. Each one's seed depends only on `seed` and its own number.

        The rewards are told `step`, and `version` steps have finished when the group starts.
        """
        self.prompt, self.step, self.version = prompt, step, version
        self.scheduled_limit: int | None = None
        """The most tokens of a response, if a schedule has set that."""
        tokens = [int(token) for token in prompt.tokens]
        rest = params, (), 0 if is_trained else None, prompt.images
        self.requests = [
            Request(f"{own:x}", tokens, params.max_new_tokens, own, *rest)
            for own in (seed_of(*seed, number) for number in range(params.n))
        ]
        self.episodes: dict[str, Episode] = {}
        self.scores: dict[str, Score] = {}
        self.index: int | None = None
        """The prompt's place in the training stream, if the buffer admitted it."""
        self.scorer: int | None = None
        """The rank of the reward worker that gets its episodes."""
        self.places: list[Place] = []
        """Where its episodes' bodies lie, once all have reached that worker."""
        self.is_scored_together = False
        self.columns: dict[str, Any] = {}
        self.context: dict[str, Any] = {}

    @property
    def is_sampled(self) -> bool:
        return len(self.episodes) == len(self.requests)

    @property
    def is_complete(self) -> bool:
        return len(self.scores) == len(self.requests)

    @property
    def has_reward_variance(self) -> bool:
        return len(set(rewards_of([self])) - {None}) > 1

    @property
    def pass_rate(self) -> float | None:
        """The mean of the reward's main part, kept within 0 and 1. A failure counts as 0."""
        scores = [self.scores[request.id] for request in self.requests]
        values = [0.0 if failed(each.status) else each.correct for each in scores]
        passed = [min(1.0, max(0.0, value)) for value in values if value is not None]
        return sum(passed) / len(passed) if passed else None

    def add_score(self, key: str, score: Score) -> None:
        """Complete the episode's header with its score, and with what the rewards were given."""
        self.scores[key], episode, prompt = score, self.episodes[key], self.prompt
        episode.prompt, episode.source, episode.row_id = prompt.messages, prompt.source, prompt.id
        episode.answer, episode.columns, episode.step = prompt.answer, self.columns, self.step
        episode.context = self.context | ({"episode_failed": True} if episode.failure else {})
        episode.status, episode.penalty = score.status, score.penalty
        episode.reward_parts, episode.reward_notes = score.parts, score.notes
        episode.main_part, episode.correct = score.main_part, score.correct
        episode.answered, episode.extracted = score.answered, score.extracted
        episode.error, episode.failed_parts = score.error, score.failed_parts


def episodes_of(groups: Sequence[RolloutGroup], first: int = 0) -> list[Episode]:
    """Return the groups' episodes with their final rewards, and number the groups from `first`."""
    numbered = [(n, x.episodes[r.id]) for n, x in enumerate(groups, first) for r in x.requests]
    for (number, episode), reward in zip(numbered, rewards_of(groups), strict=True):
        episode.group, episode.reward = number, reward
    return [episode for _, episode in numbered]


def rewards_of(groups: Sequence[RolloutGroup]) -> list[float | None]:
    """Return each episode's reward. A failure gets its group's lowest, or the lowest of all."""
    scores = [group.scores[request.id] for group in groups for request in group.requests]
    given = [each.penalty if failed(each.status) else each.reward for each in scores]
    lowered = with_failures_last(
        [math.nan if reward is None else reward for reward in given],
        [number for number, group in enumerate(groups) for _ in group.requests],
        [each.penalty if failed(each.status) else None for each in scores],
    )
    return [None if old is None else new for old, new in zip(given, lowered, strict=True)]
