"""Lays a batch's rows end to end in micro-batches, with each shared prefix appearing once."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybridrl.backends.hf.family import Packing
from hybridrl.core.balancing import Size, into_microbatches
from hybridrl.core.batch import Batch
from hybridrl.core.devices import to_device
from hybridrl.core.microbatch import CANDIDATES, LossUnit, MicroBatch, Segments

IMAGE_KEY = "image_key"
"""The input that tells apart the placeholders of different images."""
_FEWEST_WORTH_A_FORK = 32
"""A fork costs a gather of keys, and in a recurrent layer one more call of the kernel."""


class _Branch(NamedTuple):
    """A path through a row, from a first token. A row that never forks has one."""

    context: Tensor
    """The places in the batch of the tokens to feed. The last loss token predicts nothing."""
    trained: Tensor
    """The places in the batch of the loss tokens that no earlier branch has."""
    logit_depths: Tensor
    """For each of those, the index in `context` whose output predicts it."""


class Packer:
    """Divides a batch into pieces, and packs any choice of them into a micro-batch.

    If the loss is a sum over tokens, each branch is a piece, so a large tree can be cut. Otherwise
    a piece is a row. In the order of their tokens, branches have their longest common prefix with
    a neighbour. So each is fed from where it leaves the one before it, whichever row that is of.
    """

    def __init__(
        self,
        batch: Batch,
        inputs: Mapping[str, Tensor],
        packing: Packing,
        token_limit: int,
        unit: LossUnit = "token",
        fields: Sequence[str] = (),
        after: bool = False,
    ) -> None:
        # One more token, of zeros, serves as padding.
        self._padding = torch.tensor([len(batch["tokens"])])
        self._inputs = {name: padded(each, len(each) + 1) for name, each in inputs.items()}
        self._fields = {name: batch[name] for name in fields if name in batch}
        self._candidates = None
        if CANDIDATES in batch:
            self._candidates = padded(batch[CANDIDATES], len(batch["tokens"]) + 1)
        self._pads, self._shares = packing < Packing.PACKED, packing == Packing.SHARED_PREFIXES
        self._token_limit, groups = token_limit, batch["group"].tolist()
        self._branches: list[_Branch] = []
        self._pieces: list[list[int]] = []
        together: dict[int, list[int]] = defaultdict(list)
        for group, branches in zip(groups, _branches_of_rows(batch, after), strict=True):
            own = list(range(len(self._branches), len(self._branches) + len(branches)))
            self._branches += branches
            for piece in [[each] for each in own] if unit == "token" else [own]:
                together[group if unit == "group" else len(self._pieces)].append(len(self._pieces))
                self._pieces.append(piece)
        self._ranks = list(range(len(self._branches)))
        """Each branch's place in the order in which branches are fed."""
        self._common: list[int] = []
        """In that order, the number of first tokens that each has in common with the next."""
        if self._shares:
            self._sort_branches()
        # The plan leaves room to gather a micro-batch's keys for each of a group's responses.
        self.sizes = self._sizes(together.values(), 1 + max(Counter(groups).values(), default=0))
        """What balancing deals out. Their `rows` are numbers of pieces."""

    def microbatches(self, attention_span: float, at_least: int = 0) -> list[list[int]]:
        """Choose each micro-batch's pieces. `at_least` matches another rank's count."""
        if not self._pads:
            return into_microbatches(self.sizes, self._token_limit, attention_span, at_least)
        lengths = {
            size.rows: [len(self._branches[n].context) for n in self._branches_in(size.rows)]
            for size in self.sizes
        }
        chosen: list[list[int]] = []
        room = 0  # For more sequences. The first of a micro-batch is its longest.
        for pieces, own in sorted(lengths.items(), key=lambda item: -max(item[1])):
            if len(own) > room:
                chosen.append([])
                room = self._token_limit // max(own)
            chosen[-1] = sorted([*chosen[-1], *pieces])
            room -= len(own)
        return chosen + [[] for _ in range(at_least - len(chosen))]

    def pack(self, pieces: Sequence[int], device: torch.device) -> MicroBatch:
        """Pack the pieces. With none, make a filler that keeps this rank in the collectives."""
        filler = _Branch(self._padding, self._padding, torch.tensor([0]))
        branches = {n: self._branches[n] for n in self._branches_in(pieces)} or {-1: filler}
        fed, positions, keys, parents, logit_indices = [], [], [], [], {}
        slots, end = self._padding[:0], 0
        longest = max(len(branch.context) for branch in branches.values())
        for number, known in self._in_order(branches) if pieces else [(-1, 0)]:
            context, _, logit_depths = branches[number]
            if self._pads:  # Each branch is a sequence of its own.
                context = torch.cat([context, self._padding.expand(longest - len(context))])
            slots = torch.cat([slots[:known], torch.arange(end, end := end + len(context) - known)])
            if known < len(context):
                fed.append(context[known:])
                positions.append(torch.arange(known, len(context)))
                keys.append(slots)
                parents.append(int(slots[known - 1]) if known else -1)
            logit_indices[number] = slots[logit_depths]

        def moved(parts: Sequence[Tensor]) -> Tensor:
            return to_device(torch.cat(list(parts)), device)

        def cumulative(lengths: list[int]) -> Tensor:
            sums = itertools.accumulate(lengths, initial=0)
            return to_device(torch.tensor(list(sums), dtype=torch.int32), device)

        places = torch.stack(fed) if self._pads else torch.cat(fed)[None]
        inputs = {name: to_device(each[places], device) for name, each in self._inputs.items()}
        if not self._pads:
            inputs["position_ids"] = to_device(torch.cat(positions)[None], device)
        trained = torch.cat([branch.trained for branch in branches.values()])
        counts = [sum(len(branches[n].trained) for n in self._pieces[x]) for x in pieces] or [1]
        queries, key_lengths = [len(each) for each in fed], [len(each) for each in keys]
        key_index = moved(keys) if key_lengths != queries else None
        cu_seqlens = cumulative(queries), cumulative(key_lengths)
        ids = None if self._candidates is None else moved([self._candidates[trained].long()])
        return MicroBatch(
            inputs,
            Segments(queries, key_lengths, *cu_seqlens, key_index, parents),
            moved([logit_indices[number] for number in branches]),
            labels=to_device(self._inputs["input_ids"][trained], device),
            row_index=moved([torch.full((count,), index) for index, count in enumerate(counts)]),
            counts=counts,
            fields={n: to_device(x[trained], device) for n, x in self._fields.items() if pieces},
            candidate_ids=ids,
        )

    def largest_tree(self) -> int:
        """Count the tokens of the largest piece that has several branches."""
        return max((self._cost(piece)[0] for piece in self._pieces if piece[1:]), default=0)

    def batch_order(self) -> Tensor:
        """Return the index that puts the loss tokens of all pieces into the batch's order."""
        trained = [branch.trained for branch in self._branches]
        return torch.cat(trained or [self._padding[:0]]).argsort()

    def _branches_in(self, pieces: Iterable[int]) -> list[int]:
        return [number for piece in pieces for number in self._pieces[piece]]

    def _sort_branches(self) -> None:
        """Order them by ids and images. A prefix is common only if all of the inputs agree."""
        keys = self._inputs["input_ids"] + self._inputs.get(IMAGE_KEY, 0)
        ids = keys.numpy().astype(">u8")  # Its bytes sort as its numbers do.
        contexts = [branch.context for branch in self._branches]
        order = sorted(self._ranks, key=lambda number: ids[contexts[number].numpy()].tobytes())
        for rank, number in enumerate(order):
            self._ranks[number] = rank
        for first, second in itertools.pairwise(contexts[number] for number in order):
            count = min(len(first), len(second))
            for each in self._inputs.values():
                differing = (each[first[:count]] != each[second[:count]]).nonzero()
                count = int(differing[0, 0]) if len(differing) else count
            self._common.append(count)

    def _in_order(self, numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Yield branches as they are fed, each with the tokens that it takes from the last one."""
        last = None
        for number in sorted(numbers, key=self._ranks.__getitem__):
            rank, (_, _, depths) = self._ranks[number], self._branches[number]
            known = 0 if last is None else min(self._common[last:rank], default=0)
            prompt = int(depths[0]) + 1 if len(depths) else 1
            if known < min(_FEWEST_WORTH_A_FORK, prompt / 4):
                known = 0
            yield number, known if known >= prompt + _FEWEST_WORTH_A_FORK else min(known, prompt)
            last = rank

    def _cost(self, numbers: Sequence[int]) -> tuple[int, int]:
        """Count the tokens that these branches feed together, and their `Size.pairs`."""
        spans = [(len(self._branches[n].context), known) for n, known in self._in_order(numbers)]
        return sum(end - start for end, start in spans), sum(x**2 - y**2 for x, y in spans)

    def _sizes(self, bundles: Iterable[list[int]], keys_per_token: int) -> list[Size]:
        """Measure the pieces that stay together, and what they share with those before them."""
        sizes: list[Size] = []
        before: list[int] = []
        for pieces in sorted(bundles, key=lambda each: self._ranks[self._pieces[each[0]][0]]):
            own = self._branches_in(pieces)
            tokens, pairs = self._cost(own)
            shared = sizes[-1].tokens + tokens - self._cost(before + own)[0] if sizes else 0
            # Each loss token takes memory in the head, even if another row computes it.
            trained = sum(len(self._branches[number].trained) for number in own)
            shared = max(0, min(shared, tokens - trained))
            keys = sum(len(self._branches[number].context) for number in own)
            run = sizes[-1].prefix if shared else len(sizes)
            sizes.append(Size(tuple(pieces), run, shared, tokens, pairs, keys / keys_per_token))
            before = own
        return sizes


def padded(tensor: Tensor, length: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])


def _branches_of_rows(batch: Batch, after: bool) -> Iterator[list[_Branch]]:
    """Yield each row's branches that have loss tokens, or else its first token alone."""
    untaken = batch["loss_mask"].clone()
    for start, paths in zip(batch.starts.tolist(), batch.branches(), strict=True):
        branches = []
        for path in (torch.from_numpy(each) + start for each in paths):
            depths = untaken[path].nonzero()[:, 0]
            if not len(depths):
                continue
            if depths[0] == 0 and not after:
                raise ValueError("loss_mask is set at a first token, which nothing predicts.")
            untaken[path[depths]] = False
            logit_depths = depths if after else depths - 1
            branches.append(_Branch(path[: logit_depths[-1] + 1], path[depths], logit_depths))
        yield branches or [_Branch(torch.tensor([start]), *torch.empty(2, 0, dtype=torch.long))]
