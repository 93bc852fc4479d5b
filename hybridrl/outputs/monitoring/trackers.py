"""Weights & Biases, TensorBoard and SwanLab. Each has a thread, and none can stop training."""

import contextlib
import functools
import logging
import math
import os
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.config.recipe import Recipe, TrackingSettings
from hybridrl.core.errors import InputError

log = logging.getLogger(__name__)

Send = Callable[[dict[str, float], int], object]

_CLOSE_TIMEOUT_S = 60.0
_PROJECT = TrackingSettings().project


@dataclass(frozen=True)
class _Tracked:
    project: str | None
    name: str | None
    group: str | None
    """Where the recipe has the defaults of these three, the tracker's own variables have a say."""
    id: str
    folder: Path
    """The run's own. Each tracker keeps its files in a folder of its name there."""
    recipe: dict[str, Any]
    first_step: int
    failed: threading.Event
    """Set before the end, if the run crashed or was stopped."""
    given_up: threading.Event
    """Set once nobody waits for the tracker any more."""


@contextlib.contextmanager
def _wandb(run: _Tracked) -> Iterator[Send]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "DATA"):  # They would be in the home folder.
        os.environ.setdefault(f"WANDB_{name}_DIR", str(run.folder / "wandb" / name.lower()))
    import wandb

    # A script that has started a run of its own has logged in, or chosen to stay offline.
    defaults = wandb.setup().settings
    mode = wandb.run.settings.mode if wandb.run else defaults.mode
    if mode == "online" and not (wandb.run or _log_in_to_wandb(run.given_up)):
        raise RuntimeError("no key. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")
    settings = wandb.Settings(
        quiet=True,
        silent=mode == "online"
        or defaults.silent,  # A failed start would print to standard output.
        finish_timeout=_CLOSE_TIMEOUT_S - 10,
        # The command line, the console, the code, and git's diff and remote may hold secrets.
        x_disable_meta=True,
        console="off",
        save_code=False,
        disable_code=True,
        disable_git=True,
    )
    tracked = wandb.init(
        project=run.project or defaults.project or _PROJECT,
        name=run.name or defaults.run_name or run.folder.name,
        group=run.group,
        id=run.id,
        resume="allow",
        dir=run.folder,
        config=run.recipe,
        mode=mode,
        reinit="create_new",
        settings=settings,
    )
    if mode == "online":
        log.info(f"wandb tracks the run at {tracked.url}")
    # wandb's own counter cannot go back, and a resumed run repeats the steps after its checkpoint.
    tracked.define_metric("*", step_metric="step")
    try:
        yield lambda values, step: tracked.log({**values, "step": step})
    finally:
        tracked.finish(exit_code=int(run.failed.is_set()))


def _log_in_to_wandb(given_up: threading.Event) -> bool:
    """Wait until the server answers, and tell whether there is a key.

    A longer limit for `wandb.init` would keep the process from exiting, and it has only one try.
    """
    import wandb

    warn = functools.cache(lambda: log.warning("wandb's server is away. Steps are kept for it."))
    while True:
        deadline = time.monotonic() + 0.9 * wandb.env.get_http_timeout(10)
        try:
            # It would ask for a key at the keyboard, under the progress bars.
            return bool(wandb.login(prompt=False))
        except wandb.errors.AuthenticationError:
            # A refusal and an outage raise the same error, but only an outage lasts to the limit.
            if time.monotonic() < deadline:
                return bool(wandb.login(prompt=False, verify=False))  # `init` has the last word.
            warn()
            if given_up.wait(1):
                raise RuntimeError("its server did not answer") from None


@contextlib.contextmanager
def _tensorboard(run: _Tracked) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(run.folder / "tensorboard", purge_step=run.first_step) as writer:

        def send(values: dict[str, float], step: int) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield send


@contextlib.contextmanager
def _swanlab(run: _Tracked) -> Iterator[Send]:
    import swanlab

    # It has no setting to keep off standard output, where `hybridrl train` prints the run's folder.
    # Given `sys.stderr` itself, it would write into the live bars.
    with contextlib.suppress(ImportError):
        from swanlab.sdk.internal.pkg.console import c as console

        console.file = SimpleNamespace(write=lambda x: sys.stderr.write(x), flush=lambda: None)
    settings = swanlab.Settings(
        interactive=False,
        # The console, the command line and git's remote may hold secrets.
        terminal={"proxy_type": "none"},
        probe={"runtime": False, "git": False},
    )
    tracked = swanlab.init(
        project=run.project or settings.project.name or _PROJECT,
        name=run.name or settings.experiment.name or run.folder.name,
        group=run.group,
        id=run.id,
        resume="allow",
        log_dir=str(run.folder / "swanlab"),
        config=run.recipe,
        settings=settings,
    )
    try:
        yield tracked.log
    finally:
        if run.failed.is_set():
            tracked.finish("crashed", error="The run failed or was stopped.")
        else:
            tracked.finish()


_CLIENTS = {"wandb": _wandb, "tensorboard": _tensorboard, "swanlab": _swanlab}


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise InputError(f"tracking.trackers: {name} is not installed. Run: pip install {name}")


class Trackers:
    def __init__(self, recipe: Recipe, folder: Path, finished: int) -> None:
        """After `finished` steps, they go on with the tracked run that had those."""
        names, file = recipe.tracking.trackers, folder / run_files.TRACKER_ID
        identity = file.read_text() if names and finished and file.exists() else ""
        if names and not identity:
            identity = uuid.uuid4().hex[:21]
            try:
                file.write_text(identity)
            except OSError as error:
                log.warning(f"A resume will start another tracked run: {error} ({file}).")
        self._failed, self._given_up = threading.Event(), threading.Event()
        run = _Tracked(
            project=None if recipe.tracking.project == _PROJECT else recipe.tracking.project,
            name=recipe.tracking.name,
            group=recipe.tracking.group,
            id=identity,
            folder=folder,
            recipe=recipe.model_dump(mode="json"),
            first_step=finished + 1 if finished else 0,
            failed=self._failed,
            given_up=self._given_up,
        )
        self._queues: dict[str, queue.SimpleQueue[Any]] = {n: queue.SimpleQueue() for n in names}
        self._threads = [
            threading.Thread(target=self._serve, args=(name, run), name=name, daemon=True)
            for name in self._queues
        ]
        for thread in self._threads:
            thread.start()

    def log(self, metrics: Mapping[str, Any]) -> None:
        values = {
            name: value
            for name, value in metrics.items()
            if name != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        for each in list(self._queues.values()):
            each.put((values, metrics["step"]))

    def close(self, failed: bool) -> None:
        if failed:
            self._failed.set()
        for each in list(self._queues.values()):
            each.put(None)
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning(f"The tracker {thread.name} does not answer, and may lack some steps.")
        self._given_up.set()

    def _serve(self, name: str, run: _Tracked) -> None:
        try:
            with _CLIENTS[name](run) as send:
                for values, step in iter(self._queues[name].get, None):
                    send(values, step)
        except (Exception, SystemExit) as error:  # The clients raise many unrelated kinds.
            del self._queues[name]
            log.warning(
                f"The tracker {name} failed ({error!s:.300}). The run goes on without it, and "
                "metrics.jsonl has every step."
            )
