"""Messages and progress on standard error: live bars on a terminal, plain lines elsewhere."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from hybridrl.core.processes import in_background
from hybridrl.core.terminal import duration, printable
from hybridrl.outputs.monitoring.notebook import bars_in_the_cell, is_in_a_notebook

log = logging.getLogger(__name__)

_NAMES = {
    "reference": "scoring with the reference",
    "generate": "generating",
    "evaluate": "evaluating",
    "read": "reading the weights",
}
_ROWS_LINE = (
    ("loss", "loss", "{:.4f}"),
    ("pairs right", "pair_accuracy", "{:.0%}"),
    ("margin", "margin", "{:.3f}"),
    ("epoch", "epoch", "{:.2f}"),
    ("grad", "grad_norm", "{:.3g}"),
)
_ROLLOUTS_LINE = (
    ("KL to teacher", "teacher_kl", "{:.4f}"),
    ("reward", "reward/mean", "{:.3f}"),
    ("correct", "reward/correct", "{:.0%}"),
    ("length", "response/length", "{:.0f}"),
    ("cut off", "response/truncated", "{:.0%}"),
    ("grad", "grad_norm", "{:.3g}"),
    ("gap", "logprob_gap", "{:.0e}"),
)
_HUGE = 1e6
_PLAIN_LINE_EVERY_S = 60.0
_LOOK_EVERY_S = 1.0
_SAMPLE_EVERY_S, _SAMPLE_EVERY_STEPS = 60.0, 10


class _ToStandardError(logging.Handler):
    """Looks `sys.stderr` up each time, since a live display swaps it to print above its bars."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # In one piece: rich reads markup in a line that is flushed before its end.
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{prefix}{printable(self.format(record))}\n")
            sys.stderr.flush()


def show_messages() -> None:
    """Send hybridrl's log to standard error, unless the caller has set up logging."""
    logger = logging.getLogger("hybridrl")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_ToStandardError())
        logger.propagate = False  # A library that is imported later may set up the root logger.


def divert_vllm_log(folder: Path) -> None:
    """Send the log of a vLLM in this process to `folder`, where a worker's output goes."""
    os.environ["VLLM_CONFIGURE_LOGGING"] = "0"
    folder.mkdir(parents=True, exist_ok=True)
    logger = logging.getLogger("vllm")
    for handler in logger.handlers:
        handler.close()
    logger.handlers = [logging.FileHandler(folder / "generator-0.log", delay=True)]
    logger.propagate = False
    logger.setLevel(logging.INFO)


class _Bars(Progress):
    def get_renderables(self) -> Iterable[RenderableType]:
        """Advance the bars of uncounted work, which is taken to last as long as last time."""
        for task in self.tasks:
            if task.fields["timed"] and task.total:
                with contextlib.suppress(KeyError):  # It has just ended.
                    self.update(task.id, completed=min(task.elapsed or 0, 0.99 * task.total))
        return super().get_renderables()


