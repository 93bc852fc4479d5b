"""Batch fields that lie in the object store, and that only the process that reads them fetches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from hybridrl.core.batch import Batch, Deferred, header_fields
from hybridrl.core.episode import BULKY_FIELDS, ArrayKind, Episode, chain


class Stored(Protocol):
    """A handle on a value in the object store."""

    @property
    def holder(self) -> str | None:
        """The process whose death would lose the value, or None if this process has it."""

    def fetch(self) -> Any: ...


Place = tuple[Stored, int]
"""Where a row lies: a stored list of mappings from field to entries, and the row's index in it."""


@dataclass(frozen=True)
class _Fetch:
    name: str
    kind: ArrayKind | None = None
    """None for a row field."""

    def __call__(self, inputs: Batch) -> Any:
        rows = [stored.fetch()[index] for stored, index in inputs["place"]]
        if (kind := self.kind) is None:
            return [row[self.name] for row in rows]

        def absent(length: int) -> np.ndarray:
            if self.name == "parents":
                return chain(length)
            return np.zeros((length, *kind.entry_shape), kind.dtype)

        pairs = zip(rows, inputs["length"].tolist(), strict=True)
        parts = [row[self.name] if self.name in row else absent(length) for row, length in pairs]
        flat = torch.from_numpy(np.concatenate([absent(0), *parts]))
        return flat.long() if self.name == "tokens" else flat


def batch_of_headers(headers: Sequence[Episode], places: Sequence[Place]) -> Batch:
    """Make the batch that `Batch.of` would make of the whole episodes, whose bodies are stored."""
    if not headers:
        return Batch.of([])
    batch = Batch(header_fields(headers), {})
    inputs = batch.only().with_rows(place=list(places))
    outlines = [each.outline for each in headers if each.outline]
    summaries: dict[str, list[Any]] = {
        "loss_mask": [each.shape for each in outlines],
        "logprobs": [each.logprob_sum for each in outlines],
        "versions": [each.versions for each in outlines],
    }
    kinds = {kind.name: kind for own in dict.fromkeys(x.kinds for x in outlines) for kind in own}
    texts = [name for name in BULKY_FIELDS if name in batch]
    return batch.with_rows(
        **{name: Deferred(inputs, _Fetch(name), batch[name]) for name in texts}
    ).with_tokens(
        **{name: Deferred(inputs, _Fetch(name, kinds[name]), summaries.get(name)) for name in kinds}
    )


def with_stored_fields(
    batch: Batch, stored: Stored, kinds: Sequence[ArrayKind], sums: Mapping[str, list[float]]
) -> Batch:
    """Add token fields of these `kinds`, whose rows `stored` has in the batch's order."""
    inputs = batch.only().with_rows(place=[(stored, row) for row in range(len(batch))])
    fields = {x.name: Deferred(inputs, _Fetch(x.name, x), sums.get(x.name)) for x in kinds}
    return batch.with_tokens(**fields)


def stored_sources(batch: Batch) -> list[Batch]:
    """Return the batches of `place` from which the unread fields would be fetched."""
    fields = filter(None, map(batch.deferred, batch.names))
    return list({id(x.inputs): x.inputs for x in fields if isinstance(x.compute, _Fetch)}.values())


def relocated(batch: Batch, source: Batch, places: Sequence[Place]) -> Batch:
    """Have the fields that would be fetched from `source` come from `places` instead."""
    inputs = source.with_rows(place=list(places))

    def moved(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: Deferred(inputs, own.compute, own.summary)
            if (own := batch.deferred(name)) and own.inputs is source
            else field
            for name, field in fields.items()
        }

    return Batch(moved(batch.row_fields), moved(batch.token_fields))
