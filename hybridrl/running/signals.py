"""SIGTERM and Ctrl-C as a request to stop at the next safe point."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from hybridrl.errors import StopRequested


@contextlib.contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """The first signal sets the event. A second Ctrl-C does not wait."""
    stop = threading.Event()
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        os.write(2, b"\nStopping. The last finished step will be saved.\n")
        stop.set()

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    except StopRequested as error:
        error.exit_status = 128 + (received[0] if received else signal.SIGTERM)
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
