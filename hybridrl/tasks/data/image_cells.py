"""A row's images: where its cells hold them, and which of its `<image>` marks each one fills."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridrl.core.config.data import DataSettings
from hybridrl.core.errors import InputError
from hybridrl.core.images import BASE64_STARTS, MARK, ImageRef, digest_of, inline_bytes, marks_in
from hybridrl.core.prompt import Prompt
from hybridrl.tasks.data.conversation import is_media
from hybridrl.tasks.data.image_parts import images_in
from hybridrl.tasks.data.messages import IMAGE_PARTS, PLAIN_MARK, Message, holds_messages
from hybridrl.tasks.data.row import (
    Row,
    RowImages,
    Tally,
    column_name,
    errors_at,
    is_blank,
    look_up,
    structure_in,
)
from hybridrl.tasks.data.run_logs import is_logged

_HOLDERS = ("bytes", "image", "image_url", "url", "path", "value", "base64")
"""The keys under which a mapping may hold an image, the likeliest to be whole first."""
_FILE_NAMES = ("file_name", "file_names")
"""As in the metadata of an image folder for `datasets`."""
_OWN_MARKS = re.compile(r"<\|vision_start\|><\|image_pad\|><\|vision_end\|>|<start_of_image>")
"""Qwen's and Gemma's, which some data has in the place of `<image>`."""
_INLINE = re.compile(rf"data:|({BASE64_STARTS})[\w+/=\s]+\Z")


class ImageReader:
    """Checks one source's images, and leaves only references to them in its rows."""

    def __init__(self, settings: DataSettings) -> None:
        mapped = {column_name(ours): column_name(x) for ours, x in settings.columns.items()}
        self._mapped = mapped.get("images") or mapped.get("image")
        self._hidden = set(map(column_name, settings.hide))
        self._hides_images = any("image" in each for each in self._hidden)
        self._checked: dict[str, ImageRef] = {}
        """By path or digest, since a source may be read several times."""
        self._holding: set[str] = set()
        """The columns in which some row has an image, so that all of their cells must be such."""
        self._passed_over: dict[str, Row] = {}

    def rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        return (row if is_logged(row) else self._read(row) for row in rows)

    def placed(self, understood: Iterable[tuple[Prompt, Row]]) -> Iterator[tuple[Prompt, Row]]:
        """Put each row's images in its messages, and refuse marks in a row that has none.

        In a source with no images at all, a few such marks are text, as in a question on SVG.
        """
        unfilled, total = Tally(), 0
        for total, (prompt, row) in enumerate(understood, 1):  # noqa: B007 (it is read afterwards)
            if not row.images and any(PLAIN_MARK in each["content"] for each in prompt.messages):
                unfilled.add(row.where)
            yield _with_images_placed(prompt, row)
        is_meant = self._checked or unfilled.count > total / 2
        if unfilled.count and is_meant and not self._hides_images:
            raise InputError(
                f"{unfilled}: the prompt has {PLAIN_MARK}, and the row has no images. If a column "
                "holds them, set data.columns.images=NAME. If it is text, set data.hide=images."
            )

    def _read(self, row: Row) -> Row:
        values, known = dict(row.values), dict[str, ImageRef]()
        column, items = self._column_of(row)
        listed = [self._image(x, row, f"column '{column}', image {n}") for n, x in items]
        if listed and column in values:
            values[column] = [each.mark for each in listed]
        has_parts = False
        for name, cell in row.values.items():
            may_hold = not isinstance(cell, str) or ("image" in cell and holds_messages(cell))
            if may_hold and name != column and any(_image_parts(chat := structure_in(cell))):
                values[name], has_parts = self._with_marks(chat, row, name, known), True
        if not (column or has_parts):
            return row
        known |= {each.mark: each for each in listed}
        images = RowImages(column, tuple(listed), known)
        # The fingerprint takes the widened cells, and must follow the images' contents.
        changed = {name: cell for name, cell in values.items() if cell is not row.values[name]}
        widened = row.widened and row.widened | changed
        return replace(row, values=values, widened=widened, images=images)

    def _column_of(self, row: Row) -> tuple[str | None, list[tuple[int, Any]]]:
        """Name the column of images, and number its items. `image` may also name a container."""
        empty = None
        for name in [self._mapped] if self._mapped else ("images", "image", *_FILE_NAMES):
            if name in self._hidden or (name not in row.values and not self._mapped):
                continue
            cell = structure_in(look_up(row.values, name))
            items = [x for x in (cell if isinstance(cell, list) else [cell]) if not is_blank(x)]
            if not items:
                empty = empty or (None if name in _FILE_NAMES else name)
            elif self._mapped or name in self._holding or _is_image(items[0], name, row):
                self._holding.add(name)
                if earlier := self._passed_over.pop(name, None):
                    self._read(earlier)  # This refuses it.
                return name, list(enumerate(items, 1))
            else:
                self._passed_over.setdefault(name, row)
        return empty, []

    def _with_marks(self, chat: Any, row: Row, column: str, known: dict[str, ImageRef]) -> Any:
        """Copy a cell's messages, with a mark in the place of each part that is an image."""

        def marked(part: Any) -> Any:
            if not _is_image_part(part):
                return part
            if _held_by(part) is None:
                return {"type": "text", "text": "" if self._hides_images else PLAIN_MARK}
            image = self._image(part, row, f"column '{column}'")
            known[image.mark] = image
            return {"type": "text", "text": image.mark}

        return [
            x | {"content": list(map(marked, x["content"]))} if any(_image_parts(x)) else x
            for x in (chat if isinstance(chat, list) else [chat])
        ]

    def _image(self, item: Any, row: Row, where: str) -> ImageRef:
        held = _held_by(item)
        named = f" ({held:.200})" if isinstance(held, str) and not _INLINE.match(held) else ""
        try:
            if isinstance(held, bytes) or (isinstance(held, str) and not named):
                return self._stored(held if isinstance(held, bytes) else inline_bytes(held))
            if not isinstance(held, str):
                raise InputError(f"it is {item!r:.60}. Give a file's path or its bytes.")
            if re.match(r"(?i)(https?|s3|gs)://", held):
                raise InputError("no URL is fetched. Download it, and give its path.")
            path = str(_file_of(held, row))
            if path not in self._checked:
                self._checked[path] = ImageRef.of(Path(path).read_bytes(), path)
            return self._checked[path]
        except (OSError, ValueError) as error:
            cause = f"{getattr(error, 'strerror', None) or error}. Paths start from the data file."
            raise InputError(f"{row.where}, {where}{named}: {cause}") from None
        except InputError as error:
            raise InputError(f"{row.where}, {where}{named}: {error}") from None

    def _stored(self, data: bytes) -> ImageRef:
        """Write bytes from inside a data file into a cache, from which the workers read them."""
        import huggingface_hub

        if (digest := digest_of(data)) not in self._checked:
            try:
                path = huggingface_hub.cached_assets_path("hybridrl", "images", digest[:2]) / digest
                image = ImageRef.of(data, str(path))
                if not (path.exists() and path.stat().st_size == len(data)):
                    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                        Path(scratch, digest).write_bytes(data)
                        Path(scratch, digest).replace(path)
            except OSError as error:
                raise InputError(f"cannot cache it ({error}). Set HF_ASSETS_CACHE.") from None
            self._checked[digest] = image
        return self._checked[digest]


