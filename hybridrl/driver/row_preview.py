"""`hybridrl data`: each row as it is understood and, given a model, the tokens that are trained."""

import itertools
import logging
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from hybridrl.core.config.recipe import Recipe
from hybridrl.core.prompt import EncodedReply, Prompt
from hybridrl.tasks.data import Prompts, ReplyRules, check_files, load_prompts, understand_sources
from hybridrl.tasks.data.column_report import ColumnReport
from hybridrl.tasks.data.reply_tokens import branches_in

log = logging.getLogger(__name__)

Shown = dict[str, Any]


def preview_rows(recipe: Recipe) -> Generator[Shown, None, None]:
    """Describe each row that a run would use, and then log what became of the columns."""
    check_files(recipe.data)
    is_scored = recipe.generates  # Nothing else reads an answer.
    column_report = ColumnReport(None if is_scored else lambda _: {})
    for prompt, shown in _with_tokens(recipe) if recipe.model.path else _without_tokens(recipe):
        about: Shown = {"prompt": prompt.messages}
        if is_scored:
            about["answer"] = prompt.answer
        if is_scored and prompt.reward:
            about["reward"] = prompt.reward
        if "right_label" in prompt.columns:
            about["right_label"] = prompt.columns["right_label"]
        if prompt.template_args:
            about["template_args"] = prompt.template_args
        yield about | shown
        column_report.add(prompt)
    column_report.log()
    if recipe.is_supervised and not recipe.model.path:
        log.info(
            "Add model.path=NAME to see which tokens are trained, and which rows are too long."
        )


def _without_tokens(recipe: Recipe) -> Iterator[tuple[Prompt, Shown]]:
    name = recipe.algorithm.name
    rules = ReplyRules(name, None, None, generates=False) if recipe.is_supervised else None
    for _, prompts in understand_sources(recipe.data, replies=rules):
        for prompt, row in prompts:
            replies = row.dialogue.replies if row.dialogue else ()
            yield prompt, _named([{"messages": messages} for messages in replies])


def _with_tokens(recipe: Recipe) -> Iterator[tuple[Prompt, Shown]]:
    prompts, tokenizer = _loaded(recipe)
    sets = {"": prompts.train.rows_in_use() if prompts.train else iter(())}
    sets |= {x: zip(prompts.eval[x], prompts.eval_places[x], strict=True) for x in prompts.eval}
    for name, rows in sets.items():
        for prompt, where in rows:
            shown: Shown = {"row": where, **({"eval": name} if name else {})}
            if not prompt.replies:
                shown |= {"tokens": prompt.tokens, "text": tokenizer.decode(prompt.tokens)}
            yield prompt, shown | _named([_described(x, tokenizer) for x in prompt.replies])


def _loaded(recipe: Recipe) -> tuple[Prompts, Any]:
    """Load the rows as a run does, with the model's tokenizer and without its weights."""
    from hybridrl.backends.hf.shape import context_of
    from hybridrl.backends.hf.tokenizer import load_tokenizer
    from hybridrl.driver import models
    from hybridrl.driver.seeing import possible_vision
    from hybridrl.driver.stored_models import with_same_configs
    from hybridrl.tasks.environments.agent_loop import AgentLoop

    model, data, environment = recipe.model, recipe.data, recipe.environment
    policy = models.policy_source(with_same_configs(recipe).model, weights=False)
    key = "model.tokenizer" if model.tokenizer else "model.path"
    tokenizer = load_tokenizer(models.tokenizer_folder(model, policy), model.trust_remote_code, key)
    encoder = rules = None
    if environment.name or environment.tools:
        stop_tokens = models.stop_tokens(policy, tokenizer, recipe.rollout.stop_tokens)
        encoder = AgentLoop(environment, data, tokenizer, stop_tokens).chat
    if recipe.is_supervised:
        rules = ReplyRules(
            recipe.algorithm.name,
            data.max_row_tokens or context_of(policy.config().get_text_config()),
            data.max_prompt_tokens if recipe.limits_prompts else None,
            recipe.generates,
        )
    seed, vision = recipe.run.seed, possible_vision(recipe, policy)
    prompts = load_prompts(data, tokenizer, seed, True, encoder, replies=rules, vision=vision)
    return prompts, tokenizer


def _named(replies: Sequence[Shown]) -> Shown:
    names = ["completion"] if len(replies) == 1 else ["chosen", "rejected"]
    return dict(zip(names, replies, strict=False))


def _described(reply: EncodedReply, tokenizer: Any) -> Shown:
    """Describe each branch. A token that several share is trained, once, in the first of them."""
    mask, branches = reply.loss_mask.copy(), []
    for places in branches_in(reply):
        tokens, trained = reply.tokens[places].tolist(), mask[places].astype(int).tolist()
        mask[places] = False
        runs = itertools.groupby(zip(trained, tokens, strict=True), lambda each: each[0])
        text = [
            {"trained" if is_trained else "untrained": tokenizer.decode([x for _, x in run])}
            for is_trained, run in runs
        ]
        branches.append({"text": text, "tokens": tokens, "loss_mask": trained})
    return {"messages": reply.messages, "branches": branches}
