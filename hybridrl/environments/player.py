"""The loop of one trajectory: the model's turn, then the tools' or the environment's."""

import asyncio
import contextlib
import copy
import inspect
import math
import numbers
import pickle
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import cloudpickle

from hybridrl import plugins
from hybridrl.config.data import DataSettings
from hybridrl.config.environment import EnvironmentSettings
from hybridrl.data.messages import Message
from hybridrl.environments import built_in
from hybridrl.environments.calling import call
from hybridrl.environments.chat import Chat
from hybridrl.environments.environment import Environment, Feedback
from hybridrl.environments.formats import Call
from hybridrl.environments.tools import Tool, results_of, tools_of
from hybridrl.errors import InputError, RunError
from hybridrl.prompt import Prompt
from hybridrl.sampling import seed_of
from hybridrl.sandbox import SandboxError, run_python
from hybridrl.transcript import Generate, Transcript


class _TooSlow(Exception):
    """A call of the environment's class passed its time limit."""


class Player:
    """Made in the driver, where it refuses what cannot work, and sent to every generator."""

    def __init__(
        self,
        settings: EnvironmentSettings,
        data: DataSettings,
        tokenizer: Any,
        stop_tokens: Collection[int],
    ) -> None:
        self._settings = settings
        self._kind, self._tools = code_of(settings)
        self.chat = Chat(tokenizer, data, [x.schema for x in self._tools.values()], stop_tokens)
        if (module := type(tokenizer).__module__).startswith("transformers_modules."):
            # A model's own code, which another process cannot import by that name.
            cloudpickle.register_pickle_by_value(sys.modules[module])
        try:
            cloudpickle.dumps(settings)
        except Exception as error:
            raise InputError(
                f"environment: this cannot be sent to a generator: {error}. Name it as "
                "file.py:name, or create its clients and locks when it is called."
            ) from None
        if any(tool.function is built_in.python for tool in self._tools.values()):
            try:
                run_python("")
            except SandboxError as error:
                raise InputError(
                    f"environment.tools: python cannot run here. {error}. It needs Linux 5.13 or "
                    "later with Landlock and seccomp, on x86-64 or AArch64."
                ) from None

    def __getstate__(self) -> tuple[EnvironmentSettings, Chat, bytes | None]:
        """Code travels by value. What holds a lock or a client is loaded from its file again."""
        with contextlib.suppress(Exception):
            return self._settings, self.chat, cloudpickle.dumps((self._kind, self._tools))
        return self._settings, self.chat, None

    def __setstate__(self, state: tuple[EnvironmentSettings, Chat, bytes | None]) -> None:
        self._settings, self.chat, packed = state
        code = None
        with contextlib.suppress(ImportError, AttributeError):
            code = pickle.loads(packed) if packed else None
        self._kind, self._tools = code or code_of(self._settings)

    async def play(
        self,
        prompt: Prompt,
        transcript: Transcript,
        generate: Generate,
        max_new_tokens: int,
        seed: int,
    ) -> None:
        # Copies, since the group's other trajectories share them.
        row = copy.deepcopy({**prompt.columns, "prompt": prompt.messages, "answer": prompt.answer})
        args = copy.deepcopy(self._settings.args)
        environment, start = Environment(), len(transcript.tokens)
        try:
            with _noting_timeouts(transcript):
                if self._settings.name:
                    environment = await self._ask(self._kind, **args)
                # Not the sampler's, whose draws it would foretell. NumPy takes at most 32 bits.
                own_seed = seed_of(seed, "environment") % 2**32
                if await self._ask(environment.reset, row, own_seed) is not None:
                    raise RunError(
                        f"{self._kind.__name__}.reset must return None. The row's prompt is the "
                        "first thing that the model reads, so put the opening there."
                    )
                await self._turns(environment, prompt, transcript, generate, start + max_new_tokens)
        finally:
            with _noting_timeouts(transcript):
                await self._ask(environment.close)
        if len(transcript.tokens) == start:  # Even an unscored response has a sampled token.
            await generate(1)

    async def _turns(
        self,
        environment: Environment,
        prompt: Prompt,
        transcript: Transcript,
        generate: Generate,
        end: int,
    ) -> None:
        settings = self._settings
        for turn in range(1, settings.max_turns + 1):
            start = len(transcript.tokens)
            stopped = await generate(end - start) == "stop"
            transcript.response = text = self.chat.text_of(transcript.tokens[start:])
            transcript.turns.append({"role": "assistant", "content": text})
            may_go_on = stopped and turn < settings.max_turns
            calls = self.chat.calls_in(text, prompt.opens_reasoning)
            if calls and may_go_on:
                results = await results_of(calls, self._tools, environment, settings.timeout_s)
                if self._show(results, calls, transcript, end):
                    continue
            feedback = _checked(await self._ask(environment.step, text), self._kind)
            if settings.name:
                transcript.turn_rewards[len(transcript.tokens) - 1] = float(feedback.reward)
            done = feedback.observation is None
            said = [{"role": "user", "content": feedback.observation}]
            if done or calls or not (may_go_on and self._show(said, [], transcript, end)):
                transcript.finish_reason = "stop" if stopped and done and not calls else "length"
                return

    def _show(
        self, messages: list[Message], calls: Sequence[Call], transcript: Transcript, end: int
    ) -> bool:
        """Appends the messages, unless they would leave the model no room to answer."""
        most = self._settings.max_observation_tokens
        messages = [x | {"content": self.chat.bounded(x["content"], most)} for x in messages]
        tokens = self.chat.between_turns(transcript.tokens[-1], messages, calls)
        if len(transcript.tokens) + len(tokens) >= end:
            return False
        transcript.add_observed(tokens)
        transcript.turns += messages
        return True

    async def _ask(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(method, "__qualname__", method)
        clock = asyncio.timeout(self._settings.timeout_s)
        try:
            async with clock:
                return await call(method, *args, **kwargs)
        except Exception as error:
            if clock.expired():
                raise _TooSlow(
                    f"The environment's {name} took more than environment.timeout_s="
                    f"{self._settings.timeout_s:g}. Raise that, or give it a time limit of its own."
                ) from None
            raise RunError(f"The environment's {name} raised:\n{traceback.format_exc()}") from error


@contextlib.contextmanager
def _noting_timeouts(transcript: Transcript) -> Iterator[None]:
    try:
        yield
    except _TooSlow as error:
        transcript.timeout = transcript.timeout or str(error)


def code_of(settings: EnvironmentSettings) -> tuple[type[Environment], dict[str, Tool]]:
    named = settings.name or Environment
    kind = plugins.resolve(named, "environment.name") if isinstance(named, str) else named
    if not (isinstance(kind, type) and issubclass(kind, Environment)):
        raise InputError(f"environment.name: {named} must be a subclass of hybridrl.Environment.")
    try:
        inspect.signature(kind).bind(**settings.args)
    except TypeError as error:
        raise InputError(f"environment.args do not suit {kind.__name__}: {error}.") from None
    return kind, tools_of(settings.tools, kind)


def _checked(feedback: Any, kind: type) -> Feedback:
    if not (
        isinstance(feedback, Feedback)
        and isinstance(feedback.observation, str | None)
        and isinstance(feedback.reward, numbers.Real)
        and math.isfinite(feedback.reward)
    ):
        raise RunError(
            f"{kind.__name__}.step returned {feedback!r:.200}. It must return a hybridrl.Feedback, "
            "with text or None for its observation and a finite number for its reward."
        )
    return feedback
