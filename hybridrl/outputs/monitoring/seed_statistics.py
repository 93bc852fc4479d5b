"""The interval of the difference between two settings, each trained with one or more seeds.

Seeds and prompts are two samples, crossed. The variance of the difference is that of the paired
prompts, plus each setting's variance between seeds less the part of it that the prompts' term has
already counted. The degrees of freedom are Satterthwaite's.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from hybridrl.outputs.monitoring.statistics import paired_change

_Z = NormalDist().inv_cdf(0.975)


def interval_of_difference(
    ours: np.ndarray, theirs: np.ndarray, everyone: Sequence[np.ndarray], shares: bool
) -> tuple[float, float] | None:
    """Return the 95% interval of `ours.mean() - theirs.mean()`, or None if it has no estimate.

    Each array is [seeds, prompts], with one column if the runs have no values by prompt. A setting
    with one seed borrows the variance between seeds from `everyone`. `shares` lie from 0 to 1.
    """
    unit = max(1.0, *(float(np.abs(each).max()) for each in everyone))  # A square may overflow.
    ours, theirs, everyone = ours / unit, theirs / unit, [each / unit for each in everyone]
    prompts, repeated = ours.shape[1], [each for each in everyone if len(each) > 1]
    if prompts == 1 and not repeated:
        return None
    centre, variance, weights = float(ours.mean() - theirs.mean()), 0.0, 0.0
    if prompts > 1:
        pairs = list(zip(theirs.mean(0).tolist(), ours.mean(0).tolist(), strict=True))
        change = paired_change(pairs, shares)
        centre, variance = (
            (change.low + change.high) / 2,
            ((change.high - change.low) / 2 / _Z) ** 2,
        )
        weights = 0.0 if shares else variance**2 / (prompts - 1)
    borrowers = sum(len(each) == 1 for each in (ours, theirs))
    terms = [([each], 1 / len(each)) for each in (ours, theirs) if len(each) > 1]
    terms += [(repeated, borrowers)] if repeated and borrowers else []
    errors = []
    for settings, factor in terms:
        between, counted, freedom = _between_seeds(settings)
        variance += factor * max(0.0, between - counted)
        errors.append(factor * between / math.sqrt(freedom))
    # A borrowed term may come from the same seeds as the other, and then their errors add up.
    weights += (sum(errors) if borrowers else math.hypot(*errors)) ** 2
    half = t_quantile(max(1.0, variance**2 / weights) if weights else math.inf) * variance**0.5
    low, high = unit * (centre - half), unit * (centre + half)
    return (max(-1.0, low), min(1.0, high)) if shares else (low, high)


def _between_seeds(settings: Sequence[np.ndarray]) -> tuple[float, float, int]:
    """Pool the variance of a run's mean, the prompts' share of it, and the degrees of freedom."""
    between = counted = 0.0
    for values in settings:
        means, prompts = values.mean(1, keepdims=True), values.shape[1]
        between += float(((means - means.mean()) ** 2).sum())
        residuals = values - means - values.mean(0) + values.mean()
        counted += float((residuals**2).sum()) / max(1, prompts * (prompts - 1))
    freedom = sum(len(values) - 1 for values in settings)
    return between / freedom, counted / freedom, freedom


def t_quantile(freedom: float) -> float:
    """Return the 97.5% quantile of Student's t, for one or more degrees of freedom.

    The angle atan(t / sqrt(freedom)) has a density proportional to cos ** (freedom - 1).
    """
    if freedom > 10_000:
        return _Z
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))
