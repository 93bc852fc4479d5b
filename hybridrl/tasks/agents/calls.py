"""A call of the model and its reply, in the one form that every API is translated to and from."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Protocol, Self, TypeVar

import pydantic
from pydantic import BaseModel, Discriminator, Field, Tag

from hybridrl.core.errors import InputError
from hybridrl.core.images import ImageRef, digest_of, inline_bytes
from hybridrl.tasks.data.messages import IMAGE_PARTS, Message

Json = dict[str, Any]
Event = tuple[str, Json | str]
"""A server-sent event: its name, if it has one, and its data."""
Stops = Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=64)]
Body = TypeVar("Body", bound=BaseModel)


class Refusal(Exception):
    """A request that cannot be answered. Each API has its own way to say so."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


@dataclass(frozen=True)
class Call:
    messages: list[Message]
    """As chat templates take them: `content` is text, and a call's `arguments` a mapping."""
    tools: Sequence[Json] = ()
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    samples: int = 1
    has_opening: bool = False
    """Whether the last message is the start of the reply, which the model goes on from."""
    most_tool_calls: int | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    ignored: Sequence[str] = ()
    """Hosted tools, and requests for constrained decoding, which would bias the gradient."""
    images: Mapping[str, Any] = field(default_factory=dict)
    """It has each image that the messages mark, under that mark."""


@dataclass(frozen=True)
class Reply:
    id: str
    content: str
    reasoning: str
    tool_calls: list[Json]
    """As in a message."""
    ending: Literal["stop", "stop_string", "length", "tool_calls"]
    stop_string: str | None
    prompt_tokens: int
    sampled_tokens: int
    reasoning_tokens: int


class Exchange(Protocol):
    """One request in one API. It is built from the request's body and its episode's `stored`."""

    call: Call
    streams: bool

    def body(self, replies: Sequence[Reply]) -> Json: ...

    def events(self, replies: Sequence[Reply]) -> Iterator[Event]: ...


def parsed(kind: type[Body], body: bytes, images: dict[str, Any]) -> Body:
    """Read a request, and add its images to `images` under their marks and digests."""
    try:
        return kind.model_validate_json(body, context=images)
    except pydantic.ValidationError as error:
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        # Among the keys, pydantic also names the member of a union that it tried.
        param = ".".join(str(x) for x in problem["loc"] if x != "str" and "[" not in str(x))
        said = f"{param or 'The body'}: {problem['msg']}."
        if problem["type"] in ("literal_error", "union_tag_invalid", "none_required"):
            given = problem.get("ctx", {}).get("tag", problem["input"])
            said = (
                f"{param}: {given!r:.60} is not supported. The endpoint takes text, inline images, "
                f"and tools that the agent describes in `tools` and runs itself. {problem['msg']}."
            )
        raise Refusal(said, param=param or None) from None


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"type": "text", "text": given} if isinstance(given, str) else given


class ImagePart(BaseModel):
    """An image in any of the three APIs. It must be inline, so that nothing is fetched."""

    type: Literal["image", "image_url", "input_image"]
    image_url: str | Json | None = None
    source: Json | None = None
    text: str = ""
    """Its mark."""

    @pydantic.model_validator(mode="after")
    def _read(self, info: pydantic.ValidationInfo) -> Self:
        held = self.image_url or self.source or {}
        given = str(held.get("url") or held.get("data") or "") if isinstance(held, dict) else held
        if not (given.startswith("data:") or (self.source or {}).get("type") == "base64"):
            raise Refusal("An image must be inline, as base64. The endpoint reads no URL or file.")
        known: dict[str, Any] = info.context if info.context is not None else {}
        try:
            data = inline_bytes(given)
            image = known.get(digest_of(data)) or ImageRef.of(data)  # Each call repeats them all.
        except InputError as error:
            raise Refusal(f"The request has an image, and {error}") from None
        known[image.digest] = known[image.mark] = image
        self.text = image.mark
        return self


def _kind_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
    return "[image]" if kind in IMAGE_PARTS else "[text]"


Part = Annotated[
    Annotated[TextPart, Tag("[text]")] | Annotated[ImagePart, Tag("[image]")],
    Discriminator(_kind_of),
]


def text_of(content: str | Iterable[TextPart | ImagePart] | None) -> str:
    """Join the parts. Neighbouring texts get a line each, and an image stands where it is."""
    if isinstance(content, str):
        return content
    runs = itertools.groupby(content or (), lambda part: isinstance(part, TextPart))
    return "".join(("\n" * is_text).join(x.text for x in run) for is_text, run in runs)


def tool_schema(name: str, description: str | None, parameters: Json | None) -> Json:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def tool_call(key: str, name: str, arguments: str | Json) -> Json:
    """Return a call for a message. Arguments that are not JSON stay text."""
    try:
        read = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        read = arguments
    return {"type": "function", "id": key, "function": {"name": name, "arguments": read}}


def arguments_text(call: Json) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def assistant_message(content: str, reasoning: str | None, calls: Sequence[Json]) -> Message:
    given = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": content, **{k: v for k, v in given.items() if v}}


def tool_message(key: str, content: str) -> Message:
    return {"role": "tool", "tool_call_id": key, "content": content}
