"""OpenAI's responses. What a client asks the server to store lasts as long as the episode."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, TypeAdapter

from hybridrl.tasks.agents import calls
from hybridrl.tasks.agents.calls import Call, Event, Json, Part, Refusal, Reply
from hybridrl.tasks.agents.chat_api import constraints, most_tool_calls
from hybridrl.tasks.data.messages import Message

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
"""The model sees a custom tool as a function with these parameters."""


class _MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


class _Thought(BaseModel):
    text: str


class _ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: list[_Thought] | None = None


class _CallItem(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    arguments: str = ""
    input: str | None = None


class _ResultItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | list[Part]


class _Reference(BaseModel):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "message" if "role" in item else "item_reference"}


_Item = Annotated[
    _MessageItem | _ReasoningItem | _CallItem | _ResultItem | _Reference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
_ITEMS = TypeAdapter(list[_Item])


class _ResponsesTool(BaseModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    tools: list["_ResponsesTool"] = Field(default_factory=list)
    """Those of a namespace."""


class _TextSettings(BaseModel):
    format: Json | None = None


class _ResponsesRequest(BaseModel):
    input: str | list[_Item]
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_ResponsesTool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _TextSettings | None = None
    max_output_tokens: PositiveInt | None = None
    stream: bool | None = None
    store: bool | None = None
    chat_template_kwargs: Json | None = None
    conversation: None = None
    prompt: None = None
    background: Literal[False] | None = None


class Responses:
    """Follows `Exchange`."""

    def __init__(self, body: bytes, stored: dict[str, Any]) -> None:
        self._request = given = calls.parsed(_ResponsesRequest, body, stored)
        self._stored, self.streams = stored, bool(given.stream)
        self._messages: list[Message] = []
        if given.previous_response_id:
            self._messages = self._find(given.previous_response_id, "resp", "previous_response_id")
        if isinstance(given.input, str):
            self._messages = [*self._messages, {"role": "user", "content": given.input}]
        else:
            items = [
                self._find(x.id, ("msg", "rs", "fc"), "input") if isinstance(x, _Reference) else x
                for x in given.input
            ]
            self._messages = _extended(self._messages, items)
        system = [{"role": "system", "content": given.instructions}] if given.instructions else []
        if not system + self._messages:
            raise Refusal("input: it is empty.", param="input")
        listed = [y for x in given.tools or () for y in (x.tools if x.type == "namespace" else [x])]
        hosted = [f"the tool {x.type}" for x in listed if x.type not in ("function", "custom")]
        self._namespaces = {y.name: x.name for x in given.tools or () for y in x.tools}
        self._custom = {x.name for x in listed if x.type == "custom"}
        tools = [
            calls.tool_schema(
                x.name, x.description, _FREE_TEXT if x.type == "custom" else x.parameters
            )
            for x in listed
            if x.type in ("function", "custom")
        ]
        form = given.text.format if given.text else None
        self.call = Call(
            system + self._messages,
            tools,
            given.max_output_tokens,
            most_tool_calls=most_tool_calls(given.tool_choice, given.parallel_tool_calls),
            template_args=given.chat_template_kwargs or {},
            ignored=constraints(given.tool_choice, "text.format", form) + hosted,
            images=stored,
        )

    def body(self, replies: Sequence[Reply]) -> Json:
        (reply,), given = replies, self._request
        output, key, is_cut = (
            list(self._output(reply)),
            f"resp_{reply.id}",
            reply.ending == "length",
        )
        if given.store is not False:
            items = _ITEMS.validate_python(output)
            self._stored.update(zip((each["id"] for each in output), items, strict=True))
            self._stored[key] = _extended(self._messages, items)
        return {
            "id": key,
            "object": "response",
            "created_at": int(time.time()),
            "model": given.model or "",
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": output,
            "instructions": given.instructions,
            "previous_response_id": given.previous_response_id,
            "parallel_tool_calls": given.parallel_tool_calls is not False,
            "tool_choice": given.tool_choice or "auto",
            "tools": [each.model_dump(exclude_unset=True) for each in given.tools or ()],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.sampled_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
            },
        }

    def events(self, replies: Sequence[Reply]) -> Iterator[Event]:
        whole = self.body(replies)
        unfinished = {"status": "in_progress", "incomplete_details": None, "usage": None}
        begun: Json = {"response": whole | unfinished | {"output": []}}
        events = itertools.chain(
            [("created", begun), ("in_progress", begun)],
            *itertools.starmap(_events_of_item, enumerate(whole["output"])),
            [(whole["status"], {"response": whole})],
        )
        for number, (name, data) in enumerate(events):
            yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number} | data

    def _find(self, key: str, kinds: str | tuple[str, ...], param: str) -> Any:
        if not (key in self._stored and key.startswith(kinds)):
            code = "previous_response_not_found" if kinds == "resp" else None
            raise Refusal(f"{param}: this episode has stored no {key!r:.80}.", 400, code, param)
        return self._stored[key]

    def _output(self, reply: Reply) -> Iterator[Json]:
        if reply.reasoning:
            content = [{"type": "reasoning_text", "text": reply.reasoning}]
            yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": content}
        if reply.content or not reply.tool_calls:
            yield {
                "type": "message",
                "id": f"msg_{reply.id}",
                "role": "assistant",
                "status": "incomplete" if reply.ending == "length" else "completed",
                "content": [{"type": "output_text", "text": reply.content, "annotations": []}],
            }
        for call in reply.tool_calls:
            key, name, text = call["id"], call["function"]["name"], calls.arguments_text(call)
            item = {"id": f"fc_{key}", "call_id": key, "name": name, "status": "completed"}
            item |= {"namespace": self._namespaces[name]} if name in self._namespaces else {}
            if name in self._custom and isinstance(
                free := call["function"]["arguments"].get("input"), str
            ):
                yield item | {"type": "custom_tool_call", "input": free}
            else:
                yield item | {"type": "function_call", "arguments": text}


def _extended(earlier: list[Message], items: Sequence[_Item]) -> list[Message]:
    """Add items as messages. A turn's reasoning, text and tool calls become one message."""
    messages = list(earlier)
    before: _Item | None = None
    for item in items:
        if isinstance(item, _ResultItem):
            messages.append(calls.tool_message(item.call_id, calls.text_of(item.output)))
        elif isinstance(item, _ReasoningItem):
            reasoning = "".join(each.text for each in item.content or ())
            messages.append(calls.assistant_message("", reasoning, ()))
        elif isinstance(item, _CallItem):
            arguments = item.arguments if item.input is None else {"input": item.input}
            if not (before and messages[-1]["role"] == "assistant"):
                messages.append(calls.assistant_message("", None, ()))
            made = calls.tool_call(item.call_id, item.name, arguments)
            messages[-1].setdefault("tool_calls", []).append(made)
        elif isinstance(item, _MessageItem):
            role, text = item.role.replace("developer", "system"), calls.text_of(item.content)
            if role == "assistant" and isinstance(before, _ReasoningItem):
                messages[-1]["content"] = text
            else:
                messages.append({"role": role, "content": text})
        before = item
    return messages


def _events_of_item(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    place = {"item_id": item["id"], "output_index": index}
    field = next(each for each in ("content", "arguments", "input") if each in item)
    begun = item | {field: [] if field == "content" else "", "status": "in_progress"}
    yield "output_item.added", {"output_index": index, "item": begun}
    if field == "content":
        (part,), place = item["content"], place | {"content_index": 0}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    else:
        yield f"{item['type']}_{field}.delta", place | {"delta": item[field]}
        yield f"{item['type']}_{field}.done", place | {field: item[field], "name": item["name"]}
    yield "output_item.done", {"output_index": index, "item": item}
