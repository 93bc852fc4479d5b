"""Hands vLLM the pixels and the placeholders that the trainer has, so that it processes none."""

from collections.abc import Sequence
from typing import Any

import torch

from hybridrl.backends.engine import Request
from hybridrl.backends.hf.vision import RecentImages, Vision
from hybridrl.core.images import ImageRef


class ImagePrompts:
    def __init__(self, vision: Vision, dtype: torch.dtype) -> None:
        self._vision, self._dtype = vision, dtype
        self._item = RecentImages(self._item_of)
        """A group's requests, and an episode's turns, share one copy of an image's pixels."""

    def __call__(self, request: Request) -> Any:
        from vllm.inputs.engine import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        ranges = [
            PlaceholderRange(start, end - start, self._features_among(request.tokens[start:end]))
            for _, start, end in request.images
        ]
        items = MultiModalKwargsItems({"image": [self._item(x.image) for x in request.images]})
        # vLLM's caches of prefixes and of features tell images apart by these.
        digests = [span.image.digest for span in request.images]
        return mm_input(list(request.tokens), items, {"image": digests}, {"image": ranges})

    def _features_among(self, tokens: Sequence[int]) -> torch.Tensor | None:
        is_feature = torch.tensor(tokens) == self._vision.placeholder
        return None if is_feature.all() else is_feature

    def _item_of(self, image: ImageRef) -> tuple[Any, int]:
        """Lay the processor's output out as vLLM's classes join it: by rows, or as one entry."""
        from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems

        pixels = self._vision.pixels([image])
        pixels["pixel_values"] = pixels["pixel_values"].to(self._dtype)
        if "pixel_attention_mask" in pixels:  # These have a first dimension for the sequence.
            pixels = {name: each[0] for name, each in pixels.items()}
        count = torch.tensor([len(pixels["pixel_values"])])
        fields = {name: MultiModalFieldConfig.flat_from_sizes("image", count) for name in pixels}
        entry = "image_grid_thw" if "image_grid_thw" in pixels else "num_patches"
        pixels.setdefault(entry, count)
        fields[entry] = MultiModalFieldConfig.batched("image", keep_on_cpu=True)
        (item,) = MultiModalKwargsItems.from_hf_inputs(pixels, fields)["image"]
        return item, sum(each.nbytes for each in pixels.values())
