"""Progress bars in a Jupyter notebook. They are plain HTML, which needs no widgets."""

import contextlib
import html
import sys
import threading
from collections.abc import Iterator, Sequence

from rich.progress import Progress, Task

from hybridrl.core.processes import in_background
from hybridrl.core.terminal import duration

_REFRESH_EVERY_S = 1.0


def is_in_a_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


@contextlib.contextmanager
def bars_in_the_cell(progress: Progress) -> Iterator[None]:
    """Show the tasks during the block. Afterwards only the bars of counted work stay."""
    from IPython.display import HTML, display

    handle = display(HTML(_table(progress.tasks)), display_id=True)

    def keep_fresh(ended: threading.Event) -> None:
        while not ended.wait(_REFRESH_EVERY_S):
            handle.update(HTML(_table(progress.tasks)))

    try:
        with in_background(keep_fresh):
            yield
    finally:
        handle.update(HTML(_table([x for x in progress.tasks[:1] if not x.fields["timed"]])))


def _table(tasks: Sequence[Task]) -> str:
    rows = []
    for task in tasks:
        value, said = "", [duration(task.elapsed or 0)]
        if task.total and not task.fields["timed"]:
            value = f' value="{task.completed}" max="{task.total}"'
            said.insert(0, f"{task.completed:,.0f}/{task.total:,.0f}")
            said += [f"{duration(task.time_remaining)} left"] if task.time_remaining else []
        cells = html.escape(task.description), f"<progress{value}></progress>", ", ".join(said)
        rows.append("".join(f'<td style="text-align: left">{each}</td>' for each in cells))
    return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>" if rows else ""
