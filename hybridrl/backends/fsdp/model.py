"""One rank's shard of a Hugging Face model: dividing, loading, running and gathering it."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from hybridrl.backends.fsdp import probe, sharding
from hybridrl.backends.fsdp.images import ImageEncoder
from hybridrl.backends.fsdp.lora import add_before_rounding
from hybridrl.backends.fsdp.pipeline import Stage
from hybridrl.backends.fsdp.recurrent import PackedRecurrence, RecurrentLayers
from hybridrl.backends.fsdp.routing import RoutingReplay
from hybridrl.backends.hf.family import Packing, decoder_path, family_of
from hybridrl.backends.hf.meta_model import (
    ModelSource,
    attention_span,
    build_meta_model,
    plain_attention,
    rope_follows_length,
)
from hybridrl.backends.hf.names import stored_tensors, to_checkpoint
from hybridrl.backends.trainer import RuntimeConfig
from hybridrl.backends.training import attention
from hybridrl.backends.training.head import OutputHead
from hybridrl.backends.training.loading import check_complete
from hybridrl.backends.training.matmul import speed_up_linears
from hybridrl.backends.training.mesh import all_reduce_max, local, mesh_of
from hybridrl.backends.training.norms import fuse_norms
from hybridrl.backends.training.offload import Offloader
from hybridrl.backends.training.packing import Packer, padded
from hybridrl.backends.training.sequence_parallel import MeanGradient, gather_output, own_slice
from hybridrl.backends.training.trainer import LossOf
from hybridrl.core.batch import Batch, has_input
from hybridrl.core.errors import InputError, RunError, first_line
from hybridrl.core.images import IMAGES
from hybridrl.core.microbatch import MicroBatch, ModelOutput

log = logging.getLogger(__name__)


class _Root(nn.Module):
    """FSDP's outermost unit: whatever runs inside `forward` sees gathered weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()

    def reshard(self) -> None:
        """Do nothing. FSDP overrides this method and the next where the model is sharded."""

    def reset_iter_state(self) -> None:
        pass


