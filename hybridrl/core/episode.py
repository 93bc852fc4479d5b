"""The record of one episode. It loads without PyTorch, since reward workers hold episodes too."""

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from hybridrl.core.images import IMAGES, ImageSpan, as_inputs

_DTYPES = {"tokens": np.int32, "loss_mask": np.bool_, "logprobs": np.float32, "versions": np.int32}

BULKY_FIELDS = ("response", "turns", "calls", "model_inputs")
"""The fields beside `arrays` whose size grows with the tokens."""


class TreeShape(NamedTuple):
    prompt_tokens: int
    """The place of the first sampled token."""
    sampled: int
    pairs: int
    """As in `Size`."""
    branches: int


class ArrayKind(NamedTuple):
    name: str
    dtype: str
    entry_shape: tuple[int, ...]


class Outline(NamedTuple):
    """What the driver needs to know of an episode's arrays."""

    kinds: tuple[ArrayKind, ...]
    shape: TreeShape
    versions: dict[int, int]
    """The number of tokens that each version of the weights sampled."""
    logprob_sum: float


@dataclass(eq=False)
class Episode:
    """A prompt and all that followed it, as a tree of tokens.

    Tokens lie in one flat array, a parent before its children. The driver gets only the `header`,
    and the `body` goes through the object store.
    """

    arrays: dict[str, np.ndarray]
    """Named arrays in which entry i describes token i. Further ones are inputs of the loss.

    `tokens` has the ids, and `loss_mask` is true where the model sampled. There `logprobs` has the
    engine's log-probability, and `versions` the number of steps that had trained its weights.
    An episode that forks also has `parents`: the place of the token before token i in its
    context, or -1 for a first token. Without it, that place is i - 1.
    """
    model_inputs: dict[str, Any] = field(default_factory=dict)
    """What the model's forward pass needs beside the tokens, such as images or routed experts."""
    outline: Outline | None = None
    """In a header, this stands in for `arrays`."""

    length: int = field(init=False)
    sampled: int = field(init=False)
    """The number of tokens that the model sampled."""
    version_range: tuple[int, int] = field(init=False)
    """The oldest and the newest weights that sampled a token."""

    group: int = 0
    step: int = 0
    """The step number that the rewards were given."""
    source: str = "train"
    row_id: str = ""
    prompt: Sequence[Mapping[str, Any]] = ()
    answer: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's columns that its rewards read. A group shares one mapping."""
    context: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else `hybridrl score` needs to give the same reward."""

    response: str = ""
    """The text that the rewards judge."""
    finish_reason: str = "stop"
    turns: list[dict[str, Any]] = field(default_factory=list)
    """The messages after the prompt, if tools or an environment took part."""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """An agent's calls, in order: each one's newest `messages`, its reply's `text` and `tokens`,
    its `prompt_tokens`, how many of those it `reused`, and the call `after` whose tokens it forks.
    `parting` has the text before a fork, and how the earlier call and this one go on."""
    refused_calls: int = 0
    turn_rewards: dict[int, float] = field(default_factory=dict)
    """The parts of `reward` that an environment gave, by the place of the turn's last token."""
    failure: tuple[str, str] | None = None
    """The status and the cause, if an environment or a tool ended the episode."""
    problems: list[str] = field(default_factory=list)
    """Each call of an environment or a tool that raised, hung or crashed, with its stack."""

    reward: float | None = None
    """None leaves the episode out of baseline and loss. A failure has its group's lowest."""
    status: str = "ok"
    """This and the fields below come from the episode's `Score`, which describes them."""
    reward_parts: Mapping[str, float] = field(default_factory=dict)
    reward_notes: Mapping[str, str] = field(default_factory=dict)
    main_part: str = ""
    correct: float | None = None
    answered: bool | None = None
    extracted: str | None = None
    error: str | None = None
    failed_parts: Sequence[str] = ()
    penalty: float = 0.0

    def __post_init__(self) -> None:
        self._update_header()

    @classmethod
    def of(
        cls,
        tokens: ArrayLike,
        loss_mask: ArrayLike | None = None,
        logprobs: ArrayLike | None = None,
        versions: ArrayLike | None = None,
        parents: ArrayLike | None = None,
        **header: Any,
    ) -> Self:
        """Build an episode. Arrays that are not given are 0, so `tokens` alone is a prompt."""
        given = zip(_DTYPES.items(), (tokens, loss_mask, logprobs, versions), strict=True)
        arrays: dict[str, np.ndarray] = {
            name: np.zeros_like(tokens, dtype) if values is None else np.array(values, dtype)
            for (name, dtype), values in given
        }
        if parents is not None:
            arrays["parents"] = np.array(parents, np.int32)
        return cls(arrays, **header)

    @property
    def tokens(self) -> np.ndarray:
        return self.arrays["tokens"]

    @property
    def loss_mask(self) -> np.ndarray:
        return self.arrays["loss_mask"]

    @property
    def logprobs(self) -> np.ndarray:
        return self.arrays["logprobs"]

    @property
    def versions(self) -> np.ndarray:
        return self.arrays["versions"]

    @property
    def parents(self) -> np.ndarray:
        return self.arrays["parents"] if "parents" in self.arrays else chain(self.length)

    @property
    def images(self) -> Sequence[ImageSpan]:
        return self.model_inputs.get(IMAGES, ())

    def add_images(self, spans: Iterable[ImageSpan]) -> None:
        """Say which images some of the tokens stand for. Those that it has already are skipped."""
        self.model_inputs |= as_inputs(dict.fromkeys([*self.images, *spans]))

    def body(self) -> dict[str, Any]:
        """Return the arrays and the bulky fields, by name."""
        return self.arrays | {name: getattr(self, name) for name in BULKY_FIELDS}

    def header(self) -> Self:
        """Return a copy without the body. Of turns, calls and inputs it keeps what is counted."""
        versions, counts = np.unique(self.versions[self.loss_mask], return_counts=True)
        header = copy.copy(self)
        header.outline = Outline(
            _kinds(*((name, x.dtype.str, x.shape[1:]) for name, x in self.arrays.items())),
            shape_of(self.loss_mask, self.arrays.get("parents")),
            dict(zip(versions.tolist(), counts.tolist(), strict=True)),
            float(self.logprobs[self.loss_mask].sum(dtype=np.float64)),
        )
        header.arrays, header.model_inputs = {}, dict.fromkeys(self.model_inputs)
        header.turns = [
            {"role": each["role"], **({"error": True} if "error" in each else {})}
            for each in self.turns
        ]
        header.calls = [{k: x[k] for k in x.keys() - {"messages", "text"}} for x in self.calls]
        header.response = ""
        return header

    def add_observed(self, tokens: ArrayLike, after: int | None = None) -> None:
        """Append tokens that the model reads and that carry no loss.

        They follow the last token. With `after`, they fork from the token at that place instead,
        and -1 starts a new context.
        """
        self.add_tokens({"tokens": tokens}, after)

    def add_sampled(
        self,
        tokens: ArrayLike,
        logprobs: ArrayLike,
        version: int,
        after: int | None = None,
        **arrays: ArrayLike,
    ) -> None:
        """Append tokens that the model sampled, and further named arrays that describe them."""
        ones = np.ones_like(tokens, np.int32)
        own = {"loss_mask": ones, "logprobs": logprobs, "versions": version * ones}
        self.add_tokens({"tokens": tokens, **own, **arrays}, after)

    def restart(self, tokens: ArrayLike) -> None:
        """Replace all tokens by another prompt."""
        self.arrays, self.model_inputs = Episode.of(tokens).arrays, {}
        self._update_header()

    def branches(self) -> list[np.ndarray]:
        """Return the places of each branch's tokens, from its first token to its last."""
        return branches_of(self.parents)

    def path_to(self, place: int) -> np.ndarray:
        """Return the places of a token's context, and then its own."""
        return _paths(self.parents, [place])[0]

    def add_tokens(self, given: Mapping[str, ArrayLike], after: int | None) -> None:
        """Append entries to the named arrays, and zeros to the others."""
        new = {name: np.asarray(values, _DTYPES.get(name)) for name, values in given.items()}
        count, last = len(new["tokens"]), self.length - 1
        check_lengths(new, count, "token")
        after = last if after is None else after
        if not -1 <= after <= last:
            raise ValueError(f"An episode of {self.length} tokens cannot fork from place {after}.")
        if count and (after != last or "parents" in self.arrays):
            self.arrays["parents"] = self.parents
            new["parents"] = np.array([after, *range(last + 1, last + count)], np.int32)
        joined = {}
        for name, like in (self.arrays | new).items():
            parts = or_zeros(self.arrays, name, like), or_zeros(new, name, like)
            joined[name] = np.concatenate(parts)
        self.arrays = joined
        self._update_header()

    def _update_header(self) -> None:
        self.length = len(self.tokens)
        check_lengths(self.arrays, self.length, "token")
        parents = self.arrays.get("parents")
        if parents is not None and ((parents < -1) | (parents > chain(self.length))).any():
            raise ValueError("In 'parents', each token's parent must be an earlier place, or -1.")
        versions = self.versions[self.loss_mask]
        self.sampled = len(versions)
        self.version_range = (int(versions.min()), int(versions.max())) if self.sampled else (0, 0)


