"""Runs the vision tower for a micro-batch, and puts its features in the placeholders' place.

Three inputs of each token go through packing and sequence parallelism as its id does: the key of
its image, the number of its feature, and how far its rotary positions are from its depth. The
tower lies in FSDP's outermost unit, so the number of images changes no collective.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hybridrl.backends.hf.vision import RecentImages, Vision
from hybridrl.backends.trainer import RuntimeConfig
from hybridrl.backends.training.matmul import speed_up_linears
from hybridrl.backends.training.packing import IMAGE_KEY
from hybridrl.core.batch import Batch, images_of
from hybridrl.core.devices import to_device
from hybridrl.core.errors import RunError
from hybridrl.core.images import ImageRef, in_branch

_FEATURE, _SHIFT = "image_feature", "position_shift"
_NEVER = -3e4
"""A logit. An infinite one would make the entropy NaN, and float16 holds this."""


class ImageEncoder:
    def __init__(self, model: Any, vision: Vision, config: RuntimeConfig) -> None:
        self._model, self._vision, self._config = model, vision, config
        self._images: dict[int, ImageRef] = {}
        self._frozen_features = RecentImages(self._on_the_host)
        """They serve later micro-batches and passes."""
        self._parts: list[nn.Module] = list(map(model.get_submodule, model.seeing_parts))
        for part in self._parts:
            speed_up_linears(part)
            for each in () if vision.is_trained else part.parameters():
                each.data = each.data.to(config.dtype)  # Only trained weights need float32.

    def head_bias(self, head: Any) -> Tensor:
        """Return a bias that leaves the placeholders no probability, as the engines do."""
        bias = torch.zeros(len(head.weight), dtype=head.weight.dtype, device=head.weight.device)
        for token in self._vision.never_sampled:
            bias[token].fill_(_NEVER)
        return bias if head.bias is None else head.bias + bias

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Return the inputs that say where the batch's images are, [tokens, ...] each."""
        rows = images_of(batch)
        self._images = {span.image.key: span.image for spans in rows for span in spans}
        if not self._images:
            return {}
        tokens = batch["tokens"]
        keys, features = torch.zeros(2, len(tokens), dtype=torch.long)
        shifts = torch.zeros(len(tokens), 3, dtype=torch.long)
        for first, spans, branches in zip(batch.starts, rows, batch.branches(), strict=True):
            for image, start, end in spans:
                places = first + torch.arange(start, end)
                places = places[tokens[places] == self._vision.placeholder]
                keys[places], features[places] = image.key, torch.arange(len(places))
            for branch in branches if spans else ():
                own = in_branch(spans, branch)
                places = first + torch.from_numpy(branch)
                found = self._vision.positions(self._model, tokens[places], own) if own else None
                if found is not None:
                    shifts[places] = found - torch.arange(len(places))[:, None]
        return {IMAGE_KEY: keys, _FEATURE: features} | ({_SHIFT: shifts} if shifts.any() else {})

    def blocks(self, inputs: dict[str, Tensor]) -> list[tuple[int, int]]:
        """List the packed places of each image whose tokens attend to one another both ways."""
        if not (self._vision.attends_both_ways and IMAGE_KEY in inputs):
            return []
        is_image = torch.nn.functional.pad(inputs[IMAGE_KEY][0] != 0, (1, 1))
        edges = (is_image[1:] != is_image[:-1]).nonzero()[:, 0].tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))

    def embedded(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """Turn a micro-batch's inputs into the text decoder's arguments."""
        given: dict[str, Any] = dict(inputs)
        keys, numbers, shifts = (given.pop(name, None) for name in (IMAGE_KEY, _FEATURE, _SHIFT))
        if shifts is not None:
            given["position_ids"] = given["position_ids"] + shifts.movedim(-1, 0)
        embeddings = self._model.get_input_embeddings()(given.pop("input_ids"))
        if keys is not None and (is_image := keys != 0).any():
            distinct, owners = keys[is_image].unique(return_inverse=True)
            parts = [self._features(key) for key in distinct.tolist()]
            lengths = torch.tensor([len(each) for each in parts], device=keys.device)
            if (numbers[is_image] >= lengths[owners]).any():
                raise RunError("An image has more placeholders than the tower gives features.")
            rows = (lengths.cumsum(0) - lengths)[owners] + numbers[is_image]
            first, *deeper = torch.cat(parts)[rows].to(embeddings.dtype).unbind(1)
            embeddings = embeddings.index_put((is_image,), first)
            if deeper:
                given |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
        return given | {"inputs_embeds": embeddings + self._zero_from_the_tower()}

    def _zero_from_the_tower(self) -> Tensor | int:
        """Give every trained weight a gradient, since all ranks must reduce the same ones."""
        if not (self._vision.is_trained and torch.is_grad_enabled()):
            return 0
        firsts = [each.flatten()[0] for part in self._parts for each in part.parameters()]
        return 0 * torch.stack(firsts).sum()

    def _features(self, key: int) -> Tensor:
        if self._vision.is_trained:
            return self._computed(self._images[key])
        return to_device(self._frozen_features(self._images[key]), self._config.device)

    def _on_the_host(self, image: ImageRef) -> tuple[Tensor, int]:
        features = self._computed(image).cpu()
        return features, features.nbytes

    def _computed(self, image: ImageRef) -> Tensor:
        self._config.on_progress()
        pixels = {
            name: each.to(self._config.device, self._config.dtype if "values" in name else None)
            for name, each in self._vision.pixels([image]).items()
        }
        if self._vision.is_trained and self._config.recomputed_layers:
            return checkpoint(self._vision.features, self._model, pixels, use_reentrant=False)
        return self._vision.features(self._model, pixels)
