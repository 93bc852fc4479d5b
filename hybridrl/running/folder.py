"""The logs in a run's folder. They are written in order by one thread, off the loop's path."""

import json
import logging
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hybridrl import run_files
from hybridrl.batch import Batch
from hybridrl.checkpoints.store import flush_to_disk
from hybridrl.config.loading import to_yaml
from hybridrl.config.recipe import Recipe, RunSettings
from hybridrl.errors import RunError
from hybridrl.monitoring.json_lines import json_line
from hybridrl.monitoring.rollout_log import file_of, lines_of

log = logging.getLogger(__name__)


def write_recipe(folder: Path, recipe: Recipe) -> None:
    """A `recipe.yaml` that was there before any run began is the user's, and is kept."""
    path, given, text = folder / run_files.RECIPE, folder / run_files.GIVEN_RECIPE, to_yaml(recipe)
    first = not ((folder / run_files.PLAN).exists() or given.exists())
    if first and path.exists() and path.read_bytes() != text.encode():
        shutil.copyfile(path, given)
        log.info(f"{path} now holds the resolved recipe. What it held is in {given}.")
    run_files.write_whole(path, [text])


class RunFolder:
    def __init__(self, path: Path, settings: RunSettings, step: int) -> None:
        """Whatever was logged after `step` is dropped, since those steps will be run again."""
        self.path, self._settings = path, settings
        self._metrics, self._rollouts = path / run_files.METRICS, path / run_files.ROLLOUTS
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._unwritten: list[str] = []
        self._rewind(step)
        logged = (x for x in self._rollouts.glob("*.jsonl") if run_files.is_step_name(x.stem))
        self._sizes = {each: each.stat().st_size for each in sorted(logged)}

    def log_step(self, metrics: dict[str, Any], batch: Batch) -> None:
        if self._writing:
            self._writing.result()
        self._writing = self._thread.submit(self._write_step, metrics, batch)

    def flusher(self) -> Callable[[], None]:
        """A function that returns once all that has been logged so far is on the disk."""
        return self._thread.submit(self._flush).result

    def close(self) -> None:
        self._thread.shutdown()
        if self._writing:
            self._writing.result()

    def _write_step(self, metrics: dict[str, Any], batch: Batch) -> None:
        """A full disk does not end the run. The metrics wait until there is room."""
        step, every = metrics["step"], self._settings.log_rollouts_every
        self._unwritten.append(json_line(metrics))
        try:
            if every and step % every == 0:
                self._write_rollouts(file_of(self._rollouts, step), batch)
            self._write_metrics()
        except OSError as error:
            log.warning(f"Step {step} could not be logged in {self.path}: {error.strerror}.")

    def _write_metrics(self) -> None:
        with self._metrics.open("ab", buffering=0) as file:
            size, data = file.tell(), "".join(self._unwritten).encode()
            if file.write(data) < len(data):
                file.truncate(size)
                raise OSError(28, "No space left on device")
        self._unwritten.clear()

    def _write_rollouts(self, path: Path, batch: Batch) -> None:
        run_files.write_whole(path, lines_of(batch))
        self._sizes[path] = path.stat().st_size
        while (
            len(self._sizes) > 1 and sum(self._sizes.values()) > self._settings.log_rollouts_limit
        ):
            oldest = next(iter(self._sizes))
            del self._sizes[oldest]
            oldest.unlink(missing_ok=True)

    def _flush(self) -> None:
        try:
            self._write_metrics()
            flush_to_disk(self._metrics)
        except OSError as error:
            raise RunError(f"{self._metrics}: {error.strerror}") from None

    def _rewind(self, step: int) -> None:
        lines = self._metrics.read_text().splitlines(True) if self._metrics.exists() else []
        kept = [line for line in lines if line.endswith("\n") and _step_of(line) <= step]
        run_files.write_whole(self._metrics, kept)
        for path in (*self._rollouts.glob("*.jsonl*"), *self.path.glob(f"{run_files.EVALS}/*")):
            number = path.name.partition(".")[0]
            if run_files.is_step_name(number) and (int(number) > step or path.suffix == ".partial"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _step_of(line: str) -> int:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0  # Not ours to judge, so it stays.
