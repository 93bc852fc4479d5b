"""The part of hybridrl that runs inside each of vLLM's workers."""

import contextlib
import multiprocessing
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from vllm import _custom_ops
from vllm.compilation import decorators
from vllm.config import get_current_vllm_config_or_none, set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import layerwise, meta, utils
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from hybridrl.backends.weight_sync.expected import (
    TOWER,
    Shapes,
    check_room_for_biases,
    checked,
    some,
)
from hybridrl.backends.weight_sync.parcels import Slices
from hybridrl.backends.weight_sync.protocol import WeightStream
from hybridrl.backends.weight_sync.reads import ReadRecorder
from hybridrl.core.errors import (
    HybridRLError,
    UnsuitedEngineError,
    is_out_of_memory,
)
from hybridrl.core.processes import die_with_parent

# vLLM imports this module before it builds the model. A CPU build with oneDNN would keep a
# repacked copy of each linear weight, and go on using it after an update.
_custom_ops._supports_onednn = False  # noqa: SLF001 (it has no public switch)
_support_torch_compile = decorators._support_torch_compile  # noqa: SLF001


def _sparing_transformers(kind: type, *args: Any) -> type:
    """Leave a class of transformers' as it is, unless vLLM is going to compile it.

    vLLM rewrites such a class in place, after which a trainer in this process cannot build it.
    """
    config = get_current_vllm_config_or_none()
    if issubclass(kind, PreTrainedModel) and config and config.model_config.enforce_eager:
        return kind
    return _support_torch_compile(kind, *args)


decorators._support_torch_compile = _sparing_transformers  # noqa: SLF001
if multiprocessing.parent_process() is not None:
    die_with_parent()

# These models' loaders copy straight into parameters, which does nothing on the meta device,
# where the layerwise reload keeps a layer until all of it has come.
_LOADED_IN_PLACE = ("gpt_oss",)

_INSIDE = "vision_model"

_Tensors = Iterable[tuple[str, Tensor]]


class WeightReceiver:
    """Mixed into vLLM's worker class, which has these attributes."""

    device: torch.device
    rank: int
    vllm_config: Any
    model_runner: Any

    _own_slices: Slices | None = None
    """What this rank reads of each tensor. Its first update comes whole, and shows that."""

    def receive_weights(self, weights: WeightStream, shapes: Shapes) -> HybridRLError | None:
        """Load an update. Return any error, since vLLM would turn a raised one into plain text."""
        ranks = self.vllm_config.parallel_config.world_size
        recorder = ReadRecorder() if ranks > 1 and self._own_slices is None else None
        try:
            with (
                weights.open(self.device, self.rank, self._own_slices) as tensors,
                set_current_vllm_config(self.vllm_config),
                torch.no_grad(),
                contextlib.ExitStack() as stack,
            ):
                model = self.model_runner.get_model()
                check_room_for_biases("vLLM", model, shapes, ranks)
                if self.device.type == "cpu":
                    from hybridrl.backends.vllm import cpu

                    stack.enter_context(cpu.reloading(self.model_runner))
                with (
                    recorder.watching(tensors)
                    if recorder
                    else contextlib.nullcontext(tensors) as watched
                ):
                    reload(model, self.vllm_config.model_config, watched, shapes)
                for buffer in getattr(model, "deepstack_input_embeds", ()):
                    buffer.zero_()  # Qwen3-VL adds these in every pass, and sleep discards them.
                if recorder:
                    self._own_slices = recorder.slices(self.device)
        except HybridRLError as error:
            return error
        return None


def reload(model: Any, model_config: Any, tensors: _Tensors, shapes: Shapes) -> None:
    """Write an update into the memory that CUDA graphs refer to, repacked for vLLM's kernels.

    Raises WeightUpdateError unless each tensor of `shapes` comes once with that shape, and vLLM
    fills every parameter from them. vLLM itself only logs what was left out.
    """
    in_place = model_config.hf_config.model_type in _LOADED_IN_PLACE
    load = _load_in_place if in_place else _load_layerwise
    try:
        unwritten = load(model, model_config, _with_towers_names(model, checked(tensors, shapes)))
    except (ValueError, KeyError, AssertionError, RuntimeError) as error:
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise
        raise UnsuitedEngineError(f"vLLM has no place for a tensor: {error!s:.300}.") from error
    if unwritten:
        raise UnsuitedEngineError(f"The update left {some(unwritten)} unwritten in vLLM.")


def _with_towers_names(model: Any, tensors: _Tensors) -> _Tensors:
    """transformers 5 saves CLIP and SigLIP without a level that vLLM and published files have."""
    if not hasattr(getattr(model, "vision_tower", None), _INSIDE):
        return tensors
    return (
        (name if _INSIDE in name else name.replace(TOWER, f"{TOWER}{_INSIDE}."), tensor)
        for name, tensor in tensors
    )


def _load_layerwise(model: Any, model_config: Any, tensors: _Tensors) -> list[str]:
    """Load through vLLM's layerwise reload, and return the names of what it did not fill."""
    untied = {name for name, _ in model.named_parameters()}
    layerwise.initialize_layerwise_reload(model)
    # That has taken away the parameters that vLLM derives from others, as in latent attention.
    expected = untied & {name for name, _ in model.named_parameters()}
    try:
        written = set(model.load_weights(tensors))
        owners = {name.rpartition(".")[0] for name in expected}
        waiting = [name for name in owners if _still_waits(model.get_submodule(name))]
    finally:
        layerwise.finalize_layerwise_reload(model, model_config)
    return sorted(expected - written) or sorted(waiting)


def _still_waits(layer: torch.nn.Module) -> bool:
    """Tell whether a layer lacks elements. vLLM reports it as written once any part has come."""
    info = layerwise.get_layerwise_info(layer)
    if not info.can_load():
        return False
    if isinstance(layer, VocabParallelEmbedding):  # A rank may hold nothing but padding.
        return not info.loaded_weights
    return info.load_numel < sum(
        utils.get_tensor_load_numel(parameter)
        for name, parameter in layer.named_parameters(recurse=False)
        if name not in meta.SKIP_LOAD_TENSORS
    )


def _load_in_place(model: Any, model_config: Any, tensors: _Tensors) -> list[str]:
    """Load as vLLM does at its start, and return the parameters that were not wholly written."""
    parameters = dict(model.named_parameters())
    for parameter in parameters.values():
        parameter.fill_(torch.nan)
    model.load_weights(tensors)
    unwritten = [name for name, parameter in parameters.items() if parameter.max().isnan()]
    process_weights_after_loading(model, model_config, next(model.parameters()).device)
    return unwritten