def _with_images_placed(prompt: Prompt, row: Row) -> tuple[Prompt, Row]:
    """Fill the `<image>` marks in order. With no marks, the images open the user's first turn."""
    if not row.images or is_logged(row):
        return prompt, row
    column, listed, known = row.images
    messages, replies = prompt.messages, row.dialogue.replies if row.dialogue else ()
    chats = [[*messages, *reply] for reply in replies or [[]]]
    if marks := [each.mark for each in listed]:
        chats = [
            [x | {"content": _OWN_MARKS.sub(PLAIN_MARK, x["content"])} for x in chat]
            for chat in chats
        ]
    if marks and not any(PLAIN_MARK in x["content"] for chat in chats for x in chat):
        first = next(n for n, x in enumerate(messages) if x["role"] == "user")
        # A layout may hold its images both in the column and in the messages.
        opening = "" if marks_in(chats[0]) == marks else "".join(marks)
        opened = messages[first] | {"content": opening + messages[first]["content"]}
        chats = [[*chat[:first], opened, *chat[first + 1 :]] for chat in chats]
    else:
        chats = [_filled(chat, marks, row) for chat in chats]
    for chat in chats:
        if any(x["role"] == "assistant" and MARK.search(x["content"]) for x in chat):
            raise InputError(f"{row.where}: the assistant's message has an image. Remove it.")
        with errors_at(row.where):
            images_in(chat, known)
    if row.dialogue and replies:
        dialogue = replace(row.dialogue, replies=[chat[len(messages) :] for chat in chats])
        row = replace(row, dialogue=dialogue)
    uses = {**prompt.uses, **({column: "images"} if column else {})}
    return replace(prompt, messages=chats[0][: len(messages)], uses=uses), row


def _filled(chat: list[Message], marks: list[str], row: Row) -> list[Message]:
    if (count := sum(x["content"].count(PLAIN_MARK) for x in chat)) != len(marks):
        raise InputError(
            f"{row.where}: the images number {len(marks)}, and their places in the messages "
            f"{count}. Give each image one {PLAIN_MARK} mark or one part of type image."
        )
    left = iter(marks)
    return [x | {"content": re.sub(PLAIN_MARK, lambda _: next(left), x["content"])} for x in chat]


def _image_parts(chat: Any) -> Iterator[Any]:
    for message in chat if isinstance(chat, list) else [chat]:
        content = message.get("content") if isinstance(message, dict) else None
        yield from filter(_is_image_part, content if isinstance(content, list) else ())


def _is_image(item: Any, column: str, row: Row) -> bool:
    if column in _FILE_NAMES:
        return is_media(item) and os.path.isfile(_file_of(str(item), row))
    return is_media(item) or os.path.isfile(_file_of(str(item), row))


def _is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def _held_by(item: Any) -> Any:
    while isinstance(item, dict):
        item = next((item[key] for key in _HOLDERS if item.get(key)), None)
    return item


def _file_of(text: str, row: Row) -> Path:
    """Look beside the data file, and then in the working folder, as rows from Python need."""
    path, data = os.path.expanduser(text.removeprefix("file://")), Path(row.file)
    options = [Path(data if os.path.isdir(data) else data.parent, path), Path(path)]
    return next(filter(os.path.isfile, options), options[0]).absolute()
