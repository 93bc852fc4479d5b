"""The protocol of a generation engine, and the thread that makes a stepped library follow it."""

import asyncio
import contextlib
import functools
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
import torch

from hybridrl.backends.hf.experts import mixtures_of
from hybridrl.backends.hf.meta_model import ModelSource, build_meta_model
from hybridrl.backends.weight_sync.protocol import WeightStream
from hybridrl.core.errors import InputError, RunError
from hybridrl.core.images import ImageSpan
from hybridrl.core.processes import waiting_for
from hybridrl.core.sampling import SamplingParams

T = TypeVar("T")

_CLOSING_S = 30


@dataclass(frozen=True)
class EngineSettings:
    source: ModelSource
    device: torch.device
    dtype: torch.dtype
    max_tokens: int
    """The longest prompt and response together."""
    stop_tokens: tuple[int, ...] = ()
    tokenizer_folder: str | None = None
    """Needed only if requests have stop strings."""
    tensor_parallel: int = 1
    kv_cache_bytes: int = 2**28
    max_sequences: int = 256
    batched_tokens: int | None = None
    """The most tokens in one forward pass, if there is memory for more than the engine's least."""
    share_prompts: bool = True
    record_routes: bool = False
    """Whether a mixture of experts reports the experts that it chose."""
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    """The user's further arguments for the engine's library."""

    @property
    def never_sampled(self) -> tuple[int, ...]:
        return self.source.vision.never_sampled if self.source.vision else ()


@dataclass(frozen=True)
class Request:
    id: str
    tokens: Sequence[int]
    max_new_tokens: int
    seed: int
    sampling: SamplingParams = SamplingParams()  # noqa: RUF009 (it is immutable)
    stop_strings: tuple[str, ...] = ()
    routes_from: int | None = 0
    """The place of the first token whose experts are wanted, or None if none's are."""
    images: Sequence[ImageSpan] = ()


@dataclass(frozen=True)
class Completion:
    id: str
    tokens: list[int]
    """Ends with the stop token, or with the token that completed a stop string."""
    logprobs: list[float]
    """Under the distribution that was drawn from: after temperature, top-k and top-p."""
    finish_reason: Literal["stop", "length", "abort"]
    version: int = 0
    """The version of the weights that sampled it."""
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Further fields for the episode, in which entry i describes token i."""
    routes: np.ndarray | None = None
    """[tokens, layers with a router, k]: the experts of each token from the request's
    `routes_from` on, but for the last, which was never read. None if they were not recorded."""


class Engine(Protocol):
    """Samples by itself while it has requests. It starts awake, with meaningless weights.

    One event loop awaits `generate`. The other methods block, and need no help from that loop, so
    a stuck loop cannot keep the engine on the trainer's device. A colocated step is `wake_weights`,
    `update_weights`, `wake_cache`, `resume` and `sleep`.
    """

    progress: int
    """Grows while tokens are being sampled, so that a stalled engine can be told."""
    busy_s: float
    """The time spent sampling since the start."""

    async def generate(self, request: Request) -> Completion:
        """Sample a response. Requests made in one turn of the loop share a common prompt's work."""

    def pause(self) -> None:
        """End every open request with "abort" and its tokens so far. Hold new ones back."""

    def resume(self) -> None:
        """Go on sampling. Wait for the engine to answer, and raise its error if it has failed."""

    def sleep(self) -> None:
        """Pause, and give up the memory of the weights and the KV cache."""

    def wake_weights(self) -> None:
        """Pause, and claim the weights' memory again if the engine sleeps."""

    def update_weights(self, weights: WeightStream, version: int) -> None:
        """Pause, load new weights, and forget all that was computed with the old ones.

        Raises WeightUpdateError unless every tensor sent was used and every parameter written.
        """

    def clear_cache(self) -> None:
        """Pause, and forget the cached prefixes, so that earlier requests change no later one."""

    def wake_cache(self) -> None:
        """Claim the KV cache's memory again if the engine sleeps."""

    def close(self) -> None: ...


class Stepper(Protocol):
    """A library that samples only when it is called. `ThreadedEngine` makes an `Engine` of it."""

    def add(self, requests: Sequence[Request]) -> None: ...

    def step(self) -> list[Completion]:
        """Sample about one more token of the open requests, and return those that have ended."""

    def abort(self) -> list[Completion]:
        """End every open request. Return what they have sampled, which may leave some out."""

    def sleep(self) -> None: ...

    def wake_weights(self) -> None: ...

    def update_weights(self, weights: WeightStream) -> None: ...

    def clear_cache(self) -> None: ...

    def wake_cache(self) -> None: ...

    def close(self) -> None: ...


_Awaited = tuple[Request, asyncio.Future[Completion]]