class ShardedModel:
    """Implements `DividedModel`. Building it is a collective too."""

    stage: Stage | None = None
    images: ImageEncoder | None = None
    _masks_placeholders = False
    _logit_transform: tuple[float, float | None] = (1.0, None)

    def __init__(
        self, source: ModelSource, config: RuntimeConfig, trainable: bool, kernel: attention.Kernel
    ) -> None:
        self.source, self.config, self._kernel = source, config, kernel
        self.mesh = mesh_of(config.layout, config.device, config.collective_timeout_s)
        dtype = torch.float32 if trainable and source.lora is None else config.dtype
        self.module = self._whole = build_meta_model(source, dtype)
        self.family = family_of(self.module.config)
        self.attention_span = attention_span(self.module.config)
        self._decoder = self.module.get_submodule(decoder_path(self.module))
        if not trainable:
            self.module.requires_grad_(False)
        if source.vision:
            self.images = ImageEncoder(self.module, source.vision, config)
        self.root: Any = _Root(self.module)
        if config.layout.pipeline > 1:
            self._whole = build_meta_model(source, dtype)
            self.stage = Stage(self.module, self.mesh, config.device, config.dtype)
        self.gradient_sums: list[tuple[Any, list[str]]] = []
        """Process groups over which gradients must still be summed after FSDP, and of what."""
        self.tied: list[str] = []
        """The tensors that another stage holds too."""
        if config.dtype != torch.float32:
            add_before_rounding(self.module)
        self._divide()
        sharding.allocate(self.root, config.device)
        new_head = self._load(trainable)
        self._recurrent = RecurrentLayers(self.blocks().values())
        self.routing = RoutingReplay()
        self._use(self._choose_packing())
        self._masks_placeholders = config.masks_placeholders  # The probe's plain passes do not.
        if config.replays_routes:
            rows = self._packed(probe.probe_rows(self.module.config))
            run = functools.partial(self.forward, rows, OutputHead())
            self.routing.start(self.family.blocks(self._whole), self.blocks(), run)
            self.root.reshard()
        for weight in new_head:
            weight.zero_()
        self._rewrite_blocks()
        self._kept_units = sharding.keep_gathered(self.root) if "gathered" in config.keeps else []
        # FSDP settles its storages in the first forward pass, so these come after it.
        self.tensors = self._own_tensors()
        self.offloader = Offloader(self.module.parameters(), config.device)

    def forward(self, batch: MicroBatch, head: OutputHead) -> ModelOutput:
        """Run a micro-batch through the layers and the head."""
        if self.packing == Packing.NONE:
            return self.root(lambda: self._plain_output(batch, head))
        return self.root(lambda: self._fast_output(batch, head, self._packed_state(batch)))

    def run_round(self, microbatches: list[MicroBatch], head: OutputHead, loss_of: LossOf) -> None:
        if (stage := self.stage) is None:
            if (loss := loss_of(0, self.forward(microbatches[0], head))) is not None:
                loss.backward()
            return
        longest = max(each.inputs["input_ids"].numel() for each in microbatches)
        length, device = -(-longest // self.config.layout.sequence), self.config.device

        def run_stage(number: int) -> Tensor:
            self.config.on_progress()
            if not stage.last:
                return self._stage_output(microbatches[number], length)
            loss = loss_of(number, self.forward(microbatches[number], head))
            return torch.zeros(1, device=device) if loss is None else loss.float().reshape(1)

        stage.run(len(microbatches), length, run_stage)

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        if not self.images and has_input(batch, IMAGES):
            raise RunError(f"The batch has images, and {self.source.folder} has no tower loaded.")
        inputs = self.family.inputs(batch) | self.routing.inputs(batch)
        return inputs | (self.images.inputs(batch) if self.images else {})

    def blocks(self) -> dict[str, nn.Module]:
        names = list(self.family.blocks(self._whole))
        own = self.config.layout.layers_of(self.mesh.stage, len(names))
        return {names[index]: self.module.get_submodule(names[index]) for index in own}

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Gather the whole model under its checkpoint names, one tensor at a time."""

        def from_shards(name: str, dtype: torch.dtype) -> Tensor:
            self.config.on_progress()
            with self.offloader.onloaded(self.tensors[name]) as is_temporary:
                tensor = self.tensors[name].detach().to(dtype, copy=is_temporary)
            if isinstance(tensor, DTensor) and sharding.shard_count(tensor) > 1:
                return tensor.full_tensor()
            return local(tensor)

        if (stage := self.stage) is None:
            return to_checkpoint(self._whole, from_shards, dtype)
        likes = stored_tensors(self._whole)

        def from_its_stage(name: str, dtype: torch.dtype) -> Tensor:
            self.config.on_progress()
            if (owner := stage.holders[name][0]) == self.mesh.stage:
                tensor = from_shards(name, dtype).contiguous()
            else:
                tensor = torch.empty(likes[name].shape, dtype=dtype, device=self.config.device)
            dist.broadcast(tensor, group=self.mesh.pipeline, group_src=owner)
            return tensor

        return to_checkpoint(self._whole, from_its_stage, dtype)

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        """Run micro-batches in this context. Gathered weights that they keep are freed after it."""
        try:
            yield
        finally:
            for unit in self._kept_units:
                unit.reshard()
            if not torch.is_grad_enabled():
                self.root.reshard()

    def release(self) -> None:
        """Do nothing, since FSDP has freed the gathered weights."""

    @contextlib.contextmanager
    def without_adapters(self) -> Iterator[None]:
        # peft's public switch also freezes the adapters, behind FSDP's back.
        layers = [m for m in self.module.modules() if hasattr(m, "_disable_adapters")]
        for layer in layers:
            layer._disable_adapters = True  # noqa: SLF001
        try:
            yield
        finally:
            for layer in layers:
                layer._disable_adapters = False  # noqa: SLF001

    def _stage_output(self, batch: MicroBatch, length: int) -> Tensor:
        """Run a pipeline's earlier stage, and return the [length, width] that it passes on."""

        def compute() -> Tensor:
            own = own_slice(batch, self.mesh)[0] if self.packing >= Packing.PACKED else batch
            hidden = self._hidden(own, **self._packed_state(batch))
            return padded(hidden.to(self.config.dtype), length)

        return self.root(compute)

    def _use(self, packing: Packing) -> None:
        self.packing = packing
        name = attention.IMPLEMENTATION if packing >= Packing.PACKED else None
        # The public setter inspects the model's source, and may keep the old kernel with a warning.
        self.module.config._attn_implementation = name or plain_attention(self.module)  # noqa: SLF001
        if self.images:  # That has set the tower's too.
            self.module.config.vision_config._attn_implementation = "sdpa"  # noqa: SLF001

    def _packed_state(self, batch: MicroBatch) -> dict[str, Any]:
        """Return the keywords that tell the layers where each packed sequence lies."""
        if self.packing < Packing.PACKED:  # Padding is on the right, so it needs no mask.
            return {}
        group = self.mesh.sequence.get_group() if self.config.layout.sequence > 1 else None
        blocks = self.images.blocks(batch.inputs) if self.images else []
        packed = attention.PackedAttention(batch.segments, self._kernel, group, blocks)
        state: dict[str, Any] = {"packed_attention": packed}
        if self._recurrent.count:
            state["packed_recurrence"] = PackedRecurrence(batch.segments, self.config.device, group)
        return state

    def _hidden(self, batch: MicroBatch, **state: Any) -> Tensor:
        with self.routing.of(batch.inputs) as inputs:
            given = self.images.embedded(inputs) if self.images else inputs
            return self._decoder(**given, use_cache=False, **state)[0].flatten(0, 1)

    def _fast_output(
        self, batch: MicroBatch, head: OutputHead, state: dict[str, Any]
    ) -> ModelOutput:
        own, order = own_slice(batch, self.mesh) if state else (batch, None)
        hidden = self._hidden(own, **state)
        if order is not None and self.config.layout.tensor > 1:
            hidden = MeanGradient.apply(hidden, self.mesh.tensor)
        hidden = hidden.index_select(0, own.logit_indices)
        if self._has_logits():
            embeddings, (scale, cap) = self.module.get_output_embeddings(), self._logit_transform
            head = replace(head, scale=scale, soft_cap=cap)
            hidden = hidden.to(embeddings.weight.dtype)  # Some decoders end in float32.
            bias = embeddings.bias
            if self.images and self._masks_placeholders:
                bias = self.images.head_bias(embeddings)
            output = head(hidden, embeddings.weight, bias, own.labels, own.candidate_ids)
        else:
            output = self._values(hidden)
        return output if order is None else gather_output(output, order, self.mesh)

    def _plain_output(self, batch: MicroBatch, head: OutputHead) -> ModelOutput:
        """Use the model's own forward pass, with its own head."""
        if not self._has_logits():
            return self._values(self._hidden(batch)[batch.logit_indices])
        with self.routing.of(batch.inputs) as inputs:
            logits = self.module(**inputs, use_cache=False).logits
        logits = logits.flatten(0, 1)[batch.logit_indices]
        return head.from_logits(logits, batch.labels, batch.candidate_ids)

    def _has_logits(self) -> bool:
        return self.source.head == "tokens" and (self.stage is None or self.stage.last)

    def _values(self, hidden: Tensor) -> ModelOutput:
        if self.stage and not self.stage.last:  # This only gives the probe something to compare.
            return ModelOutput(values=hidden.float().norm(dim=1))
        return ModelOutput(values=self.module.score(hidden).float().sum(1))

    def _own_tensors(self) -> dict[str, Tensor]:
        renamed = self.stage.stored_as if self.stage else {}
        return {renamed.get(name, name): t for name, t in stored_tensors(self.module).items()}

    def _divide(self) -> None:
        layout, blocks = self.config.layout, self.blocks()
        config = self.module.config.get_text_config()
        if layout.tensor > 1:
            partial = [
                f"{path}.{name}"
                for path, block in blocks.items()
                for name in sharding.split_matrices(block, config, self.mesh.tensor)
            ]
            self.gradient_sums.append((self.mesh.tensor.get_group(), partial))
        sharding.shard(self.root, list(blocks.values()), self.mesh, self.config.dtype)
        names = list(self._own_tensors())
        if layout.replicas > 1:
            self.gradient_sums.append((self.mesh.replicas.get_group(), names))
        if self.stage:
            self.tied = [name for name in names if len(set(self.stage.holders[name])) > 1]
            self.gradient_sums.append((self.mesh.ends, self.tied))

    def _load(self, trainable: bool) -> list[Tensor]:
        """Read the weights. Returns a critic's new head, which the probe needs to be non-zero."""
        new_head, tensors, on_read = [], self._own_tensors(), self.config.on_weights_read
        missing = sharding.load_shards(self._whole, tensors, self.config.seed, on_read)
        if trainable and self.source.head == "score":  # A critic may start from a policy.
            for name in [name for name in missing if name.startswith("score.")]:
                new_head.append(local(self.module.get_parameter(name)).detach().fill_(0.1))
                missing.remove(name)
        check_complete(self._whole, missing)
        return new_head

    def _rewrite_blocks(self) -> None:
        """Apply `torch.compile` or our own norms and matmuls, and activation checkpointing."""
        for index, block in enumerate(self.blocks().values()):
            forward = block.forward
            if self.config.compile:  # Every micro-batch has another length.
                forward = torch.compile(forward, dynamic=True)
            else:
                fuse_norms(block)
                speed_up_linears(block)
            if index < self.config.recomputed_layers:
                forward = functools.partial(
                    checkpoint,
                    forward,
                    use_reentrant=False,
                    preserve_rng_state=False,
                    context_fn=self.routing.checkpoint_contexts,
                )
            block.forward = forward

    @torch.no_grad()
    def _choose_packing(self) -> Packing:
        """Take the family's fastest path that gives the outputs of the model's own forward pass."""
        packing, reason = self.family.packing(self._whole)
        if not self.config.share_prompts:
            packing = min(packing, Packing.PACKED)
        if rope_follows_length(self.module.config.get_text_config()):  # No short row shows it.
            packing, reason = Packing.NONE, "its rotary frequencies change with the length"
        self._use(Packing.NONE)
        rows = probe.probe_rows(self.module.config)
        alone = [self._packed(rows.select([row])) for row in range(len(rows))]
        expected = torch.cat([self.forward(each, OutputHead()).main for each in alone])
        while packing != Packing.NONE:
            fault = self._fault_of(packing, rows, expected)
            if not all_reduce_max(bool(fault)):
                break
            reason = fault or "another stage's layers do not allow it"
            packing = Packing.PADDED if packing > Packing.PADDED else Packing.NONE
        self.root.reshard()
        if packing >= Packing.PACKED:
            return packing
        if self.images:
            raise InputError(
                f"{self.source.folder} cannot be trained on images: {reason}. For text alone, set "
                "model.tower=none."
            )
        if self.config.layout.sequence > 1:
            raise InputError(
                f"{self.source.folder} cannot be trained on packed sequences: {reason}. "
                "Set train.sequence_parallel=1."
            )
        how = "in padded batches" if packing == Packing.PADDED else "one sequence at a time"
        log.warning("The model cannot be packed, since %s. It trains %s, more slowly.", reason, how)
        return packing

    def _fault_of(self, packing: Packing, rows: Batch, expected: Tensor) -> str | None:
        """Run the probe's rows on a fast path. Returns why that path is wrong, if it is."""
        try:
            if self._has_logits():
                self._use(Packing.NONE)
                tokens = rows["tokens"][None, :2].to(self.config.device)
                measure = functools.partial(probe.logit_transform, self.module, self._decoder)
                self._logit_transform = self.root(lambda: measure(tokens))
            self._use(packing)
            state = self._packed_state(batch := self._packed(rows))
            found = self.root(lambda: self._fast_output(batch, OutputHead(), state)).main
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Code that was not written for packing fails in its own way.
            self.root.reset_iter_state()
            is_known = isinstance(error, attention.UnsupportedAttention)
            return str(error) if is_known else f"it raises {first_line(error)!r}"
        if state and self._slides() and state["packed_attention"].windows_seen <= {None}:
            return "it applies its sliding window through a mask"
        if state and probe.leaks(
            self.module, lambda x: self.forward(self._packed(x), OutputHead()).main
        ):
            return "its state leaks from one sequence into the next"
        return probe.gap_between(found, expected, self.config.dtype)

    def _packed(self, rows: Batch) -> MicroBatch:
        packer = Packer(rows, self.family.inputs(rows), self.packing, len(rows["tokens"]))
        return packer.pack(range(len(rows)), self.config.device)

    def _slides(self) -> bool:
        """Say whether the config gives any of this rank's layers a sliding window."""
        config = self.module.config.get_text_config()
        kinds = list(getattr(config, "layer_types", None) or ())
        own = [kinds[index] for index in self.config.layout.layers_of(self.mesh.stage, len(kinds))]
        return bool(getattr(config, "sliding_window", None)) and (
            not kinds or "sliding_attention" in own
        )
