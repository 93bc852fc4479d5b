"""Putting a run's results in their places, beside whatever the user keeps there.

An export goes into a folder. With `checkpoint.url`, the logs and the model are also mirrored to
that URL, so that `run.dir` may be lost.
"""

import contextlib
import json
import logging
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from hybridrl.core import run_files
from hybridrl.core.config.loading import read_yaml
from hybridrl.core.errors import HybridRLError, InputError, RunError, first_line
from hybridrl.outputs.checkpoints.store import CheckpointStore, Manifest
from hybridrl.outputs.ownership import OwnFiles, remove_unfinished
from hybridrl.outputs.storage import StorageError, StoragePath

log = logging.getLogger(__name__)

Export = Callable[[Path], None]
"""Writes a model's files into an empty folder."""

_CONFIGS = ("config.json", "adapter_config.json")
"""They are deleted first and written last, so that a part of a model cannot be loaded."""
_LOGS = (
    *(run_files.RECIPE, run_files.PLAN, run_files.METRICS, run_files.REPORT, run_files.TRACKER_ID),
    *(run_files.CHANGES, f"{run_files.CODE}/*", f"{run_files.EVALS}/*/{run_files.SUMMARY}"),
    *(run_files.REFERENCE_SUMS, run_files.PASS_RATES, run_files.ORIGIN, run_files.TRUNK),
)


def export_to_output(export: Export, target: Path) -> list[str]:
    """Export into a folder that is new or empty, and return the files' names."""
    if target.is_file() or any(
        not x.name.startswith(run_files.UNFINISHED) for x in target.glob("*")
    ):
        raise InputError(f"--output: {target} exists and is not empty. Name a new folder.")
    with _exported(export, target) as files:
        for file in _configs_last(files):
            file.move_to(StoragePath(str(target / file.name)))
    return [file.name for file in files]


def export_to_run(export: Export, run: Path, folder: str, checkpoint: Manifest) -> list[str]:
    """Replace the export in a folder of the run, and return the files' names."""
    own = OwnFiles(run)
    with _exported(export, run / folder) as files:
        replace_export(own, folder, checkpoint, files, own.move_in)
    return [file.name for file in files]


def exported_files(own: OwnFiles, folder: str, checkpoint: Manifest) -> list[str]:
    """Name the files in `folder` if they are a complete export of `checkpoint`, else none."""
    origin = own.entry(f"{folder}/") or {}
    same = origin.get("step") == checkpoint.step
    if not (same and origin.get("weights") in (None, checksum_of(checkpoint))):
        return []
    complete = set(origin["files"]) <= set((own.root / folder).names())
    return list(origin["files"]) if complete else []


def replace_export(
    own: OwnFiles,
    folder: str,
    checkpoint: Manifest,
    files: list[StoragePath],
    put: Callable[[str, StoragePath], None],
) -> None:
    own.note({f"{folder}/": None})
    for name in sorted(own.names(f"{folder}/"), key=lambda x: x.split("/")[-1] not in _CONFIGS):
        own.remove(name)
    for file in _configs_last(files):
        put(f"{folder}/{file.name}", file)
    origin = {"step": checkpoint.step, "weights": checksum_of(checkpoint)}
    own.note({f"{folder}/": {**origin, "files": sorted(file.name for file in files)}})


@contextlib.contextmanager
def _exported(export: Export, target: Path) -> Iterator[list[StoragePath]]:
    """Export into a temporary folder inside `target`, which may be a disk of its own."""
    new, scratch = not target.exists(), None
    try:
        target.mkdir(parents=True, exist_ok=True)
        remove_unfinished(target)
        scratch = Path(tempfile.mkdtemp(prefix=run_files.UNFINISHED, dir=target))
        export(scratch)
        yield [StoragePath(str(path)) for path in sorted(scratch.iterdir())]
    except Exception as error:  # tokenizers and safetensors have exceptions of their own.
        if isinstance(error, HybridRLError) and not isinstance(error, StorageError):
            raise
        raise RunError(
            f"Cannot write {target}: {first_line(error).rstrip('.')}. The checkpoint is intact: "
            "fix that, and run the command again."
        ) from error
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        if new:
            with contextlib.suppress(OSError):
                target.rmdir()


def _configs_last(files: list[StoragePath]) -> list[StoragePath]:
    return sorted(files, key=lambda file: file.name in _CONFIGS)


def checksum_of(checkpoint: Manifest) -> int:
    return zlib.crc32(json.dumps(checkpoint.files, sort_keys=True).encode())


def url_of_run(run_dir: Path) -> str | None:
    """Return the `checkpoint.url` of the run that last used this folder, if it had one."""
    with contextlib.suppress(InputError, KeyError, TypeError):
        return read_yaml(run_dir / run_files.RECIPE)["checkpoint"]["url"]
    return None


class Mirror:
    """Copies logs and model between `run.dir` and `checkpoint.url`, if the run has a URL."""

    def __init__(self, store: CheckpointStore) -> None:
        self._folder, self._here, self._there = store.run_dir, OwnFiles(store.run_dir), store.files
        self._active, self._check_owner = bool(store.url), store.check_owner
        self._uploaded: dict[str, tuple[int, int]] = {}

    def upload_logs(self, only: str | None = None) -> None:
        self._check_owner()
        for name in ([only] if only else _logs_of(self._here)) if self._active else ():
            with contextlib.suppress(FileNotFoundError):
                stat = (self._folder / name).stat()
                if self._uploaded.get(name) != (stat.st_size, stat.st_mtime_ns):
                    self._there.copy_in(name, self._here.root / name)
                    self._uploaded[name] = stat.st_size, stat.st_mtime_ns

    def upload_model(self, checkpoint: Manifest) -> None:
        """Copy the run's `model/`, which is the export of `checkpoint`, unless it is there."""
        if self._active:
            if not exported_files(self._there, run_files.MODEL, checkpoint):
                names = exported_files(self._here, run_files.MODEL, checkpoint)
                files = [self._here.root / run_files.MODEL / name for name in names]
                replace_export(self._there, run_files.MODEL, checkpoint, files, self._there.copy_in)
            log.info(f"It is also at {self._there.root / run_files.MODEL}.")

    def restore(self, step: int, overwrite: bool) -> None:
        """Bring back the logs up to `step`: all of them, or only those that `run.dir` lacks."""
        for name in _logs_of(self._there) if self._active and step else ():
            if _step_of(name) <= step and (overwrite or not self._here.owns(name)):
                with contextlib.suppress(FileNotFoundError):
                    self._here.copy_in(name, self._there.root / name)
                    if name == run_files.METRICS:
                        self._here.claim(name)

    def rewind(self, step: int) -> None:
        """Drop the logs past `step`, as `run.dir` does. At step 0 that is all of them."""
        for name in _logs_of(self._there) if self._active else ():
            if not step or _step_of(name) > step:
                self._there.remove(name)


def _logs_of(files: OwnFiles) -> list[str]:
    # Later evaluations are paired with the responses of the first, which is a branch's first step.
    evaluations = (x for x in files.names(f"{run_files.EVALS}/") if (files.root / x).exists())
    first = _step_of(next(evaluations, "")) if files.entry(run_files.ORIGIN) else 0
    logs = *_LOGS, f"{run_files.EVALS}/{run_files.step_name(first)}/*.jsonl"
    return [name for name in files.names() if any(fnmatch(name, each) for each in logs)]


def _step_of(name: str) -> int:
    return int(name.split("/")[1]) if "/" in name else 0
