"""Supervised processes as their owner sees them. Use them from one event loop."""

import asyncio
import codecs
import contextlib
import functools
import itertools
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TextIO

from hybridrl.core.config.secrets import remember_variables
from hybridrl.core.errors import RunError
from hybridrl.core.processes import stop_signals_blocked
from hybridrl.core.redaction import redacted, unfinished_secret
from hybridrl.core.terminal import lossy_stream
from hybridrl.tasks.isolation.fork_server import LOAD_TIMEOUT_S, ProcessLimits, held_bytes
from hybridrl.tasks.isolation.serving import (
    HEADER,
    SHOW_STACKS,
    SHOW_THREADS,
    Handler,
    frame,
    user_tracebacks,
)

_ENDING_S, _STACKS_ARRIVE_S = 5.0, 0.2
_MOST_SHOWN = 8
# Started with -c, so that the user's main module is never imported again.
_PROGRAM = """\
import sys
numbers, sys.path[:] = sys.argv[1:5], sys.argv[5:]
from hybridrl.tasks.isolation.fork_server import main
main(*map(int, numbers))
"""


@dataclass(frozen=True, eq=False)
class Failure:
    """What a call gives in place of a result."""

    status: Literal["timeout", "crash", "memory", "error"]
    cause: str
    """It follows the name of what was called, as in "Game.step crashed"."""
    stack: str = ""

    def __str__(self) -> str:
        return f"{self.cause}, at:\n{self.stack}" if self.stack else f"{self.cause}."


class NoProcessError(RunError):
    """The host would not give another process."""


class UserProcess(asyncio.Protocol):
    """The owner's handle on one supervised process."""

    def __init__(
        self, limits: ProcessLimits, order: Callable[[str], None], stack_source: socket.socket
    ):
        self.pid = 0
        self.failure: Failure | None = None
        """Why the process is gone, once it is."""
        self._limits, self._order, self._stack_source = limits, order, stack_source
        self._loop = asyncio.get_running_loop()
        self.started: asyncio.Future[None] = self._loop.create_future()
        self._numbers = itertools.count()
        self.calls: dict[int, tuple[asyncio.Future[Any], str]] = {}
        self._received = bytearray()
        self._transport: Any = None
        self._ending: asyncio.TimerHandle | None = None
        self._overdue_s: float | None = None
        self._in_debugger = False

    @property
    def is_up(self) -> bool:
        return not (self.failure or self._ending)

    @property
    def held_bytes(self) -> int:
        return held_bytes(self.pid)

    async def call(self, name: str, *arguments: Any, timeout_s: float, grace_s: float = 0) -> Any:
        """Return what the handler returns for `arguments`, or a Failure. `name` is for reports.

        After `timeout_s` an awaitable is cancelled inside the process. The process is ended if it
        has not answered `grace_s` later, and every call under way then fails.
        """
        if self.failure:
            return self.failure
        number, reply = next(self._numbers), self._loop.create_future()
        self._transport.write(frame((number, timeout_s, pickle.dumps(arguments))))
        self.calls[number] = reply, name
        timer: asyncio.TimerHandle

        def overdue(looked: bool = False) -> None:
            nonlocal timer
            if not looked:  # The reply may only be unread, if this loop was held up.
                timer = self._loop.call_later(0.02, overdue, True)
            elif self.is_up and not (reply.done() or self._in_debugger):
                self._overdue_s = timeout_s
                self.end()

        timer = self._loop.call_later(timeout_s + grace_s, overdue)
        try:
            kind, value = await reply
        except asyncio.CancelledError:
            if self.is_up:
                self._transport.write(frame((number, 0, None)))
            raise
        finally:
            timer.cancel()
            del self.calls[number]
        if kind == "timeout":
            return self._late(timeout_s, value)
        return Failure("error", f"raised an exception:\n{value}") if kind == "raised" else value

    async def time_out(self) -> None:
        """End a call that its owner has timed, after asking where its coroutines wait."""
        if self.is_up and not self._in_debugger:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, SHOW_STACKS)
            await asyncio.sleep(_STACKS_ARRIVE_S)
            self._overdue_s = self._limits.timeout_s
            self.end()

    def forgive_memory(self) -> None:
        """Count the memory limit from what the process holds now."""
        self._order("forgive")

    def end(self) -> None:
        """End the process and the programs that it started."""
        if self.is_up:
            self._ending = self._loop.call_later(_ENDING_S, self.note_end, "asked", None)
            self._order("end")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(received)[0]
            if len(received) < end:
                return
            number, kind, value = pickle.loads(received[HEADER.size : end])
            del received[:end]
            self._in_debugger = kind == "debugging"
            if number in self.calls and not self.calls[number][0].done():
                self.calls[number][0].set_result((kind, value))

    def connection_lost(self, _: Exception | None) -> None:
        self.end()  # The fork server then says how it died.

    def note_end(self, cause: str | None, status: int | None) -> None:
        """Record why the process is gone, and fail the calls that are under way."""
        if self.failure:
            return
        stack, section = self.read_stack(), self._limits.section
        if cause == "limit":
            most = f"{section}.memory={self._limits.memory_bytes / 2**20:g}MiB"
            self.failure = Failure("memory", f"used more than {most}", stack)
        elif cause == "host":
            self.failure = Failure("memory", "used the most memory when its host ran short", stack)
        elif self._overdue_s is not None:
            self.failure = self._late(self._overdue_s, stack)
        else:
            self.failure = Failure("crash", _death(status), stack)
        for reply, _ in self.calls.values():
            if not reply.done():
                reply.set_result(("returned", self.failure))
        if not self.started.done():
            self.started.set_result(None)
        if self._ending:
            self._ending.cancel()
        if self._transport:
            self._transport.abort()
        self._stack_source.close()

    def _late(self, timeout_s: float, stack: str) -> Failure:
        limit = f"{self._limits.section}.timeout_s={timeout_s:g}"
        limit = limit if timeout_s == self._limits.timeout_s else f"{timeout_s:.3g} s"
        return Failure("timeout", f"took more than {limit}", stack)

    def read_stack(self) -> str:
        """Read what the process has written since the last time."""
        with contextlib.suppress(OSError):
            dumped = self._stack_source.recv(2**20, socket.MSG_DONTWAIT)
            return user_tracebacks(dumped.decode(errors="replace"))
        return ""


