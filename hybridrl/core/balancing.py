"""Spreads rows over ranks and micro-batches, by what they really cost."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

ACCEPTED_IMBALANCE = 1.1


class Size(NamedTuple):
    """The size of a row, or of rows that must stay together.

    Neighbours with an equal `prefix` form a group. In it, each has `shared` tokens in common with
    the one before, which are computed once.
    """

    rows: tuple[int, ...]
    prefix: object
    shared: int
    tokens: int
    pairs: int
    """Twice the pairs of a query and a key: tokens ** 2 for a chain, and fewer for a tree."""
    key_room: float = 0
    """The room that its gathered keys take in a micro-batch, in tokens."""


Unit = list[Size]


def tokens_of(unit: Unit) -> int:
    return unit[0].shared + sum(size.tokens - size.shared for size in unit)


def room_of(unit: Unit) -> float:
    return max(tokens_of(unit), sum(size.key_room for size in unit))


def pairs_of(unit: Unit) -> int:
    return unit[0].shared ** 2 + sum(size.pairs - size.shared**2 for size in unit)


def cost_of(unit: Unit, attention_span: float) -> float:
    """Count the cost in tokens. At `attention_span`, attention costs as much as the matmuls."""
    return tokens_of(unit) + pairs_of(unit) / attention_span


def kept_together(sizes: Sequence[Size], keys: Sequence[Hashable]) -> list[Size]:
    """Join the sizes that have the same key into one, which balancing then cannot split."""
    members = defaultdict(list)
    for size, key in zip(sizes, keys, strict=True):
        members[key].append(size)
    return [
        Size(tuple(_rows(units)), key, 0, sum(map(tokens_of, units)), sum(map(pairs_of, units)))
        for key, units in zip(members, map(_groups, members.values()), strict=True)
    ]


def over_ranks(sizes: Sequence[Size], ranks: int, attention_span: float) -> list[list[int]]:
    """Return each rank's rows, in order. A group is split only if ranks would otherwise idle."""
    units = _groups(sizes)
    best: list[list[Unit]] = []
    best_load = math.inf
    while True:
        bins = _fill(units, ranks, attention_span, math.inf)
        assert bins is not None
        loads = [sum(cost_of(unit, attention_span) for unit in each) for each in bins]
        if max(loads) * ACCEPTED_IMBALANCE < best_load:
            best, best_load = bins, max(loads)
        even = max(loads) <= ACCEPTED_IMBALANCE * sum(loads) / ranks
        if even or len(units) == len(sizes):
            return [_rows(each) for each in best]
        units = [half for unit in units for half in _halves(unit)]


def into_microbatches(
    sizes: Sequence[Size], token_limit: int, attention_span: float, at_least: int = 0
) -> list[list[int]]:
    """Return the rows of each micro-batch. A size above the limit gets one to itself.

    `at_least` matches another rank's count. Micro-batches are empty only when rows run out.
    """
    units = [piece for unit in _groups(sizes) for piece in _cut(unit, token_limit)]
    while len(units) < min(at_least, len(sizes)):
        largest = max(range(len(units)), key=lambda i: (len(units[i]) > 1, tokens_of(units[i])))
        units[largest : largest + 1] = _halves(units[largest])
    needed = math.ceil(sum(min(room_of(unit), token_limit) for unit in units) / token_limit)
    count = max(at_least, needed)
    while (bins := _fill(units, count, attention_span, token_limit)) is None:
        count += 1 + count // 32
    rows = [_rows(each) for each in bins if each]
    return rows + [[] for _ in range(at_least - len(rows))]


def _groups(sizes: Sequence[Size]) -> list[Unit]:
    return [list(unit) for _, unit in itertools.groupby(sizes, lambda size: size.prefix)]


def _halves(unit: Unit) -> list[Unit]:
    """Cut a unit where that repeats the fewest tokens, and keeps its longer part short."""
    ends = list(itertools.accumulate(size.tokens - size.shared for size in unit))

    def longer_part(at: int) -> int:
        return max(unit[0].shared + ends[at - 1], unit[at].shared + ends[-1] - ends[at - 1])

    at = min(range(1, len(unit)), key=lambda at: longer_part(at) + unit[at].shared, default=0)
    return [half for half in (unit[:at], unit[at:]) if half]


def _cut(unit: Unit, token_limit: int) -> list[Unit]:
    """Join neighbours while they fit, first those that share the most, so subtrees stay whole."""
    added = [0, *itertools.accumulate(size.tokens - size.shared for size in unit)]
    keys = [0, *itertools.accumulate(size.key_room for size in unit)]
    ends = {start: start + 1 for start in range(len(unit))}
    starts = {end: start for start, end in ends.items()}
    for at in sorted(range(1, len(unit)), key=lambda at: -unit[at].shared):
        start, end = starts[at], ends[at]
        tokens = unit[start].shared + added[end] - added[start]
        if max(tokens, keys[end] - keys[start]) <= token_limit:
            ends[start], starts[end] = end, start
            del ends[at]
    return [unit[start:end] for start, end in ends.items()]


def _fill(
    units: list[Unit], count: int, attention_span: float, token_limit: float
) -> list[list[Unit]] | None:
    """Put each unit, costliest first, into the lightest bin with room. Returns None if none has."""
    bins: list[list[Unit]] = [[] for _ in range(count)]
    lightest = [(0.0, index, 0.0) for index in range(count)]  # A heap of cost, bin and tokens.
    costed = [(cost_of(unit, attention_span), unit) for unit in units]
    for cost, unit in sorted(costed, key=lambda pair: -pair[0]):
        size, full = room_of(unit), []
        while lightest and bins[lightest[0][1]] and lightest[0][2] + size > token_limit:
            full.append(heapq.heappop(lightest))
        if not lightest:
            return None
        load, index, tokens = lightest[0]
        bins[index].append(unit)
        heapq.heapreplace(lightest, (load + cost, index, tokens + size))
        for each in full:
            heapq.heappush(lightest, each)
    return bins


def _rows(units: list[Unit]) -> list[int]:
    return sorted(row for unit in units for size in unit for row in size.rows)
