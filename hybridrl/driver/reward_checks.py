"""Before launch: choosing a run's rewards, and checking that they can score its rows."""

import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from hybridrl.core.config.recipe import Recipe
from hybridrl.core.config.reward import AUTO, RewardSettings
from hybridrl.core.errors import InputError
from hybridrl.core.prompt import Prompt
from hybridrl.tasks.data import Prompts
from hybridrl.tasks.data.column_report import ColumnReport
from hybridrl.tasks.rewards import Scorer
from hybridrl.tasks.rewards.proof import SAMPLE_SIZE, prove_samples
from hybridrl.tasks.rewards.scorer import Binding
from hybridrl.tasks.rewards.shaping import no_verifier

log = logging.getLogger(__name__)

Players = Mapping[str, Callable[[Prompt], Mapping[str, Any]]]
"""Each gives the columns that an environment or an agent reads, and raises if one is missing."""

_NONE = (RewardSettings(name=no_verifier),)


def rewards_of(recipe: Recipe) -> tuple[RewardSettings, ...]:
    """Return the reward's parts. None is guessed where something else gives the signal."""
    needs_none = recipe.environment.gives_rewards or recipe.algorithm.name == "distill"
    return _NONE if needs_none and recipe.reward == AUTO else recipe.reward


def scorer_for(recipe: Recipe, prompts: Prompts, frozen: bool) -> Scorer:
    rewards = rewards_of(recipe)
    unanswered = (prompt.answer is None for prompt, _ in prompts.rows_in_use())
    if recipe.reward_model.path and rewards == AUTO and all(unanswered):
        if not all(prompt.reward for prompt in itertools.chain(*prompts.eval.values())):
            raise InputError(
                "Evaluation scores with `reward` alone, and this recipe has only a reward model. "
                "Set `reward`, or one for each source in data.eval"
                + ("." if frozen else ", or remove data.eval and data.eval_fraction.")
            )
        if recipe.reward_model.weight:
            rewards = _NONE
    return Scorer(rewards, {prompt.reward for prompt in examples_of(prompts)})


def scorable(prompts: Prompts, scorer: Scorer, players: Players) -> Prompts:
    """Leave out the rows that cannot be scored, and say what became of the others' columns."""

    def readers(prompt: Prompt) -> dict[str, Mapping[str, Any]]:
        given = {part.name: Binding(part, prompt).columns() for part in scorer.parts(prompt)}
        return {**given, **{name: columns_of(prompt) for name, columns_of in players.items()}}

    def check(prompt: Prompt) -> None:
        scorer.check(prompt)
        for columns_of in players.values():
            columns_of(prompt)
        column_report.add(prompt)

    column_report = ColumnReport(readers)
    prompts = prompts.scorable(check)
    column_report.log()
    return prompts


def prove(recipe: Recipe, scorer: Scorer, prompts: Prompts, first_rules: bool) -> None:
    try:
        scorer.check_sources()
        prove_samples(scorer, recipe.scoring, prompts.samples(SAMPLE_SIZE))
    except InputError as error:
        if not first_rules:
            raise
        log.warning(f"{error}\nThis run began before that was checked, so it goes on.")


def examples_of(prompts: Prompts) -> list[Prompt]:
    """Return one prompt for each source and reward."""
    evaluated = list(itertools.chain(*prompts.eval.values()))
    firsts = {(prompt.source, prompt.reward): prompt for prompt in reversed(evaluated)}
    return [*(prompts.train.examples() if prompts.train else ()), *firsts.values()]
