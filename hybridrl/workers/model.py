"""Workers that hold a model behind the `Trainer` protocol, and the handle that trains them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.algorithms.schedule import Schedule
from hybridrl.algorithms.supervised import SupervisedAlgorithm
from hybridrl.backends import selection
from hybridrl.backends.hf.meta_model import ModelSource, find_source
from hybridrl.backends.trainer import COMPUTED, OptimizerConfig, RuntimeConfig
from hybridrl.cluster.group import Pending, WorkerGroup
from hybridrl.cluster.pool import ResourcePool
from hybridrl.cluster.worker import Worker
from hybridrl.core.balancing import Size, kept_together
from hybridrl.core.batch import Batch
from hybridrl.core.episode import Episode
from hybridrl.core.microbatch import ModelOutput, Objective
from hybridrl.workers.context import Context
from hybridrl.workers.custody import stored
from hybridrl.workers.role import Role

# The last ids of a large vocabulary are special or unused, so a step seldom brings them.
_ORDINARY_TOKEN_IDS = 30_000


class ModelWorker(Worker):
    """Loads its rank's shard of a model, which runs and is offloaded as the run's plan says.

    `model` is a hub name or a folder. With `head="score"` it is a sequence classifier with one
    output, and with `head="tokens"` a causal language model. Without an `optimizer` it is frozen.
    """

    uses_parallel_dims = True
    is_sampled_from = False
    """Only the policy takes the experts that a batch records, and follows `train.backend`."""

    def __init__(
        self,
        context: Context,
        model: str | ModelSource,
        head: Literal["tokens", "score"] = "tokens",
        optimizer: OptimizerConfig | None = None,
    ) -> None:
        if isinstance(model, str):
            model = find_source(model, "A role's model", context.trust_remote_code)
            model = replace(model, head=head)
        self.context, self.model_source, choices = context, model, context.choices
        config = RuntimeConfig(
            device=self.device,
            dtype=getattr(torch, choices.dtype),
            seed=context.seed,
            tokens_per_microbatch=choices.tokens_per_microbatch,
            tokens_per_head_chunk=choices.tokens_per_head_chunk,
            recomputed_layers=choices.recomputed_layers if optimizer else 0,
            offload=choices.offload,
            keeps=choices.keeps if optimizer else (),
            share_prompts=context.share_prompts,
            compile=context.compile,
            replays_routes=self.is_sampled_from and context.routing_replay,
            masks_placeholders=context.masks_placeholders,
            layout=self.parallel_dims,
            collective_timeout_s=self.collective_timeout_s,
            on_progress=self.heartbeat.note_progress,
            on_weights_read=self.heartbeat.note_weights_read,
        )
        backend = choices.backend if self.is_sampled_from else selection.USUAL_TRAINER.name
        self.trainer = selection.start_trainer(model, config, optimizer, backend)

    def score_tokens(self, batch: Batch, after: bool = False) -> Tensor:
        """Return [tokens]: the model's output for each sampled token, and 0 elsewhere.

        That is the token's log-probability at the sampling temperature, or the score head's value
        just before it. With `after`, it is the value once the token has been read. All ranks must
        call it together.
        """
        return batch.spread(self._forward(batch, after).main)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Gather each whole float32 tensor, under its checkpoint name. All ranks must take all."""
        return self.trainer.weights(torch.float32)

    def rest(self) -> None:
        self.trainer.offload()

    def _forward(self, batch: Batch, after: bool = False) -> ModelOutput:
        try:
            sampling = self.context.sampling
            return self.trainer.forward(batch, sampling, after, self.should_abandon_call)
        finally:
            self.trainer.offload()


