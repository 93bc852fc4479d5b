"""Sending a run's newest checkpoint to the hub while it trains."""

import contextlib
import logging
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub

from hybridrl import run_files
from hybridrl.config.tracking import TrackingSettings
from hybridrl.errors import InputError
from hybridrl.processes import die_with_parent

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 10.0


def check_token(settings: TrackingSettings) -> None:
    if settings.push_to and not huggingface_hub.get_token():
        raise InputError(
            "tracking.push_to: there is no token for the hub. Set an HF_TOKEN that may write, or "
            "run `hf auth login`."
        )


@contextlib.contextmanager
def pushing_checkpoints(
    settings: TrackingSettings, folder: Path, saved_steps: Callable[[], list[int]]
) -> Iterator[None]:
    """A push that is slower than the saves skips some. One under way ends with the block, so that
    it cannot overwrite the final model."""
    repository, ended = settings.push_to, threading.Event()
    if not repository or settings.push_at == "end":
        yield
        return

    def watch() -> None:
        tried = 0
        while not ended.wait(_LOOK_EVERY_S):
            try:
                if (newest := max(saved_steps(), default=0)) > tried:
                    tried = newest
                    _push(folder, newest, repository, ended)
            except Exception as error:  # A store's client may raise anything.
                log.warning(f"A checkpoint was not pushed, and the run goes on: {error}")

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _push(folder: Path, step: int, repository: str, ended: threading.Event) -> None:
    """In a process of its own, so that the driver never holds weights."""
    export = folder / run_files.EXPORTS / "pushing"
    shutil.rmtree(export, ignore_errors=True)
    command = [sys.executable, "-m", "hybridrl", "export", str(folder), f"--step={step}"]
    command += [f"--output={export}", f"--push={repository}"]
    (folder / run_files.LOGS).mkdir(exist_ok=True)
    with (folder / run_files.LOGS / "push.log").open("a") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, preexec_fn=die_with_parent)
    while process.poll() is None and not ended.wait(0.2):
        pass
    process.kill()
    status = process.wait()
    for path in (export, export.with_suffix(".partial")):
        shutil.rmtree(path, ignore_errors=True)
    if status == 0:
        log.info(f"Step {step} is on the hub, in {repository}.")
    elif not ended.is_set():
        log.warning(f"Step {step} was not pushed, and the run goes on. See {file.name}.")
