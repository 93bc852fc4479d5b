"""What a step trains on, at its largest: the same few numbers for rollouts and for a data set."""

from dataclasses import dataclass

from hybridrl.core.config.algorithm import ON_PAIRS
from hybridrl.core.config.recipe import Recipe


@dataclass(frozen=True)
class Workload:
    groups: int
    group_size: int
    prompt_tokens: int
    response_tokens: int
    """The most that follow a prompt. An agent may fill the rest of its context."""
    shares_prompts: bool
    from_data: bool = False
    """Whether the rows are a data set's. Their groups are never cut, they have any length up to
    the longest, and any token but the first may be trained, or shared with another branch."""

    @property
    def row_tokens(self) -> int:
        return self.prompt_tokens + self.response_tokens

    @property
    def group_tokens(self) -> int:
        return self._tokens_of(self.group_size)

    @property
    def least_tokens(self) -> int:
        """The most that are never cut, and so fill a micro-batch whatever its limit is."""
        return self.group_tokens if self.from_data else self.row_tokens

    def pieces_of_group(self, token_limit: int) -> list[int]:
        """Count the tokens in each piece of a group that is cut. Each repeats the prompt."""
        room, size = max(token_limit, self.least_tokens) - self._shared, self.group_size
        together = room // (self.row_tokens - self._shared)
        return [self._tokens_of(min(together, size - first)) for first in range(0, size, together)]

    @property
    def _shared(self) -> int:
        return self.prompt_tokens - 1 if self.shares_prompts else 0

    def _tokens_of(self, rows: int) -> int:
        return self._shared + rows * (self.row_tokens - self._shared)


def workload_of(recipe: Recipe, prompt_tokens: int, row_tokens: int) -> Workload:
    """Describe a step whose longest row has `row_tokens`. A data set's prompts do not matter."""
    shares, rollout = "share_prompts" not in recipe.run.savings_off, recipe.rollout
    if recipe.is_supervised:
        size = 2 if recipe.algorithm.name in ON_PAIRS else 1
        return Workload(recipe.train.rows_per_step, size, 1, row_tokens - 1, shares, from_data=True)
    response = row_tokens - prompt_tokens
    return Workload(rollout.prompts_per_step, rollout.group_size, prompt_tokens, response, shares)
