"""Where a stop signal may interrupt the main thread."""

import signal
import threading
import time

import pytest

from hybridrl.cluster.signals import stop_on_signals
from hybridrl.core.errors import StopRequested


def test_a_signal_inside_the_import_machinery_interrupts_only_after_it():
    code = "signal.pthread_kill(thread, signal.SIGTERM)\nlock_released = True"
    names = {"signal": signal, "thread": threading.get_ident()}
    with pytest.raises(StopRequested, match="SIGTERM"), stop_on_signals():
        exec(compile(code, "<frozen importlib._bootstrap>", "exec"), names)
        time.sleep(60)
    assert "lock_released" in names
