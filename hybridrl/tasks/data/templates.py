"""From messages to token ids, through the chat template. Nothing else tokenises a prompt."""

import contextlib
import difflib
import functools
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl.core.errors import InputError
from hybridrl.core.images import ImageSpan
from hybridrl.tasks.data.image_parts import has_marks, images_in, render_with_images
from hybridrl.tasks.data.messages import Message, described_in, without_tool_role
from hybridrl.tasks.data.named_templates import PLAIN, TEMPLATES
from hybridrl.tasks.data.row import errors_at
from hybridrl.tasks.reasoning import COMMON, Marks, marks_between

if TYPE_CHECKING:
    from hybridrl.backends.hf.vision import Vision

log = logging.getLogger("hybridrl")

ASKED, SAID, THOUGHT = "MarkOfThePrompt", "MarkOfTheTurn", "MarkOfTheReasoning"
QUESTION = {"role": "user", "content": ASKED}
"""With these a stand-in conversation is rendered, to see what the template writes around them."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
FINISHED = {"add_generation_prompt": False, "continue_final_message": False}
"""The template's arguments for a conversation that ends with the assistant's whole turn."""
_FIXED = {"tokenize", "chat_template", "conversation", "messages", "self"}
_OF_TRANSFORMERS = {"add_generation_prompt", "continue_final_message"}
_JINJA_TAG = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_TURN_MARK = re.compile(
    r"\s*(?:<[^<>\s]+>\s*)?(?:<\|(?:im_start|start_header_id|start|system|user)\|>"
    r"|<start_of_turn>|<\uff5cUser\uff5c>|\[INST\])"
)
_PIECE_CHARACTERS = 1 << 16
_TOKENS_FROM_A_CUT = 256
"""More than cutting a text in two can add to its tokens."""
_MOST_CHARACTERS = 4_000_000
_MOST_SHAPES = 1024
Rewrite = Callable[[list[Message]], list[Message]]


def read_chat_template(setting: str | None) -> str | None:
    """Return the Jinja text that `data.chat_template` stands for."""
    if setting is None or _is_jinja(setting):
        return setting
    if setting == "plain" or (setting in TEMPLATES and not os.path.isfile(setting)):
        return TEMPLATES[setting]
    try:
        text = Path(os.path.expanduser(setting)).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"data.chat_template: cannot read {setting}: {getattr(error, 'strerror', error)}. "
            f"Give a Jinja file, Jinja text, or one of {', '.join(TEMPLATES)}."
        ) from None
    if not _is_jinja(text):
        raise InputError(
            f"data.chat_template: {setting} is no Jinja template, since it has no {{{{ or {{%. "
            "Name another file."
        )
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


class ChatEncoder:
    vision: "Vision | str" = "no model has been named."
    """How the model sees an image, or why it does not."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None,
        arguments: dict[str, Any],
        reasoning_marks: Sequence[str] | None = None,
    ):
        template = read_chat_template(chat_template)
        if template is None and not tokenizer.chat_template:
            raise InputError(
                f"The model {tokenizer.name_or_path} has no chat template. Use its instruct "
                "version or that one's model.tokenizer, or set data.chat_template to a Jinja file "
                "or a name such as tulu. For a base model, data.chat_template=plain gives it the "
                "prompt's text as it is."
            )
        self._tokenizer = tokenizer
        self._arguments = {"add_generation_prompt": True, "chat_template": template, **arguments}
        self._given, self._given_marks = list(arguments), reasoning_marks
        texts = template or tokenizer.chat_template
        self._text = "".join(texts.values()) if isinstance(texts, dict) else str(texts)
        self._said: set[str] = set()
        self._rewrites: dict[Hashable, tuple[Rewrite, ...] | None] = {}
        self._shows_tools: bool | None = None
        self._first_rules = False
        self._bos = tokenizer.bos_token_id
        with_special = tokenizer.encode("a")
        added = with_special != tokenizer.encode("a", add_special_tokens=False)
        self._needs_bos = added and with_special[:1] == [self._bos]

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    @property
    def is_plain(self) -> bool:
        return self._text == PLAIN

    @functools.cached_property
    def reasoning_marks(self) -> tuple[str, ...]:
        """The model's own marks around reasoning, or none if nothing tells them."""
        marks = self._given_marks or self.written_marks() or self._declared_marks()
        named = (x for x in COMMON if x.open in self._text or (x.reply or x.close) in self._text)
        return tuple(filter(None, marks or next(named, ())))

    def written_marks(self) -> Marks | None:
        """Return the marks in which the template writes a field of reasoning, if it reads one."""
        reply, on = (
            {"role": "assistant", "content": SAID},
            {"enable_thinking": True, "thinking": True},
        )
        turn = self._rest_of(reply | dict.fromkeys(REASONING_FIELDS, THOUGHT), **on)
        start, _, rest = turn.partition(THOUGHT)
        middle, replies, _ = rest.partition(SAID)
        plain_start = self._rest_of(reply, **on).partition(SAID)[0]
        return marks_between(start, middle, plain_start) if replies else None

    def _declared_marks(self) -> Marks | None:
        fields = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {})
        for field in filter(None, map(fields.get, REASONING_FIELDS)):
            ends = field.get("open"), field.get("close")
            if all(isinstance(each, str) and each.strip() for each in ends):
                return Marks(*(each.strip() for each in ends))
        return None

    def _rest_of(self, turn: Message, **more: Any) -> str:
        """Return what follows the question in a conversation that ends with `turn`, if any does."""
        more |= FINISHED
        with contextlib.suppress(InputError):
            return self._apply([QUESTION, turn], "", **more).rpartition(ASKED)[2]
        return ""

    def follow_rules(self, first_rules: bool) -> None:
        """Check the template's arguments. A run under `first_rules` keeps its prompts unchecked."""
        self._first_rules = first_rules
        if not first_rules:
            self._check_arguments(self._given, "data.chat_template_args")

    def render(
        self,
        messages: list[Message],
        where: str,
        own_args: Mapping[str, Any] | None = None,
        may_continue: bool = True,
    ) -> str:
        """Return a prompt's text, which holds every message. `own_args` are the row's.

        With `may_continue`, a last message of the assistant's is the opening of the response.
        """
        more = dict(own_args or {})
        if self._first_rules:
            return self._apply(messages, where, **more)
        self._check_arguments(more.keys() - {"tools"}, f"{where}, column 'chat_template_kwargs'")
        if more.get("tools") and not self._has_place_for(more["tools"]):
            self.say_once("The chat template has no place for tools, so prompts describe them.")
            messages = described_in(messages, more.pop("tools"))
        if (self._arguments | more).get("continue_final_message"):  # Only the assistant's is.
            more |= {"add_generation_prompt": True, "continue_final_message": False}
        if not (may_continue and messages[-1]["role"] == "assistant"):
            return self._render_all(messages, where, more)
        before, opening = self._render_all(messages[:-1], where, more), messages[-1]["content"]
        rewrites = self._rewrites_for(messages[:-1], more) or ()
        more |= {"add_generation_prompt": False, "continue_final_message": True}
        # Some templates cut the reasoning out of a message, and then cannot continue it.
        with contextlib.suppress(InputError):
            if opening.strip() in (
                text := self._apply(_rewritten(messages, rewrites), where, **more)
            ):
                return text
        return before + opening

    def takes(self, key: str) -> bool:
        """Tell whether the template has a variable of this name that a caller may set."""
        is_free = key.isidentifier() and key not in (*_FIXED, *_OF_TRANSFORMERS, "tools")
        return is_free and bool(re.search(rf"\b{key}\b", self._text))

    def template_call(self, messages: list[Message]) -> tuple[list[Message], dict[str, Any]]:
        """Return the messages and arguments that the template gets for a prompt, once rewritten."""
        self.render(messages, "data")
        return self._last_call

    def turns_in(self, message: Message, own_args: Mapping[str, Any]) -> list[Message]:
        """Return the assistant's message, or its parts if the template takes only a lone call."""
        rewrites = self._rewrites_for([QUESTION, message], {**own_args, **FINISHED})
        return _calls_apart([message]) if _calls_apart in (rewrites or ()) else [message]

    def _render_all(self, messages: list[Message], where: str, more: dict[str, Any]) -> str:
        rewrites = self._rewrites_for(messages, more)
        text = self._apply(_rewritten(messages, rewrites or ()), where, **more)
        for number, message in enumerate(messages, 1) if rewrites is None else ():
            if message["content"].strip() not in text:
                raise InputError(
                    f"{where}: the chat template leaves out message {number}, of the role "
                    f"'{message['role']}'. Remove it, or set data.chat_template."
                )
        asked = messages[-1]["content"]
        if (mark := _TURN_MARK.match(asked)) and not text.startswith(asked.strip()):
            own = self._apply([{"role": "user", "content": "."}], where, **more)
            if len(messages) == 1 and re.split(r"(?<=>)\s*(?=[<[])", mark[0].strip())[-1] in own:
                self.say_once("Prompts that already have the chat template are used as they are.")
                return self._with_images(messages, where, lambda x: _text_in(x[0]))
            self.say_once(
                "Prompts that already have a chat template are put inside this model's. To use "
                "them as they are, set data.chat_template=plain.",
                logging.WARNING,
            )
        return text

    def _rewrites_for(
        self, messages: list[Message], more: dict[str, Any]
    ) -> tuple[Rewrite, ...] | None:
        """Find a form in which the template shows every message and tool call, if there is one.

        The trial has marks for texts, since a template may trim or escape a text that it shows.
        """
        turns = (
            (x["role"], bool(x["content"]), bool(x.get("thinking")), len(x.get("tool_calls", ())))
            for x in messages
        )
        shape = (*turns, *more)
        if shape not in self._rewrites:
            if len(self._rewrites) > _MOST_SHAPES:
                self._rewrites.clear()
            stand_in, marks = _marked(messages)

            def shows_all(rewrites: tuple[Rewrite, ...]) -> bool:
                with contextlib.suppress(InputError):
                    text = self._apply(_rewritten(stand_in, rewrites), "", **more).lower()
                    # A template that does not know parts would write them out as Python does.
                    return all(mark in text for mark in marks) and "'text': 'mark" not in text
                return False

            self._rewrites[shape] = next(filter(shows_all, _rewrite_choices()), None)
            for rewrite in self._rewrites[shape] or ():
                self.say_once(
                    f"The chat template needs {_REWRITES[rewrite]}, so prompts have that form."
                )
        return self._rewrites[shape]

    def _has_place_for(self, tools: list[Any]) -> bool:
        if self._shows_tools is None:
            question = [{"role": "user", "content": "."}]
            self._shows_tools = False
            with contextlib.suppress(InputError):
                with_tools = self._apply(question, "", tools=tools)
                # An exported template takes None for the tools that it was trained with.
                without = (self._apply(question, "", tools=none) for none in (None, list[Any]()))
                self._shows_tools = any(with_tools != each for each in without)
        return self._shows_tools

    def _check_arguments(self, keys: Iterable[str], where: str) -> None:
        for key in sorted(set(keys) - _OF_TRANSFORMERS - self._said):
            if key in _FIXED:
                raise InputError(f"{where}: '{key}' cannot be set. Remove it.")
            self._said.add(key)
            code = re.sub(r"'[^']*'|\"[^\"]*\"", "", "".join(_JINJA_TAG.findall(self._text)))
            if re.search(rf"\b{re.escape(key)}\b", self._text):
                continue
            fault = f"{where}: the chat template has no variable '{key}'"
            if close := difflib.get_close_matches(key.lower(), re.findall(r"\w+", code), 1, 0.8):
                raise InputError(f"{fault}. Did you mean {close[0]}?")
            log.warning(f"{fault}, so it has no effect.")

    def say_once(self, message: str, level: int = logging.INFO) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message)

    def _apply(self, messages: list[Message], where: str, /, **more: Any) -> str:
        arguments = self._arguments | more
        self._last_call = messages, arguments

        def template(chat: list[Message]) -> str:
            try:
                return self._tokenizer.apply_chat_template(chat, tokenize=False, **arguments)
            # A template is a program, and may raise anything.
            except Exception as error:
                raise InputError(
                    f"the chat template failed: {error}. "
                    "Mend the row, data.chat_template or data.chat_template_args."
                ) from None

        return self._with_images(messages, where, template)

    def _with_images(
        self, messages: list[Message], where: str, template: Callable[[list[Message]], str]
    ) -> str:
        with errors_at(where):
            if not has_marks(messages):
                return template(messages)
            return render_with_images(messages, template, self._seeing())

    def spans(
        self,
        tokens: Any,
        messages: Sequence[Message],
        known: Mapping[str, Any],
        where: str,
        branches: Sequence[Any] = (),
    ) -> tuple[ImageSpan, ...]:
        """Find the messages' images among their tokens. `known` has the images by their marks."""
        with errors_at(where):
            images = images_in(messages, known)
            return self._seeing().spans(tokens, images, branches) if images else ()

    def _seeing(self) -> "Vision":
        if isinstance(self.vision, str):
            raise InputError(f"there is an image, and {self.vision}")
        return self.vision

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return [self.with_one_bos(tokens) for tokens in encoded["input_ids"]]

    def estimate_if_too_long(self, text: str, max_tokens: int, where: str) -> int | None:
        """Estimate the tokens of a text whose start alone has over `max_tokens`. Else give None.

        A tokenizer takes about 180 bytes for a character, so a huge text is read in pieces. Its
        length proves nothing, since a tokenizer may merge or remove any number of characters.
        """
        if len(text) <= max(_PIECE_CHARACTERS, 8 * max_tokens):
            return None
        count, most = 0, max(_MOST_CHARACTERS, 64 * max_tokens)
        for pieces, start in enumerate(range(0, min(len(text), most), _PIECE_CHARACTERS), 1):
            end = min(start + _PIECE_CHARACTERS, len(text))
            count += len(self.encode([text[start:end]])[0])
            if count - pieces * _TOKENS_FROM_A_CUT > max_tokens:
                return count * len(text) // end
        if len(text) > most:
            raise InputError(
                f"{where}: the prompt has {len(text):,} characters, and at most {most:,} are "
                "tokenised. Shorten it, or remove the row."
            )
        return None

    def with_one_bos(self, tokens: list[int]) -> list[int]:
        """Keep one BOS. The template may write one, and so may a row that is already templated."""
        while tokens[:2] == [self._bos, self._bos]:
            del tokens[0]
        return [self._bos, *tokens] if self._needs_bos and tokens[:1] != [self._bos] else tokens


