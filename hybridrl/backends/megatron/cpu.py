"""Lets Megatron run on a CPU, where it assumes CUDA. A GPU never loads this module.

Megatron's own modules get a stand-in for `torch`, so nothing changes for the process's other
models and engines.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from hybridrl.backends.training.matmul import matmul


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _IdleStream:
    """Serves as a stream and as an event, since work on a CPU is done when its call returns."""

    wait_stream = synchronize = _nothing

    def record_event(self) -> "_IdleStream":
        return self


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, device=None, **options: factory(*args, **options)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply inside Megatron's linear layers, which have a backward pass of their own."""
    if torch.is_grad_enabled():
        return torch.matmul(left, right)
    return matmul(left.flatten(0, -2), right).unflatten(0, left.shape[:-1])


class _TorchWithoutCuda:
    cuda = SimpleNamespace(
        **dict.fromkeys(("synchronize", "manual_seed"), _nothing),
        **dict.fromkeys(("Stream", "current_stream"), _IdleStream),
        stream=contextlib.nullcontext,
        current_device=lambda: "cpu",
        is_available=lambda: False,
        is_current_stream_capturing=lambda: False,
        get_rng_state=torch.get_rng_state,
    )

    def __init__(self) -> None:
        self.tensor, self.zeros = _on_cpu(torch.tensor), _on_cpu(torch.zeros)
        self.matmul = _product

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@functools.cache
def import_megatron() -> None:
    with mock.patch.object(torch, "compile", lambda function: function):
        importlib.import_module("megatron.core.models.gpt.gpt_layer_specs")
    stand_in = _TorchWithoutCuda()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    # No layer draws random numbers.
    random = vars(sys.modules["megatron.core.tensor_parallel.random"])
    random["_get_cuda_rng_state"] = random["_set_cuda_rng_state"] = _nothing
    # gloo takes the sizes of an all-to-all's parts only as lists.
    mappings: Any = sys.modules["megatron.core.tensor_parallel.mappings"]
    exchange = mappings._AllToAll.apply  # noqa: SLF001
    mappings._AllToAll.apply = lambda group, tensor, *sizes: exchange(  # noqa: SLF001
        group, tensor, *(None if each is None else list(map(int, each)) for each in sizes)
    )


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Have tensors pass for CUDA's while the model and its optimizer are built."""
    own_type = torch.Tensor.type

    def cuda_type(*args: Any, **options: Any) -> Any:
        found = own_type(*args, **options)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    with mock.patch.multiple(torch.Tensor, type=cuda_type, cuda=lambda tensor: tensor):
        yield
