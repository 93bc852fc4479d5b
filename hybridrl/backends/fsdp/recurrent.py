"""Recurrent layers and short convolutions over packed sequences, with shared prefixes.

transformers' layers call a few functions by name, and those would carry the state from one packed
sequence into the next. Here each layer keeps its own code, and is given other functions.
"""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from hybridrl.backends.fsdp.scans import ScanInputs, ScanLengths, scan_for
from hybridrl.backends.hf.family import SEQUENCE_FUNCTIONS, mixers_of
from hybridrl.backends.training.sequence_parallel import by_heads, by_tokens, own_heads
from hybridrl.core.devices import to_device
from hybridrl.core.microbatch import Segments


class _Level(NamedTuple):
    """The runs of tokens at one depth of the prefix trees, which one call of a kernel scans."""

    tokens: Tensor
    lengths: ScanLengths
    parents: Tensor
    """For each run, the number of the run in the level before whose last state it starts from."""


@dataclass
class PackedRecurrence:
    """One micro-batch's recurrent operations. Their names are those of `SEQUENCE_FUNCTIONS`."""

    segments: Segments
    device: torch.device
    sequence: Any = None
    """The process group whose ranks each hold a stretch of the tokens."""
    _with_tails: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def convolution(
        self,
        plain: Callable[..., Tensor],
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **_: Any,
    ) -> Tensor:
        """Convolve [1, channels, tokens], with each segment's real predecessors put before it."""
        if (tail := weight.shape[-1] - 1) not in self._with_tails:
            self._with_tails[tail] = self._places_with_tails(tail)
        sources, kept = self._with_tails[tail]
        spread = pad(self._by_heads(inputs[0].T), (0, 0, 1, 0)).index_select(0, sources)
        own = (x if x is None else own_heads(x, self.sequence) for x in (weight, bias))
        output = plain(spread.T[None], *own, activation=activation)
        return self._by_tokens(output[0].T.index_select(0, kept)).T[None]

    def delta_rule(
        self, _: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **__: Any
    ) -> tuple[Tensor, None]:
        """Run gated DeltaNet or Kimi's delta attention on [1, tokens, heads, ...]."""
        return self._scan(ScanInputs(q[0], k[0], v[0], g[0], beta[0]))[None], None

    def state_space(
        self,
        _: Any,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        *,
        D: Tensor,
        dt_bias: Tensor,
        dt_limit: tuple[float, float],
        **__: Any,
    ) -> Tensor:
        """Run Mamba2 on [1, tokens, heads, size], as linear attention (Dao and Gu 2024)."""
        dt = softplus(dt[0].float() + dt_bias.float()).clamp(*dt_limit)
        q, k = (each[0].repeat_interleave(x.shape[2] // each.shape[2], 1) for each in (C, B))
        output = self._scan(ScanInputs(q, k, (x[0] * dt[..., None]).to(x.dtype), dt * A))
        return (output + D[:, None] * x[0])[None]

    def _scan(self, inputs: ScanInputs) -> Tensor:
        """Scan the trees level by level, so that each run starts from its parent's last state."""
        inputs = inputs.map(self._by_heads)
        scan, outputs = scan_for(inputs), []
        states: Tensor | None = None
        for level in self._levels:
            own = inputs.map(functools.partial(torch.index_select, dim=0, index=level.tokens))
            first = None if states is None else states.index_select(0, level.parents)
            output, states = scan(own, level.lengths, first)
            outputs.append(output)
        return self._by_tokens(torch.cat(outputs).index_select(0, self._order))

    def _by_heads(self, tensor: Tensor) -> Tensor:
        tokens = sum(self.segments.query_lengths)
        return tensor if self.sequence is None else by_heads(tensor, tokens, self.sequence)

    def _by_tokens(self, tensor: Tensor) -> Tensor:
        return tensor if self.sequence is None else by_tokens(tensor, self.sequence)

    @functools.cached_property
    def _parent_of_start(self) -> dict[int, int]:
        starts = itertools.accumulate(self.segments.query_lengths, initial=0)
        return dict(zip(starts, self.segments.parents, strict=False))

    def _parent(self, place: int) -> int:
        return self._parent_of_start.get(place, place - 1) if place >= 0 else -1

    @functools.cached_property
    def _levels(self) -> list[_Level]:
        """Cut the segments wherever another forks off, since a kernel gives only a last state."""
        cuts = {*self._parent_of_start, *(place + 1 for place in self.segments.parents)}
        levels: list[list[tuple[int, int, int]]] = []
        ending_at = {-1: (-1, 0)}  # A run's depth, and its number at that depth.
        for start, end in itertools.pairwise([*sorted(cuts), sum(self.segments.query_lengths)]):
            above, parent = ending_at[self._parent(start)]
            if above + 1 == len(levels):
                levels.append([])
            ending_at[end - 1] = above + 1, len(levels[above + 1])
            levels[above + 1].append((start, end, parent))
        return [
            _Level(
                to_device(torch.cat([torch.arange(*run[:2]) for run in runs]), self.device),
                ScanLengths([end - start for start, end, _ in runs], self.device),
                to_device(torch.tensor([parent for _, _, parent in runs]), self.device),
            )
            for runs in levels
        ]

    @functools.cached_property
    def _order(self) -> Tensor:
        return torch.cat([level.tokens for level in self._levels]).argsort()

    def _places_with_tails(self, tail: int) -> tuple[Tensor, Tensor]:
        """Return the tokens to convolve, from 1 with 0 for none, and the outputs to keep."""
        sources, kept = [], []
        segments = zip(self._parent_of_start, self.segments.query_lengths, strict=True)
        for number, (start, length) in enumerate(segments, 1):
            ancestors = [start]
            for _ in range(tail):
                ancestors.append(self._parent(ancestors[-1]))
            own = torch.arange(start, start + length)
            sources += [torch.tensor(ancestors[:0:-1], dtype=torch.long), own]
            kept.append(own + number * tail)
        places = torch.cat(sources) + 1, torch.cat(kept)
        return to_device(places[0], self.device), to_device(places[1], self.device)


class RecurrentLayers:
    """Makes blocks take a `packed_recurrence` argument. Without it they run as before."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._current: PackedRecurrence | None = None
        self.count = 0
        for block in blocks:
            for mixer in mixers_of(block).values():
                self._give_packed_functions(mixer)
                self.count += 1
            if self.count:
                block.forward = functools.partial(self._run_block, block.forward)

    def _run_block(
        self, forward: Any, *args: Any, packed_recurrence: Any = None, **kwargs: Any
    ) -> Any:
        # Not every block passes its keywords on. Activation checkpointing repeats this call.
        self._current = packed_recurrence
        try:
            return forward(*args, **kwargs)
        finally:
            self._current = None

    def _call(self, operation: str, plain: Any, *args: Any, **kwargs: Any) -> Any:
        if self._current is None:
            return plain(*args, **kwargs)
        return getattr(self._current, operation)(plain, *args, **kwargs)

    def _give_packed_functions(self, mixer: nn.Module) -> None:
        """Run the layer's code with a copy of its globals, so that no other model changes."""
        own = inspect.unwrap(type(mixer).forward)
        names = dict(own.__globals__)
        for name in names.keys() & SEQUENCE_FUNCTIONS:
            names[name] = functools.partial(self._call, SEQUENCE_FUNCTIONS[name], names[name])
        copy = types.FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)
        copy.__kwdefaults__ = own.__kwdefaults__
        # torch.compile would look the functions up in transformers' module again.
        mixer.forward = functools.partial(torch.compiler.disable(copy), mixer)
