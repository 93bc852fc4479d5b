"""The record of one episode, and the ragged batch in which episodes travel to the trainers."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hybridrl.core.balancing import Size

_DTYPES = {"tokens": np.int32, "loss_mask": np.bool_, "logprobs": np.float32, "versions": np.int32}


@dataclass(eq=False)
class Episode:
    """A prompt and all that followed it, as a tree of tokens.

    Tokens lie in one flat array, a parent before its children. Every field but `arrays` and
    `model_inputs` is the header, which describes the episode without its tokens.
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
        return self.arrays["parents"] if "parents" in self.arrays else _chain(self.length)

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
        self.arrays = Episode.of(tokens).arrays
        self._update_header()

    def branches(self) -> list[np.ndarray]:
        """Return the places of each branch's tokens, from its first token to its last."""
        return _branches(self.parents)

    def path_to(self, place: int) -> np.ndarray:
        """Return the places of a token's context, and then its own."""
        return _paths(self.parents, [place])[0]

    def add_tokens(self, given: Mapping[str, ArrayLike], after: int | None) -> None:
        """Append entries to the named arrays, and zeros to the others."""
        new = {name: np.asarray(values, _DTYPES.get(name)) for name, values in given.items()}
        count, last = len(new["tokens"]), self.length - 1
        _check_lengths(new, count, "token")
        after = last if after is None else after
        if not -1 <= after <= last:
            raise ValueError(f"An episode of {self.length} tokens cannot fork from place {after}.")
        if count and (after != last or "parents" in self.arrays):
            self.arrays["parents"] = self.parents
            new["parents"] = np.array([after, *range(last + 1, last + count)], np.int32)
        joined = {}
        for name, like in (self.arrays | new).items():
            parts = _or_zeros(self.arrays, name, like), _or_zeros(new, name, like)
            joined[name] = np.concatenate(parts)
        self.arrays = joined
        self._update_header()

    def _update_header(self) -> None:
        self.length = len(self.tokens)
        _check_lengths(self.arrays, self.length, "token")
        parents = self.arrays.get("parents")
        if parents is not None and ((parents < -1) | (parents > _chain(self.length))).any():
            raise ValueError("In 'parents', each token's parent must be an earlier place, or -1.")
        versions = self.versions[self.loss_mask]
        self.sampled = len(versions)
        self.version_range = (int(versions.min()), int(versions.max())) if self.sampled else (0, 0)


_HEADER = [each.name for each in fields(Episode) if each.name not in ("arrays", "model_inputs")]


