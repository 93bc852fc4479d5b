"""What a row means: which columns make its prompt and its answer, and whose reward it takes."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from hybridrl.core.config.data import PROMPT_COLUMNS, DataSettings
from hybridrl.core.errors import InputError
from hybridrl.core.prompt import Prompt
from hybridrl.tasks.cells import answer_in, parse_cell, plain_answer
from hybridrl.tasks.data.answers import (
    ANSWER_COLUMNS,
    FIRST_ANSWER_COLUMNS,
    KEY_COLUMNS,
    answer_cell,
    read_answer,
)
from hybridrl.tasks.data.conversation import Conversation, EmptyPromptError, own_messages, words_of
from hybridrl.tasks.data.options import (
    Keys,
    Options,
    label_of_index,
    named_by,
    options_in_prompt,
    options_of,
)
from hybridrl.tasks.data.row import FEW, Row, Survey, Tally, column_name, is_blank, look_up

log = logging.getLogger("hybridrl")

KNOWN_COLUMNS = (*PROMPT_COLUMNS, *ANSWER_COLUMNS, "response", "data_source", "dataset")

_ID_COLUMNS = ("id", "task_id", "unique_id", "question_id", "problem_id", "uuid", "uid", "key")
_STRUCTURED_COLUMNS = ("reward_model", "extra_info", "instruction_id_list", "kwargs")
_VERIFIERS = {
    "gsm8k": r"gsm8k",
    "math": r"(hendrycks_|competition_|dapo_)?math(_?500|_lighteval|_dapo(_reasoning)?|_17k)?"
    r"|aime([\d_]\w*)?|numina_\w+",
    "ifeval": r"ifeval(_old)?",
    "code": r"code(_stdio|_?contests)?|(openai_)?humaneval|apps|codeforces|taco",
}
_ABSENT = object()


def understand_rows(
    rows: Callable[[], Iterable[Row]],
    settings: DataSettings,
    require_prompt: bool = True,
    first_rules: bool = False,
) -> Iterator[tuple[Prompt, Row]]:
    """Give each row of one source as a prompt without tokens.

    `rows` is called again where a row leaves open what the others may settle. A prompt's `source`
    is its data set's name, if the row has one. A run that began under `first_rules` keeps its
    prompts and answers, and is told of the first row that a new run would read otherwise.
    """

    def mapped() -> Iterator[Row]:
        return (with_mapped_columns(row, settings.columns) for row in rows())

    survey, todays = Survey(mapped, first_rules), Survey(mapped) if first_rules else None
    empty, first, total = Tally(), "", 0
    for row in rows():
        total += 1
        try:
            prompt = understand_row(row, settings, survey, require_prompt)
        except EmptyPromptError as error:
            empty.add(row.where)
            first = first or str(error)
            continue
        if todays and not _is_read_alike(prompt, row, settings, todays):
            todays = None
            log.warning(
                f"{row.where}: a new run would read this row otherwise, as `hybridrl data` shows. "
                "This run keeps the prompts and answers that it began with."
            )
        yield prompt, row
    counted = f"{empty.count:,} of {total:,} rows have an empty prompt"
    if empty.count > FEW * total:
        raise InputError(f"{first}\n{counted}: {empty}")
    if empty.count:
        log.warning(f"{counted}, and are left out: {empty}")


def _is_read_alike(old: Prompt, row: Row, settings: DataSettings, survey: Survey) -> bool:
    with contextlib.suppress(InputError):
        new = understand_row(row, settings, survey)
        return (new.messages, new.answer, new.template_args) == (old.messages, old.answer, {})
    return False


def understand_row(
    read: Row, settings: DataSettings, survey: Survey, require_prompt: bool = True
) -> Prompt:
    if old := survey.first_rules:
        read = dataclasses.replace(read, values=read.widened or read.values)
    row = with_mapped_columns(read, settings.columns)
    values = row.values
    mapping = {column_name(ours): column_name(theirs) for ours, theirs in settings.columns.items()}
    known: tuple[str, ...] = FIRST_ANSWER_COLUMNS if old else ANSWER_COLUMNS
    names = ("answer",) if "answer" in mapping else known
    keys = names if "answer" in mapping or old else (*names, *KEY_COLUMNS)
    talk = Conversation(row, settings, mapping.get("prompt"), survey)
    if require_prompt:
        talk.refuse_media()
        talk.refuse_bare_input()

    columns = {x: values[x] for x in values if x not in ("prompt", "messages", "answer")}
    if isinstance(values.get("prompt"), str) and talk.was_text:
        columns.setdefault("prompt_text", values["prompt"])
    answer_format = settings.answer_format
    if options := _options(row, keys, talk, survey):
        columns = _with_options(options, row, keys, talk, settings.option_key, survey) | columns
        names, answer_format = keys, "as_written" if "right_label" in columns else answer_format
    else:
        talk.show_written_options()
        columns = label_of_index(answer_cell(values, names)[1], settings.option_key) | columns
    name, cell = answer_cell(values, names)
    answer = read_answer(row, names, answer_format, survey)
    talk.finish(require_prompt)

    uses = dict(talk.uses)
    if name:
        uses[name] = "answer"
    elif talk.reply:
        cell = answer = talk.reply.strip()
        answer = answer if settings.answer_format == "as_written" else answer_in(answer)
        uses[talk.column or ""] = "prompt, with its last reply as the answer"
    for column, use in row.dialogue.uses.items() if row.dialogue else ():
        uses[column] = f"{use} and answer" if column == name else use
    if isinstance(answer, str):
        columns.setdefault("answer_text", cell if isinstance(cell, str) else answer)
    data_set = data_set_of(columns)
    if data_set:
        uses.setdefault("data_source" if values.get("data_source") else "dataset", "source's name")
    if own_id := next((x for x in _ID_COLUMNS if x in values and _is_id(values[x])), None):
        uses.setdefault(own_id, "id")
    unused = {theirs: f"column {ours}" for ours, theirs in mapping.items()}
    # A table holds verl's mappings as text, which `row` has parsed.
    published = ((row if x in _STRUCTURED_COLUMNS else read).values[x] for x in read.values)
    return Prompt(
        talk.messages,
        answer,
        columns,
        data_set or "train",
        _verifier_of(data_set),
        id=str(values[own_id]) if own_id else os.path.basename(row.where),
        cells=dict(zip(read.names or read.values, published, strict=False)),
        prompt_was_text=talk.was_text,
        uses=unused | {mapping.get(name, name): use for name, use in uses.items()},
        template_args=talk.template_args,
    )


def _is_id(value: Any) -> bool:
    return isinstance(value, str | int) and not is_blank(value)


def _options(row: Row, keys: tuple[str, ...], talk: Conversation, survey: Survey) -> Options | None:
    options = options_of(row.values, keys)
    if options and options.right is not None:
        listed = options_in_prompt(talk.question)
        if listed and sorted(listed.texts) == sorted(options.texts):
            right = listed.texts.index(options.texts[options.right])
            return dataclasses.replace(listed, columns=options.columns, right=right)
    if options or survey.first_rules:
        return options
    # Options that are only in the prompt matter where the answer is a label, or may be an index.
    key = str(plain_answer(answer_cell(row.values, keys)[1]))
    if re.fullmatch(r"[A-Z]|\([A-Z]\)", key):
        options = options_in_prompt(talk.question)
        return options if options and key.strip("()") in options.labels else None
    if key.isdecimal():
        options = options_in_prompt(talk.question)
    return options if options and survey.settle(_all_list_options, talk.column) else None


def _options_listed(row: Row, column: str | None) -> Options | None:
    messages = own_messages(row.values, column, row.where)
    asked = [message["content"] for message in messages if message["role"] == "user"]
    return options_in_prompt(asked[-1]) if asked else None


def _all_list_options(rows: Iterable[Row], column: str | None) -> bool:
    return all(_options_listed(row, column) for row in rows)


def _keys_of(rows: Iterable[Row], keys: tuple[str, ...], listed_in: str | None) -> Keys:
    def keyed() -> Iterator[tuple[Any, Options]]:
        for row in rows:
            options = options_of(row.values, keys) or _options_listed(row, listed_in)
            if options and (cell := answer_cell(row.values, keys)[1]) is not None:
                yield cell, options

    return Keys(keyed())


def _with_options(
    options: Options, row: Row, keys: tuple[str, ...], talk: Conversation, way: str, survey: Survey
) -> dict[str, Any]:
    """Show the options if the prompt lacks them, and return the columns that describe them."""
    cell = answer_cell(row.values, keys)[1]
    places = {} if cell is None else named_by(cell, options)
    if options.right is not None:
        way = "text"
    elif way == "auto" and list(places) in (["label"], ["text"]) and not str(cell).isdecimal():
        way = next(iter(places))
    elif way == "auto" and cell is not None:
        settled = survey.settle(_keys_of, keys, None if options.columns else talk.column)
        try:
            way = settled.way_of(cell, options, row) or ""
        except InputError:
            if not survey.first_rules:
                raise
            way = next((x for x in ("text", "index_from_0") if x in places), "")
    # A list of which the answers name no item may be something else, such as a puzzle's numbers.
    if way or not options.are_numbers:
        options = talk.show_options(options, by_text=way == "text")
    right = {"right_label": options.labels[places[way]]} if way in places else {}
    return {"option_labels": options.labels, "option_texts": options.texts, **right}


def question_of(
    row: Row, mapping: Mapping[str, str], prompt_template: str | None, first_rules: bool
) -> list[str]:
    """Return what a prompt's repeats share, in the row's words, however it is put to a model."""
    if first_rules:
        row = dataclasses.replace(row, values=row.widened or row.values)
    if not (row.dialogue and row.dialogue.logged):
        row = with_mapped_columns(row, mapping)
    is_mapped = "prompt" in map(column_name, mapping)
    return words_of(row, is_mapped, prompt_template, first_rules)


def data_set_of(columns: Mapping[str, Any]) -> str:
    """Return the name that verl or open-instruct gives to the row's data set, or ""."""
    name = columns.get("data_source") or columns.get("dataset")
    if isinstance(name, list) and len(name) == 1:
        name = name[0]
    return name.strip() if isinstance(name, str) else ""


@functools.lru_cache(maxsize=1024)
def _verifier_of(data_set: str) -> str | None:
    name = column_name(data_set.rpartition("/")[2])
    return next((x for x, pattern in _VERIFIERS.items() if re.fullmatch(pattern, name)), None)


def with_mapped_columns(row: Row, mapping: Mapping[str, str]) -> Row:
    values = dict(row.values)
    for ours, theirs in mapping.items():
        value = look_up(row.values, column_name(theirs), _ABSENT)
        if value is _ABSENT:
            raise InputError(
                f"{row.where}: there is no column '{theirs}', which columns.{ours} names. "
                f"The row has: {', '.join(row.values):.300}."
            )
        values[column_name(ours)] = value
    for name in _STRUCTURED_COLUMNS:
        if isinstance(values.get(name), str):
            values[name] = parse_cell(values[name])
    return Row(values, row.where, delimiter=row.delimiter, dialogue=row.dialogue, images=row.images)
