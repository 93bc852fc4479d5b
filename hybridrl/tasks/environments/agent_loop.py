"""The loop of a multi-turn episode: the model's turn, then the tools' or the environment's.

It runs in the generator, and calls the user's code in a process that the episode has to itself.
"""

import asyncio
import contextlib
import functools
import inspect
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from hybridrl.core.config.data import DataSettings
from hybridrl.core.config.environment import EnvironmentSettings
from hybridrl.core.episode import Episode
from hybridrl.core.errors import InputError
from hybridrl.core.images import ImageRef, opened_on_arrival
from hybridrl.core.prompt import Prompt
from hybridrl.core.redaction import redacted
from hybridrl.core.sampling import Generate, seed_of
from hybridrl.tasks.data.messages import Message, continued
from hybridrl.tasks.environments import built_in
from hybridrl.tasks.environments.chat import CHARACTERS_A_TOKEN, Chat, schema_of
from hybridrl.tasks.environments.environment import Environment
from hybridrl.tasks.environments.observations import Observation
from hybridrl.tasks.environments.pool import (
    EpisodePool,
    as_failure,
    record_failure,
    send_by_value,
    sendable,
)
from hybridrl.tasks.environments.serving import Code, EnvironmentHost, resolve
from hybridrl.tasks.environments.tool_calls import ToolCall
from hybridrl.tasks.environments.tools import Tool, ToolResult
from hybridrl.tasks.isolation.fork_server import LOAD_TIMEOUT_S, ProcessLimits
from hybridrl.tasks.isolation.supervisor import Failure, UserProcess
from hybridrl.tasks.sandbox import SandboxError, run_python

log = logging.getLogger(__name__)

# A late call is cancelled inside its process. The process is ended only if it does not answer.
GRACE_S = 2.0
_WHERE = "environment"
_TIMEOUT_HINT = "\nRaise environment.timeout_s, or give the call a time limit of its own."


