"""Each training prompt's pass rate, in a table that is cheap to save for a million prompts."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_RECORD = np.dtype([("rate", "<f4"), ("passed", "<f4"), ("groups", "<u4"), ("streak", "<u4")])
_REPACKED_AT = 1 / 32
"""The share of the table that may change before all of it is packed again."""


class PassRates:
    """Holds a record for each prompt, by its number in the stream.

    `rate` is a moving average in which the latest group counts half, `passed` is the sum of the
    groups' rates, and `streak` counts the latest groups that were all right.
    """

    def __init__(self, size: int, saved: Mapping[str, Any] | None = None) -> None:
        self.table = {name: np.zeros(size, _RECORD[name]) for name in _RECORD.names or ()}
        self._packed: str = saved["packed"] if saved else ""
        self._unpack(self._packed)
        self._changed = set(self._unpack(saved["since"] if saved else ""))

    @property
    def seen(self) -> np.ndarray:
        """The numbers of the prompts that have a rate."""
        return np.flatnonzero(self.table["groups"])

    def of(self, number: int) -> float | None:
        return float(self.table["rate"][number]) if self.table["groups"][number] else None

    def add(self, number: int, rate: float) -> None:
        """Count a group of this prompt."""
        table, before = self.table, self.of(number)
        table["rate"][number] = rate if before is None else (before + rate) / 2
        table["passed"][number] += rate
        table["groups"][number] += 1
        table["streak"][number] = table["streak"][number] + 1 if rate == 1 else 0
        self._changed.add(number)

    def end_streaks(self, numbers: np.ndarray) -> None:
        self.table["streak"][numbers] = 0
        self._changed.update(numbers.tolist())

    def metrics(self) -> dict[str, float]:
        if not (seen := int(np.count_nonzero(self.table["groups"]))):
            return {}
        return {
            "prompts/seen": seen,
            "prompts/pass_rate": float(self.table["rate"].sum(dtype=np.float64)) / seen,
            "prompts/solved": int(np.count_nonzero(self.table["streak"])) / seen,
            "prompts/never_solved": 1 - int(np.count_nonzero(self.table["passed"])) / seen,
        }

    def saved(self) -> dict[str, str]:
        """Return the table as text. Every step asks, so most calls pack only what has changed."""
        if len(self._changed) > _REPACKED_AT * len(self.table["groups"]):
            self._packed, self._changed = self._pack(self.seen), set()
        return {"packed": self._packed, "since": self._pack(np.array(sorted(self._changed), int))}

    def _pack(self, numbers: np.ndarray) -> str:
        """Compress the gaps between the numbers, and then each column."""
        columns = (
            np.diff(numbers, prepend=0).astype("<u4"),
            *(x[numbers] for x in self.table.values()),
        )
        data = b"".join(column.tobytes() for column in columns)
        return base64.b64encode(zlib.compress(data, 1)).decode() if data else ""

    def _unpack(self, text: str) -> Sequence[int]:
        data = zlib.decompress(base64.b64decode(text)) if text else b""
        gaps, *columns = np.frombuffer(data, "<u4").reshape(1 + len(self.table), -1)
        numbers = gaps.cumsum(dtype=np.int64)
        for own, column in zip(self.table.values(), columns, strict=True):
            own[numbers] = column.view(own.dtype)
        return numbers.tolist()