class _Output:
    """A pipe whose text is passed on without secrets. The end that may be half of one waits."""

    def __init__(self, stream: Callable[[], TextIO]) -> None:
        (self._source, self.sink), self._stream, self._held = os.pipe(), stream, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        os.set_blocking(self._source, False)
        asyncio.get_running_loop().add_reader(self._source, self._pass_on)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._source)
        self._pass_on(is_last=True)
        os.close(self._source)

    def _pass_on(self, is_last: bool = False) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(self._source, 2**16)):
                asyncio.get_running_loop().remove_reader(self._source)
            self._held = redacted(self._held + self._decoder.decode(data))
        end = len(self._held) - (0 if is_last else unfinished_secret(self._held))
        text, self._held = self._held[:end], self._held[end:]
        with contextlib.suppress(OSError, ValueError):
            (stream := self._stream()).write(text)
            stream.flush()


class Supervisor:
    """Starts processes whose handler is `load()`. They last no longer than the loop's thread."""

    def __init__(self, load: Callable[[], Handler], limits: ProcessLimits) -> None:
        self._load, self._limits = load, limits
        self._numbers = itertools.count()
        self._processes: dict[int, UserProcess] = {}
        self._server: subprocess.Popen[bytes] | None = None

    async def start_process(self) -> UserProcess:
        """Fork a process. Raise NoProcessError if the host is out of processes or descriptors."""
        loop, number = asyncio.get_running_loop(), next(self._numbers)
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            try:
                self._server = self._server or self._start_server()
                pairs = []
                for _ in range(2):
                    near, far = socket.socketpair()
                    pairs.append((ours.enter_context(near), theirs.enter_context(far).fileno()))
            except OSError as error:
                raise self._refusal(error.strerror) from None
            (connection, stack_source), descriptors = zip(*pairs, strict=True)
            process = UserProcess(self._limits, lambda x: self._order(x, number), stack_source)
            self._processes[number] = process
            self._order("fork", number, descriptors)
            ours.pop_all()
        try:
            async with asyncio.timeout(2 * LOAD_TIMEOUT_S):
                await process.started
            if not process.pid:
                raise self._refusal("its fork server has died")
            await loop.create_unix_connection(lambda: process, sock=connection)
        except BaseException as error:
            process.end()
            connection.close()
            if isinstance(error, TimeoutError):
                raise self._refusal("its fork server does not answer") from None
            raise
        return process

    def describe_calls(self) -> str:
        """Say where some of the calls under way are. Safe from any thread, and harms no call."""
        calls = [(x, list(x.calls.values())) for x in list(self._processes.values())]
        busy = {process: under_way[0][1] for process, under_way in calls if under_way}
        found = dict.fromkeys(list(busy)[:_MOST_SHOWN], "")
        for number in (SHOW_STACKS, SHOW_THREADS):
            silent = [process for process, stack in found.items() if not stack]
            for process in silent:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, number)
            time.sleep(0.5 if silent else 0)
            found |= {process: process.read_stack() for process in silent}
        places = (busy[x] + (f" is at:\n{y}" if y else " is late.") for x, y in found.items())
        return "\n".join(dict.fromkeys(places))

    def close(self) -> None:
        """End every process. Calls under way fail, and a later `start_process` starts anew."""
        if not self._server:
            return
        loop, server, self._server = asyncio.get_running_loop(), self._server, None
        loop.remove_reader(self._control)
        self._control.close()
        try:
            # A server that has forked nothing may still be loading, and not reading its orders.
            server.wait(_ENDING_S if self._has_forked else 0)
        except subprocess.TimeoutExpired:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()
        for output in self._outputs:
            output.close()
        while self._processes:
            self._processes.popitem()[1].note_end(None, None)

    def _start_server(self) -> subprocess.Popen[bytes]:
        remember_variables()
        limits, loop = self._limits, asyncio.get_running_loop()
        variables = {"OMP_NUM_THREADS": "1", **os.environ}
        if limits.episodes:
            variables["OMP_NUM_THREADS"] = "1"  # Not the engine's count, and no pool before a fork.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(most[0], min(most[1], 8192)), most[1]))
        self._control, control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Through this process, which hides the secrets in what the user's programs write.
        self._outputs = _Output(lambda: sys.stdout), _Output(functools.partial(lossy_stream, 2))
        (printed, logged), (setup, to_setup) = (x.sink for x in self._outputs), os.pipe()
        passed = [control.detach(), setup, printed, logged]
        arguments = [os.getpid(), *passed[:2], printed if limits.episodes else 2, *sys.path]
        try:
            with stop_signals_blocked():  # Until the server has set its handlers.
                server = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-c", _PROGRAM, *map(str, arguments)],
                    stdin=None if limits.debug else subprocess.DEVNULL,
                    stdout=2 if limits.debug else logged,  # What is printed is not a result.
                    stderr=2 if limits.debug else logged,
                    pass_fds=passed[: 3 if limits.episodes else 2],
                    start_new_session=True,
                    env=variables,
                )
        finally:
            for descriptor in passed:
                os.close(descriptor)
        # Through a pipe, since the arguments of the user's code may hold secrets.
        with contextlib.suppress(BrokenPipeError), open(to_setup, "wb") as file:
            pickle.dump((limits, self._load), file)
        self._has_forked = False
        loop.add_reader(self._control, self._read_report)
        return server

    def _order(self, order: str, number: int, descriptors: tuple[int, ...] = ()) -> None:
        with contextlib.suppress(OSError):  # The server is gone, as `_read_report` will find.
            socket.send_fds(self._control, [pickle.dumps((order, number))], descriptors)

    def _read_report(self) -> None:
        report = b""
        with contextlib.suppress(ConnectionError):
            report = self._control.recv(1024)
        if not report:
            self.close()
            return
        number, kind, value = pickle.loads(report)
        process, self._has_forked = self._processes[number], True
        if kind == "started":
            process.pid = value
        if kind == "refused" and not process.started.done():
            process.started.set_exception(self._refusal(value))
        if kind != "started":
            self._processes.pop(number).note_end(*value if kind == "ended" else (None, None))
        elif not process.started.done():
            process.started.set_result(None)

    def _refusal(self, reason: str | None) -> NoProcessError:
        return NoProcessError(f"{self._limits.section}: no process can be started: {reason}.")


def _death(status: int | None) -> str:
    if status is None:
        return "lost its process"
    if status >= 0:
        return f"exited its process with status {status}"
    if -status == signal.SIGKILL:
        return "was killed, perhaps by the kernel for lack of memory"
    return f"crashed ({signal.strsignal(-status)})"
