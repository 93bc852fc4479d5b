"""The part of hybridrl that runs inside each of vLLM's workers."""

import functools
import multiprocessing
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import (
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import layerwise

from hybridrl.errors import HybridRLError, WeightUpdateError
from hybridrl.models.files import lazy_weights, weight_files
from hybridrl.processes import die_with_parent
from hybridrl.resharding.protocol import Endpoint
from hybridrl.resharding.receiver import endpoint_for, receiving

# vLLM imports this module before it builds the model. A CPU build with oneDNN would keep a
# repacked copy of each linear weight, and go on using it after an update.
_custom_ops._supports_onednn = False
if multiprocessing.parent_process() is not None:
    die_with_parent()


class WeightReceiver:
    """Mixed into vLLM's worker class, which has these attributes."""

    device: torch.device
    rank: int
    vllm_config: Any
    model_runner: Any

    def receive_weights(self, endpoints: Sequence[Endpoint]) -> HybridRLError | None:
        """Errors are returned, since vLLM would turn one from another process into plain text."""
        try:
            endpoint = endpoint_for(endpoints, self.device, self.rank)
            with (
                receiving(endpoint, self.device) as tensors,
                set_current_vllm_config(self.vllm_config),
                torch.no_grad(),
            ):
                model = self.model_runner.get_model()
                config = self.vllm_config.model_config
                if self.device.type == "cpu":
                    _forget_expert_kernels(model)
                _reload(model, config, _of_known_shapes(tensors, config.model))
                if self.device.type == "cpu":
                    from hybridrl.generation import vllm_cpu

                    vllm_cpu.speed_up(model, self.model_runner.sampler)
        except HybridRLError as error:
            return error
        return None


def _of_known_shapes(
    tensors: Iterable[tuple[str, Tensor]], folder: str
) -> Iterator[tuple[str, Tensor]]:
    """vLLM cuts its part out of whatever it is given, so a tensor that is too large would pass."""
    shapes = _stored_shapes(folder)
    for name, tensor in tensors:
        if list(tensor.shape) != shapes.get(name, list(tensor.shape)):
            raise WeightUpdateError(f"{name} has shape {list(tensor.shape)}, not {shapes[name]}.")
        yield name, tensor


@functools.cache
def _stored_shapes(folder: str) -> dict[str, list[int]]:
    if not all(path.exists() for path in weight_files(folder)):
        return {}
    return {name: stored.get_shape() for name, stored in lazy_weights(folder)}


def _forget_expert_kernels(model: Any) -> None:
    """A CPU's kernel reads packed experts, and vLLM packs them only when it builds the kernel."""
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel = None


def _reload(model: Any, model_config: Any, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """vLLM's layerwise reload, which repacks weights for their kernels and writes them into the
    memory that CUDA graphs refer to. vLLM only logs what was left out, so that is checked here."""
    expected = {name for name, _ in model.named_parameters()}
    layerwise.initialize_layerwise_reload(model)
    try:
        written = model.load_weights(tensors)
        partial = [name for name, layer in model.named_modules() if _is_partly_loaded(layer)]
    except (ValueError, KeyError, AssertionError) as error:
        raise WeightUpdateError(f"vLLM has no place for a tensor: {error!s:.300}") from error
    finally:
        layerwise.finalize_layerwise_reload(model, model_config)
    if unwritten := sorted(expected - set(written)) + partial:
        raise WeightUpdateError(f"The update left {', '.join(unwritten[:5])} unwritten in vLLM.")


def _is_partly_loaded(layer: torch.nn.Module) -> bool:
    """A fused layer counts as written once any part has come: the query of its three, say."""
    if isinstance(layer, VocabParallelEmbedding) or is_deferred_attention_layer(layer):
        return False  # These wait for the end by design. An embedding has rows of padding.
    info = layerwise.get_layerwise_info(layer)
    return bool(info.can_load() and 0 < info.load_numel < info.load_numel_total)
