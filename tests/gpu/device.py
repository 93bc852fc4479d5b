"""The device of the tests marked `gpu`: the first GPU, or under --rehearse the CPU."""

import pytest
import torch

from tests import ranks

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
IN_HALF = {} if ON_GPU else {"model.dtype": "bfloat16"}
"""A recipe's layer that has a CPU compute as a GPU does by default."""
needs_cuda = pytest.mark.skipif(not ON_GPU, reason="needs a GPU's counters")
on_each_device = pytest.mark.parametrize(
    "device", [torch.device("cpu"), pytest.param(DEVICE, marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)


def in_a_process_group(device, function, *arguments):
    collectives = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    return ranks.on_ranks(1, function, *arguments, backend=collectives)[0]
