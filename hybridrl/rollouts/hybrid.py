"""The order in which trainer and generator take turns on a device."""

from hybridrl.controller.pending import Pending
from hybridrl.workers.generator import GeneratorGroup, GeneratorWorker
from hybridrl.workers.policy import SendingGroup


class HybridEngine:
    """Either the generators sleep and the trainer may work, or they hold its current weights."""

    def __init__(self, policy: SendingGroup, generators: GeneratorGroup, tensor_parallel: int):
        self._policy, self._generators = policy, generators
        self._receivers = len(generators) * tensor_parallel
        self._endpoints = policy.endpoints().result()
        self.awake = False

    def wake(self) -> None:
        """The cache comes last, when the buckets are gone and the trainer has made room."""
        if self.awake:
            return
        self._generators.broadcast(GeneratorWorker.wake_weights).result()
        sent = self._policy.send_weights(self._receivers)
        received = self._generators.broadcast(GeneratorWorker.update_weights, self._endpoints)
        Pending.all([received, sent]).result()
        self._generators.broadcast(GeneratorWorker.wake_cache).result()
        self.awake = True

    def sleep(self) -> None:
        if self.awake:
            self._generators.broadcast(GeneratorWorker.sleep).result()
            self.awake = False