def _text_in(message: Message) -> str:
    """Be the template of a prompt that already has one. Like some others, it takes no parts."""
    content = message["content"]
    return content if isinstance(content, str) else ""


def _marked(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """Return the messages with a mark for each text and each tool that is called, and the marks."""
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"mark{len(marks)}x")
        return marks[-1]

    stand_in: list[Message] = [x | {"content": mark() if x["content"] else ""} for x in messages]
    for message in stand_in:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                x | {"function": x["function"] | {"name": mark()}} for x in calls
            ]
    return stand_in, marks


def _developer_as_system(messages: list[Message]) -> list[Message]:
    return [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]


def _one_system_message(messages: list[Message]) -> list[Message]:
    first = list(itertools.takewhile(lambda x: x["role"] == "system", messages))
    text = "\n\n".join(message["content"] for message in first)
    return [first[0] | {"content": text}, *messages[len(first) :]] if first else messages


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def encoded(call: Message) -> Message:
        return call | {
            "function": call["function"] | {"arguments": _json(call["function"]["arguments"])}
        }

    return [
        x | {"tool_calls": list(map(encoded, x["tool_calls"]))} if "tool_calls" in x else x
        for x in messages
    ]


def _calls_apart(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        calls = message.get("tool_calls", ())
        if message["content"] or not calls:
            result.append({key: x for key, x in message.items() if key != "tool_calls"})
        result += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls)
    return result


