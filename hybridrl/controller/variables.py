"""The environment variables of a worker's process."""

import os
import re
from collections.abc import Mapping, Sequence

from hybridrl.controller import network

_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def variables_for(gpus: Sequence[str], threads: int, one_node: bool) -> dict[str, str]:
    variables = {
        **network.passed_on(os.environ),
        "OMP_NUM_THREADS": str(threads),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "TOKENIZERS_PARALLELISM": "false",
        "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for large tensors, which then fault less.
        **allocator_settings(os.environ),
    }
    if one_node:
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return variables


def allocator_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Without expandable segments, which break vLLM's sleep, and CUDA IPC in a plain container."""
    return {
        name: re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", value)
        for name, value in environment.items()
        if name in _ALLOCATOR
    }
