"""Where a row's prompt ends and its own replies begin, in each layout for SFT and for pairs."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from hybridrl.core.config.data import DataSettings
from hybridrl.core.errors import InputError
from hybridrl.tasks.cells import plain_answer
from hybridrl.tasks.data.conversation import (
    EmptyPromptError,
    are_openings,
    own_messages,
    prompt_column,
)
from hybridrl.tasks.data.messages import Message, holds_messages, to_messages
from hybridrl.tasks.data.row import Dialogue, Row, Survey, column_name, is_blank, look_up

_CHATS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_COMPLETIONS = (
    *("completion", "chosen", "chosen_response", "response", "output"),
    *("generated_solution", "deepseek_solution", "solution", "extra_info.answer"),
    *("answer", "target"),
)
"""Where a completion is looked for, in this order. Worked solutions come before bare answers."""
_REASONING = ("reasoning_content", "reasoning", "thinking", "complex_cot", "deepseek_reasoning")
REPLY_COLUMNS = (*_CHATS, *_COMPLETIONS, *(rejected for _, rejected in _PAIRS))

_REPLY_AS_TEXT = re.compile(r"""["'](role|from)["']\s*:\s*["'](assistant|gpt|model|bot|\w+_call)""")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def demonstration_in(row: Row, settings: DataSettings, survey: Survey) -> Dialogue:
    """Read a row for SFT, as a chat or as a prompt and its completion. It may have no reply."""
    mapped = {column_name(ours): column_name(theirs) for ours, theirs in settings.columns.items()}
    name = _completion_column(row, mapped, survey)
    preferred = ("prompt",) if name == "completion" else _CHATS
    column = _column_of_prompt(row, settings, preferred)
    asked = _asked(row, column)
    before = _before_last_reply(asked)
    has_opening = bool(name and len(before) < len(asked)) and (
        settings.chat_template_args.get("continue_final_message")
        or (column == "prompt" and name == "completion")
        or (mapped.get("prompt", column) == "prompt" and survey.settle(are_openings))
    )
    if name and (has_opening or len(before) == len(asked) or "completion" in mapped):
        dialogue = _divided(row, settings, column, asked if has_opening else before, [name], survey)
        return _with_reasoning(dialogue, row, settings)
    chat = _to_last_reply(asked)
    if not (column and chat):
        is_left_blank = any(x in row.values and not _is_filled(row, x) for x in _COMPLETIONS)
        return Dialogue(column, asked, [[]] if is_left_blank else [])
    before, uses = _before_last_reply(chat), {column: "chat"}
    return Dialogue(column, before, [chat[len(before) :]], uses, True, len(chat) < len(asked))


def pair_in(row: Row, settings: DataSettings, survey: Survey) -> Dialogue:
    """Read a row's prompt, and its chosen and rejected replies if it has columns for them."""
    column = _column_of_prompt(row, settings, ("prompt", "input.messages"))
    asked = _asked(row, column)
    if not (column == "prompt" or settings.chat_template_args.get("continue_final_message")):
        asked = _before_last_reply(asked)
    names = next((x for x in _PAIRS if not row.values.keys().isdisjoint(x)), None)
    return (
        _divided(row, settings, column, asked, names, survey) if names else Dialogue(column, asked)
    )


