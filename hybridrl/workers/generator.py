"""The generator: one engine replica, and the episodes that it samples.

Three threads take part. The worker's own answers the driver. An event loop runs one coroutine for
each episode, so a slow environment delays only itself. The engine samples by itself.
"""

import asyncio
import contextlib
import os
import queue
import threading
import time
import traceback
from collections.abc import Coroutine, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

from hybridrl.backends import selection
from hybridrl.backends.engine import Engine, EngineSettings, Request, StopStrings
from hybridrl.backends.hf.tokenizer import load_tokenizer
from hybridrl.backends.weight_sync.protocol import Endpoint, WeightStream
from hybridrl.cluster import object_store
from hybridrl.cluster.group import Pending, WorkerGroup
from hybridrl.cluster.object_store import Handle
from hybridrl.cluster.worker import Worker
from hybridrl.core.episode import Episode
from hybridrl.core.images import as_inputs
from hybridrl.core.processes import working_frame
from hybridrl.core.prompt import Prompt
from hybridrl.core.routes import add_routes, routed_tokens
from hybridrl.core.sampling import Ending, Generate, Turn, decode_turn, seed_of
from hybridrl.workers.stall import Stall

T = TypeVar("T")

# How long first turns wait for each other: if the engine has other work; if it has none, for each
# next one; and then for all of them, since each environment may need a new process.
_FIRST_TURNS_S, _NEXT_FIRST_TURN_S, _ALL_FIRST_TURNS_S = 0.05, 0.5, 3.0
_CLOSING_S = 10


class Agent(Protocol):
    """Plays a multi-turn episode, and calls `generate` for each of the model's turns."""

    @property
    def longest_wait_s(self) -> float: ...

    async def start(self, debug: bool, /) -> None: ...

    async def close(self) -> None: ...

    def describe_calls(self) -> str: ...

    async def run(
        self, prompt: Prompt, episode: Episode, generate: Generate, limit: int, seed: int, /
    ) -> None: ...


class RunnerStatus(NamedTuple):
    finished: list[tuple[str, Episode]]
    waiting: int
    """Episodes that are with their environment, and take no room in the engine."""
    busy_s: float


class GeneratorReport(NamedTuple):
    """A `RunnerStatus` as the driver gets it."""

    headers: list[tuple[str, Episode]]
    episodes: Handle | None
    """The whole episodes, by the request's id."""
    waiting: int
    busy_s: float


