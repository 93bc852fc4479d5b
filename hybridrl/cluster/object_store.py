"""Values in Ray's object store, which go from one worker to another without passing the driver.

A value lives while any process has a handle on it, and dies with the process that stored it.
"""

import contextlib
import ctypes
import mmap
import pickle
import threading
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from hybridrl.core import plugins
from hybridrl.core.carrying import carried
from hybridrl.core.errors import RunError, WorkerLostError

_FETCH_TIMEOUT_S = 600.0
_LAST_FETCH_TIMEOUT_S = 5.0

_this_process: str | None = None
_received: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_receiving = threading.Lock()


class Handle:
    """Implements `Stored`. Outside a Ray actor, as under `cluster.debug`, it holds the value."""

    def __init__(self, value: Any, reference: Any = None, holder: str | None = None) -> None:
        self._value, self._reference, self.holder = value, reference, holder

    def fetch(self, timeout_s: float = _FETCH_TIMEOUT_S) -> Any:
        """Return the value, and keep it for the next call. Raise WorkerLostError if it is lost."""
        if self._value is None:
            with self.opened(timeout_s) as data:
                self._value = pickle.loads(data)
        return self._value

    @contextlib.contextmanager
    def opened(self, timeout_s: float = _FETCH_TIMEOUT_S) -> Iterator[Any]:
        """Yield the bytes that were stored, without a copy."""
        if self._reference is None:
            yield self._value
            return
        import ray

        if not ray.is_initialized():  # `ray.get` would start one.
            raise RunError(
                "These tokens were lost with a worker. Read a batch's fields in its step."
            )
        try:
            data = ray.get(self._reference, timeout=timeout_s)
        except ray.exceptions.RayError as error:
            raise WorkerLostError(
                f"Tokens were lost with the worker that held them ({type(error).__name__})."
            ) from None
        yield data
        _unmap(data.ctypes.data, len(data))

    def detach(self, timeout_s: float) -> None:
        """Hold the value here from now on."""
        self.fetch(timeout_s)
        self._reference = self.holder = None

    def __reduce__(self) -> tuple[Any, ...]:
        references = carried()
        if references is None or self._reference is None:  # A file must hold the value itself.
            return Handle, (self.fetch(),)
        references.append(self._reference)
        return _arrived, (len(references) - 1, self.holder)


def use_as(process: str) -> None:
    """Let this Ray actor store values, whose holder is then `process`."""
    global _this_process
    _this_process = process


def put(value: Any) -> Handle:
    return put_bytes(plugins.dumps(value)) if _this_process else Handle(value)


def put_bytes(data: bytes) -> Handle:
    """Store bytes that `opened` will read."""
    if not _this_process:
        return Handle(data)
    import numpy as np
    import ray

    return Handle(None, ray.put(np.frombuffer(data, np.uint8)), _this_process)


def detach_all(holders: Collection[str]) -> None:
    """Fetch what this process still refers to in `holders`, before they end, if they answer."""
    with _receiving:
        handles = [each for each in _received if each.holder in holders]
    lost = set()
    for handle in handles:
        try:
            if handle.holder not in lost:
                handle.detach(_LAST_FETCH_TIMEOUT_S)
        except WorkerLostError:
            lost.add(handle.holder)


def _arrived(index: int, holder: str) -> Handle:
    handle = Handle(None, (carried() or ())[index], holder)
    with _receiving:
        _received.add(handle)
    return handle


def _unmap(address: int, size: int) -> None:
    """Drop this process's view of shared pages, or all it has ever read would count as resident."""
    skipped = -address % mmap.PAGESIZE
    if (whole := (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        start = ctypes.c_void_p(address + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(whole), mmap.MADV_DONTNEED)
