"""Ranking runs: means over seeds, and a paired interval of each setting against the best."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.terminal import printable
from hybridrl.outputs.monitoring.history import History
from hybridrl.outputs.monitoring.prompt_values import FIELDS, values_by_prompt
from hybridrl.outputs.monitoring.run_labels import RunGroup, grouped, runs_in
from hybridrl.outputs.monitoring.seed_statistics import interval_of_difference
from hybridrl.outputs.monitoring.statistics import fmean, is_held_out_loss
from hybridrl.outputs.status import read_status

_LAST_STEPS = 10
"""A training metric is averaged over this many steps, and at most over a run's second half."""
_LOWER_IS_BETTER = re.compile(
    r"loss|teacher_(kl|divergence)|logprob_gap|(time|memory|idle)/.+"
    r"|(response|eval/(?!.+/parts/).+)/(truncated|failed|no_answer)"
)
_WORDING = ("data.system_prompt", "data.prompt_template", "data.hide", "environment.")
_YARDSTICK = ("reward.", "data.eval.reward", "eval.samples", "eval.temperature", "eval.top_")


@dataclass(frozen=True)
class ComparedRun:
    folder: str
    seed: int
    step: int
    value: float | None
    left_out: str | None = None
    """Why it has no value, and so no part in its setting's mean."""


@dataclass(frozen=True)
class RankedSetting:
    label: str
    keys: dict[str, Any]
    """Its values of the keys in which the settings differ."""
    runs: list[ComparedRun]
    mean: float | None = None
    """Over its seeds. None if every run of it is left out."""
    difference: float | None = None
    """Its mean less the best one's."""
    low: float | None = None
    """Of the 95% interval of that difference, where there is one."""
    high: float | None = None

    @property
    def is_worse(self) -> bool:
        """Whether the interval tells it from the best."""
        ends = self.low or 0.0, self.high or 0.0
        return all(end * (self.difference or 0) > 0 for end in ends)


