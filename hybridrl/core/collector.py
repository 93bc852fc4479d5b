"""Keeping Python's garbage collector away from the libraries' million objects."""

import contextlib
import gc
from collections.abc import Iterator

_may_freeze = False


def collect_rarely() -> None:
    """Tune the collector of a process that is hybridrl's own.

    At the default threshold, collections take a fifth of PyTorch's import.
    """
    global _may_freeze
    _may_freeze = True
    gc.set_threshold(50_000)


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """Leave what exists at the block's end out of all collections, those at the exit too.

    Such objects may never be finalised. So this acts only once after `collect_rarely`, before any
    of a user's code has been loaded.
    """
    global _may_freeze
    if not _may_freeze:
        yield
        return
    _may_freeze = False
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
