"""Images by reference: how they are decoded, marked in a message's text, and placed among tokens.

A message's content stays one text, in which a mark such as `<image 640x480 3fa9...>` stands for an
image. The mark has the image's digest, so whatever compares texts also compares their images.
An episode's `model_inputs["images"]` lists the `ImageSpan`s that its placeholders stand for.
"""

import base64
import binascii
import hashlib
import io
import itertools
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hybridrl.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

IMAGES = "images"
MARK = re.compile(r"<image (\d{1,8})x(\d{1,8}) [0-9a-f]{24}>")
BASE64_STARTS = "iVBORw0|/9j/|UklGR|R0lGOD"
"""A pattern for how PNG, JPEG, WebP and GIF begin in base64."""
MOST_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow reads more, some of them by running another program."""


@dataclass(frozen=True, slots=True)
class ImageRef:
    digest: str
    width: int
    height: int
    """As a viewer shows it, after any rotation."""
    source: str | bytes = field(compare=False, repr=False)
    """The file's path, or its bytes if a tool or an agent has made the image."""

    @classmethod
    def of(cls, data: bytes, path: str | None = None) -> Self:
        """Refer to a file's bytes. Raise InputError unless all of them can be decoded."""
        return cls(digest_of(data), *decoded(data).size, path or data)

    @property
    def mark(self) -> str:
        return f"<image {self.width}x{self.height} {self.digest}>"

    @property
    def key(self) -> int:
        """A positive number that tells it from other images, and fits int64 beside a token's id."""
        return int(self.digest[:15], 16) + 1

    def data(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        try:
            data = Path(self.source).read_bytes()
        except OSError as error:
            raise InputError(
                f"Cannot read the image {self.source}: {error.strerror}. It must stay at that "
                "path, on every node. `hybridrl data` copies one out of its data file again."
            ) from None
        if digest_of(data) != self.digest:
            raise InputError(f"The image {self.source} has changed since it was read. Put it back.")
        return data

    def open(self) -> "Image":
        return decoded(self.data())


class ImageSpan(NamedTuple):
    """An image, and the places from its first placeholder to its last."""

    image: ImageRef
    start: int
    end: int

    def logged(self) -> dict[str, Any]:
        """Return its entry in a rollout log. The keys are a stored format."""
        image, source = self.image, self.image.source
        where = {"url": data_url(source)} if isinstance(source, bytes) else {"path": source}
        about = {"digest": image.digest, "width": image.width, "height": image.height}
        return {"start": self.start, "end": self.end, **about, **where}

    @classmethod
    def of_log(cls, entry: Mapping[str, Any]) -> Self:
        source = entry.get("path") or inline_bytes(entry["url"])
        image = ImageRef(entry["digest"], entry["width"], entry["height"], source)
        return cls(image, entry["start"], entry["end"])

    def at(self, places: "np.ndarray") -> Self:
        """Move it from a branch into the tree, in which the branch's tokens lie at `places`."""
        return self._replace(start=int(places[self.start]), end=int(places[self.end - 1]) + 1)


def in_branch(spans: Iterable[ImageSpan], places: "np.ndarray") -> list[ImageSpan]:
    """Move a tree's images into the branch whose tokens lie at `places`, if it has them."""
    own = ((each, int(places.searchsorted(each.start))) for each in spans if each.start in places)
    return [ImageSpan(x.image, start, start + x.end - x.start) for x, start in own]


def opened_on_arrival(spans: Iterable[ImageSpan]) -> list[Any]:
    """Return what pickles as references and unpickles as Pillow's images, for a user's code."""
    return [_OpensOnArrival(span.image) for span in spans]


class _OpensOnArrival:
    def __init__(self, image: ImageRef) -> None:
        self._image = image

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageRef.open, (self._image,)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def decoded(data: bytes) -> "Image":
    """Decode a file's first frame as a viewer shows it."""
    import PIL.Image

    too_large = InputError(
        f"it has over {MOST_PIXELS:,} pixels, which is the limit. Scale it down."
    )
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise too_large
        return as_viewed(image)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"it is no image. Save it as one of {', '.join(_FORMATS)}.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"it is a broken image ({error}). Replace it.") from None


def as_viewed(image: "Image") -> "Image":
    """Turn it upright, and into sRGB with white behind what is transparent."""
    import PIL.Image
    from PIL import ImageCms, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # A conversion would clip 16 bits, and not scale them.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    profile = image.info.get("icc_profile")
    if profile and image.mode in ("RGB", "RGBA", "CMYK"):
        profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        try:
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
        except ImageCms.PyCMSError:  # Viewers pass over a profile that does not fit, too.
            image = image.convert("RGB")
    viewed = PIL.Image.new("RGB", image.size, "white")
    viewed.paste(image.convert("RGBA" if alpha else "RGB").convert("RGB"), mask=alpha)
    return viewed


def is_pillow_image(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return bool(pillow and isinstance(value, pillow.Image))


def as_png(image: "Image") -> bytes:
    as_viewed(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(data: bytes) -> str:
    """Write an image's bytes as a URL. Raise OSError if they are no image's."""
    import PIL.Image

    kind = PIL.Image.open(io.BytesIO(data), formats=_FORMATS).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def inline_bytes(text: str) -> bytes:
    """Read a data URL, or bare base64."""
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except (binascii.Error, ValueError):
        raise InputError("it is not valid base64. Encode the file's bytes again.") from None


def marks_in(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    return [found[0] for each in messages for found in MARK.finditer(each["content"] or "")]


def without_marks(text: str) -> str:
    """Break up what only looks like a mark."""
    return MARK.sub(lambda found: f"< {found[0][1:]}", text)


def as_parts(text: str) -> list[str]:
    """Cut a text into its marks, and the stretches between them that are not empty."""
    ends = [0, *(place for found in MARK.finditer(text) for place in found.span()), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(ends) if start < end]


def as_inputs(spans: Iterable[ImageSpan]) -> dict[str, Any]:
    """Return the `model_inputs` of an episode with these images."""
    return {IMAGES: own} if (own := tuple(spans)) else {}


def keyed(tokens: "np.ndarray", spans: Sequence[ImageSpan]) -> "np.ndarray":
    """Return numbers that are equal only where the tokens and their images both are."""
    keys = tokens.astype("int64") if spans else tokens
    for image, start, end in spans:
        keys[start:end] += image.key
    return keys
