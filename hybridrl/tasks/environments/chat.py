"""The model's chat template, as far as tools and later turns need it.

A conversation is never rendered twice, since templates rewrite earlier turns. What stands between
two turns is cut out of the rendering of a stand-in conversation, after a mark.
"""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

from hybridrl.core.config.data import DataSettings
from hybridrl.core.errors import InputError
from hybridrl.core.images import ImageRef, without_marks
from hybridrl.core.prompt import Prompt
from hybridrl.core.sampling import decode_turn
from hybridrl.tasks.data.messages import (
    HERMES_CALL,
    Message,
    described_in,
    schemas_in,
    without_tool_role,
)
from hybridrl.tasks.data.templates import ASKED, QUESTION, SAID, ChatEncoder
from hybridrl.tasks.environments.observations import Observation
from hybridrl.tasks.environments.tool_calls import (
    FORMATS,
    Format,
    ToolCall,
    format_of,
    parse_calls,
    start_of_calls,
)
from hybridrl.tasks.environments.tools import Tool, describing
from hybridrl.tasks.reasoning import (
    THINK,
    Marks,
    after_reasoning,
    left_open,
    pieces_of,
    split_turn,
    without_shared_start,
)

CHARACTERS_A_TOKEN = 32
"""A text is first cut by this measure at each end, so that a huge one is never tokenised."""
_SEEN = "MarkOfTheObservation"
_CALL = ToolCall("tool_name", {"argument_name": SAID})
_RESULT = {"role": "tool", "name": _CALL.name, "content": _SEEN}
_CONTROL = re.compile("<.*[|\uff5c].*>")
"""DeepSeek's tokens for roles, among others, are not declared special."""
_CUT = " [...] "
_LONGEST_MARK_TOKENS = 64
Style = Literal["mapping", "json", "pair", "content"]
"""How a template takes a call: with its arguments as a mapping or as JSON, or only as content.

DeepSeek's first template needs a `pair`: it ends a turn only after a second call.
"""


