"""The FSDP2 trainer: it runs a batch's micro-batches through a sharded model, and steps it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hybridrl.backends.fsdp.model import ShardedModel
from hybridrl.backends.fsdp.sharding import shard_count
from hybridrl.backends.hf.family import Packing
from hybridrl.backends.hf.meta_model import ModelSource, attention_span
from hybridrl.backends.trainer import COMPUTED, OptimizerConfig, RuntimeConfig, ShouldStop
from hybridrl.backends.training import attention
from hybridrl.backends.training.head import OutputHead
from hybridrl.backends.training.large_trees import SLOPES, Loss, linear_loss, with_slopes
from hybridrl.backends.training.mesh import all_reduce_max, local, stop_if
from hybridrl.backends.training.offload import Offloader
from hybridrl.backends.training.packing import Packer
from hybridrl.core.batch import Batch, has_input
from hybridrl.core.devices import release_cached_memory
from hybridrl.core.errors import RunError
from hybridrl.core.images import IMAGES
from hybridrl.core.microbatch import MicroBatch, ModelOutput, Objective
from hybridrl.core.processes import WEIGHTS
from hybridrl.core.sampling import SamplingParams

_Finish = Callable[[list[int], MicroBatch, ModelOutput], Tensor | None]
"""Takes a micro-batch's pieces and output, and returns a loss to run backward from, if any."""

_FIRST_LOSS_SCALE = 2.0**16
_UPDATES_BEFORE_SCALE_GROWS = 200


