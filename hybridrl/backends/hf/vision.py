"""How each family of vision models turns an image into placeholders, pixels and features.

Data, engines and trainer all go through one `Vision`, and so through the model's own processor.
"""

import functools
import json
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor

from hybridrl.backends.hf.files import read_settings
from hybridrl.core.errors import InputError, first_line
from hybridrl.core.images import ImageRef, ImageSpan

T = TypeVar("T")

_RECENT_BYTES = 2**29
_PIXEL_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


@dataclass(frozen=True)
class Vision:
    """A model that scales every image to one size, as LLaVA does. Subclasses do otherwise."""

    folder: str
    """Where the processor's files are."""
    placeholder: int
    """The id whose embedding one of the tower's features replaces."""
    never_sampled: tuple[int, ...]
    max_pixels: int | None = None
    is_trained: bool = False

    attends_both_ways: ClassVar[bool] = False
    """Whether an image's tokens see all of that image, and not only those before them."""
    token_types: ClassVar[str | None] = None
    """The argument that tells the model's own forward pass where the placeholders are."""

    @functools.cache  # noqa: B019 (a process has one or two, and they travel as their fields)
    def processor(self) -> Any:
        """Load the model's processor, with the bound on pixels. Raise InputError if that fails."""
        try:
            processor = transformers.AutoProcessor.from_pretrained(self.folder)
            text = processor.tokenizer.convert_ids_to_tokens(self.placeholder)
            if self.max_pixels:
                self._bound(processor.image_processor, self.max_pixels)
        except Exception as error:  # Each of a processor's parts fails in its own way.
            raise InputError(
                f"model.path: cannot load its image processor: {first_line(error).strip()}. It "
                "needs the model's own processor and tokenizer files, and mostly torchvision."
            ) from None
        if text not in (processor.image_token, getattr(processor.tokenizer, "image_token", 0)):
            raise InputError(
                f"model.path: its tokenizer lacks the token for images, id {self.placeholder}. "
                "Put the model's own tokenizer files in its folder."
            )
        return processor

    @property
    def token(self) -> str:
        """What a chat template writes for an image, and the processor then expands."""
        return self.processor().image_token

    @property
    def framed_token(self) -> str:
        """That token with what the model's own template puts around it."""
        return self.token

    @property
    def placeholder_text(self) -> str:
        return self.processor().tokenizer.convert_ids_to_tokens(self.placeholder)

    def expansion(self, width: int, height: int) -> str:
        """Return the text that the processor puts in `token`'s place, for an image of this size."""
        import PIL.Image

        known, layout = _expansions(self), self._layout(width, height)
        if layout not in known:
            blank = [[PIL.Image.new("RGB", (width, height))]]
            found = self.processor()(blank, [self.token], return_text_replacement_offsets=True)
            known[layout] = found["text_replacement_offsets"][0][0]["replacement"]
        return known[layout]

    def spans(
        self,
        tokens: Sequence[int] | np.ndarray,
        images: Sequence[ImageRef],
        branches: Sequence[np.ndarray] = (),
    ) -> tuple[ImageSpan, ...]:
        """Find the images among the tokens. Each branch of a tree has the first few, in order."""
        if not images:
            return ()
        text, is_placeholder = self.placeholder_text, np.asarray(tokens) == self.placeholder
        ends = np.cumsum([self.expansion(x.width, x.height).count(text) for x in images]).tolist()
        spans, is_whole = set(), True
        for branch in branches or [np.arange(len(tokens))]:
            places = branch[is_placeholder[branch]].tolist()
            is_whole &= len(places) in (0, *ends)
            for image, start, end in zip(images, [0, *ends], ends, strict=False):
                if end <= len(places):
                    spans.add(ImageSpan(image, places[start], places[end - 1] + 1))
        if not (spans and is_whole):
            raise InputError(
                f"the tokens have {is_placeholder.sum()} of {text}, and the images {ends[-1]}. "
                "Take that token out of the text, and use the model's own tokenizer."
            )
        return tuple(sorted(spans, key=lambda span: span.start))

    def pixels(self, images: Sequence[ImageRef]) -> dict[str, Tensor]:
        """Return the model's own arguments for one sequence's images."""
        opened, text = [each.open() for each in images], self.token * len(images)
        found = self.processor()([opened], [text], return_tensors="pt")
        return {name: found[name] for name in _PIXEL_INPUTS if name in found}

    def save_bound(self, folder: Path) -> None:
        """Have the processor of an export scale images as the run has."""
        own, file = self.processor().image_processor, folder / "processor_config.json"
        settings = read_settings(file)
        if "image_processor" in settings:  # That comes before its own file.
            settings["image_processor"] = json.loads(own.to_json_string())
            file.write_text(json.dumps(settings, indent=2))
        file = folder / "preprocessor_config.json"
        # An older file's own bounds would come before `size`.
        kept = {k: v for k, v in read_settings(file).items() if not k.endswith("_pixels")}
        file.write_text(json.dumps(kept | json.loads(own.to_json_string()), indent=2))

    def prepare(self, model: Any) -> None:
        """Make the tower compute in half precision what it does in float32."""

    def features(self, model: Any, pixels: dict[str, Tensor]) -> Tensor:
        """Run the tower on one image, and return [placeholders, depths, width].

        The first depth replaces the embedding. Qwen3-VL adds the others after its first layers.
        """
        output = model.base_model.get_image_features(**pixels, return_dict=True)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        joined = (x if isinstance(x, Tensor) else torch.cat(list(x)) for x in depths)
        return torch.stack([each.flatten(0, -2) for each in joined], 1)

    def positions(self, model: Any, tokens: Tensor, spans: Sequence[ImageSpan]) -> Tensor | None:
        """Return a sequence's rotary positions, [tokens, 3], or None if they only count tokens."""
        return None

    def most_patches(self, config: Any) -> tuple[int, int]:
        """Count the tower's tokens for the largest image, and for each of its placeholders."""
        tower = config.vision_config
        patches = (tower.image_size // tower.patch_size) ** 2
        return patches, patches // (getattr(config, "mm_tokens_per_image", None) or patches)

    def _layout(self, width: int, height: int) -> Hashable:
        """Return something that is equal for two sizes if their expansions are."""
        return None

    def _bound(self, image_processor: Any, pixels: int) -> None:
        pass


@functools.cache
def _expansions(vision: Vision) -> dict[Hashable, str]:
    return {}


class GemmaVision(Vision):
    attends_both_ways, token_types = True, "token_type_ids"


class TiledVision(Vision):
    """SmolVLM scales an image to cover a grid of tiles, and adds the whole of it as one more."""

    def prepare(self, model: Any) -> None:
        # transformers rounds each patch's coordinates to the pixels' type before it looks up
        # their embedding. With 26 or 27 patches a side, that finds others than vLLM does.
        embeddings = model.base_model.vision_model.embeddings
        own, convolution = embeddings.forward, embeddings.patch_embedding
        embeddings.forward = lambda pixel_values, **rest: own(pixel_values.float(), **rest)
        convolution.register_forward_pre_hook(lambda layer, given: given[0].to(layer.weight.dtype))

    def most_patches(self, config: Any) -> tuple[int, int]:
        tiles, *_ = self._layout(1000, 1000)
        return max(1, tiles) * super().most_patches(config)[0], config.scale_factor**2

    def _layout(self, width: int, height: int) -> Any:
        return self.processor().image_processor.get_number_of_image_patches(height, width, {})

    def _bound(self, image_processor: Any, pixels: int) -> None:
        tile = image_processor.max_image_size["longest_edge"]
        edge = max(1, math.isqrt(pixels) // tile) * tile
        if edge < image_processor.size["longest_edge"]:
            image_processor.size = type(image_processor.size)(longest_edge=edge)
        image_processor.do_image_splitting &= edge > tile


class GridVision(Vision):
    """Qwen's models keep an image's size, and give its tokens positions in a grid."""

    token_types = "mm_token_type_ids"

    @property
    def framed_token(self) -> str:
        return f"<|vision_start|>{self.token}<|vision_end|>"

    def positions(self, model: Any, tokens: Tensor, spans: Sequence[ImageSpan]) -> Tensor:
        types = torch.zeros_like(tokens)
        for _, start, end in spans:
            types[start:end] = 1
        grids = torch.tensor([self._layout(x.image.width, x.image.height) for x in spans])
        return model.base_model.get_rope_index(tokens[None], types[None], grids)[0][:, 0].T

    def most_patches(self, config: Any) -> tuple[int, int]:
        own = self.processor().image_processor
        return own.size["longest_edge"] // own.patch_size**2, own.merge_size**2

    def _layout(self, width: int, height: int) -> tuple[int, int, int]:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        own = self.processor().image_processor
        bounds = own.size["shortest_edge"], own.size["longest_edge"]
        try:
            height, width = smart_resize(height, width, own.patch_size * own.merge_size, *bounds)
        except ValueError as error:
            raise InputError(f"the model takes no image of {width}x{height}: {error}.") from None
        return 1, height // own.patch_size, width // own.patch_size

    def _bound(self, image_processor: Any, pixels: int) -> None:
        size = image_processor.size
        bounds = {name: min(size[name], pixels) for name in ("shortest_edge", "longest_edge")}
        image_processor.size = type(size)(**bounds)


class RecentImages(Generic[T]):
    """Keeps what `make` gives for an image, with its bytes, up to a limit on their sum."""

    def __init__(self, make: Callable[[ImageRef], tuple[T, int]]) -> None:
        self._make, self._bytes = make, 0
        self._kept: dict[ImageRef, tuple[T, int]] = {}

    def __call__(self, image: ImageRef) -> T:
        is_new = image not in self._kept
        value, size = self._kept[image] = self._make(image) if is_new else self._kept.pop(image)
        self._bytes += size * is_new
        while self._bytes > _RECENT_BYTES:
            self._bytes -= self._kept.pop(next(iter(self._kept)))[1]
        return value


VISIONS: dict[str, type[Vision]] = {
    "llava": Vision,
    "gemma3": GemmaVision,
    **dict.fromkeys(("idefics3", "smolvlm"), TiledVision),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), GridVision),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), GridVision),
}
"""By the config's `model_type`."""


def vision_of(config: Any, folder: str, max_pixels: int | None, is_trained: bool) -> Vision:
    """Describe how a model sees, without loading its processor. Raise InputError if it cannot."""
    if getattr(config, "vision_config", None) is None:
        raise InputError(
            "the model has no vision tower. Use one that has, or name the column in data.hide."
        )
    if config.model_type not in VISIONS or config.vision_config.model_type == "pixtral":
        raise InputError(
            f"hybridrl shows no images to a {config.model_type} model with a "
            f"{config.vision_config.model_type} tower. Use LLaVA, SmolVLM, Gemma 3, Qwen-VL or "
            "Qwen3.5."
        )
    ids = config.image_token_id, getattr(config, "video_token_id", None)
    size = config.get_text_config().vocab_size
    embedded = tuple(each for each in ids if each is not None and each < size)
    return VISIONS[config.model_type](folder, ids[0], embedded, max_pixels, is_trained)