class TrainedWorker(ModelWorker):
    """A model that takes optimizer steps, and knows which step of the run they add up to."""

    def __init__(
        self, context: Context, source: ModelSource, optimizer: OptimizerConfig | None
    ) -> None:
        super().__init__(context, source, optimizer=optimizer)
        self._step_after: dict[int, int | None] = {}
        """The completed step, by the trainer's count of updates."""

    def update(
        self, batch: Batch, objective: Objective, lr: float, may_stop: bool = False
    ) -> dict[str, float]:
        """Take one optimizer step on this rank's rows. Returns statistics over all ranks."""
        should_stop = self.should_abandon_call if may_stop else None
        moving = functools.partial(setattr, self.heartbeat, "moving", True)
        another_follows = False
        try:
            statistics = self.trainer.forward_backward(batch, objective, should_stop)
            statistics |= self.trainer.optimizer_step(lr, should_stop, before_step=moving)
            another_follows = self.trainer.updates < max(self._step_after, default=0)
            return statistics
        finally:
            if not another_follows:  # Nothing else needs the device between a step's updates.
                self.trainer.offload()

    def old_logprobs(self, batch: Batch) -> Batch:
        """Score the batch before the step's first update, for the ratios of its later ones.

        The updates follow at once, so the weights stay on the device.
        """
        sampling, should_stop = self.context.sampling, self.should_abandon_call
        logprobs, _, kept_log_mass, *_ = self.trainer.forward(batch, sampling, False, should_stop)
        assert logprobs is not None and kept_log_mass is not None
        return stored(
            batch, old_logprobs=batch.spread(logprobs), kept_log_mass=batch.spread(kept_log_mass)
        )

    def dry_run(self, prompt_tokens: int, new_tokens: int, group_size: int, groups: int) -> None:
        """Run the largest micro-batch that a step can bring, and change nothing.

        Token ids are random, since equal ones would all go to the same few experts. The data rank
        seeds them, because ranks that run one pass together must have the same rows.
        """
        length, limit = prompt_tokens + new_tokens, self.context.choices.tokens_per_microbatch
        loss_mask = (torch.arange(length) >= prompt_tokens).numpy()
        ids = min(self.model_source.config().get_text_config().vocab_size, _ORDINARY_TOKEN_IDS)
        generator = torch.Generator().manual_seed(self.trainer.data_rank)
        stages = self.parallel_dims.pipeline  # Each gets at least one micro-batch of the rows.
        responses = min(group_size, stages * (limit // new_tokens + 1))
        rows = []
        for group in range(min(groups, stages * (limit // length + 1))):
            tokens = torch.randint(ids, (responses, length), generator=generator).numpy()
            tokens[1:, :prompt_tokens] = tokens[0, :prompt_tokens]
            tokens[:, 0] = group % ids  # Two groups with equal prompts would be packed as one.
            rows += [Episode.of(each, loss_mask) for each in tokens]
        self.trainer.dry_run(Batch.of(rows), self.context.sampling)
        self.trainer.offload()

    def expect_updates(self, step: int, updates: int) -> None:
        """Note that `step` is complete after so many further updates."""
        made = self.trainer.updates
        self._step_after = {made: self.last_completed_step(), made + updates: step}

    def mark_step_completed(self, step: int) -> None:
        self._step_after = {self.trainer.updates: step}

    def last_completed_step(self) -> int | None:
        return self._step_after.get(self.trainer.updates) if self.trainer.is_consistent else None

    def state(self) -> dict[str, Any]:
        return self.trainer.state()


@dataclass(frozen=True)
class Training:
    """How a model learns. Its schedule begins at `first_step`."""

    optimizer: OptimizerConfig
    algorithm: Algorithm | SupervisedAlgorithm
    objective: Objective
    schedule: Schedule
    first_step: int = 1


T = TypeVar("T", bound=TrainedWorker)


class TrainedGroup(Role[T]):
    """The driver's handle on the policy or the critic. Without `training` the model is frozen."""

    _metric_prefix = ""

    def __init__(
        self,
        pool: ResourcePool,
        worker: type[T],
        context: Context,
        source: ModelSource,
        training: Training | None = None,
    ) -> None:
        super().__init__(pool, worker, context, source, training.optimizer if training else None)
        self._training = training

    def learns_in_step(self, step: int) -> bool:
        return self._training is not None and step >= self._training.first_step

    def mark_step_started(self) -> None:
        """Do nothing, since the workers count their updates."""

    def learn(self, batch: Batch, step: int) -> Pending[dict[str, Any]]:
        """Send the workers each update of a step, for a batch that has its advantages."""
        training = self._training
        assert training
        objective, lr = training.objective, training.schedule(step - training.first_step + 1)
        updates, metrics = training.algorithm.plan_step(batch, step, objective, self._old_logprobs)
        self.post(TrainedWorker.expect_updates, step, len(updates))
        calls, watchdog = [], self.resource_pool.watchdog
        for rows in updates:
            may_stop = watchdog.may_abandon
            calls.append(self.distribute(TrainedWorker.update, rows, objective, lr, may_stop))
            if may_stop:  # Once the weights have moved, a step can only be finished.
                calls[0].result()
                watchdog.may_abandon = False

        def summed(results: list[list[dict[str, float]]]) -> dict[str, Any]:
            statistics = [dict(ranks[0]) for ranks in results]
            computed = sum(int(each.pop(COMPUTED, 0)) for each in statistics)
            return metrics(statistics, lr) | {self._metric_prefix + COMPUTED: computed}

        return Pending.all(calls).then(summed)

    def _old_logprobs(self, batches: list[Batch]) -> list[Batch]:
        return Pending.all([self.scatter(TrainedWorker.old_logprobs, x) for x in batches]).result()

    def _sizes(self, batch: Batch) -> list[Size]:
        if self._training and self._training.objective.unit == "group":
            return kept_together(batch.sizes(), batch["group"].tolist())
        return batch.sizes()


def row_sums(model: WorkerGroup[Any], batch: Batch) -> Tensor:
    """Have a group of `ModelWorker` sum `score_tokens` over each row: [rows], in float64."""
    return model.scatter(_row_sums, batch.only("tokens", "loss_mask")).result()["sum"]


def _row_sums(worker: ModelWorker, batch: Batch) -> Batch:
    return batch.only().with_rows(sum=batch.per_row(worker.score_tokens(batch)))
