"""Following a run from another job, which only reads: its checkpoints, and whether it goes on."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from hybridrl.core import run_files
from hybridrl.core.errors import InputError, RunError
from hybridrl.core.processes import in_background
from hybridrl.outputs.checkpoints.access import store_of
from hybridrl.outputs.checkpoints.store import CheckpointStore, Manifest, Superseded
from hybridrl.outputs.run_dir import LOCK, LOCK_EXPIRES_S
from hybridrl.outputs.storage import StorageError, StoragePath

log = logging.getLogger(__name__)

HEARTBEAT = ".alive"
_LOOK_EVERY_S = {"disk": 0.5, "url": 5.0}
_STARTS_WITHIN_S = {"disk": 60.0, "url": 600.0}
"""A run locks its folder at once, but shows at its URL only after its downloads."""
_LONGEST_OUTAGE_S = 600.0


def heartbeat_at_url(store: CheckpointStore) -> contextlib.AbstractContextManager[None]:
    """Keep rewriting a file at the run's URL, where no lock shows that the run is going."""
    file = store.root / HEARTBEAT

    def beat(ended: threading.Event) -> None:
        while True:
            is_last = ended.is_set()
            with contextlib.suppress(StorageError, OSError, Superseded):
                store.check_owner()
                file.remove() if is_last else file.write(repr(time.time()).encode())
            if is_last:
                return
            ended.wait(LOCK_EXPIRES_S / 6)

    return in_background(beat) if store.url else contextlib.nullcontext()


def is_in_use(folder: Path) -> bool:
    """Tell whether a run is writing to a folder, as its `run.dir` or as its `checkpoint.url`."""
    for name in (LOCK, HEARTBEAT):
        with contextlib.suppress(OSError):
            found = (folder / name).stat()
            if found.st_size and time.time() - found.st_mtime < LOCK_EXPIRES_S:
                return True
    return False


class FollowedRun:
    """A run, by its folder or URL. It takes no lock, since that could keep the run from its own."""

    def __init__(self, target: str) -> None:
        self._target, self._kind = target, "url" if "://" in target else "disk"
        self._starts_by = time.monotonic() + _STARTS_WITHIN_S[self._kind]
        self._was_going = False
        self._seen: dict[int, tuple[StoragePath, object]] = {}
        self._beat, self._beat_at = b"", 0.0

    def first_checkpoints(self) -> list[tuple[StoragePath, Manifest]]:
        """Wait until the run has a checkpoint, and list those that it has then, oldest first."""
        for number, found in enumerate(self._looks()):
            if found:
                self._seen = {manifest.step: (x, manifest.files) for x, manifest in found}
                return found
            if not number:
                log.info(f"Waiting for the first checkpoint of {self._target}.")
        raise InputError(
            f"--follow: {self._target} has no checkpoint, and no run is going there. Name a run's "
            "run.dir or checkpoint.url."
        )

    def later_checkpoints(self) -> Iterator[tuple[StoragePath, Manifest]]:
        """Yield each further checkpoint once, the oldest first, until the run has ended.

        A step comes again if a resumed run has saved it anew. None has been verified.
        """
        for found in self._looks():
            for checkpoint, manifest in found:
                # A step's whole checkpoint has the weights that were also kept alone.
                place, files = self._seen.get(manifest.step, (checkpoint, None))
                self._seen[manifest.step] = checkpoint, manifest.files
                if place == checkpoint and files != manifest.files:
                    yield checkpoint, manifest

    def is_going(self) -> bool:
        if self._kind == "disk" and is_in_use(Path(self._target).expanduser()):
            return True
        try:
            beat = (store_of(self._target).root / HEARTBEAT).read()
        except (FileNotFoundError, NotADirectoryError):
            return False
        if beat != self._beat:  # The two machines' clocks may differ.
            self._beat, self._beat_at = beat, time.monotonic()
        return time.monotonic() - self._beat_at < LOCK_EXPIRES_S

    def _looks(self) -> Iterator[list[tuple[StoragePath, Manifest]]]:
        """List the checkpoints again and again, for the last time after the run has ended."""
        away_since = None
        while True:
            try:
                is_going, store = self.is_going(), store_of(self._target)
                found = store.with_weights()
                is_finished = bool(found) and found[-1][1].step == _planned_steps(store)
            except StorageError as error:
                away_since, self._beat_at = away_since or time.monotonic(), time.monotonic()
                if not self._was_going or time.monotonic() - away_since > _LONGEST_OUTAGE_S:
                    raise RunError(f"Cannot read {self._target}: {error}.") from None
            else:
                away_since, self._was_going = None, self._was_going or is_going
                may_start = not (self._was_going or is_finished)
                is_over = not is_going and not (may_start and time.monotonic() < self._starts_by)
                yield found
                if is_over:
                    return
            time.sleep(_LOOK_EVERY_S[self._kind])


def _planned_steps(store: CheckpointStore) -> int | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads((store.root / run_files.PLAN).read()).get("steps")
    return None
