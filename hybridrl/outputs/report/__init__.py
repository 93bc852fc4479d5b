"""`report.html`: one file that needs no network, made from the run's folder alone."""

import base64
import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from hybridrl.core import run_files
from hybridrl.core.errors import InputError
from hybridrl.outputs.monitoring.comparison import Comparison
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.report.contents import contents_of, page_contents
from hybridrl.outputs.storage import StorageError, StoragePath

__all__ = ["LiveReport", "contents_of", "page_of", "write_report"]

log = logging.getLogger(__name__)

_REFRESH_EVERY_S = 30.0
_SHARE_OF_THE_TIME = 0.01
_FILES_ARRIVE_S = 1.0
"""Time for a step's files to reach the folder."""

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:;
  style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>hybridrl</title>
<style>{style}</style>
<main></main>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
"""
_SCRIPTS = (
    *("uplot/uPlot.iife.min.js", "elements.js", "runs.js", "view.js", "charts.js", "overview.js"),
    *("comparison.js", "training.js", "evaluation.js", "resources.js", "responses.js"),
    *("prompts.js", "page.js"),
)
"""They share one scope, and each uses only those before it."""


def page_of(folders: Sequence[Path], ranked: Comparison | None = None) -> str:
    def read(*names: str) -> str:
        return "\n".join((Path(__file__).parent / name).read_text("utf-8") for name in names)

    data = json.dumps(page_contents(folders, ranked), separators=(",", ":"), ensure_ascii=False)
    script = f"/* uPlot: {read('uplot/LICENSE')} */\n{read(*_SCRIPTS)}"
    return _PAGE.format(
        # No text can end the element that holds it, and the page's script never parses it as HTML.
        data=data.replace("<", "\\u003c"),
        style=read("uplot/uPlot.min.css", "page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def write_report(
    folders: Sequence[Path], output: Path | None, ranked: Comparison | None = None
) -> Path:
    """Write a run's report, or a comparison of several, to `output` or into the first folder.

    A comparison shows `ranked`, or else ranks its runs by the default metric.
    """
    name = run_files.COMPARISON if folders[1:] else run_files.REPORT
    page = page_of(folders, ranked)
    try:
        if not output:
            OwnFiles(folders[0]).write(name, [page])
            return folders[0] / name
        if output.is_file():
            with output.open("rb") as file:
                if not page.encode().startswith(file.read(100)):
                    raise InputError(
                        f"--output: {output} exists, and is no report. Name a new file."
                    )
        with StoragePath(str(output.absolute())).scratch_file() as scratch:
            scratch.write(page.encode())
            scratch.move_to(StoragePath(str(output.absolute())))
        return output
    except (OSError, StorageError) as error:
        cause, target = getattr(error, "strerror", error), output or folders[0] / name
        raise InputError(f"Cannot write {target}: {cause}. Use --output FILE.") from None


class LiveReport:
    """Rewrites a run's report from a thread, which sleeps 99 times as long as it has worked."""

    def __init__(self, folder: Path, write: Callable[[str, list[str]], None]) -> None:
        """Start the thread. `write` takes a file's name in `folder`, and its text."""
        self._folder, self._write_file, self._warned = folder, write, False
        self._outdated, self._closed = threading.Event(), threading.Event()
        if (folder / run_files.REPORT).exists():  # It still says how the run ended last time.
            self._outdated.set()
        self._thread = threading.Thread(target=self._keep_fresh, daemon=True)
        self._thread.start()

    def outdate(self) -> None:
        self._outdated.set()

    def close(self) -> None:
        self._closed.set()
        self._outdated.set()
        self._thread.join()
        self._write()

    def _keep_fresh(self) -> None:
        sleep_s = _REFRESH_EVERY_S / 10
        while not self._closed.wait(sleep_s):
            self._outdated.wait()
            if self._closed.wait(_FILES_ARRIVE_S):
                return
            self._outdated.clear()
            start = time.thread_time()
            self._write()
            sleep_s = max(_REFRESH_EVERY_S, (time.thread_time() - start) / _SHARE_OF_THE_TIME)

    def _write(self) -> None:
        try:
            self._write_file(run_files.REPORT, [page_of([self._folder])])
        except Exception as error:  # No report is worth a run.
            if not self._warned:
                log.warning(f"report.html could not be written: {error!r}.")
            self._warned = True
