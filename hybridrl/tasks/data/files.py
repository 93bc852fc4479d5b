"""Rows from a local file or folder, in the format that each file's suffix names."""

import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from hybridrl.core.config.data import PROMPT_COLUMNS
from hybridrl.core.errors import InputError
from hybridrl.tasks.data import row as limits
from hybridrl.tasks.data.row import Row, is_blank, make_row, too_deep, too_large
from hybridrl.tasks.data.tables import read_table

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "eval": "validation",
}
_BATCH_BYTES = 1 << 29
_METADATA = ("dataset_info.json", "dataset_infos.json", "metadata.json", "config.json")
_WRAPPERS = ("data", "rows", "examples", "items", "records", "questions", "problems")
# Files that were joined end to end have byte-order marks between their rows.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_UNDECODED = re.compile("[\x00\udc80-\udcff]")

Narrowing = Callable[[Any], Any]


def read_rows(
    path: str | Path, expected_columns: Collection[str] = (), encoding: str = "utf-8"
) -> Iterator[Row]:
    """Yield a file's rows that are not blank. `expected_columns` help to find a table's header."""
    path = Path(path).expanduser()
    found = False
    try:
        for row in _read(path, expected_columns, encoding):
            if not all(map(is_blank, row.values.values())):
                found = True
                yield row
    except FileNotFoundError:
        raise InputError(f"The file {path} does not exist.") from None
    except UnicodeError as error:
        raise _not_text(str(path), str(error), encoding) from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise InputError(f"Cannot read {path}: {reason}.") from None
    if not found:
        raise InputError(f"{path} has no rows.")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def files_in(folder: Path, splits: Sequence[str], split_required: bool) -> list[Path]:
    """List the files of the first of `splits` that is there, or all if none names a split."""
    words = {
        path: re.split(r"[\W_]+", str(path.relative_to(folder)).lower())
        for path in sorted(folder.rglob("*"))
        if suffix_of(path) in SUFFIXES
        and path.is_file()
        and path.name not in _METADATA
        and not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
    }
    if not words:
        raise InputError(f"The folder {folder} has no {', '.join(SUFFIXES)} file.")
    for split in splits:
        wanted = "_" + "_".join(_canonical(re.split(r"[\W_]+", split.lower()))) + "_"
        if files := [x for x in words if wanted in "_" + "_".join(_canonical(words[x])) + "_"]:
            return files
    present = {_SPLIT_WORDS[x] for name in words.values() for x in name if x in _SPLIT_WORDS}
    if present or split_required:
        raise InputError(
            f"The folder {folder} has no file of the split {' or '.join(splits)}. Name a file"
            + (
                f", or set the source's 'split' to {' or '.join(sorted(present))}."
                if present
                else "."
            )
        )
    return list(words)


def _canonical(words: list[str]) -> list[str]:
    return [_SPLIT_WORDS.get(word, word) for word in words]


