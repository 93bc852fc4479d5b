"""What a run's folder says of the run itself: how it stands, and which run it branched from."""

import contextlib
import json
import logging
import os
import re
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from hybridrl.core import run_files
from hybridrl.core.redaction import redacted
from hybridrl.core.run_files import json_line, json_rows
from hybridrl.outputs.checkpoints.following import HEARTBEAT
from hybridrl.outputs.checkpoints.store import CheckpointStore, Superseded
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.run_dir import LOCK, LOCK_EXPIRES_S
from hybridrl.outputs.storage import StorageError, StoragePath

log = logging.getLogger(__name__)

State = Literal["going", "finished", "stopped", "failed", "killed"]
_TAIL_BYTES = 2**18


class Status(NamedTuple):
    state: State
    """`stopped` is by a signal. A run that its own rule or code ends early has `finished`."""
    step: int
    """The last step that was made."""
    reason: str = ""
    """A clause with no full stop, such as `the gradient was not finite in 5 steps in a row`."""

    def __str__(self) -> str:
        word = "Stopped" if self.state == "failed" else self.state.capitalize()
        return f"{word} at step {self.step}" + f": {self.reason}" * bool(self.reason)


class Origin(NamedTuple):
    run: str
    """The trunk's folder or URL, as it was when the branch began."""
    step: int
    metrics: list[dict[str, Any]]
    """The trunk's rows up to `step`, in order, with its evaluations and its own trunk's rows."""
    weights_only: bool = False
    """Whether only the weights were taken. Such a run counts from step 0, and has no `metrics`."""


def read_status(folder: Path | str) -> Status | None:
    """Read the status in a run's folder or at its URL. A run of an older release has none."""
    root = StoragePath(str(folder))
    try:
        said = json.loads((root / run_files.STATUS).read())
        status = Status(said["state"], int(said["step"]), str(said["reason"]))
    except (OSError, StorageError, ValueError, KeyError, TypeError):
        return None
    if status.state != "going":
        return status
    step = max(status.step, last_logged_step(root))
    if _is_held(root):
        return Status("going", step)
    return Status("killed", step, "its process ended without a word")


def write_status(store: CheckpointStore, status: Status) -> None:
    """Record `status` in the run's folder, and at its URL. A failure to do so ends no run."""
    data = json_line(status._replace(reason=redacted(status.reason))._asdict())
    here = OwnFiles(store.run_dir)
    try:
        here.write(run_files.STATUS, [data])
        if store.url:
            with contextlib.suppress(Superseded):  # The status there is the later run's.
                store.check_owner()
                store.files.copy_in(run_files.STATUS, here.root / run_files.STATUS)
    except (StorageError, OSError) as error:
        log.warning(f"The run's status could not be written: {error}.")


def read_origin(folder: Path) -> Origin | None:
    """Read where a branch came from. Any other run has no origin."""
    said = next(json_rows(folder / run_files.ORIGIN), {})
    if not isinstance(said.get("step"), int):
        return None
    rows = [x for x in json_rows(folder / run_files.TRUNK) if isinstance(x.get("step"), int)]
    return Origin(str(said.get("run")), said["step"], rows, bool(said.get("weights_only")))


def first_step(folder: Path) -> int:
    """Return the step after which the run's own begin. Only for a branch is it above 0."""
    said = next(json_rows(folder / run_files.ORIGIN), {})
    step = said.get("step")
    return step if isinstance(step, int) and not said.get("weights_only") else 0


def origin_line(run: str, step: int, weights_only: bool) -> str:
    return json_line({"run": run, "step": step, "weights_only": weights_only})


def write_origin(
    files: OwnFiles,
    run: str,
    step: int,
    metrics: Iterable[dict[str, Any]],
    weights_only: bool = False,
) -> None:
    files.write(run_files.TRUNK, map(json_line, metrics))
    files.write(run_files.ORIGIN, [origin_line(run, step, weights_only)])


def last_logged_step(root: StoragePath) -> int:
    with contextlib.suppress(OSError, StorageError), (root / run_files.METRICS).open() as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return max(map(int, re.findall(rb'^\{"step": (\d+),.*\}$', file.read(), re.M)), default=0)
    return 0


def _is_held(root: StoragePath) -> bool:
    """Tell whether a run is alive, without trying its lock, which could keep it from its own."""
    with contextlib.suppress(OSError, StorageError, ValueError):
        if folder := root.on_disk:
            holder = (folder / LOCK).read_text()
            is_fresh = time.time() - (folder / LOCK).stat().st_mtime < LOCK_EXPIRES_S
            here = re.fullmatch(rf"process (\d+) on {re.escape(socket.gethostname())}", holder)
            return bool(holder and is_fresh and (not here or _is_alive(int(here[1]))))
    with contextlib.suppress(OSError, StorageError, ValueError):
        return time.time() - float((root / HEARTBEAT).read()) < LOCK_EXPIRES_S
    return False


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
