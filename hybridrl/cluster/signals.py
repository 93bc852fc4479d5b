"""SIGTERM, SIGHUP and Ctrl-C as a request to stop, with the last finished step saved."""

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from hybridrl.core.errors import StopRequested
from hybridrl.core.processes import WEIGHTS, handle_stop_signals

_ONE_SIGNAL_S = 1.0
"""`timeout`, for one, signals a process and then its group. That is no second Ctrl-C."""
_IMPORT_MACHINERY, _AGAIN_S = "<frozen importlib._bootstrap>", 0.01
_STOPPING = (
    b"\nStopping. The last finished step will be saved. Another Ctrl-C would end the run without "
    b"saving it.\n"
)
_saving_first, _abandonable = threading.Event(), threading.Event()
_abandoning: list[Callable[[FrameType | None], bool]] = []


class Interrupted(KeyboardInterrupt):
    """Unwinds the main thread at a signal. Its base class keeps libraries from catching it."""


@contextlib.contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """Turn a signal into StopRequested, whose exit status is 128 plus the signal's number.

    The block is interrupted at once, except within `saving_first`, where the signal only sets the
    event that this yields.
    """
    stop = threading.Event()
    first, first_s = 0, 0.0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first, first_s
        if number == signal.SIGINT and _at_a_debuggers_prompt(frame):
            raise KeyboardInterrupt
        if first:
            if number == signal.SIGINT and time.monotonic() - first_s > _ONE_SIGNAL_S:
                raise Interrupted
            if _abandoning and _abandoning.pop()(frame):
                raise StopRequested("Your code in the driver was interrupted.")
            return
        if frame and frame.f_code.co_filename == _IMPORT_MACHINERY and not _saving_first.is_set():
            # An exception here could be ignored, or leave a lock that another thread waits for.
            threading.Timer(_AGAIN_S, signal.pthread_kill, (threading.get_ident(), number)).start()
            return
        first, first_s = number, time.monotonic()
        stop.set()
        if not _saving_first.is_set():
            raise Interrupted
        with contextlib.suppress(OSError):
            os.write(2, _STOPPING)
        # An RLock has no public way to ask whether this thread holds it.
        changing_weights = WEIGHTS._is_owned()  # type: ignore[attr-defined]  # noqa: SLF001
        if _abandonable.is_set() and not changing_weights:
            raise StopRequested("The pass was abandoned.")

    in_main = threading.current_thread() is threading.main_thread()
    previous = handle_stop_signals(handle) if in_main else {}
    try:
        try:
            yield stop
        except (Interrupted, Exception) as error:
            # A library may have wrapped the interruption in an error of its own.
            if not first or isinstance(error, StopRequested):
                raise
        if first:
            raise StopRequested(f"Stopped by {signal.Signals(first).name}.")
    except StopRequested as error:
        error.exit_status = 128 + first if first else error.exit_status
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def saving_first() -> contextlib.AbstractContextManager[None]:
    """Mark a block in which the workers hold steps that no checkpoint has."""
    return _marked(_saving_first)


def abandonable() -> contextlib.AbstractContextManager[None]:
    """Mark a part of that block which changes no weight, so a signal may raise at any line."""
    return _marked(_abandonable)


def abandon_where(is_safe: Callable[[FrameType | None], bool]) -> None:
    """After a stop signal, raise StopRequested in the main thread if its frame is safe for that.

    It takes another signal, since nothing else ends a blocking call.
    """
    _abandoning[:] = [is_safe]
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


@contextlib.contextmanager
def _marked(mark: threading.Event) -> Iterator[None]:
    mark.set()
    try:
        yield
    finally:
        mark.clear()


def _at_a_debuggers_prompt(frame: FrameType | None) -> bool:
    """Look for the method in which pdb, and the debuggers that build on it, read commands."""
    return any(each.f_code.co_name == "interaction" for each, _ in traceback.walk_stack(frame))
