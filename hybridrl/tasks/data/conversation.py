"""The messages that a row puts to the model, from all the columns that belong in them."""

import datetime
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from hybridrl.core.config.data import PROMPT_COLUMNS, DataSettings
from hybridrl.core.errors import InputError
from hybridrl.core.images import BASE64_STARTS
from hybridrl.tasks.cells import answer_in, plain_answer
from hybridrl.tasks.data.answers import ANSWER_COLUMNS, FIRST_ANSWER_COLUMNS, answer_cell
from hybridrl.tasks.data.messages import Message, canonical, holds_messages, schemas_in, to_messages
from hybridrl.tasks.data.options import Options
from hybridrl.tasks.data.row import Row, Survey, column_name, is_blank, look_up, structure_in

_REQUEST = "responses_create_params"
"""NeMo Gym keeps a request in OpenAI's Responses format there."""
_PROMPT_COLUMNS = (
    *(*PROMPT_COLUMNS[:3], f"{_REQUEST}.input", "question.stem"),
    *(*PROMPT_COLUMNS[3:], "question_stem", "question_content"),
)
_BEFORE_A_QUESTION = (
    *("instruction", "context", "passage", "article", "body"),
    *("story", "paragraph", "premise"),
)
_AFTER_A_QUESTION = ("starter_code",)
_QUESTIONS = ("question", "problem")
_BARE_QUESTIONS = (*_QUESTIONS, "instruction", "query", "question_content")
_SYSTEM_COLUMNS = ("system", "system_prompt", f"{_REQUEST}.instructions")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_MEDIA_COLUMN = re.compile(r"(?:\w+_)?(?:image|img|picture|video|audio)(s)?(?:_?\d+|_[a-z]+\d*)?")
_MEDIA_FILE = re.compile(
    rf"\Adata:|\A(?:{BASE64_STARTS})|"
    r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|svg|mp[34]|avi|mov|wav|flac)\b",
    re.IGNORECASE,
)
_TWO_LABELS = re.compile(r"\A\W*a ?[.):].*?\bb ?[.):]", re.IGNORECASE | re.DOTALL)
_MEDIA_MARK = re.compile(r"<\|?(?:image|video|audio)[\w ]*\|?>")


class EmptyPromptError(InputError):
    """The prompt's column is there, and this row leaves it blank."""


