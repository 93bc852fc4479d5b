"""Turning scored responses into an accuracy or a score, with confidence intervals.

Metrics, evaluations and the report all count by the rules here.
"""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hybridrl.core.failures import failed

if TYPE_CHECKING:
    from hybridrl.core.episode import Episode

_OF_THE_FORM = {"format", "length", "final_answer", "no_verifier"}
"""These parts may give 0 or 1, and say nothing of right or wrong."""
_Z = 1.959964  # 95%


def counted(values: Sequence[float | None], statuses: Sequence[str]) -> list[float | None]:
    """Give a response that failed the value of a wrong one. None still leaves a response out."""
    pairs = list(zip(values, map(failed, statuses), strict=True))
    wrong = value_of_a_wrong_one(value for value, has_failed in pairs if not has_failed)
    return [wrong if has_failed else value for value, has_failed in pairs]


def value_of_a_wrong_one(values: Iterable[float | None]) -> float:
    """Return 0, or the lowest value if that is lower, as it is for a reward that is a cost."""
    return min([0.0, *(value for value in values if value is not None)])


def is_accuracy(values: Iterable[float | None], main_parts: Iterable[str | None]) -> bool:
    """Tell whether the mean of the main part's values is a share of right answers."""
    return all(x in (0, 1, None) for x in values) and _OF_THE_FORM.isdisjoint(main_parts)


def is_held_out_loss(metric: str) -> bool:
    """Tell whether this is `eval/<set>/loss`, and not a part of the reward with that name."""
    return metric.endswith("/loss") and bool(re.match("eval/(?!.+/parts/loss$).+/", metric))


def value_of(metric: str | None, metrics: Mapping[str, Any]) -> float | None:
    """Look a metric up. An accuracy that the reward does not give is the score beside it."""
    group, _, last = str(metric).rpartition("/")
    value = metrics.get(str(metric))
    if value is None and re.fullmatch("accuracy(_low|_high)?|correct", last):
        return metrics.get(f"{group}/{re.sub('accuracy|correct', 'score', last)}")
    return value


def merit_of(metric: str | None, metrics: Mapping[str, Any], best_is: str = "auto") -> float | None:
    """Return a metric's value, negated if the lowest is best, so that higher is always better."""
    if (value := value_of(metric, metrics)) is None or math.isnan(value):
        return None
    is_lowest = is_held_out_loss(str(metric)) if best_is == "auto" else best_is == "lowest"
    return -value if is_lowest else value


def summarise(groups: Sequence[Sequence["Episode"]], too_long: int = 0) -> dict[str, float | None]:
    """Return an evaluation's figures. `too_long` more prompts had no response, and are wrong."""
    flat, samples = [each for group in groups for each in group], len(groups[0])
    statuses = [each.status for each in flat]
    values = counted([each.correct for each in flat], statuses)
    values += [value_of_a_wrong_one(values)] * (too_long * samples)
    scored = [
        [x for x in values[start : start + samples] if x is not None]
        for start in range(0, len(values), samples)
    ]
    means = [fmean(each) for each in scored if each]
    summary = _with_interval("score", means, _normal_interval)
    if means and is_accuracy(values, (each.main_part for each in flat)):
        summary = _with_interval("accuracy", means, interval) | {"score": summary["score"]}
        for k in sorted({2**power for power in range(1, samples.bit_length())} | {samples} - {1}):
            enough = (each for each in scored if len(each) >= k)
            summary[f"pass@{k}"] = mean(pass_at(k, len(x), int(sum(x))) for x in enough)
    parts = parts_of([x.reward_parts for x in flat], [x.failed_parts for x in flat])
    return summary | {
        "reward": mean(counted([each.reward for each in flat], statuses)),
        **{f"parts/{k}": mean(x) for k, x in parts.items()},
        "no_answer": mean(None if each.answered is None else not each.answered for each in flat),
        "failed": mean(map(failed, statuses)),
        "unscored": mean(value is None for value in values[: len(flat)]),
        "length": mean(each.sampled for each in flat),
        "truncated": mean(each.finish_reason == "length" for each in flat),
        "prompts": len(groups) + too_long,
        "too_long": too_long,
    }


