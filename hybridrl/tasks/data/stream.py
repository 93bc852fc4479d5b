"""The training prompts, and their order: a pure function of the seed and of how many were used."""

import bisect
import functools
import hashlib
import itertools
import json
import math
import pickle
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from hybridrl.core.images import ImageRef
from hybridrl.core.prompt import EncodedReply, Prompt
from hybridrl.tasks.data.reply_tokens import longest_branch
from hybridrl.tasks.data.row import Row

_CANONICAL = json.JSONEncoder(sort_keys=True, skipkeys=True, default=str)


class PromptStore:
    """One source's prompts in flat buffers, at a fraction of the memory of Python objects."""

    def __init__(self) -> None:
        self._tokens, self._token_ends = array("I"), array("Q", [0])
        self._records, self._record_ends = bytearray(), array("Q", [0])
        self._files: list[str] = []
        self._numbers = array("I")
        self._labels: dict[tuple[str, str | None], int] = {}
        self._content = hashlib.sha256()
        self.an_image: ImageRef | None = None
        self.lengths = array("I")
        self.row_lengths = array("I")
        """For each prompt, the tokens of the longest branch of its replies, or 0."""
        self.labels = array("I")
        """For each prompt, a number that stands for its source and reward."""

    def append(
        self,
        prompt: Prompt,
        row: Row,
        tokens: list[int],
        opens_reasoning: bool,
        marks: tuple[str, ...],
    ) -> None:
        content = (prompt.messages, prompt.answer, prompt.columns)
        self._tokens += array("I", tokens)
        self._token_ends.append(len(self._tokens))
        rest = (
            opens_reasoning,
            prompt.id,
            prompt.cells,
            prompt.prompt_was_text,
            prompt.uses,
            marks,
            prompt.template_args,
        )
        # One pickle, in which a value that `columns` and `cells` share is written once.
        replies = [_packed(reply) for reply in prompt.replies]
        own = (*content, prompt.source, prompt.reward)
        self._records += pickle.dumps((own, rest, replies, prompt.images))
        self.an_image = next(iter(row.images_by_mark.values()), self.an_image)
        self.row_lengths.append(max(map(longest_branch, prompt.replies), default=0))
        self._record_ends.append(len(self._records))
        self.lengths.append(len(tokens))
        label = (prompt.source, prompt.reward)
        self.labels.append(self._labels.setdefault(label, len(self._labels)))
        file, _, number = row.where.rpartition(" ")
        self._files.append(sys.intern(file))
        self._numbers.append(int(number))
        self._content.update(_CANONICAL.encode(row.widened or row.values).encode())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Prompt:
        record = self._records[self._record_ends[index] : self._record_ends[index + 1]]
        (messages, answer, columns, source, reward), rest, packed, images = pickle.loads(record)
        tokens = self._tokens[self._token_ends[index] : self._token_ends[index + 1]].tolist()
        rest = (*rest, tuple(_unpacked(*reply) for reply in packed), images)
        return Prompt(messages, answer, columns, source, reward, tokens, *rest)

    def where(self, index: int) -> str:
        return f"{self._files[index]} {self._numbers[index]}"

    def digest(self) -> bytes:
        """Hash the cells as read. Tokens may change with the date, and meanings with a release."""
        return self._content.digest()


def _packed(reply: EncodedReply) -> tuple[Any, bytes, bytes, bytes, Any]:
    parents = b"" if reply.parents is None else reply.parents.astype(np.int32).tobytes()
    mask = np.packbits(reply.loss_mask).tobytes()
    return reply.messages, reply.tokens.astype(np.int32).tobytes(), mask, parents, reply.images


def _unpacked(
    messages: Any, tokens: bytes, mask: bytes, parents: bytes, images: Any
) -> EncodedReply:
    ids, tree = np.frombuffer(tokens, np.int32), np.frombuffer(parents, np.int32)
    loss_mask = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(ids)).view(bool)
    return EncodedReply(messages, ids, loss_mask, tree if parents else None, images)


def random_state(*seed: object) -> np.random.RandomState:
    # RandomState's draws are frozen across NumPy versions, which a resumed run relies on.
    key = np.frombuffer(hashlib.sha256(repr(seed).encode()).digest(), "<u4")
    return np.random.RandomState(key)


def permutation(size: int, *seed: object) -> np.ndarray:
    return random_state(*seed).permutation(size)