class AgentLoop:
    """Runs multi-turn episodes. The driver makes and checks it, and sends it to every generator."""

    def __init__(
        self,
        settings: EnvironmentSettings,
        data: DataSettings,
        tokenizer: Any,
        stop_tokens: Collection[int],
    ) -> None:
        kind, tools = code_of(settings)
        schemas = [schema_of(x) for x in tools.values()]
        self.chat = Chat(tokenizer, data, schemas, stop_tokens, settings.tool_format)
        if self.chat.warning:
            log.warning(self.chat.warning)
        send_by_value(tokenizer)
        finder = functools.partial(resolve, settings.name, settings.tools)
        code, args = sendable((kind, tools), finder), sendable(settings.args)
        if any(tool.function is built_in.python for tool in tools.values()):
            try:
                run_python("")
            except SandboxError as error:
                raise InputError(
                    f"environment.tools: python cannot run here. {error}. It needs Linux 5.13 or "
                    "later with Landlock and seccomp, on x86-64 or AArch64."
                ) from None
        self._max_turns, self._most_tokens = settings.max_turns, settings.max_observation_tokens
        most_characters = CHARACTERS_A_TOKEN * self._most_tokens
        self._load = functools.partial(EnvironmentHost, code, args, most_characters)
        self._memory_bytes = int(settings.memory)
        self._spec = EnvironmentSpec(
            kind.__name__ if settings.name else None,
            {k: v if v.function in built_in.TOOLS.values() else None for k, v in tools.items()},
            settings.timeout_s,
        )

    @property
    def longest_wait_s(self) -> float:
        """The longest that an episode may go without asking for a turn or ending."""
        return LOAD_TIMEOUT_S + 3 * (self._spec.timeout_s + GRACE_S)

    async def start(self, debug: bool) -> None:
        """Load the user's code. Call this on the event loop that will run the episodes."""
        spec = self._spec
        limits = ProcessLimits("environment", spec.timeout_s, self._memory_bytes, True, debug)
        self._pool = EpisodePool(self._load, limits)
        if spec.class_name or not all(spec.tools.values()):
            await self._pool.load()

    async def close(self) -> None:
        await self._pool.close()

    def describe_calls(self) -> str:
        return self._pool.supervisor.describe_calls()

    async def run(
        self,
        prompt: Prompt,
        episode: Episode,
        generate: Generate,
        max_new_tokens: int,
        seed: int,
    ) -> None:
        """Add turns to `episode` until the environment ends it or a limit is reached."""
        session = EnvironmentSession(self._spec, self._pool, episode, seed_of(seed, "process"))
        end = len(episode.tokens) + max_new_tokens
        try:
            with contextlib.suppress(EpisodeEnded):
                if self._spec.class_name:
                    row = {**prompt.columns, "prompt": prompt.messages, "answer": prompt.answer}
                    if prompt.images:
                        row["images"] = opened_on_arrival(prompt.images)
                    # Not the sampler's, whose draws it would foretell. NumPy takes only 32 bits.
                    own_seed = seed_of(seed, "environment") % 2**32
                    if observation := await session.open(cloudpickle.dumps(row), own_seed):
                        self._observe_first(observation, prompt, episode, end)
                await self._turns(session, prompt, episode, generate, end)
        finally:
            with contextlib.suppress(EpisodeEnded):
                await session.finish()
        if not episode.sampled:  # Even a failed response has a sampled token.
            await generate(1)

    async def _turns(
        self,
        session: "EnvironmentSession",
        prompt: Prompt,
        episode: Episode,
        generate: Generate,
        end: int,
    ) -> None:
        for turn in range(1, self._max_turns + 1):
            start = len(episode.tokens)
            stopped = await generate(end - start) == "stop"
            text = self.chat.text_of(episode.tokens[start:].tolist())
            episode.response = self.chat.as_response(text, prompt, episode.tokens[:start])
            episode.turns.append({"role": "assistant", "content": text})
            may_go_on = stopped and turn < self._max_turns
            calls = self.chat.calls_in(
                episode.response, prompt.opens_reasoning, prompt.reasoning_marks
            )
            if calls and may_go_on:
                results = await session.use_tools(calls)
                if self._observe(results, calls, episode, end):
                    continue
            observation = None
            if self._spec.class_name:
                observation, reward = await session.ask("step", text)
                episode.turn_rewards[len(episode.tokens) - 1] = reward
            done, said = observation is None, [{"role": "user", "content": observation}]
            if done or calls or not (may_go_on and self._observe(said, [], episode, end)):
                episode.finish_reason = "stop" if stopped and done and not calls else "length"
                return

    def _observe_first(
        self, observation: Observation, prompt: Prompt, episode: Episode, end: int
    ) -> None:
        """Add it to the prompt's last message, since many templates refuse two of the user's."""
        content, images = self._seen({"role": "user", "content": observation}, episode)
        chat = continued(prompt.messages, said := [{"role": "user", "content": content}])
        (tokens,) = self.chat.encode([self.chat.render(chat, prompt.id, prompt.template_args)])
        if len(tokens) >= end:
            said_too_much = (
                f"The environment's first observation has {len(tokens) - episode.length} tokens, "
                "which leave the model none. Raise rollout.max_new_tokens."
            )
            episode.problems.append(said_too_much)
            episode.failure = "error", said_too_much
            raise EpisodeEnded
        episode.restart(tokens)
        episode.add_images(self.chat.spans(tokens, chat, prompt.images_by_mark | images, prompt.id))
        episode.turns += said

    def _seen(self, message: Message, episode: Episode) -> tuple[str, dict[str, ImageRef]]:
        """An image that the model cannot take is an error of the tool, or fails the episode."""
        if refusal := self.chat.refusal_of(message["content"]):
            if message["role"] != "tool":
                episode.failure = "error", f"The environment gave an image, and {refusal}"
                raise EpisodeEnded
            message |= {"content": ToolResult.error(refusal).text, "error": True}
        return self.chat.observed(message["content"], self._most_tokens)

    def _observe(
        self, messages: list[Message], calls: Sequence[ToolCall], episode: Episode, end: int
    ) -> bool:
        """Append the messages, unless they would leave the model no room to answer."""
        seen = [self._seen(each, episode) for each in messages]
        messages = [x | {"content": text} for x, (text, _) in zip(messages, seen, strict=True)]
        tokens = self.chat.between_turns(int(episode.tokens[-1]), messages, calls)
        if len(episode.tokens) + len(tokens) >= end:
            return False
        images = {mark: image for _, own in seen for mark, image in own.items()}
        places = np.arange(episode.length, episode.length + len(tokens))
        episode.add_observed(tokens)
        episode.add_images(x.at(places) for x in self.chat.spans(tokens, messages, images, _WHERE))
        episode.turns += messages
        return True