class Conversation:
    """Call `show_options` if the row has any, and then `finish`."""

    def __init__(self, row: Row, settings: DataSettings, mapped: str | None, survey: Survey):
        """`mapped` is the column that the settings name as the prompt."""
        self._row, self._settings, self._survey, self._mapped = row, settings, survey, mapped
        self._named = _named_in(settings.prompt_template)
        replies = ("answer", "response", *(row.dialogue.uses if row.dialogue else ()))
        given_away = (x for ours, x in settings.columns.items() if ours in replies)
        self._hidden = {column_name(name) for name in (*settings.hide, *given_away)}
        if old := survey.first_rules:
            self._hidden = row.values.keys() - _SYSTEM_COLUMNS
        self.column, own = _own_prompt(row, bool(mapped), settings.prompt_template, old)
        self.was_text = not (self.column and holds_messages(look_up(row.values, self.column)))
        self.messages = [dict(message) for message in own]
        self.uses = {self.column: "prompt"} if self.column else {}
        self.template_args: dict[str, Any] = {}
        self.reply: str | None = None
        """The last of the assistant's messages that were taken off the end."""
        if self.column == "instruction" and self.was_text and not is_blank(row.values.get("input")):
            self.uses["input"] = "prompt"
        if not row.dialogue:
            self._remove_replies()
        elif row.dialogue.whole_chat:
            self.reply = next(
                filter(None, (x["content"] for x in row.dialogue.replies[0][::-1])), ""
            )
        self._add_question()
        self._add_first_test()

    @property
    def question(self) -> str:
        asked = self._last_of_the_user()
        return asked["content"] if asked else ""

    def refuse_media(self) -> None:
        for name in filter(_MEDIA_COLUMN.fullmatch, self._row.values):
            cell = structure_in(self._cell(name))
            items = [x for x in (cell if isinstance(cell, list) else [cell]) if not is_blank(x)]
            is_image = not re.search("video|audio", name)
            is_marked = _MEDIA_MARK.search(self.question) and not (is_image and self._row.images)
            if items and (is_media(items[0]) or is_marked):
                mend = f"If it holds the row's images, set data.columns.images={name}."
                raise InputError(
                    f"{self._row.where}, column '{name}': the model would not see this "
                    f"{f'image. {mend}' if is_image else 'video or sound, since it takes none.'} "
                    f"If the prompt can be answered without it, set data.hide={name}."
                )

    def refuse_bare_input(self) -> None:
        """Beside `code`, as in CRUXEval, `input` is a function's arguments and asks nothing."""
        if self.column == "input" and self.was_text and self._is_left_out("code"):
            raise InputError(
                f"{self._row.where}: the model would see 'input' without 'code'. Ask the question "
                "in data.prompt_template, as in '{code} What does f({input}) return?', or set "
                "data.hide=code."
            )

    def show_options(self, options: Options, by_text: bool) -> Options:
        """Add the options to a question that lacks them. Return them with the labels shown."""
        asked, text = self._last_of_the_user(), _all_text(self.messages)
        shown = options.as_shown_in(f"{text}\n{self._settings.prompt_template or ''}")
        if not self._hidden.isdisjoint(options.columns):
            return shown or options
        self.uses |= dict.fromkeys(options.columns, "options")
        # An answer that is an option's text needs no labels.
        mentioned = by_text and all(_has_word(text, option) for option in options.texts)
        if asked and not (shown or mentioned) and self._named.isdisjoint(options.columns):
            asked["content"] += f"\n\n{options.as_lines()}"
            self.uses |= dict.fromkeys(options.columns, "options, added to the prompt")
        return shown or options

    def show_written_options(self) -> None:
        """Add options that are one piece of text, such as MathQA's `a ) 38 , b ) 27`."""
        for name in filter(self._is_left_out, ("choices", "options")):
            if (asked := self._last_of_the_user()) and _TWO_LABELS.search(self._cell(name)):
                asked["content"] += f"\n\n{self._cell(name)}"
                self.uses[name] = "options, added to the prompt"

    def finish(self, require_prompt: bool) -> None:
        if self._settings.prompt_template:
            self._fill_template(self._settings.prompt_template)
        if not self._last_of_the_user():
            if require_prompt:
                raise self._no_prompt()
            return
        if self.was_text:
            self._add_history()
        self._add_system_prompt()
        arguments = structure_in(self._cell("chat_template_kwargs"))
        if not isinstance(arguments, dict | None):
            raise InputError(
                f"{self._row.where}, column 'chat_template_kwargs': give a mapping, as in "
                f'{{"enable_thinking": false}}, not {arguments!r:.60}.'
            )
        if arguments := canonical(arguments):
            self.template_args |= arguments
            self.uses["chat_template_kwargs"] = "template's arguments"
        for name in ("tools", "functions", f"{_REQUEST}.tools"):
            if name not in self._named and (schemas := schemas_in(self._cell(name))):
                self.template_args["tools"], self.uses[name] = schemas, "tools"
                break

    def _cell(self, name: str) -> Any:
        """Return None for a cell that is absent, blank or hidden."""
        column = name.partition(".")[0]
        if column not in self._row.values or not self._hidden.isdisjoint((name, column)):
            return None
        cell = look_up(self._row.values, name)
        return None if is_blank(cell) else cell

    def _last_of_the_user(self) -> Message | None:
        return next((x for x in reversed(self.messages) if x["role"] == "user"), None)

    def _remove_replies(self) -> None:
        """Remove the assistant's last messages, but for one that opens the response, as in TRL."""
        if not (self.messages and self.messages[-1]["role"] == "assistant"):
            return
        is_opening = not self._survey.first_rules and (
            self._settings.chat_template_args.get("continue_final_message")
            or ((self._mapped or self.column) == "prompt" and self._survey.settle(are_openings))
        )
        if is_opening and self.messages[-1]["content"] and "tool_calls" not in self.messages[-1]:
            self.uses[self.column or ""] = "prompt, with its last message continued"
            return
        while self.messages and self.messages[-1]["role"] == "assistant":
            last = self.messages.pop()["content"]
            self.reply = self.reply or last
        self.uses[self.column or ""] = "prompt, without its last reply"

    def _add_question(self) -> None:
        """Join a passage to its question, and a question to an instruction that rows share."""
        asked = self._last_of_the_user()
        if asked and (self._mapped or self.column) in _BARE_QUESTIONS:
            before = [name for name in _BEFORE_A_QUESTION if self._passage(name)]
            after = [name for name in _AFTER_A_QUESTION if self._is_left_out(name)]
            texts = [*map(self._passage, before), asked["content"], *map(self._cell, after)]
            asked["content"] = "\n\n".join(texts)
            self.uses |= dict.fromkeys(before + after, "prompt")
        elif self.column in ("prompt", "messages") and not self._mapped:
            name = next((x for x in _QUESTIONS if self._cell(x) is not None), "")
            if not self._is_left_out(name):
                return
            is_shared, is_usual = self._survey.settle(_questions_apart, self.column, name)
            if is_shared or not asked:
                if not asked:
                    self.messages.append(asked := {"role": "user", "content": ""})
                asked["content"] = f"{asked['content']}\n\n{self._cell(name)}".lstrip("\n")
                self.uses[name] = "prompt"
            elif is_usual:
                self._survey.warn_once(
                    name,
                    f"{self._row.where}: the model is shown '{self.column}', which lacks the text "
                    f"of '{name}'. To show both, put {{prompt}} and {{{name}}} in "
                    f"data.prompt_template. If that is as meant, set data.hide={name}.",
                )

    def _passage(self, name: str) -> str:
        """Return the text of a passage, or of a list of them, that the prompt lacks. Else ""."""
        if self._is_left_out(name):
            return str(self._cell(name))
        texts = [] if name in self._named else _paragraphs(structure_in(self._cell(name)))
        return "\n\n".join(x for x in texts if not _has_text(self.messages, x))

    def _add_first_test(self) -> None:
        """MBPP's tasks do not name the function that their tests call."""
        tests, asked = structure_in(self._cell("test_list")), self._last_of_the_user()
        if not (asked and self.was_text and tests and isinstance(tests, list)):
            return
        calls = re.findall(r"\b(\w+) ?\(", str(tests[0]))
        is_named = any(f"{name}(" in asked["content"] for name in calls)
        if calls and not is_named and "test_list" not in self._named:
            asked["content"] += f"\n\nYour code should pass this test:\n{tests[0]}"
            self.uses["test_list"] = "tests, with the first added to the prompt"

    def _is_left_out(self, name: str) -> bool:
        cell = self._cell(name)
        if not isinstance(cell, str) or name in self._named or structure_in(cell) is not cell:
            return False
        return not _has_text(self.messages, cell)

    def _add_history(self) -> None:
        """Add earlier turns. Alpaca's `history` is pairs of a question and a reply."""
        turns = structure_in(self._cell("history"))
        if not (turns and isinstance(turns, list)) or "history" in self._named:
            return
        if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
            pairs = (zip(("user", "assistant"), pair, strict=True) for pair in turns)
            turns = [{"role": role, "content": text} for pair in pairs for role, text in pair]
        if all(isinstance(x, dict) and not x.keys().isdisjoint(("role", "from")) for x in turns):
            self.messages[:0] = to_messages(turns, f"{self._row.where}, column 'history'")
            self.uses["history"] = "earlier turns"

    def _add_system_prompt(self) -> None:
        text = self._settings.system_prompt
        if text and self.column and any(x["role"] == "system" for x in self.messages):
            self.uses[self.column] += ", with data.system_prompt as its system message"
        for name in _SYSTEM_COLUMNS:
            if not isinstance(own := self._cell(name), str):
                continue
            if self._settings.system_prompt:
                self.uses[name] = "replaced by data.system_prompt"
            elif not text and self.messages[0]["role"] != "system":
                text, self.uses[name] = own, "system message"
        if text:
            others = [message for message in self.messages if message["role"] != "system"]
            self.messages = [{"role": "system", "content": text}, *others]

    def _fill_template(self, template: str) -> None:
        """Fill in the columns. Other braces stay, since templates are full of LaTeX and JSON."""
        old, column, named = self._survey.first_rules, self.column, self._named
        fields = _fields_of(self._row.values)
        if not old:
            fields = {x: _in_one_form(fields[x], self._row) for x in named & fields.keys()}
        asked = self._last_of_the_user()
        if column and asked:
            if named.isdisjoint(("prompt", column)):
                raise InputError(
                    f"data.prompt_template leaves out the prompt of {self._row.where}. "
                    "Add {prompt}."
                )
            fields["prompt"] = fields[column] = asked["content"]
        elif column or "prompt" in named or named.isdisjoint(fields):
            # The row has no prompt, and the template does not build one from other columns.
            return
        text = _PLACEHOLDER.sub(lambda x: _as_text(fields.get(column_name(x[1]), x[0])), template)
        self.uses = (
            dict.fromkeys(sorted(named & self._row.values.keys() & fields.keys()), "prompt")
            | self.uses
        )
        if asked:
            asked["content"] = text
        else:
            self.messages = [{"role": "user", "content": text}]

    def _no_prompt(self) -> InputError:
        values, where = self._row.values, self._row.where
        if self.column is None:
            return InputError(
                f"{where}: no prompt among the columns {', '.join(values):.300}. Call its column "
                "prompt, question, problem or messages, or set data.columns.prompt=NAME. If it "
                "takes several columns, name each as {column} in data.prompt_template."
            )
        is_empty = is_blank(look_up(values, self.column))
        fault = "is empty" if is_empty else "has no message from the user"
        return (EmptyPromptError if is_empty or self._row.dialogue else InputError)(
            f"{where}, column '{self.column}': the prompt {fault}. Fill it in, or remove the row."
        )


