"""From a conversation to tokens and a loss mask, through any chat template.

Each of the assistant's turns is trained after the prompt from which it would be generated. Its text
is what the template writes for it after a stand-in question. Where a template rewrites earlier
turns, a prompt no longer starts with the turn before it, and the tokens fork.
"""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hybridrl.core.episode import chain
from hybridrl.core.errors import InputError
from hybridrl.core.prompt import EncodedReply
from hybridrl.tasks.data.messages import Message, continued, without_tool_role
from hybridrl.tasks.data.templates import (
    ASKED,
    FINISHED,
    QUESTION,
    REASONING_FIELDS,
    SAID,
    THOUGHT,
    ChatEncoder,
)
from hybridrl.tasks.reasoning import THINK, Marks, pieces_of, split_turn, without_shared_start

_ANSWER = {"role": "assistant", "content": SAID}
_RESULT = {"role": "tool", "content": ASKED, "name": "tool_name", "tool_call_id": "call00000"}
_PREFILL_CHARACTERS = 200


class _TrainedTurn(NamedTuple):
    context: str
    text: str
    """What the model should generate after `context`. It ends with the end-of-turn token."""


class ReplyEncoder:
    def __init__(self, encoder: ChatEncoder) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self.end_tokens: set[int] = set()
        """The end-of-turn tokens that have been trained so far."""
        self._marks = marks = Marks(*encoder.reasoning_marks or THINK)
        block = rf"(?P<open>{re.escape(marks.open)}\s*)?(?P<close>{re.escape(marks.close)}\s*)?"
        self._block = re.compile(block)
        self._prefill = re.compile(rf"{block}\Z")
        self._last_header: tuple[Mapping[str, Any], str] | None = None
        self._added = {
            token.content: i
            for i, token in self._tokenizer.added_tokens_decoder.items()
            if token.special or token.content.startswith(("<", "["))
        }
        self._format: _TurnFormat | None = None

    def trained(
        self,
        prompt: list[Message],
        reply: list[Message],
        where: str,
        own_args: Mapping[str, Any],
        whole_chat: bool,
    ) -> EncodedReply:
        """Train the assistant's turns in `reply`, and with `whole_chat` those in `prompt` too."""
        turns = list(self._turns(prompt, reply, where, own_args, whole_chat))
        if not turns:
            tokens = np.array(self._whole([*prompt, *reply], where, own_args), np.int32)
            return EncodedReply(reply, tokens, np.zeros(len(tokens), bool))
        tree, known = _Tree(), dict[str, list[int]]()
        for turn in turns:
            context = self._encode(turn.context, known)
            text = self._ids_after(context, turn, known)
            if self._tokenizer.convert_ids_to_tokens(text[-1]) not in self._added:
                raise InputError(
                    f"{where}: the tokenizer spells the end of the turn, {turn.text[-20:]!r}, as "
                    "plain text. Set model.tokenizer or data.chat_template."
                )
            self.end_tokens.add(text[-1])
            tree.add(context, text)
        return tree.reply(reply)

    def scored(
        self, prompt: list[Message], reply: list[Message], where: str, own_args: Mapping[str, Any]
    ) -> EncodedReply:
        """Give the chat as a reward model reads it, and one more token, which alone is trained.

        The trainer never feeds a last token, so the score is read at the chat's own last one.
        """
        tokens = self._whole(continued(prompt, without_tool_role(reply)), where, own_args)
        reasoning = _squeezed(_field_of(reply[-1]))
        if reasoning and reasoning not in _squeezed(self._tokenizer.decode(tokens)):
            self._encoder.say_once(
                "The chat template leaves out the replies' reasoning, so the reward model "
                "does not read it. To have it read, put it in their content.",
                logging.WARNING,
            )
        mask = np.arange(len(tokens) + 1) == len(tokens)
        return EncodedReply(reply, np.array([*tokens, tokens[-1]], np.int32), mask)

    def _whole(self, chat: list[Message], where: str, own_args: Mapping[str, Any]) -> list[int]:
        text = self._encoder.render(chat, where, {**own_args, **FINISHED}, may_continue=False)
        return self._encoder.encode([text])[0]

    def _turns(
        self,
        prompt: list[Message],
        reply: list[Message],
        where: str,
        own_args: Mapping[str, Any],
        whole_chat: bool,
    ) -> Iterator[_TrainedTurn]:
        chat, opening = [*prompt, *reply], None
        may_continue = prompt and not prompt[-1].get("tool_calls")
        if may_continue and prompt[-1]["role"] == reply[0]["role"] == "assistant":
            chat, opening = continued(prompt, reply), prompt[-1]
        first = len(chat) - len(reply)
        before: list[Message] = []
        for place, message in enumerate(chat):
            if message["role"] != "assistant":
                before.append(message)
                continue
            here = f"{where}, message {place + 1}"
            is_trained = (whole_chat or place >= first) and _has_weight(message, here)
            if is_trained and not before:
                self._encoder.say_once("A chat's first message has no prompt, and is not trained.")
            elif is_trained and opening and place == first:
                context = self._encoder.render([*before, opening], where, own_args)
                text = self._continuation(context, opening["content"], reply[0], here, own_args)
                yield _TrainedTurn(context, text)
                is_trained = False
            for part in self._parts(message, own_args):
                if is_trained and before:
                    context = self._encoder.render(before, where, own_args, may_continue=False)
                    yield _TrainedTurn(context, self._text(context, part, here, own_args))
                before.append(part)

    def _parts(self, message: Message, own_args: Mapping[str, Any]) -> list[Message]:
        """Return the message as the template takes it: its reasoning, and its calls."""
        reasoning, content = _field_of(message), message["content"]
        if not reasoning:
            # The template may leave reasoning in the content, or find it there by itself.
            marks, found, answer = self._inline(content)
            if marks and not (marks == self._marks and self._format_for(own_args).takes_inline):
                reasoning, content = found, answer
        thought = dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {}
        message = message | {"content": content} | thought
        if not message.get("tool_calls"):
            return [message]
        first, *rest = self._encoder.turns_in(message, own_args)
        return [first | thought, *rest]

    def _inline(self, content: str) -> tuple[Marks | None, str, str]:
        """Split content that starts with reasoning into its marks, the reasoning and the rest."""
        for marks in (self._marks, THINK):
            is_block = content.lstrip().startswith(marks.open) and marks.close in content
            if marks.reply in content if marks.reply else is_block:
                return marks, *split_turn(content, False, marks)
        return None, "", content

    def _text(self, context: str, message: Message, where: str, own_args: Mapping[str, Any]) -> str:
        """Return what the model should generate after `context`, to have said `message`."""
        marks, field, content = self._marks, _field_of(message), message["content"]
        prefill = self._prefill_of(context)
        reasoning = field
        if not (field or marks.reply or self._encoder.is_plain):
            is_open = bool(prefill["open"] and not prefill["close"] and marks.close in content)
            if is_open or self._inline(content)[0]:
                reasoning, content = split_turn(content, is_open, marks)
        if reasoning and prefill["close"]:
            raise InputError(
                f"{where} has reasoning, but the chat template's prompt leaves no room for any. "
                "Turn it on in data.chat_template_args, as with enable_thinking=true, or remove it."
            )
        text = self._written(message, where, own_args)
        line = "" if prefill[0] == marks.open else "\n"
        close = line + marks.close + 2 * line * (marks == THINK)
        if reasoning and _squeezed(reasoning) not in _squeezed(text.rpartition(marks.close)[0]):
            # DeepSeek-R1's template strips reasoning even from a last turn, and others know none.
            bare = {key: x for key, x in message.items() if key not in REASONING_FIELDS}
            text = self._written(bare | {"content": content}, where, own_args)
            text = marks.open + line + reasoning.strip() + close + self._without_empty_block(text)
        if prefill[0] and text.startswith(prefill[0]):
            text = text.removeprefix(prefill[0])
        elif prefill["close"]:
            text = self._without_empty_block(text)
        elif prefill["open"] and text.lstrip().startswith(marks.open):
            text = text.lstrip().removeprefix(marks.open).lstrip()
        elif prefill["open"] and marks.close not in text:
            text = close + text.lstrip()
        elif not prefill[0] and self._prefill_of(self._header(own_args))[0]:
            text = self._without_empty_block(text)  # DeepSeek has none after a tool's result.
        _check_shown(text, [reasoning, content], message, where)
        return self._format_for(own_args).ended(text, message, where)

    def _continuation(
        self, context: str, opening: str, message: Message, where: str, own_args: Mapping[str, Any]
    ) -> str:
        """Return the rest of a turn whose `opening` ends `context`, perhaps trimmed."""
        said = message["content"].rstrip()
        stand_in = message | {"content": SAID + message["content"].removeprefix(said)}
        trimmed = "" if context.endswith(opening) else opening.removeprefix(opening.rstrip())
        text = trimmed + said + self._written(stand_in, where, own_args).partition(SAID)[2]
        _check_shown(text, [_field_of(message)], message, where)
        return self._format_for(own_args).ended(text, message, where)

    def _written(self, message: Message, where: str, own_args: Mapping[str, Any]) -> str:
        """Return what the template writes for a last turn, after its header."""
        text = _after_question(self._encoder, [message], where, {**own_args, **FINISHED})
        if self._encoder.is_plain:
            return text.removeprefix("\n\n")
        header = self._header(own_args)
        header = header.removesuffix(self._prefill_of(header)[0])
        if text.startswith(header):
            return text.removeprefix(header)
        return without_shared_start(text, header)[0]

    def _header(self, own_args: Mapping[str, Any]) -> str:
        """Return what a prompt has after the user's message."""
        if self._last_header is None or self._last_header[0] != own_args:
            self._last_header = own_args, _after_question(self._encoder, [], "data", own_args)
        return self._last_header[1]

    def _prefill_of(self, prompt: str) -> re.Match[str]:
        """Find the marks with which a prompt opens the reasoning, or closes it."""
        # Where a turn is a series of messages, the closing mark also ends the user's.
        has_none = self._encoder.is_plain or self._marks.reply
        found = self._prefill.search("" if has_none else prompt[-_PREFILL_CHARACTERS:])
        assert found
        return found

    def _without_empty_block(self, text: str) -> str:
        found = self._block.match(text.lstrip())
        return text.lstrip()[found.end() :] if found and found["close"] else text

    def _format_for(self, own_args: Mapping[str, Any]) -> "_TurnFormat":
        """Learn it at the first row, since a template may need arguments that only rows give."""
        self._format = self._format or _TurnFormat(
            self._encoder, own_args, self._added, self._marks
        )
        return self._format

    def _encode(self, text: str, known: dict[str, list[int]]) -> list[int]:
        """Encode a text, reusing the `known` ids of its stretches between two ends of turns."""
        cut = self._format.cut if self._format else None
        stretches = text.split(cut) if cut else [text]
        # Each keeps the token on either side, which may take in spaces or cause one.
        stretches[1:] = [f"{cut}{each}" for each in stretches[1:]]
        stretches[:-1] = [f"{each}{cut}" for each in stretches[:-1]]
        if new := [each for each in dict.fromkeys(stretches) if each not in known]:
            known |= zip(new, self._ids(new), strict=True)
        tokens = list(known[stretches[0]])
        for each in stretches[1:]:
            tokens += known[each][1:]
        return self._encoder.with_one_bos(tokens)

    def _ids_after(
        self, context: list[int], turn: _TrainedTurn, known: dict[str, list[int]]
    ) -> list[int]:
        """Encode a turn. A token that would reach back into the prompt is split at the border."""
        whole = self._encode(turn.context + turn.text, known)
        if whole[: len(context)] == context:
            return whole[len(context) :]
        # Some tokenizers put a space in front of a text.
        line, after_line, alone = self._ids(["\n", f"\n{turn.text}", turn.text])
        return after_line[len(line) :] if after_line[: len(line)] == line else alone

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]


