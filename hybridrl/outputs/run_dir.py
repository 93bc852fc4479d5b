"""A run's folder: its lock, the files from which the run can be repeated, and its logs."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.config.loading import to_yaml
from hybridrl.core.config.recipe import Recipe, RunSettings
from hybridrl.core.errors import InputError, RunError, WorkerLostError
from hybridrl.core.processes import in_background
from hybridrl.core.run_files import json_line
from hybridrl.outputs.checkpoints.store import flush_to_disk
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.storage import StorageError
from hybridrl.tasks.data.sources import as_files, json_lines

log = logging.getLogger(__name__)

LOCK = ".lock"
LOCK_EXPIRES_S = 60.0

Log = Iterable[str] | Iterable[bytes]


@contextlib.contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Hold the folder for one run. A new folder into which nothing was written is removed again.

    On one host the kernel's lock decides, and ends with its process. Not every shared disk carries
    that to other hosts, so the holder also touches the file, and a stale file expires.
    """
    path, host, is_new = run_dir / LOCK, socket.gethostname(), not run_dir.exists()
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise _unwritable(run_dir, error) from None
    with file:
        file.seek(0)
        holder = file.read().decode(errors="replace")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = False
        except OSError as error:
            taken = error.errno in (errno.EAGAIN, errno.EACCES)
        elsewhere = holder and not holder.endswith(f" on {host}")
        if taken or (elsewhere and time.time() - path.stat().st_mtime < LOCK_EXPIRES_S):
            expiry = (
                f" If that host is dead, the lock ends in {LOCK_EXPIRES_S:g} s."
                if elsewhere
                else ""
            )
            raise InputError(
                f"run.dir: {run_dir} is in use by {holder}. Stop that run, or use another "
                f"folder.{expiry}"
            )
        try:
            file.truncate(0)
            file.write(f"process {os.getpid()} on {host}".encode())
        except OSError as error:
            raise _unwritable(run_dir, error) from None
        try:
            with in_background(partial(_keep_fresh, path)):
                yield
        finally:
            with contextlib.suppress(OSError):  # The folder may have gone from a network disk.
                file.truncate(0)
                if is_new and list(run_dir.iterdir()) == [path]:
                    path.unlink()
                    run_dir.rmdir()


def _unwritable(run_dir: Path, error: OSError) -> InputError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    fix = " Its disk is full. Make room, or use another disk." if full else ""
    return InputError(f"run.dir: cannot write to {run_dir}: {error.strerror}.{fix}")


def _keep_fresh(path: Path, released: threading.Event) -> None:
    while not released.wait(LOCK_EXPIRES_S / 6):
        with contextlib.suppress(OSError):
            os.utime(path)


def placed_in(folder: Path, recipe: Recipe) -> tuple[Recipe, dict[str, Any]]:
    """Return the recipe of a run in `folder`, and the rows from Python that it names as files."""
    data, rows = as_files(recipe.data, folder / run_files.DATA)
    by_name = {str(path.relative_to(folder.absolute())): each for path, each in rows.items()}
    return recipe.model_copy(update={"data": data}).with_value("run.dir", str(folder)), by_name


@dataclass(frozen=True)
class Record:
    """The recipe, code and data of one command, from which the run can be repeated.

    A resumed run writes it with its next step, so a command that trains nothing leaves no trace.
    """

    recipe: Recipe
    rows: dict[str, Any]
    """The rows that came from Python, by their file in the run's folder."""
    code: dict[str, str]
    """The text of each of the user's files."""
    changes: list[dict[str, Any]]
    first_step: int
    first_rules: bool

    def write(self, files: OwnFiles) -> None:
        for name, rows in self.rows.items():
            files.write(name, (x + "\n" for x in json_lines(rows, "train", self.first_rules)))
        self.rows.clear()  # They may be many, and the rest is written again after a restart.
        self._write_code(files)
        if self.changes:
            files.write(run_files.CHANGES, map(json_line, self.changes))
        else:
            files.remove(run_files.CHANGES)
        # The file's place says which run it means, so that a copy does not train the original.
        files.write(run_files.RECIPE, [to_yaml(self.recipe.with_value("run.dir", None))])

    def _write_code(self, files: OwnFiles) -> None:
        """Copy the code into a folder named after this step, unless the last copy is the same."""
        folder = f"{run_files.CODE}/{run_files.step_name(self.first_step)}/"
        copies: dict[str, dict[str, str]] = {}
        for name in filter(files.owns, files.names(f"{run_files.CODE}/")):
            if name >= folder:  # Those steps were never saved.
                files.remove(name)
            else:
                text = (files.root / name).read().decode(errors="surrogateescape")
                copies.setdefault(name[: len(folder)], {})[name[len(folder) :]] = text
        if not copies or copies[max(copies)] != self.code:
            for name, text in self.code.items():
                files.write(folder + name, [text])