@dataclass(frozen=True)
class Comparison:
    """Settings from the best to the worst. Printing it gives a table."""

    metric: str
    lower_is_better: bool
    ranking: list[RankedSetting]
    verdict: str
    prompts: int | None = None
    """How many prompts the runs are paired on."""
    notes: list[str] = field(default_factory=list)

    @property
    def best(self) -> RankedSetting | None:
        return self.ranking[0] if self.ranking and self.ranking[0].mean is not None else None

    def to_json(self) -> dict[str, Any]:
        values: dict[str, Any] = asdict(self)
        values |= {"best": self.best.label if self.best else None}
        for row, setting in zip(values["ranking"], self.ranking, strict=True):
            row["is_worse"] = setting.is_worse
        return values

    def __repr__(self) -> str:
        ranked = [each for each in self.ranking if each.mean is not None]
        table = [["", "setting", "mean", "seeds", "step", "against the best (95%)"]]
        table += [_cells(rank, each) for rank, each in enumerate(ranked, 1)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        title = f"Ranked by {self.metric}, {'lowest' if self.lower_is_better else 'highest'} first"
        title += f", paired on {self.prompts} prompts:" if self.prompts else ":"
        runs = (run for each in self.ranking for run in each.runs if run.left_out)
        left_out = [f"Left out: {run.folder}. {run.left_out}." for run in runs]
        lines = [*([title, *rows] if ranked else []), *left_out, *self.notes, self.verdict]
        return printable("\n".join(lines))


def compare(
    *runs: str | Path,
    metric: str | None = None,
    lowest: bool | None = None,
    step: int | None = None,
) -> Comparison:
    """Rank runs, or the runs in a folder, by `metric` at the end of each, or else at `step`.

    The default is `checkpoint.best`, the first evaluation set's figure, or the training reward or
    loss. `lowest` says that lower is better, as it is by default for a loss or a time.
    """
    if not runs:
        raise InputError("There is nothing to compare. Name runs' folders, or a folder of runs.")
    folders = runs_in(Path(each).expanduser() for each in runs)
    histories = {folder: History.read(folder) for folder in folders}
    groups = grouped({folder: history.recipe for folder, history in histories.items()})
    metric = _checked(metric, histories.values()) if metric else _default(histories.values())
    lowest = _is_best_when_lowest(metric, histories.values()) if lowest is None else lowest
    found = {
        folder: _read(folder, seed, histories[folder], metric, step)
        for group in groups
        for folder, seed in group.seeds.items()
    }
    differing = list(dict.fromkeys(key for group in groups for key in group.keys))
    values, notes, comparable = _paired(found, metric, differing)
    ranking = _ranked(groups, found, values, metric, lowest, comparable)
    prompts = max(map(len, values.values()), default=0)
    notes += _cautions(ranking, metric, differing, is_paired=prompts > 1)
    verdict = _verdict(ranking, is_paired=prompts > 1, comparable=comparable)
    return Comparison(metric, lowest, ranking, verdict, prompts if prompts > 1 else None, notes)


def _default(histories: Iterable[History]) -> str:
    """Choose the metric that the most runs have. An evaluation comes before training."""
    histories = [each for each in histories if each.step]
    names = [x for each in histories if (x := each.setting("checkpoint.best")) in each.columns]
    names += [f"eval/{x}/{each.measure_of(x)}" for each in histories for x in each.eval_sets]
    names += [f"eval/{x}/loss" for each in histories for x in each.held_out_sets]
    for each in [] if names else histories:
        has_reward = each.reward_name in each.columns
        own = "teacher_kl" if "teacher_kl" in each.columns else "loss"
        names.append(each.reward_name if has_reward and not each.is_supervised else own)
    return max(
        names,
        key=lambda x: sum(_column(h, x) in h.columns for h in histories),
        default="reward/mean",
    )


def _checked(metric: str, histories: Iterable[History]) -> str:
    known = {name for each in histories if each.step for name in each.columns}
    if known and metric not in known:
        close = difflib.get_close_matches(metric, known, 1, 0.3) or ["reward/mean"]
        raise InputError(f"No run has logged the metric {metric}. Did you mean {close[0]}?")
    return metric


def _is_best_when_lowest(metric: str, histories: Iterable[History]) -> bool:
    for history in histories:
        order = history.setting("checkpoint.best_is")
        if history.setting("checkpoint.best") == metric and order in ("lowest", "highest"):
            return bool(order == "lowest")
    return is_held_out_loss(metric) or bool(_LOWER_IS_BETTER.fullmatch(metric))


def _column(history: History, metric: str) -> str:
    """Under dynamic sampling a run's reward is that of all its groups, and else that of a step."""
    return history.reward_name if metric == "sampling/reward" else metric


def _read(folder: Path, seed: int, history: History, metric: str, step: int | None) -> ComparedRun:
    """Take a run's value at `step` or at its end. An earlier value never stands in for it."""
    last, status = history.step if step is None else step, read_status(folder)
    run, planned = ComparedRun(str(folder), seed, last, None), history.plan.get("steps") or 0
    if step is None and status and status.state != "finished":
        return replace(run, left_out=str(status))
    if (step is None and not status and last < planned) or history.step < last:
        return replace(run, left_out=f"It has only {history.step} steps")
    column = _column(history, metric)
    if column not in history.columns:
        return replace(run, left_out=f"It has no {metric}")
    if not history.between(column, last, last):
        return replace(run, left_out=f"Its {metric} is missing or not finite at step {last}")
    span = 1 if metric.startswith("eval/") else max(1, min(_LAST_STEPS, last // 2))
    return replace(run, value=fmean(history.between(column, last - span + 1, last)))


def _paired(
    runs: Mapping[Path, ComparedRun], metric: str, differing: Sequence[str]
) -> tuple[dict[Path, list[float]], list[str], bool]:
    """Give each run's values on the prompts that all share, or else its one value.

    Also return any notes, and whether the values may be compared.
    """
    single = {folder: [run.value] for folder, run in runs.items() if run.value is not None}
    named = re.fullmatch(rf"eval/((?!.+/parts/).+)/({'|'.join(FIELDS)})", metric)
    if not (named and single):
        return single, [], True
    by_row = any(key.startswith(_WORDING) for key in differing)
    found = values_by_prompt({x: runs[x].step for x in single}, named[1], named[2], by_row)
    if lacking := [str(folder) for folder, values in found.items() if not values]:
        return single, [f"{lacking[0]} has no responses in evals/, so nothing is paired."], True
    first, *others = found.values()
    shared = [key for key in first if all(key in each for each in others)]
    most = max(map(len, found.values()))
    if len(shared) < min(2, most):
        return single, [], False
    note = f"The runs share only {len(shared)} of {most} scored prompts, and are ranked on those."
    values = {folder: [own[key] for key in shared] for folder, own in found.items()}
    return values, [note] * (len(shared) < most), True


def _ranked(
    groups: Sequence[RunGroup],
    runs: Mapping[Path, ComparedRun],
    values: Mapping[Path, list[float]],
    metric: str,
    lowest: bool,
    comparable: bool,
) -> list[RankedSetting]:
    scored, unranked = [], []
    for group in groups:
        folders = sorted(group.seeds, key=group.seeds.__getitem__)
        own = [
            replace(runs[x], value=fmean(values[x])) if x in values else runs[x] for x in folders
        ]
        if means := [run.value for run in own if run.value is not None]:
            table = np.array([values[x] for x in folders if x in values], dtype=float)
            scored.append((fmean(means), RankedSetting(group.label, group.keys, own), table))
        else:
            unranked.append(RankedSetting(group.label, group.keys, own))
    scored.sort(key=lambda each: each[0], reverse=not lowest)
    ranking, tables = list[RankedSetting](), [table for *_, table in scored]
    for mean, setting, table in scored:
        setting = replace(setting, mean=mean, difference=mean - scored[0][0])
        shares = metric.startswith("eval/") and metric.endswith("/accuracy")
        if ranking and comparable:
            low, high = interval_of_difference(table, tables[0], tables, shares) or (None, None)
            setting = replace(setting, low=low, high=high)
        ranking.append(setting)
    return [*ranking, *unranked]


def _cautions(
    ranking: Sequence[RankedSetting], metric: str, differing: Sequence[str], is_paired: bool
) -> list[str]:
    seeds = [sum(run.value is not None for run in x.runs) for x in ranking if x.mean is not None]
    if len(seeds) < 2:
        return []
    notes = []
    if not metric.startswith("eval/"):
        notes.append(f"{metric} is a mean over the last steps of training, and is not held out.")
    if keys := [key for key in differing if key.startswith(_YARDSTICK)]:
        notes.append(f"The runs differ in {keys[0]}, which may change what {metric} measures.")
    if is_paired and max(seeds) == 1:
        notes.append("With one seed each, the intervals leave out the luck of the seed.")
    elif min(seeds) == 1 < max(seeds):
        notes.append("A setting with one seed is taken to vary between seeds as the others do.")
    return notes


def _verdict(ranking: Sequence[RankedSetting], is_paired: bool, comparable: bool) -> str:
    ranked = [each for each in ranking if each.mean is not None]
    if not ranked:
        return "No run can be ranked. To compare runs that have not finished, name a step."
    best, others = ranked[0], ranked[1:]
    if not others:
        return f"The best is {best.label}, the only setting with a result."
    said = f"The best is {best.label}"
    if lost := sum(run.value is None for run in best.runs):
        said += f" (without {lost} of its {len(best.runs)} runs)"
    if not comparable:
        return (
            f"{said}, but the runs were judged on different prompts, so it cannot be told from the "
            "others. Give them one data.eval."
        )
    if close := [each.label for each in others if not each.is_worse]:
        names = " or ".join(close[:3]) + f" or {len(close) - 3} more" * (len(close) > 3)
        more = "seeds or prompts" if is_paired else "seeds"
        return f"{said}, but it cannot be told from {names}. More {more} may decide."
    return f"{said}, and it beats {'every other setting' if others[1:] else others[0].label}."


def _cells(rank: int, setting: RankedSetting) -> list[str]:
    steps = [run.step for run in setting.runs if run.value is not None]
    seeds = str(len(steps)) + f" of {len(setting.runs)}" * (len(steps) < len(setting.runs))
    step = " to ".join(map(str, sorted({min(steps), max(steps)})))
    against = f"{setting.difference:+.3g}" * (rank > 1)
    if setting.low is not None:
        against += f" ({setting.low:+.3g} to {setting.high:+.3g})"
    return [str(rank), setting.label, f"{setting.mean:.4g}", seeds, step, against]
