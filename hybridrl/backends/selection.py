"""Choosing the engine, the trainer, and the transport and attention kernel that suit a device."""

import torch

from hybridrl.backends.description import EngineDescription
from hybridrl.backends.engine import Engine, EngineSettings
from hybridrl.backends.fsdp.description import FsdpDescription
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.megatron.description import MegatronDescription
from hybridrl.backends.sglang.description import SglangDescription
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig, Trainer
from hybridrl.backends.training import attention, head
from hybridrl.backends.training.description import TrainerDescription
from hybridrl.backends.transformers.description import TransformersDescription
from hybridrl.backends.vllm.description import VllmDescription
from hybridrl.backends.weight_sync.transports import CudaIpc, SharedMemory, Transport
from hybridrl.core.devices import check_driver, flash_attn_error

ENGINES: dict[str, type[EngineDescription]] = {
    each.name: each for each in (SglangDescription, VllmDescription, TransformersDescription)
}
"""`rollout.engine=auto` takes the first of these that is automatic here and can run."""
USUAL_TRAINER = FsdpDescription()
"""It holds every model but a policy that is trained, for which `train.backend` chooses."""
TRAINERS: dict[str, TrainerDescription] = {
    each.name: each for each in (USUAL_TRAINER, MegatronDescription())
}


def transport_for(device: torch.device) -> Transport:
    return CudaIpc() if device.type == "cuda" else SharedMemory()


def attention_kernel_for(device: torch.device, dtype: torch.dtype) -> attention.Kernel:
    if device.type != "cuda" or dtype == torch.float32:
        return attention.sdpa_kernel
    if (major := torch.cuda.get_device_capability(device)[0]) < 8:
        return attention.sdpa_kernel
    if major == 9 and attention.activate_flash_attention_3():
        return attention.varlen_kernel
    return attention.varlen_kernel if flash_attn_error() else attention.flash_kernel


def start_trainer(
    source: ModelSource,
    config: RuntimeConfig,
    optimizer: OptimizerConfig | None = None,
    name: str = USUAL_TRAINER.name,
) -> Trainer:
    attention_kernel = attention_kernel_for(config.device, config.dtype)
    head_kernels = head.triton_kernels(config.device) if config.device.type == "cuda" else None
    return TRAINERS[name].start(source, config, optimizer, attention_kernel, head_kernels)


def start_engine(name: str, settings: EngineSettings) -> Engine:
    if settings.device.type == "cuda":
        check_driver()
    return ENGINES[name].start(settings)
