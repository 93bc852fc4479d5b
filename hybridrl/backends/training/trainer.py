"""The trainer's passes: it runs a batch's micro-batches through a divided model, and steps it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hybridrl.backends.hf.family import Packing
from hybridrl.backends.trainer import COMPUTED, RuntimeConfig, ShouldStop
from hybridrl.backends.training.head import OutputHead
from hybridrl.backends.training.large_trees import SLOPES, Loss, linear_loss, with_slopes
from hybridrl.backends.training.mesh import Mesh, all_reduce_max, stop_if
from hybridrl.backends.training.offload import Offloader
from hybridrl.backends.training.optimizer import ShardOptimizer
from hybridrl.backends.training.packing import Packer
from hybridrl.backends.training.routes import RecordedRoutes
from hybridrl.core.batch import Batch
from hybridrl.core.devices import release_cached_memory
from hybridrl.core.layout import MICROBATCHES_PER_STAGE
from hybridrl.core.microbatch import MicroBatch, ModelOutput, Objective
from hybridrl.core.processes import WEIGHTS
from hybridrl.core.sampling import SamplingParams

_Finish = Callable[[list[int], MicroBatch, ModelOutput], Tensor | None]
"""Takes a micro-batch's pieces and output, and returns a loss to run backward from, if any."""
LossOf = Callable[[int, ModelOutput], Tensor | None]
"""The same for a micro-batch's number in its round. Only a pipeline's last stage calls it."""


class DividedModel(Protocol):
    """One rank's part of a model, as a back end holds it. All ranks call each method together."""

    config: RuntimeConfig
    mesh: Mesh
    packing: Packing
    attention_span: float
    offloader: Offloader
    """Moves the weights that the optimizer steps, and the frozen ones."""

    @property
    def routing(self) -> RecordedRoutes: ...

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Return the forward pass's arguments, [tokens, ...] each."""

    def passing(self) -> AbstractContextManager[None]:
        """Be ready to run micro-batches inside this context."""

    def run_round(self, microbatches: list[MicroBatch], head: OutputHead, loss_of: LossOf) -> None:
        """Run one micro-batch, or a pipeline's round of them, forward and perhaps backward."""

    def release(self) -> None:
        """Free what can be made again from the weights."""

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]: ...

    def without_adapters(self) -> AbstractContextManager[None]: ...

    def blocks(self) -> dict[str, nn.Module]: ...


