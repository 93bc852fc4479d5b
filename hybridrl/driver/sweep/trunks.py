"""One starting step for all of a sweep's points, though the run that they start from goes on."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from hybridrl.driver.stored_models import absolute, checkpoint_at, is_stored
from hybridrl.driver.sweep.points import Point
from hybridrl.outputs.checkpoints.access import run_of, store_of
from hybridrl.outputs.monitoring.run_labels import runs_in
from hybridrl.outputs.status import read_origin
from hybridrl.outputs.storage import StoragePath

log = logging.getLogger(__name__)


def from_the_same_step(folder: Path, points: Sequence[Point]) -> list[Point]:
    """Replace a run's name by one checkpoint: that of the points in `folder`, or the newest."""
    begun = {x.run: x.step for x in map(read_origin, runs_in([folder])) if x}

    def is_a_run(target: str) -> bool:
        return is_stored(target) or absolute(target) in begun  # It may have been deleted since.

    @functools.cache
    def checkpoint_of(key: str, target: str) -> str:
        if str(run_of(place := StoragePath(absolute(target)))) != str(place):
            return target
        store = store_of(str(place))
        step = begun.get(str(run_of(store.path(0))))
        found = store.path(step) if step else checkpoint_at(target, key)[0]
        log.info(f"{key}: every point starts from {found}.")
        return str(found)

    def pinned(point: Point) -> Point:
        key = "run.start_from" if point.recipe.run.start_from else "model.path"
        target = attrgetter(key)(point.recipe)
        if not target or not (point.recipe.run.start_from or is_a_run(target)):
            return point
        return replace(point, recipe=point.recipe.with_value(key, checkpoint_of(key, target)))

    return [pinned(point) for point in points]
