"""The inside of a supervised process: it answers its owner's calls with one function, the handler.

A request is `(number, timeout_s, pickled arguments)`, and one with no arguments cancels that call.
A reply is `(number, kind, value)`.
"""

import asyncio
import contextlib
import faulthandler
import fcntl
import inspect
import io
import os
import pickle
import re
import signal
import socket
import struct
import sys
import sysconfig
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from hybridrl.core.processes import STOP_SIGNALS
from hybridrl.core.redaction import redacted

Handler = Callable[..., Any]
"""Runs in the main thread. If it returns an awaitable, that runs beside others on an event loop."""

HEADER = struct.Struct("!Q")
# A process writes its stacks at each: through Python, without Python's help, and as it dies.
SHOW_STACKS, SHOW_THREADS, LAST_WORDS = (signal.SIGRTMIN + each for each in (9, 10, 11))
_UNWINDING_S = 0.5

_exit = os._exit
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_CALLERS = tuple(
    str(Path(__file__).parents[1] / each)
    for each in ("isolation/", "environments/", "agents/", "rewards/pool.py")
)
_PYTHON = (sysconfig.get_path("stdlib"), "<frozen ", "<string>")
_MOST_FRAMES, _MOST_STACKS = 12, 3


def frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return HEADER.pack(len(body)) + body


@contextlib.contextmanager
def ending_forks() -> Iterator[None]:
    """End the child of a bare fork when it leaves the user's code, or it would answer too."""
    pid = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() == pid:
            raise
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            _leave(error.code or 0)
        traceback.print_exc()
        _leave(1)
    if os.getpid() != pid:
        _leave(0)


def shortened(error: str) -> str:
    """Keep both ends of a long error. Secrets go first, since a cut could leave half of one."""
    text = redacted(error).rstrip()
    return text if len(text) < 8000 else text[:4000] + text[-4000:]


class CallServer:
    """Reads requests, runs them under their time limits, and replies."""

    def __init__(self, connection: socket.socket, stack_sink: int, load: Callable[[], Handler]):
        self._connection, self._stack_sink, self._load = connection, stack_sink, load
        self._handler: Handler | None = None
        self._pid, self._sending = os.getpid(), threading.Lock()
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._debugger_lock: int | None = None
        self._in_debugger = False
        self._loop = asyncio.new_event_loop()

    def run(self) -> NoReturn:
        self._report_stacks()
        os.register_at_fork(
            before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
            after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS),
            after_in_child=_become_ordinary,
        )
        threading.Thread(target=self._run_loop, daemon=True).start()
        stream = self._connection.makefile("rb")
        while header := stream.read(HEADER.size):
            self._begin(*pickle.loads(stream.read(*HEADER.unpack(header))))
        _leave(0)  # Threads that the user's code left running must not keep the process alive.

    def allow_debuggers(self, lock: int) -> None:
        """At a breakpoint, stop the call's clock and wait until no other process is at one."""

        def notice(event: str, _: object) -> None:
            if event in ("builtins.breakpoint", "pdb.Pdb") and not self._in_debugger:
                self._in_debugger = True
                self._send(frame((None, "debugging", None)))
                fcntl.lockf(lock, fcntl.LOCK_EX)

        self._debugger_lock = lock
        # A byte at a time, so that no process takes the commands that are meant for the next.
        sys.stdin = io.TextIOWrapper(io.FileIO(0, closefd=False))
        sys.stdin._CHUNK_SIZE = 1  # type: ignore[attr-defined]  # noqa: SLF001 - no public way
        sys.addaudithook(notice)

    def _report_stacks(self) -> None:
        def show(*_: object) -> None:
            with contextlib.suppress(OSError):
                os.write(self._stack_sink, dump_stacks(list(self._tasks.values())).encode())

        def exit_with_stack(status: int) -> NoReturn:
            if os.getpid() == self._pid:
                show()
            _exit(status)

        faulthandler.enable(self._stack_sink)
        faulthandler.register(SHOW_THREADS, self._stack_sink)
        faulthandler.register(LAST_WORDS, self._stack_sink, chain=True)
        signal.signal(SHOW_STACKS, show)
        os._exit = exit_with_stack

    def _run_loop(self) -> None:
        try:
            self._loop.run_forever()
        except BaseException:  # Such as a SystemExit in a task of the user's own.
            traceback.print_exc()
        _leave(1)

    def _begin(self, number: int, timeout_s: float, arguments: bytes | None) -> None:
        if arguments is None:
            self._loop.call_soon_threadsafe(self._loop.call_soon, self._cancel, number)
            return
        try:
            with ending_forks():
                self._handler = self._handler or self._load()
                result = self._handler(*pickle.loads(arguments))
        except BaseException as error:
            self._reply(number, "raised", "".join(traceback.format_exception(error)))
            return
        if inspect.isawaitable(result):
            self._loop.call_soon_threadsafe(self._start_task, number, timeout_s, result)
        else:
            self._reply(number, "returned", result)

    def _start_task(self, number: int, timeout_s: float, awaitable: Awaitable[Any]) -> None:
        task = self._tasks[number] = asyncio.ensure_future(awaitable)
        late: str | None = None
        timer: asyncio.TimerHandle

        def expire() -> None:
            nonlocal late, timer
            if not (self._in_debugger or task.done()):
                own = user_tracebacks(dump_stacks([task], threads=False))
                late = own or user_tracebacks(dump_stacks([]))
                task.cancel()
                # The task may swallow its cancellation, and then it is left behind.
                timer = self._loop.call_later(_UNWINDING_S, finish)

        def finish(_: object = None) -> None:
            timer.cancel()
            task.remove_done_callback(finish)
            if self._tasks.pop(number, None) is None:
                return
            if late is not None:
                self._reply(number, "timeout", late)
            elif task.cancelled() or task.exception():
                self._reply(number, "raised", repr(task))
            else:
                self._reply(number, "returned", task.result())

        timer = self._loop.call_later(timeout_s, expire)
        task.add_done_callback(finish)

    def _cancel(self, number: int) -> None:
        if task := self._tasks.get(number):
            task.cancel()

    def _reply(self, number: int, kind: str, value: object) -> None:
        _flush()
        if self._in_debugger and self._debugger_lock is not None:
            self._in_debugger = False
            fcntl.lockf(self._debugger_lock, fcntl.LOCK_UN)
        self._send(frame((number, kind, value)))

    def _send(self, data: bytes) -> None:
        if os.getpid() != self._pid:
            _leave(0)
        with self._sending, contextlib.suppress(ConnectionError):
            self._connection.sendall(data)