def _divided(
    row: Row,
    settings: DataSettings,
    column: str | None,
    asked: list[Message],
    names: Sequence[str],
    survey: Survey,
) -> Dialogue:
    """Read the replies in the columns `names`. They follow `asked`, or hold their own prompt."""
    labels = ["completion"] if len(names) == 1 else ["chosen reply", "rejected reply"]
    uses, given = dict(zip(names, labels, strict=True)), [_said(row, name) for name in names]
    sides = [_to_last_reply(side) for side in given]
    is_trimmed, whole_chat = sides != given, False
    template = settings.prompt_template
    lacks_prompt = column is None and (not template or "{prompt}" in template)
    if chat := next((x for x in sides if x and x[0]["role"] != "assistant"), None):
        questions = {x["content"].strip() for x in chat if x["role"] == "user"}
        is_repeated = any(x["content"].strip() in questions for x in asked)
        lead = list(itertools.takewhile(lambda x: x["role"] != "assistant", chat))
        if is_repeated or not (column and holds_messages(look_up(row.values, column))):
            uses = {name: f"prompt and {use}" for name, use in uses.items()}
            uses |= {column: "prompt, repeated"} if column and is_repeated else {}
            asked = [x for x in asked if x["role"] == "system" != chat[0]["role"]]
            column, lead, whole_chat = names[0], _before_last_reply(chat), len(names) == 1
        sides = [lead + x if x and x[0]["role"] == "assistant" else x for x in sides]
        shared = _shared_start([lead, *map(_before_last_reply, filter(None, sides))])
        asked, sides = asked + shared, [side[len(shared) :] for side in sides]
    elif lacks_prompt and all(sides) and (rival := _rival_text(row, names[0])):
        survey.warn_once(
            _rival_text,
            f"{row.where} has no prompt, so the text with which its two sides start is taken as "
            "the prompt. If a column holds it, set data.columns.prompt=NAME.",
        )
        cut = _end_of_shared_text(text := sides[0][0]["content"], rival)
        column, uses = names[0], {name: f"prompt and {use}" for name, use in uses.items()}
        asked = [{"role": "user", "content": text[:cut]}] if text[:cut].strip() else []
        sides = [[side[0] | {"content": side[0]["content"][cut:]}] for side in sides]
    elif column and _transcript(look_up(row.values, column)):
        sides = [[x | {"content": x["content"].lstrip()} for x in side] for side in sides]
    is_implicit = column in names or (lacks_prompt and not all(sides))
    if is_implicit and not any(x["role"] == "user" for x in asked):
        raise EmptyPromptError(
            f"{row.where}: no column holds a prompt, and there is none at the start of "
            f"{' and '.join(map(repr, names))} alike. Set data.columns.prompt=NAME."
        )
    return Dialogue(column, asked, sides, uses, whole_chat, is_trimmed)


def _column_of_prompt(row: Row, settings: DataSettings, preferred: Sequence[str]) -> str | None:
    is_mapped = "prompt" in map(column_name, settings.columns)
    for name in () if is_mapped else preferred:
        if _is_filled(row, name) and (
            name == "prompt" or holds_messages(look_up(row.values, name))
        ):
            return name
    return prompt_column(row.values, is_mapped, settings.prompt_template, first_rules=False)


def _completion_column(row: Row, mapped: dict[str, str], survey: Survey) -> str | None:
    if "completion" in mapped:
        return "completion"
    names = [x for x in _COMPLETIONS if _is_filled(row, x) and _may_be_reply(row, x)]
    if names[:1] == ["solution"] and "answer" in names:  # Either may be the worked one.
        return max(("solution", "answer"), key=lambda name: len(str(row.values[name])))
    if names[:1] == ["answer"] and survey.settle(_have_solutions_beside_answers):
        return "solution"
    return names[0] if names else None


def _have_solutions_beside_answers(rows: Iterable[Row]) -> bool:
    """Tell whether `answer` is only the bare result of a solution that some rows have."""
    return any(
        _is_filled(row, "answer")
        and isinstance(solution := row.values.get("solution"), str)
        and len(solution.strip()) > len(str(row.values["answer"]))
        for row in rows
    )


def _is_filled(row: Row, name: str) -> bool:
    return not is_blank(cell := look_up(row.values, name)) and cell != []


def _may_be_reply(row: Row, name: str) -> bool:
    """Rule out a list of accepted answers and the like, in a column that is only guessed."""
    if name in _COMPLETIONS[:2] or not isinstance(cell := look_up(row.values, name), list | dict):
        return True
    first = cell[0] if isinstance(cell, list) else cell
    return isinstance(first, dict) and not first.keys().isdisjoint(("role", "from"))