def _read(path: Path, expected_columns: Collection[str], encoding: str) -> Iterator[Row]:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a pipe or a device. Save the rows to a file.")
    suffix = suffix_of(path)
    # A spreadsheet names its tab-separated text .txt.
    if path.is_file() and suffix not in (*SUFFIXES, ".txt"):
        raise InputError(
            f"{path} is in no format that is read. Save it as one of {', '.join(SUFFIXES)}, "
            "under that suffix, which .gz may follow."
        )
    opener: Callable[..., IO[Any]] = gzip.open if path.suffix.lower() == ".gz" else open
    if suffix == ".parquet":
        with opener(path, "rb") as file:
            yield from _read_parquet(file, path)
        return
    # Bytes that do not decode pass as surrogates, so that `_check_decoded` can name their line.
    with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
        if suffix == ".json":
            yield from _read_json(file, path)
        elif suffix in (".jsonl", ".ndjson"):
            yield from _read_json_lines(_lines(file, path), path)
        else:
            yield from read_table(_lines(file, path), path, expected_columns)


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    lines = iter(lambda: file.readline(limits.MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        _check_decoded(line, path, number, file)
        if len(line) > limits.MAX_ROW_CHARACTERS:
            raise too_large(f"{path}, row {number}")
        yield line.lstrip("\ufeff\x1a")


def _check_decoded(text: str, path: Path, first_line: int, file: Any) -> None:
    if (not text.isascii() or "\x00" in text) and (bad := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        raise _not_text(f"{path}, line {line}", f"byte 0x{ord(bad[0]) & 0xFF:02x}", file.encoding)


def _not_text(where: str, fault: str, encoding: str) -> InputError:
    unset = "" if encoding == "utf-8" else " and remove data.encoding"
    return InputError(
        f"{where}: not {encoding} text ({fault}). Save the file as UTF-8{unset}, or set "
        "data.encoding to the one that it has, such as cp1252 or utf-16."
    )


def _read_json_lines(lines: Iterable[str], path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        where, at, line = f"{path}, row {number}", 0, line.rstrip("\n")
        while (at := _skip_gap(line, at)) < len(line):
            try:
                record, at = _decode_row(line, at, where)
            except json.JSONDecodeError as error:
                hint = " If a row spans lines, name the file .json." * (error.pos == len(line))
                raise _not_json(error, where, number, hint) from None
            yield make_row(record, where)


def _read_json(file: IO[str], path: Path) -> Iterator[Row]:
    """Read an array of rows, rows one after another, or rows wrapped as in {"data": [...]}.

    `json.load` would build all of a huge row before it could be refused, so the decoder sees only
    a little more text at a time than a row may have.
    """
    most = limits.MAX_ROW_CHARACTERS
    text, at, lines_before, is_array, has_more = "", 0, 0, False, True
    for number in itertools.count(1):
        while (at := _skip_gap(text, at)) + most >= len(text) and has_more:
            lines_before += text.count("\n", 0, at)
            more = file.read(most + most // 8 - (len(text) - at))
            _check_decoded(more, path, lines_before + text.count("\n", at) + 1, file)
            text, at, has_more = text[at:] + more, 0, bool(more)
        if number == 1 and (is_array := text.startswith("[", at)):
            at = _skip_gap(text, at + 1)
        if is_array and text.startswith("]", at):
            if _skip_gap(text, at + 1) < len(text):
                raise InputError(f"{path}: text follows the end of the array.")
            return
        if at == len(text) and not is_array:
            return
        where = f"{path}, row {number}"
        try:
            record, at = _decode_row(text, at, where)
        except json.JSONDecodeError as error:
            if has_more and (error.pos - at > most or error.msg.startswith("Unterminated")):
                raise too_large(where) from None
            raise _not_json(error, where, lines_before + error.lineno) from None
        wrapped = None if is_array else _wrapped_rows(record)
        for place, each in enumerate(wrapped or [record], number):
            yield make_row(each, f"{path}, row {place}")


def _skip_gap(text: str, at: int) -> int:
    return gap.end() if (gap := _BETWEEN_ROWS.match(text, at)) else at


def _decode_row(text: str, at: int, where: str) -> tuple[Any, int]:
    try:
        return DECODER.raw_decode(text, at)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:
        raise InputError(f"{where}: {str(error).partition(':')[0]}.") from None


def _not_json(error: json.JSONDecodeError, where: str, line: int, hint: str = "") -> InputError:
    found = error.doc[error.pos : error.pos + 40].partition("\n")[0]
    return InputError(
        f"{where}: not valid JSON: {error.msg.removesuffix(' at')} at line {line}, column "
        + f"{error.colno}{f' ({found!r})' if found else ''}."
        + (" Write each backslash twice." if "escape" in error.msg else hint)
    )


def _wrapped_rows(record: Any) -> list[Any] | None:
    if isinstance(record, dict) and record.keys().isdisjoint(PROMPT_COLUMNS):
        for rows in map(record.get, _WRAPPERS):
            if isinstance(rows, list) and rows and isinstance(rows[0], dict):
                return rows
    return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key '{key}' is given twice")
            seen.add(key)
    return record


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=lambda _: None)
"""Refuses a key that is given twice, and reads NaN as null."""


def _read_parquet(file: IO[bytes], path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number = 1
    try:
        # Without a buffer, Arrow reads all of a row group at once, and that may be the whole file.
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        narrow = narrowing(parquet.schema_arrow)
        for batch in _batches(parquet):
            # No row within the limits takes this much, so it need not be copied to be measured.
            if len(batch) == 1 and batch.nbytes > 8 * limits.MAX_ROW_CHARACTERS:
                raise too_large(f"{path}, row {number}")
            for record in batch.to_pylist(maps_as_pydicts="strict"):
                yield arrow_row(record, f"{path}, row {number}", narrow)
                number += 1
    except MemoryError:
        raise too_large(f"{path}, row {number} or one soon after it") from None
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from None


def _batches(file: Any) -> Iterator[Any]:
    """Read few rows at once from a large group. A value that repeats is stored once, so each row
    may be as large as its whole group."""
    for group in range(file.num_row_groups):
        size = max(1, file.metadata.row_group(group).total_byte_size)
        rows = min(256, max(1, _BATCH_BYTES // size))
        yield from file.iter_batches(rows, [group], use_threads=False)


def arrow_row(record: Any, where: str, narrow: Narrowing | None) -> Row:
    """Make a row from Arrow, which gives a float32 of 0.1 to Python as 0.10000000149011612."""
    row = make_row(record, where)
    if narrow is None:
        return row
    values = dict(zip(row.values, narrow(record).values(), strict=True))
    return replace(row, values=values, widened=row.values)


def narrowing(fields: Iterable[Any]) -> Narrowing | None:
    """Return a function that puts a record's float32 numbers in their shortest form.

    `fields` is a schema or a struct. The result is None if it holds no such numbers.
    """
    inner = {field.name: narrow for field in fields if (narrow := _for_type(field.type))}

    def narrow_all(record: dict[str, Any]) -> dict[str, Any]:
        return {k: inner[k](x) if k in inner and x is not None else x for k, x in record.items()}

    return narrow_all if inner else None


def _for_type(kind: Any) -> Narrowing | None:
    from pyarrow import types

    if types.is_float32(kind) or types.is_float16(kind):
        number = np.float32 if types.is_float32(kind) else np.float16
        return lambda value: float(str(number(value)))
    if types.is_struct(kind):
        return narrowing(kind)
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and (narrow := _for_type(kind.value_type)):
        return lambda items: [None if item is None else narrow(item) for item in items]
    return None
