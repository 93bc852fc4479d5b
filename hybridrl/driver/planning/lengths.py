"""How long a step's sequences are expected to be. Memory is planned for the longest instead."""

import functools
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist, fmean
from typing import NamedTuple

from hybridrl.core import run_files
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import InputError
from hybridrl.driver.planning.workload import Workload

_SPREAD = 0.6
"""The deviation of a response's log length: the longest of 1,000 is six times the median."""
_RUNAWAY = 0.001
"""The share of responses that never end, as by repeating themselves. It is a judgement."""
_SHORTEST_USUAL_MEDIAN = 400
_QUANTILES = [math.exp(_SPREAD * NormalDist().inv_cdf((n + 0.5) / 64)) for n in range(64)]
_LATEST_STEPS = 20
_USUAL_ROUNDS = 1.5


class DataSizes(NamedTuple):
    """What loaded data tells."""

    steps: int
    prompt_tokens: float
    """The mean, as is the next."""
    row_tokens: float = 0
    """Of a row with its reply, in a supervised run."""


@dataclass(frozen=True)
class Lengths:
    """Responses are log-normal and cut off at their limit, but for a few that run on to it."""

    prompt: float
    median: float
    """Before the cut."""
    limit: float
    drawn: float = 1
    """Groups that are sampled for each that is kept."""
    trained: float = 1
    """The share of the kept groups that have a gradient, and so are not skipped."""
    runaway: float = 0
    """The share that reaches the limit, however far off that is."""

    @functools.cached_property
    def _samples(self) -> list[float]:
        return [min(self.limit, self.median * each) for each in _QUANTILES]

    @functools.cached_property
    def mean(self) -> float:
        return (1 - self.runaway) * fmean(self._samples) + self.runaway * self.limit

    @functools.cached_property
    def context(self) -> float:
        """The tokens that a response's token follows, on average."""
        squares = (1 - self.runaway) * fmean(each**2 for each in self._samples)
        return self.prompt + (squares + self.runaway * self.limit**2) / (2 * self.mean)

    def share_beyond(self, tokens: float) -> float:
        ended = NormalDist().cdf(math.log(tokens / self.median) / _SPREAD)
        return 1 - (1 - self.runaway) * ended

    def longest_of(self, responses: float) -> float:
        """Return the expected length of the longest of so many."""
        usual, none_runs_away = self.longest_usual_of(responses), (1 - self.runaway) ** responses
        return float(usual + (1 - none_runs_away) * (self.limit - usual))

    def longest_usual_of(self, responses: float) -> float:
        deviations = NormalDist().inv_cdf(max(0.5, responses / (responses + 1)))
        return min(self.limit, self.median * math.exp(_SPREAD * deviations))

    def with_mean(self, mean: float) -> "Lengths":
        """Fit the median. Runaways are held to half of all tokens."""
        capped = replace(self, runaway=min(self.runaway, mean / self.limit / 2))
        low, high = mean / 4, 8 * self.limit
        for _ in range(24):
            middle = math.sqrt(low * high)
            is_short = replace(capped, median=middle).mean < mean
            low, high = (middle, high) if is_short else (low, middle)
        return replace(capped, median=high)


class Expected(NamedTuple):
    usual: Lengths
    short: Lengths
    long: Lengths
    assumptions: tuple[str, ...]


