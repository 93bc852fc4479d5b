"""What the router knows of its workers, kept so that no event has it look at all of them."""

import heapq
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from hybridrl.cluster.group import Pending
from hybridrl.rollout.group import RolloutGroup


@dataclass
class WorkerState:
    """The work that one rank holds. At most one call to it is in flight, so more waits here."""

    rank: int
    held: dict[str, RolloutGroup] = field(default_factory=dict)
    """The group of each unfinished request, by the request's id."""
    unsent: list[Any] = field(default_factory=list)
    call: Pending[Any] | None = None
    result: Any = None
    """What the last call returned."""

    def poll(self) -> bool:
        """Return whether the call in flight has ended. If it failed, raise its error."""
        if not (self.call and self.call.done()):
            return False
        call, self.call = self.call, None
        self.result = call.result()
        return True


@dataclass
class ReplicaState(WorkerState):
    is_up: bool = True
    has_weights: bool = False
    waiting: int = 0
    """Episodes that are with their environment, and take no room in the engine."""

    @property
    def decoding(self) -> int:
        return len(self.held) - self.waiting


State = TypeVar("State", bound=WorkerState)


class Ranks(Generic[State]):
    """One role's ranks: which is the least loaded, which can take a call, whose call has ended."""

    def __init__(self, workers: Any, states: list[State], bell: threading.Event) -> None:
        """`bell` is set whenever a call ends, from whichever thread."""
        self._workers, self.states, self._bell = workers, states, bell
        self._loads: dict[int, int] = {}
        self._heap: list[tuple[int, int]] = []
        """Pairs of a load and a rank. Those that `_loads` no longer has are skipped."""
        self.total_load = 0
        self._may_send: set[int] = set()
        self.ended: deque[State] = deque()

    def set_load(self, rank: int, load: int | None) -> None:
        """Note a rank's load, or with None that it can take no work."""
        before = self._loads.pop(rank, None)
        self.total_load += (load or 0) - (before or 0)
        if load is not None:
            self._loads[rank] = load
            self._may_send.add(rank)
            if load != before:
                heapq.heappush(self._heap, (load, rank))
        if len(self._heap) > 4 * len(self.states):
            self._heap = sorted((load, rank) for rank, load in self._loads.items())

    def least_loaded(self) -> State | None:
        while self._heap and self._loads.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self.states[self._heap[0][1]] if self._heap else None

    def send(self) -> None:
        """Start the next call to each rank whose load was set, if it has work and no call."""
        ranks, self._may_send = self._may_send, set()
        for state in (self.states[rank] for rank in sorted(ranks)):
            if state.held and not state.call:
                unsent, state.unsent = state.unsent, []
                self.watch(state, self._workers.advance(state.rank, unsent))

    def watch(self, state: State, call: Pending[Any]) -> None:
        def note_end() -> None:
            self.ended.append(state)
            self._bell.set()

        state.call = call
        call.when_done(note_end)
