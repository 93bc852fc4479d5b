"""Finding the tools that a recipe names, and calling one with the model's arguments."""

import asyncio
import contextlib
import functools
import inspect
import json
import threading
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import pydantic

from hybridrl.core import plugins
from hybridrl.core.errors import HybridRLError, InputError, first_line
from hybridrl.core.redaction import redacted
from hybridrl.tasks.environments.built_in import TOOLS, ToolError
from hybridrl.tasks.environments.environment import Environment
from hybridrl.tasks.environments.observations import Observation, as_text, with_images
from hybridrl.tasks.isolation.serving import ending_forks

_KEY = "environment.tools"


class ToolResult(NamedTuple):
    text: Observation
    failed: bool = False

    @staticmethod
    def error(said: object) -> "ToolResult":
        return ToolResult(redacted(f"Error: {said}"), failed=True)


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    is_method: bool
    types: Mapping[str, Any]

    def prepare(self) -> None:
        """Build the checks of its arguments, which are then cached."""
        for kind in self.types.values():
            _validator(kind)

    async def result(self, environment: Environment, arguments: Mapping[str, Any]) -> ToolResult:
        try:
            return ToolResult(await self._call(environment, arguments))
        except HybridRLError:  # Such as a broken sandbox, which is not the model's doing.
            raise
        except ToolError as error:
            return ToolResult.error(error)
        except Exception as error:
            return ToolResult.error(f"{type(error).__name__}: {error}")

    async def _call(self, environment: Environment, arguments: Mapping[str, Any]) -> Observation:
        function = self.function
        if self.is_method:
            function = getattr(environment, function.__name__)
        try:
            inspect.signature(function).bind(**arguments)
            typed = {k: _validator(self.types[k])({k: v})[k] for k, v in arguments.items()}
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise ToolError(f"{problem['loc'][0]}: {problem['msg']}.") from None
        except TypeError as error:
            raise ToolError(f"{error}. The arguments are: {', '.join(self.types)}.") from None
        value = await call(function, **typed)
        if isinstance(value, str):
            return value
        return with_images(value) or json.dumps(value, default=as_text, ensure_ascii=False)


@functools.cache
def _validator(kind: Any) -> Callable[[Any], Any]:
    config = pydantic.ConfigDict(coerce_numbers_to_str=True)
    return pydantic.TypeAdapter(dict[str, kind], config=config).validate_python


def tools_of(named: Sequence[Any], owner: type[Environment]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for each in named:
        function = each
        if isinstance(each, str) and ":" in each:
            function = plugins.resolve(each, _KEY)
        elif isinstance(each, str):
            function = getattr(owner, each, None) or TOOLS.get(each)
            if function is None or hasattr(Environment, each):
                raise InputError(
                    f"{_KEY}: there is no tool '{each}'. Use {', '.join(TOOLS)}, file.py:function, "
                    "or a method of the class in environment.name."
                )
        if not (inspect.isfunction(inspect.unwrap(function)) or inspect.ismethod(function)):
            raise InputError(f"{_KEY}: {each} is not a function.")
        name = function.__name__
        if name in tools or not name.isidentifier():
            raise InputError(f"{_KEY}: each tool needs a name of its own, and '{name}' is not.")
        with describing(name):
            tools[name] = _tool(function, getattr(owner, name, None) is function)
    return tools


@contextlib.contextmanager
def describing(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Hints are code, and may raise anything.
        raise InputError(
            f"{_KEY}: {name} cannot be described to the model: {first_line(error)}. "
            "Give it a docstring, and each parameter a name and a type that JSON can hold."
        ) from None


def _tool(function: Callable[..., Any], is_method: bool) -> Tool:
    parameters = inspect.signature(function).parameters.values()
    if any(x.kind not in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY) for x in parameters):
        raise ValueError("it has *, ** or / in its parameters")
    types = {k: v for k, v in typing.get_type_hints(function).items() if k != "return"}
    tool = Tool(function, is_method, types)
    tool.prepare()
    return tool


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await a user's function. A plain one gets its own thread, as hangs would fill any pool."""
    try:
        if inspect.iscoroutinefunction(function):
            value = function(*args, **kwargs)
        else:
            thread = _in_a_thread(lambda: function(*args, **kwargs))
            value, error = await asyncio.wrap_future(thread)
            if error:
                raise error
        with ending_forks():
            return await value if inspect.isawaitable(value) else value
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as ending:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        # The function's own doing, which would end the event loop or pass for an abort.
        raise RuntimeError(repr(ending)) from ending


def _in_a_thread(function: Callable[[], Any]) -> Future[tuple[Any, BaseException | None]]:
    future: Future[tuple[Any, BaseException | None]] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with ending_forks():
                value = function()
            future.set_result((value, None))
        except BaseException as error:  # As a value, since asyncio cannot carry a StopIteration.
            future.set_result((None, error))

    threading.Thread(target=run, name="environment", daemon=True).start()
    return future
