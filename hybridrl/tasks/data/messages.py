"""Chat messages, tools and tool calls, from any trainer's spelling to the form for templates."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.tasks.cells import parse_cell
from hybridrl.tasks.data.row import column_name, is_blank, structure_in

Message = dict[str, Any]

PLAIN_MARK = "<image>"
IMAGE_PARTS = ("image", "image_url", "input_image")
_MOST_MESSAGES = 100_000
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"function_call": "assistant", "tool_call": "assistant"}
_ROLES |= dict.fromkeys(("observation", "function", "function_call_output"), "tool")
_ROLES |= dict.fromkeys(("tool_response", "ipython"), "tool")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGES_AS_TEXT = re.compile(r"""\s*+\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_ROLE_AS_TEXT = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human)["']""")
_KEYWORDS = ("type", "function", "name", "items", "enum", "description", "parameters")
_KEYWORDS_LAST = ("properties", "required")
_HOW_TO_CALL = "To use one, write this and end your turn. The result comes in the next message."
HERMES_CALL = """<tool_call>
{"name": "the tool's name", "arguments": {"an argument's name": "its value"}}
</tool_call>"""


class EmptyMessageError(InputError):
    """A message of the user's says nothing."""


def to_messages(cell: Any, where: str, first_rules: bool = False) -> list[Message]:
    """Return the cell's messages. Under `first_rules`, their tool calls stay as they are."""
    if holds_messages(cell) and isinstance(cell, str):
        cell = parse_cell(cell)
        if isinstance(cell, str):
            raise InputError(f"{where}: this looks like chat messages, but is not valid JSON.")
    if isinstance(cell, dict):
        cell = [cell]
    if not isinstance(cell, list):
        return [{"role": "user", "content": _text_of(cell, where)}]
    if len(cell) > _MOST_MESSAGES:
        raise InputError(
            f"{where}: {len(cell):,} messages are over the limit of {_MOST_MESSAGES:,}. "
            "Shorten the conversation, or remove the row."
        )
    return [_message(x, f"{where}, message {n}", first_rules) for n, x in enumerate(cell, 1)]


def without_tool_role(messages: list[Message]) -> list[Message]:
    """Turn each run of tool results into one user message, for a template that knows no tools."""
    plain: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            texts = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(texts)})
        else:
            plain += run
    return plain


def continued(prompt: Sequence[Message], turns: list[Message]) -> list[Message]:
    """Return the whole conversation. The first turn joins a last message of the same role."""
    if not (prompt and prompt[-1]["role"] == turns[0]["role"]):
        return [*prompt, *turns]
    gap = "" if turns[0]["role"] == "assistant" else "\n\n"
    first = turns[0] | {"content": prompt[-1]["content"] + gap + turns[0]["content"]}
    return [*prompt[:-1], first, *turns[1:]]


def holds_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        if not cell.rstrip().endswith(("]", "}")):
            return False
        # A message may start with another key, such as `name`.
        is_list = cell.lstrip().startswith("[{") and _ROLE_AS_TEXT.search(cell)
        return bool(_MESSAGES_AS_TEXT.match(cell) or (is_list and parse_cell(cell) is not cell))
    return isinstance(cell, list | dict)


def _message(item: Any, where: str, first_rules: bool) -> Message:
    if not isinstance(item, dict):
        raise InputError(f"{where}: a message needs a role and content, but this is {item!r:.60}.")
    # Arrow gives each message the keys of all the others, as nulls.
    fields = {column_name(str(key)): value for key, value in item.items() if value is not None}
    # In OpenAI's Responses format, a call and its result have a type and no role.
    written = fields.pop("role", None) or fields.pop("from", None) or fields.pop("type", None)
    spelling = str(written).strip().lower()
    role = _ROLES.get(spelling, spelling)
    if role not in _KNOWN_ROLES:
        raise InputError(
            f"{where}: 'role' must be one of {', '.join(_KNOWN_ROLES)} (got {written!r:.40})."
        )
    content = next((fields.pop(x) for x in ("content", "value", "output") if x in fields), None)
    if role == "user" and is_blank(content):
        raise EmptyMessageError(f"{where}: the user's message has no 'content'. Fill it in.")
    if first_rules:
        return {"role": role, "content": _text_of(content, where), **fields}
    calls = _as_list(fields.pop("tool_calls", None)) + _as_list(fields.pop("function_call", None))
    if spelling in ("function_call", "tool_call"):
        calls, content, fields = _as_list(content) or [fields], None, {}
    elif role == "assistant" and isinstance(content, list):
        calls += (x for part in _parts(content, "tool_call") for x in _as_list(part.get("value")))
        if thoughts := _parts(content, "reasoning"):
            fields["reasoning_content"] = "".join(str(part.get("value")) for part in thoughts)
        content = [x for x in content if not _parts([x], "tool_call", "reasoning")]
    if "call_id" in fields:
        fields["tool_call_id"] = fields.pop("call_id")
    if calls:
        fields["tool_calls"] = [call_of(call, where) for call in calls]
    if role == "tool" and not (isinstance(content, str | None) or _parts(content, "text")):
        content = json.dumps(canonical(content), ensure_ascii=False, default=str)
    return {"role": role, "content": _text_of(content, where), **dict(sorted(fields.items()))}


