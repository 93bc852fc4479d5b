"""The `checkpoints/` folder. A checkpoint is written under another name, and renamed when whole."""

import json
import logging
import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hybridrl.errors import InputError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"


class DamagedCheckpoint(InputError):
    pass


@dataclass(frozen=True)
class Manifest:
    step: int
    prompts_consumed: int
    recipe: dict[str, Any]
    fingerprints: dict[str, str]
    """Of the initial models and of the data, by the recipe key that names them."""
    metrics: dict[str, Any]
    state: dict[str, Any]
    """A user's loop's own."""
    files: dict[str, list[int]] = field(default_factory=dict)
    """Each file's size and CRC-32."""
    format_version: int = FORMAT_VERSION


def read_manifest(checkpoint: Path) -> Manifest:
    try:
        values = json.loads((checkpoint / MANIFEST).read_bytes())
        if (version := values["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{checkpoint} has format version {version}, and this hybridrl reads up to "
                f"{FORMAT_VERSION}. Upgrade hybridrl."
            )
        if values.pop("crc32") != _crc_of(values):
            raise ValueError("its checksum is wrong")
        return Manifest(**values)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{checkpoint} is damaged: {MANIFEST}: {error}.") from None


def verified(checkpoint: Path) -> Manifest:
    manifest = read_manifest(checkpoint)
    found = _describe_files(checkpoint)
    for name, expected in manifest.files.items():
        if found.get(name) != expected:
            fault = "has changed" if name in found else "is missing"
            raise DamagedCheckpoint(f"{checkpoint} is damaged: {name} {fault}.")
    return manifest


class CheckpointStore:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"{step:06d}"

    def partial(self, step: int) -> Path:
        return self.path(step).with_suffix(".partial")

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())

    def latest(self) -> Manifest | None:
        """The newest checkpoint that is whole."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return verified(self.path(step))
            except DamagedCheckpoint as error:
                if step == steps[0]:
                    raise InputError(
                        f"{error} There is no earlier one. Restore it, or use a new run.dir."
                    ) from None
                log.warning(f"{error} Using the one before it.")
        return None

    def best(self, metric: str | None) -> tuple[float, int] | None:
        """The highest value of `metric` in any checkpoint, and the first step that reached it."""
        values = []
        for step in self.steps() if metric else []:
            try:
                value = read_manifest(self.path(step)).metrics.get(str(metric))
            except DamagedCheckpoint:
                continue
            values += [] if value is None else [(value, step)]
        return max(values, key=lambda item: item[0], default=None)

    def clear_after(self, step: int) -> None:
        """Delete unfinished saves. Set aside the damaged ones that a resume has passed over."""
        for partial in self.folder.glob("*.partial"):
            shutil.rmtree(partial)
        for later in (each for each in self.steps() if each > step):
            aside = self.path(later).with_suffix(".damaged")
            shutil.rmtree(aside, ignore_errors=True)
            self.path(later).rename(aside)

    def commit(self, manifest: Manifest) -> None:
        partial = self.partial(manifest.step)
        values = json.loads(json.dumps(asdict(manifest) | {"files": _describe_files(partial)}))
        with (partial / MANIFEST).open("w") as file:
            json.dump({**values, "crc32": _crc_of(values)}, file, indent=1)
        for path in (partial / MANIFEST, *partial.glob("*/"), partial):
            flush_to_disk(path)
        partial.rename(self.path(manifest.step))
        flush_to_disk(self.folder)

    def prune(self, keep: int, best_metric: str | None) -> None:
        best = self.best(best_metric)
        for step in self.steps()[:-keep]:
            if not best or step != best[1]:
                # Renamed first, so that a half-deleted checkpoint is never taken for one.
                shutil.rmtree(self.path(step).rename(self.partial(step)))


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _crc_of(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def _describe_files(checkpoint: Path) -> dict[str, list[int]]:
    def describe(path: Path) -> tuple[str, list[int]]:
        crc = 0
        with path.open("rb") as file:
            while block := file.read(2**22):
                crc = zlib.crc32(block, crc)
        return str(path.relative_to(checkpoint)), [path.stat().st_size, crc]

    with ThreadPoolExecutor(8) as pool:
        return dict(pool.map(describe, sorted(checkpoint.glob("*/*"))))
