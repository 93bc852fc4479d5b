"""What lets SGLang run on a CPU with nothing compiled. A GPU never loads this module."""

import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch

_UNUSED = ("sgl_kernel", "IPython", "IPython.display")
"""Modules from which SGLang imports names that it does not go on to call here."""
_HIDDEN = ("vllm", "megatron")
"""SGLang imports these if it finds them, which takes seconds, and vLLM patches PyTorch."""


class _Absent(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_: Any, **__: Any) -> NoReturn:
            raise NotImplementedError(f"{self.__name__}.{name} is not installed for a CPU.")

        return absent


def do_without_kernels() -> None:
    """Prepare SGLang, before anything else imports it."""
    warnings.filterwarnings("ignore", module="sglang")  # Each names a kernel for GPUs.
    sys.modules.update(dict.fromkeys(_HIDDEN))  # type: ignore[arg-type]
    # A build of PyTorch for CUDA would answer with that module, even where there is no GPU.
    module_of = torch.get_device_module
    torch.get_device_module = lambda device=None: module_of(device or "cpu")  # type: ignore[assignment]
    for name in _UNUSED:
        sys.modules[name] = module = _Absent(name)
        module.__spec__ = ModuleSpec(name, None)
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

    # It would register the memory for the experts' routes with CUDA.
    ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)
