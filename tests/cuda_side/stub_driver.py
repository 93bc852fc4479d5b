"""Compile a libcuda.so.1 into a folder, so that vLLM's CUDA libraries load without a driver.

It has the functions that those libraries name, and each of them answers "no device".
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

CUDA_ERROR_NO_DEVICE = 100


def build(folder):
    names = {b"cuInit"}
    for library in Path(sysconfig.get_path("platlib"), "vllm").rglob("*.so"):
        symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", library])
        names.update(re.findall(rb" (cu[A-Z]\w+)", symbols))
    source = b"".join(b"int %s() { return %d; }\n" % (n, CUDA_ERROR_NO_DEVICE) for n in names)
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, "-x", "c", "-"], input=source, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
