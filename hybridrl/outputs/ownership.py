"""Writing into a folder that may also hold the user's files, none of which may be lost."""

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from hybridrl.core import run_files
from hybridrl.outputs.storage import StorageError, StoragePath

log = logging.getLogger(__name__)

_LOCK = threading.RLock()
_ROLLOUT = rb'\{"group": \d+, "reward": '
_SUMMARY = rb'\{"step": \d+, "eval/'
_STARTS = {
    run_files.PLAN: rb'\{"fits": true, "peak_bytes_per_device": ',
    run_files.RECIPE: rb"model:\n  path: ",
    run_files.METRICS: rb'\{"step": \d+, "reward/|\Z',
    run_files.REPORT: rb'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta http-eq',
    run_files.TRACKER_ID: rb"[0-9a-f]{21}\Z",
    run_files.TRACE: rb"\x1f\x8b",
}
_STARTS[run_files.COMPARISON] = _STARTS[run_files.REPORT]
_EXPORTED = re.compile(
    r"(generation_|tokenizer_|adapter_)?config\.json|(adapter_)?model(-\d{5})?\.safetensors"
    r"|model\.safetensors\.index\.json|tokenizer\.(json|model)|chat_template\.jinja"
    r"|(vocab|special_tokens_map|added_tokens)\.json|merges\.txt"
)


class OwnFiles:
    """The files under `root` that hybridrl wrote. Only they are ever deleted or overwritten.

    The mark, a file in `root`, lists each by its path from there. On a disk it adds the file's
    size and a checksum of its start, so that a file which the user has replaced is the user's.
    Every failure is a StorageError.
    """

    def __init__(self, root: StoragePath | Path) -> None:
        self.root = root if isinstance(root, StoragePath) else StoragePath(str(root))
        self._mark = self.root / run_files.MARK
        self._entries: dict[str, Any] = {}
        self._read_bytes = 0
        self._recognised: dict[str, Any] | None = None

    def entry(self, name: str) -> Any:
        """Return what the mark says of `name`, or None."""
        return self._current().get(name)

    def names(self, prefix: str = "") -> list[str]:
        """List the marked names that start with `prefix`. Their files may be gone."""
        with _LOCK:
            return sorted(x for x, said in self._current().items() if said and x.startswith(prefix))

    def owns(self, name: str) -> bool:
        said, file = self.entry(name), self.root / name
        return bool(said and file.exists()) and (
            said is True or not file.on_disk or said == _digest(file)
        )

    def write(self, name: str, lines: Iterable[str] | Iterable[bytes]) -> None:
        """Write a file on a disk. A reader sees the old file or the new one."""
        self.make_way(name)
        with (self.root / name).scratch_file() as scratch:
            with scratch.open("wb") as file:
                for x in lines:
                    file.write(x.encode(errors="surrogateescape") if isinstance(x, str) else x)
            self.move_in(name, scratch)

    def copy_in(self, name: str, source: StoragePath) -> None:
        if self.root.on_disk:
            self.make_way(name)
            with (self.root / name).scratch_file() as scratch:
                source.copy_to(scratch)
                self.move_in(name, scratch)
        else:
            self.claim(name)
            source.copy_to(self.root / name)

    def move_in(self, name: str, source: StoragePath) -> None:
        """Rename a finished file on the same disk to `name`."""
        with _LOCK:
            self.make_way(name)
            self.note({name: _digest(source)})
            source.move_to(self.root / name)

    def claim(self, name: str) -> None:
        """Mark a file that will grow, or a folder, whatever it will hold."""
        with _LOCK:
            if self.entry(name) is not True:
                self.make_way(name)
                self.note({name: True})

    def release(self, name: str) -> None:
        if self.entry(name):
            with contextlib.suppress(StorageError):  # Deleting must work on a full disk.
                self.note({name: None})

    def remove(self, name: str) -> None:
        """Delete the file if it is hybridrl's, and the folder that this leaves empty."""
        if self.owns(name):
            file = self.root / name
            file.remove()
            if self.entry(name) is True:
                self.release(name)
            if name.count("/") > 1:
                file.parent.remove_if_empty()

    def note(self, entries: Mapping[str, Any]) -> None:
        """Add entries to the mark. A later one replaces an earlier one of its name."""
        with _LOCK:
            current = self._current()
            if not self._read_bytes or not self.root.on_disk:
                entries = {name: said for name, said in {**current, **entries}.items() if said}
            # The first line break ends a line that a full disk has cut short.
            data = f"\n{json.dumps(entries)}\n".encode()
            if folder := self.root.on_disk:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    with (folder / run_files.MARK).open("ab") as file:
                        file.write(data)
                except OSError as error:
                    raise StorageError(f"{error.strerror} ({self._mark})") from None
            else:
                self._mark.write(data)
            self._recognised = None

    def _current(self) -> dict[str, Any]:
        """Read what has been added to the mark, since other processes write here too."""
        with _LOCK:
            try:
                with self._mark.open() as file:
                    if not self.root.on_disk or file.seek(0, os.SEEK_END) < self._read_bytes:
                        self._entries, self._read_bytes = {}, 0
                    file.seek(self._read_bytes)
                    data = file.read()
            except (FileNotFoundError, NotADirectoryError):
                self._entries, self._read_bytes = {}, 0
                if self._recognised is None:
                    self._recognised = _entries_of_unmarked(self.root)
                return self._recognised
            self._entries |= run_files.entries_of(data)
            self._read_bytes += data.rfind(b"\n") + 1
            return self._entries

    def make_way(self, name: str) -> None:
        """Rename what the user keeps at `name`, or in the place of one of its folders."""
        with _LOCK:
            for parent in PurePosixPath(name).parents[:-1]:
                path = (self.root / str(parent)).on_disk
                if path and os.path.lexists(path) and not path.is_dir():
                    set_aside(self.root / str(parent))
            if (self.root / name).exists() and not self.owns(name):
                set_aside(self.root / name)


