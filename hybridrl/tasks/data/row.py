"""A source's rows before their layout is understood: their limits, and counts over all of them."""

import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from hybridrl.core.errors import InputError
from hybridrl.core.images import ImageRef
from hybridrl.core.prompt import EncodedReply
from hybridrl.tasks.cells import parse_cell

log = logging.getLogger("hybridrl")

T = TypeVar("T")
MAX_ROW_CHARACTERS = 64_000_000
MAX_ROW_VALUES = 10_000_000
MAX_COLUMNS = 10_000
MAX_NESTING = 64

_TEXTS, _CONTAINERS = (str, bytes), (dict, list, tuple)
FEW = 0.1
"""If a larger share of a source cannot be used, the recipe is at fault and not the rows."""


@dataclass(frozen=True, slots=True)
class Dialogue:
    """A row's messages, divided into its prompt and the replies that are trained on."""

    column: str | None
    """The column that holds the prompt."""
    prompt: list[dict[str, Any]]
    """As that column has it, before options, templates and other columns are added."""
    replies: Sequence[list[dict[str, Any]]] = ()
    uses: dict[str, str] = field(default_factory=dict)
    """As `Prompt.uses`, for the columns that hold replies."""
    whole_chat: bool = False
    """The assistant's turns in the prompt are trained too."""
    is_trimmed: bool = False
    """Messages followed the assistant's last, and were removed."""
    logged: EncodedReply | None = None
    """The episode's tokens, if the row is from a run's log."""
    keeps_tokens: bool = False
    """Those tokens are trained, since the log's messages do not hold all that the model saw."""


class RowImages(NamedTuple):
    column: str | None
    listed: Sequence[ImageRef]
    """Those of the column, which fill the messages' plain marks."""
    known: Mapping[str, ImageRef]
    """Those, and the ones inside its messages, by their marks."""


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]
    """The cells, under column names that `column_name` has normalised."""
    where: str
    """For messages: "file, row N"."""
    names: Sequence[str] = ()
    """The columns' names as they were written, in the order of `values`."""
    delimiter: str = ""
    """What separates the cells, in a row of a table. All its cells are text."""
    widened: dict[str, Any] | None = None
    """Where it differs from `values`: the row with its float32 numbers as Arrow widens them."""
    dialogue: Dialogue | None = None
    """In a run that trains on replies, the row's messages once they have been found."""
    images: RowImages | None = None

    @property
    def images_by_mark(self) -> Mapping[str, ImageRef]:
        return self.images.known if self.images else {}

    @property
    def file(self) -> str:
        return self.where.rpartition(", row ")[0]


@functools.lru_cache(maxsize=1024)
def column_name(text: str) -> str:
    """Normalise a name, so that ` Ground Truth` and `ground-truth` are both `ground_truth`."""
    return re.sub(r"[\s-]+", "_", re.sub("[\ufeff\u200b]", "", text).strip().lower())


def make_row(record: Any, where: str) -> Row:
    checked_size(record, where)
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
        values[name] = value
    return Row(values, where, names=tuple(map(str, record)))


def look_up(values: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """Find a cell. `a.b` is a column of that name, or the key `b` within the column `a`."""
    if name in values:
        return values[name]
    if "." not in name:
        return default
    outer, _, rest = name.partition(".")
    if not isinstance(inner := structure_in(values.get(outer)), dict):
        return default
    return look_up({column_name(str(key)): value for key, value in inner.items()}, rest, default)


def structure_in(cell: Any) -> Any:
    """Return the list or mapping that a cell holds as JSON or Python text. Else `cell`."""
    is_written = isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))
    return parse_cell(cell) if is_written else cell


def is_blank(value: Any) -> bool:
    """Tell whether a cell is null, empty text, or the NaN that pandas writes for both."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters, "
        f"{MAX_ROW_VALUES:,} values or {MAX_COLUMNS:,} columns. Shorten it, or look for a quote or "
        "bracket that is never closed."
    )


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def checked_size(record: Any, where: str) -> int:
    """Count a row's characters, and refuse it as soon as it is seen to pass a limit.

    A value counts each time that it occurs, so this also ends for one that contains itself.
    """
    if isinstance(record, Mapping) and len(record) > MAX_COLUMNS:
        raise too_large(where)
    characters = values = 0
    for name, cell in record.items() if isinstance(record, Mapping) else [("", record)]:
        level, depth = [cell], 0
        characters += len(str(name))
        while level:
            characters += sum(len(x) for x in level if isinstance(x, _TEXTS))
            level = [x for x in level if isinstance(x, _CONTAINERS)]
            values += sum(map(len, level))
            if characters > MAX_ROW_CHARACTERS or values > MAX_ROW_VALUES:
                raise too_large(where)
            if level and (depth := depth + 1) > MAX_NESTING:
                raise too_deep(f"{where}, column '{column_name(str(name))}'")
            inner = (x.values() for x in level if isinstance(x, dict))
            level = list(itertools.chain.from_iterable(itertools.chain(level, inner)))
    return characters + values


class Survey:
    """Read the source once more for each question, when a row first raises it.

    Most sources raise none, and are read only once.
    """

    def __init__(self, rows: Callable[[], Iterable[Row]], first_rules: bool = False) -> None:
        self._rows = rows
        self.first_rules = first_rules
        """The run began under the first release's rules, and keeps its prompts and answers."""
        self._settled: dict[Hashable, Any] = {}

    def settle(self, question: Callable[..., T], *arguments: Hashable) -> T:
        """Return `question(rows, *arguments)`, which is worked out only the first time."""
        key = (question, *arguments)
        if key not in self._settled:
            # The first reading gives the files' warnings.
            was_disabled, log.disabled = log.disabled, True
            try:
                self._settled[key] = question(self._rows(), *arguments)
            finally:
                log.disabled = was_disabled
        return self._settled[key]

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._settled:
            self._settled[topic] = True
            log.warning(message)


@dataclass
class Tally:
    """Counts rows, and remembers where the first few are."""

    count: int = 0
    places: list[str] = field(default_factory=list)

    def add(self, where: str) -> None:
        self.count += 1
        if len(self.places) < 10:
            self.places.append(where)

    def __str__(self) -> str:
        file = self.places[0].rpartition("row ")[0]
        others = (place.removeprefix(file) for place in self.places[1:])
        return ", ".join([self.places[0], *others]) + ", ..." * (self.count > len(self.places))


@contextlib.contextmanager
def errors_at(where: str) -> Iterator[None]:
    """Put the place in front of an InputError from code that does not know it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
