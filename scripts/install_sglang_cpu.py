"""Install SGLang's Python code for a CPU, in a side folder of the running environment.

SGLang pins other releases than vLLM does, and imports Triton, which vLLM on a CPU must not find.
So only SGLang's own processes have this folder on their path. They take the other packages that
they need from the environment, where scripts/install_vllm_cpu.py has put them.
"""

import shutil
import subprocess
import sys
from pathlib import Path

PACKAGES = ["sglang==0.5.23", "triton==3.7.1", "gguf==0.19.0", "orjson==3.13.0"]
FOLDER = Path(sys.prefix) / "sglang-cpu"


def is_installed(package: str) -> bool:
    return (FOLDER / f"{package.replace('==', '-')}.dist-info").exists()


def main() -> None:
    if all(map(is_installed, PACKAGES)):
        return
    partial = FOLDER.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    # Few of its thousands of files are ever imported, so Python compiles those as it goes.
    options = ["--quiet", "--no-deps", "--no-compile", f"--target={partial}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *PACKAGES], check=True)
    shutil.rmtree(FOLDER, ignore_errors=True)
    partial.rename(FOLDER)


if __name__ == "__main__":
    main()
