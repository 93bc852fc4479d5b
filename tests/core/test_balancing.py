import random

import pytest

from hybridrl.core.balancing import Size, into_microbatches, kept_together, over_ranks, tokens_of
from hybridrl.core.batch import Batch
from hybridrl.core.episode import Episode


def chain(row, group, shared, length):
    return Size((row,), group, shared, length, length**2)


def random_sizes(seed):
    draw, sizes = random.Random(seed), []
    for group in range(draw.randint(0, 9)):
        shared = draw.randint(0, 50)
        for _ in range(draw.randint(1, 8)):
            sizes.append(chain(len(sizes), group, shared, shared + draw.randint(1, 80)))
    return sizes


@pytest.mark.parametrize("seed", range(40))
def test_every_row_is_placed_once_and_within_the_limit(seed):
    sizes, limit, at_least = random_sizes(seed), 20 + 10 * seed, seed % 7
    shares = over_ranks(sizes, 1 + seed % 5, 1000)
    batches = into_microbatches(sizes, limit, 1000, at_least)
    for parts in (shares, batches):
        assert sorted(row for rows in parts for row in rows) == list(range(len(sizes)))
    assert len(shares) == 1 + seed % 5
    assert len(batches) >= at_least
    assert all(batches) or len(sizes) < at_least
    for rows in (rows for rows in batches if len(rows) > 1):
        groups = {sizes[row].prefix for row in rows}
        units = [[sizes[row] for row in rows if sizes[row].prefix == group] for group in groups]
        assert sum(map(tokens_of, units)) <= limit


def test_attention_counts_towards_the_cost():
    sizes = [chain(row, row, 0, length) for row, length in enumerate([1000, *[100] * 12])]
    assert [len(rows) for rows in over_ranks(sizes, 2, 1e9)] == [2, 11]
    assert [len(rows) for rows in over_ranks(sizes, 2, 1000)] == [1, 12]


def test_a_shared_prompt_counts_once():
    sizes = [chain(row, 0, 1000, 1010) for row in range(8)]
    assert into_microbatches(sizes, 1080, 1000) == [list(range(8))]
    assert len(into_microbatches(sizes, 1079, 1000)) == 2


@pytest.mark.parametrize("seed", range(10))
def test_rows_that_are_kept_together_are_never_split(seed):
    sizes = random_sizes(seed)
    groups = [size.prefix for size in sizes]
    joined = kept_together(sizes, groups)
    for parts in (over_ranks(joined, 16, 1000), into_microbatches(joined, 30, 1000, at_least=16)):
        assert sorted(row for rows in parts for row in rows) == list(range(len(sizes)))
        assert sum(len({groups[row] for row in rows}) for rows in parts) == len(set(groups))


def test_a_trees_attention_costs_only_what_each_token_sees():
    tree = Episode.of([1] * 6, [0, 0, 1, 1, 1, 1], parents=[-1, 0, 1, 2, 1, 4])
    sizes = Batch.of([tree, Episode.of([1] * 6, [0, 0, 1, 1, 1, 1])]).sizes()
    assert [(size.tokens, size.pairs) for size in sizes] == [(6, 4**2 + 4**2 - 2**2), (6, 6**2)]
