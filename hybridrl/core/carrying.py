"""Telling a pickle that travels in a call, which may refer to stored values, from any other."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

_call = threading.local()


@contextlib.contextmanager
def carrying(references: list[Any]) -> Iterator[list[Any]]:
    """Pickle or unpickle the handles in a call as indices into `references`.

    The list must travel as an argument or a result of Ray's own, which counts a value's users only
    there. Inside our pickle, a reference would keep its value for ever.
    """
    _call.references = references
    try:
        yield references
    finally:
        _call.references = None


def carried() -> list[Any] | None:
    """Return the references of the call that this thread is pickling, or None outside a call."""
    return getattr(_call, "references", None)
