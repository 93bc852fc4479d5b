"""One engine replica, stepped for as long as the driver keeps asking."""

import time
from collections.abc import Sequence

from hybridrl import backend
from hybridrl.controller.group import WorkerGroup
from hybridrl.controller.pending import Pending
from hybridrl.controller.worker import Worker
from hybridrl.generation.engine import Completion, EngineSettings, Request
from hybridrl.resharding.protocol import Endpoint

# A call gathers completions for the first, and returns without any after the second, so that the
# driver hears of them soon and can stop a run, at the cost of few round trips.
_GATHER_S, _LONGEST_CALL_S = 0.25, 1.0


class GeneratorWorker(Worker):
    def __init__(self, engine: str, settings: EngineSettings) -> None:
        self._engine = backend.start_engine(engine, settings)
        self._replica_devices = settings.tensor_parallel
        self._open = 0
        self._engine.sleep()

    def advance(self, requests: Sequence[Request]) -> list[Completion]:
        self._engine.add(requests)
        self._open += len(requests)
        finished: list[Completion] = []
        start = time.monotonic()
        while len(finished) < self._open:
            finished += self._engine.step()
            self.report_progress()
            if time.monotonic() - start > (_GATHER_S if finished else _LONGEST_CALL_S):
                break
        self._open -= len(finished)
        return finished

    def wake_weights(self) -> None:
        self._engine.wake_weights()

    def update_weights(self, endpoints: Sequence[Endpoint]) -> None:
        first = self.rank * self._replica_devices
        self._engine.update_weights(endpoints[first : first + self._replica_devices])

    def wake_cache(self) -> None:
        self._engine.wake_cache()

    def sleep(self) -> None:
        self._engine.sleep()
        self._open = 0

    def close(self) -> None:
        self._engine.close()


class GeneratorGroup(WorkerGroup[GeneratorWorker]):
    def advance(self, rank: int, requests: Sequence[Request]) -> Pending[list[Completion]]:
        return self.call(rank, GeneratorWorker.advance, requests)