def set_aside(place: StoragePath) -> None:
    """Give one of the user's files, which is in the way, a name that is free."""
    path = PurePosixPath(place.name)
    aside = unused(place.parent, f"{path.stem}.given", path.suffix)
    place.move_to(aside)
    log.warning(f"hybridrl writes {place}, so what you had there is now {aside.name}.")


def unused(folder: StoragePath, stem: str, suffix: str = "") -> StoragePath:
    numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return next(x for n in numbers if not (x := folder / f"{stem}{n}{suffix}").exists())


def remove_unfinished(folder: Path) -> None:
    """Delete the temporary files that a killed process has left in `folder`."""
    for path in folder.glob(f"{run_files.UNFINISHED}*"):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def _digest(file: StoragePath) -> str | None:
    if file.on_disk and file.on_disk.is_dir():
        return None
    with file.open() as opened:
        checksum = zlib.crc32(opened.read(2**20))
        return f"{opened.seek(0, os.SEEK_END)} {checksum:08x}"


def _entries_of_unmarked(root: StoragePath) -> dict[str, Any]:
    """Rebuild the mark of a folder from an older release, telling its files by their content."""
    folders = [root, *_steps(root / run_files.MANUAL_EVALS)]
    names = [x for folder in folders for x in _evaluation(folder)]
    checkpoints = _steps(root / run_files.CHECKPOINTS)
    saved = [x for x in checkpoints if _starts(x / run_files.MANIFEST, rb'\{\s*"step": ')]
    entries: dict[str, Any] = {}
    if saved or _starts(root / run_files.PLAN, _STARTS[run_files.PLAN]):
        names += (root / name for name, start in _STARTS.items() if _starts(root / name, start))
        names += (x for x in _steps(root / run_files.ROLLOUTS, r"\.jsonl") if _starts(x, _ROLLOUT))
        names += (x for folder in _steps(root / run_files.EVALS) for x in _evaluation(folder))
        names += (x for x in checkpoints if x not in saved and not root.on_disk)
        names += _steps(root / run_files.CHECKPOINTS, r"\.partial")
        for folder in _within(root / run_files.DATA, r"(train|eval)-\d+"):
            names += _within(folder, r"rows\.jsonl")
        for folder in _steps(root / run_files.EXPORTS, "(-adapter)?"):
            names += _within(folder, _EXPORTED.pattern)
        model = _within(root / run_files.MODEL, _EXPORTED.pattern)
        names += model
        if saved and model and all(_is_newer(x, saved[-1] / run_files.MANIFEST) for x in model):
            origin = {"step": int(saved[-1].name), "files": [x.name for x in model]}
            entries[f"{run_files.MODEL}/"] = origin
    entries |= {x.url.removeprefix(root.url).lstrip("/"): True for x in names}
    if run_files.RECIPE in entries and not (saved and _is_as_saved(root, saved[-1])):
        entries[run_files.RECIPE] = "edited"  # No file has this digest, so it will be set aside.
    return entries


def _is_as_saved(root: StoragePath, checkpoint: StoragePath) -> bool:
    """Tell whether the run's recipe holds what the checkpoint does, and no comment."""
    with contextlib.suppress(yaml.YAMLError, ValueError, KeyError):
        text = (root / run_files.RECIPE).read()
        stored = json.loads((checkpoint / run_files.MANIFEST).read())["recipe"]
        return b"#" not in text and _agrees(yaml.safe_load(text), stored)
    return False


def _agrees(written: Any, stored: Any) -> bool:
    """A checkpoint spells out the defaults for which the recipe has null."""
    if isinstance(written, dict) and isinstance(stored, dict):
        return all(_agrees(value, stored.get(key)) for key, value in written.items())
    return written is None or written == stored


def _evaluation(folder: StoragePath) -> Iterator[StoragePath]:
    if _starts(folder / run_files.SUMMARY, _SUMMARY):
        yield folder / run_files.SUMMARY
    yield from (x for x in _within(folder, r".*\.jsonl") if _starts(x, _ROLLOUT))


def _steps(folder: StoragePath, ending: str = "") -> list[StoragePath]:
    return _within(folder, rf"\d{{6}}{ending}")


def _within(folder: StoragePath, pattern: str) -> list[StoragePath]:
    return [folder / name for name in folder.names() if re.fullmatch(pattern, name)]


def _starts(file: StoragePath, pattern: bytes) -> bool:
    try:
        with file.open() as opened:
            return bool(re.match(pattern, opened.read(200)))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except StorageError:
        if file.on_disk:  # A folder, or someone else's file.
            return False
        raise


def _is_newer(file: StoragePath, other: StoragePath) -> bool:
    ours, theirs = file.on_disk, other.on_disk
    return bool(ours and theirs and ours.stat().st_mtime >= theirs.stat().st_mtime)
