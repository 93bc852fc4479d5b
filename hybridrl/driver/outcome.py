"""Keeping a run's status true, however the run ends."""

import contextlib
import re
from collections.abc import Iterator

from hybridrl.core import run_files
from hybridrl.core.errors import HybridRLError, StopRequested, first_line
from hybridrl.outputs.checkpoints.publishing import Mirror
from hybridrl.outputs.checkpoints.store import CheckpointStore
from hybridrl.outputs.report import write_report
from hybridrl.outputs.status import Status, last_logged_step, read_status, write_status
from hybridrl.outputs.storage import StoragePath


class RunOutcome:
    """Records how a command ends. One that trains nothing leaves a finished run as it is."""

    def __init__(self, store: CheckpointStore) -> None:
        self._store = store
        self._first_step: int | None = None
        self.reason = ""
        """Why the run has finished before its last step, if it has."""

    def begin(self, step: int) -> None:
        self._first_step = step
        write_status(self._store, Status("going", step))

    def begin_unless_finished(self, step: int) -> None:
        """Take up a run whose steps are all done, but whose export or push was cut short."""
        statuses = read_status(self._store.run_dir), read_status(str(self._store.root))
        if any(each and each.state != "finished" for each in statuses):
            self.begin(step)

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        try:
            yield
        except (StopRequested, KeyboardInterrupt):
            self._end(Status("stopped", 0, "a signal asked it to stop"))
            raise
        except BaseException as error:
            self._end(Status("failed", 0, _clause_of(error)))
            raise
        self._end(Status("finished", 0, self.reason))

    def _end(self, status: Status) -> None:
        folder = self._store.run_dir
        if self._first_step is None or not folder.exists():
            return
        step = max(self._first_step, last_logged_step(StoragePath(str(folder))))
        write_status(self._store, status._replace(step=step))
        with contextlib.suppress(Exception):  # What has ended the run may well fail here again.
            if (folder / run_files.REPORT).exists():
                write_report([folder], None)
                Mirror(self._store).upload_logs(only=run_files.REPORT)


def _clause_of(error: BaseException) -> str:
    """Keep the first sentence, since the rest is advice, and a traceback's last line."""
    if not isinstance(error, HybridRLError):
        return f"{type(error).__name__}: {first_line(error):.300}".rstrip(".")
    said = re.split(r"\. (?=[A-Z`])", first_line(error))[0].rstrip(".:")
    if "Traceback" in str(error):
        said += f": {str(error).strip().splitlines()[-1]}"
    return f"{said[:1].lower() + said[1:] if said[1:2].islower() else said:.400}"
