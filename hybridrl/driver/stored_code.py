"""Finding the user's code as it was when a checkpoint was saved."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridrl.core import run_files
from hybridrl.driver.resume import changes_in_code
from hybridrl.driver.user_code import UserCode, hash_of
from hybridrl.outputs.checkpoints.store import Manifest

log = logging.getLogger(__name__)

_OF_THE_ENVIRONMENT = {
    "environment",
    *(f"environment.{each}" for each in ("name", "tools", "agent", "command")),
}


def with_code_of_the_run(
    stored: dict[str, Any], manifest: Manifest, run: Path, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Name the run's own copy of each file that has been edited or deleted since."""
    step_name = run_files.step_name(manifest.step)

    def as_trained(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: v if k == "args" else as_trained(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(as_trained, value))
        where, _, name = str(value).rpartition(":")
        file = Path(where)
        wanted = manifest.code.get(f"{file.name}:{name}") if where.endswith(".py") else None
        if not wanted or (file.is_file() and not edited_since(UserCode([value]), manifest)):
            return value
        versions = [x for x in sorted(run.glob(f"{run_files.CODE}/*")) if x.name <= step_name]
        copies = (each for folder in reversed(versions) for each in folder.rglob(file.name))
        if not (copy := next((each for each in copies if hash_of(each) == wanted), None)):
            return value
        log.info(
            f"{file} is no longer what step {manifest.step} was trained with, so the run's copy is "
            f"used: {copy}. To use the file as it is now, name {value} in this command."
        )
        return f"{copy}:{name}"

    named = set(overrides)
    replaced = {"reward"} & named | ({"environment"} if named & _OF_THE_ENVIRONMENT else set())
    sections = {"reward", "environment", "data"} - replaced
    return stored | {name: as_trained(stored[name]) for name in sections if name in stored}


def edited_since(code: UserCode, manifest: Manifest) -> list[str]:
    """Name the functions and classes of `code` that have changed since the checkpoint."""
    now = replace(manifest, code=code.hashes, definitions=code.definitions)
    return [name for name, _, _ in changes_in_code(manifest, now)]