class ThreadedEngine:
    """Builds a stepper in a thread of its own, and steps it there between other calls.

    No other thread touches the stepper, since CUDA's current stream, OpenMP's threads and the
    lifetime of vLLM's workers are all bound to the thread that built it.
    """

    def __init__(
        self, build: Callable[[EngineSettings], Stepper], settings: EngineSettings
    ) -> None:
        self.progress, self.busy_s, self._settings = 0, 0.0, settings
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._arrived: list[_Awaited] = []
        """Belongs to the event loop. The rest belongs to the engine's thread."""
        self._held: list[_Awaited] = []
        self._open: dict[str, _Awaited] = {}
        self._keys = map(str, itertools.count())  # Callers' ids need not be unique.
        self._paused = self._asleep = False
        self._version = self._steps_left = 0
        self._failure: Exception | None = None
        self._thread = threading.Thread(
            target=self._run_engine, args=(torch.get_num_threads(),), name="engine", daemon=True
        )
        self._thread.start()
        try:
            self.stepper = self.call(build, settings)
        except BaseException:
            self._calls.put(None)
            raise

    async def generate(self, request: Request) -> Completion:
        if len(request.tokens) + request.max_new_tokens > self._settings.max_tokens:
            raise InputError(
                f"A prompt of {len(request.tokens)} tokens and {request.max_new_tokens} new ones "
                f"are more than the {self._settings.max_tokens} that the engine has room for. "
                "Use a shorter prompt."
            )
        if request.stop_strings and not self._settings.tokenizer_folder:
            raise ValueError("Stop strings need an engine that was started with a tokenizer.")
        loop = asyncio.get_running_loop()
        if not self._arrived:
            loop.call_soon(self._hand_over)
        self._arrived.append((request, done := loop.create_future()))
        return await done

    def pause(self) -> None:
        self.call(self._pause)

    def resume(self) -> None:
        self.call(self._resume)

    def sleep(self) -> None:
        self.pause()
        self._asleep = True
        self.call(self.stepper.sleep)

    def wake_weights(self) -> None:
        self.pause()
        self.call(self.stepper.wake_weights)

    def update_weights(self, weights: WeightStream, version: int) -> None:
        self.pause()
        self.call(self.stepper.update_weights, weights)
        self._version = version

    def clear_cache(self) -> None:
        self.pause()
        self.call(self.stepper.clear_cache)

    def wake_cache(self) -> None:
        self.call(self.stepper.wake_cache)
        self._asleep = False

    def close(self) -> None:
        closed = self._submit(self.stepper.close)
        self._calls.put(None)
        self._thread.join(_CLOSING_S)
        if closed.done():
            closed.result()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run a function in the engine's thread, between two steps, and wait for it."""
        with waiting_for(self._thread):
            return self._submit(function, *args).result()

    def _submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        done: Future[T] = Future()

        def run() -> None:
            try:
                done.set_result(function(*args))
            except BaseException as error:  # Even a SystemExit, or the caller would wait for ever.
                done.set_exception(error)

        self._calls.put(run)
        return done

    def _hand_over(self) -> None:
        arrived, self._arrived = self._arrived, []
        self._calls.put(lambda: self._held.extend(arrived))

    def _run_engine(self, threads: int) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        while True:
            if self._calls.empty() and not self._paused and (self._held or self._open):
                self._step()
            elif call := self._calls.get():
                call()
            else:
                return

    def _step(self) -> None:
        start, held, self._held = time.monotonic(), self._held, []
        added = dict(zip(itertools.islice(self._keys, len(held)), held, strict=True))
        self._open |= added
        try:
            if self._failure:
                raise self._failure
            if added:
                self.stepper.add([replace(each, id=key) for key, (each, _) in added.items()])
                # Steps beyond one for each token are no progress, even if they return.
                ends = (len(each.tokens) + each.max_new_tokens for each, _ in self._open.values())
                self._steps_left = sum(ends)
            ended = self.stepper.step()
            # A sampler draws some token from NaN, and no trainer checks an evaluation's tokens.
            if any(math.isnan(sum(each.logprobs)) for each in ended):
                raise RunError(
                    "The engine's logits are NaN or infinite, so its responses mean nothing. "
                    "Lower train.lr, or use a model.dtype with a wider range than float16."
                )
            self.busy_s += time.monotonic() - start
            self.progress += self._steps_left > 0
            self._steps_left -= 1
            self._complete(ended)
        except Exception as error:
            failed, self._open, self._failure = self._open, {}, error
            _resolve([(done, error) for _, done in failed.values()])

    def _complete(self, completions: Sequence[Completion]) -> None:
        results = []
        for each in completions:
            request, done = self._open.pop(each.id)
            results.append((done, replace(each, id=request.id, version=self._version)))
        _resolve(results)

    def _pause(self) -> None:
        if not self._paused:
            self._paused = True
            partial = {each.id: each for each in self.stepper.abort()}
            # In the order of arrival, so that a prompt's samples come back as neighbours.
            self._complete([partial.get(x) or Completion(x, [], [], "abort") for x in self._open])

    def _resume(self) -> None:
        if self._failure:
            raise self._failure
        if self._asleep:
            raise RuntimeError("A sleeping engine cannot resume: the trainer has its memory.")
        self._paused = False


def _resolve(results: Sequence[tuple[asyncio.Future[Completion], Completion | Exception]]) -> None:
    """Give futures their results or errors from another thread, all in one turn of their loop."""

    def resolve() -> None:
        for done, result in (each for each in results if not each[0].cancelled()):
            if isinstance(result, Exception):
                done.set_exception(result)
            else:
                done.set_result(result)

    if results:
        with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody waits.
            results[0][0].get_loop().call_soon_threadsafe(resolve)


def routed_layers(source: ModelSource) -> list[int]:
    """List the numbers of the layers that have a router."""
    with torch.device("meta"):
        return list(mixtures_of(build_meta_model(source, torch.float32)))


class StopStrings:
    """Tells whether a response has just completed one of a request's stop strings."""

    def __init__(self, request: Request, settings: EngineSettings) -> None:
        self._strings, self._settings = request.stop_strings, settings
        self.reach = max((len(each.encode()) for each in self._strings), default=0)
        """The most tokens that one can span, since a token is at least one byte."""

    def end(self, tokens: Sequence[int]) -> bool:
        if not self._strings:
            return False
        folder, source = self._settings.tokenizer_folder, self._settings.source
        tail = _tokenizer(folder, source.trust_remote_code).decode(tokens[-self.reach - 1 :])
        return any(each in tail for each in self._strings)


@functools.lru_cache(maxsize=1)
def _tokenizer(folder: str, trust_remote_code: bool) -> Any:
    from hybridrl.backends.hf.tokenizer import load_tokenizer

    return load_tokenizer(folder, trust_remote_code)