def code_of(settings: EnvironmentSettings) -> Code:
    """Find the class and the tools, and raise InputError if they cannot work."""
    kind, tools = resolve(settings.name, settings.tools)
    try:
        inspect.signature(kind).bind(**settings.args)
    except TypeError as error:
        raise InputError(f"environment.args do not suit {kind.__name__}: {error}.") from None
    for tool in tools.values():
        schema_of(tool)
    return kind, tools


class EpisodeEnded(Exception):
    """The user's code raised, hung, crashed or ran out of memory, as the episode now says."""


@dataclass(frozen=True)
class EnvironmentSpec:
    """What the generator knows of the user's code, none of which it loads."""

    class_name: str | None
    tools: dict[str, Tool | None]
    """A built-in tool bounds its own work, so it runs in the generator. The user's are None."""
    timeout_s: float


class EnvironmentSession:
    """One episode's calls of the user's code, in a process that it keeps until `finish`."""

    def __init__(
        self, spec: EnvironmentSpec, pool: EpisodePool, episode: Episode, seed: int
    ) -> None:
        self._spec, self._pool, self._episode, self._seed = spec, pool, episode, seed
        self._process: UserProcess | None = None
        self._healthy = True
        self._needs_closing = False

    async def open(self, row: bytes, seed: int) -> Observation | None:
        await self._take_process()
        await self.ask("create")
        self._needs_closing = True
        return await self.ask("reset", row, seed)

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the environment's class."""
        name = f"{self._spec.class_name}.{'__init__' if method == 'create' else method}"
        name = f"The environment's {name}"
        result = await self._call(name, self._spec.timeout_s, method, *arguments)
        if isinstance(result, Failure):
            raise self._ended(name, result)
        return result

    async def use_tools(self, calls: Sequence[ToolCall]) -> list[Message]:
        """Run the calls in order, as one may depend on another, and return a message for each."""
        tools, left_s = self._spec.tools, self._spec.timeout_s
        if any(each.name in tools and not tools[each.name] for each in calls):
            await self._take_process()
        now, messages = asyncio.get_running_loop().time, []
        for each in calls:
            start, result = now(), None
            if each.problem:
                result = ToolResult.error(each.problem)
            elif each.name not in tools:
                result = ToolResult.error(
                    f"there is no tool {each.name!r:.60}. Use {', '.join(tools)}."
                )
            elif left_s > 0:
                result = await self._use(each, left_s)
            left_s = left_s - (now() - start) if result else 0
            result = result or ToolResult.error(
                f"no result within {self._spec.timeout_s:g} seconds."
            )
            name = each.name if each.name in tools else ""
            text = redacted(str(result.text)) if result.failed else result.text
            message: Message = {"role": "tool", "name": name, "content": text}
            messages.append(message | {"error": True} if result.failed else message)
        return messages

    async def finish(self) -> None:
        if not self._process:
            return
        try:
            if self._needs_closing and not self._process.failure:
                await self.ask("close")
        finally:
            await self._pool.release(self._process, self._healthy)

    async def _take_process(self) -> None:
        self._process = self._process or await self._pool.take(self._seed)

    async def _use(self, call: ToolCall, timeout_s: float) -> ToolResult | None:
        """Call one tool. Return None if it timed out and the episode can go on."""
        if built_in := self._spec.tools[call.name]:
            try:
                async with asyncio.timeout(timeout_s):
                    return await built_in.result(Environment(), call.arguments)
            except TimeoutError:
                return None
        name = f"The tool {call.name}"
        result = await self._call(name, timeout_s, "use", call.name, call.arguments)
        if not isinstance(result, Failure):
            return result
        if result.status != "timeout" or (self._process and self._process.failure):
            raise self._ended(name, result)
        self._episode.problems.append(f"{name} {result}")
        return None

    async def _call(self, name: str, timeout_s: float, *request: Any) -> Any:
        assert self._process
        healthy, self._healthy = self._healthy, False
        call = self._process.call(name, *request, timeout_s=timeout_s, grace_s=GRACE_S)
        result = as_failure(await call)
        self._healthy = healthy and not isinstance(result, Failure)
        return result

    def _ended(self, name: str, failure: Failure) -> EpisodeEnded:
        record_failure(self._episode, name, failure, _TIMEOUT_HINT)
        return EpisodeEnded()