class FsdpTrainer:
    """Implements `Trainer`, which documents the methods."""

    def __init__(
        self,
        source: ModelSource,
        config: RuntimeConfig,
        optimizer: OptimizerConfig | None = None,
        attention_kernel: attention.Kernel = attention.sdpa_kernel,
        head_kernels: Any = None,
    ) -> None:
        self.config, self._head_kernels = config, head_kernels
        self.model = ShardedModel(source, config, optimizer is not None, attention_kernel)
        self.data_rank = config.layout.data_rank(dist.get_rank(), dist.get_world_size())
        self.updates, self.is_consistent = 0, True
        self._accumulated: list[tuple[Batch, Objective]] = []
        self._offloaders = [self.model.offloader] if config.offload == "all" else []
        self._leaves_for_a_pass: Offloader | None = None
        if optimizer:
            self.optimizer = ShardedOptimizer(self.model, optimizer)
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
        try:
            self._run(packer, microbatches or [[]], sampling, keep, should_stop, likeliest)
        finally:
            self.model.root.reshard()
        joined = [{k: torch.cat([own[i] for i in sorted(own)]).cpu() for k, own in found.items()}]
        if self.model.stage:
            last = self.config.layout.pipeline - 1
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
        for offloader in self._offloaders:
            offloader.offload()
        release_cached_memory(self.config.device)

    def without_adapters(self) -> AbstractContextManager[None]:
        return self.model.without_adapters()

    def blocks(self) -> list[nn.Module]:
        return list(self.model.blocks().values())

    def microbatches(self, batch: Batch, **options: Any) -> tuple[Packer, list[list[int]]]:
        """Choose each micro-batch's pieces. All ranks get equally many, so some may be empty."""
        model = self.model
        if not model.images and has_input(batch, IMAGES):
            raise RunError(f"The batch has images, and {model.source.folder} has no tower loaded.")
        limit = 1 if model.packing == Packing.NONE else self.config.tokens_per_microbatch
        inputs = model.family.inputs(batch) | model.routing.inputs(batch)
        inputs |= model.images.inputs(batch) if model.images else {}
        packer = Packer(batch, inputs, model.packing, limit, **options)
        span = attention_span(model.module.config)
        own = packer.microbatches(span)
        count = max(all_reduce_max(len(own)), self.config.layout.pipeline if model.stage else 0)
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
        model, stage, config = self.model, self.model.stage, self.config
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

        def run_stage(number: int) -> Tensor:
            """Run one micro-batch of a pipeline's round. Only the last stage calls `finish`."""
            config.on_progress()
            if stage and not stage.last:
                return model.stage_output(packed[number], length)
            loss = finish(part[number], packed[number], model.forward(packed[number], head))
            return torch.zeros(1, device=config.device) if loss is None else loss.float().reshape(1)

        with model.staying_gathered():
            for part in stage.rounds(microbatches) if stage else ([each] for each in microbatches):
                stop_if(should_stop)
                packed = [packer.pack(pieces, config.device) for pieces in part]
                if stage:
                    longest = max(each.inputs["input_ids"].numel() for each in packed)
                    length = -(-longest // config.layout.sequence)
                    stage.run(len(part), length, run_stage)
                else:
                    loss = finish(part[0], packed[0], model.forward(packed[0], head))
                    if loss is not None:
                        loss.backward()
                config.on_progress()

    def _drop_gradient(self) -> None:
        self._accumulated.clear()
        self.optimizer.inner.zero_grad()


class ShardedOptimizer:
    """AdamW or SGD on a rank's shards, with gradient clipping and float16's loss scale."""

    def __init__(self, model: ShardedModel, settings: OptimizerConfig) -> None:
        self._model, self._settings = model, settings
        self.parameters = {name: p for name, p in model.tensors.items() if p.requires_grad}
        # One kernel steps a whole group, so its tensors must lie on one mesh.
        by_mesh: dict[Any, list[Tensor]] = defaultdict(list)
        for parameter in self.parameters.values():
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        groups = [{"params": each} for each in by_mesh.values()]
        self.inner: torch.optim.Optimizer
        if settings.kind == "sgd":
            self.inner = torch.optim.SGD(groups, weight_decay=settings.weight_decay)
        else:
            self.inner = torch.optim.AdamW(
                groups,
                betas=settings.betas,
                eps=settings.epsilon,
                weight_decay=settings.weight_decay,
                fused=True,
            )
            # Made now, not in the first step, so that a checkpoint has somewhere to load into.
            for parameter in self.parameters.values():
                self.inner.state[parameter] = {
                    "step": torch.zeros((), device=model.config.device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        moments = [t for state in self.inner.state.values() for t in state.values() if t.ndim]
        self.offloader = Offloader(moments, model.config.device)
        self._scales_loss = model.config.dtype == torch.float16
        self.loss_scale = torch.tensor(_FIRST_LOSS_SCALE if self._scales_loss else 1.0)
        self._updates_at_scale = torch.tensor(0)

    def state(self) -> dict[str, Any]:
        self.offloader.onload()
        return {
            "model": {name: parameter.detach() for name, parameter in self.parameters.items()},
            "optimizer": {name: self.inner.state.get(p, {}) for name, p in self.parameters.items()},
            "loss_scale": self.loss_scale,
            "updates_at_scale": self._updates_at_scale,
        }

    def fill_in_gradients(self) -> None:
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def finish_gradient(self) -> float:
        """Make the sums over ranks that FSDP leaves open, and return the unscaled norm."""
        self.fill_in_gradients()  # The optimizer steps even if every row was skipped.
        for group, names in self._model.gradient_sums:
            for gradient in self._gradients(names):
                dist.all_reduce(gradient, group=group)
        ranks = dist.get_world_size() // self._model.config.layout.pipeline
        by_copies: dict[int, list[str]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            stages = 2 if name in self._model.tied else 1
            by_copies[stages * ranks // shard_count(parameter)].append(name)
        squares = torch.zeros((), dtype=torch.float64)
        for copies, names in by_copies.items():
            # A CPU's float32 norm of a whole matrix loses digits, so take the rows' norms first.
            rows = [torch.linalg.vector_norm(g, dim=-1).flatten() for g in self._gradients(names)]
            squares += torch.cat(rows).double().square().sum().cpu() / copies
        dist.all_reduce(squares)
        return float(squares.sqrt()) / float(self.loss_scale)

    def lower_loss_scale(self) -> bool:
        """Lower the scale and clear the gradient. Returns False if it cannot go lower."""
        if not self._scales_loss or self.loss_scale <= 1:
            return False
        self.loss_scale /= 4
        self._updates_at_scale.zero_()
        self.inner.zero_grad()
        return True

    def step(self, lr: float, norm: float) -> None:
        """Unscale the gradient, clip it by its `norm`, and apply it."""
        factor = 1 / float(self.loss_scale)
        if 0 < self._settings.max_grad_norm < norm:
            factor *= self._settings.max_grad_norm / norm
        if factor != 1:
            torch._foreach_mul_(self._gradients(self.parameters), factor)
        for group in self.inner.param_groups:
            group["lr"] = lr
        self.inner.step()
        if self._scales_loss:
            self._updates_at_scale += 1
            if self._updates_at_scale % _UPDATES_BEFORE_SCALE_GROWS == 0:
                self.loss_scale *= 2

    def _gradients(self, names: Iterable[str]) -> list[Tensor]:
        trained = [self.parameters[name] for name in names if name in self.parameters]
        return [local(each.grad) for each in trained if each.grad is not None]


def _summed_over_ranks(values: dict[str, float]) -> dict[str, float]:
    """Sum by name, since a rank that had only fillers has no statistics."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, values)
    sums: dict[str, float] = defaultdict(float)
    for each in gathered:
        for name, value in each.items():
            sums[name] += value
    return dict(sums)
