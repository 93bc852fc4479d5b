"""Deciding whether a run loads the vision tower, and checking that its other models can see too."""

import contextlib
from dataclasses import replace

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.vision import Vision, vision_of
from hybridrl.core.config.recipe import Recipe, layouts_of
from hybridrl.core.errors import InputError


def possible_vision(recipe: Recipe, policy: ModelSource) -> Vision | str:
    """Return how the policy would see an image, or why it cannot."""
    tower = recipe.model.tower
    if tower == "none":
        return "model.tower=none leaves the vision tower out. Remove that key, or set data.hide."
    try:
        bound = recipe.data.max_image_pixels
        return vision_of(policy.config(), policy.folder, bound, tower == "trained")
    except InputError as error:
        if tower != "auto":
            raise InputError(f"model.tower={tower}: {error}") from None
        return str(error)


def chosen_vision(
    recipe: Recipe, sources: dict[str, ModelSource], has_images: bool
) -> Vision | str:
    """Return how the run sees, or why it does not. A tool or an agent may bring images later."""
    vision, environment = possible_vision(recipe, sources["policy"]), recipe.environment
    if isinstance(vision, str) and has_images:
        raise InputError(f"The run has images, and {vision}")
    if isinstance(vision, str) or has_images or recipe.model.tower != "auto":
        return vision
    may_bring = environment.name or environment.tools or environment.has_agent
    is_staged = any(layout.pipeline > 1 for layout in layouts_of(recipe).values())
    # Two-way attention would cost a run on text its engine, or that engine's fastest kernel.
    if may_bring and not is_staged and not vision.attends_both_ways:
        with contextlib.suppress(InputError):
            seeing(sources, vision)
            return vision
    return "this run has not loaded the vision tower. Set model.tower=frozen."


def seeing(sources: dict[str, ModelSource], vision: Vision | str) -> dict[str, ModelSource]:
    """Give each model its tower. Raise InputError if one would not see the policy's images."""
    if isinstance(vision, str):
        return sources
    wanted, found = _processing(vision), {}
    for role, source in sources.items():
        is_trained = vision.is_trained and role in ("policy", "critic")
        try:
            own = vision_of(source.config(), source.folder, vision.max_pixels, is_trained)
            # A reward model has tokens of its own, and the others read the policy's.
            if _processing(own) != wanted and role != "reward_model":
                raise InputError("it turns images into other tokens. Use the policy's family.")
        except InputError as error:
            raise InputError(f"{role}.path: the run has images, and {error}") from None
        found[role] = replace(source, vision=own)
    return found


def _processing(vision: Vision) -> list[object]:
    sizes = (64, 64), (640, 480), (300, 900)
    return [type(vision), vision.placeholder, *(vision.expansion(*size) for size in sizes)]
