"""The recipe's `data` section."""

import codecs
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_serializer, field_validator, model_validator

from hybridrl.core.config.section import OneOrMany, Section

PROMPT_COLUMNS = (
    "messages",
    "prompt",
    "conversations",
    "question",
    "problem",
    "instruction",
    "query",
    "input",
)
"""Where a row's prompt is looked for, in this order."""

AnswerFormat = Literal["auto", "decimal_point", "decimal_comma", "as_written"]
OptionKey = Literal["auto", "label", "text", "index_from_0", "index_from_1"]


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("name an encoding that Python knows, such as cp1252 or utf-16") from None
    return codecs.lookup(name).name


def usable_marks(marks: list[str]) -> list[str]:
    marks = [mark.strip() for mark in marks]
    if len(marks) not in (2, 3) or not all(marks) or len(set(marks)) < len(marks):
        raise ValueError("give two or three different marks, as in ['<think>', '</think>']")
    return marks


ReasoningMarks = Annotated[list[str], OneOrMany, AfterValidator(usable_marks)]
Encoding = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_known_encoding)]


class Source(Section):
    """One data set, and its part in a mix."""

    path: str | None = Field(default=None, min_length=1)
    """A file, a folder, or a hub data set as owner/name."""
    rows: Any = Field(default=None, repr=False)
    """The rows themselves, in place of `path`: a list of mappings, a DataFrame or a data set."""
    name: str | None = Field(default=None, min_length=1)
    """The name in metrics. Default: each row's data_source or dataset, else taken from `path`."""
    config: str | None = None
    """The config of a hub data set, or the subfolder of a folder."""
    revision: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """The branch, tag or commit of a hub data set."""
    split: str | None = None
    """Default: train for `data.train`; test or validation for `data.eval`."""
    weight: float | None = Field(default=None, gt=0)
    """This source's share of the training prompts, relative to the other sources' weights."""
    fraction: float | None = Field(default=None, gt=0, le=1000)
    """Use this share of the rows. Above 1, rows repeat."""
    count: int | None = Field(default=None, gt=0)
    """Use this many rows. Above the source's size, rows repeat."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Like `data.columns`, for this source alone."""
    encoding: Encoding | None = None
    """Like `data.encoding`, for this source alone."""
    answer_format: AnswerFormat | None = None
    """Like `data.answer_format`, for this source alone."""
    option_key: OptionKey | None = None
    """Like `data.option_key`, for this source alone."""
    reward: str | None = None
    """The reward for this source's rows: a built-in name or file.py:function."""

    @field_validator("path", mode="before")
    @classmethod
    def _path_as_text(cls, path: Any) -> Any:
        return os.fspath(path) if isinstance(path, os.PathLike) else path

    @field_validator("rows", mode="before")
    @classmethod
    def _frame_as_list(cls, rows: Any) -> Any:
        return _rows_of_frame(rows) if _is_frame(rows) else rows

    @field_serializer("rows", when_used="json-unless-none")
    def _rows_as_list(self, rows: Any) -> list[Any]:
        return list(rows)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.path is None) == (self.rows is None):
            raise ValueError("a source needs either 'path' or 'rows'")
        if not (self.rows is None or isinstance(self.rows, list | tuple) or _is_dataset(self.rows)):
            raise ValueError("'rows' must be a list of mappings, a DataFrame or a datasets.Dataset")
        if self.fraction and self.count:
            raise ValueError("give 'fraction' or 'count', not both")
        return self


