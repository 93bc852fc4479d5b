"""Process lifetimes."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
WEIGHTS = threading.RLock()
"""Held while this process changes or moves weights, since another thread may be saving them."""
_PR_SET_PDEATHSIG = 1

Handler = Callable[[int, FrameType | None], object]
_handlers: set[Handler] = set()
_awaited: dict[threading.Thread, threading.Thread] = {}
_peer_waits: list[None] = []


@contextlib.contextmanager
def waiting_for_peer() -> Iterator[None]:
    """Mark a wait for another worker, so that a hang is put down to that worker and not this."""
    _peer_waits.append(None)
    try:
        yield
    finally:
        _peer_waits.pop()


def is_waiting_for_peer() -> bool:
    return bool(_peer_waits)


@contextlib.contextmanager
def waiting_for(thread: threading.Thread) -> Iterator[None]:
    """Mark a wait for a thread that does this one's work, so that a hang is looked for there."""
    _awaited[threading.current_thread()] = thread
    try:
        yield
    finally:
        del _awaited[threading.current_thread()]


def working_frame(thread: threading.Thread) -> FrameType | None:
    """Return a thread's innermost frame, or that of the thread that it is `waiting_for`."""
    ident = _awaited.get(thread, thread).ident or 0
    return sys._current_frames().get(ident)  # noqa: SLF001 (documented, despite its name)


def die_with_parent(pid: int | None = None) -> None:
    """Have the kernel kill this process when the thread that started it ends, however it ends.

    Given the parent's `pid`, it also exits now if that process has ended already.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if pid and os.getppid() != pid:
        raise SystemExit(1)


def module_that_dies_with_us(name: str) -> list[str]:
    """Return a command like `python -m name`, whose process calls `die_with_parent` first.

    `preexec_fn` cannot do that for it: a fork of a process that has used gloo may deadlock.
    """
    program = (
        f"import runpy, {__name__} as processes\n"
        f"processes.die_with_parent({os.getpid()})\n"
        f"runpy.run_module({name!r}, run_name='__main__', alter_sys=True)"
    )
    return [sys.executable, "-P", "-c", program]


@contextlib.contextmanager
def in_background(work: Callable[[threading.Event], object]) -> Iterator[None]:
    """Run `work` in a thread. When the block ends, set the event that it was given, and join it."""
    ended = threading.Event()
    thread = threading.Thread(target=work, args=(ended,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def handle_stop_signals(handler: Handler) -> dict[int, Any]:
    """Set a handler that no child inherits, and return those that it replaces.

    Under `nohup` SIGHUP stays ignored.
    """
    _handlers.add(handler)
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if hangs_up or number != signal.SIGHUP]
    return {number: signal.signal(number, handler) or signal.SIG_DFL for number in numbers}


def outlive_stop_signals(notice: Handler = lambda *_: None) -> None:
    """Leave it to the driver to end this process, since Slurm and systemd signal every process.

    A handler, unlike an ignored or a blocked signal, is not passed on to the programs that this
    process starts, so those can still be terminated.
    """
    for number in handle_stop_signals(notice):
        signal.siginterrupt(number, False)  # Not all C code tries a system call again.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Start processes that no stop signal reaches, nor their children, whatever they handle."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _drop_handlers() -> None:
    """Let `multiprocessing` terminate a child that it has forked."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) in _handlers:
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_drop_handlers)
