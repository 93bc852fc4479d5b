"""A run's metrics as the page holds them. A long curve loses steps, and no value is altered."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from hybridrl.core.terminal import printable
from hybridrl.outputs.monitoring.history import History
from hybridrl.outputs.monitoring.statistics import fmean

T = TypeVar("T")

_FEWEST_POINTS = 200
_ENDS = 20
"""This many values at each end are always kept. The page quotes them, and runs fail at the end."""


def curves_of(history: History, points: int) -> dict[str, Any]:
    """Give the `columns`, and the steps at which a metric had no finite value, as `gaps`.

    Together they have about `points` points at most.
    """
    columns = {name: each for name, each in history.columns.items() if name != "step"}
    lengths = [len(steps) for steps, _ in columns.values()]
    most = _longest([*lengths, *map(len, history.gaps.values())], points)
    timed, seconds = columns.get("time/step", ([], []))

    def curve(name: str, steps: list[int], values: list[float]) -> list[Any]:
        is_a_phase = name.startswith("time/") and steps == timed  # Phases are read together.
        return curve_of(steps, values, most, seconds if is_a_phase else values)

    return {
        "columns": {printable(name): curve(name, *each) for name, each in columns.items()},
        "gaps": {
            printable(name): {"steps": spread(steps, most), "count": len(steps)}
            for name, steps in history.gaps.items()
        },
    }


def curve_of(steps: list[int], values: list[float], most: int, guide: list[float]) -> list[Any]:
    """Give the steps and the values. Steps without a gap are given by the first alone.

    A curve of over `most` points keeps every n-th, its ends, and those where `guide` is lowest and
    highest in each stretch, so that no spike is hidden. A third item then has what the page cannot
    work out: the `count` and the `mean` of all values, and the mean of each of the `stretches`.
    """
    count = len(steps)
    if count <= most:
        gapless = steps[-1] - steps[0] + 1 == count
        return [steps[0] if gapless else steps, list(map(_short, values))]
    every, width = _round_up(1.5 * count / most), _round_up(12 * count / most)
    stretches = [range(at, min(at + width, count)) for at in range(0, count, width)]
    extremes = (pick(each, key=guide.__getitem__) for each in stretches for pick in (min, max))
    ends = *range(_ENDS), *range(count - _ENDS, count)
    kept = sorted({*range(every - 1, count, every), *extremes, *ends})
    means = [
        [steps[x.start], steps[x.stop - 1], _short(fmean(values[x.start : x.stop]))]
        for x in stretches
    ]
    return [
        [steps[at] for at in kept],
        [_short(values[at]) for at in kept],
        {"count": count, "mean": fmean(values), "stretches": means},
    ]


def spread(items: Sequence[T], most: int) -> list[T]:
    """Pick the first, the last and some between, which mostly stay as more are added."""
    stride = 1
    while len(items[:-1:stride]) >= most:
        stride *= 2
    return [*items[:-1:stride], *items[-1:]]


def _longest(lengths: Iterable[int], points: int) -> int:
    """Find the length to which curves must be cut, for all of them to have `points` together."""
    lengths = list(lengths)
    too_long = bisect.bisect(range(points), points, key=lambda n: sum(min(n, x) for x in lengths))
    return max(_FEWEST_POINTS, too_long - 1)


def _round_up(least: float) -> int:
    """Round up to 1, 2, 5, 10, 20 and so on."""
    numbers = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return int(next(each for each in numbers if each >= least))


def _short(value: float) -> float:
    """Keep seven digits, which is the most that the page shows."""
    short = value if isinstance(value, int) else float(f"{value:.7g}")
    return int(short) if abs(short) < 1e7 and short == int(short) else short
