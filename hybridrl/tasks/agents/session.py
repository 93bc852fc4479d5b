"""One episode's calls of the model: their limits, their sampling, and the time between them."""

import asyncio
import hashlib
import time
from collections import Counter
from dataclasses import dataclass, field

from hybridrl.core.episode import Episode
from hybridrl.core.redaction import redacted
from hybridrl.core.sampling import Ending, Generate, Turn, seed_of
from hybridrl.tasks.agents.calls import Call, Refusal, Reply
from hybridrl.tasks.agents.history import CallHistory, CallPrompt


@dataclass(frozen=True)
class CallLimits:
    context_tokens: int
    new_tokens: int
    """For each call."""
    calls: int


@dataclass(eq=False)
class OpenCall:
    """A call that has been accepted. It becomes part of the episode only when it is delivered."""

    prompt: CallPrompt | None
    turns: list[Turn]
    sampling: asyncio.Future[list[Ending]]
    has_own_limit: bool
    """Whether the call's `max_tokens` is below what the recipe would allow."""
    replies: list[Reply] = field(default_factory=list)


class AgentSession:
    def __init__(
        self,
        history: CallHistory,
        episode: Episode,
        generate: Generate,
        limits: CallLimits,
        seed: int,
    ) -> None:
        self._history, self._episode, self._generate = history, episode, generate
        self._limits, self._seed = limits, seed
        self._samples: Counter[bytes] = Counter()
        """How many each prompt has had, so that a seed does not depend on the order of calls."""
        self._open: set[asyncio.Future[list[Ending]]] = set()
        self._active_at = time.monotonic()
        self.ignored: set[str] = set()
        self.has_tools = self._is_closed = False
        self.first_call: asyncio.Future[None] = asyncio.Future()
        self.engine_failure: asyncio.Future[BaseException] = asyncio.Future()

    @property
    def idle_s(self) -> float:
        """How long the agent has had no call open."""
        return 0 if self._open else time.monotonic() - self._active_at

    def start_clock(self) -> None:
        self._active_at = time.monotonic()

    def count_tokens(self, call: Call) -> int:
        return self._history.prompt_of(call).length

    def begin(self, call: Call) -> OpenCall:
        """Start sampling, or raise Refusal."""
        limits = self._limits
        self._refuse_if_closed()
        if not self.first_call.done():
            self.first_call.set_result(None)
        if self._samples.total() + call.samples > limits.calls:
            self._episode.finish_reason = "length"
            said = f"This episode has used its environment.max_calls={limits.calls}."
            raise Refusal(said, code="too_many_calls")
        prompt = self._history.prompt_of(call)
        if (room := limits.context_tokens - prompt.length) < 1:
            self._episode.finish_reason = "length"
            raise Refusal(
                f"{prompt.length} tokens > {limits.context_tokens - 1} maximum. This model's "
                f"maximum context length is {limits.context_tokens} tokens. Shorten the messages, "
                "or raise environment.context_tokens.",
                code="context_length_exceeded",
                param="messages",
            )
        self.ignored.update(call.ignored)
        self.has_tools |= bool(call.tools)
        allowed = min(room, limits.new_tokens)
        limit = min(allowed, call.max_tokens or allowed)
        digest = hashlib.sha256(prompt.keyed_tokens.data)
        key, stop, turns = digest.digest(), tuple(filter(None, call.stop)), []
        for _ in range(call.samples):
            self._samples[key] += 1
            seed = seed_of(self._seed, key, self._samples[key])
            turns.append(Turn(prompt.as_episode(), seed, stop))
        sampling = asyncio.gather(*(self._generate(limit, turn) for turn in turns))
        sampling.add_done_callback(self._note_end)
        self._open.add(sampling)
        return OpenCall(prompt, turns, sampling, limit < allowed)

    def deliver(self, call: OpenCall) -> list[Reply]:
        """Return a sampled call's replies. The first time, add them to the episode."""
        self._refuse_if_closed()
        if call.prompt:
            for turn, ending in zip(call.turns, call.sampling.result(), strict=True):
                call.replies.append(self._history.add(call.prompt, turn, ending))
                is_cut = ending == "length" and not call.has_own_limit
                self._episode.finish_reason = "length" if is_cut else "stop"
            call.prompt, call.turns = None, []  # Each holds a copy of the whole context.
        return call.replies

    def note_refusal(self, refusal: Refusal) -> None:
        self._episode.refused_calls += 1
        if self._episode.refused_calls <= 8:
            said = f"An agent's call got {refusal.status}: {refusal}"
            self._episode.problems.append(redacted(said))

    async def close(self) -> None:
        """Give up the calls that the agent has not waited for, and take no more."""
        self._is_closed = True
        for sampling in (unfinished := list(self._open)):
            sampling.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise ConnectionAbortedError("The episode has ended.")

    def _note_end(self, sampling: asyncio.Future[list[Ending]]) -> None:
        self._open.discard(sampling)
        self._active_at = time.monotonic()
        error = None if sampling.cancelled() else sampling.exception()
        if isinstance(error, Exception) and not self.engine_failure.done():
            self.engine_failure.set_result(error)
