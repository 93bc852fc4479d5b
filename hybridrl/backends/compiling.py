"""What a back end's library needs to compile kernels as it runs: tools, and a folder."""

import contextlib
import os
import shutil
import sys
import sysconfig
import tempfile

from hybridrl.core.errors import RunError

_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"


def cache_folder() -> str | None:
    """Find a writable folder for compiled kernels. None stands for the libraries' defaults."""
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        return chosen
    if sys.prefix != sys.base_prefix and os.access(sys.prefix, os.W_OK):
        return f"{sys.prefix}/.cache"
    if os.access(os.path.expanduser("~"), os.W_OK):
        return None
    # A read-only container. What is cached is run, so another user's folder will not do.
    folder = f"{tempfile.gettempdir()}/hybridrl-cache-{os.getuid()}"
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    private = found.st_uid == os.getuid() and not found.st_mode & 0o022
    return folder if private else tempfile.mkdtemp(prefix="hybridrl-cache-")


def move_cuda_cache() -> None:
    """Have NVIDIA's driver keep what it compiles with the other kernels, and not in `~/.nv`."""
    if cache := cache_folder():
        os.environ.setdefault("CUDA_CACHE_PATH", f"{cache}/cuda")


def search_path() -> str:
    """Add the folder where pip puts ninja to PATH, since a venv need not have been activated."""
    folders, own = os.get_exec_path(), os.path.dirname(sys.executable)
    return os.pathsep.join(folders if own in folders else [*folders, own])


def can_compile_cuda() -> bool:
    path = search_path()
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc", path=path) or _USUAL_NVCC
    return all(shutil.which(tool, path=path) for tool in (nvcc, "ninja"))


def check_compiler(
    library: str, instead: str = "rollout.engine=transformers", needs_nvcc: bool = False
) -> None:
    """Raise unless Triton can compile C against Python's headers, as a library needs on a GPU."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = os.path.exists(f"{sysconfig.get_path('include', 'posix_prefix')}/Python.h")
    if not (compiler and headers):
        raise RunError(
            f"{library} on a GPU needs {'Python.h' if compiler else 'a C compiler'}. On Debian or "
            f"Ubuntu, install gcc and python3-dev. Or set {instead}."
        )
    if needs_nvcc and not can_compile_cuda():
        raise RunError(
            f"{library} on a GPU needs nvcc and ninja. Install the CUDA toolkit, and name its "
            f"folder in CUDA_HOME. Or set {instead}."
        )