class RunFolder:
    """Writes a run's logs in order, from one thread, so that the loop does not wait for them."""

    def __init__(
        self, path: Path, settings: RunSettings, step: int, describe: Callable[[OwnFiles], None]
    ) -> None:
        """Whatever was logged after `step` is dropped, since those steps will be run again.

        `describe` writes the run's recipe and plan. After a resume, that waits for the next step.
        """
        self.files, self._settings = OwnFiles(path), settings
        self._path, self._metrics = path, path / run_files.METRICS
        self._describe, self._described = describe, False
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._unwritten: list[str] = []
        self._lost = ""
        """Why no checkpoint may follow: it would make a gap in the rollouts permanent."""
        self._rewind(step)
        logged = filter(self.files.owns, self.files.names(f"{run_files.ROLLOUTS}/"))
        self._sizes = {name: (path / name).stat().st_size for name in logged}
        self._total_bytes, self._thinned = sum(self._sizes.values()), ""
        if not step:
            with contextlib.suppress(OSError, StorageError):  # The first step tries again.
                self._write_metrics()

    def wants_rollouts(self, step: int) -> bool:
        every = self._settings.log_rollouts_every
        return bool(every) and step % every == 0

    def log_step(self, metrics: dict[str, Any], rollouts: Log) -> None:
        if self._writing:
            self._writing.result()
        self._writing = self._thread.submit(self._write_step, metrics, rollouts)

    def flusher(self) -> Callable[[], None]:
        """Return a function that waits until all that has been logged so far is on the disk."""
        return self._thread.submit(self._flush).result

    def close(self) -> None:
        self._thread.shutdown()
        if self._writing:
            self._writing.result()

    def _write_step(self, metrics: dict[str, Any], rollouts: Log) -> None:
        """Log a step. On a full disk the run goes on, and the metrics wait until there is room."""
        step = metrics["step"]
        self._unwritten.append(json_line(metrics))
        try:
            if self.wants_rollouts(step):
                self._write_rollouts(step, rollouts)
            self._write_metrics()
        except (OSError, StorageError) as error:
            log.warning(f"Step {step} could not be logged in {self._path}: {error}.")

    def _write_metrics(self) -> None:
        # Someone may also have deleted the folder.
        if not (self._described and (self._path / run_files.RECIPE).exists()):
            self._describe(self.files)
            self._described = True
        self.files.claim(run_files.METRICS)
        with self._metrics.open("ab", buffering=0) as file:
            size, data = file.tell(), "".join(self._unwritten).encode()
            if file.write(data) < len(data):
                file.truncate(size)
                raise OSError(28, "No space left on device")
        self._unwritten.clear()

    def _write_rollouts(self, step: int, rollouts: Log) -> None:
        from hybridrl.outputs.monitoring.rollout_log import file_of

        name = str(file_of(Path(run_files.ROLLOUTS), step))
        try:
            self.files.write(name, rollouts)
        except StorageError as error:
            if not isinstance(error.__cause__, WorkerLostError):
                raise
            self._lost = f"step {step}'s rollouts were not logged, so it must run again. {error}"
            return
        self._sizes[name] = (self._path / name).stat().st_size
        self._total_bytes += self._sizes[name]
        while self._total_bytes > self._settings.log_rollouts_limit and len(self._sizes) > 2:
            if not self._thinned:
                log.info(
                    "rollouts/ has reached run.log_rollouts_limit, and is thinned from now on."
                )
            # Odd steps go first, then odd multiples of 2, and so on, which leaves an even spread.
            self._thinned = min(list(self._sizes)[1:-1], key=_lowest_bit_of_step)
            self._total_bytes -= self._sizes.pop(self._thinned)
            self.files.remove(self._thinned)

    def _flush(self) -> None:
        if self._lost:
            raise RunError(self._lost.removesuffix("."))
        try:
            self._write_metrics()
            flush_to_disk(self._metrics)
        except OSError as error:
            raise RunError(f"{self._metrics}: {error.strerror}") from None

    def _rewind(self, step: int) -> None:
        """Cut the metrics in place, so that a full disk is no obstacle."""
        if self.files.owns(run_files.METRICS):
            with (self.files.root / run_files.METRICS).open("r+b") as file:
                lines = file.readlines()
                kept = [line for line in lines if line.endswith(b"\n") and _step_of(line) <= step]
                if kept != lines:
                    file.seek(0)
                    file.writelines(kept)
                    file.truncate()
        for folder in (run_files.ROLLOUTS, run_files.EVALS):
            for name in self.files.names(f"{folder}/"):
                if int(name.split("/")[1].partition(".")[0]) > step:
                    self.files.remove(name)


def _lowest_bit_of_step(name: str) -> int:
    step = int(Path(name).stem)
    return step & -step


def _step_of(line: bytes) -> int:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0  # Not ours to judge, so it stays.
