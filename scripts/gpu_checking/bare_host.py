"""A bare GPU host's Python and packages, and an imitation of them for a rehearsal."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from gpu_checking import Refusal
from gpu_checking.packages import name_of, pip, requirements_in

PYTHON_VERSION = "3.12"
PACKAGES = Path(__file__).with_name("bare_host.txt")


def find_python(version: str) -> str | None:
    """Return an interpreter of that version: this one, or else one on PATH."""
    # A shim of pyenv answers only for the version that this variable selects.
    variables = {**os.environ, "PYENV_VERSION": version}
    code = f"import sys; assert sys.version.startswith('{version}.'); print(sys.executable)"
    for python in filter(None, (sys.executable, shutil.which(f"python{version}"))):
        done = subprocess.run([python, "-c", code], capture_output=True, text=True, env=variables)
        if done.returncode == 0:
            return done.stdout.strip()
    return None


def imitate(python: str, folder: Path) -> str:
    """Make an environment with only the host's packages, or reuse it. Return its interpreter."""
    own, stamp, wanted = folder / "bin/python", folder / "installed.txt", PACKAGES.read_text()
    if own.exists() and stamp.exists() and stamp.read_text() == wanted:
        return str(own)
    print(f"Making a bare host's environment in {folder}. It takes minutes and 6 GB, once.")
    if subprocess.run([python, "-m", "venv", folder], capture_output=True).returncode:
        raise Refusal(f"{python} cannot make {folder}. On Debian or Ubuntu, install python3-venv.")
    pip(str(own), "install", "--no-compile", "--requirement", PACKAGES)
    sites = [str(each) for each in folder.glob("lib/python*/site-packages")]
    installed = {name_of(each.name) for each in metadata.distributions(path=sites)}
    # Newer releases of the host's packages may have needs that the host's own did not.
    others = installed - set(requirements_in(PACKAGES))
    if surplus := [name for name in others if not name.startswith(("nvidia-", "cuda-"))]:
        pip(str(own), "uninstall", "--yes", *surplus)
    stamp.write_text(wanted)
    return str(own)
