"""The process in which one point trains. It cannot outlive the sweep's, however that ends."""

import linecache
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Mapping
from typing import IO, Any

from hybridrl.core import plugins
from hybridrl.core.config import secrets
from hybridrl.core.errors import HybridRLError, InputError
from hybridrl.core.processes import die_with_parent
from hybridrl.core.terminal import printable
from hybridrl.driver.api import train
from hybridrl.driver.sweep.devices import Share
from hybridrl.driver.sweep.points import Point

# Not `-m`: the process's `__main__` must be free to stand for the sweep's.
_PROGRAM = f"""
import os, pickle, sys
sys.path[:], cores = pickle.load(sys.stdin.buffer)
if cores:
    os.sched_setaffinity(0, cores)
from {__name__} import main
sys.exit(main())
"""
_ERROR_MARK = "hybridrl: "
_TAIL_BYTES = 2**16


def packed(point: Point, options: Mapping[str, Any]) -> bytes:
    """Pickle a point's work. It goes through a pipe, since a recipe may hold secrets."""
    try:
        return plugins.dumps((point.recipe, options))
    except Exception as error:  # Pickling runs the user's code, which may raise anything.
        raise InputError(
            f"Each point trains in a process of its own, to which your code cannot be sent "
            f"({error}). Name it as file.py:function, or create what it holds on first use."
        ) from None


class PointProcess:
    def __init__(self, point: Point, options: Mapping[str, Any], share: Share) -> None:
        self.point, self.share = point, share
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(share.gpus)} if share.gpus else {}
        point.log.parent.mkdir(parents=True, exist_ok=True)
        with point.log.open("ab") as file:
            self._start = file.tell()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=os.environ | gpus,
                start_new_session=True,  # A terminal's Ctrl-C reaches it once, through the sweep.
            )
        self._work = packed(point, options)

    def send_work(self) -> None:
        """Tell the process what to do, with the script or the notebook that its code is from."""
        script = getattr(sys.modules["__main__"], "__file__", None)
        cells = {k: v for k, v in linecache.cache.copy().items() if v[1:2] == (None,)}
        ours = os.getpid(), script, cells, secrets.as_written, self._work
        messages = (sys.path, self.share.cores), ours
        assert self.process.stdin
        try:
            with self.process.stdin as pipe:
                pipe.writelines(map(pickle.dumps, messages))
        except BrokenPipeError:  # It has ended, and its status says so.
            return

    def failure(self) -> str:
        """Say why the process has ended with a status other than 0."""
        if (status := self.process.returncode) < 0:
            return f"Signal {-status} ended it."
        with self.point.log.open("rb") as file:
            text = _tail(file, self._start)
        _, mark, error = f"\n{text}".rpartition(f"\n{_ERROR_MARK}")
        lines = error.strip().splitlines() or [f"Its exit status is {status}."]
        return f"{lines[0] if mark else lines[-1]:.400}"


def _tail(file: IO[bytes], start: int) -> str:
    file.seek(max(start, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return file.read().decode(errors="replace")


def main() -> int:
    parent, script, cells, variables, work = pickle.load(sys.stdin.buffer)
    die_with_parent(parent)
    if script:  # By this, a run names and copies the functions that came from there.
        sys.modules["__main__"].__file__ = script
    linecache.cache.update(cells)
    secrets.as_written.update(variables)  # So that the run stores their names, not their values.
    recipe, options = pickle.loads(work)
    try:
        train(recipe, **options)
    except HybridRLError as error:
        print(printable(f"{_ERROR_MARK}{error}"), file=sys.stderr)
        return error.exit_status
    except Exception as error:  # The user's own code has raised it.
        traceback.print_exc()
        print(printable(f"{_ERROR_MARK}{type(error).__name__}: {error}"), file=sys.stderr)
        return 1
    return 0
