"""Chooses the layers that get LoRA adapters, and adds them."""

import dis
import functools
import inspect
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from transformers.pytorch_utils import Conv1D

from hybridrl.backends.hf.experts import mixtures_of
from hybridrl.core.errors import InputError


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] | Literal["all-linear"] = "all-linear"


def add_adapters(model: Any, lora: Lora) -> None:
    """Adapt the targets that can be trained. `check_targets` refuses the others in a new run.

    A score head is trained whole, since it may be new and has only one row.
    """
    try:
        import peft
    except ImportError:
        raise InputError("model.lora_rank needs peft. Install it: pip install peft") from None

    # Full paths: given short names, peft also adapts stacked experts, which cannot merge.
    paths = _trainable_layers(model)
    if not isinstance(lora.targets, str):
        paths = [path for target in lora.targets for path in _called(target, paths)]
        check_targets(model, lora.targets, in_a_new_run=not paths)
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=paths)
    try:
        peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise InputError(f"model.lora_targets: {error}") from None
    if hasattr(model, "score"):
        model.score.requires_grad_(True)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def check_targets(model: Any, targets: tuple[str, ...], in_a_new_run: bool = True) -> None:
    """Refuse a target that names no layer whose adapter would be trained.

    A stored run may name one, such as the head, and must still open. Its adapter stayed zero.
    """
    trainable = _trainable_layers(model)
    allowed = trainable if in_a_new_run else _linear_layers(model)
    if unknown := [target for target in targets if not _called(target, allowed)]:
        known = dict.fromkeys(path.rpartition(".")[2] for path in trainable)
        raise InputError(
            f"model.lora_targets: the model has no linear layer called {unknown[0]} that takes an "
            "adapter. Experts, embeddings, the output head and towers take none. "
            f"Choose from {', '.join(known)}."
        )


def _called(target: str, paths: list[str]) -> list[str]:
    return [path for path in paths if f".{path}".endswith(f".{target}")]


def _linear_layers(model: Any) -> list[str]:
    return [path for path, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D)]


def _trainable_layers(model: Any) -> list[str]:
    """Leave out routers, towers, a score head, and layers whose weight is used without a call.

    The trainer does so with the head, and Mamba's code with some of its projections.
    """
    others = {model.get_output_embeddings(), *(x.router for x in mixtures_of(model).values())}
    others.add(getattr(model, "score", None))
    others.update(x for path in model.seeing_parts for x in model.get_submodule(path).modules())
    paths = []
    for path in _linear_layers(model):
        parent, _, name = path.rpartition(".")
        is_read = name in _weights_read_by(type(model.get_submodule(parent)).forward)
        if not is_read and model.get_submodule(path) not in others:
            paths.append(path)
    return paths


@functools.cache
def _weights_read_by(forward: Any) -> set[str]:
    """Find each `name` for which a module's forward pass has `self.name.weight` as a value."""
    steps = [each.argval for each in dis.get_instructions(inspect.unwrap(forward))]
    triples = zip(steps, steps[1:], steps[2:], strict=False)
    about = ("dtype", "device", "shape", "size")
    return {name for name, second, third in triples if second == "weight" and third not in about}
