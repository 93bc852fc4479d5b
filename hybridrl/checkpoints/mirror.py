"""What a run keeps at `checkpoint.url` beside its checkpoints, so that `run.dir` may be lost."""

import contextlib
import logging
from fnmatch import fnmatch
from pathlib import Path

from hybridrl import run_files
from hybridrl.checkpoints.place import Place
from hybridrl.checkpoints.store import CheckpointStore
from hybridrl.config.loading import read_yaml
from hybridrl.errors import InputError

log = logging.getLogger(__name__)

_LOGS = (
    *(run_files.RECIPE, run_files.PLAN, run_files.METRICS, run_files.REPORT, run_files.TRACKER_ID),
    f"{run_files.EVALS}/*/{run_files.SUMMARY}",
    # Later evaluations are paired with these responses.
    f"{run_files.EVALS}/{run_files.step_name(0)}/*.jsonl",
)


def url_of_run(run_dir: Path) -> str | None:
    """Where the run that last used this folder kept its checkpoints, if not in it."""
    with contextlib.suppress(InputError, KeyError, TypeError):
        return read_yaml(run_dir / run_files.RECIPE)["checkpoint"]["url"]
    return None


class Mirror:
    """Without a URL it does nothing."""

    def __init__(self, store: CheckpointStore) -> None:
        self._here, self._there = store.run_dir, store.root
        self._active, self._check_owner = bool(store.url), store.check_owner
        self._uploaded: dict[str, tuple[int, int]] = {}

    def upload_logs(self) -> None:
        self._check_owner()
        for pattern in _LOGS if self._active else ():
            for path in sorted(self._here.glob(pattern)):
                name, stat = str(path.relative_to(self._here)), path.stat()
                if self._uploaded.get(name) != (stat.st_size, stat.st_mtime_ns):
                    Place(str(path)).copy_to(self._there / name)
                    self._uploaded[name] = stat.st_size, stat.st_mtime_ns

    def upload_model(self) -> None:
        """Its config goes first and comes last, so that a part of a model cannot be loaded."""
        if self._active:
            here, there = self._here / run_files.MODEL, self._there / run_files.MODEL
            (there / "config.json").remove()
            there.remove()
            files = [path for path in here.rglob("*") if path.is_file()]
            for path in sorted(files, key=lambda path: path.name == "config.json"):
                Place(str(path)).copy_to(there / str(path.relative_to(here)))
            log.info(f"It is also at {there}.")

    def restore(self, step: int) -> None:
        """Bring the logs back. Evaluations past `step` are dropped, as they are in `run.dir`."""
        if not self._active:
            return
        names = self._there.names()
        for name in filter(str.isdecimal, (self._there / run_files.EVALS).names()):
            folder = self._there / run_files.EVALS / name
            if step and int(name) <= step:
                names += [f"{run_files.EVALS}/{name}/{each}" for each in folder.names()]
            else:
                folder.remove()
        for name in names if step else ():
            if any(fnmatch(name, each) for each in _LOGS):
                (self._there / name).copy_to(Place(str(self._here / name)))
