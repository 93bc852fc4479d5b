"""The result of a call that may still be running."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from hybridrl.controller.process import Call
from hybridrl.controller.watchdog import Watchdog

T = TypeVar("T")
U = TypeVar("U")


class Pending(Generic[T]):
    def __init__(
        self,
        calls: Sequence[Call],
        watchdog: Watchdog | None,
        value: Callable[[], T],
        starting: bool = False,
    ) -> None:
        self._calls, self._watchdog, self._value = calls, watchdog, value
        self._starting = starting

    @staticmethod
    def of(value: U) -> "Pending[U]":
        """A result that is already here."""
        return Pending([], None, lambda: value)

    @staticmethod
    def all(pendings: Sequence["Pending[U]"]) -> "Pending[list[U]]":
        """One wait for several, which ends as soon as any of them fails."""
        calls = [call for pending in pendings for call in pending._calls]
        watchdog = next((each._watchdog for each in pendings if each._watchdog), None)
        starting = any(pending._starting for pending in pendings)
        return Pending(calls, watchdog, lambda: [each._value() for each in pendings], starting)

    @staticmethod
    def wait_for_any(pendings: Sequence["Pending[Any]"]) -> None:
        """Until one more of their calls has ended."""
        if not any(pending.done() for pending in pendings):
            together = Pending.all(pendings)
            assert together._watchdog
            running = [call for call in together._calls if not call.future.done()]
            if not any(pending.done() for pending in pendings):
                together._watchdog.wait(running, any_one=True)

    def done(self) -> bool:
        return all(call.future.done() for call in self._calls)

    def result(self) -> T:
        """Wait. Raises what a worker raised, or WorkerLostError if one dies or hangs."""
        if self._watchdog:
            self._watchdog.wait(self._calls, starting=self._starting)
        return self._value()

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        """`function` runs in the driver, when the result is asked for."""
        return Pending(self._calls, self._watchdog, lambda: function(self._value()), self._starting)