def own_messages(
    values: Mapping[str, Any], column: str | None, where: str, first_rules: bool = False
) -> list[Message]:
    """Return the messages in the prompt's own column."""
    if column is None or is_blank(cell := look_up(values, column)):
        return []
    if column == "instruction" and isinstance(cell, str) and not is_blank(values.get("input")):
        cell = f"{cell}\n\n{values['input']}"
    return to_messages(cell, f"{where}, column '{column}'", first_rules)


def words_of(row: Row, is_mapped: bool, template: str | None, first_rules: bool) -> list[str]:
    """Return the texts that tell this row's question from others."""
    values = row.values
    column, messages = _own_prompt(row, is_mapped, template, first_rules)
    if column is None:
        fields = _fields_of(values)
        cells = (fields[name] for name in sorted(_named_in(template) & fields.keys()))
        return [str(cell if first_rules else _in_one_form(cell, row)) for cell in cells]
    may_be_shared = column in ("prompt", "messages") and not (is_mapped or first_rules)
    texts = [values.get(name) for name in _QUESTIONS if may_be_shared]
    apart = [x for x in texts if isinstance(x, str) and x.strip() and not _has_text(messages, x)]
    return [x["content"] for x in messages if x["role"] == "user"] + apart


def _own_prompt(
    row: Row, is_mapped: bool, template: str | None, first_rules: bool
) -> tuple[str | None, list[Message]]:
    """Return the prompt's column and the messages in it."""
    if row.dialogue:
        return row.dialogue.column, row.dialogue.prompt
    column = prompt_column(row.values, is_mapped, template, first_rules)
    return column, own_messages(row.values, column, row.where, first_rules)


