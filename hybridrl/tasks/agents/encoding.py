"""The chat template for an agent's calls: from messages to ids, and from sampled ids to a reply."""

import copy
import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np

from hybridrl.core.config.data import DataSettings
from hybridrl.core.config.environment import EnvironmentSettings
from hybridrl.core.errors import InputError
from hybridrl.core.sampling import Ending, Turn
from hybridrl.tasks.agents.calls import Call, Reply, tool_call, tool_schema
from hybridrl.tasks.data.messages import Message
from hybridrl.tasks.environments.chat import Chat
from hybridrl.tasks.environments.tool_calls import ToolCall, text_before_calls
from hybridrl.tasks.reasoning import THINK, reply_of, with_think_tags

_WHERE = "messages"
_ANY_TOOL = tool_schema(
    "tool_name", "A tool.", {"type": "object", "properties": {"argument_name": {"type": "string"}}}
)
"""The template's form of a call is learnt before any agent has shown its tools."""
_MOST_SHAPES = 1024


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
        if not (tokens := self._embedded(self.encode([self._bounded(text)])[0])):
            raise InputError(f"{_WHERE}: the chat template gives no tokens for them.")
        return tokens

    def after_reply(
        self, last: int, messages: list[Message], has_opening: bool
    ) -> list[int] | None:
        """Encode what follows a sampled reply, which is `messages[0]` and ends in the token `last`.

        Return None if the template cannot write those messages apart from the others.
        """
        reply, *later = self._harmless(messages)
        if has_opening and not later:
            return []
        opening = later.pop()["content"] if has_opening else ""
        if any("tool_calls" in each for each in later):
            return None
        calls = [ToolCall(id=each["tool_call_id"]) for each in _leading_results(later)]
        calls = calls if "tool_calls" in reply else []
        try:
            text = self._text_between_turns(later, calls, **self.own_args)
        except InputError:
            return None
        if any(x["role"] != "tool" and x["content"].strip() not in text for x in later):
            return None
        return self._embedded(self._ids_after(last, self._bounded(text + opening), bool(calls)))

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
        content, reasoning = text[:end], ""
        # A model with no marks of its own may be asked for <think>, which its agent then parses.
        tagged = with_think_tags(content, marks) if marks else ""
        if marks and (opens or THINK.open in tagged):
            reasoning = tagged.partition(THINK.close)[0].rpartition(THINK.open)[2].strip()
        if marks and (opens or tagged != content or THINK.close in tagged or reasoning):
            content = reply_of(content, opens, marks) or ""
        found = self.calls_in(opening + text, opens) if call.most_tool_calls != 0 else []
        key = hashlib.sha256(repr(turn.seed).encode()).hexdigest()
        made = [
            # Mistral's templates take only ids of nine letters and digits.
            tool_call(f"{key[:6]}{n:03d}", x.name, json.dumps(x.arguments, default=str))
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

    def without_reasoning(self, content: str) -> str:
        marks = self.reasoning_marks
        return reply_of(content, False, marks) or "" if marks else content

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        return self._tokenizer.decode([int(each) for each in tokens])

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


def _leading_results(messages: list[Message]) -> list[Message]:
    count = next((n for n, x in enumerate(messages) if x["role"] != "tool"), len(messages))
    return messages[:count]
