"""The ragged batch in which episodes travel to the trainers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hybridrl.core.balancing import Size
from hybridrl.core.carrying import carried
from hybridrl.core.episode import (
    Episode,
    TreeShape,
    branches_of,
    chain,
    check_lengths,
    or_zeros,
    shape_of,
)
from hybridrl.core.images import IMAGES, ImageSpan
from hybridrl.core.routes import ROUTES

_NUMPY_DTYPES = {torch.bool, torch.int32, torch.int64, torch.float32, torch.float64}
_APART = ("arrays", "model_inputs", "outline")
_HEADER = [each.name for each in fields(Episode) if each.name not in _APART]


@dataclass(eq=False)
class Deferred:
    """A field that is computed on first use, in the process that uses it.

    So the driver can select, join and hand out rows whose tokens it has never held.
    """

    inputs: "Batch"
    """The same rows, with the fields that `compute` reads."""
    compute: Callable[["Batch"], Any]
    """It must give a row the same entries whichever other rows are there."""
    summary: list[Any] | None = None
    """What is known of each row without its entries. For most token fields it is their sum."""
    value: Any = None

    def is_like(self, other: "Deferred") -> bool:
        return self.compute == other.compute and self.inputs.names == other.inputs.names


class Batch:
    """Episodes with no padding, one a row. A field has one entry a row, or one entry a token.

    Token fields lie end to end in one flat tensor. Row fields are tensors, or lists of any objects.
    A batch never changes: every method returns a new one, with all of a row's fields kept together.
    Any field may be `Deferred`, which reading it hides.
    """

    def __init__(self, row_fields: Mapping[str, Any], token_fields: Mapping[str, Any]) -> None:
        self.row_fields, self.token_fields = dict(row_fields), dict(token_fields)

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        """Make each header field a row field, and each array a token field."""

        def flat(name: str, like: np.ndarray) -> Tensor:
            if name == "parents":
                parts = [each.parents for each in episodes]
            else:
                parts = [or_zeros(each.arrays, name, like) for each in episodes]
            return torch.from_numpy(np.concatenate([like[:0], *parts]))

        examples = {k: v for each in (Episode.of([]), *episodes) for k, v in each.arrays.items()}
        tokens = {name: flat(name, like) for name, like in examples.items()}
        return cls(header_fields(episodes), tokens | {"tokens": tokens["tokens"].long()})

    @classmethod
    def cat(cls, batches: Sequence[Self]) -> Self:
        """Join batches that have the same fields, row after row."""
        batches = [batch for batch in batches if len(batch)] or batches[:1]
        if any("parents" in batch for batch in batches):
            chains = [[torch.tensor(chain(n)) for n in x["length"].tolist()] for x in batches]
            pairs = zip(batches, chains, strict=True)
            batches = [x if "parents" in x else x.with_tokens(parents=own) for x, own in pairs]
        if any("model_inputs" in batch for batch in batches):
            plain = [x.with_rows(model_inputs=[{}] * len(x)) for x in batches]
            batches = [x if "model_inputs" in x else y for x, y in zip(batches, plain, strict=True)]
        if odd := {name for x in batches for name in set(x.names) ^ set(batches[0].names)}:
            raise ValueError(f"Only some of the batches to join have {', '.join(sorted(odd))}.")

        rows, tokens = batches[0].row_fields, batches[0].token_fields
        return cls(
            {name: _joined([each.row_fields[name] for each in batches]) for name in rows},
            {name: _joined([each.token_fields[name] for each in batches]) for name in tokens},
        )

    def __reduce__(self) -> tuple[Any, ...]:
        kinds = [self.row_fields, self.token_fields]
        if carried() is None:  # A file must hold the entries themselves.
            kinds = [{name: _entries(x) for name, x in each.items()} for each in kinds]
        return type(self), tuple({name: _portable(x) for name, x in each.items()} for each in kinds)

    def __len__(self) -> int:
        return len(self["length"])

    def __contains__(self, name: str) -> bool:
        return name in self.row_fields or name in self.token_fields

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"The batch has no field '{name}'. It has {', '.join(self.names)}.")
        return _entries((self.row_fields if name in self.row_fields else self.token_fields)[name])

    @property
    def names(self) -> list[str]:
        return [*self.row_fields, *self.token_fields]

    def deferred(self, name: str) -> Deferred | None:
        """Return the field if it is deferred and nothing has read it yet."""
        return _unread(self.row_fields.get(name, self.token_fields.get(name)))

    def summary(self, name: str) -> list[Any] | None:
        """Return a field's summary, unless it, or the mask that it counts by, may have changed."""
        if name in self.token_fields and not self.deferred("loss_mask"):
            return None
        return deferred.summary if (deferred := self.deferred(name)) else None

    def abridged(self, name: str) -> list[Any]:
        """Return `turns`, `calls` or `model_inputs` with at least what a header keeps of them."""
        return self.summary(name) or self[name]

    def with_rows(self, **fields: Tensor | list[Any] | Deferred) -> Self:
        """Add or replace fields that have one entry a row."""
        self._check(fields, len(self), "row")
        new = {k: x if isinstance(x, Tensor | Deferred) else list(x) for k, x in fields.items()}
        rest = self.without(*fields)
        return type(self)(rest.row_fields | new, rest.token_fields)

    def with_tokens(self, **fields: Tensor | Sequence[Tensor] | Deferred) -> Self:
        """Add or replace fields that have one entry a token: flat, or a tensor for each row."""
        new = {
            name: x if isinstance(x, Tensor | Deferred) else torch.cat([*x] or [torch.empty(0)])
            for name, x in fields.items()
        }
        self._check(new, int(self["length"].sum()), "token")
        rest = self.without(*fields)
        return type(self)(rest.row_fields, rest.token_fields | new)

    def only(self, *names: str) -> Self:
        """Keep those of the named fields that exist, and each row's `length` and `group`.

        `parents` and `model_inputs` stay with `tokens`, which a model would misread without them.
        """
        with_tokens = ("parents", "model_inputs") if "tokens" in names else ()
        return self.without(*(set(self.names) - {*names, *with_tokens, "length", "group"}))

    def without(self, *names: str) -> Self:
        rows = {name: value for name, value in self.row_fields.items() if name not in names}
        tokens = {name: value for name, value in self.token_fields.items() if name not in names}
        return type(self)(rows, tokens)

    def merge(self, other: Self) -> Self:
        """Add the fields of `other`, which describes the same rows."""
        return self.with_rows(**other.row_fields).with_tokens(**other.token_fields)

    def select(self, rows: Sequence[int] | Tensor) -> Self:
        """Take rows by number, or by a boolean mask."""
        is_mask = isinstance(rows, Tensor) and rows.dtype == torch.bool
        index = torch.as_tensor(rows).nonzero()[:, 0] if is_mask else torch.as_tensor(rows).long()
        return _Selection(self, index).of_batch(self)

    @functools.cached_property
    def starts(self) -> Tensor:
        """[rows]: the place of each row's first token in the token fields."""
        return self["length"].cumsum(0) - self["length"]

    def split(self, name: str) -> tuple[Tensor, ...]:
        """Cut a token field into one tensor for each row."""
        return self[name].split(self["length"].tolist()) if len(self) else ()

    def per_token(self, values: Tensor) -> Tensor:
        """Repeat each row's value at all of its tokens: [rows] to [tokens]."""
        return values.repeat_interleave(self["length"])

    def spread(self, values: Tensor) -> Tensor:
        """Put values at sampled tokens, and 0 elsewhere: [sampled tokens, ...] to [tokens, ...]."""
        mask = self["loss_mask"]
        return values.new_zeros(len(mask), *values.shape[1:]).index_put_((mask,), values)

    def per_row(self, values: Tensor) -> Tensor:
        """Sum over each row's sampled tokens, in float64: [tokens] to [rows]."""
        sampled = values.double().where(self["loss_mask"], 0)
        owners = self.per_token(torch.arange(len(self)))
        return sampled.new_zeros(len(self)).index_add(0, owners, sampled)

    def sums(self, name: str) -> Tensor:
        """Return `per_row` of a token field, without reading the field if its sums are known."""
        if (summary := self.summary(name)) is None:
            return self.per_row(self[name])
        if name == "loss_mask":
            summary = [shape.sampled for shape in summary]
        elif name == "versions":
            summary = [sum(version * count for version, count in x.items()) for x in summary]
        return torch.tensor(summary, dtype=torch.float64)

    def has_advantage(self) -> Tensor:
        """[rows]: whether a sampled token's advantage is not 0."""
        if self.summary("advantages") is not None:  # Equal ones, or a teacher's, do not cancel.
            return self.sums("advantages") != 0
        return self.per_row(self["advantages"].abs()) > 0

    def shapes(self) -> list[TreeShape]:
        if (summary := self.summary("loss_mask")) is not None:
            return summary
        masks = [np.zeros(length, np.bool_) for length in self["length"].tolist()]
        if "loss_mask" in self:
            masks = [mask.numpy() for mask in self.split("loss_mask")]
        trees = [x.numpy() for x in self.split("parents")] if "parents" in self else None
        return [shape_of(mask, trees[row] if trees else None) for row, mask in enumerate(masks)]

    def branches(self) -> list[list[np.ndarray]]:
        """Return each row's branches, as `Episode.branches` does."""
        if "parents" not in self:
            return [[np.arange(length)] for length in self["length"].tolist()]
        return [branches_of(parents.numpy()) for parents in self.split("parents")]

    def sizes(self) -> list[Size]:
        """Return what each row costs to run, given that a group shares its prompt."""
        rows = zip(self["group"].tolist(), self["length"].tolist(), self.shapes(), strict=True)
        return [
            Size((index,), group, max(0, shape.prompt_tokens - 1), length, shape.pairs)
            for index, (group, length, shape) in enumerate(rows)
        ]

    def _check(self, fields: Mapping[str, Any], expected: int, unit: str) -> None:
        deferred = {name: x.inputs for name, x in fields.items() if isinstance(x, Deferred)}
        check_lengths({k: x for k, x in fields.items() if k not in deferred}, expected, unit)
        for name, inputs in deferred.items():
            if not inputs["length"].equal(self["length"]):
                raise ValueError(f"'{name}' belongs to rows of other lengths.")


