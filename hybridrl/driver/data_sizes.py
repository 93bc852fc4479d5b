"""What the plan's model of time takes from the training data."""

from pathlib import Path

import numpy as np

from hybridrl.core.config.data import DataSettings
from hybridrl.core.units import MIB
from hybridrl.driver.planning.lengths import DataSizes
from hybridrl.tasks.data import Prompts

_MOST_BYTES = 32 * MIB
"""What is tokenised in a few seconds."""


def sizes_of(prompts: Prompts, steps: int) -> DataSizes | None:
    """Average the lengths over the sources, by their weights."""
    if not prompts.train:
        return None
    parts = prompts.train.parts

    def mean_of(column: str) -> float:
        means = [np.asarray(getattr(x.store, column))[x.rows].mean() for x in parts]
        return float(np.average(means, weights=[x.weight for x in parts]))

    return DataSizes(steps, mean_of("lengths"), mean_of("row_lengths"))


def is_quick_to_read(data: DataSettings, may_have_images: bool) -> bool:
    """Tell whether the data is small and local, and holds no images that would be cached."""
    paths = [Path(source.path).expanduser() for source in data.train or () if source.path]
    if not (data.train and all(path.is_file() for path in paths)):
        return False
    if may_have_images and any(path.suffix in (".parquet", ".arrow") for path in paths):
        return False
    return sum(path.stat().st_size for path in paths) <= _MOST_BYTES
