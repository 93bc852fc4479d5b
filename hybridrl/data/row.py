"""One row of any source, before its layout is understood, and the limits on it."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hybridrl.errors import InputError

MAX_ROW_CHARACTERS = 64_000_000
MAX_NESTING = 64


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]
    """The cells, under column names that `column_name` has normalised."""
    where: str
    """For messages: "file, row N"."""
    total: int | None = None
    """How many rows its source has, where that is known before they are read."""


@functools.lru_cache(maxsize=1024)
def column_name(text: str) -> str:
    """` Ground Truth` and `ground-truth` are both `ground_truth`."""
    return re.sub(r"[\s-]+", "_", re.sub("[\ufeff\u200b]", "", text).strip().lower())


def make_row(record: Any, where: str) -> Row:
    if not isinstance(record, Mapping):
        raise InputError(
            f"{where}: a row must have named columns, as in "
            f'{{"prompt": "...", "answer": "..."}}, but this is {record!r:.60}.'
        )
    values = {}
    for key, value in record.items():
        name = column_name(str(key))
        if name in values:
            raise InputError(f"{where}: two columns are called '{name}'. Rename or remove one.")
        if isinstance(value, list | dict) and _is_too_deep(value):
            raise too_deep(f"{where}, column '{name}'")
        values[name] = value
    return Row(values, where)


def is_blank(value: Any) -> bool:
    """Null, empty text, and the NaN that pandas writes for both."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Shorten it, or look for a quote or bracket that is never closed."
    )


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, list | dict)
        ]
        if not level:
            return False
    return True
