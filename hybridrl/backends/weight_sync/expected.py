"""What an update must hold, for engines whose own loaders pass over faults in silence."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from hybridrl.backends.hf.meta_model import ModelSource, build_meta_model
from hybridrl.backends.hf.names import stored_tensors, to_checkpoint
from hybridrl.core.errors import UnsuitedEngineError, WeightUpdateError

Shapes = Mapping[str, tuple[int, ...]]
TOWER = "vision_tower."


def update_shapes(source: ModelSource) -> dict[str, tuple[int, ...]]:
    """List the tensors that a trainer sends in an update, from the model's config alone."""
    with torch.device("meta"):
        model = build_meta_model(dataclasses.replace(source, lora=None), torch.float32)
        own = stored_tensors(model)
        sent = to_checkpoint(model, lambda name, _: own[name].detach(), torch.float32)
        return {name: tuple(tensor.shape) for name, tensor in sent}


def checked(tensors: Iterable[tuple[str, Tensor]], shapes: Shapes) -> Iterator[tuple[str, Tensor]]:
    """Hold the tensors to `shapes`, since a loader cuts its part out of whatever it is given."""
    awaited = dict(shapes)
    for name, tensor in tensors:
        if name not in shapes:
            raise WeightUpdateError(f"The engine has no place for {name}.")
        if name not in awaited:
            raise WeightUpdateError(f"{name} was sent twice in one update.")
        if tensor.shape != awaited.pop(name):
            raise WeightUpdateError(
                f"{name} has shape {list(tensor.shape)}, not {list(shapes[name])}."
            )
        yield name, tensor
    if awaited:
        raise WeightUpdateError(f"The update left out {some(list(awaited))}.")


def check_room_for_biases(library: str, model: nn.Module, shapes: Shapes, ranks: int) -> None:
    """Count the biases, since a loader drops those for which its class has no place."""
    # It rightly leaves out the last layers of LLaVA's tower, which the model does not read.
    own = (x for x in (*model.named_parameters(), *model.named_buffers()) if TOWER not in x[0])
    room = ranks * sum(tensor.numel() for name, tensor in own if "bias" in name)
    sent = {k: math.prod(x) for k, x in shapes.items() if k.endswith(".bias") and TOWER not in k}
    if sum(sent.values()) > room:
        raise UnsuitedEngineError(
            f"{library} has no place for all of the biases {some(list(sent))}."
        )


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
