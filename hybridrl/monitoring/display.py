"""Progress on standard error: live bars on a terminal, and plain lines anywhere else."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

log = logging.getLogger(__name__)

_NAMES = {"generate": "generating", "evaluate": "evaluating"}
_STEP_LINE = (
    ("reward", "reward/mean", "{:.3f}"),
    ("correct", "reward/correct", "{:.0%}"),
    ("length", "response/length", "{:.0f}"),
    ("cut off", "response/truncated", "{:.0%}"),
    ("grad", "grad_norm", "{:.3g}"),
    ("gap", "logprob_gap", "{:.0e}"),
)


class Display:
    def __init__(self, live: bool = True) -> None:
        self._progress = Progress(
            SpinnerColumn(),
            "{task.description}",
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=3600,
            redirect_stdout=sys.stdout.isatty(),
            disable=not (live and sys.stderr.isatty()),
        )

    @contextlib.contextmanager
    def activity(
        self, name: str, total: int | None = None, done: int = 0
    ) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes how much of `total` is done."""
        progress = self._progress
        outermost = not progress.tasks and not progress.disable
        task = progress.add_task(_NAMES.get(name, name), total=total, completed=done)
        try:
            with progress if outermost else contextlib.nullcontext():
                yield lambda completed: progress.update(task, completed=completed)
        finally:
            progress.remove_task(task)

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        parts = [f"step {metrics['step']:>{len(str(steps))}}/{steps}"]
        for label, name, form in _STEP_LINE:
            value = metrics.get(name)
            # A user's own reward need not be a share of right answers.
            if value is not None and ("%" not in form or 0 <= value <= 1):
                parts.append(f"{label} {form.format(value)}")
        parts.append(f"{metrics['time/step']:.1f} s")
        parts.append(f"{metrics['tokens/sampled'] / metrics['time/step']:.0f} tokens/s")
        log.info("  ".join(parts))
