"""From the recipe's sources to their rows, wherever those are kept."""

import contextlib
import dataclasses
import datetime
import decimal
import functools
import json
import logging
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hybridrl.backends.hf.hub_calls import cause_of, retried, suggestion_for
from hybridrl.core.config.data import DataSettings, Source
from hybridrl.core.errors import HubUnavailableError, InputError
from hybridrl.core.images import as_png, data_url, is_pillow_image
from hybridrl.core.prompt import Prompt
from hybridrl.tasks.data.files import (
    DECODER,
    SUFFIXES,
    arrow_row,
    files_in,
    narrowing,
    read_rows,
    suffix_of,
)
from hybridrl.tasks.data.image_cells import ImageReader
from hybridrl.tasks.data.layouts import data_set_of, understand_rows
from hybridrl.tasks.data.replies import REPLY_COLUMNS
from hybridrl.tasks.data.row import Row, checked_size, column_name, is_blank
from hybridrl.tasks.data.screening import ReplyRules, understand_dialogues
from hybridrl.tasks.data.templates import read_chat_template

log = logging.getLogger("hybridrl")

_DEFAULT_SPLITS = {"train": ("train",), "eval": ("test", "validation")}
_HUB_NAME = re.compile(r"(?!(data|datasets?)/)\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (*SUFFIXES, ".txt", ".xlsx", ".xls", ".arrow", ".zip", ".zst", ".yaml")
_GENERIC_NAME = re.compile(r"(train|test|val|valid|validation|dev|eval|data|prompts)([-_]\d.*)?")
_TIMEOUT_S = 10


def check_files(settings: DataSettings) -> None:
    """Raise an InputError if a local file that `settings` names is missing."""
    for role in _DEFAULT_SPLITS:
        for source in getattr(settings, role) or ():
            if source.path and not _is_hub_name(source.path):
                _local_path(source.path, role)
    read_chat_template(settings.chat_template)


def as_files(settings: DataSettings, folder: Path) -> tuple[DataSettings, dict[Path, Any]]:
    """Return settings that name a file under `folder` in place of each list of rows from Python,
    and the rows that each of those files must hold."""
    changed, files = {}, {}
    for role in _DEFAULT_SPLITS:
        changed[role] = sources = list(getattr(settings, role) or ())
        for index, source in enumerate(sources):
            if source.rows is not None:
                # The file's name gives the source the default name that it had before.
                path = folder.absolute() / f"{role}-{index + 1}/{_default_name(source)}.jsonl"
                update = {"rows": None, "path": str(path), "split": None, "config": None}
                update["encoding"] = None if settings.encoding == "utf-8" else "utf-8"
                sources[index], files[path] = source.model_copy(update=update), source.rows
    return settings.model_copy(update={k: v for k, v in changed.items() if v}), files


def understand_sources(
    settings: DataSettings,
    role: str = "train",
    first_rules: bool = False,
    guess: bool = True,
    replies: ReplyRules | None = None,
) -> Iterator[tuple[str, Iterator[tuple[Prompt, Row]]]]:
    """Yield the name of each source of "train" or "eval", and its prompts with their rows.

    With `guess`, a row whose data set's name says which verifier it needs gets that one.
    With `replies`, each row has its `dialogue`.
    """
    sources = getattr(settings, role) or ()
    taken = {source.name for source in sources}
    by_file = role == "eval" and not first_rules
    wishes = _names_of_sets(sources) if by_file else map(_default_name, sources)
    for source, wish in zip(sources, wishes, strict=True):
        name = source.name or unused_name(wish, taken)
        taken.add(name)
        yield name, _prompts_of(source, name, role, settings, first_rules, guess, replies)


def unused_name(wish: str, taken: Iterable[str]) -> str:
    name, number = wish, 1
    while name in taken:
        number += 1
        name = f"{wish}-{number}"
    return name


def _prompts_of(
    source: Source,
    name: str,
    role: str,
    settings: DataSettings,
    first_rules: bool,
    guess: bool,
    replies: ReplyRules | None,
) -> Iterator[tuple[Prompt, Row]]:
    own = source.model_dump(include={"answer_format", "option_key", "encoding"}, exclude_none=True)
    settings = settings.model_copy(update={"columns": settings.columns | source.columns, **own})
    read = _open(source, role, settings, first_rules, REPLY_COLUMNS if replies else ())
    images = ImageReader(settings)
    rows = read if first_rules else lambda: images.rows(read())
    if replies:
        understood = understand_dialogues(rows, settings, replies, name, evaluated=role == "eval")
    else:
        understood = understand_rows(rows, settings, first_rules=first_rules)
    for prompt, row in understood if first_rules else images.placed(understood):
        label = source.name or data_set_of(prompt.columns) or name
        reward = source.reward or (prompt.reward if guess else None)
        # Rows from Python have the ids that they will have in the run folder's copy.
        own_id = prompt.id if source.path else prompt.id.replace(f"data.{role},", "rows.jsonl,")
        yield dataclasses.replace(prompt, source=label, reward=reward, id=own_id), row


def _open(
    source: Source,
    role: str,
    settings: DataSettings,
    first_rules: bool,
    known_columns: Sequence[str],
) -> Callable[[], Iterator[Row]]:
    """Return a function that gives the source's rows from the first, each time it is called."""
    splits = (source.split,) if source.split else _DEFAULT_SPLITS[role]
    if source.path is None:
        # Through JSON, so that these rows are exactly those that the run's folder keeps.
        lines = functools.partial(json_lines, source.rows, role, first_rules)
        return lambda: _numbered(map(DECODER.decode, lines()), f"data.{role}")
    if _is_hub_name(source.path):
        records = _open_hub(source.path, source.config, splits, source.revision)
        return functools.partial(_numbered, records, source.path)
    if source.revision:
        raise InputError(f"data.{role}: only a hub data set has a 'revision', not {source.path}.")

    def read(files: list[Path]) -> Callable[[], Iterator[Row]]:
        expected = [*map(column_name, settings.columns.values()), *known_columns]
        return lambda: (row for x in files for row in read_rows(x, expected, settings.encoding))

    if not (path := _local_path(source.path, role)).is_dir():
        if source.split or source.config:
            raise InputError(f"data.{role}: {path} is one file, so it has no 'split' or 'config'.")
        return read([path])
    if _is_saved_dataset(path):
        return functools.partial(_numbered, _open_saved(path, splits), source.path)
    if source.config or (path / "main").is_dir():
        path = _local_path(str(path / (source.config or "main")), role)
    files = files_in(path, splits, split_required=source.split is not None)
    listing = ", ".join(str(file.relative_to(path)) for file in files[:5])
    log.info(f"data.{role}: from {path}, reading {listing}{', ...' * (len(files) > 5)}")
    return read(files)


def _numbered(records: Iterable[Any], origin: str) -> Iterator[Row]:
    narrow = narrowing(_schema_of(records))
    for number, record in enumerate(_undecoded(records), 1):
        row = arrow_row(record, f"{origin}, row {number}", narrow)
        if not all(map(is_blank, row.values.values())):
            yield row


def _undecoded(records: Any) -> Iterable[Any]:
    """Have a data set give its images as files' bytes or paths, which say which way is up."""
    if not re.search(r"\b(Image|Audio|Video)\(", str(getattr(records, "features", ""))):
        return records
    return (row for table in records.with_format("arrow").iter(16) for row in table.to_pylist())


def _schema_of(records: Any) -> Any:
    return getattr(getattr(records, "features", None), "arrow_schema", ())


def _is_hub_name(text: str) -> bool:
    return bool(
        _HUB_NAME.fullmatch(text)
        and suffix_of(Path(text)) not in _FILE_SUFFIXES
        and not text.lower().endswith(".gz")
        and not os.path.exists(text.partition("/")[0])
    )


def _local_path(text: str, role: str) -> Path:
    path = Path(os.path.expanduser(text))
    if not os.path.exists(path):
        hint = "" if path.suffix else " A hub data set is named owner/name, as in openai/gsm8k."
        raise InputError(f"data.{role}: the file or folder {text} does not exist.{hint}")
    return path


def _names_of_sets(sources: Sequence[Source]) -> list[str]:
    """Name each set after its file. Files of one name are told apart by their folders."""
    names = [_default_name(source, by_file=True) for source in sources]
    unnamed = [name for name, source in zip(names, sources, strict=True) if not source.name]
    return [
        _default_name(source) if unnamed.count(name) > 1 else name
        for name, source in zip(names, sources, strict=True)
    ]


def _default_name(source: Source, by_file: bool = False) -> str:
    """Name a source after its file, or after the folder if the file is just called `train`."""
    if source.path is None:
        return "rows"
    path = Path(os.path.abspath(os.path.expanduser(source.path)))
    name = path.name.removesuffix(".gz")
    name = Path(name).stem if suffix_of(path) in _FILE_SUFFIXES else name
    return (
        path.parent.name or name if not by_file and _GENERIC_NAME.fullmatch(name.lower()) else name
    )


def json_lines(rows: Iterable[Any], role: str, first_rules: bool = False) -> Iterator[str]:
    """Write float32 numbers in their shortest form, unless a run's fingerprint has them widened."""
    narrow = None if first_rules else narrowing(_schema_of(rows))
    as_json = _as_json if first_rules else lambda value: _as_json(_shortened(value))
    for number, row in enumerate(_undecoded(rows), 1):
        checked_size(row, f"data.{role}, row {number}")
        try:
            yield json.dumps(narrow(row) if narrow else row, default=as_json)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"data.{role}, row {number}: {error}. Use text, numbers, lists and mappings."
            ) from None


