"""A run's folder as Python users hold it: a path that can also read what the run has logged."""

import html
from collections import defaultdict
from pathlib import PosixPath
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.errors import InputError

_FRAME = (
    '<iframe title="The report of {name}" sandbox="allow-scripts" srcdoc="{page}" '
    'style="width: 100%; height: 44rem; border: 0; resize: vertical"></iframe>'
)


class RunPath(PosixPath):
    """The path of a run's folder. Jupyter shows it as the run's report."""

    def metrics(self) -> list[dict[str, Any]]:
        """Read one row for each step so far, with its evaluation. Step 0 has only that."""
        folder = self.expanduser()
        if not run_files.is_a_run(folder):
            raise InputError(f"{self} is not a run's folder, so it has no metrics.")
        steps: dict[int, dict[str, Any]] = defaultdict(dict)
        summaries = (folder / run_files.EVALS).glob(f"*/{run_files.SUMMARY}")
        for path in (folder / run_files.METRICS, *summaries):
            for row in run_files.json_rows(path):
                if isinstance(row.get("step"), int):
                    steps[row["step"]] |= row
        return [steps[step] for step in sorted(steps)]

    def _repr_html_(self) -> str | None:
        """Give the report as it is now. A path that is made from this one has its class too."""
        from hybridrl.outputs.report import page_of

        if not run_files.is_a_run(folder := self.expanduser()):
            return None
        return _FRAME.format(name=html.escape(self.name), page=html.escape(page_of([folder])))
