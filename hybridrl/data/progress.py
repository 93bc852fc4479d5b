"""A count of rows on standard error, for sources that take a while to load."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

log = logging.getLogger("hybridrl")

_LINE_EVERY_S = 5.0


@contextlib.contextmanager
def row_counter(name: str) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of rows read so far."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape

        with Console(stderr=True).status(escape(f"Loading {name}")) as status:
            yield lambda rows: status.update(escape(f"Loading {name}: {rows:,} rows"))
        return

    last_line = time.monotonic()

    def report(rows: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _LINE_EVERY_S:
            last_line = time.monotonic()
            log.info(f"Loading {name}: {rows:,} rows")

    yield report