@dataclass(frozen=True)
class SourceRows:
    """One source's rows, and its weight in the mix."""

    store: PromptStore
    rows: np.ndarray
    """The places in `store` that are trained on."""
    weight: float
    name: str = ""


class PromptStream:
    """An endless sequence. Sources take turns by weight, and each cycles through its own rows.

    A prompt's number is its place among all sources' stores, which lie end to end.
    """

    def __init__(
        self, parts: Sequence[SourceRows], seed: int, shuffle: bool, is_weighted: bool = False
    ) -> None:
        """Unless the recipe `is_weighted`, a source's weight is its size."""
        self.parts, self.seed, self._shuffle, self.is_weighted = parts, seed, shuffle, is_weighted
        self.first_numbers = [0, *itertools.accumulate(len(part.store) for part in parts)]
        self.size = self.first_numbers[-1]
        weights = [Fraction(str(part.weight)) for part in parts]
        self._shares = [weight / sum(weights[n:]) for n, weight in enumerate(weights)]
        # Two passes a source, since a step may straddle the end of one.
        self.order = functools.lru_cache(2 * len(parts))(self._order_of)
        self.epoch_size = sum(len(part.rows) for part in parts)
        self.longest_tokens = max(int(np.asarray(x.store.lengths)[x.rows].max()) for x in parts)
        self.fingerprint = self._fingerprint()

    def __getitem__(self, index: int) -> Prompt:
        return self.numbered(self.number_at(index))

    def number_at(self, index: int) -> int:
        if index < 0:
            raise IndexError("An endless stream has no last prompt.")
        # Each source takes its share of the places that the sources before it left, evenly spaced.
        for number, share in enumerate(self._shares):
            taken = math.ceil(index * share)
            if math.ceil((index + 1) * share) > taken:
                passes, place = divmod(taken, len(self.parts[number].rows))
                return self.first_numbers[number] + int(self.order(number, passes)[place])
            index -= taken
        raise AssertionError("The last source's share is 1.")

    def places_after(self, count: int) -> list[int]:
        """Return how many of the first `count` prompts each source gives."""
        places: list[int] = []
        for share in self._shares:
            places.append(math.ceil((count - sum(places)) * share))
        return places

    def numbered(self, number: int) -> Prompt:
        source = bisect.bisect_right(self.first_numbers, number) - 1
        return self.parts[source].store[number - self.first_numbers[source]]

    def numbers(self) -> np.ndarray:
        """Return those of the prompts that are trained on, each as often as it is in an epoch."""
        pairs = zip(self.first_numbers, self.parts, strict=False)
        return np.concatenate([first + part.rows for first, part in pairs])

    def at_most_an_epoch(self, rows: int) -> int:
        """Limit a step's rows. More would only repeat some, and use several epochs up at once."""
        return min(rows, self.epoch_size)

    def with_parts(self, parts: Sequence[SourceRows]) -> "PromptStream":
        """Return the stream of fewer rows of the same data, so with the same fingerprint."""
        stream = PromptStream(parts, self.seed, self._shuffle, self.is_weighted)
        stream.fingerprint = self.fingerprint
        return stream

    def examples(self) -> list[Prompt]:
        """Return one prompt for each pair of source and reward."""
        found: dict[tuple[str, str | None], Prompt] = {}
        for part in self.parts:
            _, firsts = np.unique(np.asarray(part.store.labels)[part.rows], return_index=True)
            for prompt in (part.store[row] for row in part.rows[firsts]):
                found.setdefault((prompt.source, prompt.reward), prompt)
        return list(found.values())

    def rows_in_use(self) -> Iterator[tuple[Prompt, str]]:
        """Yield each prompt once, with its file and row."""
        for part in self.parts:
            for row in np.unique(part.rows).tolist():
                yield part.store[row], part.store.where(row)

    def _fingerprint(self) -> str:
        """Hash the data and its order. Checkpoints hold this, so a new way needs a new prefix."""
        shares = [share.as_integer_ratio() for share in self._shares]
        digest = hashlib.sha256(json.dumps([self.seed if self._shuffle else None, shares]).encode())
        for part in self.parts:
            digest.update(part.store.digest() + part.rows.astype("<i8").tobytes())
        return f"1:{digest.hexdigest()[:32]}"

    def _order_of(self, number: int, passes: int) -> np.ndarray:
        rows = self.parts[number].rows
        return rows[permutation(len(rows), self.seed, number, passes)] if self._shuffle else rows