class _TurnFormat:
    """How a template writes and ends the assistant's turns, learnt from stand-in conversations."""

    def __init__(
        self,
        encoder: ChatEncoder,
        own_args: Mapping[str, Any],
        added: Mapping[str, int],
        marks: Marks,
    ) -> None:
        def rendered(*messages: Message, **more: Any) -> str:
            with contextlib.suppress(InputError):
                return _after_question(encoder, list(messages), "", {**own_args, **more})
            return ""

        def to_first_token(text: str) -> str:
            first = "".join(pieces_of(text.lstrip())[:1])
            return text[: text.index(first) + len(first)] if first in added else ""

        self._added, self._eos = added, encoder.tokenizer.eos_token or ""
        self._last = rendered(_ANSWER, **FINISHED).partition(SAID)[2]
        earlier = rendered(_ANSWER, QUESTION).partition(SAID)[2]
        # Phi-3's template adds the EOS to the whole conversation, after the turn's own end.
        shared = self._last.removesuffix(without_shared_start(self._last, earlier)[0])
        self._end = self._to_end_token(shared) or self._to_end_token(self._last)
        self._next_role = {False: to_first_token(earlier), True: ""}
        """By whether the turn calls a tool. GLM's turns end with the mark of the next role."""
        if not self._end and self._next_role[False]:
            self._next_role[True] = to_first_token(rendered(_ANSWER, _RESULT).partition(SAID)[2])
        self.cut = next(filter(added.__contains__, pieces_of(earlier)), None)
        """A token that stands between turns."""
        inline = rendered(_ANSWER | {"content": marks.open + THOUGHT + marks.close}, **FINISHED)
        self.takes_inline = not encoder.written_marks() or (
            not marks.reply and THOUGHT in inline.partition(marks.close)[0]
        )
        """False if the template would write reasoning in the content as part of the answer."""

    def ended(self, text: str, message: Message, where: str) -> str:
        """Make what the template writes for a last turn end with the token that stops the model."""
        if self._end and text.endswith(self._last):
            return text.removesuffix(self._last).removesuffix(self._end) + self._end
        if self._end and "".join(pieces_of(text[-100:].rstrip())[-1:]) in self._added:
            return text.rstrip()  # A call may end with a token of its own.
        calls = bool(message.get("tool_calls"))
        if not (end := self._next_role[calls] or self._next_role[False] or self._eos):
            raise InputError(
                f"{where}: the chat template has no token that ends a turn, and the tokenizer has "
                "no EOS. Set data.chat_template or model.tokenizer."
            )
        return text if text.endswith(end) else text + end

    def _to_end_token(self, text: str) -> str:
        """Cut a text after the EOS, or else after its last special token."""
        pieces = pieces_of(text)
        ends = [n for n, piece in enumerate(pieces, 1) if piece in self._added]
        end = pieces.index(self._eos) + 1 if self._eos in pieces else max(ends, default=0)
        return "".join(pieces[:end])