class Chat(ChatEncoder):
    def __init__(
        self,
        tokenizer: Any,
        settings: DataSettings,
        schemas: Sequence[dict[str, Any]],
        stop_tokens: Collection[int],
        tool_format: str | Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            tokenizer, settings.chat_template, settings.chat_template_args, settings.reasoning_marks
        )
        if schemas and "tools" in self._arguments:
            raise InputError(
                "data.chat_template_args.tools would hide environment.tools. Remove it."
            )
        self.schemas = list(schemas)
        self.stop_tokens = set(stop_tokens)
        """Those that were given, and the one that ends a tool call if the model omits that."""
        added = tokenizer.added_tokens_decoder
        self._added = {x.content: i for i, x in added.items()}
        self._any_special = _any_of(
            x.content for x in added.values() if x.special or _CONTROL.fullmatch(x.content)
        )
        between, seen, _ = self._after_turn([{"role": "user", "content": _SEEN}]).partition(_SEEN)
        if not seen:
            raise InputError(
                "environment: the chat template leaves out later turns. Set data.chat_template."
            )
        self._any_ending = _any_of(self._learn_endings(between))
        self._closes_turns = bool(self._any_ending.search(between))
        self._format = FORMATS["hermes"]
        self._style: Style | None = None
        """None if the template has no place for results, which then come as a user's message."""
        self._example: str | None = HERMES_CALL
        """The call that prompts show where they describe the tools. None if the template does."""
        self.warning = ""
        """What a user whose model is offered tools should be told."""
        if schemas:
            self._learn_tools(format_of(tool_format) if tool_format else None)

    def render(
        self,
        messages: list[Message],
        where: str,
        own_args: Mapping[str, Any] | None = None,
        may_continue: bool = True,
    ) -> str:
        """Render a prompt with the tools, which replace the row's own descriptions of them."""
        more = dict(own_args or {})
        if self.schemas:
            known = {x["function"]["name"] for x in self.schemas}
            for tool in schemas_in(more.pop("tools", None)) or ():
                if (name := tool["function"]["name"]) not in known:
                    raise InputError(
                        f"{where}: the row offers the tool '{name}', which the environment lacks. "
                        "Add it, or set data.hide=tools."
                    )
            if self._example is None:
                more["tools"] = self.schemas
            else:
                messages = described_in(messages, self.schemas, self._example)
        return super().render(messages, where, more, may_continue)

    def text_of(self, turn: Sequence[int]) -> str:
        return decode_turn(self._tokenizer, turn, self.stop_tokens)

    def as_response(self, text: str, prompt: Prompt, before: np.ndarray) -> str:
        """Make a turn read rightly as a response to `prompt`. It follows the tokens `before`.

        Gemma 4 opens the reasoning only after a tool's result, and DeepSeek-R1 only before one.
        """
        if np.array_equal(before, prompt.tokens):
            return text
        marks = Marks(*prompt.reasoning_marks or THINK)
        opens = self.opens_reasoning(before, marks)
        if opens == prompt.opens_reasoning or text.lstrip().startswith(marks.open):
            return text
        return marks.open + text if opens else marks.close + marks.reply + text

    def opens_reasoning(self, before: np.ndarray, marks: Sequence[str], opening: str = "") -> bool:
        """Tell whether a turn that follows these tokens, which end in `opening`, is reasoning."""
        tail = self._tokenizer.decode(before[-_LONGEST_MARK_TOKENS:].tolist())
        own = Marks(*marks or THINK)
        return left_open(tail, own, opening) == own

    def calls_in(
        self, text: str, opens_reasoning: bool, marks: Sequence[str] = ()
    ) -> list[ToolCall]:
        """Find the calls outside the reasoning. Its marks mean nothing inside a call."""
        if not self.schemas:
            return []
        marks = marks or self.reasoning_marks
        rest = split_turn(text, opens_reasoning, marks)[1]
        before = rest[: (start := start_of_calls(rest, self._format))]
        if start == len(rest) or after_reasoning(before, False, marks) != before:
            rest = after_reasoning(text, opens_reasoning, marks)
        return parse_calls(rest, self._format, self.schemas)

    def bounded(self, text: str, max_tokens: int) -> str:
        """Cut the middle out of a long text, and break up tokens that could forge a turn."""
        most = CHARACTERS_A_TOKEN * max_tokens
        text = text if len(text) <= 2 * most else text[:most] + _CUT + text[-most:]
        text = self._defused(text.encode(errors="replace").decode())
        tokens = self._ids(text)
        half, decode = max_tokens // 2, self._tokenizer.decode
        while half > 1 and len(self._ids(text)) > max_tokens:
            half -= 1 + half // 16
            text = self._defused(decode(tokens[:half]) + _CUT + decode(tokens[-half:]))
        return text

    def observed(self, said: Observation, max_tokens: int) -> tuple[str, dict[str, ImageRef]]:
        """Return a message's content, with its texts `bounded` together, and its images by mark."""
        parts: Sequence[str | ImageRef] = [said] if isinstance(said, str) else said
        images = [each for each in parts if isinstance(each, ImageRef)]
        most = max(4, max_tokens // max(1, len(parts) - len(images))) if images else max_tokens
        texts = (
            without_marks(self.bounded(x, most)) if isinstance(x, str) else x.mark for x in parts
        )
        return "".join(texts), {each.mark: each for each in images}

    def refusal_of(self, said: Observation) -> str | None:
        """Say why the model cannot take one of its images. Raise InputError if it takes none."""
        parts = () if isinstance(said, str) else said
        for image in (each for each in parts if isinstance(each, ImageRef)):
            if isinstance(self.vision, str):
                raise InputError(f"An environment or a tool gave an image, and {self.vision}")
            try:
                self.vision.expansion(image.width, image.height)
            except InputError as error:
                return str(error)
        return None

    def between_turns(
        self, last: int, messages: list[Message], calls: Sequence[ToolCall]
    ) -> list[int]:
        """Return the tokens from a turn's `last` token to the start of the model's next turn."""
        return self._ids_after(last, self._text_between_turns(messages, calls), bool(calls))

    def _text_between_turns(
        self, messages: list[Message], calls: Sequence[ToolCall], /, **more: Any
    ) -> str:
        """Render what follows a turn's content. The first messages are the results of `calls`."""
        if calls and self._style:
            return self._with_calls(messages, calls, self._style, **more).partition(SAID)[2]
        return self._after_turn(without_tool_role(messages), **more)

    def _ids_after(self, last: int, text: str, has_calls: bool) -> list[int]:
        """Encode it. A stop token that was sampled stands for the template's end of the turn."""
        if (ending := self._end_of_turn(text, has_calls)) is None:
            return self._ids(text)
        # Encoded from the ending on, since some tokenizers put a space in front of a text.
        tokens = self._ids(text[ending:])
        return tokens[1:] if last in self.stop_tokens else tokens

    def _end_of_turn(self, text: str, has_calls: bool) -> int | None:
        closed = bool(has_calls and self._style) or self._closes_turns
        found = self._any_ending.search(text) if closed else None
        return found.start() if found else None

    def _after_turn(self, messages: list[Message], /, **more: Any) -> str:
        stand_in = [QUESTION, {"role": "assistant", "content": SAID}, *messages]
        return self._apply(stand_in, "environment", **more).partition(SAID)[2]

    def _with_calls(
        self, messages: list[Message], calls: Sequence[ToolCall], style: Style, /, **more: Any
    ) -> str:
        results, later = messages[: len(calls)], messages[len(calls) :]
        keys, answers = [], []
        for number, (result, call) in enumerate(zip(results, calls, strict=True)):
            # Mistral's templates take only ids of nine letters and digits.
            key = call.id if re.fullmatch("[a-zA-Z0-9]{9}", call.id) else f"call{number:05d}"
            keys.append((key, result["name"] or "unknown"))
            answers.append(result | {"name": keys[-1][1], "tool_call_id": key})

        def rendered(keys: list[tuple[str, str]]) -> str:
            stand_in = [QUESTION, _calling(keys, style), *answers, *later]
            return self._apply(stand_in, "environment", tools=self.schemas, **more)

        with contextlib.suppress(InputError):
            return rendered(keys)
        return rendered(keys[:1])  # Llama 3's template refuses several calls.

    def _learn_endings(self, between: str) -> list[str]:
        """Return the tokens that end the model's turns. `between` leads on to the user's."""
        endings = [text for text, i in self._added.items() if i in self.stop_tokens]
        last = pieces_of(self._rest_of({"role": "assistant", "content": SAID}).partition(SAID)[2])
        if not set(last) & set(endings):
            return endings
        calling = _calling([("call00000", _CALL.name)], "mapping")
        after_call = pieces_of(self._rest_of(calling).partition(SAID)[2].rstrip())
        if self.schemas and after_call and not set(after_call) & set(endings):
            endings += filter(self._added.__contains__, after_call[-1:])
            self.stop_tokens |= {self._added[each] for each in endings}
        if last[0] in endings:  # gpt-oss and OLMo end an earlier turn with another token.
            endings += filter(self._added.__contains__, pieces_of(between)[:1])
        return endings

    def _learn_tools(self, given: Format | None) -> None:
        """Find the format that reads back a call as the template writes it."""
        shows_tools = self._has_place_for(self.schemas)
        declared = getattr(self._tokenizer, "response_template", None)
        styles: tuple[Style, ...] = ("mapping", "json", "pair")
        written = {style: self._written_call(style) for style in styles}
        if not self._added.keys() & pieces_of(written["pair"]):
            written["pair"] = ""  # Distilled models have that template, and never learnt its marks.
        for style, call in written.items():
            for form in filter(None, [given] if given else [declared, *FORMATS.values()]):
                calls = parse_calls(call, form, self.schemas)[:1]
                if [(x.name, x.arguments) for x in calls] == [(_CALL.name, _CALL.arguments)]:
                    self._format, self._style = form, style
                    self._example = None if shows_tools else call.replace(SAID, "its value")
                    return
        if shows_tools and not (given or any(written.values())):
            # The model writes calls as content, so only its vocabulary tells their marks.
            marks = {str(x["fields"]["tool_calls"].get("open")): x for x in FORMATS.values()}
            given = next((marks[each] for each in reversed(marks) if each in self._added), None)
        if not given:
            self.warning = (
                "The chat template has no form of tool call that hybridrl reads, so the tools are "
                "described in the prompt, for calls in <tool_call> tags. If the model was trained "
                "on another form, set environment.tool_format."
            )
            return
        self._format = given
        self._style = "content" if shows_tools and self._written_call("content") else None
        self._example = None if shows_tools else HERMES_CALL * (given == FORMATS["hermes"])

    def _written_call(self, style: Style) -> str:
        """Return a call as the model would write it, or nothing if the template cannot tell."""
        try:
            prompt = self._apply([QUESTION], "environment", tools=self.schemas)
            rendered = self._with_calls([_RESULT], [_CALL], style)
        except InputError:
            return ""
        turn, _ = without_shared_start(rendered.rpartition(ASKED)[2], prompt.rpartition(ASKED)[2])
        before, seen, _ = turn.partition(_SEEN)
        ending = SAID in before and self._any_ending.search(before, before.find(SAID))
        if not (seen and ending):
            return ""
        return after_reasoning(before[: ending.start()], False, self.reasoning_marks)

    def _defused(self, text: str) -> str:
        return self._any_special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _calling(ids_and_names: Sequence[tuple[str, str]], style: Style) -> Message:
    """Return a stand-in for a turn that makes these calls."""
    if style == "content":
        return {"role": "assistant", "content": SAID}
    arguments = _CALL.arguments if style == "mapping" else json.dumps(_CALL.arguments)
    calls = [
        {"type": "function", "id": key, "function": {"name": name, "arguments": arguments}}
        for key, name in ids_and_names
    ]
    if style == "pair":
        return {"role": "assistant", "content": None, "tool_calls": calls[:1] * 2}
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def schema_of(tool: Tool) -> dict[str, Any]:
    with describing(tool.function.__name__):
        summary, described, _ = parse_google_format_docstring(inspect.getdoc(tool.function) or "")
        if not summary:
            raise ValueError("it has no docstring")
        # transformers insists on a description of every argument.
        documented = functools.wraps(tool.function)(lambda: None)
        lines = "".join(f"\n    {name}: {described.get(name) or name}" for name in tool.types)
        documented.__doc__ = f"{summary}\n\nArgs:{lines}" if tool.types else summary
        schema = get_json_schema(documented)
    schema["function"].pop("return", None)
    return schema
