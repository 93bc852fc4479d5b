"""The file in a run's folder from which users read each prompt's pass rate."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from hybridrl.core import run_files
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.storage import StorageError

log = logging.getLogger(__name__)

_EVERY_S, _SHARE_OF_THE_TIME, _BRIEF_S = 30.0, 0.01, 1.0


class PassRateLog:
    """Rewrites the file after the last step, and before it as often as takes little time."""

    def __init__(
        self, files: OwnFiles, rows: Callable[[], Iterable[dict[str, Any]]], last_step: int
    ) -> None:
        self._files, self._rows, self._last_step = files, rows, last_step
        self._is_outdated, self._due_at, self._took_s = False, 0.0, 0.0

    def note_step(self, step: int) -> None:
        self._is_outdated = True
        if step == self._last_step or time.monotonic() >= self._due_at:
            self._write()

    def close(self) -> None:
        """Bring the file up to date, unless that would hold up a stopping run's last checkpoint."""
        if self._is_outdated and self._took_s < _BRIEF_S:
            self._write()

    def _write(self) -> None:
        start, self._is_outdated = time.monotonic(), False
        try:
            self._files.write(run_files.PASS_RATES, map(run_files.json_line, self._rows()))
        except StorageError as error:  # A full disk does not end a run.
            log.warning(f"{run_files.PASS_RATES} could not be written: {error}.")
        self._took_s = time.monotonic() - start
        self._due_at = start + max(_EVERY_S, self._took_s / _SHARE_OF_THE_TIME)
