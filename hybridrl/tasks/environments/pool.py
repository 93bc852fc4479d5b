"""The processes in which a generator runs the user's code, and sending that code there."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from hybridrl.core.episode import Episode
from hybridrl.core.errors import HybridRLError, InputError, RunError
from hybridrl.core.plugins import SerializedCode
from hybridrl.core.redaction import redacted
from hybridrl.tasks.environments.serving import EpisodeError
from hybridrl.tasks.isolation.fork_server import LOAD_TIMEOUT_S, ProcessLimits, spare_bytes
from hybridrl.tasks.isolation.serving import Handler
from hybridrl.tasks.isolation.supervisor import Failure, NoProcessError, Supervisor, UserProcess

MOST_PROCESSES = 1024
_RESERVE_BYTES = 2**28
_TIDYING_S = 5.0
_MEMORY_HINT = "\nIf it needs that much, raise environment.memory or lower rollout.max_concurrent."


def sendable(value: object, finder: Callable[[], Any] | None = None) -> SerializedCode:
    try:
        return SerializedCode.of(value, finder)
    except Exception as error:
        raise InputError(
            f"environment: this cannot be sent to a generator: {error}. Name it as "
            "file.py:name, or create its clients and locks when it is called."
        ) from None


def send_by_value(tokenizer: Any) -> None:
    """Let a tokenizer travel that is a model's own code, which no other process can import."""
    if (module := type(tokenizer).__module__).startswith("transformers_modules."):
        cloudpickle.register_pickle_by_value(sys.modules[module])


def as_failure(result: Any) -> Any:
    """Turn an error that an `EpisodeHost` has returned into a Failure, or raise the run's own."""
    if isinstance(result, HybridRLError):
        raise result
    if isinstance(result, MemoryError):
        return Failure("memory", "was refused memory", str(result).rstrip())
    if isinstance(result, EpisodeError):
        cause, _, stack = str(result).partition(":\n")
        return Failure("error", cause.removesuffix("."), stack)
    return result


def record_failure(episode: Episode, name: str, failure: Failure, timeout_hint: str) -> None:
    """Fail the episode, with what to do about it. Its first failure gives its status."""
    hint = {"timeout": timeout_hint, "memory": _MEMORY_HINT}.get(failure.status, "")
    said = redacted(f"{name} {failure}{hint}")
    episode.problems.append(said)
    episode.failure = episode.failure or (failure.status, said)


class EpisodePool:
    """A generator's processes for the user's code, one for each episode under way."""

    def __init__(self, load: Callable[[], Handler], limits: ProcessLimits) -> None:
        self.supervisor = Supervisor(load, limits)
        self._most_kept_bytes = limits.memory_bytes // 4
        self._idle: list[UserProcess] = []
        self._first_bytes: dict[UserProcess, int] = {}
        """What each process held before its first episode."""
        self._count = 0
        self._released = asyncio.Event()
        # A few at a time, so that the memory of those that load shows before more start.
        self._taking = asyncio.Semaphore(min(8, len(os.sched_getaffinity(0))))

    async def load(self) -> None:
        """Load the user's code now, so that a fault in it is found before the first episode."""
        try:
            await self.release(await self.take(0), healthy=True)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self.supervisor.close()
        await asyncio.sleep(0)  # The connections close in the loop's next round.

    async def take(self, seed: int) -> UserProcess:
        """Wait for a process, and begin an episode in it. The wait counts against no time limit."""
        name = "Loading the environment"
        async with self._taking:
            while True:
                process = await self._free_process()
                failure = await process.call(name, "begin", seed, timeout_s=LOAD_TIMEOUT_S)
                if failure is None:
                    self._first_bytes.setdefault(process, process.held_bytes)
                    process.forgive_memory()
                    return process
                was_idle = process in self._first_bytes
                self._discard(process)
                if not was_idle:
                    raise RunError(f"{name} {failure}")

    async def release(self, process: UserProcess, healthy: bool) -> None:
        """Keep the process for a later episode, unless this one has left something behind."""
        name = "The environment's clean-up"
        if (
            healthy
            and await process.call(name, "end", timeout_s=_TIDYING_S) is True
            and process.held_bytes - self._first_bytes[process] < self._most_kept_bytes
        ):
            self._idle.append(process)
            self._released.set()
        else:
            self._discard(process)

    async def _free_process(self) -> UserProcess:
        while not self._idle:
            self._released.clear()
            if not self._count or (self._count < MOST_PROCESSES and spare_bytes() > _RESERVE_BYTES):
                self._count += 1
                try:
                    return await self.supervisor.start_process()
                except NoProcessError:
                    self._count -= 1
                    if not self._count:
                        raise
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._released.wait(), 1)
        return self._idle.pop()

    def _discard(self, process: UserProcess) -> None:
        process.end()
        self._first_bytes.pop(process, None)
        self._count -= 1
        self._released.set()
