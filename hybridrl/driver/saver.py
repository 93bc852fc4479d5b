"""The driver's side of checkpointing: saving in the background, and halting for a last save."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from hybridrl.cluster.group import Pending
from hybridrl.cluster.pool import ResourcePool
from hybridrl.cluster.watchdog import LeftRunning
from hybridrl.cluster.worker import Worker
from hybridrl.core.config.checkpoint import CheckpointSettings
from hybridrl.core.errors import RunError, WeightUpdateError, WorkerError, WorkerLostError
from hybridrl.driver.branching import keeps_role
from hybridrl.outputs.checkpoints import shards
from hybridrl.outputs.checkpoints.publishing import Mirror
from hybridrl.outputs.checkpoints.store import MANIFEST, CheckpointStore, Manifest, Superseded
from hybridrl.outputs.monitoring.statistics import merit_of
from hybridrl.outputs.storage import StorageError, StoragePath
from hybridrl.rollout.source import BatchSource

log = logging.getLogger(__name__)

_SLEEP_TIMEOUT_S, _GPU_FREED_WITHIN_S, _ANSWER_TIMEOUT_S = 3.0, 3.0, 20.0
_SHORT_PATIENCE_S, _LONG_PATIENCE_S = 0.5, 30.0


class Saver:
    def __init__(
        self,
        store: CheckpointStore,
        settings: CheckpointSettings,
        groups: Mapping[str, Any],
        pool: ResourcePool,
        timeout_s: float,
        first: Manifest,
    ) -> None:
        self._store, self._settings, self._pool, self._timeout_s = store, settings, pool, timeout_s
        # A role with nothing to save is never asked, so its loss does not stand in a save's way.
        self._groups = {k: v for k, v in groups.items() if v.worker_class.state is not Worker.state}
        self._thread = ThreadPoolExecutor(1)
        self._abandon = threading.Event()
        self._saving: tuple[int, Future[None]] | None = None
        self._last_s = time.monotonic()
        self._written, self._written_s = 0, self._last_s
        self._committing = False
        self._mirror = Mirror(store)
        self.saved_step = max(store.steps(), default=(first.origin or {}).get("step", 0))
        self._first, self._weights = first, store.of_weights()
        self._target = store
        """The store of the save under way."""
        best = store.best(settings.best, like=first)
        self._best = best[0] if best else -float("inf")

    def check(self, names: Iterable[str]) -> None:
        groups = [self._groups[name] for name in names if name in self._groups]
        Pending.all([group.broadcast(shards.check_state) for group in groups]).result()

    def load(self, step: int) -> None:
        folder = self._store.path(step)
        calls = [group.broadcast(shards.load, folder / n) for n, group in self._groups.items()]
        Pending.all(calls).result()

    def load_trunk(self, folder: StoragePath, theirs: Manifest) -> None:
        """Load what fits of another run's checkpoint, and say what starts afresh."""
        first = self._first
        # A loss scale suits one type only.
        left_out = ("loss_scale", "updates_at_scale") * (theirs.computed_in != first.computed_in)
        towers = [each.recipe["model"].get("tower") for each in (theirs, first)]
        has_grown = towers[0] != towers[1] == "trained"
        kept = {n: x for n, x in self._groups.items() if keeps_role(n, theirs, first)}
        try:
            calls = [
                group.broadcast(shards.load_what_fits, folder / name, left_out, has_grown)
                for name, group in kept.items()
            ]
            unfit = dict(zip(kept, Pending.all(calls).result(), strict=True))
        except Exception:  # Files that vanish raise many unrelated kinds.
            if (folder / MANIFEST).exists():
                raise
            raise RunError(
                f"run.start_from: {folder} was deleted before it was loaded. If that run is still "
                "going, name a later checkpoint, or a copy of one."
            ) from None
        for name in self._groups:
            if name not in kept:
                log.info(f"The trunk has no such {name}, so it starts afresh.")
            elif entries := sorted({entry for rank in unfit[name] for entry in rank}):
                log.info(
                    f"The {name}'s {', '.join(entries)} starts afresh: the trunk's is another."
                )

    def end_step(self, step: int, keep: Collection[str] = ()) -> None:
        """Tell the workers that they have finished `step`. Those in `keep` copy their state."""
        for name, group in self._groups.items():
            (group.broadcast if name in keep else group.post)(shards.end_step, step, name in keep)

    def is_due(self, step: int, metrics: Mapping[str, Any]) -> bool:
        settings = self._settings
        merit = merit_of(settings.best, metrics, settings.best_is)
        if merit is not None and merit > self._best:
            self._best = merit
            return True
        late = settings.every_s and time.monotonic() - self._last_s >= settings.every_s
        return bool(late or (settings.every and step % settings.every == 0))

    def weights_are_due(self, step: int) -> bool:
        every = self._settings.weights_every
        return bool(every and step % every == 0) and step > self.saved_step

    def save(
        self, manifest: Manifest, before_commit: Callable[[], object], halted: bool = False
    ) -> None:
        """Start a save, and return once the workers hold a copy of their state.

        `halted` says that the run has been halted, so that the workers will do no more work.
        """
        self.wait()
        self._written_s, alone = time.monotonic(), manifest.weights_only
        self._last_s = self._last_s if alone else self._written_s
        self._target = store = self._weights if alone else self._store
        groups = {"policy": self._groups["policy"]} if alone else self._groups
        try:
            store.clear_unfinished()
            if manifest.step in store.steps():  # Only the server's answer was lost.
                self.saved_step = self.saved_step if alone else manifest.step
                return
            partial = store.begin(manifest.step)
        except StorageError as error:
            self._warn(manifest.step, str(error))
            return
        after = manifest.step if halted else None
        calls = [
            g.broadcast(shards.start_saving, partial / n, after, alone) for n, g in groups.items()
        ]
        started = zip(groups, Pending.all(calls).result(), strict=True)
        markers = [partial / name / shards.WRITTEN_LAST for name, ranks in started if ranks[0]]
        self._abandon.clear()
        commit = self._thread.submit(self._commit, manifest, markers, before_commit)
        self._saving = manifest.step, commit

    def wait(self, block: bool = True) -> None:
        """Wait for the save under way, or only look. A failed save is logged, and not raised."""
        while self._saving:
            step, commit = self._saving
            wait([commit], 0.5 if block else 0)
            if commit.done():
                if isinstance(commit.exception(), Superseded):
                    commit.result()
                error = commit.exception() and str(commit.exception())
            elif not (error := self._error_of_the_ranks(step)):
                if block:
                    continue
                return
            self._end_saving()
            if error:
                with contextlib.suppress(StorageError):
                    self._target.clear_unfinished()
                self._warn(step, str(error))

    def close(self) -> None:
        """Stop saving. A save whose files are all written is still committed."""
        self._end_saving()
        self._thread.shutdown()

    def halt(self, source: BatchSource, cause: BaseException, offloads: bool) -> bool:
        """Make the trainers ready to save after a stop or a failure. Return whether all are alive.

        Generators go to sleep to free the trainers' devices, or are killed if they may not answer.
        """
        pool, watchdog, asleep = self._pool, self._pool.watchdog, False
        source.close()
        broken = isinstance(cause, WorkerError | WorkerLostError | WeightUpdateError | LeftRunning)
        if pool.debug or not broken:
            with contextlib.suppress(Exception), watchdog.hurried(_SLEEP_TIMEOUT_S):
                source.release_devices()
                asleep = True
        if not asleep:
            pool.kill("generator")
            time.sleep(_GPU_FREED_WITHIN_S if pool.device_type == "cuda" else 0)
        # A step's last updates are worth a wait. So is a pass whose memory offloaded state needs.
        patience_s = _SHORT_PATIENCE_S
        if offloads or not watchdog.may_abandon:
            patience_s = min(_LONG_PATIENCE_S, watchdog.timeout_s or 0)
        processes = (x for group in self._groups.values() for x in group.resource_pool.processes)
        return watchdog.halt(list(dict.fromkeys(processes)), patience_s)

    def step_reached(self, recorded: int) -> int | None:
        """Return the step at which all ranks of all trainers stand, or None if there is none.

        It is `recorded`, or the next one if all of that step's updates were made.
        """
        with self._pool.watchdog.hurried(_ANSWER_TIMEOUT_S):
            reached = self._ask(shards.step_reached)
        step = max(recorded, *(each or 0 for ranks in reached.values() for each in ranks))
        for name, ranks in reached.items():
            is_due = step > recorded and self._groups[name].learns_in_step(step)
            if None in ranks or (is_due and set(ranks) != {step}):
                log.warning(
                    f"Step {recorded + 1} had begun to change the weights, and the {name} did not "
                    "finish it, so the workers hold no complete step."
                )
                return None
        return step

    def _ask(self, function: Callable[[Worker], Any]) -> dict[str, list[Any]]:
        """Call `function` on every rank, and return the results by role."""
        calls = [group.broadcast(function) for group in self._groups.values()]
        return dict(zip(self._groups, Pending.all(calls).result(), strict=True))

    def _end_saving(self) -> None:
        self._abandon.set()
        if self._saving:
            wait([self._saving[1]])
        self._saving = None

    def _error_of_the_ranks(self, step: int) -> str | None:
        """Return why the ranks' writing has failed, if it has. Raise if it makes no progress."""
        states = [state for ranks in self._ask(shards.saving_state).values() for state in ranks]
        written = sum(state.written_bytes for state in states)
        if written != self._written or self._committing:
            self._written, self._written_s = written, time.monotonic()
        errors = [state.error for state in states if state.error]
        if errors and all(state.ended for state in states):  # Or a second try would meet the first.
            return errors[0]
        if time.monotonic() - self._written_s > self._timeout_s:
            raise WorkerLostError(
                f"Nothing reached {self._target.partial(step)} for {self._timeout_s:g} s. On "
                "several nodes, set checkpoint.url, or put run.dir on a disk that all share."
            )
        return None

    def _warn(self, step: int, error: str) -> None:
        log.warning(
            f"Step {step} could not be saved: {error}. The earlier checkpoints are intact. "
            f"If the disk is full, make room in {self._store.folder}."
        )

    def _commit(
        self, manifest: Manifest, markers: list[StoragePath], before: Callable[[], object]
    ) -> None:
        self._committing, pause_s = False, 0.02
        while not _all_exist(markers):
            if self._abandon.wait(pause_s) and not _all_exist(markers):
                return
            pause_s = min(1.0, 1.2 * pause_s)  # A server charges for each look.
        self._committing = True
        if missing := [name for each in markers for name in shards.missing_files(each.parent)]:
            raise RunError(
                f"{missing[0]} is on another disk. All nodes must share {self._store.key}"
            )
        before()
        self._mirror.upload_logs()
        self._target.commit(manifest)
        if manifest.weights_only:
            return
        self.saved_step = manifest.step
        try:
            self._store.prune(self._settings.keep, self._settings.best)
        except StorageError as error:
            log.warning(f"An old checkpoint could not be deleted: {error}.")


def _all_exist(files: list[StoragePath]) -> bool:
    with contextlib.suppress(StorageError):  # If it lasts, the ranks will fail too.
        return all(file.exists() for file in files)
    return False
