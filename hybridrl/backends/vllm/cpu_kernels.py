"""Compiles and calls the float32 kernels of cpu_kernels.cpp.

They take pointers and include nothing of PyTorch's, so they compile in seconds, on first use.
"""

import ctypes
import hashlib
import logging
import math
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

log = logging.getLogger(__name__)

CAN_RUN = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
BLOCK_TOKENS = 32
"""The size of the cache's blocks that `attention` takes. A head's size must be a multiple of it."""

_SOURCE = Path(__file__).with_suffix(".cpp")
_FLAGS = ("-std=c++17", "-O2", "-mavx2", "-mfma", "-fopenmp", "-fPIC", "-shared")


class Kernels:
    def __init__(self, path: Path) -> None:
        self._library = library = ctypes.CDLL(str(path))
        pointer, number = ctypes.c_void_p, ctypes.c_long
        library.linear.argtypes = [pointer] * 3 + [number] * 4
        library.silu_and_mul.argtypes = [pointer] * 2 + [number] * 3
        library.attention.argtypes = [pointer] * 6 + [number] * 8 + [ctypes.c_float, number]
        library.sample.argtypes = [pointer] * 3 + [number] * 3

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a linear layer whose weight is contiguous, and has an even number of columns."""
        features, depth = weight.shape
        if x.dtype != torch.float32 or x.shape[-1] != depth:
            raise ValueError(f"A layer of {depth} inputs got {list(x.shape)} in {x.dtype}.")
        x, out = x.contiguous(), x.new_empty((*x.shape[:-1], features))
        pointers = x.data_ptr(), weight.data_ptr(), out.data_ptr()
        sizes = x.numel() // depth, features, depth
        self._library.linear(*pointers, *sizes, torch.get_num_threads())
        return out if bias is None else out.add_(bias)

    def silu_and_mul(self, x: Tensor) -> Tensor:
        """Multiply the SiLU of the first half of each row by its second half."""
        if x.dtype != torch.float32:
            gate, up = x.chunk(2, -1)
            return torch.nn.functional.silu(gate) * up
        *rows, width = x.shape
        x, out = x.contiguous(), x.new_empty((*rows, width // 2))
        sizes = math.prod(rows), width // 2
        self._library.silu_and_mul(x.data_ptr(), out.data_ptr(), *sizes, torch.get_num_threads())
        return out

    def attention(
        self,
        query: Tensor,
        cache: Tensor,
        out: Tensor,
        starts: Tensor,
        lengths: Tensor,
        tables: Tensor,
        window: int,
        scale: float,
    ) -> None:
        """Write causal attention for `query` [tokens, heads, size] into the contiguous `out`.

        `cache` is vLLM's [blocks, kv_heads, BLOCK_TOKENS, 2 * size]. Sequence i has the queries
        from `starts[i]` to `starts[i + 1]`, which are the last of the `lengths[i]` tokens in its
        blocks `tables[i]`. Those three are in int32. A `window` of -1 hides no token.
        """
        (_, heads, size), kv_heads = query.shape, cache.shape[1]
        if query.stride()[1:] != (size, 1):
            query = query.contiguous()
        self._library.attention(
            *(each.data_ptr() for each in (query, cache, out, starts, lengths, tables)),
            *(each.stride(0) for each in (query, cache, tables)),
            *(len(lengths), kv_heads, heads // kv_heads, size, window, scale),
            torch.get_num_threads(),
        )

    def sample(self, logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens that float64 numbers in [0, 1) draw, and the log-probabilities.

        This overwrites `logits` [rows, vocabulary].
        """
        logits, drawn = logits.float().contiguous(), torch.empty(len(logits), dtype=torch.int64)
        pointers = logits.data_ptr(), uniform.data_ptr(), drawn.data_ptr()
        self._library.sample(*pointers, *logits.shape, torch.get_num_threads())
        return drawn, logits


def load(cache: Path) -> Kernels | None:
    """Load the kernels from a folder, after compiling them if they are not there.

    Return None without AVX2, or if they cannot be built. The libraries' kernels then do the work.
    """
    if not CAN_RUN:
        return None
    digest = hashlib.sha256(_SOURCE.read_bytes() + repr(_FLAGS).encode()).hexdigest()[:16]
    path = cache / f"cpu_kernels_{digest}.so"
    try:
        if not path.exists():
            _compile(path)
        return Kernels(path)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(f"Generation is slower without its own kernels, which need g++: {error}")
        return None


def _compile(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Replicas start side by side.
        built = Path(folder, path.name)
        subprocess.run(["g++", *_FLAGS, _SOURCE, "-o", built], check=True)
        built.replace(path)