def _shortened(value: Any) -> Any:
    is_narrow = str(getattr(value, "dtype", "")) in ("float16", "float32")
    return value.astype(str).astype(float) if is_narrow else value


def _as_json(value: Any) -> Any:
    if is_pillow_image(value) or isinstance(value, bytes):
        with contextlib.suppress(OSError):
            return data_url(value if isinstance(value, bytes) else as_png(value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | Path):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be saved with the run")


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def _open_saved(folder: Path, splits: Sequence[str]) -> Any:
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read the saved data set {folder}: {error}") from None
    return _pick_split(saved, splits, str(folder)) if isinstance(saved, dict) else saved


def _open_hub(
    name: str, config: str | None, splits: Sequence[str], revision: str | None = None
) -> Any:
    try:
        loaded = _fetch(name, config, revision)
    # The library, its file systems and its HTTP client share no family of exceptions.
    except Exception as error:
        if type(error) is ValueError:
            reason = str(error).partition("Example of usage")[0].strip()
            raise InputError(f"{name}: {reason} Set the source's 'config'.") from None
        raise HubUnavailableError(
            f"'{name}' is no local file or folder, and cannot be fetched from the Hugging Face hub "
            f"({cause_of(error)}). {suggestion_for(error, name)}"
        ) from None
    return _pick_split(loaded, splits, name)


def _fetch(name: str, config: str | None, revision: str | None) -> Any:
    import datasets
    import huggingface_hub.errors

    pin: dict[str, Any] = {"revision": revision} if revision else {}
    cache = {}
    if revision:  # The newest cached copy is taken, so each revision needs a cache of its own.
        folder = f"revision-{urllib.parse.quote(revision, safe='')}"
        cache["cache_dir"] = str(Path(datasets.config.HF_DATASETS_CACHE, folder))

    # One request with a deadline comes first, since `datasets` itself retries for minutes.
    reach = functools.partial(huggingface_hub.dataset_info, name, timeout=_TIMEOUT_S, **pin)
    try:
        reach()
    except Exception as fault:
        if (cached := _cached(name, config, cache)) is not None:
            log.warning(
                f"Using the cached copy of {name}, since the hub does not give it "
                f"({cause_of(fault)})."
            )
            return cached
        retried(reach, failed=fault)

    def download() -> Any:
        try:
            return datasets.load_dataset(name, config, **pin, **cache)
        except ValueError:
            # GSM8K has several configs, and declares none of them the default.
            if config or "main" not in datasets.get_dataset_config_names(name, **pin):
                raise
            return datasets.load_dataset(name, "main", **pin, **cache)
        except OSError:
            # `datasets` drops the hub's refusal of a file, so ask for any file to hear it.
            url = huggingface_hub.hf_hub_url(name, "data", repo_type="dataset", **pin)
            with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
                huggingface_hub.get_hf_file_metadata(url)
            raise

    return retried(download)


def _cached(name: str, config: str | None, cache: dict[str, str]) -> Any:
    """Open the copy that `datasets` has cached, with no request. Return None if there is none."""
    from datasets.packaged_modules.cache.cache import Cache

    newest = {"repo_id": name, "dataset_name": Path(name).name, "version": "auto", "hash": "auto"}
    for each in (config, config or "main"):
        with contextlib.suppress(OSError, ValueError):
            return Cache(config_name=each, **newest, **cache).as_dataset()
    return None


def _pick_split(loaded: Any, splits: Sequence[str], name: str) -> Any:
    for split in splits:
        if split in loaded:
            return loaded[split]
    raise InputError(
        f"{name} has no split {' or '.join(splits)}. Name one of {', '.join(loaded)}, as in "
        f"{{path: {name}, split: {next(iter(loaded), 'train')}}}."
    )