def _become_ordinary() -> None:
    """Let a fork of the user's get stop signals, which were held so that none would be lost."""
    faulthandler.disable()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _leave(status: int) -> NoReturn:
    _flush()
    _exit(status)


def dump_stacks(tasks: Iterable[asyncio.Task[Any]], threads: bool = True) -> str:
    """Write out where these tasks wait and where the threads are, in faulthandler's format.

    faulthandler works in a crash and without the interpreter's lock, but sees no waiting coroutine.
    """
    stacks = [list(_awaiting(task))[::-1] for task in tasks]
    for frame in sys._current_frames().values() if threads else ():  # noqa: SLF001 - documented
        stacks.append([each for each, _ in traceback.walk_stack(frame)])
    return "".join(f"\nThread:\n{''.join(map(_line_of, stack))}" for stack in stacks)


def user_tracebacks(dumped: str) -> str:
    """Turn a dump into tracebacks that start where the user's code does. It may give none."""
    found: dict[str, None] = {}
    for block in dumped.split("\n\n"):
        frames = [(file, int(line), name, None) for file, line, name in _FRAME.findall(block)]
        while frames and _is_a_caller(frames[-1][0]):
            frames.pop()
        while frames and frames[0][0].startswith(_CALLERS):
            del frames[0]
        if frames:
            text = "".join(traceback.format_list(frames[:_MOST_FRAMES][::-1])).rstrip()
            if "Fatal Python error" in dumped and "Current thread" in block:
                return text
            found[text] = None
    return "\nand at:\n".join(list(found)[:_MOST_STACKS])


def _is_a_caller(file: str) -> bool:
    return file.startswith(_CALLERS) or (file.startswith(_PYTHON) and "-packages/" not in file)


def _awaiting(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """Yield a waiting task's frames. `Task.get_stack` gives only the outermost."""
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _line_of(frame: FrameType) -> str:
    code = frame.f_code
    return f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n'
