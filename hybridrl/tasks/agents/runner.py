"""Plays episodes with a user's agent: each gets a process, and an endpoint on its generator."""

import asyncio
import contextlib
import functools
import inspect
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import cloudpickle

from hybridrl.core import plugins
from hybridrl.core.config.environment import EnvironmentSettings
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.config.reward import AUTO
from hybridrl.core.episode import Episode
from hybridrl.core.errors import InputError
from hybridrl.core.images import opened_on_arrival
from hybridrl.core.prompt import Prompt
from hybridrl.core.sampling import Generate, seed_of
from hybridrl.tasks.agents.encoding import AgentChat
from hybridrl.tasks.agents.history import CallHistory
from hybridrl.tasks.agents.serving import CommandHost, FunctionHost
from hybridrl.tasks.agents.session import AgentSession, CallLimits
from hybridrl.tasks.data.image_parts import for_a_client
from hybridrl.tasks.environments.pool import (
    EpisodePool,
    as_failure,
    record_failure,
    send_by_value,
    sendable,
)
from hybridrl.tasks.isolation.fork_server import LOAD_TIMEOUT_S, ProcessLimits
from hybridrl.tasks.isolation.serving import Handler
from hybridrl.tasks.isolation.supervisor import Failure, UserProcess

if TYPE_CHECKING:
    from hybridrl.tasks.agents.server import Access

_KEY = "environment.agent"
_ENDPOINT = {"base_url", "api_key"}
_FOR_EVER_S = 1e9
_TIMEOUT_HINT = "\nThat is the time with no call of the model open. Raise it if the agent needs to."


