"""Starting a stage, and ending every process under it, even those in sessions of their own."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpu_checking import ROOT

_PR_SET_PDEATHSIG = 1


def _prepare() -> None:
    """Forbid core dumps, and have pytest interrupted if the runner is killed outright."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell has its background jobs ignore it.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGINT)


class ProcessTree:
    """Knows its processes by a variable that they all inherit."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        self._mark = f"GPU_CHECK_{uuid.uuid4().hex}"
        own = {
            self._mark: "1",
            "SPT_NOENV": "1",  # Or a process that sets its title would overwrite the mark in /proc.
            "PYTHONFAULTHANDLER": "1",
        }
        with log.open("wb") as output:
            self.first = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**variables, **own},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=_prepare,
            )

    def abort(self) -> None:
        """Have each Python process write to its log where it is, and die."""
        self._send(signal.SIGABRT)
        time.sleep(1)

    def kill(self) -> None:
        self.first.kill()
        deadline = time.monotonic() + 10  # A process that holds a GPU takes a while to go.
        while self._send(signal.SIGKILL) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.first.poll()

    def _send(self, number: int) -> int:
        """Signal every process that has the mark, and return how many there were."""
        mark, pids = f"{self._mark}=1".encode(), []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if mark in Path("/proc", pid, "environ").read_bytes().split(b"\0"):
                    pids.append(int(pid))
        for each in pids:
            with contextlib.suppress(OSError):
                os.kill(each, number)
        return len(pids)
