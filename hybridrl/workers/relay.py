"""The relay, which receives the weight broadcast on a dedicated generator's device."""

import math
from collections.abc import Mapping

import psutil
import torch.distributed as dist

from hybridrl.backends import selection
from hybridrl.backends.weight_sync.collective import Broadcast
from hybridrl.backends.weight_sync.protocol import Endpoint, WeightSender
from hybridrl.cluster.group import WorkerGroup
from hybridrl.cluster.pool import ResourcePool
from hybridrl.cluster.rendezvous import Rendezvous
from hybridrl.cluster.worker import Worker
from hybridrl.workers.context import Context


def open_sender(worker: Worker, context: Context) -> WeightSender:
    transport, size = selection.transport_for(worker.device), context.choices.bucket_bytes
    return WeightSender(transport, worker.device, size, context.timeout_s)


def join_broadcast(
    worker: Worker, context: Context, where: Rendezvous, rank: int, size: int, senders: int
) -> Broadcast:
    """Join one of `senders` broadcasts. Of the `size` members, the trainer's ranks come first."""
    device, timeout_s, bucket_bytes = worker.device, context.timeout_s, context.choices.bucket_bytes
    place, sender = divmod(rank, senders)
    store = dist.PrefixStore(str(sender), where.store(rank, size, timeout_s))
    transport = selection.transport_for(device)
    return Broadcast(store, place, size // senders, transport, device, bucket_bytes, timeout_s)


class RelayWorker(Worker):
    def __init__(self, context: Context, replica_devices: int) -> None:
        self._context, self._replica = context, self.rank // replica_devices
        self._sender = open_sender(self, context)

    def join(self, where: Rendezvous, senders: int = 1) -> Endpoint:
        rank, size = self.rank + senders, self.world_size + senders
        self._broadcast = join_broadcast(self, self._context, where, rank, size, senders)
        return self._sender.endpoint

    def relay(self, pids: Mapping[int, int]) -> None:
        """Pass one update on to this device's engine. `pids` has the replicas that are up."""
        self._broadcast.relay(self._sender, lambda: _lives(pids.get(self._replica)))


class RelayGroup(WorkerGroup[RelayWorker]):
    def __init__(
        self, pool: ResourcePool, worker: type[RelayWorker], context: Context, replica_devices: int
    ) -> None:
        super().__init__(pool, worker, context, replica_devices)
        self._replica_devices = replica_devices

    def senders_among(self, trainer_ranks: int) -> int:
        """Count the trainer ranks that send side by side, each to some ranks of every replica."""
        return math.gcd(trainer_ranks, self._replica_devices)


def _lives(pid: int | None) -> bool:
    try:
        return pid is not None and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
