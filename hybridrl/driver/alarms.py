"""Acting on a step's metrics: stopping a run that cannot be right, and warning of a diagnosis."""

import difflib
import logging
from collections.abc import Callable, Mapping
from typing import Any

from hybridrl.core.errors import RunError, WeightUpdateError
from hybridrl.outputs.monitoring.diagnoses import (
    advised_settings,
    diagnose,
    gap_limit,
    too_few_for_a_gap,
)
from hybridrl.outputs.monitoring.history import History

log = logging.getLogger(__name__)

_MOST_STEPS_WITHOUT_A_GRADIENT = 5
_STEPS_BETWEEN_REMINDERS = 100


class Alarms:
    def __init__(self, history: History, to_branch: Callable[[list[str], int], str]) -> None:
        """`to_branch` words the command that tries some settings, up to a step."""
        self._history, self._to_branch = history, to_branch
        self._failed_steps = 0
        self._warned_at: dict[str, int] = {}

    def check(self, metrics: Mapping[str, Any]) -> None:
        """Raise if the run must not go on. The step is still logged and saved."""
        step, gap, limit = metrics["step"], metrics.get("logprob_gap"), gap_limit(self._history)
        if too_few_for_a_gap(lambda name: metrics.get(name, 0)):
            gap = None
        if gap is not None and limit < float("inf") and not gap <= limit:
            raise WeightUpdateError(
                f"In step {step}, sampler and trainer differ by {gap:.2g} a token (logprob_gap), "
                f"and {self._history.plan['choices']['dtype']} stops at {limit:g}. The engine does "
                "not compute the trainer's model. This step, which trained on its samples, is "
                "saved. Run `hybridrl doctor`, or try rollout.engine=transformers."
            )
        self._failed_steps = self._failed_steps + 1 if metrics.get("updates_skipped") else 0
        if self._failed_steps:
            log.warning(f"Step {step} skipped an update whose gradient was not finite.")
        if self._failed_steps >= _MOST_STEPS_WITHOUT_A_GRADIENT:
            raise RunError(
                f"The gradient was not finite in {self._failed_steps} steps in a row. Lower "
                "train.lr, or check a loss of your own, and resume."
            )

    def warn(self, metrics: Mapping[str, Any]) -> None:
        """Log what the diagnoses find. Call it once the step is in the history."""
        step, best = metrics["step"], self._history.setting("checkpoint.best")
        if best and not best.startswith("eval/") and best not in metrics:
            close = difflib.get_close_matches(best, metrics, 1, 0)[0]
            self._warn("checkpoint.best", f"no metric is called {best}. Try {close}.", step)
        for title, text in diagnose(self._history).items():
            self._warn(title, text, step)

    def _warn(self, title: str, text: str, step: int) -> None:
        if (
            title not in self._warned_at
            or step >= self._warned_at[title] + _STEPS_BETWEEN_REMINDERS
        ):
            self._warned_at[title] = step
            if settings := advised_settings(text):
                # So many steps that it also works once this run has finished.
                text += "\n" + self._to_branch(settings, self._history.plan["steps"] + step)
            log.warning(f"{title}: {text}")
