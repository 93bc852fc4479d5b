"""Turning finished episodes into the input of the reward functions."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from hybridrl.core.batch import Episode
from hybridrl.core.sampling import decode_turn
from hybridrl.rollout.buffer import RolloutGroup
from hybridrl.tasks.rewards import Scorer
from hybridrl.tasks.rewards.score import Response, TrainingProgress
from hybridrl.tasks.rewards.shaping import no_verifier


@dataclass(frozen=True)
class Scoring:
    scorer: Scorer
    tokenizer: Any
    stop_tokens: Collection[int] = ()
    steps: int = 1
    epochs_per_step: float = 0.0

    def prepare(self, group: RolloutGroup) -> None:
        """Note on the group how it is to be scored, and all that scoring it again would need."""
        prompt, bindings = group.prompt, self.scorer.bindings(group.prompt)
        group.is_scored_together = any(x.needs_group for x in bindings)
        group.columns = {name: cell for x in bindings for name, cell in x.columns().items()}
        unverified = [x.part.name for x in bindings] == [no_verifier.__name__]
        context: dict[str, Any] = {
            "own_reward": no_verifier.__name__ if unverified else prompt.reward,
            "opens_reasoning": prompt.opens_reasoning,
            "reasoning_marks": list(prompt.reasoning_marks),
            "prompt_was_text": prompt.prompt_was_text,
        }
        if any(x.form == "trl" for x in bindings):
            context["progress"] = self._progress(group)._asdict()
        group.context = {name: value for name, value in context.items() if value}

    def decode(self, episode: Episode) -> str:
        """Return the text to judge: the last of several turns, or all but the stop token."""
        if any(each["role"] == "assistant" for each in episode.turns):
            return episode.response
        tokens = episode.tokens[episode.loss_mask.argmax() :].tolist()
        return decode_turn(self.tokenizer, tokens, self.stop_tokens)

    def responses(self, group: RolloutGroup, key: str) -> list[Response]:
        """Return the responses that can be scored now that the episode `key` has finished."""
        if not group.is_scored_together:
            return [self._response(group, key)]
        return [self._response(group, x.id) for x in group.requests] if group.is_sampled else []

    def _response(self, group: RolloutGroup, key: str) -> Response:
        episode = group.episodes[key]
        response = Response(
            key,
            group.prompt,
            episode.response,
            episode.sampled,
            episode.finish_reason,
            self._progress(group),
            earned=list(episode.turn_rewards.values()),
            failure=episode.failure,
        )
        if not group.is_scored_together:
            return response
        ids = episode.tokens[episode.loss_mask.argmax() :].tolist()
        return response._replace(together=len(group.requests), token_ids=ids, turns=episode.turns)

    def _progress(self, group: RolloutGroup) -> TrainingProgress:
        epoch = group.version * self.epochs_per_step
        return TrainingProgress(group.step, group.version, self.steps, epoch)
