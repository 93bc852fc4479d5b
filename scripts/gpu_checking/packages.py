"""Lists of packages, and calls of pip."""

import re
import subprocess
from pathlib import Path

from gpu_checking import Refusal


def name_of(requirement: str) -> str:
    """Return the normalised name that a requirement starts with."""
    return re.sub(r"[_.]", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def requirements_in(file: Path) -> dict[str, str]:
    """Read a requirements file into each name's line."""
    lines = (line.partition("#")[0].strip() for line in file.read_text().splitlines())
    return {name_of(line): line for line in lines if line}


def pip(python: str, *arguments: str | Path) -> None:
    """Run pip, and show what it printed only if it fails."""
    command = [python, "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Refusal(
            f"{done.stderr.strip()[-1500:]}\npip failed. This step needs pip, free disk, and a "
            "package index within reach."
        )
