"""SGLang giving its memory back between steps, and taking weights over CUDA IPC."""

import pytest
import torch

from hybridrl.backends.sglang.support import sglang_folder
from tests.gpu.device import ON_GPU
from tests.gpu.engines import check_learning, check_sleep_and_wake

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not sglang_folder(ON_GPU), reason="needs SGLang")]
SIZES = {"head_dim": 64}  # The smallest that FlashInfer takes.


def test_sleep_and_wake(tiny_model, record_property):
    check_sleep_and_wake("sglang", tiny_model, record_property, **SIZES)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_learns(ranks, tiny_model, tmp_path, record_property):
    if ON_GPU and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    check_learning("sglang", ranks, tiny_model(**SIZES), tmp_path, record_property)
