"""What the report and the diagnoses do with many steps, and with huge numbers."""

import math
import random

import pytest

from hybridrl.outputs.monitoring.history import History
from hybridrl.outputs.monitoring.statistics import mean, paired_change
from hybridrl.outputs.report.curves import curve_of


@pytest.mark.parametrize("count", [2001, 100_000])
def test_a_long_curve_is_bounded_and_keeps_its_spikes_mean_and_ends(count):
    values = [float(step % 7) for step in range(count)]
    values[1234], values[1235] = 9000.0, -500.0
    steps, kept, more = curve_of(list(range(1, count + 1)), values, 2000, values)
    assert len(steps) <= 2000 and kept == [values[step - 1] for step in steps]
    assert {*range(1, 11), 1235, 1236, *range(count - 9, count + 1)} <= set(steps)
    assert (more["count"], more["mean"]) == (count, pytest.approx(sum(values) / count))
    total = sum((last - first + 1) * each for first, last, each in more["stretches"])
    assert total == pytest.approx(sum(values), rel=1e-6)


def test_the_best_value_so_far_is_the_first_maximum():
    rng, history = random.Random(0), History()
    values = [rng.randrange(20) for _ in range(100)]
    for place, value in enumerate(values):
        history.add({"step": 3 * place, "x": value})
    for step in range(300):
        seen = values[: step // 3 + 1]
        best, latest = (3 * seen.index(max(seen)), max(seen)), (step - step % 3, seen[-1])
        assert history.at(step).best_and_latest("x") == [best, latest]


def test_huge_scores_have_a_mean_and_an_interval():
    assert mean([1e308, 1e308, None]) == 1e308
    pairs = [(0.0, 3.0), (2.0, 2.0), (1.0, 5.0)]
    small, huge = (paired_change([(a * x, b * x) for a, b in pairs]) for x in (1, 1e200))
    assert math.isclose(huge.low, 1e200 * small.low) and math.isclose(huge.high, 1e200 * small.high)