def _calls_as_text(messages: list[Message]) -> list[Message]:
    result = []
    for message in messages:
        calls = (_json(call["function"]) for call in message.get("tool_calls", ()))
        texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        others = {key: x for key, x in message.items() if key != "tool_calls"}
        result.append(others | {"content": "\n".join(filter(None, texts))})
    return without_tool_role(result)


def _system_as_user(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    for is_asked, run in itertools.groupby(messages, lambda x: x["role"] in ("system", "user")):
        if is_asked:
            result.append({"role": "user", "content": "\n\n".join(x["content"] for x in run)})
        else:
            result += run
    return result


def _text_as_parts(messages: list[Message]) -> list[Message]:
    return [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


_REWRITES: dict[Rewrite, str] = {
    _developer_as_system: "a developer's message as a system message",
    _one_system_message: "the first system messages as one",
    _calls_apart: "each tool call as a message of its own",
    _arguments_as_text: "tool calls' arguments as JSON text",
    without_tool_role: "tools' results as the user's messages",
    _calls_as_text: "tool calls and their results as text",
    _system_as_user: "a system message as part of the user's",
    _text_as_parts: "text as a list of parts",
}


def _rewrite_choices() -> Iterator[tuple[Rewrite, ...]]:
    """Yield sets of rewrites, the fewest and mildest first, starting with none."""
    for count in range(4):
        yield from itertools.combinations(_REWRITES, count)


def _rewritten(messages: list[Message], rewrites: tuple[Rewrite, ...]) -> list[Message]:
    for rewrite in rewrites:
        messages = rewrite(messages)
    return messages