class EpisodeRunner:
    """Samples whole episodes on an event loop: through many turns, and through weight syncs."""

    def __init__(self, engine: Engine, settings: EngineSettings, agent: Agent | None) -> None:
        self._engine, self._settings, self._agent = engine, settings, agent
        self.running = asyncio.Event()
        """While it is clear, turns stay out of the engine. Environments go on."""
        self.finished: queue.SimpleQueue[tuple[str, asyncio.Task[Episode]]] = queue.SimpleQueue()
        self.waiting = self.turns = 0
        self._playing: dict[asyncio.Task[Episode], str] = {}

    async def start(self, tasks: Sequence[tuple[Request, Prompt]]) -> None:
        """Start episodes, and send their first turns to the engine together and in order.

        Only then is a group's prompt computed once for all of its samples.
        """
        is_busy = len(self._playing) > self.waiting
        ready, gates = asyncio.Semaphore(0), [asyncio.Event() for _ in tasks]
        for (request, prompt), gate in zip(tasks, gates, strict=True):
            playing = asyncio.create_task(self._play(request, prompt, ready, gate))
            playing.add_done_callback(self._finish)
            self._playing[playing] = request.id
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_TURNS_S if is_busy else _ALL_FIRST_TURNS_S):
                for _ in tasks:
                    async with asyncio.timeout(_NEXT_FIRST_TURN_S):
                        await ready.acquire()
        for gate in gates:
            gate.set()

    async def probe(self, requests: Sequence[Request]) -> list[Episode]:
        """Sample one turn for each request, with no environment and even if `running` is clear."""
        episodes = [Episode.of(request.tokens) for request in requests]
        completions = await asyncio.gather(*map(self._engine.generate, requests))
        for episode, each in zip(episodes, completions, strict=True):
            episode.add_sampled(each.tokens, each.logprobs, each.version, None, **each.arrays)
            add_routes(episode, each.routes)
        return episodes

    async def cancel(self) -> None:
        """Cancel all that runs on the loop, so that each environment still in play is closed."""
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _finish(self, played: asyncio.Task[Episode]) -> None:
        if not played.cancelled():
            played.exception()  # `advance` raises the first one, so asyncio need not log the rest.
        self.finished.put((self._playing.pop(played), played))

    async def _play(
        self, request: Request, prompt: Prompt, ready: asyncio.Semaphore, gate: asyncio.Event
    ) -> Episode:
        episode = Episode.of(request.tokens, model_inputs=as_inputs(request.images))
        open_turns = 0

        async def generate(limit: int, turn: Turn | None = None) -> Ending:
            self.turns += 1
            if not gate.is_set():
                ready.release()
                await gate.wait()
            if not turn:
                return await self._sample_turn(request, episode, limit)
            stops = request.stop_strings + turn.stop_strings
            own = replace(request, seed=turn.seed, stop_strings=stops)
            return await self._sample_turn(own, turn.episode, limit)

        async def generate_for_agent(limit: int, turn: Turn | None = None) -> Ending:
            nonlocal open_turns
            self.waiting -= not open_turns
            open_turns += 1
            try:
                return await generate(limit, turn)
            finally:
                open_turns -= 1
                self.waiting += not open_turns

        limit = request.max_new_tokens
        if not self._agent:
            episode.finish_reason = await generate(limit)
            return episode
        self.waiting += 1
        try:
            await self._agent.run(prompt, episode, generate_for_agent, limit, request.seed)
        finally:
            self.waiting -= 1
        return episode

    async def _sample_turn(self, request: Request, episode: Episode, limit: int) -> Ending:
        """Append at most `limit` sampled tokens. After a pause, go on with the newer weights."""
        start, stops = episode.length, StopStrings(request, self._settings)
        while True:
            await self.running.wait()
            context, seed = episode.tokens.tolist(), request.seed
            if len(context) > len(request.tokens):  # No seed is used for two runs of tokens.
                seed = seed_of(seed, len(context))
            earlier = context[start:]
            rest = replace(request, tokens=context, max_new_tokens=limit - len(earlier), seed=seed)
            rest = replace(rest, images=episode.images)
            if request.routes_from is not None:  # Earlier tokens keep the experts that they had.
                rest = replace(rest, routes_from=routed_tokens(episode))
            sampled = await self._engine.generate(rest)
            count, ending = len(sampled.tokens), sampled.finish_reason
            # To the engine `earlier` was prompt, so it misses a stop string that begins there.
            for n in range(1, min(count, stops.reach) + 1) if earlier else ():
                if stops.end(earlier + sampled.tokens[:n]):
                    count, ending = n, "stop"
                    break
            tokens, logprobs = sampled.tokens[:count], sampled.logprobs[:count]
            arrays = {name: each[:count] for name, each in sampled.arrays.items()}
            episode.add_sampled(tokens, logprobs, sampled.version, None, **arrays)
            add_routes(episode, sampled.routes)
            if ending != "abort":
                return ending