def prompt_column(
    values: Mapping[str, Any], is_mapped: bool, template: str | None, first_rules: bool
) -> str | None:
    if is_mapped:
        return "prompt"
    names = PROMPT_COLUMNS if first_rules else _PROMPT_COLUMNS
    present = [x for x in names if x in values or ("." in x and look_up(values, x) is not None)]
    for name in present:
        # `input` only adds to an instruction, and cannot stand in for one that is blank.
        if name != "input" and not is_blank(cell := look_up(values, name)) and cell != []:
            return name
    if not present and "text" in values and (not template or "prompt" in _named_in(template)):
        return "text"
    return present[0] if present else None


def are_openings(rows: Iterable[Row]) -> bool:
    """Tell whether last messages open the response. Replies mostly give a final answer away."""
    balance = 0
    for row in rows:
        for last in own_messages(row.values, "prompt", row.where)[-1:]:
            if last["role"] == "assistant":
                text = last["content"].strip()
                answer = plain_answer(answer_cell(row.values, ANSWER_COLUMNS)[1])
                gives = text == answer or answer_in(text) != text or re.fullmatch(r"-?\d+", text)
                balance += -1 if gives else 1
    return balance > 0


def _questions_apart(rows: Iterable[Row], column: str, name: str) -> tuple[bool, bool]:
    """Return whether questions that their prompts lack share those prompts, and are the rule."""
    prompts, questions, balance = set(), set(), 0
    for row in rows:
        messages, question = own_messages(row.values, column, row.where), row.values.get(name)
        if is_apart := isinstance(question, str) and not _has_text(messages, question):
            prompts.add(hash(_all_text(messages)))
            questions.add(hash(question))
        balance += 1 if is_apart else -1
    is_shared = len(prompts) < len(questions) * 0.75 or (len(prompts) == 1 and balance >= 0)
    return is_shared, balance > 0


