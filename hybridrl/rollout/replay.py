"""Another run's rollout log as a batch source."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from hybridrl.core.batch import Batch
from hybridrl.core.errors import InputError
from hybridrl.outputs.monitoring.metrics import batch_metrics
from hybridrl.outputs.monitoring.rollout_log import read_rollouts
from hybridrl.rollout.source import Position


class Replay:
    """Gives each step the batch that the other run logged for it. It starts no workers."""

    position = Position()

    def __init__(self, folder: Path) -> None:
        self._folder, self._step = folder, 1

    def begin_step(self, step: int) -> None:
        self._step = step

    def next_batch(self) -> Batch:
        return Batch.of(read_rollouts(self._folder, self._step))

    def metrics(self, batch: Batch, stats: Mapping[str, Any]) -> dict[str, Any]:
        return {**batch_metrics(batch), **stats}

    def evaluate(self, step: int) -> Iterator[Any]:
        return iter(())

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "rollout.replay starts no generator, and this loop samples for itself. Leave that key "
            "out, or take each batch from run.rollouts.next_batch()."
        )

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        pass

    next_prompts = sample = _refuse
    connect = publish = check_loop = close = release_devices = _do_nothing
