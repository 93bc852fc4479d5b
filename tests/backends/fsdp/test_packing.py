import random

import pytest
import torch

from hybridrl.backends.hf.family import Packing
from hybridrl.backends.training.packing import Packer
from tests.backends.fsdp.cases import CPU, Row, batch_of, make_rows, make_trees, pack_all, packer_of


def test_a_prompt_is_packed_once_and_nothing_is_padded():
    packed = pack_all(make_rows([(100, (3, 5)), (7, (2,))]))
    assert packed.segments.query_lengths == [8, 104, 2]
    assert packed.segments.key_lengths == [8, 104, 102]
    assert packed.counts == [3, 5, 2]


def test_a_tree_feeds_each_needed_token_once_at_its_depth():
    (tree,) = make_trees([[(-1, 3, 2), (2, 1, 2), (1, 4, 0)]])
    packed = pack_all([tree])
    assert packed.inputs["input_ids"].tolist() == [tree.tokens[[0, 1, 2, 3, 5, 6]].tolist()]
    assert packed.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 3, 4]]
    assert packed.segments.key_index.tolist() == [0, 1, 2, 3, 0, 1, 2, 4, 5]
    assert packed.logit_indices.tolist() == [2, 3, 4, 5]
    assert packed.labels.tolist() == tree.tokens[tree.loss_mask].tolist()


def fed_in(packer):
    return [packer.pack(x, CPU).inputs["input_ids"].numel() for x in packer.microbatches(1000)]


@pytest.mark.parametrize(
    ("packing", "unit", "tokens"),
    [
        (Packing.SHARED_PREFIXES, "token", [10 + 4 + 4, 10 + 4]),
        (Packing.SHARED_PREFIXES, "row", [10 + 3 * 4]),
        (Packing.PACKED, "token", [14, 14, 14]),
        (Packing.NONE, "row", [3 * 14]),
    ],
)
def test_a_large_tree_is_cut_only_where_the_loss_allows(packing, unit, tokens):
    tree = make_trees([[(-1, 10, 5), (9, 0, 5), (9, 0, 5)]])
    assert fed_in(packer_of(tree, packing, 20, unit)) == tokens


def chains(*texts):
    """Rows in which each letter stands for 40 tokens, which are sampled if it is a capital."""
    rows = []
    for text in texts:
        tokens = torch.tensor([ord(x.lower()) for x in text]).repeat_interleave(40)
        mask = torch.tensor([x.isupper() for x in text]).repeat_interleave(40)
        rows.append(Row(tokens, mask, torch.zeros(len(mask)), group=len(rows) // 2))
    return rows


@pytest.mark.parametrize("unit", ["token", "row", "group"])
def test_rows_of_any_groups_share_their_prefixes_at_every_depth(unit):
    rows = chains("saBcD", "seF", "saBcG", "saH", "xY")
    assert fed_in(packer_of(rows, unit=unit)) == [40 * len("saBcDeFGHxY") - len(rows)]


def test_a_micro_batch_is_cut_between_subtrees():
    rows = chains("saaaaB", "sccccD", "saaaaE", "sccccF")
    assert fed_in(packer_of(rows, token_limit=12 * 40)) == [40 * 7 - 2] * 2


def test_a_micro_batch_gathers_no_more_keys_than_the_plan_allows_for():
    rows = chains(*(f"{'s' * 20}{x}" for x in "ABCDEFGH"))
    packer = packer_of(rows, token_limit=30 * 40)
    keys = [sum(packer.pack(x, CPU).segments.key_lengths) for x in packer.microbatches(1000)]
    assert len(keys) == 2 and max(keys) <= (1 + 2) * 30 * 40


@pytest.mark.parametrize("unit", ["token", "row"])
@pytest.mark.parametrize("seed", range(12))
def test_in_random_trees_each_token_has_its_own_context_within_the_limit(seed, unit):
    draw, trees = random.Random(seed), []
    for _ in range(4):
        runs, length = [], 0
        for _ in range(draw.randint(1, 5)):
            runs.append((draw.randrange(-1, length), draw.randint(1, 50), draw.randint(1, 20)))
            length += sum(runs[-1][1:])
        trees.append(runs)
    # Mostly one token, so that branches and rows agree by chance for long.
    rows = [x._replace(tokens=(x.tokens == 9).long()) for x in make_trees(trees)]
    batch = batch_of(rows)
    batch = batch.with_tokens(place=torch.arange(len(batch["tokens"])))
    limit, inputs = 60 + 30 * seed, {"input_ids": batch["tokens"]}
    packer = Packer(batch, inputs, Packing.SHARED_PREFIXES, limit, unit, ["place"])
    parents = (batch["parents"] + batch.per_token(batch.starts)).where(batch["parents"] >= 0, -1)
    trained = []
    for pieces in packer.microbatches(1000):
        packed = packer.pack(pieces, CPU)
        ids, segments = packed.inputs["input_ids"][0], packed.segments
        assert len(ids) <= limit or len(pieces) == 1
        index = torch.arange(len(ids)) if segments.key_index is None else segments.key_index
        seen = [
            ids[keys[: len(keys) - behind]].tolist()
            for keys, count in zip(
                index.split(segments.key_lengths), segments.query_lengths, strict=True
            )
            for behind in reversed(range(count))
        ]
        assert packed.inputs["position_ids"][0].tolist() == [len(each) - 1 for each in seen]
        for place, slot in zip(packed.fields["place"], packed.logit_indices, strict=True):
            trained.append(int(place))
            context = []
            while (place := parents[place]) >= 0:
                context.insert(0, int(batch["tokens"][place]))
            assert seen[slot] == context
    assert sorted(trained) == batch["loss_mask"].nonzero()[:, 0].tolist()


def test_a_prefix_is_shared_only_if_all_of_the_models_inputs_agree():
    batch = batch_of(make_rows([(6, (2, 2, 2))]))
    inputs = {"input_ids": batch["tokens"], "image": batch.per_token(torch.tensor([7, 7, 8]))}
    packed = Packer(batch, inputs, Packing.SHARED_PREFIXES, 99, fields=["w"]).pack([0, 1, 2], CPU)
    assert packed.inputs["image"].tolist() == [[7] * (6 + 1 + 1) + [8] * 7]
    assert len(packed.fields["w"]) == 6


def test_a_loss_at_a_first_token_is_refused():
    with pytest.raises(ValueError, match="first token"):
        pack_all(make_trees([[(-1, 2, 2), (-1, 0, 2)]]))