def _paragraphs(cell: Any) -> list[str]:
    """Read a list of texts, or HotpotQA's titles and sentences. Other forms may hold answers."""
    if isinstance(cell, dict):
        titles, bodies = cell.get("title"), cell.get("sentences", cell.get("content"))
        if isinstance(titles, list) and isinstance(bodies, list):
            cell = list(zip(titles, bodies, strict=False))
    texts = []
    for item in cell if isinstance(cell, list) else ():
        match item:
            case str():
                texts.append(item)
            case [str(title), list(sentences)]:
                texts.append(f"{title}: {' '.join(str(x).strip() for x in sentences)}")
            case _:
                return []
    return texts


def _all_text(messages: list[Message]) -> str:
    return "\n".join(message["content"] for message in messages)


def _has_text(messages: list[Message], text: str) -> bool:
    """Compare only the start, and without spaces, since a prompt may have been reformatted."""
    return "".join(text[:80].split()) in "".join(_all_text(messages).split())


def _has_word(text: str, word: str) -> bool:
    return word in text and bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text))


def is_media(item: Any) -> bool:
    """Tell whether an item is media, as `image` may also name a container or a size."""
    if isinstance(item, dict):
        return any(is_media(x) for x in item.values())
    if isinstance(item, str):
        return item.startswith("http") or bool(_MEDIA_FILE.search(item[:2000]))
    return not isinstance(item, int | float | None)


def _named_in(template: str | None) -> set[str]:
    return {column_name(name) for name in _PLACEHOLDER.findall(template or "")}


def _fields_of(values: Mapping[str, Any]) -> dict[str, Any]:
    # `\boxed{answer}` in a template is an instruction, and must not give the answer away.
    return {x: values[x] for x in values if x not in FIRST_ANSWER_COLUMNS or x == "target"}


def _in_one_form(cell: Any, row: Row) -> Any:
    """Return what a cell would be in any file format. A table holds a list as JSON or Python."""
    if row.delimiter and isinstance(held := structure_in(cell), list | dict):
        forms = (
            json.dumps(held, default=str, ensure_ascii=x, skipkeys=True) for x in (False, True)
        )
        cell = held if cell == repr(held) or cell in forms else cell
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date()
    if isinstance(cell, list | dict):
        return canonical(cell)
    return None if isinstance(cell, float) and is_blank(cell) else cell


def _as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
