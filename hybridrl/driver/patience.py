"""Ending a run whose `checkpoint.best` no longer improves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.config.recipe import Recipe
from hybridrl.outputs.checkpoints.store import Manifest, evaluation_behind
from hybridrl.outputs.monitoring.statistics import merit_of


class Patience:
    """Follows the metric's best value. A checkpoint holds `state`, so a resume ends alike."""

    def __init__(self, recipe: Recipe, first: Manifest, saved: Manifest | None) -> None:
        self._settings = settings = recipe.checkpoint
        judged_on = first.evaluations.get(evaluation_behind(str(settings.best), first))
        self._what = [settings.best, settings.best_is, judged_on]
        self.state: dict[str, Any] | None = None
        self.reason = ""
        """Why the run should end, once it should."""
        if saved and saved.last_gain and saved.last_gain["of"] == self._what:
            self.state = saved.last_gain
            # A stop may have come between the step and its evaluation, which a resume then made.
            evaluation = run_files.evaluation(Path(str(recipe.run.dir)), saved.step)
            late = next(run_files.json_rows(evaluation / run_files.SUMMARY), {})
            self.see(saved.step, late | saved.metrics)

    def see(self, step: int, metrics: Mapping[str, Any]) -> None:
        settings = self._settings
        if not step or (merit := merit_of(settings.best, metrics, settings.best_is)) is None:
            return
        if self.state is None or merit > self.state["merit"]:
            self.state = {"of": self._what, "merit": float(merit), "step": step}
        elif settings.patience_steps and step - self.state["step"] >= settings.patience_steps:
            self.reason = f"{settings.best} has not improved since step {self.state['step']}"