def shape_of(loss_mask: np.ndarray, parents: np.ndarray | None) -> TreeShape:
    pairs, branches = len(loss_mask) ** 2, [] if parents is None else branches_of(parents)
    if branches:
        depths = np.zeros(len(loss_mask), np.int64)
        for places in branches:
            depths[places] = np.arange(len(places))
        pairs = int((2 * depths + 1).sum())
    return TreeShape(int(loss_mask.argmax()), int(loss_mask.sum()), pairs, len(branches) or 1)


@functools.cache
def _kinds(*kinds: tuple[str, str, tuple[int, ...]]) -> tuple[ArrayKind, ...]:
    """Give equal kinds one object, which a pickle of many headers then holds once."""
    return tuple(ArrayKind(*kind) for kind in kinds)


def chain(length: int) -> np.ndarray:
    return np.arange(-1, length - 1, dtype=np.int32)


def or_zeros(arrays: Mapping[str, np.ndarray], name: str, like: np.ndarray) -> np.ndarray:
    if name in arrays:
        return arrays[name]
    return np.zeros((len(arrays["tokens"]), *like.shape[1:]), like.dtype)


def branches_of(parents: np.ndarray) -> list[np.ndarray]:
    return _paths(parents, np.setdiff1d(np.arange(len(parents)), parents).tolist())


def _paths(parents: np.ndarray, ends: Sequence[int]) -> list[np.ndarray]:
    """Walk from each end up to its first token, one run of neighbouring places at a time."""
    run_starts = np.flatnonzero((parents != chain(len(parents))) | (parents < 0))
    branches = []
    for place in ends:
        runs = []
        while place >= 0:
            start = run_starts[np.searchsorted(run_starts, place, "right") - 1]
            runs.append(np.arange(start, place + 1))
            place = parents[start]
        branches.append(np.concatenate(runs[::-1]))
    return branches


def check_lengths(fields: Mapping[str, Any], expected: int, unit: str) -> None:
    for name, value in fields.items():
        if len(value) != expected:
            raise ValueError(f"'{name}' has {len(value)} entries, for {expected} {unit}s.")
