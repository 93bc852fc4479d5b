"""Telling a model's reasoning from its reply, by the marks that its family writes."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Marks(NamedTuple):
    open: str
    close: str
    reply: str = ""
    """What starts the reply, where a turn is a series of messages that all end in `close`."""

    def after_reasoning(self, text: str, opened: bool) -> str | None:
        """Return what follows the last reasoning, or None if that never closes."""
        _, opens, rest = text.rpartition(self.open)
        if self.reply and not (opens or opened):
            return text
        _, closed, after = (rest.partition if self.reply else rest.rpartition)(self.close)
        return after.lstrip() if closed else None if opens or opened else text

    def reply_in(self, text: str, opened: bool) -> str | None:
        if not self.reply:
            return self.after_reasoning(text, opened)
        _, opens, rest = _CONSTRAINT.sub("", text).rpartition(self.open)
        _, replies, reply = rest.rpartition(self.reply)
        if replies:
            return reply.partition(self.close)[0].lstrip()
        # Another header, such as a tool call's, ends in the same piece as the reply's.
        return None if opens or opened or pieces_of(self.reply)[-1] in text else text


THINK = Marks("<think>", "</think>")
COMMON = (
    THINK,
    Marks("[THINK]", "[/THINK]"),  # Mistral
    Marks("<|channel|>analysis<|message|>", "<|end|>", "<|channel|>final<|message|>"),  # gpt-oss
    Marks("<|channel>thought", "<channel|>"),  # Gemma 4
    Marks("<seed:think>", "</seed:think>"),
    Marks("\u25c1think\u25b7", "\u25c1/think\u25b7"),  # Kimi
)
_CONSTRAINT = re.compile(r" ?<\|constrain\|> ?\w+")
"""gpt-oss may name a format within a message's header."""
_ENDINGS = re.compile(r"(?:(?:<\|\w+\|>|<turn\|>)\s*)+\Z")
_PIECE = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\s+|[^<\[\s]+|.")


def reply_of(response: str, opens_reasoning: bool = False, marks: Sequence[str] = ()) -> str | None:
    """Return what follows the reasoning, or None if the reasoning never closes.

    `marks` are the model's own. `<think>` counts beside them, since a prompt may ask for it.
    """
    reply = _marks_for(response, marks).reply_in(response, opens_reasoning)
    reply = reply and THINK.reply_in(reply, False)
    # Some templates close a reply with a control token that does not stop generation.
    return reply and reply[:-100] + _ENDINGS.sub("", reply[-100:])


def after_reasoning(response: str, opens_reasoning: bool, marks: Sequence[str] = ()) -> str:
    """Return the part of a turn in which tool calls count."""
    rest = _marks_for(response, marks).after_reasoning(response, opens_reasoning)
    return THINK.after_reasoning(rest or "", False) or ""


def split_turn(turn: str, opens_reasoning: bool, marks: Sequence[str]) -> tuple[str, str]:
    """Return the reasoning with which a turn starts, and the rest, where marks are only text."""
    own = _marks_for(turn, marks)
    if own.reply:
        tagged = with_think_tags(turn, own)
        is_there = opens_reasoning or THINK.open in tagged
        reasoning = tagged.partition(THINK.close)[0].rpartition(THINK.open)[2] * is_there
        return reasoning.strip(), own.reply_in(turn, opens_reasoning) or ""
    if not (opens_reasoning or turn.lstrip().startswith((own.open, own.close))):
        return "", turn
    reasoning, _, rest = turn.lstrip().removeprefix(own.open).partition(own.close)
    return reasoning.strip(), rest.lstrip()


def with_think_tags(response: str, marks: Sequence[str] = ()) -> str:
    """Write the response's own marks of reasoning as `<think>` and `</think>`."""
    own = _marks_for(response, marks)
    before, replies, reply = _CONSTRAINT.sub("", response).partition(own.reply or own.close)
    if not replies:
        return response.replace(own.open, THINK.open)
    if own.reply:
        before, reply = before.partition(own.close)[0], reply.partition(own.close)[0]
    text = before + THINK.close + reply.replace(own.close, THINK.close)
    return text.replace(own.open, THINK.open)


def left_open(text: str, marks: Sequence[str], opening: str = "") -> Marks | None:
    """Return the marks that a prompt's `text` ends inside, if any.

    `opening` is the start of the response, if the prompt gives that.
    """
    for each in (Marks(*marks), THINK) if marks else COMMON:
        if text.rstrip().endswith(each.open) or each.after_reasoning(opening, False) is None:
            return each
    return None


def marks_between(start: str, middle: str, plain_start: str) -> Marks | None:
    """Work out the marks from what a template writes before reasoning, and from there to a reply.

    `plain_start` is what it writes before a reply that has no reasoning.
    """
    for each in COMMON:
        if each.open in start + plain_start and each.close in middle:
            return each
    opening, header = without_shared_start(start, plain_start)
    opening = opening.strip() or "".join(pieces_of(start.strip())[-1:])
    middle, header = middle.strip(), header.strip()
    if not (opening and middle):
        return None
    if header and header != middle and middle.endswith(header):
        return Marks(opening, pieces_of(middle)[0], header)
    return Marks(opening, middle)


def without_shared_start(first: str, second: str) -> tuple[str, str]:
    """Remove the start that two texts share, and never half of a mark or a word."""
    ours, theirs = pieces_of(first), pieces_of(second)
    differing = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    shared = next(differing, min(len(ours), len(theirs)))
    return "".join(ours[shared:]), "".join(theirs[shared:])


def pieces_of(text: str) -> list[str]:
    """Split a text into marks, words and the spaces between them."""
    return _PIECE.findall(text)


def without_answer_tags(reply: str) -> str:
    """Unwrap a reply that is one `<answer>` block. Any other reply is left as it is."""
    before, opened, rest = reply.partition("<answer>")
    inside, closed, after = rest.partition("</answer>")
    return inside.strip("\n") if opened and closed and not (before + after).strip() else reply


def _marks_for(response: str, own: Sequence[str]) -> Marks:
    """Return the model's own marks or, without those, the common ones that come first."""
    if own:
        return Marks(*own)
    text = _CONSTRAINT.sub("", response)
    places = ((text.find(mark), x) for x in COMMON for mark in (x.open, x.reply or x.close))
    return min((each for each in places if each[0] >= 0), default=(0, THINK))[1]
