"""The parent of the supervised processes. It forks them, watches their memory and ends them.

It is apart from the owner, whose threads and devices a fork would break, and whose engine should
not share an interpreter's lock with the watch over a thousand processes.

An order is `(kind, number)`. A report is `(number, kind, value)`.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import itertools
import math
import os
import pickle
import re
import resource
import select
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from hybridrl.core.processes import die_with_parent, outlive_stop_signals, stop_signals_blocked
from hybridrl.core.terminal import lossy_stream
from hybridrl.tasks.isolation.serving import LAST_WORDS, CallServer, Handler

LOAD_TIMEOUT_S = 300
_TICK_S, _SWEEP_S, _LAST_WORDS_S = 0.05, 0.25, 1.0
_SMALL_PROCESSES_A_TICK = 64
_TICKS_TO_FIND_PROGRAMS = 5
_LARGE_BYTES = 2**28
_CANNOT_FORK = 3
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_HELD = re.compile(rb"\n(?:RssAnon|RssShmem|VmSwap):\s*(\d+)")
_RESIDENT = re.compile(rb"\nVmRSS:\s*(\d+)")
# For each version of cgroups: its mount, limit, use, and the part of that use which can be dropped.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


@dataclass(frozen=True)
class ProcessLimits:
    """The limits of the supervised processes."""

    section: str
    """The part of the recipe whose `timeout_s` and `memory` these are."""
    timeout_s: float
    memory_bytes: int
    episodes: bool = False
    """Whether there may be hundreds of processes, each of which runs an episode.

    They are the first to go when the host is short of memory, the daemons that they start end with
    them, and what they print goes to the owner's `sys.stdout`.
    """
    debug: bool = False
    """Whether `breakpoint()` reads the owner's standard input."""


def main(owner: int, control: int, setup: int, printed: int) -> None:
    """Run the server as a grandchild, so that it outlives a kill of the owner's children."""
    die_with_parent(owner)
    outlive_stop_signals()
    for descriptor in (control, printed):
        os.set_inheritable(descriptor, False)
    sys.stdout, sys.stderr = lossy_stream(printed), lossy_stream(2)
    # A core dump is slow, and would put the arguments of the user's code on a disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(setup, "rb") as file:
        limits, load = pickle.load(file)
    _adopt_orphans()
    for preload in (True, False):
        pid = _forked(_serve, control, limits, load, preload)
        while (ended := os.wait())[0] != pid:
            pass
        _end_children()
        if ended[1] == 0:
            return


def _serve(control: int, limits: ProcessLimits, load: Callable[[], Handler], preload: bool) -> None:
    die_with_parent()
    parent = os.getppid()
    if preload:
        signal.alarm(LOAD_TIMEOUT_S)
        load = _preloaded(load, limits.section)
        signal.alarm(0)
        gc.freeze()  # A collection would write to every object, and so copy every page.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0)  # From here on it ends its processes first.
    _ForkServer(socket.socket(fileno=control), limits, load).run(parent)


def _preloaded(load: Callable[[], Handler], section: str) -> Callable[[], Handler]:
    """Load the code for all forks. Exit if that fails, so that each loads it for itself."""
    before = _unshareable_descriptors()
    try:
        handler = load()
    except BaseException:
        os._exit(_CANNOT_FORK)
    if threading.active_count() > 1 or _unshareable_descriptors() - before:
        print(
            f"{section}: loading your code leaves a thread, a file or a connection open, so each "
            "process loads it anew. To save time and memory, open those when they are first used."
        )
        os._exit(_CANNOT_FORK)
    return lambda: handler