def expected_lengths(
    recipe: Recipe, workload: Workload, prompt_limit: int, data: DataSizes | None
) -> Expected:
    """Take each length from the best source: a key, an earlier run, the data, or its limit."""
    earlier: Mapping[str, float] = {}
    if folder := recipe.plan.lengths_from:
        metrics = Path(folder, run_files.METRICS).expanduser().resolve()
        earlier = _earlier_run(metrics.parent, metrics.is_file() and metrics.stat().st_mtime_ns)
    if workload.from_data:
        return _of_rows(workload, data, earlier)
    prompts = (prompt_limit / 4, prompt_limit / 16, float(prompt_limit))
    said = f"Prompts have {prompts[0]:.0f} tokens, a quarter of their limit."
    if known := data.prompt_tokens if data else earlier.get("prompt_tokens"):
        prompts = (known,) * 3
        said = f"Prompts have {known:.0f} tokens, as in {'the data' if data else 'that run'}."
    limit, most = workload.response_tokens, recipe.algorithm.with_preset().sampling_rounds or 1
    rounds = (min(most, _USUAL_ROUNDS), 1.0, float(most))
    if drawn := earlier.get("sampling/groups_drawn"):
        rounds = (min(most, max(1, drawn / earlier.get("groups", workload.groups))),) * 3
    trained = min(1, earlier.get("tokens/trained", 1) / (earlier.get("tokens/sampled") or 1))
    median = max(limit / 2, _SHORTEST_USUAL_MEDIAN)
    medians, runaway = (median, median / 4, 8 * limit), _runaway_share(earlier, limit)
    usual, short, long = (
        Lengths(prompt, each, limit, drawn, trained or 1, share)
        for prompt, each, drawn, share in zip(
            prompts, medians, rounds, (runaway, 0, runaway), strict=True
        )
    )
    source = "a guess that plan.response_tokens or plan.lengths_from=RUN can replace"
    if round(short.mean) < limit:
        source += f". The range is for {short.mean:.0f} to {limit}"
    if mean := recipe.plan.response_tokens or earlier.get("response/length"):
        usual, short, long = (each.with_mean(min(mean, limit)) for each in (usual, short, long))
        source = "as given" if recipe.plan.response_tokens else f"as in {recipe.plan.lengths_from}"
    assumptions = [f"Responses have {usual.mean:.0f} tokens on average, {source}.", said]
    if usual.runaway and usual.longest_usual_of(workload.groups * workload.group_size) < limit:
        assumptions.append(f"One response in {1 / usual.runaway:,.0f} runs on to the limit.")
    if usual.drawn > 1:
        assumptions.append(
            f"Dynamic sampling draws {usual.drawn:.1f} groups for each that it keeps."
        )
    if usual.trained < 1:
        assumptions.append(f"{usual.trained:.0%} of the sampled tokens are trained on.")
    return Expected(usual, short, long, tuple(assumptions))


def _runaway_share(earlier: Mapping[str, float], limit: int) -> float:
    """Count the responses that an earlier run cut off, beyond those that its mean accounts for."""
    mean, cut_off = earlier.get("response/length"), earlier.get("response/truncated")
    if not mean or cut_off is None or earlier.get("response_limit") != limit:
        return _RUNAWAY
    return max(0, cut_off - Lengths(0, mean, limit).with_mean(mean).share_beyond(limit))


def _of_rows(workload: Workload, data: DataSizes | None, earlier: Mapping[str, float]) -> Expected:
    def rows_of(tokens: float, prompt: float = 0) -> Lengths:
        prompt = min(prompt or tokens / 4, tokens - 1)
        return Lengths(prompt, 8 * tokens, tokens - prompt)

    if data and data.row_tokens:
        known, source = rows_of(data.row_tokens, data.prompt_tokens), "the data"
    elif earlier.get("tokens/total") and earlier.get("rows"):
        tokens = earlier["tokens/total"] / earlier["rows"] / workload.group_size
        known, source = rows_of(tokens, earlier.get("prompt_tokens", 0)), "the earlier run"
    else:
        most = max(workload.row_tokens, 16)
        said = f"Rows have {most // 2} tokens, half their limit. The range starts at {most // 8}."
        return Expected(rows_of(most / 2), rows_of(most / 8), rows_of(most), (said,))
    said = f"Rows have {known.prompt + known.mean:.0f} tokens on average, as in {source}."
    return Expected(known, known, known, (said,))


@functools.lru_cache(1)  # A search for settings that fit asks hundreds of times.
def _earlier_run(run: Path, _modified_ns: int) -> Mapping[str, float]:
    """Average the metrics of a run's latest steps, and add what its plan knew of the prompts."""
    rows = deque(run_files.json_rows(run / run_files.METRICS), _LATEST_STEPS)
    names = (
        *("response/length", "sampling/groups_drawn", "tokens/trained", "tokens/sampled"),
        *("response/truncated", "tokens/total", "rows"),
    )
    columns = {x: [row[x] for row in rows if isinstance(row.get(x), int | float)] for x in names}
    if not (columns["response/length"] or columns["tokens/total"]):
        raise InputError(
            f"plan.lengths_from: {run} has no {run_files.METRICS} with a step in it. Name a "
            "run's folder, or set plan.lengths_from=null."
        )
    planned = next(run_files.json_rows(run / run_files.PLAN), {}).get("bill") or {}
    planned = planned.get("lengths", {})
    known = {x: planned[x] for x in ("prompt_tokens", "groups", "response_limit") if x in planned}
    return {name: fmean(values) for name, values in columns.items() if values} | known