class AgentRunner:
    """The driver makes and checks it, and sends it to every generator."""

    def __init__(
        self, recipe: Recipe, tokenizer: Any, stop_tokens: Collection[int], embeddings: int
    ) -> None:
        settings = recipe.environment
        send_by_value(tokenizer)
        self.chat = AgentChat(tokenizer, recipe.data, settings, stop_tokens, embeddings)
        self._needs_reward = recipe.reward == AUTO and not recipe.reward_model.path
        """Whether the agent's own number is all the reward that there is."""
        self._model_name = os.path.basename(recipe.model.required_path().rstrip("/"))
        self._timeout_s, self._memory_bytes = settings.timeout_s, int(settings.memory)
        self._max_calls, self._said = settings.max_calls, set[str]()
        self._wanted: set[str] | None = None
        """The names that the agent takes, or None for all that there are."""
        self._required: set[str] = set()
        self._own_args, self._is_command = set(settings.args), bool(settings.command)
        self._load: Callable[[], Handler]
        if settings.command:
            self._name, self._reads_variables = "The agent's command", True
            self._load = functools.partial(CommandHost, command_of(settings), os.getcwd())
            return
        function = agent_of(settings)
        parameters = inspect.signature(function).parameters.values()
        named = [x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
        named = [each for each in named if each.name not in settings.args]
        if not any(each.kind == each.VAR_KEYWORD for each in parameters):
            self._wanted = {each.name for each in named}
        self._required = {each.name for each in named if each.default is each.empty}
        self._name = f"The agent {getattr(function, '__name__', type(function).__name__)}"
        self._reads_variables = not {each.name for each in named} >= _ENDPOINT
        code = sendable(function, functools.partial(_resolve, settings.agent))
        # From its file, so that what the module does when it loads is done there too.
        if isinstance(settings.agent, str) and (file := plugins.file_of(settings.agent)):
            code = replace(code, file=(file.resolve(), file.read_bytes()))
        self._load = functools.partial(FunctionHost, code, sendable(settings.args))

    @property
    def longest_wait_s(self) -> float:
        """The longest that an episode may go without calling the model or ending."""
        return LOAD_TIMEOUT_S + 3 * self._timeout_s

    def columns_of(self, prompt: Prompt) -> dict[str, Any]:
        """Return the row's columns that the agent gets. Raise InputError if it needs another."""
        row, wanted = {**prompt.cells, **prompt.columns}, self._wanted
        given = {*row, *_ENDPOINT, "prompt", "answer", "seed"}
        if self._gets_images(prompt):
            given.add("images")
        if missing := sorted(self._required - given):
            raise InputError(
                f"{_KEY}: the row has no column '{missing[0]}', which the function takes. It can "
                f"take {', '.join(['base_url', 'api_key', 'prompt', 'answer', 'seed', *row]):.300}."
            )
        return {name: cell for name, cell in row.items() if wanted is None or name in wanted}

    def _gets_images(self, prompt: Prompt) -> bool:
        """Tell whether `images` is the prompt's, and not a column that holds something else."""
        is_blank = "images" in self._required and not prompt.columns.get("images")
        return not self._is_command and bool(prompt.images or is_blank)

    async def start(self, debug: bool) -> None:
        """Load the user's code, and start the server. Call this on the episodes' event loop."""
        from hybridrl.tasks.agents.server import AgentServer  # aiohttp is slow to import.

        limits = ProcessLimits("environment", self._timeout_s, self._memory_bytes, True, debug)
        self._pool = EpisodePool(self._load, limits)
        self._server = AgentServer(self._model_name, self.chat.context_tokens)
        self._starting = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))
        await self._pool.load()
        await self._server.start()

    async def close(self) -> None:
        await self._pool.close()
        await self._server.close()

    def describe_calls(self) -> str:
        return self._pool.supervisor.describe_calls()

    async def run(
        self, prompt: Prompt, episode: Episode, generate: Generate, max_new_tokens: int, seed: int
    ) -> None:
        """Play one episode, whose tokens become those of the agent's calls."""
        limits = CallLimits(self.chat.context_tokens, max_new_tokens, self._max_calls)
        history = CallHistory(self.chat, episode, limits.context_tokens)
        session = AgentSession(history, episode, generate, limits, seed)
        with self._server.serving(session) as access:
            result = await self._play(prompt, access, seed)
        self._warn_once(session)
        if not episode.calls:
            episode.restart(episode.tokens[: limits.context_tokens - 1])
            await generate(1)  # Even a failed response has a sampled token.
            if not isinstance(result, Failure):
                cause = "made no call of the model. Give its client this episode's endpoint"
                result = Failure("error", cause)
        else:
            text, before = history.last_reply()
            text, before = (result, before[:0]) if isinstance(result, str) else (text, before)
            episode.response = self.chat.as_response(text, prompt, before)
            episode.turns = history.last_conversation()
        if isinstance(result, float):
            episode.turn_rewards[episode.length - 1] = result
        elif self._needs_reward and not prompt.reward and not isinstance(result, Failure):
            result = Failure("error", "gave no number, and the recipe has no `reward`. Add either")
        if isinstance(result, Failure):
            record_failure(episode, self._name, result, _TIMEOUT_HINT)

    async def _play(
        self, prompt: Prompt, access: "Access", seed: int
    ) -> float | str | Failure | None:
        session = access.session
        async with contextlib.AsyncExitStack() as ending:
            # A few start at a time, or hundreds of imports would use up each other's time limits.
            async with self._starting:
                process = await self._pool.take(seed_of(seed, "process"))
                # A client that has read the variables may be kept, with this episode's key.
                is_reusable = False
                ending.push_async_callback(lambda: self._pool.release(process, is_reusable))
                ending.push_async_callback(session.close)
                session.start_clock()
                request: list[object] = [self._row(prompt, access, seed)]
                request += [(access.url, access.key)] * self._reads_variables
                if self._is_command:
                    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                    request.append(os.path.join(ending.enter_context(folder), "reward"))
                call = process.call(self._name, "play", *request, timeout_s=_FOR_EVER_S)
                playing = asyncio.ensure_future(call)
                ending.callback(playing.cancel)
                first = [playing, session.first_call]
                await asyncio.wait(
                    first, timeout=self._timeout_s / 6, return_when="FIRST_COMPLETED"
                )
            await self._watch(playing, process, session)
            result = as_failure(playing.result())
            is_reusable = not (self._reads_variables or isinstance(result, Failure))
        return result

    async def _watch(
        self, playing: asyncio.Future[Any], process: UserProcess, session: AgentSession
    ) -> None:
        """Wait for the agent, and end it if it has been idle for too long."""
        ends = [playing, session.engine_failure]
        while not any(each.done() for each in ends):
            if (left_s := self._timeout_s - session.idle_s) <= 0:
                await process.time_out()
            await asyncio.wait(ends, timeout=max(left_s, 0.05), return_when="FIRST_COMPLETED")
        if session.engine_failure.done():
            raise session.engine_failure.result()

    def _row(self, prompt: Prompt, access: "Access", seed: int) -> bytes:
        # The seed is not the sampler's, whose draws it would foretell. NumPy takes only 32 bits.
        messages = for_a_client(prompt.messages, prompt.images_by_mark)
        row: dict[str, Any] = {"prompt": messages, "answer": prompt.answer}
        if self._gets_images(prompt):
            row["images"] = opened_on_arrival(prompt.images)
        row |= {"seed": seed_of(seed, "environment") % 2**32}
        row = (
            self.columns_of(prompt) | row | {"base_url": f"{access.url}/v1", "api_key": access.key}
        )
        wanted = row.keys() - self._own_args if self._wanted is None else self._wanted
        return cloudpickle.dumps({name: row[name] for name in row if name in wanted})

    def _warn_once(self, session: AgentSession) -> None:
        warnings = [
            f"The agent asks for {name}, which has no effect: the endpoint only samples the model."
            for name in sorted(session.ignored)
        ]
        for warning in [*warnings, self.chat.warning * session.has_tools]:
            if warning and warning not in self._said:
                self._said.add(warning)
                print(f"warning: {warning}")


def agent_of(settings: EnvironmentSettings) -> Callable[..., Any]:
    """Find the function, and raise InputError if it cannot work."""
    function = _resolve(settings.agent)
    if not callable(function) or inspect.isclass(function):
        raise InputError(f"{_KEY}: {settings.agent} is not a function.")
    signature = inspect.signature(function)
    if any(x.kind == x.POSITIONAL_ONLY for x in signature.parameters.values()):
        raise InputError(f"{_KEY}: its arguments are given by name. Remove the / from them.")
    try:
        signature.bind_partial(**settings.args)
    except TypeError as error:
        raise InputError(f"environment.args do not suit the agent: {error}.") from None
    return function


def command_of(settings: EnvironmentSettings) -> list[str]:
    """Return the program's words, and raise InputError if there is no such program."""
    command = settings.command or ()
    if isinstance(command, str):
        words, program = ["/bin/sh", "-c", command], command.split()[0]
        is_plain = re.fullmatch(r"[\w./-]+", program)
        lookup = ["/bin/sh", "-c", 'command -v "$0"', program]
        exists = not is_plain or not subprocess.run(lookup, capture_output=True).returncode
    else:
        words, program = list(command), command[0]
        exists = bool(shutil.which(program))
    if not exists:
        raise InputError(f"environment.command: there is no program '{program}'. Give its path.")
    return words


def _resolve(agent: Any) -> Any:
    return plugins.resolve(agent, _KEY) if isinstance(agent, str) else agent
