"""The float32 weights, which Megatron's distributed optimizer divides among the data ranks."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import AdamOptimizerConfig, get_megatron_optimizer
from torch import Tensor

from hybridrl.backends.megatron.names import Place, TensorMap, pieces_of
from hybridrl.backends.trainer import RuntimeConfig
from hybridrl.backends.training.offload import Offloader
from hybridrl.backends.training.pieces import Corner, PiecedTensor


class FlatShard(NamedTuple):
    """A stretch of one of this rank's parameters, flattened."""

    values: Tensor
    start: int
    shape: torch.Size
    place: Place
    copies: int
    """The number of ranks that hold it."""
    is_first_copy: bool


class MasterWeights:
    """The layers' own parameters are a cast of these, which exists only while passes need it."""

    def __init__(self, module: Any, names: TensorMap, config: RuntimeConfig) -> None:
        self._names, self._config = names, config
        places = {p: names.place_of(name, p.shape) for name, p in module.named_parameters()}
        for parameter, place in places.items():
            # Megatron marks experts only under expert parallelism. Without it, tensor ranks would
            # not add up their gradients of the same expert.
            parameter.allreduce = not place.is_expert
            # The wrapper copies each into a buffer of its own, beside which it would take memory.
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True
        )
        self.wrapped = DistributedDataParallel(module.config, settings, module)
        self._buffers = [*self.wrapped.buffers, *self.wrapped.expert_parallel_buffers]
        self.free_gradient()
        with torch.no_grad():
            self._optimizers = get_megatron_optimizer(
                AdamOptimizerConfig(lr=0.0, use_distributed_optimizer=True),
                [self.wrapped],
                config_overrides={},
                use_gloo_process_groups=False,
            ).chained_optimizers
        self.shards = [x for each in self._optimizers for x in self._shards_of(each, places)]
        self.offloader = Offloader((each.values for each in self.shards), config.device)
        self.tensors = self.by_name(self.shards, lambda values: values)
        self._sent = self.by_name([x for x in self.shards if x.is_first_copy], lambda x: x)
        self.release()

    def by_name(
        self, shards: list[FlatShard], alike: Callable[[Tensor], Tensor]
    ) -> dict[str, PiecedTensor]:
        """View what is `alike` each shard's values as parts of transformers' tensors."""
        found: dict[str, dict[Corner, Tensor]] = defaultdict(dict)
        for values, start, shape, place, *_ in shards:
            for name, corner, piece in pieces_of(place, shape, start, alike(values)):
                found[name][corner] = piece
        return {name: PiecedTensor(self._names.shapes[name], x) for name, x in found.items()}

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        """Gather one of transformers' tensors on every rank, as a sum of parts and zeros."""
        self._config.on_progress()
        tensor = torch.zeros(self._names.shapes[name], dtype=dtype, device=self._config.device)
        boxes = self._sent[name].boxes() if name in self._sent else ()
        for _, of_a_shard in itertools.groupby(boxes, lambda box: box[1].untyped_storage()):
            pieces = list(of_a_shard)
            with self.offloader.onloaded(pieces[0][1]):
                for index, piece in pieces:
                    tensor[index] = piece
        if dist.get_world_size() > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self) -> None:
        """Make the layers' parameters from all data ranks' shards, unless they exist."""
        if _allocate([each.param_data for each in self._buffers]):
            for optimizer in self._optimizers:
                optimizer._copy_main_params_to_model_params()  # noqa: SLF001
            self.wrapped.start_param_sync()

    def release(self) -> None:
        for each in self._buffers:
            each.param_data.untyped_storage().resize_(0)

    def allocate_gradient(self) -> None:
        if _allocate([each.grad_data for each in self._buffers]):
            self.wrapped.zero_grad_buffer()

    def reduce_gradient(self) -> None:
        """Sum the gradient over ranks, and give each shard its part as `grad`."""
        self.release()  # The step outdates them, and its moments may need the room.
        finalize_model_grads([self.wrapped])
        for optimizer in self._optimizers:
            optimizer.prepare_grads()

    def free_gradient(self) -> None:
        for each in self._buffers:
            each.grad_data.untyped_storage().resize_(0)

    def _shards_of(self, optimizer: Any, places: dict[Any, Place]) -> Iterator[FlatShard]:
        parameters = optimizer.model_fp32_groups + optimizer.model_float16_groups
        masters = optimizer.shard_fp32_groups + optimizer.shard_fp32_from_float16_groups
        for group, shards in zip(parameters, masters, strict=True):
            for index, parameter in enumerate(group):
                if parameter.dtype == torch.float32:  # It views memory that is to be freed.
                    shards[index] = shards[index].detach().clone()
                start = optimizer._get_model_param_range_map(parameter)["param"].start  # noqa: SLF001
                place, copies, is_first = places[parameter], 1, True
                if place.is_undivided:
                    copies, is_first = self._config.layout.tensor, self._names.tensor_rank == 0
                elif getattr(parameter, "shared_embedding", False):  # Two stages hold it.
                    copies, is_first = 2, self._names.first_layer == 0
                yield FlatShard(shards[index], start, parameter.shape, place, copies, is_first)


def _allocate(buffers: list[Tensor]) -> bool:
    """Give freed buffers their memory again. Returns whether any lacked it."""
    freed = [each for each in buffers if not each.untyped_storage().nbytes()]
    for each in freed:
        each.untyped_storage().resize_(each.nbytes)
    return bool(freed)
