"""Each rank's slices, learnt from vLLM's CPU classes and held to vLLM's own load of a checkpoint.

One process plays every rank in turn. tests/cuda_side holds the CUDA classes to the same.
"""

import dataclasses
import os
from unittest import mock

import pytest
import torch

from hybridrl.backends.engine import EngineSettings
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.vllm.arguments import environment
from hybridrl.backends.vllm.engine import update_shapes
from hybridrl.backends.weight_sync.parcels import pack
from tests.backends.engines import families as published
from tests.backends.weight_sync.links import CPU
from tests.cuda_side import cards, families
from tests.cuda_side.test_reload import save_published
from tests.runs import needs_vllm

pytestmark = needs_vllm
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def in_vllm():
    with cards.process() as process:
        yield lambda *call: process.submit(*call).result(300)


def shares_of_exact_updates(settings, shapes, first, second, folder):
    """Give each rank `first` whole and `second` in slices. Return the share that each was sent."""
    torch.set_num_threads(1)
    os.environ.update(environment("cpu"))
    from vllm.model_executor.models import registry
    from vllm.v1.worker import cpu_worker  # noqa: F401 (it fits PyTorch to a CPU)

    from hybridrl.backends.vllm import cpu
    from tests.cuda_side.cuda_models import Model

    registry._run_in_subprocess = lambda inspect: inspect()  # It would import vLLM again.
    shares = []
    for rank in range(settings.tensor_parallel):
        model = Model(settings, rank, "auto")  # No update writes a layer that is all padding.
        for tensors in (first, second):
            with torch.no_grad(), cpu.reloading(mock.Mock(get_model=lambda m=model: m.module)):
                model.reload(tensors, shapes)
        stored = Model(dataclasses.replace(settings, source=ModelSource(folder)), rank, "auto")
        found, expected = (dict(each.module.named_parameters()) for each in (model, stored))
        assert found.keys() == expected.keys()
        wrong = [name for name in found if not torch.equal(found[name], expected[name])]
        assert not wrong, wrong
        sent = sum(parcel.nbytes for _, parcel in pack(second, [model.slices], 2**20))
        shares.append(sent / sum(tensor.nbytes for _, tensor in second))
    return shares


def shares(in_vllm, folders, ranks, dtype=torch.float32):
    settings = EngineSettings(ModelSource(folders[0]), CPU, dtype, 256, tensor_parallel=ranks)
    updates = [families.update_from(folder, dtype) for folder in folders]
    shapes = update_shapes(settings.source)
    return in_vllm(shares_of_exact_updates, settings, shapes, *updates, folders[1])


_QUICK = ("qwen3_tied_with_stored_head", "qwen3_moe", "phi3")


@pytest.mark.parametrize(
    "family",
    [x if x in _QUICK else pytest.param(x, marks=slow) for x in families.FAMILIES],
)
def test_each_of_two_ranks_is_updated_exactly_from_about_half(in_vllm, tmp_path, family):
    folders = [families.save_model(tmp_path / n, family, int(n), torch.float32) for n in "01"]
    assert max(shares(in_vllm, folders, 2)) < 0.6


def test_ranks_that_share_a_head_of_keys_or_hold_only_padding_are_updated_exactly(
    in_vllm, tmp_path
):
    folders = [families.save_model(tmp_path / n, "qwen2_tied", int(n), torch.float32) for n in "01"]
    assert max(shares(in_vllm, folders, 4)) < 0.35


@slow
@pytest.mark.parametrize(
    "family", [name for name, (engine, _) in published.ON_A_CPU.items() if "vllm" in engine]
)
def test_a_published_family_is_updated_exactly_from_slices(in_vllm, tmp_path, family):
    dtype = torch.bfloat16 if "bfloat16" in published.ON_A_CPU[family][0] else torch.float32
    folders = [save_published(tmp_path / n, family, int(n), dtype) for n in "01"]
    assert max(shares(in_vllm, folders, 2, dtype)) < 0.6
