"""The settings that say which checkpoints are saved and kept, and where."""

import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    PositiveFloat,
    PositiveInt,
)

from hybridrl.core.config.section import Section


def checked_url(url: str) -> str:
    """Check the form of a storage URL. No message repeats it, since it may hold a secret."""
    protocol, _, rest = url.partition("://")
    if "?" in rest or re.search(r":.*@", rest):
        raise ValueError(
            "a URL is stored with the run, so it may hold no password, token or query. Put "
            "credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    complete = rest.strip("/") and (protocol != "file" or rest.startswith("/"))
    if not (complete and re.fullmatch(r"[a-z][a-z0-9+]*", protocol)) or re.search(
        r"::|[*\[]", rest
    ):
        raise ValueError("write one URL, such as s3://bucket/run or file:///mnt/shared/run")
    return url.rstrip("/")


class CheckpointSettings(Section):
    every: PositiveInt | None = None
    """In steps. The last step is always saved."""
    every_s: PositiveFloat | None = 1800.0
    """In seconds since the last checkpoint."""
    keep: PositiveInt | Literal["all"] = 2
    """The newest checkpoints to keep."""
    weights_every: PositiveInt | None = None
    """In steps. Also keep the policy's weights alone, to evaluate, export or start from."""
    best: str | None = None
    """A metric, such as `eval/gsm8k/accuracy`, whose best step is kept."""
    best_is: Literal["auto", "highest", "lowest"] = "auto"
    """`auto` is the lowest of a held-out loss, and the highest of any other metric."""
    patience_steps: PositiveInt | None = None
    """End the run when `checkpoint.best` is measured this long after its last gain, with none."""
    url: Annotated[str, AfterValidator(checked_url)] | None = None
    """An fsspec URL, such as `s3://bucket/run`, that holds checkpoints in place of `run.dir`."""

    def most_on_disk(self, steps: int) -> int:
        """Count the checkpoints at the peak. Those that a clock decides cannot be foreseen."""
        kept = self.keep if self.keep != "all" else max(2, steps // (self.every or steps))
        # Weights are a third of a checkpoint that has Adam's two moments.
        alone = -(-(steps // self.weights_every) // 3) if self.weights_every else 0
        return kept + 1 + bool(self.best) + alone
