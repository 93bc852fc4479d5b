"""A run's logged rollouts, or an evaluation's responses, as rows to train on.

A single response is read as text, so that any model can learn from it. A log lacks the tools'
descriptions and most of an agent's messages, so those episodes keep their logged tokens.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hybridrl.core.config.data import DataSettings
from hybridrl.core.errors import InputError
from hybridrl.core.images import ImageSpan
from hybridrl.core.prompt import EncodedReply, Prompt
from hybridrl.tasks.data.messages import Message, to_messages
from hybridrl.tasks.data.row import Dialogue, Row, RowImages, Survey, is_blank, structure_in
from hybridrl.tasks.reasoning import split_turn

_AS_ABOVE = {"$type": "as_above"}
_KEYS = {"group", "prompt", "response", "tokens", "loss_mask"}


def is_logged(row: Row) -> bool:
    return row.values.keys() >= _KEYS


def with_whole_episodes(rows: Iterable[Row]) -> Iterator[Row]:
    """Make one row of each logged episode's lines, with its dialogue. Pass other rows on."""

    def episode_of(row: Row) -> object:
        forks = is_logged(row) and structure_in(row.values.get("spans"))
        return (row.file, row.values.get("episode")) if forks else object()

    above: dict[str, Any] = {}
    group = None
    for _, (row, *others) in itertools.groupby(rows, episode_of):
        if not is_logged(row):
            yield from (row, *others)
            continue
        lines = [{k: _parsed(k, x) for k, x in each.values.items()} for each in (row, *others)]
        if group != (group := (row.file, row.values["group"])):
            above = {}
        try:
            # A long cell is only on the first line of its group.
            cells = (lines[0].get("columns") or {}) | {"answer": lines[0].get("answer")}
            above = {k: above.get(k) if x == _AS_ABOVE else x for k, x in cells.items()}
            dialogue = _dialogue_of(lines, row.where)
            spans = dialogue.logged.images if dialogue.logged else ()
            known = {image.mark: image for image, _, _ in spans if image.data()}
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise InputError(f"{row.where}: not a logged rollout ({error}). Remove it.") from None
        values = {k: x for k, x in lines[0].items() if k not in ("logprobs", "versions")}
        values |= {"answer": above["answer"], "columns": above}
        images = RowImages(None, (), known) if known else None
        yield replace(row, values=values, widened=None, dialogue=dialogue, images=images)


def has_failed(row: Row) -> bool:
    """Tell whether a tool, an environment or an agent broke a logged episode off."""
    return is_logged(row) and bool((row.values.get("context") or {}).get("episode_failed"))


def logged_prompt(row: Row, settings: DataSettings, survey: Survey) -> Prompt:
    """Return the prompt as the run showed it, with its options and its template already in it."""
    assert row.dialogue
    values, messages = row.values, row.dialogue.prompt
    if row.dialogue.keeps_tokens:
        survey.warn_once(
            "logged tokens",
            f"{row.where}: episodes with tools, an environment or an agent are trained as their "
            "tokens were logged, whatever this recipe's templates and system prompt are.",
        )
    elif settings.system_prompt:
        others = (message for message in messages if message["role"] != "system")
        messages = [{"role": "system", "content": settings.system_prompt}, *others]
    if settings.prompt_template:
        survey.warn_once(
            "logged prompts",
            f"{row.where}: a logged prompt is already complete, so data.prompt_template is not "
            "applied to it again.",
        )
    uses = {"prompt": "prompt", "answer": "answer", **row.dialogue.uses}
    return Prompt(
        messages,
        values["answer"],
        {name: cell for name, cell in values["columns"].items() if name != "answer"},
        id=str(values.get("row_id") or os.path.basename(row.where)),
        cells={name: values.get(name) for name in (*uses, "reward") if name != "tokens"},
        uses=uses,
    )


def _parsed(name: str, cell: Any) -> Any:
    """Read a cell of a log that was saved as a table."""
    if name in ("response", "answer"):
        return cell
    return None if is_blank(cell) else structure_in(cell)


def _dialogue_of(lines: list[dict[str, Any]], where: str) -> Dialogue:
    first = lines[0]
    prompt = to_messages(first["prompt"], f"{where}, column 'prompt'")
    keeps_tokens = any(first.get(name) for name in ("turns", "calls", "spans"))
    reply = first.get("turns") or to_messages(_response_of(first, prompt), where)
    if not all(isinstance(x["role"], str) and isinstance(x["content"], str) for x in reply):
        raise ValueError("each of turns needs a role and a content")
    uses = {"turns" if first.get("turns") else "response": "completion"}
    logged = EncodedReply(reply, *_joined(lines))
    return Dialogue("prompt", prompt, [reply], uses, logged=logged, keeps_tokens=keeps_tokens)


def _response_of(line: dict[str, Any], prompt: list[Message]) -> Message:
    """Take the reasoning out of a response, which has it in the marks of the model that ran."""
    context, text = line.get("context") or {}, line["response"] or ""
    opens, marks = context.get("opens_reasoning", False), context.get("reasoning_marks") or ()
    if not (opens or marks) or prompt[-1]["role"] == "assistant":
        return {"role": "assistant", "content": text}
    reasoning, content = split_turn(text, opens, marks)
    return {"role": "assistant", "content": content, "reasoning_content": reasoning or None}


def _joined(lines: list[dict[str, Any]]) -> tuple[Any, ...]:
    """Return the tokens, loss mask, parents and images of the tree whose branches these are."""
    spans = [line.get("spans") or [(0, len(line["tokens"]))] for line in lines]
    length = max(end for own in spans for _, end in own)
    if length > sum(len(line["tokens"]) for line in lines):
        raise ValueError("a branch of its episode is missing")
    tokens, mask = np.zeros(length, np.int32), np.zeros(length, bool)
    parents, images = np.full(length, -2, np.int32), list[ImageSpan]()
    for line, own in zip(lines, spans, strict=True):
        places = np.concatenate([np.arange(start, end) for start, end in own])
        if not len(places) == len(line["tokens"]) == len(line["loss_mask"]):
            raise ValueError("tokens and loss_mask differ in length")
        tokens[places], parents[places] = line["tokens"], np.append(-1, places[:-1])
        mask[places] |= np.array(line["loss_mask"], bool)
        images += (ImageSpan.of_log(each).at(places) for each in line.get("images") or ())
    if (parents == -2).any():
        raise ValueError("a branch of its episode is missing")
    if mask[parents < 0].any() or tokens.min() < 0:
        raise ValueError("loss_mask must start with 0, and no token may be negative")
    return tokens, mask, parents if len(lines) > 1 else None, tuple(dict.fromkeys(images))
