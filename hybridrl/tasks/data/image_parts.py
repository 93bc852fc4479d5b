"""Messages with images, in the forms that a chat template and an agent's client take."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hybridrl.core.errors import InputError
from hybridrl.core.images import MARK, ImageRef, as_parts, data_url, marks_in
from hybridrl.tasks.data.messages import Message

if TYPE_CHECKING:
    from hybridrl.backends.hf.vision import Vision


def has_marks(messages: Sequence[Message]) -> bool:
    return any(MARK.search(_text_of(message)) for message in messages)


def images_in(messages: Sequence[Message], known: Mapping[str, Any]) -> list[ImageRef]:
    """Return the images that the messages mark, in order. `known` has them by their marks."""
    try:
        return [known[mark] for mark in marks_in(messages)]
    except KeyError as error:
        raise InputError(f"the text has {error.args[0]}, and no such image. Remove it.") from None


def render_with_images(
    messages: Sequence[Message], template: Callable[[list[Message]], str], vision: "Vision"
) -> str:
    """Apply the `template`, and expand each image as the model's processor does."""
    tokens = {vision.token, vision.placeholder_text}

    def defused(text: str) -> str:
        for token in tokens:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def with_parts(message: Message) -> Message:
        text = defused(_text_of(message))
        parts = [
            {"type": "image"} if MARK.match(each) else {"type": "text", "text": each}
            for each in as_parts(text)
        ]
        is_text = not MARK.search(text) and isinstance(message["content"], str)
        return message | {"content": text if is_text else parts}

    def in_the_text(message: Message) -> Message:
        text = MARK.sub(lambda _: vision.framed_token, defused(_text_of(message)))
        is_text = isinstance(message["content"], str)
        return message | {"content": text if is_text else [{"type": "text", "text": text}]}

    sizes = [size for each in messages for size in MARK.findall(_text_of(each))]
    expansions = [vision.expansion(int(width), int(height)) for width, height in sizes]
    for form in (with_parts, in_the_text):  # Some templates take parts only from the user, or none.
        with contextlib.suppress(InputError):
            pieces = template([form(x) if x["content"] else x for x in messages]).split(
                vision.token
            )
            if len(pieces) == len(sizes) + 1:
                return "".join(itertools.chain(*zip(pieces, [*expansions, ""], strict=True)))
    template(list(messages))  # If it fails on any form, its own error says more.
    raise InputError("the chat template leaves out an image. Set data.chat_template.")


def for_a_client(messages: Sequence[Message], known: Mapping[str, ImageRef]) -> list[Message]:
    """Write the images inline, as OpenAI's chat completions take them."""

    def part(text: str) -> dict[str, Any]:
        if text in known:
            return {"type": "image_url", "image_url": {"url": data_url(known[text].data())}}
        return {"type": "text", "text": text}

    return [
        x | {"content": list(map(part, as_parts(x["content"])))} if known and has_marks([x]) else x
        for x in messages
    ]


def _text_of(message: Message) -> str:
    """Read the content, which a rewrite for the template may have made a list of text parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
