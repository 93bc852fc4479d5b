"""What is learnt from loaders of every kind, whose reads are plain to see."""

import pytest
import torch

from hybridrl.backends.weight_sync.parcels import Slice
from hybridrl.backends.weight_sync.reads import ReadRecorder
from tests.backends.weight_sync.links import CPU


def copy(*parts):
    for part in parts:
        torch.empty(part.shape).copy_(part)


def learnt(load, make=lambda: [("w", torch.randn(8, 6))]):
    recorder = ReadRecorder()
    with recorder.watching(make()) as tensors:
        kept = [load(tensor) for _, tensor in tensors]
    slices = recorder.slices(CPU)
    del kept
    return slices


LOADERS = {
    "rows": (lambda x: copy(x.narrow(0, 4, 4)), Slice(0, ((4, 4),))),
    "columns": (lambda x: copy(x.T[:3]), Slice(1, ((0, 3),))),
    "fused": (lambda x: copy(*(y[:2] for y in x.chunk(2))), Slice(0, ((0, 2), (4, 2)))),
    "heads": (lambda x: copy(x.view(2, 4, 6)[:, 3]), Slice(0, ((3, 1), (7, 1)))),
    "cut, then converted": (lambda x: copy(x[:2].double()), Slice(0, ((0, 2),))),
    "converted, then cut": (lambda x: copy(x.double()[:2]), None),
    "reshaped by a copy": (lambda x: copy(x.T.reshape(-1)[:8]), None),
    "in a list": (lambda x: torch.cat([x[:1], x[7:]]), Slice(0, ((0, 1), (7, 1)))),
    "a row and a column": (lambda x: copy(x[0], x[:, 0]), None),
    "also by NumPy": (lambda x: copy(x[:1]) or x[1:3].numpy().sum(), Slice(0, ((0, 3),))),
    "as a list": (lambda x: x.tolist(), None),
    "by its address": (lambda x: x.data_ptr(), None),
    "as another type": (lambda x: copy(x.view(torch.int16)[:1]), None),
    "kept for later": (lambda x: copy(x[:1]) or x[4:], None),
    "not at all": (lambda x: x.shape, Slice(0, ())),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_slice_holds_all_that_is_read(loader, mode):
    load, expected = LOADERS[loader]
    with mode():
        assert learnt(load).get("w") == expected


def test_experts_out_of_one_stack_share_a_slice_that_serves_them_all():
    starts, names = iter([1, 2, 1]), [f"mlp.experts.{number}.up" for number in range(3)]
    slices = learnt(
        lambda x: copy(x.narrow(0, next(starts), 2)),
        lambda: zip(names, torch.randn(3, 8, 6), strict=True),
    )
    assert slices == {"mlp.experts.*.up": Slice(0, ((1, 3),))}


def test_whole_numbers_come_whole_since_they_have_no_nan():
    assert learnt(lambda x: copy(x[:2]), lambda: [("table", torch.arange(8))]) == {}
