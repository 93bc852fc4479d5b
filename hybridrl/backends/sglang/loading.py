"""Writing a weight update into one rank of SGLang's model."""

from typing import Any

import torch

from hybridrl.backends.weight_sync.expected import Shapes, check_room_for_biases, checked, some
from hybridrl.backends.weight_sync.protocol import WeightStream
from hybridrl.core.errors import UnsuitedEngineError, is_out_of_memory


@torch.no_grad()
def load(runner: Any, weights: WeightStream, shapes: Shapes, rank: int, ranks: int) -> None:
    """Load in place, at the addresses that CUDA graphs hold.

    Raises WeightUpdateError unless each tensor of `shapes` comes once with that shape, and they
    fill every parameter. SGLang itself at most logs what was left out.
    """
    model = runner.model
    with weights.open(next(model.parameters()).device, rank) as tensors:
        check_room_for_biases("SGLang", model, shapes, ranks)
        runner.weight_updater.begin_weight_update()  # This undoes any repacking for its kernels.
        parameters = dict(model.named_parameters())
        for parameter in parameters.values():
            parameter.fill_(torch.nan)
        try:
            model.load_weights(checked(tensors, shapes))
        except (ValueError, KeyError, AssertionError, RuntimeError) as error:
            if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                raise
            raise UnsuitedEngineError(
                f"SGLang has no place for a tensor: {error!s:.300}."
            ) from error
        has_nan = torch.stack([each.max().isnan() for each in parameters.values()]).tolist()
        runner.weight_updater.end_weight_update(run_post_load=False)
        if unwritten := [name for name, nan in zip(parameters, has_nan, strict=True) if nan]:
            raise UnsuitedEngineError(f"The update left {some(unwritten)} unwritten in SGLang.")
