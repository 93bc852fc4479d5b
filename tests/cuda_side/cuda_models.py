"""vLLM's CUDA model classes, built from the product's arguments. Import it after `imitate`."""

import dataclasses
import gc

import torch
import torch.distributed as dist
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import get_model

from hybridrl.backends.vllm import worker
from hybridrl.backends.vllm.arguments import engine_arguments
from hybridrl.backends.weight_sync.parcels import pack, unpack
from hybridrl.backends.weight_sync.reads import ReadRecorder

# Copies in the host's memory, and room that Gemma 4 fills anew in each step before it reads it.
_NOT_KEPT = ("_cpu", ".per_layer_embeddings")


def config_for(settings):
    return EngineArgs(**engine_arguments(settings)).create_engine_config()


class Model:
    """One rank's part of a model, with the weights that `load_format` gives it."""

    def __init__(self, settings, rank=0, load_format="dummy"):
        arguments = {**settings.engine_args, "load_format": load_format, "use_tqdm_on_load": False}
        self.config = config_for(dataclasses.replace(settings, engine_args=arguments))
        self.config.load_config.device = "cpu"
        become(rank, settings.tensor_parallel)
        rotary_embedding._ROPE_DICT.clear()  # Two models would share these modules.
        gc.freeze()  # vLLM collects twice in each load, which takes longer than the load.
        with set_current_vllm_config(self.config):
            self.module = get_model(vllm_config=self.config)
        self.slices = None if settings.tensor_parallel > 1 else {}

    def tensors(self):
        """Find what lies on the GPU: parameters, buffers, and layers' and kernels' attributes."""
        found = {}
        for path, layer in self.module.named_modules():
            if getattr(layer, "has_weight", True):  # A norm without one keeps ones, and reads none.
                found |= {f"{path}.{name}": t for name, t in _tensors_of(layer, depth=4)}
        return {name: t for name, t in found.items() if not name.endswith(_NOT_KEPT)}

    def addresses(self):
        return {name: tensor.data_ptr() for name, tensor in self.tensors().items()}

    def sleep_and_wake(self):
        """Lose all of the weights' memory, as at level 2. vLLM saves and restores the buffers."""
        saved = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        for tensor in self.tensors().values():
            tensor.untyped_storage().fill_(0xFF)
        for name, buffer in self.module.named_buffers():
            buffer.data.copy_(saved[name])

    def reload(self, tensors, shapes):
        """Load an update. As in a run, one of several ranks gets only its first update whole."""
        parcels = pack(tensors, [self.slices or {}], 2**20)
        copies = (each for label, parcel in parcels for each in unpack(label, parcel.clone()))
        with set_current_vllm_config(self.config), torch.no_grad():
            if self.slices is not None:
                return worker.reload(self.module, self.config.model_config, copies, shapes)
            with (recorder := ReadRecorder()).watching(copies) as watched:
                worker.reload(self.module, self.config.model_config, watched, shapes)
        self.slices = recorder.slices(torch.device("cpu"))


def _tensors_of(owner, depth):
    members = dict(vars(owner))
    if isinstance(owner, torch.nn.Module):
        members |= owner._parameters | owner._buffers
    for name, member in members.items():
        if isinstance(member, torch.Tensor):
            yield name, member
        elif depth and _is_kernel(member):
            yield from ((f"{name}.{inner}", t) for inner, t in _tensors_of(member, depth - 1))


def _is_kernel(member):
    kinds = "vllm.v1.attention", "vllm.model_executor"
    plain = hasattr(member, "__dict__") and not isinstance(member, torch.nn.Module)
    return plain and type(member).__module__.startswith(kinds)


def become(rank, size):
    """Give this process a rank's place in vLLM's groups. Loading runs no collective."""
    for name in ("_WORLD", "_TP", "_ETP", "_EP", "_PP", "_DP", "_PCP", "_DCP"):
        group = object.__new__(parallel_state.GroupCoordinator)
        ranks = list(range(size)) if name in ("_WORLD", "_TP", "_ETP", "_EP") else [rank]
        group.rank, group.local_rank, group.ranks = rank, rank, ranks
        group.rank_in_group, group.world_size = ranks.index(rank), len(ranks)
        group.device_group = group.cpu_group = dist.ProcessGroup(ranks.index(rank), len(ranks))
        group.device_communicator, group.destroy = None, lambda: None
        setattr(parallel_state, name, group)
