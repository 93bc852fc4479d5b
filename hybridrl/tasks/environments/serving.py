"""A user's environment and tools, inside a supervised process that runs one episode at a time."""

import asyncio
import contextlib
import copy
import gc
import math
import numbers
import os
import pickle
import random
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hybridrl.core import plugins
from hybridrl.core.config.secrets import remember_variables
from hybridrl.core.errors import HybridRLError, InputError, RunError
from hybridrl.core.plugins import SerializedCode
from hybridrl.tasks.environments.environment import Environment, Feedback
from hybridrl.tasks.environments.observations import Observation, with_images, with_texts_changed
from hybridrl.tasks.environments.tools import Tool, ToolResult, call, tools_of
from hybridrl.tasks.isolation.serving import shortened

Code = tuple[type[Environment], dict[str, Tool]]


def resolve(name: Any, tools: Sequence[Any]) -> Code:
    named = name or Environment
    kind = plugins.resolve(named, "environment.name") if isinstance(named, str) else named
    if not (isinstance(kind, type) and issubclass(kind, Environment)):
        raise InputError(f"environment.name: {named} must be a subclass of hybridrl.Environment.")
    return kind, tools_of(tools, kind)


class EpisodeError(Exception):
    """A method of the class failed. The message follows the method's name."""


class EpisodeHost:
    """Answers the generator's calls of the user's code. It returns errors, and raises none."""

    def __init__(self) -> None:
        """Call this once the code is loaded."""
        remember_variables()  # Here too, since a long error is cut before it leaves.
        self._generators = _random_generators()
        self._at_rest: set[object] = set()

    async def __call__(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self, method)(*arguments)
        except MemoryError:
            return MemoryError(traceback.format_exc())
        except EpisodeError as error:
            return EpisodeError(shortened(str(error)))
        except HybridRLError as error:  # As a class that the owner is sure to have.
            return (InputError if isinstance(error, InputError) else RunError)(str(error))

    async def begin(self, seed: int) -> None:
        """Seed the random generators, whose state would otherwise be the same in every fork."""
        for generator, salt in self._generators.items():
            if isinstance(generator, random.Random):
                generator.seed(seed + salt)
            else:
                generator.state = type(generator)(seed + salt).state
        random.seed(seed)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed(divmod(seed, 2**32))
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        self._at_rest = _running()

    async def end(self) -> bool:
        """Return whether the episode has left nothing running that could harm the next."""
        gc.collect()
        gc.freeze()
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return False
        return _running() <= self._at_rest

    async def _ask(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return await call(method, *args, **kwargs)
        except (MemoryError, HybridRLError):
            raise
        except Exception:
            raise EpisodeError(f"raised an exception:\n{traceback.format_exc()}") from None


class EnvironmentHost(EpisodeHost):
    def __init__(self, code: SerializedCode, args: SerializedCode, most_characters: int) -> None:
        """`most_characters` is how much of each end of a text goes back to the generator."""
        self._args, self._most = args.load(), most_characters
        self._kind, self._tools = code.load()
        for tool in self._tools.values():
            tool.prepare()
        self._environment = Environment()
        super().__init__()

    async def create(self) -> None:
        self._environment = await self._ask(self._kind, **copy.deepcopy(self._args))

    async def reset(self, row: bytes, seed: int) -> Observation | None:
        observation = await self._ask(self._environment.reset, pickle.loads(row), seed)
        if not (isinstance(observation, str | None) or (shown := _shown(observation))):
            raise RunError(
                f"{self._kind.__name__}.reset returned {observation!r:.200}. It must return None, "
                "or the first observation as text or images."
            )
        said = observation if isinstance(observation, str | None) else shown
        return said and self._cut(said)

    async def step(self, text: str) -> tuple[Observation | None, float]:
        feedback = await self._ask(self._environment.step, text)
        said = getattr(feedback, "observation", None)
        if not (
            isinstance(feedback, Feedback)
            and (isinstance(said, str | None) or (said := _shown(said)))
            and isinstance(feedback.reward, numbers.Real)
            and math.isfinite(feedback.reward)
        ):
            raise EpisodeError(
                f"returned {feedback!r:.200}. It must return a "
                "hybridrl.Feedback, with text, images or None for its observation and a finite "
                "number for its reward."
            )
        return None if said is None else self._cut(said), float(feedback.reward)

    async def use(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        result = await self._tools[name].result(self._environment, arguments)
        return result._replace(text=self._cut(result.text))

    async def close(self) -> None:
        await self._ask(self._environment.close)

    async def end(self) -> bool:
        self._environment = Environment()
        return await super().end()

    def _cut(self, observation: Observation) -> Observation:
        """Keep a huge text out of the generator. What is left still counts as too long there."""
        most = self._most
        return with_texts_changed(
            observation, lambda x: "".join([x[: most + 1], x[max(most + 1, len(x) - most) :]])
        )


def _shown(observation: object) -> Observation | None:
    try:
        return with_images(observation)
    except ValueError as error:  # Such as an empty crop, which may be the model's doing.
        raise EpisodeError(f"returned an image that cannot be used: {error}") from None


def _random_generators() -> dict[Any, int]:
    """Find those of `random` and NumPy that the code has made, each with a digest of its state."""
    bits: Any = getattr(sys.modules.get("numpy.random"), "BitGenerator", random.Random)
    found = {}
    for each in gc.get_objects():
        if issubclass(type(each), (random.Random, bits)) and type(each) is not random.SystemRandom:
            state = each.getstate() if isinstance(each, random.Random) else each.state
            found[each] = 1 + zlib.crc32(repr(state).encode())
    return found


def _running() -> set[object]:
    """Return the threads and the other tasks, without the event loop's idle threads."""
    threads = {each for each in threading.enumerate() if not each.name.startswith("asyncio_")}
    return {*threads, *asyncio.all_tasks()} - {asyncio.current_task()}
