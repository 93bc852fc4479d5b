"""Weights & Biases, TensorBoard and SwanLab. Each has a thread, and none can stop training."""

import contextlib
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

from hybridrl import run_files
from hybridrl.config.recipe import Recipe
from hybridrl.errors import InputError

log = logging.getLogger(__name__)

Send = Callable[[dict[str, float], int], object]

_CLOSE_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class _Tracked:
    project: str
    name: str
    id: str
    folder: Path
    """The run's own. Each tracker keeps its files in a folder of its name there."""
    recipe: dict[str, Any]
    first_step: int
    failed: threading.Event
    """Set before the end, if the run crashed or was stopped."""


@contextlib.contextmanager
def _wandb(run: _Tracked) -> Iterator[Send]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "DATA"):  # They would be in the home folder.
        os.environ.setdefault(f"WANDB_{name}_DIR", str(run.folder / "wandb" / name.lower()))
    import wandb

    # It would ask for a key at the keyboard, under the progress bars.
    if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False):
        raise RuntimeError("no key. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")
    tracked = wandb.init(
        project=run.project,
        name=run.name,
        id=run.id,
        resume="allow",
        dir=run.folder,
        config=run.recipe,
        reinit="create_new",
        settings=wandb.Settings(console="off", quiet=True, finish_timeout=_CLOSE_TIMEOUT_S - 10),
    )
    # wandb's own counter cannot go back, and a resumed run repeats the steps after its checkpoint.
    tracked.define_metric("*", step_metric="step")
    try:
        yield lambda values, step: tracked.log({**values, "step": step})
    finally:
        tracked.finish(exit_code=int(run.failed.is_set()))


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
    tracked = swanlab.init(
        project=run.project,
        name=run.name,
        id=run.id,
        resume="allow",
        log_dir=str(run.folder / "swanlab"),
        config=run.recipe,
        settings=swanlab.Settings(interactive=False, terminal={"proxy_type": "none"}),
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
        if names and not (finished and file.exists()):
            file.write_text(uuid.uuid4().hex[:21])
        self._failed = threading.Event()
        run = _Tracked(
            project=recipe.tracking.project,
            name=recipe.tracking.name or folder.name,
            id=file.read_text() if names else "",
            folder=folder,
            recipe=recipe.model_dump(mode="json"),
            first_step=finished + 1 if finished else 0,
            failed=self._failed,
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