class _Tree:
    """The tokens of a conversation's turns, each after its own context."""

    def __init__(self) -> None:
        self._tokens = self._parents = self._path = np.zeros(0, np.int32)
        self._mask = np.zeros(0, bool)

    def add(self, context: list[int], turn: list[int]) -> None:
        """Add a turn. Its context shares what it can with the path to the turn before."""
        new, length = np.array(context + turn, np.int32), len(self._tokens)
        most = min(len(context), len(self._path))
        shared = int(np.append(self._tokens[self._path[:most]] != new[:most], True).argmax())
        places = np.arange(length, length + len(new) - shared, dtype=np.int32)
        self._path = np.concatenate([self._path[:shared], places])
        self._parents = np.concatenate([self._parents, np.append(-1, self._path)[shared:-1]])
        self._tokens = np.concatenate([self._tokens, new[shared:]])
        self._mask = np.concatenate([self._mask, np.arange(shared, len(new)) >= len(context)])

    def reply(self, messages: list[Message]) -> EncodedReply:
        forks = not np.array_equal(self._parents, chain(len(self._tokens)))
        parents = self._parents.astype(np.int32) if forks else None
        return EncodedReply(messages, self._tokens, self._mask, parents)


def _after_question(
    encoder: ChatEncoder, messages: list[Message], where: str, own_args: Mapping[str, Any]
) -> str:
    text = encoder.render([QUESTION, *messages], where, own_args, may_continue=False)
    return text.partition(ASKED)[2]


def _field_of(message: Message) -> str:
    """Return the reasoning that a message has apart from its content."""
    texts = (message.get(name) for name in REASONING_FIELDS)
    return "\n\n".join(dict.fromkeys(x for x in texts if isinstance(x, str) and x.strip()))


def _has_weight(message: Message, where: str) -> bool:
    values = [message.get(key, 1) for key in ("weight", "train")]
    if any(value not in (0, 1) for value in values):
        raise InputError(f"{where}: 'weight' must be 0 or 1, and 'train' true or false.")
    return all(values)


def _check_shown(text: str, said: list[str], message: Message, where: str) -> None:
    """Refuse a turn's `text` if it lacks any of what was `said`, or one of the message's calls."""
    shown = _squeezed(text)
    for each in (*said, *(call["function"]["name"] for call in message.get("tool_calls", ()))):
        if _squeezed(each) not in shown:
            raise InputError(
                f"{where}: the chat template leaves out or changes {each!r:.60}, which would not "
                "be trained. Mend the message, or set data.chat_template."
            )


def _squeezed(text: str) -> str:
    return "".join(text.split())
