"""Anthropic's messages."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from hybridrl.tasks.agents import calls
from hybridrl.tasks.agents.calls import (
    Call,
    Event,
    ImagePart,
    Json,
    Part,
    Refusal,
    Reply,
    Stops,
    TextPart,
)
from hybridrl.tasks.data.messages import Message

_STOP_REASONS = {
    "stop": "end_turn",
    "stop_string": "stop_sequence",
    "length": "max_tokens",
    "tool_calls": "tool_use",
}
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Claude Code starts its system prompt with this line, which differs in every request."""
_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolOutcome(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Part] | None = None
    is_error: bool | None = None

    def message(self) -> Message:
        text = calls.text_of(self.content)
        is_unsaid = self.is_error and "error" not in text[:20].lower()
        return calls.tool_message(self.tool_use_id, f"Error: {text}" if is_unsaid else text)


_Block = Annotated[
    TextPart | ImagePart | _Thinking | _ToolUse | _ToolOutcome, Field(discriminator="type")
]


class _AnthropicMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]

    def blocks(self) -> list[_Block]:
        if isinstance(self.content, str):
            return [TextPart(type="text", text=self.content)]
        return self.content


class _AnthropicTool(BaseModel):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json


class _OutputConfig(BaseModel):
    format: Json | None = None


class _MessagesRequest(BaseModel):
    messages: Annotated[list[_AnthropicMessage], Field(min_length=1)]
    model: str | None = None
    system: str | list[TextPart] | None = None
    tools: list[_AnthropicTool] | None = None
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: _OutputConfig | None = None
    max_tokens: PositiveInt | None = None
    stop_sequences: Stops | None = None
    stream: bool | None = None
    chat_template_kwargs: Json | None = None


class Messages:
    """Follows `Exchange`."""

    def __init__(self, body: bytes, stored: dict[str, Any]) -> None:
        self._request = given = calls.parsed(_MessagesRequest, body, stored)
        self.streams, system = bool(given.stream), _BILLING.sub("", calls.text_of(given.system))
        messages = [{"role": "system", "content": system}] if system else []
        for role, turns in itertools.groupby(given.messages, lambda each: each.role):
            messages += _messages_of(role, [block for turn in turns for block in turn.blocks()])
        choice = given.tool_choice or {}
        most = 1 if choice.get("disable_parallel_tool_use") else None
        asked = {
            "tool_choice": choice.get("type") in ("any", "tool"),
            "output_config.format": given.output_config and given.output_config.format,
        }
        self.call = Call(
            messages,
            [calls.tool_schema(x.name, x.description, x.input_schema) for x in given.tools or ()],
            given.max_tokens,
            given.stop_sequences or (),
            has_opening=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            most_tool_calls=0 if choice.get("type") == "none" else most,
            template_args=given.chat_template_kwargs or {},
            ignored=[name for name, is_asked in asked.items() if is_asked],
            images=stored,
        )

    def body(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        content: list[Json] = []
        # An agent that has not asked for thinking expects the first block to be text.
        if reply.reasoning and (self._request.thinking or {}).get("type") not in (None, "disabled"):
            content.append({"type": "thinking", "thinking": reply.reasoning, "signature": reply.id})
        if reply.content or not reply.tool_calls:
            content.append({"type": "text", "text": reply.content})
        for call in reply.tool_calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        return {
            "id": f"msg_{reply.id}",
            "type": "message",
            "role": "assistant",
            "model": self._request.model or "",
            "content": content,
            "stop_reason": _STOP_REASONS[reply.ending],
            "stop_sequence": reply.stop_string if reply.ending == "stop_string" else None,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.sampled_tokens},
        }

    def events(self, replies: Sequence[Reply]) -> Iterator[Event]:
        return ((name, {"type": name} | data) for name, data in _events_of(self.body(replies)))


def anthropic_error(refusal: Refusal) -> Json:
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    # Agents look for these words, and then shorten their history.
    opening = "prompt is too long: " if refusal.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{refusal}"}}


def _messages_of(role: str, blocks: Sequence[_Block]) -> Iterator[Message]:
    texts = [each for each in blocks if isinstance(each, TextPart | ImagePart)]
    results = [each for each in blocks if isinstance(each, _ToolOutcome)]
    if role == "assistant" and not results:
        made = [calls.tool_call(x.id, x.name, x.input) for x in blocks if isinstance(x, _ToolUse)]
        reasoning = "".join(each.thinking for each in blocks if isinstance(each, _Thinking))
        yield calls.assistant_message("".join(each.text for each in texts), reasoning, made)
        return
    if role == "assistant" or len(texts) + len(results) < len(blocks):
        said = "Only the assistant has tool_use and thinking, and only the user tool_result."
        raise Refusal(f"messages: a block does not suit the role '{role}'. {said}")
    yield from (each.message() for each in results)
    if texts or not results:
        yield {"role": role, "content": calls.text_of(texts)}


def _events_of(message: Json) -> Iterator[tuple[str, Json]]:
    ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    begun = {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield "message_start", {"message": message | dict.fromkeys(ending) | begun}
    for index, block in enumerate(message["content"]):
        texts = {key: block[key] for key in ("text", "thinking", "signature") if key in block}
        empty: Json = dict.fromkeys(texts, "") or {"input": {}}
        deltas = [{"type": f"{key}_delta", key: text} for key, text in texts.items()]
        yield "content_block_start", {"index": index, "content_block": block | empty}
        for each in deltas or [
            {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        ]:
            yield "content_block_delta", {"index": index, "delta": each}
        yield "content_block_stop", {"index": index}
    yield "message_delta", {"delta": ending, "usage": message["usage"]}
    yield "message_stop", {}
