"""Where the program's own messages go."""

import logging
import sys


class _ToStandardError(logging.Handler):
    """Looks `sys.stderr` up each time, since a live display swaps it to print above its bars."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


def show_messages() -> None:
    """Unless the caller has set up logging of their own."""
    logger = logging.getLogger("hybridrl")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_ToStandardError())
        logger.propagate = False  # A library that is imported later may set up the root logger.
