"""The driver's side of a save: start it on every role, and commit it in the background."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from hybridrl.checkpoints import shards
from hybridrl.checkpoints.store import CheckpointStore, Manifest
from hybridrl.config.recipe import CheckpointSettings
from hybridrl.controller.group import WorkerGroup
from hybridrl.controller.pending import Pending
from hybridrl.errors import RunError, WorkerLostError

log = logging.getLogger(__name__)


class Saver:
    def __init__(
        self,
        store: CheckpointStore,
        settings: CheckpointSettings,
        groups: Mapping[str, WorkerGroup[Any]],
        timeout_s: float,
    ) -> None:
        self._store, self._settings, self._groups = store, settings, groups
        self._timeout_s = timeout_s
        self._thread = ThreadPoolExecutor(1)
        self._abandon = threading.Event()
        self._saving: tuple[int, Future[None]] | None = None
        self._last_s = time.monotonic()
        best = store.best(settings.best)
        self._best = best[0] if best else -float("inf")

    def load(self, step: int) -> None:
        folder = self._store.path(step)
        calls = [group.broadcast(shards.load, folder / n) for n, group in self._groups.items()]
        Pending.all(calls).result()

    def is_due(self, step: int, metrics: Mapping[str, Any]) -> bool:
        settings = self._settings
        value = metrics.get(settings.best or "")
        if value is not None and value > self._best:
            self._best = value
            return True
        late = settings.every_s and time.monotonic() - self._last_s >= settings.every_s
        return bool(late or (settings.every and step % settings.every == 0))

    def save(self, manifest: Manifest, before_commit: Callable[[], object]) -> None:
        """Returns once the workers hold a copy of their state."""
        self.settle()
        self._last_s = time.monotonic()
        partial = self._store.partial(manifest.step)
        calls = [g.broadcast(shards.start_saving, partial / n) for n, g in self._groups.items()]
        started = zip(self._groups, Pending.all(calls).result(), strict=True)
        markers = [partial / name / shards.WRITTEN_LAST for name, ranks in started if ranks[0]]
        self._abandon.clear()
        commit = self._thread.submit(self._commit, manifest, markers, before_commit)
        self._saving = manifest.step, commit

    def settle(self, block: bool = True) -> None:
        """See how the save under way has ended. One that failed is reported, and costs nothing."""
        while self._saving:
            step, commit = self._saving
            wait([commit], 0.5 if block else 0)
            if commit.done():
                if isinstance(commit.exception(), WorkerLostError):
                    commit.result()
                error = commit.exception() and str(commit.exception())
            else:
                calls = [group.broadcast(shards.saving_error) for group in self._groups.values()]
                error = next((e for ranks in Pending.all(calls).result() for e in ranks if e), None)
                if not error:
                    if block:
                        continue
                    return
            self._end_saving()
            if error:
                shutil.rmtree(self._store.partial(step), ignore_errors=True)
                log.warning(
                    f"Step {step} could not be saved: {error}. The earlier checkpoints are whole. "
                    f"If the disk is full, make room in {self._store.folder}."
                )

    def close(self) -> None:
        """A save whose files are all written is still committed."""
        self._end_saving()
        self._thread.shutdown()

    def _end_saving(self) -> None:
        self._abandon.set()
        if self._saving:
            wait([self._saving[1]])
        self._saving = None

    def _commit(
        self, manifest: Manifest, markers: list[Path], before: Callable[[], object]
    ) -> None:
        partial = self._store.partial(manifest.step)
        size, grew = 0, time.monotonic()
        while not all(marker.exists() for marker in markers):
            if self._abandon.wait(0.02) and not all(marker.exists() for marker in markers):
                return
            if time.monotonic() - grew > self._timeout_s:
                if size == (
                    size := sum(path.stat().st_size for path in partial.glob("*/*.distcp"))
                ):
                    raise WorkerLostError(
                        f"Nothing reached {partial} for {self._timeout_s:g} s. On several nodes, "
                        "run.dir must be on a disk that all of them share."
                    )
                grew = time.monotonic()
        if missing := [name for each in markers for name in shards.missing_files(each.parent)]:
            raise RunError(f"{missing[0]} is on another disk. All nodes must share run.dir")
        before()
        self._store.commit(manifest)
        self._store.prune(self._settings.keep, self._settings.best)