class GeneratorWorker(Worker):
    def __init__(
        self,
        engine: str,
        settings: EngineSettings,
        stop_strings: tuple[str, ...],
        agent: Agent | None,
        call_s: float,
        timeout_s: float | None,
        tokenizer_folder: str | None = None,
    ) -> None:
        """Start the engine, and put it to sleep.

        `stop_strings` are added to every request's own. `advance` returns after about `call_s`.
        `timeout_s` bounds a wait with no progress, and is None under `cluster.debug`.
        `advance_and_store` decodes with the tokenizer in `tokenizer_folder`.
        """
        self._stop_tokens = settings.stop_tokens
        if tokenizer_folder:
            self._tokenizer = load_tokenizer(tokenizer_folder, settings.source.trust_remote_code)
        self._engine = selection.start_engine(engine, settings)
        self._replica_devices, self._stop_strings = settings.tensor_parallel, stop_strings
        self._agent, self._call_s = agent, call_s
        self._runner = EpisodeRunner(self._engine, settings, agent)
        self._stall = Stall(timeout_s, agent.longest_wait_s if agent else 0, self.describe_wait)
        self._unfinished, self._progress, self._busy_s = 0, 0, 0.0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="episodes", daemon=True)
        self._thread.start()
        try:
            if agent:
                self._submit(agent.start(timeout_s is None)).result()
            self._engine.sleep()
        except Exception:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._engine.close()
            raise

    def advance(self, tasks: Sequence[tuple[Request, Prompt]]) -> RunnerStatus:
        """Start `tasks`, let interrupted episodes go on, and report those that end in a while."""
        start, was_idle = time.monotonic(), not self._unfinished
        self._unfinished += len(tasks)
        self._loop.call_soon_threadsafe(self._runner.running.set)
        if tasks:
            tasks = [(self._with_stop_strings(request), prompt) for request, prompt in tasks]
            futures.wait([self._submit(self._runner.start(tasks))], _ALL_FIRST_TURNS_S)
        self._engine.resume()  # A step that hangs blocks this, and the driver's watchdog names it.
        finished, end = [], time.monotonic() + self._call_s
        with contextlib.suppress(queue.Empty):
            while self._unfinished:
                key, played = self._runner.finished.get(timeout=max(0, end - time.monotonic()))
                self._unfinished -= 1
                finished.append((key, played.result()))
        progress, busy_s = self._engine.progress + self._runner.turns, self._engine.busy_s
        moved = was_idle or bool(finished) or progress > self._progress
        self._stall.note(moved, time.monotonic() - start)
        status = RunnerStatus(finished, self._runner.waiting, busy_s - self._busy_s)
        self._progress, self._busy_s = progress, busy_s
        return status

    def advance_and_store(self, tasks: Sequence[tuple[Request, Prompt]]) -> GeneratorReport:
        """Call `advance`, decode what has ended, and leave it in the object store."""
        finished, waiting, busy_s = self.advance(tasks)
        for _, episode in finished:
            # Of several turns the last is judged, which its environment has decoded.
            if not any(each["role"] == "assistant" for each in episode.turns):
                tokens = episode.tokens[episode.loss_mask.argmax() :].tolist()
                episode.response = decode_turn(self._tokenizer, tokens, self._stop_tokens)
        stored = object_store.put(dict(finished)) if finished else None
        return GeneratorReport([(k, x.header()) for k, x in finished], stored, waiting, busy_s)

    def probe(self, requests: Sequence[Request]) -> list[Episode]:
        """Sample `requests` at once, ahead of the episodes, to compare engine and trainer."""
        self._hold_episodes()
        self._engine.pause()
        sampled = self._submit(self._runner.probe(list(map(self._with_stop_strings, requests))))
        while True:
            self._engine.resume()
            if futures.wait([sampled], self._call_s).done:
                return sampled.result()

    def wake_weights(self) -> int:
        """Interrupt generation. Return the process's id, by which a sender can tell it lives."""
        self._hold_episodes()
        self._engine.wake_weights()
        return os.getpid()

    def update_weights(self, endpoints: Sequence[Endpoint], version: int) -> None:
        first = self.rank * self._replica_devices
        own = endpoints[first : first + self._replica_devices]
        self._engine.update_weights(WeightStream(own), version)

    def clear_cache(self) -> None:
        self._hold_episodes()
        self._engine.clear_cache()

    def wake_cache(self) -> None:
        self._engine.wake_cache()

    def sleep(self) -> None:
        self._hold_episodes()
        self._engine.sleep()

    def close(self) -> None:
        for work in (self._runner.cancel, *([self._agent.close] if self._agent else [])):
            with contextlib.suppress(TimeoutError):
                self._submit(work()).result(_CLOSING_S)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._engine.close()

    def describe_wait(self) -> str:
        """Say what the unfinished episodes wait for, with the stacks."""
        decoding = self._unfinished - self._runner.waiting
        said = f"The engine has {decoding} of {self._unfinished} unfinished episodes."
        if not self._agent:
            return said
        if calls := self._agent.describe_calls():
            return f"{said} {calls}"
        frames = "".join(traceback.format_stack(working_frame(self._thread), 8)).rstrip()
        return f"{said} The loop that plays them is at:\n{frames}"

    def _hold_episodes(self) -> None:
        self._loop.call_soon_threadsafe(self._runner.running.clear)

    def _with_stop_strings(self, request: Request) -> Request:
        return replace(request, stop_strings=self._stop_strings + request.stop_strings)

    def _submit(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run_loop(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_forever()


class GeneratorGroup(WorkerGroup[GeneratorWorker]):
    def advance(
        self, rank: int, tasks: Sequence[tuple[Request, Prompt]]
    ) -> Pending[GeneratorReport]:
        return self.call(rank, GeneratorWorker.advance_and_store, tasks)
