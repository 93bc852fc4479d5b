"""Initial weights that are drawn as transformers draws them, one tensor at a time."""

import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hybridrl.backends.hf import names
from hybridrl.backends.hf.files import in_layer_order
from hybridrl.backends.hf.quantised import DTYPES
from hybridrl.core.errors import InputError

_DRAWING = threading.Lock()
"""A draw borrows PyTorch's global generator, since transformers' initialisers take no other."""
_KEPT_TENSORS = 2
"""In layer order the experts' slices come in turns from a layer's two stacks."""


def random_weights(model: Any, dtype: torch.dtype, seed: int) -> list[tuple[str, Any]]:
    """List a meta-device model's tensors as transformers would store them, as lazy slices.

    Each tensor has a seed of its own, so its values do not depend on which others are read.
    Parameters are drawn in float32, and rounded to `dtype`.
    """
    tensors = names.stored_tensors(model)
    origins = names.origins_among(model, names.saved_shapes(model))

    def type_of(name: str) -> torch.dtype:
        return dtype if isinstance(tensors[name], nn.Parameter) else tensors[name].dtype

    @functools.lru_cache(_KEPT_TENSORS)
    def stored_parts(first: str) -> dict[str, Tensor]:
        drawn = [_draw(model, name, seed).to(type_of(name)) for name in origins[first].names]
        return dict(names.as_stored(model, origins[first], drawn))

    return in_layer_order(
        {
            key: _Drawn(functools.partial(stored_parts, name), key, shape, type_of(name))
            for name, origin in origins.items()
            if name == origin.names[0]
            for key, shape in origin.shapes.items()
        }
    )


class _Drawn:
    """Like a safetensors slice: it takes no memory until it is read."""

    def __init__(
        self, draw: Callable[[], dict[str, Tensor]], key: str, shape: list[int], dtype: torch.dtype
    ) -> None:
        self._draw, self._key, self._shape, self._dtype = draw, key, shape, dtype

    def get_shape(self) -> list[int]:
        return self._shape

    def get_dtype(self) -> str:
        return next((name for name, x in DTYPES.items() if x == self._dtype), str(self._dtype))

    def __getitem__(self, index: Any) -> Tensor:
        with torch.device("cpu"):  # The caller may be building on the meta device.
            return self._draw()[self._key][index].clone(memory_format=torch.contiguous_format)


@torch.no_grad()
def _draw(model: Any, name: str, seed: int) -> Tensor:
    """Give one tensor memory, and run the initialisers of its module and of those around it.

    An outer one may draw it again, as GPT-2's does for the projections into the residual stream.
    """
    *path, leaf = name.split(".")
    modules = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    digest = hashlib.blake2b(f"{seed} {name}".encode(), digest_size=7).digest()
    with _DRAWING, torch.random.fork_rng(devices=[]):
        blank = getattr(modules[-1], leaf)
        if isinstance(blank, nn.Parameter):
            unset = torch.full(blank.shape, torch.nan, dtype=torch.float32)
            setattr(modules[-1], leaf, nn.Parameter(unset))
        else:
            setattr(modules[-1], leaf, blank.clone())
        try:
            torch.default_generator.manual_seed(int.from_bytes(digest))
            for depth in reversed(range(len(modules))):
                around = reversed(modules[: depth + 1])
                owner = next(x for x in around if isinstance(x, transformers.PreTrainedModel))
                owner._init_weights(modules[depth])  # noqa: SLF001
            drawn: Tensor = getattr(modules[-1], leaf).detach()
        finally:
            setattr(modules[-1], leaf, blank)
    if drawn.isnan().any():
        raise InputError(
            f"model.random_weights: {type(model).__name__} does not say how to initialise {name}. "
            "Save one with from_config(...).save_pretrained(...), and start from that folder."
        )
    return drawn
