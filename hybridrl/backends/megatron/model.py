"""One rank's part of a model in Megatron's layers: loading, running and gathering it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from hybridrl.backends.hf.family import Packing
from hybridrl.backends.hf.meta_model import ModelSource, attention_span, build_meta_model
from hybridrl.backends.hf.names import stored_tensors, to_checkpoint
from hybridrl.backends.megatron import building
from hybridrl.backends.megatron.layers import PassState, RouteReplayer
from hybridrl.backends.megatron.names import TensorMap
from hybridrl.backends.megatron.shards import MasterWeights
from hybridrl.backends.trainer import RuntimeConfig
from hybridrl.backends.training.attention import Kernel, PackedAttention
from hybridrl.backends.training.head import OutputHead
from hybridrl.backends.training.loading import check_complete, read_weights
from hybridrl.backends.training.mesh import mesh_of
from hybridrl.backends.training.packing import padded
from hybridrl.backends.training.routes import RecordedRoutes
from hybridrl.backends.training.sequence_parallel import gather_output, own_slice
from hybridrl.backends.training.trainer import LossOf
from hybridrl.core.batch import Batch
from hybridrl.core.microbatch import MicroBatch, ModelOutput
from hybridrl.core.routes import ROUTES


class MegatronModel:
    """Implements `DividedModel`. Building it is a collective too."""

    def __init__(self, source: ModelSource, config: RuntimeConfig, kernel: Kernel) -> None:
        self.config, self._kernel, layout = config, kernel, config.layout
        self.mesh = mesh_of(layout, config.device, config.collective_timeout_s)
        self.packing = Packing.SHARED_PREFIXES if config.share_prompts else Packing.PACKED
        self.plain = plain = build_meta_model(source, torch.float32)
        """Transformers' model, without weights. It says what to build, and names the tensors."""
        plain.model.rotary_emb.to(config.device)
        self.attention_span = attention_span(plain.config)
        self.module = building.build(plain, config, self.mesh.stage)
        self._layers = layout.layers_of(self.mesh.stage, len(plain.model.layers))
        own_experts = (self.module.config.num_moe_experts or 0) // layout.expert
        self._names = TensorMap(
            shapes={name: each.shape for name, each in stored_tensors(plain).items()},
            head_size=self.module.config.kv_channels,
            tensor_rank=parallel_state.get_tensor_model_parallel_rank(),
            first_layer=self._layers.start,
            first_expert=parallel_state.get_expert_model_parallel_rank() * own_experts,
        )
        self.masters = MasterWeights(self.module, self._names, config)
        self.offloader = self.masters.offloader
        check_complete(plain, read_weights(plain, self.masters.tensors, config.on_weights_read))
        self.routing = RecordedRoutes()
        if config.replays_routes and own_experts:
            self._replay_routes()

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        return {"input_ids": batch["tokens"].long()} | self.routing.inputs(batch)

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        self.masters.gather()
        if torch.is_grad_enabled():
            self.masters.allocate_gradient()
        yield

    def run_round(self, microbatches: list[MicroBatch], head: OutputHead, loss_of: LossOf) -> None:
        def run(numbers: Iterator[int], _: Any) -> tuple[Tensor, Any]:
            self.config.on_progress()
            number = next(numbers)
            own, order = self.own_part(microbatches[number])
            hidden = self._hidden(own)
            if not self.module.post_process:
                return hidden, None
            output = self._output(hidden, own, head)
            loss = loss_of(
                number, output if order is None else gather_output(output, order, self.mesh)
            )
            # `gather_output` expects tensor ranks to average their gradients, and here they add.
            share = hidden.new_zeros(()) if loss is None else loss / self.config.layout.tensor
            return share, lambda share: (share, 0, None)

        get_forward_backward_func()(
            forward_step_func=run,
            data_iterator=iter(range(len(microbatches))),
            model=self.masters.wrapped,
            num_microbatches=len(microbatches),
            seq_length=0,  # Stages tell each other every micro-batch's length.
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )
        self.module.set_input_tensor(None)

    def own_part(self, batch: MicroBatch) -> tuple[MicroBatch, Tensor | None]:
        """Pad the inputs so that ranks can share them evenly, and take this rank's `own_slice`."""
        length, layout = batch.inputs["input_ids"].shape[1], self.config.layout
        length += -length % (layout.tensor * layout.sequence)
        inputs = {name: padded(each[0], length)[None] for name, each in batch.inputs.items()}
        return own_slice(replace(batch, inputs=inputs), self.mesh)

    def layer_inputs(self, own: MicroBatch) -> dict[str, Any]:
        """Return what each layer takes beside the hidden states."""
        angles = own.inputs["position_ids"][0, :, None] * self.plain.model.rotary_emb.inv_freq
        state = PassState(attention=PackedAttention(own.segments, self._kernel))
        if ROUTES in own.inputs:
            parts = own.inputs[ROUTES][0].chunk(self.config.layout.tensor)
            state.routes = parts[self._names.tensor_rank]
        rotation = angles.repeat(1, 2)[:, None, None]
        return {"attention_mask": None, "rotary_pos_emb": rotation, "packed_seq_params": state}

    def release(self) -> None:
        self.masters.release()
        parallel_state.get_global_memory_buffer().buffer.clear()

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        return to_checkpoint(self.plain, self.masters.whole, dtype)

    def without_adapters(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def blocks(self) -> dict[str, nn.Module]:
        names = (f"model.layers.{index}" for index in self._layers)
        return dict(zip(names, self.module.decoder.layers, strict=True))

    def _hidden(self, own: MicroBatch) -> Tensor:
        module, ids = self.module, own.inputs["input_ids"]
        embedded = module.embedding(ids, None) if module.pre_process else None
        return module.decoder(embedded, **self.layer_inputs(own))

    def _output(self, hidden: Tensor, own: MicroBatch, head: OutputHead) -> ModelOutput:
        """Run the head. Tensor ranks divide its tokens, so each needs the whole vocabulary."""
        module, vocabulary = self.module, self.plain.config.vocab_size
        is_tied = module.share_embeddings_and_output_weights
        weight = (
            module.shared_embedding_or_output_weight() if is_tied else module.output_layer.weight
        )
        if self.config.layout.tensor > 1:
            hidden, weight = map(gather_from_sequence_parallel_region, (hidden, weight))
            weight = weight[:vocabulary] if len(weight) > vocabulary else weight
        hidden = hidden[:, 0].index_select(0, own.logit_indices)
        return head(hidden, weight, None, own.labels, own.candidate_ids)

    def _replay_routes(self) -> None:
        settings = self.module.config
        numbers = [index for index, has_router in enumerate(settings.moe_layer_freq) if has_router]
        self.routing.layers = len(numbers)
        self.routing.choices = {(settings.moe_router_topk, settings.num_moe_experts)}
        for index, layer in zip(self._layers, self.module.decoder.layers, strict=True):
            if index in numbers:
                RouteReplayer(layer, numbers.index(index), self.routing)
