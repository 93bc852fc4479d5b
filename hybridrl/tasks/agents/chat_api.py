"""OpenAI's chat completions, and the errors that its APIs share."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from hybridrl.tasks.agents import calls
from hybridrl.tasks.agents.calls import Call, Event, Json, Part, Refusal, Reply, Stops
from hybridrl.tasks.data.messages import Message


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _ChatTool(BaseModel):
    type: Literal["function"] = "function"
    function: _Function


class _CalledFunction(BaseModel):
    name: str
    arguments: str | Json | None = None


class _ChatToolCall(BaseModel):
    id: str | None = None
    function: _CalledFunction


class _ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ChatToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None

    def message(self) -> Message:
        text = calls.text_of(self.content)
        if self.role == "tool":
            return calls.tool_message(self.tool_call_id or "", text)
        if self.role != "assistant":
            return {"role": "user" if self.role == "user" else "system", "content": text}
        made = [
            calls.tool_call(x.id or "", x.function.name, x.function.arguments or {})
            for x in self.tool_calls or ()
        ]
        return calls.assistant_message(text, self.reasoning_content or self.reasoning, made)


class _ChatRequest(BaseModel):
    messages: Annotated[list[_ChatMessage], Field(min_length=1)]
    model: str | None = None
    tools: list[_ChatTool] | None = None
    functions: None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[str, Field(max_length=1024)] | Stops | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    # vLLM's additions.
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False


class ChatCompletions:
    """Follows `Exchange`."""

    def __init__(self, body: bytes, stored: dict[str, Any]) -> None:
        self._request = given = calls.parsed(_ChatRequest, body, stored)
        self.streams = bool(given.stream)
        functions = [each.function for each in given.tools or ()]
        self.call = Call(
            [each.message() for each in given.messages],
            [calls.tool_schema(x.name, x.description, x.parameters) for x in functions],
            given.max_completion_tokens or given.max_tokens,
            [given.stop] if isinstance(given.stop, str) else given.stop or (),
            given.n or 1,
            given.continue_final_message and given.messages[-1].role == "assistant",
            most_tool_calls(given.tool_choice, given.parallel_tool_calls),
            given.chat_template_kwargs or {},
            constraints(given.tool_choice, "response_format", given.response_format),
            stored,
        )

    def body(self, replies: Sequence[Reply]) -> Json:
        choices = [
            {"index": index, "message": _message(x), "logprobs": None, "finish_reason": _reason(x)}
            for index, x in enumerate(replies)
        ]
        return self._heading(replies, "") | {"choices": choices, "usage": _usage(replies)}

    def events(self, replies: Sequence[Reply]) -> Iterator[Event]:
        heading = self._heading(replies, ".chunk")
        for index, reply in enumerate(replies):
            said = _message(reply)
            made = [{"index": n, **x} for n, x in enumerate(said.pop("tool_calls", ()))]
            for delta in [said, *({"tool_calls": [x]} for x in made), {}]:
                reason = None if delta else _reason(reply)
                choice = {"index": index, "delta": delta, "finish_reason": reason}
                yield "", heading | {"choices": [choice]}
        if (self._request.stream_options or {}).get("include_usage"):
            yield "", heading | {"choices": [], "usage": _usage(replies)}
        yield "", "[DONE]"

    def _heading(self, replies: Sequence[Reply], suffix: str) -> Json:
        return {
            "id": f"chatcmpl-{replies[0].id}",
            "object": f"chat.completion{suffix}",
            "created": int(time.time()),
            "model": self._request.model or "",
        }


def most_tool_calls(choice: str | Json | None, parallel: bool | None) -> int | None:
    return 0 if choice == "none" else 1 if parallel is False else None


def constraints(choice: str | Json | None, key: str, form: Json | None) -> list[str]:
    asked = {
        "tool_choice": choice not in (None, "auto", "none"),
        key: (form or {}).get("type", "text") != "text",
    }
    return [name for name, is_asked in asked.items() if is_asked]


def openai_error(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    fields = {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}
    return {"error": fields}


def _message(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.content}
    if reply.reasoning:  # Servers differ in its name.
        message |= dict.fromkeys(("reasoning_content", "reasoning"), reply.reasoning)
    if reply.tool_calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [
            x | {"function": x["function"] | {"arguments": calls.arguments_text(x)}}
            for x in reply.tool_calls
        ]
    return message


def _reason(reply: Reply) -> str:
    return "stop" if reply.ending == "stop_string" else reply.ending


def _usage(replies: Sequence[Reply]) -> Json:
    read, sampled = replies[0].prompt_tokens, sum(x.sampled_tokens for x in replies)
    details = {"reasoning_tokens": sum(x.reasoning_tokens for x in replies)}
    return {
        "prompt_tokens": read,
        "completion_tokens": sampled,
        "total_tokens": read + sampled,
        "completion_tokens_details": details,
    }