def has_input(batch: Batch, name: str) -> bool:
    return "model_inputs" in batch and any(name in x for x in batch.abridged("model_inputs"))


def images_of(batch: Batch) -> list[Sequence[ImageSpan]]:
    if not has_input(batch, IMAGES):
        return [()] * len(batch)
    return [each.get(IMAGES, ()) for each in batch["model_inputs"]]


def without_routes(batch: Batch) -> Batch:
    """Drop the routes, for a model that did not sample the batch and so chooses its own experts."""
    if not has_input(batch, ROUTES):
        return batch
    if all(each.keys() <= {ROUTES} for each in batch.abridged("model_inputs")):
        return batch.without("model_inputs")
    names = [dict.fromkeys(each.keys() - {ROUTES}) for each in batch.abridged("model_inputs")]
    return batch.with_rows(model_inputs=Deferred(batch.only("model_inputs"), _unrouted, names))


def _unrouted(batch: Batch) -> list[dict[str, Any]]:
    return [{k: v for k, v in each.items() if k != ROUTES} for each in batch["model_inputs"]]


def header_fields(episodes: Sequence[Episode]) -> dict[str, Any]:
    rows: dict[str, Any] = {name: [getattr(x, name) for x in episodes] for name in _HEADER}
    rows |= {name: torch.tensor(rows[name], dtype=torch.long) for name in ("length", "group")}
    rewards = [torch.nan if reward is None else reward for reward in rows["reward"]]
    rows["reward"] = torch.tensor(rewards, dtype=torch.float64)
    if any(each.model_inputs for each in episodes):
        rows["model_inputs"] = [each.model_inputs for each in episodes]
    return rows


