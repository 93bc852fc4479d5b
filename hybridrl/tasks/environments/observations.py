"""What a tool or an environment shows the model: text, an image, or a list of both."""

from collections.abc import Callable
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.core.images import ImageRef, as_png, is_pillow_image

Observation = str | list[str | ImageRef]


def with_images(value: object) -> Observation | None:
    """Read Pillow's image, or a list of texts and at least one such. Return None for all else."""
    parts: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    images = [each for each in parts if not isinstance(each, str)]
    if not (images and all(map(is_pillow_image, images))):
        return None
    try:
        return [each if isinstance(each, str) else ImageRef.of(as_png(each)) for each in parts]
    except InputError as error:
        raise ValueError(str(error)) from None


def as_text(value: object) -> str:
    """Write a value that JSON lacks, unless it is an image, which the model would then not see."""
    if is_pillow_image(value):
        raise InputError("A tool must return an image alone, or in a list of images and texts.")
    return str(value)


def with_texts_changed(observation: Observation, change: Callable[[str], str]) -> Observation:
    if isinstance(observation, str):
        return change(observation)
    return [change(each) if isinstance(each, str) else each for each in observation]