def parts_of(
    rows: Iterable[Mapping[str, float]], failed_parts: Iterable[Sequence[str]]
) -> dict[str, list[float]]:
    """Collect each part's values. Where a part failed, it has the value of a wrong response."""
    parts: dict[str, list[float]] = defaultdict(list)
    failures: Counter[str] = Counter()
    for row, broken in zip(rows, failed_parts, strict=True):
        failures.update(broken)
        for name, value in row.items():
            parts[name] += [] if name in broken else [value]
    for name, count in failures.items():
        parts[name] += [value_of_a_wrong_one(parts[name])] * count
    return parts


def _with_interval(
    name: str, means: list[float], of: Callable[[Sequence[float]], tuple[float, float]]
) -> dict[str, float | None]:
    low, high = of(means) if means else (None, None)
    return {name: mean(means), f"{name}_low": low, f"{name}_high": high}


def interval(shares: Sequence[float]) -> tuple[float, float]:
    """Return Wilson's 95% interval over prompts, since a prompt's responses are not independent.

    With several samples a prompt it errs on the wide side.
    """
    n, p = len(shares), fmean(shares)
    centre = (p + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return min(p, max(0.0, centre - half)), max(p, min(1.0, centre + half))


def _normal_interval(scores: Sequence[float]) -> tuple[float, float]:
    n, centre = len(scores), fmean(scores)
    half = _Z * statistics.stdev(scores) / math.sqrt(n) if n > 1 else math.inf
    return centre - half, centre + half


class PairedChange(NamedTuple):
    before: float
    after: float
    low: float
    """Of the 95% interval of `after - before`."""
    high: float
    prompts: int


def paired_change(pairs: Sequence[tuple[float, float]], shares: bool = True) -> PairedChange:
    """Give a normal interval of the differences between two or more prompts' paired values.

    For `shares`, half a prompt is first added to each of the four pairs of 0 and 1, as
    Agresti and Min (2005) do. A few prompts that all agree then give no interval of width 0.
    """
    # In units of the largest value, since the square of a finite score may overflow.
    unit = max(1.0, *(abs(value) for pair in pairs for value in pair))
    differences = [after / unit - before / unit for before, after in pairs]
    n, squares = len(pairs), math.fsum(each**2 for each in differences)
    shares = shares and all(0 <= value <= 1 for pair in pairs for value in pair)
    count = n + 2 * shares
    centre = math.fsum(differences) / count
    spread = max(0.0, squares + shares - count * centre**2) / (count - (not shares))
    half = _Z * math.sqrt(spread / count)
    before, after = (fmean(side) for side in zip(*pairs, strict=True))
    low, high = unit * (centre - half), unit * (centre + half)
    if shares:
        low, high = max(-1.0, low), min(1.0, high)
    return PairedChange(before, after, low, high, n)


def pass_at(k: int, samples: int, right: int) -> float:
    """Estimate pass@k without bias, as in Chen et al., arXiv:2107.03374."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def mean(values: Iterable[float | None]) -> float | None:
    """Average the finite values. Return None if there are none."""
    numbers = [value for value in values if value is not None and math.isfinite(value)]
    return fmean(numbers) if numbers else None


def standard_error(values: Sequence[float]) -> float:
    """Return that of the mean of two or more values."""
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(math.perm(len(values), 2))


def error_of_change(before: Sequence[float], after: Sequence[float]) -> float:
    """Return the standard error of the difference between two means."""
    return math.hypot(standard_error(before), standard_error(after))


def fmean(values: Iterable[float]) -> float:
    """Take the mean as `statistics.fmean` does, also where the sum is past the largest float."""
    numbers = list(values)
    try:
        return statistics.fmean(numbers)
    except OverflowError:
        return sum(number / len(numbers) for number in numbers)
