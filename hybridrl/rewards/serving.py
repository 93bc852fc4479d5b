"""The inside of a reward process.

A request is `(number, key, body)`. A body of `Code` loads a function under that key, and a body of
pickled keywords calls it. The reply is `(number, Outcome)`.
"""

import asyncio
import inspect
import math
import os
import pickle
import signal
import socket
import struct
import threading
import traceback
from typing import Any

from hybridrl.errors import InputError
from hybridrl.processes import die_with_parent
from hybridrl.rewards.part import Code, Function
from hybridrl.rewards.score import Outcome

HEADER = struct.Struct("!Q")


def frame(body: bytes) -> bytes:
    return HEADER.pack(len(body)) + body


def timed_out(timeout_s: float) -> Outcome:
    error = f"took longer than scoring.timeout_s={timeout_s:g}."
    return Outcome(status="timeout", error=error, over_limit=True)


def serve(descriptor: int, parent: int, timeout_s: float) -> None:
    # Unlike a watching thread, this also ends a process that is stuck inside C code.
    die_with_parent()
    if os.getppid() != parent:
        return
    # A handler rather than SIG_IGN, which the programs that a reward starts would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    os.set_inheritable(descriptor, False)
    _Server(socket.socket(fileno=descriptor), timeout_s).run()
    # Threads that a reward left running must not keep the process alive.
    os._exit(0)


class _Server:
    """Plain functions run in the main thread, where they may use signals and `asyncio.run`."""

    def __init__(self, connection: socket.socket, timeout_s: float) -> None:
        self._connection = connection
        self._timeout_s = timeout_s
        self._sending = threading.Lock()
        self._functions: dict[int, Function] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def run(self) -> None:
        stream = self._connection.makefile("rb")
        while header := stream.read(HEADER.size):
            number, key, body = pickle.loads(stream.read(*HEADER.unpack(header)))
            try:
                if isinstance(body, Code):
                    self._functions[key] = body.load()
                    self._reply(number, Outcome())
                    continue
                result = self._functions[key](**pickle.loads(body))
                if inspect.isawaitable(result):
                    asyncio.run_coroutine_threadsafe(self._finish(number, result), self._loop)
                else:
                    self._reply(number, _outcome_of(result))
            except BaseException as error:
                self._reply(number, _failure(error))

    async def _finish(self, number: int, awaitable: Any) -> None:
        limit = asyncio.timeout(self._timeout_s)
        try:
            async with limit:
                outcome = _outcome_of(await awaitable)
        except BaseException as error:
            outcome = timed_out(self._timeout_s) if limit.expired() else _failure(error)
        self._reply(number, outcome)

    def _reply(self, number: int, outcome: Outcome) -> None:
        with self._sending:
            self._connection.sendall(frame(pickle.dumps((number, outcome))))


def _outcome_of(result: Any) -> Outcome:
    if isinstance(result, Outcome):
        return result
    if result is not None and not hasattr(type(result), "__float__"):
        return Outcome(status="error", error=f"returned {result!r:.80}, not a number or None.")
    if result is None or not math.isfinite(result):
        return Outcome(status="unscored")
    return Outcome(float(result))


def _failure(error: BaseException) -> Outcome:
    if isinstance(error, InputError):
        return Outcome(status="error", error=f"cannot run: {error}")
    # The first frame is this file's own.
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return Outcome(
        status="error",
        error=f"raised an exception:\n{text if len(text) < 8000 else text[:4000] + text[-4000:]}",
        over_limit=isinstance(error, MemoryError),
    )
