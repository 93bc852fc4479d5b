"""The work on a step's stored tokens that the trainers do in the driver's place."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from hybridrl.cluster import object_store
from hybridrl.cluster.group import Pending, WorkerGroup
from hybridrl.cluster.object_store import Handle
from hybridrl.cluster.worker import Worker
from hybridrl.core.batch import Batch
from hybridrl.core.episode import ArrayKind
from hybridrl.core.stored import Place, relocated, stored_sources, with_stored_fields
from hybridrl.outputs.monitoring import rollout_log

_TOKENS_PER_PIECE = 2**17


def holders_of(group: WorkerGroup[Any]) -> set[str]:
    return {process.key for process in group.resource_pool.processes}


def held_by(group: WorkerGroup[Any], batch: Batch) -> Batch:
    """Have the group's ranks take over the batch's stored fields.

    A step cannot be undone once it has moved a weight, so from then on it must need nothing from a
    process that can die without the trainers.
    """
    safe = {None, *holders_of(group)}
    for source in stored_sources(batch):
        places = source["place"]
        if any(stored.holder not in safe for stored, _ in places):
            pieces = _pieces(source)
            shares = [(places[rows.start : rows.stop],) for rows in pieces]
            pairs = zip(_dealt(group, _take_over, shares).result(), pieces, strict=True)
            moved = [(stored, row) for stored, rows in pairs for row in range(len(rows))]
            batch = relocated(batch, source, moved)
    return batch


def log_of(group: WorkerGroup[Any], batch: Batch) -> Pending[Iterator[Any]]:
    """Have the group's ranks make the batch's rollout log. Gives its bytes, piece by piece."""
    logged = rollout_log.logged_fields(batch)
    shares = [(logged.select(rows), rows.start) for rows in _pieces(batch)]
    return _dealt(group, _make_log, shares).then(_contents)


def stored(batch: Batch, **fields: Tensor) -> Batch:
    """Return token fields for the batch's rows, in 32 bits, as a result that stays in the store."""
    fields = {name: x.float() if x.is_floating_point() else x.int() for name, x in fields.items()}
    whole = batch.with_tokens(**fields)
    columns = [[row.numpy() for row in whole.split(name)] for name in fields]
    rows = [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]
    kinds = [ArrayKind(name, x.numpy().dtype.str, tuple(x.shape[1:])) for name, x in fields.items()]
    sums = {name: batch.per_row(x).tolist() for name, x in fields.items() if x.ndim == 1}
    return with_stored_fields(batch.only(), object_store.put(rows), kinds, sums)


def _pieces(batch: Batch) -> list[range]:
    """Cut the rows into runs of whole groups, each of which is stored as one value."""
    groups, pieces, start, tokens = batch["group"].tolist(), [], 0, 0
    for end, length in enumerate(batch["length"].tolist(), 1):
        tokens += length
        if end == len(groups) or (tokens >= _TOKENS_PER_PIECE and groups[end] != groups[end - 1]):
            pieces.append(range(start, end))
            start, tokens = end, 0
    return pieces


def _dealt(
    group: WorkerGroup[Any], function: Callable[..., Handle], arguments: list[Any]
) -> Pending[list[Handle]]:
    """Apply `function` to each tuple of `arguments` on some rank, in at most one call a rank."""
    ranks = min(len(group), len(arguments))
    calls = [group.call(rank, _apply, function, arguments[rank::ranks]) for rank in range(ranks)]
    return Pending.all(calls).then(
        lambda results: [results[n % ranks][n // ranks] for n in range(len(arguments))]
    )


def _apply(worker: Worker, function: Callable[..., Handle], arguments: list[Any]) -> list[Handle]:
    results = []
    while arguments:  # Each piece's tokens are freed before the next is read.
        results.append(function(*arguments.pop(0)))
        worker.heartbeat.note_progress()
    return results


def _take_over(places: Sequence[Place]) -> Handle:
    return object_store.put([source.fetch()[index] for source, index in places])


def _make_log(batch: Batch, first_episode: int) -> Handle:
    return object_store.put_bytes("".join(rollout_log.lines_of(batch, first_episode)).encode())


def _contents(pieces: list[Handle]) -> Iterator[Any]:
    for piece in pieces:
        with piece.opened() as data:
            yield data
