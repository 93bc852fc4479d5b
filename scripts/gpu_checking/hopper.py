"""Cutting vLLM's CUDA build down to what an H100 or H200 uses, so that a pack holds it.

No code changes. Kernels that those cards never load become zeros, which compress to nothing.
"""

import re
import struct
from pathlib import Path

# fmt: off
IMPORTED = (
    "apache-tvm-ffi", "blake3", "cachetools", "cbor2", "compressed-tensors", "depyf",
    "astor", "dill", "distro", "fastapi", "httpcore2", "httpx2", "ijson", "jiter",
    "llguidance", "loguru", "msgspec", "openai", "oss-harmony", "partial-json-parser", "pybase64",
    "pyzmq", "setproctitle", "sniffio", "starlette", "truststore", "uvicorn", "xgrammar",
)
"""What vLLM's engine imports that a bare host lacks."""
UNUSED = (
    "vllm/vllm-rs", "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so", "vllm/third_party/deep_gemm",
    "vllm/third_party/fmha_sm100", "vllm/entrypoints/serve/instrumentator/static",
    "tvm_ffi/3rdparty",
)
# fmt: on

# A fat binary is this header and its size, then one entry for each architecture.
_HEADER = re.compile(rb"\x50\xed\x55\xba\x01\x00\x10\x00")
_ENTRY = struct.Struct("<H2xIQ12xI")  # Its kind, header's size, code's size and architecture.
_MACHINE_CODE_FOR_HOPPER = 2, 90


def blank_other_kernels(library: Path) -> None:
    """Overwrite all of a library's GPU code but Hopper's machine code."""
    data = bytearray(library.read_bytes())
    for start in [match.end() + 8 for match in _HEADER.finditer(data)]:
        place, end = start, start + int.from_bytes(data[start - 8 : start], "little")
        while place < end:
            kind, header_size, size, architecture = _ENTRY.unpack_from(data, place)
            place += header_size + size
            if (kind, architecture) != _MACHINE_CODE_FOR_HOPPER:
                data[place - size : place] = bytes(size)
    library.write_bytes(data)