class DataSettings(Section):
    """Where the prompts come from, and how they are put to the model."""

    train: list[Source] | None = None
    """A file, a folder, a hub data set, a source with settings of its own, or a list of them."""
    eval: list[Source] | None = None
    """Like `train`. Each source is a set that is reported apart, so `weight` has no effect."""
    encoding: Encoding = "utf-8"
    """The encoding of text files, such as cp1252 or utf-16. A byte-order mark is skipped."""
    max_prompt_tokens: int = Field(default=1024, gt=0)
    """Longer prompts, with their chat template, are dropped and counted. In `data.eval` they
    count as wrong, and there the default is all that the model's context leaves."""
    max_row_tokens: int | None = Field(default=None, gt=1)
    """Longer rows, with their replies, are dropped and counted. Default: the model's context."""
    max_image_pixels: int | None = Field(default=None, ge=1024)
    """Larger images are scaled down to this many pixels. Default: as the model's processor does."""
    min_reward: float | None = None
    """Keep only the rows, such as a run's `rollouts/`, whose `reward` is at least this."""
    shuffle: bool = True
    """Draw a new order in each epoch, from `run.seed`."""
    eval_fraction: float = Field(default=0.0, ge=0, lt=1)
    """Hold this share of each training source out, as the evaluation set `held_out`."""
    system_prompt: str | None = None
    """The system message of every prompt. It replaces a row's own."""
    prompt_template: str | None = None
    """Text of the last user message, in which {prompt} and any {column} are filled in."""
    chat_template: str | None = Field(default=None, min_length=1)
    """In place of the model's own: a Jinja file, Jinja text, `chatml`, `llama3`, `tulu`,
    `zephyr`, or `plain` for a base model."""
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    """Arguments to the chat template, such as {enable_thinking: false}."""
    reasoning_marks: ReasoningMarks | None = None
    """The texts that open and close reasoning, and any header that the reply then has. Default:
    as the chat template writes them."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Where to find columns that go by other names: {prompt: task, answer: meta.gold}."""
    hide: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """Columns to keep out of the prompt, such as context, choices or images. Rewards get them."""
    answer_format: AnswerFormat = "auto"
    """The decimal mark of answers. `as_written` leaves each answer's text as it is, and whole."""
    option_key: OptionKey = "auto"
    """How an answer names one of its row's options. Default: as the source's answers show."""

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _as_sources(cls, value: Any) -> Any:
        return as_sources(value)

    @field_validator("eval")
    @classmethod
    def _check_eval(cls, sources: list[Source] | None) -> list[Source] | None:
        names = [source.name for source in sources or () if source.name]
        if len(set(names)) < len(names):
            raise ValueError(f"each set needs a name of its own (got {', '.join(names)})")
        return sources


def as_sources(value: Any) -> list[Any] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or (value and _is_row(value[0])):
        value = [value]
    return [_as_source(item) for item in value] or None


def _is_dataset(value: Any) -> bool:
    return hasattr(value, "features") and hasattr(value, "num_rows")


def _is_frame(value: Any) -> bool:
    """Know a DataFrame of pandas or Polars by its methods, so that neither is imported."""
    return hasattr(type(value), "columns") and hasattr(type(value), "to_dict")


def _rows_of_frame(frame: Any) -> list[dict[Any, Any]]:
    """Return the rows without the index. A missing cell is None, and not NaN."""
    if hasattr(type(frame), "to_dicts"):
        return list(frame.to_dicts())
    if twice := [str(name) for name in frame.columns[frame.columns.duplicated()]]:
        raise ValueError(f"the DataFrame has the column {twice[0]} twice. Rename or drop one")
    cells = frame.astype(object)
    for name in frame.select_dtypes(["float16", "float32"]):  # Or 0.1 would become 0.100000001.
        cells[name] = frame[name].to_numpy(na_value=float("nan")).astype(str).astype(float).tolist()
    return list(cells.astype(object).where(frame.notna(), None).to_dict("records"))


def _is_row(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    keys = {str(key).strip().lower() for key in item}
    return not keys.isdisjoint(PROMPT_COLUMNS) or keys.isdisjoint({"path", "rows", "split"})


def _as_source(item: Any) -> Any:
    if isinstance(item, str | os.PathLike):
        return {"path": item}
    if isinstance(item, list | tuple) or _is_dataset(item) or _is_frame(item):
        return {"rows": item}
    if isinstance(item, Mapping) and item and all(map(_is_dataset, item.values())):
        if "rows" not in item:
            raise ValueError(f"pick one of this data set's splits: {', '.join(item)}")
    elif not isinstance(item, Mapping | Source):
        raise ValueError(f"give a file, a folder, a hub data set or a list (got {item!r:.60})")
    return item