class PackingTrainer:
    """Implements `Trainer`, which documents the methods."""

    def __init__(
        self, model: DividedModel, optimizer: ShardOptimizer | None, head_kernels: Any = None
    ) -> None:
        self.model, self._head_kernels = model, head_kernels
        self.config = config = model.config
        self.data_rank = config.layout.data_rank(dist.get_rank(), dist.get_world_size())
        self.updates, self.is_consistent = 0, True
        self._accumulated: list[tuple[Batch, Objective]] = []
        self._offloaders = [self.model.offloader] if config.offload == "all" else []
        self._leaves_for_a_pass: Offloader | None = None
        if optimizer:
            self.optimizer = optimizer
        if optimizer and config.offload != "none":
            self._offloaders.append(self.optimizer.offloader)
            if "optimizer" not in config.keeps:
                self._leaves_for_a_pass = self.optimizer.offloader
        self.offload()

    @torch.no_grad()
    def forward(
        self,
        batch: Batch,
        sampling: SamplingParams,
        after: bool = False,
        should_stop: ShouldStop = None,
        likeliest: int = 0,
    ) -> ModelOutput:
        found: dict[str, dict[int, Tensor]] = {}

        def keep(pieces: list[int], microbatch: MicroBatch, output: ModelOutput) -> None:
            for name, values in output._asdict().items():
                if values is not None:  # A rank that has only fillers still learns the shapes.
                    own = found.setdefault(name, {-1: values[:0]})
                    own.update(zip(pieces, values.split(microbatch.counts), strict=False))

        packer, microbatches = self.microbatches(batch, after=after)
        self._run(packer, microbatches or [[]], sampling, keep, should_stop, likeliest)
        joined = [{k: torch.cat([own[i] for i in sorted(own)]).cpu() for k, own in found.items()}]
        if last := self.config.layout.pipeline - 1:
            dist.broadcast_object_list(joined, group=self.model.mesh.pipeline, group_src=last)
        order = packer.batch_order()
        return ModelOutput(**{name: values[order] for name, values in joined[0].items()})

    def forward_backward(
        self, batch: Batch, objective: Objective, should_stop: ShouldStop = None
    ) -> dict[str, float]:
        self._accumulated.append((batch, objective))
        try:
            return _summed_over_ranks(self._backward(batch, objective, should_stop))
        except BaseException:
            self._drop_gradient()
            raise

    def optimizer_step(
        self,
        lr: float,
        should_stop: ShouldStop = None,
        before_step: Callable[[], None] = lambda: None,
    ) -> dict[str, float]:
        try:
            self.model.offloader.onload()
            # Rollouts cost too much to drop them after an overflow in float16.
            while not (finite := (norm := self.optimizer.finish_gradient()) < torch.inf):
                if not self.optimizer.lower_loss_scale():
                    break
                for batch, objective in self._accumulated:
                    self._backward(batch, objective, should_stop)
            before_step()
            stop_if(should_stop)
            with WEIGHTS:
                if finite:
                    self.optimizer.offloader.onload()
                    self.is_consistent = False
                    self.optimizer.step(lr, norm)
                    self.is_consistent = True
                self.updates += 1
        finally:
            self._drop_gradient()
        return {"grad_norm": norm, "skipped": float(not finite)}

    def dry_run(self, batch: Batch, sampling: SamplingParams) -> None:
        self.model.offloader.onload(may_change=False)
        if "optimizer" in self.config.keeps:
            self.optimizer.offloader.onload(may_change=False)
        self.optimizer.fill_in_gradients()
        packer, microbatches = self.microbatches(batch)
        in_flight = [max(microbatches, key=len)] * self.config.layout.pipeline
        self._run(packer, in_flight, sampling, lambda _, __, output: (output.main * 0).sum())
        self._drop_gradient()

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        return self.model.weights(dtype)

    def state(self) -> dict[str, Any]:
        self.model.offloader.onload()
        return self.optimizer.state()

    def offload(self) -> None:
        self.model.release()
        for offloader in self._offloaders:
            offloader.offload()
        release_cached_memory(self.config.device)

    def without_adapters(self) -> AbstractContextManager[None]:
        return self.model.without_adapters()

    def blocks(self) -> list[nn.Module]:
        return list(self.model.blocks().values())

    def microbatches(self, batch: Batch, **options: Any) -> tuple[Packer, list[list[int]]]:
        """Choose each micro-batch's pieces. All ranks get equally many, so some may be empty."""
        model, stages = self.model, self.config.layout.pipeline
        limit = 1 if model.packing == Packing.NONE else self.config.tokens_per_microbatch
        packer = Packer(batch, model.inputs(batch), model.packing, limit, **options)
        span = model.attention_span
        own = packer.microbatches(span)
        count = max(all_reduce_max(len(own)), stages if stages > 1 else 0)
        if count > len(own):
            evened = packer.microbatches(span, at_least=count)
            own = evened if len(evened) == count else own + [[] for _ in range(count - len(own))]
        return packer, own

    def _backward(
        self, batch: Batch, objective: Objective, should_stop: ShouldStop
    ) -> dict[str, float]:
        """Add the gradient of the scaled loss. Returns the statistics that this rank reports."""
        sums: dict[str, Tensor] = {}

        def count(statistics: dict[str, Tensor]) -> None:
            for name, value in statistics.items() if self.model.mesh.reports else ():
                sums[name] = sums.get(name, 0) + value.detach().double()

        def loss_of(pieces: list[int], microbatch: MicroBatch, output: ModelOutput) -> Tensor:
            loss, statistics = share_of(output, microbatch) if pieces else (output.main * 0, {})
            count(statistics)
            count({COMPUTED: torch.tensor(microbatch.inputs["input_ids"].numel() * bool(pieces))})
            return loss.sum() * float(self.optimizer.loss_scale)

        share_of: Loss = objective
        sampling = objective.sampling
        if "kept_log_mass" in objective.fields and "kept_log_mass" in batch:
            sampling = SamplingParams(sampling.temperature)  # The filters sort every row of logits.
        chosen = self.microbatches(batch, unit=objective.unit, fields=objective.fields)
        limit = self.config.tokens_per_microbatch
        if objective.unit != "token" and all_reduce_max(chosen[0].largest_tree() > limit):
            output = self.forward(batch, sampling, should_stop=should_stop)
            batch = with_slopes(batch, output, objective, self.config.device, count)
            share_of, chosen = linear_loss, self.microbatches(batch, fields=SLOPES)
        with self.model.routing.counting(self.config.device) as counts:
            self._run(*chosen, sampling, loss_of, should_stop)
        return counts | {name: float(value) for name, value in sums.items()}

    def _run(
        self,
        packer: Packer,
        microbatches: Sequence[list[int]],
        sampling: SamplingParams,
        finish: _Finish,
        should_stop: ShouldStop = None,
        likeliest: int = 0,
    ) -> None:
        """Run each micro-batch forward, and backward from the loss that `finish` returns."""
        model, config = self.model, self.config
        keeps_logits = "logits" in config.keeps and torch.is_grad_enabled()
        head = OutputHead(
            sampling,
            config.tokens_per_head_chunk,
            self._head_kernels,
            keeps_logits,
            likeliest_ids=likeliest,
        )
        if self._leaves_for_a_pass:
            self._leaves_for_a_pass.offload()
        model.offloader.onload(may_change=False)

        def loss_of(number: int, output: ModelOutput) -> Tensor | None:
            return finish(part[number], packed[number], output)

        with model.passing():
            for part in _rounds(microbatches, config.layout.pipeline):
                stop_if(should_stop)
                packed = [packer.pack(pieces, config.device) for pieces in part]
                model.run_round(packed, head, loss_of)
                config.on_progress()

    def _drop_gradient(self) -> None:
        self._accumulated.clear()
        self.optimizer.drop_gradient()


def _rounds(microbatches: Sequence[list[int]], stages: int) -> list[Sequence[list[int]]]:
    """Cut a pipeline's micro-batches into runs of nearly equal length, each for one schedule."""
    if stages == 1:
        return [[each] for each in microbatches]
    count = -(-len(microbatches) // (MICROBATCHES_PER_STAGE * stages))
    bounds = [len(microbatches) * index // count for index in range(count + 1)]
    return [microbatches[first:last] for first, last in itertools.pairwise(bounds)]


def _summed_over_ranks(values: dict[str, float]) -> dict[str, float]:
    """Sum by name, since a rank that had only fillers has no statistics."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, values)
    sums: dict[str, float] = defaultdict(float)
    for each in gathered:
        for name, value in each.items():
            sums[name] += value
    return dict(sums)