def _unshareable_descriptors() -> set[int]:
    """List the descriptors that forks cannot share: connections, and files open for reading."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
            if not (writes or path in (os.devnull, "/dev/urandom")):
                found.add(descriptor)
    return found


@dataclass
class _Child:
    pid: int
    free_bytes: int
    """What it held when it was forked or last forgiven, which does not count."""
    used_bytes: int = 0
    programs: list[int] = field(default_factory=list)
    """The processes that it has started, and theirs."""
    cause: str | None = None
    kill_at: float = math.inf


class _ForkServer:
    def __init__(
        self, control: socket.socket, limits: ProcessLimits, load: Callable[[], Handler]
    ) -> None:
        self._control, self._limits, self._load = control, limits, load
        self._children: dict[int, _Child] = {}
        self._reports: deque[bytes] = deque()
        self._ticks = itertools.count()
        self._sweep_at = math.inf
        self._parents: dict[int, int] = {}
        """Of every process on the host, as they were when it was first seen."""
        self._spared = {child.pid for child in psutil.Process().children()}
        self._debugger_lock = tempfile.TemporaryFile() if limits.debug else None  # noqa: SIM115
        if limits.episodes:
            _adopt_orphans()

    def run(self, parent: int) -> None:
        orders, next_tick = select.poll(), 0.0
        orders.register(self._control, select.POLLIN)
        with contextlib.suppress(ConnectionError):
            while os.getppid() == parent:
                hurried = self._reports or any(x.cause for x in self._children.values())
                wait_s = _TICK_S / 10 if hurried else max(0, next_tick - time.monotonic())
                if orders.poll(1000 * wait_s):
                    order, descriptors, _, _ = socket.recv_fds(self._control, 1024, 2)
                    if not order:
                        break
                    kind, number = pickle.loads(order)
                    self._obey(kind, number, descriptors)
                self._reap()
                if time.monotonic() >= next_tick:
                    self._watch()
                    next_tick = time.monotonic() + _TICK_S
                with contextlib.suppress(BlockingIOError):
                    while self._reports:
                        self._control.send(self._reports[0], socket.MSG_DONTWAIT)
                        self._reports.popleft()
        for child in self._children.values():
            _kill_group(child.pid)
        _adopt_orphans()
        _end_children()

    def _obey(self, order: str, number: int, descriptors: list[int]) -> None:
        if order == "fork":
            self._fork(number, descriptors)
        elif order == "end" and number in self._children:
            self._end(self._children[number], "asked")
        elif order == "forgive" and (child := self._children.get(number)):
            child.free_bytes, child.used_bytes = held_bytes(child.pid), 0

    def _fork(self, number: int, descriptors: list[int]) -> None:
        own = os.getpid()
        try:
            pid = _forked(self._become_child, own, *descriptors)
        except OSError as error:
            self._report(number, "refused", error.strerror)
        else:
            self._children[number] = _Child(pid, held_bytes(own))
            self._report(number, "started", pid)
        for descriptor in descriptors:
            os.close(descriptor)

    def _become_child(self, parent: int, connection: int, stack_sink: int) -> None:
        # Unlike a watching thread, this also ends a process that is stuck inside C code.
        die_with_parent()
        if os.getppid() != parent:
            return
        os.setsid()
        self._control.close()
        for descriptor in (connection, stack_sink):
            os.set_inheritable(descriptor, False)
        os.set_blocking(stack_sink, False)
        if self._limits.episodes:
            _adopt_orphans()
            with contextlib.suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")
        server = CallServer(socket.socket(fileno=connection), stack_sink, self._load)
        if self._debugger_lock:
            server.allow_debuggers(self._debugger_lock.fileno())
        server.run()

    def _end(self, child: _Child, cause: str) -> None:
        if not child.cause:
            child.cause, child.kill_at = cause, time.monotonic() + _LAST_WORDS_S
            os.kill(child.pid, LAST_WORDS)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                self._sweep_at = min(self._sweep_at, time.monotonic() + _SWEEP_S)
                for number in [n for n, child in self._children.items() if child.pid == pid]:
                    _kill_group(pid)
                    cause = self._children.pop(number).cause
                    self._report(number, "ended", (cause, os.waitstatus_to_exitcode(status)))

    def _watch(self) -> None:
        now, tick, limit = time.monotonic(), next(self._ticks), self._limits.memory_bytes
        stride = 1 + len(self._children) // _SMALL_PROCESSES_A_TICK
        if self._limits.episodes and self._children and tick % _TICKS_TO_FIND_PROGRAMS == 0:
            self._find_programs()
        for number, child in self._children.items():
            if now > child.kill_at:
                os.kill(child.pid, signal.SIGKILL)
            elif child.used_bytes > limit / 32 or (tick + number) % stride == 0:
                # At the second look, so that a quick call may end, and its owner replace it.
                before = child.used_bytes
                child.used_bytes = held_bytes(child.pid) - child.free_bytes
                if (held := sum(map(held_bytes, child.programs))) + child.used_bytes > limit:
                    held = sum(map(_own_bytes, child.programs))  # Forks share most of their pages.
                child.used_bytes += held
                if min(before, child.used_bytes) > limit:
                    self._end(child, "limit")
        if self._limits.episodes and self._children and spare_bytes() < 0:
            self._end_the_largest()
        if self._limits.episodes and now > self._sweep_at:
            # Each process adopts its own orphans, so the others here have lost their episode.
            self._sweep_at = math.inf
            known = self._spared | {child.pid for child in self._children.values()}
            for orphan in psutil.Process().children():
                if orphan.pid not in known:
                    _kill_group(orphan.pid)

    def _find_programs(self) -> None:
        """Note each process's descendants. Only the parents of new processes are looked up."""
        seen, self._parents = self._parents, {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                # A process whose parent has ended is adopted, by its episode's if it has one.
                is_known = seen.get(pid) in self._parents or seen.get(pid) == 0
                self._parents[pid] = seen[pid] if is_known else psutil.Process(pid).ppid()
        below = defaultdict(list)
        for pid, parent in self._parents.items():
            below[parent].append(pid)
        for child in self._children.values():
            child.programs = below.pop(child.pid, [])
            for pid in child.programs:  # The list grows meanwhile.
                child.programs += below.pop(pid, [])

    def _end_the_largest(self) -> None:
        """End the process that holds the most memory, counting the programs that it started."""
        self._find_programs()
        used = {
            child.pid: sum(map(held_bytes, [child.pid, *child.programs])) - child.free_bytes
            for child in self._children.values()
        }
        largest = max(self._children.values(), key=lambda child: used[child.pid])
        if used[largest.pid] > _LARGE_BYTES:
            self._end(largest, "host")

    def _report(self, number: int, kind: str, value: object) -> None:
        self._reports.append(pickle.dumps((number, kind, value)))


def _forked(function: Callable[..., None], *args: object) -> int:
    """Run `function` in a child that outlives stop signals, and return the child's id."""
    with stop_signals_blocked():
        if pid := os.fork():
            return pid
        outlive_stop_signals()
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends, as a daemon's does."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _end_children() -> None:
    """Kill all descendants. The children of those that die are adopted, and killed in turn."""
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline and (children := psutil.Process().children()):
        for child in children:
            _kill_group(child.pid)
        time.sleep(0.005)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def held_bytes(pid: int) -> int:
    """Measure a process's memory, without mapped files or address space that is only reserved."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb", buffering=0) as file:
        status = file.read(4096)
        return 1024 * sum(map(int, _HELD.findall(status) or _RESIDENT.findall(status)))
    return 0


def _own_bytes(pid: int) -> int:
    """Measure the pages that a process shares with no other, which is slow."""
    with contextlib.suppress(psutil.Error):
        return min(held_bytes(pid), psutil.Process(pid).memory_full_info().uss)
    return 0


def spare_bytes() -> float:
    """Return the memory that the host and this cgroup can give before a worker is in danger.

    Ray kills a worker once 95% is in use, and a process can take a GiB between two looks.
    """
    host = psutil.virtual_memory()
    pools = [(host.total, host.available)]
    for limit, use, cache in _limited_cgroups():
        with contextlib.suppress(OSError, KeyError, ValueError):
            stats = dict(map(str.split, use.with_name("memory.stat").read_text().splitlines()))
            pools.append((limit, limit - int(use.read_text()) + int(stats[cache])))
    return min(free - total / 20 - min(total / 20, 2**30) for total, free in pools)


@functools.cache
def _limited_cgroups() -> list[tuple[int, Path, str]]:
    found, listing = [], Path("/proc/self/cgroup")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in _CGROUPS:
            mount, limit, use, cache = _CGROUPS[controllers]
            own = Path(group.lstrip("/"))
            for folder in (Path(mount, each) for each in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):
                    if (most := int((folder / limit).read_text())) < psutil.virtual_memory().total:
                        found.append((most, folder / use, cache))
    return found
