"""The model that is trained and sampled from."""

from collections.abc import Iterator
from typing import Any

import torch

from hybridrl.backends.hf.meta_model import ModelSource, attention_span
from hybridrl.backends.weight_sync.collective import Broadcast
from hybridrl.backends.weight_sync.protocol import Endpoint
from hybridrl.cluster.group import Pending
from hybridrl.cluster.pool import ResourcePool
from hybridrl.cluster.rendezvous import Rendezvous
from hybridrl.core.batch import Batch
from hybridrl.core.devices import one_thread
from hybridrl.workers.context import Context
from hybridrl.workers.custody import stored
from hybridrl.workers.model import TrainedGroup, TrainedWorker, Training
from hybridrl.workers.relay import join_broadcast, open_sender


class PolicyWorker(TrainedWorker):
    """Subclass it and name the subclass in `roles.policy.worker` to change what a rank does."""

    is_sampled_from = True
    _broadcast: Broadcast | None = None

    def base_logprobs(self, batch: Batch) -> Batch:
        """Score the batch without the LoRA adapters, since the frozen weights are the reference."""
        with self.trainer.without_adapters():
            return stored(batch, reference_logprobs=self.score_tokens(batch))

    def open_endpoint(self) -> Endpoint:
        self._sender = open_sender(self, self.context)
        return self._sender.endpoint

    def send_weights(self, receivers: int) -> None:
        """Send the weights to this device's generator. Ranks past `receivers` only help gather."""
        tensors = self.trainer.weights(getattr(torch, self.context.choices.dtype))
        if self.rank < receivers:
            with one_thread():  # The engine copies at the same time, on the same cores.
                self._sender.send(tensors)
        self._finish_gathering(tensors)

    def open_broadcast(self, where: Rendezvous, size: int, senders: int = 1) -> None:
        if self.rank < senders:
            self._broadcast = join_broadcast(self, self.context, where, self.rank, size, senders)

    def broadcast_weights(self) -> None:
        """Send the weights to the dedicated generators. Ranks in no broadcast only help gather."""
        tensors = self.trainer.weights(getattr(torch, self.context.choices.dtype))
        if self._broadcast:
            self._broadcast.send(tensors)
        self._finish_gathering(tensors)

    def _finish_gathering(self, tensors: Iterator[Any]) -> None:
        for _ in tensors:
            pass
        self.trainer.offload()


class PolicyGroup(TrainedGroup[PolicyWorker]):
    def __init__(
        self,
        pool: ResourcePool,
        worker: type[PolicyWorker],
        context: Context,
        source: ModelSource,
        training: Training | None = None,
    ) -> None:
        super().__init__(pool, worker, context, source, training)
        self.attention_span = attention_span(source.config())
        self._is_reference = bool(source.lora and training and training.algorithm.settings.kl_coef)

    def annotate(self, batch: Batch) -> Pending[Batch]:
        """Add `reference_logprobs` under LoRA, where the run has no reference model."""
        if not self._is_reference:
            return super().annotate(batch)
        return self.scatter(PolicyWorker.base_logprobs, batch.only("tokens", "loss_mask"))

    def learn(self, batch: Batch, step: int) -> Pending[dict[str, Any]]:
        if not self.learns_in_step(step):  # The critic is warming up.
            counts = dict.fromkeys(("tokens/trained", "tokens/computed"), 0)
            return Pending.of({"grad_norm": 0.0, "logprob_gap": None, **counts})
        return super().learn(batch, step).then(_with_share_of_routes)

    def endpoints(self) -> Pending[list[Endpoint]]:
        return self.broadcast(PolicyWorker.open_endpoint)

    def send_weights(self, receivers: int) -> Pending[list[None]]:
        return self.broadcast_in_background(PolicyWorker.send_weights, receivers)


def _with_share_of_routes(metrics: dict[str, Any]) -> dict[str, Any]:
    """Turn the trainer's two counts into a share."""
    replayed, differing = (metrics.pop(f"routes/{name}", 0) for name in ("replayed", "differing"))
    return metrics | ({"routes/differing": differing / replayed} if replayed else {})
