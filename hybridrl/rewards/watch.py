"""Stopping a run whose reward has stopped working."""

from collections import deque
from collections.abc import Sequence

from hybridrl.errors import RunError
from hybridrl.rewards.score import Score

_WINDOW = 32
_FAILED_SHARE = 0.9


class ErrorWatch:
    """Call it with each step's scores. A few failures are counted elsewhere, and pass here."""

    def __init__(self) -> None:
        self._recent: deque[Score] = deque(maxlen=_WINDOW)
        self._has_worked = False

    def __call__(self, scores: Sequence[Score]) -> None:
        """Raise RunError if nearly all recent calls failed, or if every call so far has raised."""
        self._recent.extend(scores)
        self._has_worked |= any(x.status != "error" for x in scores)
        judged = max(scores, self._recent, key=len)
        failed = [x for x in judged if x.status in ("error", "timeout")]
        enough = len(judged) >= _WINDOW or not self._has_worked
        if failed and enough and len(failed) >= _FAILED_SHARE * len(judged):
            raise RunError(
                f"Scoring failed for {len(failed)} of the last {len(judged)} responses. "
                f"{failed[-1].error}"
            )
