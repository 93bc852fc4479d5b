"""The program of an SGLang rank. Its arguments are the rank and a connection to the generator."""

import contextlib
import logging
import os
import sys
from multiprocessing.connection import Connection

from hybridrl.core.collector import importing_for_good
from hybridrl.core.errors import (
    DeviceMemoryError,
    HybridRLError,
    RunError,
    WorkerLostError,
    first_line,
    is_out_of_memory,
)
from hybridrl.core.processes import die_with_parent, outlive_stop_signals

log = logging.getLogger(__name__)


def serve(rank: int, connection: Connection) -> None:
    with importing_for_good():
        settings, *others = connection.recv()
        if settings.device.type == "cpu":
            from hybridrl.backends.sglang import cpu

            cpu.do_without_kernels()
        from hybridrl.backends.sglang.scheduler import run_scheduler

    run_scheduler(rank, connection, settings, *others)


def reported(error: Exception) -> HybridRLError:
    """Make an error that the generator can unpickle, and that says whether a restart may help."""
    if isinstance(error, HybridRLError):
        return error
    log.error("SGLang failed.", exc_info=error)
    if is_out_of_memory(error):
        lack = DeviceMemoryError(f"SGLang ran out of device memory: {first_line(error)}")
        lack.role = "generator"
        return lack
    kind = WorkerLostError if "Connection closed by peer" in str(error) else RunError
    return kind(f"SGLang failed with {type(error).__name__}: {first_line(error)}")


def main() -> None:
    # If the generator has died already, the connection says so.
    die_with_parent()
    outlive_stop_signals()
    rank, descriptor = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        serve(rank, connection)
    except (EOFError, BrokenPipeError):
        pass
    except Exception as error:
        with contextlib.suppress(OSError):
            connection.send((reported(error), False))
    os._exit(1)  # Taking a process group down would wait for the other ranks.


if __name__ == "__main__":
    main()
