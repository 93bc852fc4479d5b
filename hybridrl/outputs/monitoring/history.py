"""A run's metrics so far, column by column, with the recipe and the plan that go with them."""

import bisect
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from hybridrl.core import run_files
from hybridrl.core.config.algorithm import SUPERVISED
from hybridrl.core.config.loading import read_yaml
from hybridrl.core.config.secrets import without_secrets
from hybridrl.core.errors import InputError
from hybridrl.core.run_files import json_rows
from hybridrl.outputs.monitoring.statistics import error_of_change, fmean, is_held_out_loss


@dataclass
class History:
    recipe: Mapping[str, Any] = field(default_factory=dict)
    plan: Mapping[str, Any] = field(default_factory=dict)
    step: int = 0
    """The present. What lies after it is not seen."""
    columns: dict[str, tuple[list[int], list[float]]] = field(default_factory=dict)
    """Each metric's steps, in order, and its finite values there."""
    records: dict[str, list[int]] = field(default_factory=dict)
    """The places in each column of the values that were better than all before them."""
    gaps: dict[str, list[int]] = field(default_factory=dict)
    """The steps at which a metric was logged without a finite value. Its file has null there."""
    texts: dict[tuple[str, int], str] = field(default_factory=dict)
    """The metrics that are text, by their name and step."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a run's folder, which the run may still be writing."""
        unreadable = f"{folder} has no readable recipe.yaml. Name a run's folder."
        if not os.path.isfile(folder / run_files.RECIPE):
            raise InputError(unreadable)
        try:
            recipe = read_yaml(folder / run_files.RECIPE)
        except InputError as error:
            raise InputError(f"{unreadable}\n{error}") from None
        if not recipe:
            raise InputError(unreadable)
        plan = next(json_rows(folder / run_files.PLAN), {})
        return cls.of(folder, without_secrets(recipe), plan)

    @classmethod
    def of(cls, folder: Path, recipe: Mapping[str, Any], plan: Mapping[str, Any]) -> Self:
        """Read the metrics in `folder`, for a run that goes on with this recipe and plan."""
        history = cls(recipe, plan)
        steps: dict[int, dict[str, Any]] = defaultdict(dict)
        summaries = (folder / run_files.EVALS).glob(f"*/{run_files.SUMMARY}")
        for path in (folder / run_files.METRICS, *summaries):
            for row in json_rows(path):
                if isinstance(row.get("step"), int):
                    steps[row["step"]] |= row
        for step in sorted(steps):
            history.add(steps[step])
        return history

    def add(self, metrics: Mapping[str, Any]) -> None:
        self.step = step = metrics["step"]
        for name, value in metrics.items():
            if isinstance(value, str):
                self.texts[name, step] = value
            elif value is None or (isinstance(value, float) and not math.isfinite(value)):
                self.gaps.setdefault(name, []).append(step)
            elif isinstance(value, int | float):
                if name not in self.columns:
                    self.columns[name], self.records[name] = ([], []), []
                (steps, values), records = self.columns[name], self.records[name]
                sign = -1 if is_held_out_loss(name) else 1
                if not records or sign * value > sign * values[records[-1]]:
                    records.append(len(values))
                steps.append(step)
                values.append(value)

    def at(self, step: int) -> Self:
        return replace(self, step=step)

    def steps(self, name: str) -> list[int]:
        return self.columns.get(name, ([], []))[0][: self.count(name)]

    def count(self, name: str) -> int:
        """Count the metric's values so far."""
        return bisect.bisect(self.columns.get(name, ([], []))[0], self.step)

    def best_and_latest(self, name: str) -> list[tuple[int, float]]:
        """Give the step and value of the metric's first best value so far, and of its last.

        A held-out loss is best where it is lowest, and any other metric where it is highest.
        """
        (steps, values), records = self.columns[name], self.records[name]
        last = self.count(name) - 1
        return [(steps[x], values[x]) for x in (records[bisect.bisect(records, last) - 1], last)]

    def between(self, name: str, first: int, last: int) -> list[float]:
        """Return the values from step `first` to step `last`, both included."""
        steps, values = self.columns.get(name, ([], []))
        return values[bisect.bisect_left(steps, first) : bisect.bisect(steps, min(last, self.step))]

    def recent(self, name: str, count: int) -> list[float]:
        """Return the values of the last `count` steps, or nothing unless each has one."""
        values = self.between(name, self.step - count + 1, self.step)
        return values if len(values) == count else []

    @property
    def reward_name(self) -> str:
        """Name the reward's metric. Dynamic sampling is judged by all the groups it drew."""
        return "sampling/reward" if "sampling/reward" in self.columns else "reward/mean"

    def reward_rose(self, start: int, end: int, span: int) -> bool:
        """Compare the `span` steps after `start` with those up to `end`, by two standard errors."""
        before = self.between(self.reward_name, start + 1, start + span)
        after = self.between(self.reward_name, end - span + 1, end)
        if min(len(before), len(after)) < 2:
            return False
        return fmean(after) - fmean(before) > 2 * error_of_change(before, after)

    @property
    def is_supervised(self) -> bool:
        return self.setting("algorithm.name") in SUPERVISED

    @property
    def held_out_sets(self) -> list[str]:
        """List the sets that have a held-out loss."""
        losses = filter(is_held_out_loss, self.columns)
        return [name.removeprefix("eval/").removesuffix("/loss") for name in losses]

    @property
    def eval_sets(self) -> list[str]:
        """List the sets whose responses were scored."""
        found = (re.fullmatch(r"eval/(.+)/(accuracy|score)_low", name) for name in self.columns)
        return list(dict.fromkeys(each[1] for each in found if each))

    def measure_of(self, name: str) -> str:
        """Say `accuracy` if the set has always given a share of right answers, else `score`."""
        return "score" if f"eval/{name}/score_low" in self.columns else "accuracy"

    def setting(self, key: str) -> Any:
        section, name = key.split(".")
        return self.recipe.get(section, {}).get(name)