class Batch:
    """Episodes with no padding, one a row. A field has one entry a row, or one entry a token.

    Token fields lie end to end in one flat tensor. Row fields are tensors, or lists of any objects.
    A batch never changes: every method returns a new one, with all of a row's fields kept together.
    """

    def __init__(self, row_fields: Mapping[str, Any], token_fields: Mapping[str, Tensor]) -> None:
        self.row_fields, self.token_fields = dict(row_fields), dict(token_fields)

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        """Make each header field a row field, and each array a token field."""
        rows: dict[str, Any] = {name: [getattr(x, name) for x in episodes] for name in _HEADER}
        rows |= {name: torch.tensor(rows[name], dtype=torch.long) for name in ("length", "group")}
        rewards = [torch.nan if reward is None else reward for reward in rows["reward"]]
        rows["reward"] = torch.tensor(rewards, dtype=torch.float64)
        if any(each.model_inputs for each in episodes):
            rows["model_inputs"] = [each.model_inputs for each in episodes]

        def flat(name: str, like: np.ndarray) -> Tensor:
            if name == "parents":
                parts = [each.parents for each in episodes]
            else:
                parts = [_or_zeros(each.arrays, name, like) for each in episodes]
            return torch.from_numpy(np.concatenate([like[:0], *parts]))

        examples = {k: v for each in (Episode.of([]), *episodes) for k, v in each.arrays.items()}
        tokens = {name: flat(name, like) for name, like in examples.items()}
        return cls(rows, tokens | {"tokens": tokens["tokens"].long()})

    @classmethod
    def cat(cls, batches: Sequence[Self]) -> Self:
        """Join batches that have the same fields, row after row."""
        batches = [batch for batch in batches if len(batch)] or batches[:1]
        if any("parents" in batch for batch in batches):
            chains = [[torch.tensor(_chain(n)) for n in x["length"].tolist()] for x in batches]
            pairs = zip(batches, chains, strict=True)
            batches = [x if "parents" in x else x.with_tokens(parents=own) for x, own in pairs]
        if any("model_inputs" in batch for batch in batches):
            plain = [x.with_rows(model_inputs=[{}] * len(x)) for x in batches]
            batches = [x if "model_inputs" in x else y for x, y in zip(batches, plain, strict=True)]
        if odd := {name for x in batches for name in set(x.names) ^ set(batches[0].names)}:
            raise ValueError(f"Only some of the batches to join have {', '.join(sorted(odd))}.")

        def joined(name: str) -> Any:
            parts = [batch[name] for batch in batches]
            is_tensor = isinstance(parts[0], Tensor)
            return torch.cat(parts) if is_tensor else [x for part in parts for x in part]

        rows, tokens = batches[0].row_fields, batches[0].token_fields
        return cls({name: joined(name) for name in rows}, {name: joined(name) for name in tokens})

    def __len__(self) -> int:
        return len(self["length"])

    def __contains__(self, name: str) -> bool:
        return name in self.row_fields or name in self.token_fields

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"The batch has no field '{name}'. It has {', '.join(self.names)}.")
        return self.row_fields[name] if name in self.row_fields else self.token_fields[name]

    @property
    def names(self) -> list[str]:
        return [*self.row_fields, *self.token_fields]

    def with_rows(self, **fields: Tensor | list[Any]) -> Self:
        """Add or replace fields that have one entry a row."""
        _check_lengths(fields, len(self), "row")
        new = {name: x if isinstance(x, Tensor) else list(x) for name, x in fields.items()}
        rest = self.without(*fields)
        return type(self)(rest.row_fields | new, rest.token_fields)

    def with_tokens(self, **fields: Tensor | Sequence[Tensor]) -> Self:
        """Add or replace fields that have one entry a token: flat, or a tensor for each row."""
        new = {
            name: value if isinstance(value, Tensor) else torch.cat([*value] or [torch.empty(0)])
            for name, value in fields.items()
        }
        _check_lengths(new, int(self["length"].sum()), "token")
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
        lengths, chosen = self["length"][index], index.tolist()
        shifts = self.starts[index] - (lengths.cumsum(0) - lengths)
        places = torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)
        return type(self)(
            {
                name: values[index] if isinstance(values, Tensor) else [values[i] for i in chosen]
                for name, values in self.row_fields.items()
            },
            {name: values[places] for name, values in self.token_fields.items()},
        )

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

    def per_row(self, values: Tensor) -> Tensor:
        """Sum over each row's sampled tokens, in float64: [tokens] to [rows]."""
        sampled = values.double().where(self["loss_mask"], 0)
        owners = self.per_token(torch.arange(len(self)))
        return sampled.new_zeros(len(self)).index_add(0, owners, sampled)

    def branches(self) -> list[list[np.ndarray]]:
        """Return each row's branches, as `Episode.branches` does."""
        if "parents" not in self:
            return [[np.arange(length)] for length in self["length"].tolist()]
        return [_branches(parents.numpy()) for parents in self.split("parents")]

    def sizes(self) -> list[Size]:
        """Return what each row costs to run, given that a group shares its prompt."""
        shared = [0] * len(self)
        if "loss_mask" in self:
            shared = [max(0, int(mask.byte().argmax()) - 1) for mask in self.split("loss_mask")]
        pairs = (self["length"] ** 2).tolist()
        for row, branches in enumerate(self.branches() if "parents" in self else ()):
            depths = np.zeros(int(self["length"][row]), np.int64)
            for places in branches:
                depths[places] = np.arange(len(places))
            pairs[row] = int((2 * depths + 1).sum())
        rows = zip(self["group"].tolist(), shared, self["length"].tolist(), pairs, strict=True)
        return [Size((index,), *row) for index, row in enumerate(rows)]


def _chain(length: int) -> np.ndarray:
    return np.arange(-1, length - 1, dtype=np.int32)


def _or_zeros(arrays: Mapping[str, np.ndarray], name: str, like: np.ndarray) -> np.ndarray:
    if name in arrays:
        return arrays[name]
    return np.zeros((len(arrays["tokens"]), *like.shape[1:]), like.dtype)


def _branches(parents: np.ndarray) -> list[np.ndarray]:
    return _paths(parents, np.setdiff1d(np.arange(len(parents)), parents).tolist())


def _paths(parents: np.ndarray, ends: Sequence[int]) -> list[np.ndarray]:
    """Walk from each end up to its first token, one run of neighbouring places at a time."""
    run_starts = np.flatnonzero((parents != _chain(len(parents))) | (parents < 0))
    branches = []
    for place in ends:
        runs = []
        while place >= 0:
            start = run_starts[np.searchsorted(run_starts, place, "right") - 1]
            runs.append(np.arange(start, place + 1))
            place = parents[start]
        branches.append(np.concatenate(runs[::-1]))
    return branches


def _check_lengths(fields: Mapping[str, Any], expected: int, unit: str) -> None:
    for name, value in fields.items():
        if len(value) != expected:
            raise ValueError(f"'{name}' has {len(value)} entries, for {expected} {unit}s.")
