"""Small copies of the images in a run's rollouts, which the page carries inside itself."""

import contextlib
import io
from collections.abc import Iterable, Mapping
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.core.images import ImageSpan, data_url

_SIDE, _MOST = 192, 8


def thumbnails_of(lines: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return the lines' first images as URLs, by their marks. One that is gone is left out."""
    urls: dict[str, str] = {}
    for entry in (entry for line in lines for entry in line.get("images") or ()):
        with contextlib.suppress(InputError, LookupError, TypeError, AttributeError):
            image = ImageSpan.of_log(entry).image
            if image.mark not in urls and len(urls) < _MOST:
                (small := image.open()).thumbnail((_SIDE, _SIDE))
                small.save(file := io.BytesIO(), "JPEG")
                urls[image.mark] = data_url(file.getvalue())
    return urls
