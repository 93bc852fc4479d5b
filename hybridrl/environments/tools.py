"""From a typed function to a schema for the model, and from the model's calls to results."""

import asyncio
import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic
from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

from hybridrl import plugins
from hybridrl.environments.built_in import TOOLS, ToolError
from hybridrl.environments.calling import call
from hybridrl.environments.environment import Environment
from hybridrl.environments.formats import Call
from hybridrl.errors import HybridRLError, InputError, first_line

_KEY = "environment.tools"


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    is_method: bool
    types: Mapping[str, Any]
    schema: dict[str, Any]

    async def __call__(self, environment: Environment, arguments: Mapping[str, Any]) -> str:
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
        return (
            value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
        )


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
        try:
            tools[name] = _tool(function, getattr(owner, name, None) is function)
        except Exception as error:  # Hints are code, and may raise anything.
            raise InputError(
                f"{_KEY}: {name} cannot be described to the model: {first_line(error)}. "
                "Give it a docstring, and each parameter a name and a type that JSON can hold."
            ) from None
    return tools


def _tool(function: Callable[..., Any], is_method: bool) -> Tool:
    parameters = inspect.signature(function).parameters.values()
    if any(x.kind not in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY) for x in parameters):
        raise ValueError("it has *, ** or / in its parameters")
    types = {k: v for k, v in typing.get_type_hints(function).items() if k != "return"}
    for kind in types.values():
        _validator(kind)
    summary, described, _ = parse_google_format_docstring(inspect.getdoc(function) or "")
    if not summary:
        raise ValueError("it has no docstring")
    # transformers insists on a description of every argument.
    documented = functools.wraps(function)(lambda: None)
    lines = "".join(f"\n    {name}: {described.get(name) or name}" for name in types)
    documented.__doc__ = f"{summary}\n\nArgs:{lines}" if types else summary
    schema = get_json_schema(documented)
    schema["function"].pop("return", None)
    return Tool(function, is_method, types, schema)


async def results_of(
    calls: Sequence[Call], tools: Mapping[str, Tool], environment: Environment, timeout_s: float
) -> list[dict[str, Any]]:
    """A message for each call. They run in order, since one may depend on another's effect."""
    now = asyncio.get_running_loop().time
    deadline, messages = now() + timeout_s, []
    for each in calls:
        message: dict[str, Any] = {"role": "tool", "name": each.name if each.name in tools else ""}
        clock, late = asyncio.timeout_at(deadline), f"no result within {timeout_s:g} seconds."
        try:
            if each.problem:
                raise ToolError(each.problem)
            if each.name not in tools:
                raise ToolError(f"there is no tool {each.name!r:.60}. Use {', '.join(tools)}.")
            if now() >= deadline:
                raise ToolError(late)
            async with clock:
                message["content"] = await tools[each.name](environment, each.arguments)
        except HybridRLError:  # Such as a broken sandbox, which is not the model's doing.
            raise
        except Exception as error:
            said = error if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
            message |= {"content": f"Error: {late if clock.expired() else said}", "error": True}
        messages.append(message)
    return messages
