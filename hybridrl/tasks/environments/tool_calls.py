"""Reading tool calls. Each form that models write is a template for transformers' parser."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import regex
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from hybridrl.core.errors import InputError
from hybridrl.tasks.data.row import structure_in

Format = dict[str, Any]

_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, SyntaxError)
_WRAPPER = re.compile(
    r"\s*(?:to=\S+<\|message\|>)?(?:<[^<>/]*(?:call|tool)[^<>]*>|<\|channel\|>.*)\Z"
)


def _format(**calls: Any) -> Format:
    calls = {"repeats": True, "content": "json", **calls}
    return {"start_anchor_pattern": "^", "fields": {"tool_calls": calls}}


def _tagged(open_pattern: str, close_pattern: str, start: str, end: str) -> Format:
    """Describe calls whose arguments each stand between the patterns `start` and `end`."""
    # A value that is never closed ends the search, or each later opening would scan to the end.
    argument = rf"{start}(?P<value>.*?)(?:{end}|\Z(*SKIP)(*FAIL))"
    return _format(
        open_pattern=open_pattern,
        close_pattern=close_pattern,
        content="xml-inline",
        content_args={"tag_pattern": argument},
        transform=_NAMED,
    )


def _deepseek(name: str) -> str:
    return f"<\uff5c{name.replace(' ', chr(0x2581))}\uff5c>"


_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_SPACE = "[^<>/]{0,16}"
"""The namespace of a tag, such as DeepSeek's DSML."""
FORMATS = {
    "hermes": _format(open="<tool_call>", close="</tool_call>"),
    "qwen_xml": _tagged(
        "<function=(?P<name>[^<>]*)>",
        "</function>",
        r"<parameter=(?P<key>[^<>]*)>\n?",
        r"\n?</parameter>",
    ),
    "glm": _tagged(
        r"<tool_call>(?P<name>[^<\n]*)",
        "</tool_call>",
        r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>",
        "</arg_value>",
    ),
    "llama3": _format(open_pattern=r'^\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)"))'),
    "mistral": _format(
        open_pattern=r"\[TOOL_CALLS\](?P<name>[^\[]*)(?:\[CALL_ID\]\w*)?\[ARGS\]",
        close_pattern=r"(?=\[TOOL_CALLS\])",
        transform=_NAMED,
    ),
    "mistral_list": _format(open="[TOOL_CALLS]"),
    # The recipient may stand before the channel, as in the template, or after it, as sampled.
    "harmony": _format(
        open_pattern=r"\bto=(?:functions\.)?(?P<name>[\w.-]{1,100}+).{0,80}?<\|message\|>",
        close=["<|call|>", "<|end|>"],
        transform=_NAMED,
    ),
    "gemma4": _format(
        open_pattern=r"<\|tool_call>call:(?P<name>[^{<]*)",
        close="<tool_call|>",
        content_args={"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
        transform=_NAMED,
    ),
    "deepseek": _format(
        open_pattern=rf"{_deepseek('tool call begin')}(?:function{_deepseek('tool sep')})?"
        rf"(?P<name>[^<\n]*)(?:\n```json|{_deepseek('tool sep')})",
        close_pattern=rf"(?:```)?{_deepseek('tool call end')}",
        transform=_NAMED,
    ),
    "invoke_xml": _tagged(
        f'<{_SPACE}invoke name="(?P<name>[^"<>]*)">',
        f"</{_SPACE}invoke>",
        f'<{_SPACE}parameter name="(?P<key>[^"<>]*)"[^<>]*>',
        f"</{_SPACE}parameter>",
    ),
    "inkling": _format(open="<|content_invoke_tool_json|>", close="<|end_message|>"),
    # Text is read as calls in Python.
    "olmo": _format(open="<function_calls>", close="</function_calls>", content="text"),
    "lfm": _format(open="<|tool_call_start|>", close="<|tool_call_end|>", content="text"),
}


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""
    problem: str = ""
    """Why it cannot be run."""


def format_of(setting: str | Mapping[str, Any]) -> Format:
    """Return the format that `environment.tool_format` names or describes."""
    if isinstance(setting, str):
        if setting not in FORMATS:
            raise InputError(
                f"environment.tool_format: there is no '{setting}'. Use {', '.join(FORMATS)}, "
                "or a mapping with the marks, as in {open: <call>, close: </call>}."
            )
        return FORMATS[setting]
    form = _format(**{str(key): value for key, value in setting.items()})
    try:
        if load_response_template(form).implicit:
            raise ValueError("it needs 'open' or 'open_pattern'")
    except (ValueError, TypeError) as error:
        raise InputError(f"environment.tool_format: {error}.") from None
    return form


def parse_calls(text: str, form: Format, schemas: Sequence[dict[str, Any]]) -> list[ToolCall]:
    """Find the calls in a text that has no reasoning. If one is broken, return only its problem."""
    try:
        found = parse_response(text, form, prefix="", tools=list(schemas)).get("tool_calls", [])
        if found and form["fields"]["tool_calls"].get("content") == "text":
            return [call for part in _listed(found) for call in _python_calls(part)]
        calls = [_call(each) for part in _listed(found) for each in _listed(part)]
        return [_with_structures(call, schemas) for call in calls]
    # Python's parser reports deep nesting as a lack of memory.
    except (*_UNREADABLE, RecursionError, MemoryError) as error:
        return [ToolCall(problem=f"the tool call cannot be read: {error.__cause__ or error}.")]


def text_before_calls(text: str, form: Format) -> str:
    """Return what a turn says before its first call, without the marks that wrap its calls."""
    before = text[: start_of_calls(text, form)].rstrip()
    return before[:-100] + _WRAPPER.sub("", before[-100:])


def start_of_calls(text: str, form: Format) -> int:
    """Return the place of the first call, or the text's length if it has none."""
    field = form["fields"].get("tool_calls", {})
    marks = "|".join(map(re.escape, _listed(field.get("open", []))))
    found = regex.search(field.get("open_pattern") or marks or "(?!)", text, regex.DOTALL)
    return found.start() if found else len(text)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _call(found: Any) -> ToolCall:
    if isinstance(found, dict) and isinstance(found.get("function"), dict):
        found = found["function"]
    if not (isinstance(found, dict) and isinstance(found.get("name"), str)):
        raise ValueError("it needs a name and arguments")
    arguments = next((found[x] for x in ("arguments", "parameters", "args") if x in found), None)
    arguments = json.loads(arguments) if arguments and isinstance(arguments, str) else arguments
    if not isinstance(arguments or {}, dict):
        raise ValueError("the arguments must be an object")
    return ToolCall(found["name"].strip(), arguments or {}, str(found.get("id", "")))


def _with_structures(call: ToolCall, schemas: Sequence[dict[str, Any]]) -> ToolCall:
    """Read the lists and mappings that a template writes as Python does, and not as JSON."""
    tool: Any = next((x["function"] for x in schemas if x["function"]["name"] == call.name), {})
    types = {k: x.get("type") for k, x in tool.get("parameters", {}).get("properties", {}).items()}
    arguments = {
        key: structure_in(value) if types.get(key) in ("array", "object") else value
        for key, value in call.arguments.items()
    }
    return replace(call, arguments=arguments)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in ("true", "false", "null"):
            raise ValueError(f"{node.id} needs quotes")
        return ast.Constant(json.loads(node.id))


def _python_calls(text: str) -> list[ToolCall]:
    """Read calls such as `f(x=1)`, in a list or one a line. Nothing is evaluated."""
    with warnings.catch_warnings(action="ignore"):  # About escapes that Python does not know.
        try:
            body = ast.parse(text).body
        except SyntaxError:  # Some templates leave the line breaks in a string as they are.
            body = ast.parse(text.replace("\n", "\\n")).body
    calls = []
    for statement in body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        for node in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
            if not isinstance(node, ast.Call) or node.args or not all(x.arg for x in node.keywords):
                raise ValueError("write it as name(argument=value)")
            try:
                values = {str(x.arg): _JsonConstants().visit(x.value) for x in node.keywords}
                arguments = {key: ast.literal_eval(each) for key, each in values.items()}
            except ValueError:
                # Python's own message has an address in it, which would differ between runs.
                raise ValueError("each value must be a literal, with text in quotes") from None
            calls.append(ToolCall(ast.unparse(node.func), arguments))
    return calls