class Display:
    def __init__(self, live: bool = True) -> None:
        self._progress = _Bars(
            SpinnerColumn(),
            "{task.description}",
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True, force_jupyter=False),
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=3600,
            redirect_stdout=sys.stdout.isatty(),
            disable=not (live and sys.stderr.isatty()),
        )
        self._in_notebook = is_in_a_notebook()
        self._took_s: dict[str, float] = {}
        self._step_ends: deque[float] = deque(maxlen=50)
        self._next_sample = 0, 0.0

    @contextlib.contextmanager
    def activity(
        self, name: str, total: int | None = None, done: int = 0
    ) -> Iterator[Callable[[int], None]]:
        """Show a bar during the block, and yield a function that takes how much is done."""
        progress, label = self._progress, _NAMES.get(name, name)
        bars: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if not progress.tasks and (self._in_notebook or not progress.disable):
            bars = bars_in_the_cell(progress) if self._in_notebook else progress
        size = total or self._took_s.get(name)
        task = progress.add_task(label, total=size, completed=done, timed=not total)
        start = shown = time.monotonic()

        def advance(completed: int) -> None:
            nonlocal shown
            progress.update(task, completed=completed)
            now, silent = time.monotonic(), progress.disable and name in _NAMES
            if silent and total and completed > done and now - shown >= _PLAIN_LINE_EVERY_S:
                shown, left = now, (now - start) * (total - completed) / (completed - done)
                log.info(f"{label}: {completed / total:.0%}, about {duration(left)} left")

        try:
            with bars:
                yield advance
        finally:
            progress.remove_task(task)
            self._took_s[name] = time.monotonic() - start

    @contextlib.contextmanager
    def loading(self, weights_read: Callable[[], float]) -> Iterator[None]:
        """Show that models load. Only the reading of weights can be given a time left."""

        def follow(share: float, ended: threading.Event) -> None:
            with self.activity("read", 1000, int(1000 * share)) as advance:
                # A share that falls is that of the next model.
                while not ended.wait(_LOOK_EVERY_S) and share <= (now := weights_read()) < 1:
                    share = now
                    advance(int(1000 * share))

        def watch(ended: threading.Event) -> None:
            start = shown = time.monotonic()
            while not ended.wait(_LOOK_EVERY_S):
                if (share := weights_read()) < 1:
                    follow(share, ended)
                elif self._progress.disable and time.monotonic() - shown >= _PLAIN_LINE_EVERY_S:
                    shown = time.monotonic()
                    log.info(f"loading the models: {duration(shown - start)} so far")

        with self.activity("loading the models"), in_background(watch):
            yield

    def step(self, metrics: Mapping[str, Any], steps: int, is_supervised: bool = False) -> None:
        parts = [f"step {metrics['step']:>{len(str(steps))}}/{steps}"]
        for label, name, form in _ROWS_LINE if is_supervised else _ROLLOUTS_LINE:
            if (value := metrics.get(name)) is not None:
                shown = f"{value:.3g}" if abs(value) >= _HUGE else form.format(value)
                parts.append(f"{label} {shown}")
        seconds, ends = metrics["time/step"], self._step_ends
        tokens = metrics["tokens/total" if is_supervised else "tokens/sampled"]
        parts += [f"{seconds:.1f} s", f"{tokens / seconds:.0f} tokens/s"]
        ends.append(time.monotonic())
        if len(ends) > 1:  # With the evaluations and saves between the steps.
            seconds = (ends[-1] - ends[0]) / (len(ends) - 1)
        if metrics["step"] < steps:
            parts.append(f"{duration(seconds * (steps - metrics['step']))} left")
        log.info("  ".join(parts))

    def sample(
        self,
        step: int,
        prompt: Sequence[Mapping[str, Any]],
        response: Callable[[], str],
        reward: float | None,
        answer: Any = None,
    ) -> None:
        """Show the first response that it is given, and then one now and then."""
        now, (due_step, due_s) = time.monotonic(), self._next_sample
        if step >= due_step and now >= due_s:
            self._next_sample = step + _SAMPLE_EVERY_STEPS, now + _SAMPLE_EVERY_S
            asked = str(prompt[-1].get("content")) if prompt else ""
            quoted = [*_quoted("  > ", asked, 300), *_quoted("  | ", response(), 600)]
            quoted += [] if answer is None else _quoted("  expected: ", str(answer), 200)
            title = "a sample:" if reward is None else f"a sample, with reward {reward:.3g}:"
            log.info("\n".join([title, *quoted]))


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text. The end stays, since the answer is there."""
    if len(text) <= limit + 50:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"


def _quoted(mark: str, text: str, limit: int) -> list[str]:
    """Mark every line of `text`, so that none passes for one of the program's."""
    lines = [line for line in printable(shortened(text, limit)).split("\n") if line.strip()]
    lines = lines if len(lines) <= 12 else [*lines[:6], "[...]", *lines[-5:]]
    return [mark + line for line in lines or [""]]