def _as_list(cell: Any) -> list[Any]:
    cell = structure_in(cell)
    return list(cell) if isinstance(cell, list) else [] if is_blank(cell) else [cell]


def _parts(content: Any, *types: str) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and part.get("type") in types]


def _text_of(content: Any, where: str) -> str:
    if content is None:
        return ""
    if isinstance(content, list):
        return "".join(_text_of_part(part, where) for part in content)
    if isinstance(content, bool) or not isinstance(content, str | int | float):
        raise InputError(f"{where}: a prompt must be text or messages, not {content!r:.60}.")
    text = str(content)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise InputError(f"{where}: the text has half of a Unicode surrogate pair. Remove it.")
    return text


def _text_of_part(part: Any, where: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if text is None and _parts([part], "text"):
        text = part.get("value")
    if not isinstance(text, str):
        raise InputError(f"{where}: only text and images can be trained on, not {part!r:.60}.")
    return _text_of(text, where)


def canonical(value: Any, first: Sequence[Any] = ()) -> Any:
    """Remove what depends on the file's format.

    Parquet gives each mapping the keys of all the others, as nulls and in their order, and makes
    a float of a whole number that shares a column with one. Keys not in `first` are sorted.
    """
    if isinstance(value, dict):
        return {key: canonical(value[key]) for key in _keys(value, first)}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _keys(mapping: dict[Any, Any], first: Sequence[Any]) -> list[Any]:
    keys = sorted((key for key in mapping if mapping[key] is not None), key=str)
    return sorted(keys, key=lambda key: first.index(key) if key in first else len(first))


def schemas_in(cell: Any) -> list[dict[str, Any]] | None:
    """Return the tools that a cell describes, or None if it holds something else, such as names."""
    tools = structure_in(cell)
    schemas = []
    for tool in map(structure_in, tools if isinstance(tools, list) else [tools]):
        function = structure_in(tool.get("function") or tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return None
        function = {key: value for key, value in function.items() if key != "type"}
        function["parameters"] = structure_in(function.get("parameters"))
        schemas.append({"type": "function", "function": _in_usual_order(function)})
    return schemas or None


def _in_usual_order(schema: Any) -> Any:
    """Order a JSON schema as models know it, with the required parameters first."""
    if not isinstance(schema, dict):
        return canonical(schema)
    ordered = {x: _in_usual_order(schema[x]) for x in _keys(schema, _KEYWORDS + _KEYWORDS_LAST)}
    if isinstance(properties := ordered.get("properties"), dict):
        required = schema["required"] if isinstance(schema.get("required"), list) else ()
        ordered["properties"] = {x: properties[x] for x in _keys(properties, required)}
    return ordered


def call_of(written: Any, where: str) -> dict[str, Any]:
    """Return a tool call with its arguments as a mapping. OpenAI writes them as JSON text."""
    call = structure_in(written)
    function = structure_in(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f"{where}: a tool call needs a name and arguments (got {written!r:.60}).")
    given = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(given) else canonical(structure_in(given))
    key = call.get("call_id") or call.get("id")
    function = {"name": function["name"], "arguments": arguments}
    return {"type": "function", **({"id": key} if key else {}), "function": function}


def described_in(
    messages: list[Message], schemas: Sequence[Any], example: str = HERMES_CALL
) -> list[Message]:
    """Describe the tools at the start of the first message, for a template that knows none."""
    lines = "\n".join(json.dumps(x["function"], ensure_ascii=False, default=str) for x in schemas)
    first, *rest = messages
    how = f"\n{_HOW_TO_CALL}\n{example}" if example else ""
    content = f"You can use these tools:\n{lines}{how}\n\n{first['content']}"
    return [first | {"content": content}, *rest]
