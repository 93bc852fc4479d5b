"""The chat template for an agent's calls: from messages to ids, and from sampled ids to a reply."""

import copy
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from hybridrl.core.config.data import DataSettings
from hybridrl.core.config.environment import EnvironmentSettings
from hybridrl.core.errors import InputError
from hybridrl.core.images import MARK, as_parts
from hybridrl.core.sampling import Ending, Turn
from hybridrl.tasks.agents.calls import Call, Reply, tool_call, tool_schema
from hybridrl.tasks.data.messages import Message
from hybridrl.tasks.data.templates import ASKED, QUESTION
from hybridrl.tasks.environments.chat import Chat
from hybridrl.tasks.environments.tool_calls import ToolCall, text_before_calls
from hybridrl.tasks.reasoning import split_turn, without_shared_start

_WHERE = "messages"
_ANY_TOOL = tool_schema(
    "tool_name", "A tool.", {"type": "object", "properties": {"argument_name": {"type": "string"}}}
)
"""The template's form of a call is learnt before any agent has shown its tools."""
_MOST_SHAPES, _RECENT_PROMPTS = 1024, 16


class TooLong(Exception):
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


class AgentChat(Chat):
    """As it is built, it renders rows. `for_call` gives a copy with a call's tools."""

    def __init__(
        self,
        tokenizer: Any,
        data: DataSettings,
        settings: EnvironmentSettings,
        stop_tokens: Collection[int],
        embeddings: int,
    ) -> None:
        super().__init__(tokenizer, data, [_ANY_TOOL], stop_tokens, settings.tool_format)
        self.schemas, self.own_args, self._embeddings = [], dict[str, Any](), embeddings
        self._recent: dict[str, list[int]] = {}
        """The last prompts' ids, since a group's episodes usually begin alike."""
        self.context_tokens = 0
        """The plan decides it."""
        _ = self.reasoning_marks  # Worked out once, for all copies.

    def for_call(self, call: Call) -> Self:
        if len(self._rewrites) > _MOST_SHAPES:
            self._rewrites.clear()
        chat = copy.copy(self)
        chat.schemas = list(call.tools)
        chat.own_args = {key: x for key, x in call.template_args.items() if self.takes(key)}
        return chat

    def whole(self, messages: list[Message], has_opening: bool) -> list[int]:
        """Encode a conversation from its start."""
        text = self.render(self._harmless(messages), _WHERE, self.own_args, has_opening)
        if text not in self._recent:
            if not (tokens := self._embedded(self.encode([self._bounded(text)])[0])):
                raise InputError(f"{_WHERE}: the chat template gives no tokens for them.")
            if len(self._recent) == _RECENT_PROMPTS:
                del self._recent[next(iter(self._recent))]
            self._recent[text] = tokens
        return self._recent[text]

    def after_reply(
        self, last: int, messages: list[Message], has_opening: bool
    ) -> list[int] | None:
        """Encode what follows a sampled reply, which is `messages[0]` and ends in the token `last`.

        Return None if the template cannot write those messages apart from the others.
        """
        reply, *later = self._harmless(messages)
        if has_opening and not later:
            return []
        opening = later.pop() if has_opening else None
        # Some templates join two of the assistant's messages, with no end of the turn between.
        if any("tool_calls" in x for x in later) or (later and later[0]["role"] == "assistant"):
            return None
        calls = [ToolCall(id=each["tool_call_id"]) for each in _leading_results(later)]
        calls = calls if "tool_calls" in reply else []
        try:
            text = self._text_between_turns(later, calls, **self.own_args)
            header, opened = self._headers(opening) if opening else ("", "")
        except InputError:
            return None
        kept = text[self._end_of_turn(text, bool(calls)) :]
        texts = (part for x in later if x["role"] != "tool" for part in as_parts(x["content"]))
        said = [each.strip() for each in texts if not MARK.match(each)]
        # Where the next role's mark is what ends a turn, a system message would be cut off with it.
        is_lost = later and later[0]["role"] == "system" and kept != text
        if is_lost or not (all(each in kept for each in said) and text.endswith(header)):
            return None
        text = self._bounded(text.removesuffix(header) + opened)
        return self._embedded(self._ids_after(last, text, bool(calls)))

    def read(
        self, call: Call, before: np.ndarray, sampled: np.ndarray, ending: Ending, turn: Turn
    ) -> tuple[Reply, str]:
        """Return what the client gets of a sampled turn, and the turn's whole text."""
        text = self.text_of(sampled.tolist())
        stops = [(text.find(each), each) for each in turn.stop_strings if each in text]
        end, stop_string = min(stops, default=(len(text), None))
        opening = call.messages[-1]["content"] if call.has_opening else ""
        marks = self.reasoning_marks
        opens = self.opens_reasoning(before, marks, opening)
        reasoning, content = self.split(text[:end], opens)
        found = self.calls_in(opening + text, opens) if call.most_tool_calls != 0 else []
        key = hashlib.sha256(repr(turn.seed).encode()).hexdigest()
        made = [
            # Mistral's templates take only ids of nine letters and digits.
            tool_call(f"{key[:6]}{n:03d}", x.name, _as_json(x.arguments))
            for n, x in enumerate(found[: call.most_tool_calls])
            if not x.problem
        ]
        if made:
            content = text_before_calls(content, self._format)
        reply = Reply(
            key[:24],
            content,
            reasoning,
            made,
            "tool_calls" if made else "stop_string" if stop_string else ending,
            stop_string,
            len(before),
            len(sampled),
            min(len(sampled), len(self._ids(reasoning))) if reasoning else 0,
        )
        return reply, text

    def split(self, text: str, opens_reasoning: bool = False) -> tuple[str, str]:
        """Return a turn's reasoning and its content.

        A model with no marks of its own may be asked for <think>, which its agent then parses.
        """
        marks = self.reasoning_marks
        return split_turn(text, opens_reasoning, marks) if marks else ("", text)

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        return self._tokenizer.decode([int(each) for each in tokens])

    def _headers(self, opening: Message) -> tuple[str, str]:
        """Return how a prompt ends with no opening of the reply, and how it ends with this one."""
        texts = (self.render(x, _WHERE, self.own_args) for x in ([QUESTION], [QUESTION, opening]))
        return without_shared_start(*(text.partition(ASKED)[2] for text in texts))

    def _harmless(self, messages: list[Message]) -> list[Message]:
        """Break up the special tokens in tools' results, which could forge a turn."""
        return [
            x | {"content": self._defused(x["content"])} if x["role"] == "tool" else x
            for x in messages
        ]

    def _bounded(self, text: str) -> str:
        """Raise TooLong for a huge text, which would take minutes to encode."""
        text = text.encode(errors="replace").decode()
        if tokens := self.estimate_if_too_long(text, self.context_tokens, _WHERE):
            raise TooLong(tokens)
        return text

    def _embedded(self, tokens: list[int]) -> list[int]:
        if (token := max(tokens, default=0)) >= self._embeddings:
            raise InputError(f"{_WHERE}: the model has no token {self.decode([token])!r}.")
        return tokens


def _as_json(arguments: Mapping[str, Any]) -> str:
    """Write a call's arguments without half a surrogate pair, which no client could send back."""
    return json.dumps(arguments, default=str, ensure_ascii=False).encode(errors="replace").decode()


def _leading_results(messages: list[Message]) -> list[Message]:
    count = next((n for n, x in enumerate(messages) if x["role"] != "tool"), len(messages))
    return messages[:count]