class _ThroughNumpy:
    """Pickles a tensor as an array, which takes a small part of the time."""

    def __init__(self, tensor: Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def _portable(field: Any) -> Any:
    is_plain = type(field) is Tensor and field.is_cpu and not field.requires_grad
    return _ThroughNumpy(field) if is_plain and field.dtype in _NUMPY_DTYPES else field


def _unread(field: Any) -> Deferred | None:
    return field if isinstance(field, Deferred) and field.value is None else None


def _entries(field: Any) -> Any:
    if isinstance(field, Deferred):
        if field.value is None:
            field.value = field.compute(field.inputs)
        return field.value
    return field


def _joined(parts: Sequence[Any]) -> Any:
    """Join one field of several batches. It stays deferred if all would compute it alike."""
    unread = [each for each in map(_unread, parts) if each]
    if len(unread) == len(parts) and all(each.is_like(unread[0]) for each in unread):
        summary = None
        if all(each.summary is not None for each in unread):
            summary = [row for each in unread for row in each.summary or ()]
        return Deferred(Batch.cat([each.inputs for each in unread]), unread[0].compute, summary)
    parts = [_entries(each) for each in parts]
    return torch.cat(parts) if isinstance(parts[0], Tensor) else [x for part in parts for x in part]


class _Selection:
    """Takes some rows of a batch. What several fields share is taken once, and stays shared."""

    def __init__(self, whole: Batch, index: Tensor) -> None:
        self._whole, self._index, self._rows = whole, index, index.tolist()
        self._taken: dict[int, Any] = {}

    @functools.cached_property
    def _places(self) -> Tensor:
        lengths = self._whole["length"][self._index]
        shifts = self._whole.starts[self._index] - (lengths.cumsum(0) - lengths)
        return torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)

    def of_batch(self, batch: Batch) -> Any:
        if id(batch) not in self._taken:
            rows = {name: self._of_field(x, False) for name, x in batch.row_fields.items()}
            tokens = {name: self._of_field(x, True) for name, x in batch.token_fields.items()}
            self._taken[id(batch)] = type(batch)(rows, tokens)
        return self._taken[id(batch)]

    def _of_field(self, field: Any, by_token: bool) -> Any:
        if id(field) not in self._taken:
            taken: Any
            if deferred := _unread(field):
                summary = deferred.summary and [deferred.summary[row] for row in self._rows]
                taken = Deferred(self.of_batch(deferred.inputs), deferred.compute, summary)
            elif isinstance(entries := _entries(field), Tensor):
                taken = entries[self._places if by_token else self._index]
            else:
                taken = [entries[row] for row in self._rows]
            self._taken[id(field)] = taken
        return self._taken[id(field)]
