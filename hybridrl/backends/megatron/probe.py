"""The check at the start, which compares one of Megatron's layers with transformers' own."""

import torch
from torch import Tensor

from hybridrl.backends.hf.family import Packing
from hybridrl.backends.megatron.building import windows_of
from hybridrl.backends.megatron.model import MegatronModel
from hybridrl.backends.training.mesh import all_reduce_max
from hybridrl.backends.training.packing import Packer
from hybridrl.core.batch import Batch
from hybridrl.core.episode import Episode
from hybridrl.core.errors import RunError

_TOKENS_PER_RANK, _POSITION_STEP = 16, 7
_INPUT_SCALE = 0.02
"""The norms undo it, so what the layer adds is not lost beside its input."""


@torch.no_grad()
def check_a_layer(model: MegatronModel) -> None:
    """Raise unless the first stage's largest layer computes what it does in transformers."""
    config, layers = model.config, model.plain.model.layers
    first = config.layout.layers_of(0, len(layers))
    index = max(first, key=lambda n: sum(each.numel() for each in layers[n].parameters()))
    weights = {
        name: model.masters.whole(f"model.layers.{index}.{name}", config.dtype)
        for name, _ in layers[index].named_parameters()
    }
    with model.passing():
        gap = _gap(model, index, weights) if model.mesh.stage == 0 else 0.0
    # A tensor in the wrong place gives about 1. Rounding is large where keys have large biases.
    if all_reduce_max(not gap < (1e-3 if config.dtype == torch.float32 else 0.25)):
        by = f", by {gap:.1e} of its output" if gap else ""
        raise RunError(
            f"Megatron's layer {index} differs from the model's own{by}, so training would be "
            "wrong. Set train.backend=fsdp."
        )


def _gap(model: MegatronModel, index: int, weights: dict[str, Tensor]) -> float:
    """Return the median token's error, since rounding may send a few to other experts."""
    config, plain = model.config, model.plain
    ranks = config.layout.tensor * config.layout.sequence
    tokens = _TOKENS_PER_RANK * ranks
    row = Batch.of([Episode.of([0] * (tokens + 1), [0] + [1] * tokens)])
    batch = Packer(row, model.inputs(row), Packing.PACKED, tokens).pack([0], config.device)
    positions = batch.inputs["position_ids"].mul_(_POSITION_STEP)
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(tokens, plain.config.hidden_size, generator=generator) * _INPUT_SCALE
    hidden = hidden.to(config.device, config.dtype)

    behind = (positions.T - positions) // _POSITION_STEP
    seen = (behind >= 0) & (behind < (windows_of(plain)[index] or tokens))
    given = {
        "attention_mask": seen[None, None],
        "position_embeddings": plain.model.rotary_emb(hidden, positions),
    }
    plain.set_experts_implementation("eager")
    expected = torch.func.functional_call(plain.model.layers[index], weights, hidden[None], given)

    rank = torch.distributed.get_rank() % ranks
    inputs = model.layer_inputs(model.own_part(batch)[0])
    found, _ = model.module.decoder.layers[index](hidden.chunk(ranks)[rank][:, None], **inputs)
    wanted = expected[0].chunk(ranks)[rank].float()
    return float(((found[:, 0] - wanted).norm(dim=1) / wanted.norm(dim=1)).median())