def _asked(row: Row, column: str | None) -> list[Message]:
    if column and (turns := _transcript(look_up(row.values, column))) and not turns[-1]["content"]:
        return to_messages(turns[:-1], f"{row.where}, column '{column}'")
    return own_messages(row.values, column, row.where)


def _said(row: Row, name: str) -> list[Message]:
    """Return the messages in a reply's column. Text is the assistant's, even if it is JSON."""
    if not _is_filled(row, name):
        return []
    cell, where = look_up(row.values, name), f"{row.where}, column '{name}'"
    if isinstance(cell, bytes):
        raise InputError(f"{where}: a reply must be text or messages, not bytes. Decode it.")
    if not isinstance(cell, str | list | dict):
        cell = str(plain_answer(cell))
    if isinstance(cell, str) and not (holds_messages(cell) and _REPLY_AS_TEXT.search(cell)):
        turns = _transcript(cell) if any(name in pair for pair in _PAIRS) else []
        cell = turns or {"role": "assistant", "content": cell}
    return to_messages(cell, where)


def _transcript(cell: Any) -> list[Message]:
    """Split one of Anthropic's transcripts into messages. Any other cell gives none."""
    if not (isinstance(cell, str) and cell.lstrip().startswith("Human:")):
        return []
    pieces, turns = _SPEAKER.split(cell)[1:], []
    spoken = zip(pieces[::2], pieces[1::2], strict=True)
    for speaker, run in itertools.groupby(spoken, lambda each: each[0]):
        turns.append({"role": speaker, "content": "\n\n".join(x.strip() for _, x in run).strip()})
    return turns if len(turns) > 1 else []


def _with_reasoning(dialogue: Dialogue, row: Row, settings: DataSettings) -> Dialogue:
    hidden, (reply,) = set(map(column_name, settings.hide)), dialogue.replies
    for name in _REASONING if len(reply) == 1 and "reasoning_content" not in reply[0] else ():
        if name not in hidden and isinstance(row.values.get(name), str) and _is_filled(row, name):
            (thought,) = to_messages({"role": "assistant", "content": row.values[name]}, row.where)
            if thought["content"].strip() not in reply[0]["content"]:
                replies = [[reply[0] | {"reasoning_content": thought["content"]}]]
                return replace(dialogue, replies=replies, uses=dialogue.uses | {name: "reasoning"})
    return dialogue


def _rival_text(row: Row, name: str) -> str | None:
    """Return the rejected text beside the chosen one in the column `name`."""
    rival = row.values.get(dict(_PAIRS).get(name, ""))
    return rival if isinstance(rival, str) and not holds_messages(rival) else None


def _end_of_shared_text(chosen: str, rejected: str) -> int:
    """Find where TRL's `extract_prompt` cuts two texts. A last space goes to the replies."""
    shorter = min(len(chosen), len(rejected))
    cut = next((n for n in range(shorter) if chosen[n] != rejected[n]), None)
    return shorter - 1 if cut is None else cut - chosen[:cut].endswith(" ")


def _shared_start(chats: list[list[Message]]) -> list[Message]:
    """Return the first messages that all chats have, up to one that the assistant answers."""
    steps = itertools.takewhile(lambda x: x.count(x[0]) == len(x), zip(*chats, strict=False))
    return _before_last_reply([step[0] for step in steps])


def _before_last_reply(messages: list[Message]) -> list[Message]:
    """Remove the assistant's messages from the end."""
    others = (n for n, x in enumerate(messages, 1) if x["role"] != "assistant")
    return messages[: max(others, default=0)]


def _to_last_reply(messages: list[Message]) -> list[Message]:
    """Remove what follows the assistant's last message."""
    replies = (n for n, x in enumerate(messages, 1) if x["role"] == "assistant")
    return messages[: max(replies, default=0)]


def last_turn(reply: list[Message]) -> list[Message]:
    """Return the assistant's messages with which a reply ends."""
    return reply[len(_before_last_reply(reply)) :]
