import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from hybridrl.backends.weight_sync import protocol
from hybridrl.backends.weight_sync.parcels import Slice
from hybridrl.backends.weight_sync.protocol import (
    Endpoint,
    WeightSender,
    WeightStream,
    as_bytes,
    checksum,
    receiving,
)
from hybridrl.backends.weight_sync.transports import CudaIpc, SharedMemory
from hybridrl.core.errors import WeightUpdateError, WorkerLostError
from tests.backends.weight_sync.links import CPU, awkward_tensors, sent

_queued = threading.local()


class Deferred(SharedMemory):
    """As on a GPU, nothing has been copied until someone waits for it."""

    def copy(self, target, source):
        vars(_queued).setdefault("copies", []).append((target, source))

    def synchronize(self, device):
        for target, source in vars(_queued).pop("copies", []):
            target.copy_(source)


class Corrupting(SharedMemory):
    def copy(self, target, source):
        target.copy_(source)
        if len(target) == 4096 and threading.current_thread() is not threading.main_thread():
            target[77] ^= 1


def receive_all(endpoint):
    with receiving(endpoint, CPU) as tensors:
        return dict(tensors)


@pytest.mark.parametrize("transport", [SharedMemory(), Deferred()])
@pytest.mark.parametrize("bucket_bytes", [12, 1001, 4096, 2**20])
def test_tensors_arrive_whole_through_buckets_of_any_size(transport, bucket_bytes):
    tensors = awkward_tensors()
    received = sent(tensors.items(), receive_all, transport, bucket_bytes)
    assert list(received) == list(tensors)
    torch.testing.assert_close(received, tensors, rtol=0, atol=0)


def test_cuda_ipc_within_one_process_hands_the_buckets_over_directly():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("synchronize", "release"):
            patch.setattr(CudaIpc, name, lambda *_: None)
        received = sent(awkward_tensors().items(), receive_all, CudaIpc())
    torch.testing.assert_close(received, awkward_tensors(), rtol=0, atol=0)


def test_one_flipped_bit_stops_the_update():
    with pytest.raises(WeightUpdateError, match="large changed on its way"):
        sent(awkward_tensors().items(), receive_all, Corrupting())


def test_each_side_waits_for_the_device_once_a_bucket_however_many_tensors_it_holds(monkeypatch):
    waits = []
    monkeypatch.setattr(SharedMemory, "synchronize", lambda *_: waits.append(None))
    tensors = {str(number): torch.full((8,), float(number)) for number in range(200)}
    torch.testing.assert_close(sent(tensors.items(), receive_all, bucket_bytes=4096), tensors)
    assert len(waits) == 2 * 2


def experts(count=64):
    """Two layers, as a trainer sends them: all gates and ups by turns, and then all downs."""
    tensors = {}
    for layer in range(2):
        for kinds, shape in ((("gate", "up"), (4, 6)), (("down",), (6, 4))):
            names = [f"{layer}.experts.{x}.{kind}" for x in range(count) for kind in kinds]
            tensors |= {name: torch.randn(shape) for name in names}
        tensors[f"{layer}.router"] = torch.randn(6, 4)
    return tensors


@pytest.mark.parametrize(("bucket_bytes", "parcels"), [(2**20, 6), (96 * 32, 14), (50, 386)])
def test_experts_travel_in_stacks_no_larger_than_a_bucket(monkeypatch, bucket_bytes, parcels):
    summed, tensors = [], experts()
    monkeypatch.setattr(protocol, "checksum", lambda data: summed.append(None) or checksum(data))
    received = sent(tensors.items(), receive_all, Deferred(), bucket_bytes)
    assert list(received) == list(tensors) and len(summed) == 2 * parcels
    torch.testing.assert_close(received, tensors, rtol=0, atol=0)


def test_one_flipped_bit_in_a_stack_stops_the_update():
    tensors = [(f"experts.{number}.up", torch.randn(256)) for number in range(4)]
    with pytest.raises(WeightUpdateError, match=r"experts.0.up or one of the next 3 tensors"):
        sent(tensors, receive_all, Corrupting())


@pytest.mark.parametrize("bucket_bytes", [12, 1001, 2**20])
def test_a_receiver_gets_its_slices_and_nothing_else(bucket_bytes):
    tensors = awkward_tensors() | experts(3)
    slices = {
        "large": Slice(0, ((3, 10), (50, 47))),
        "turned": Slice(1, ((96, 1),)),
        "half": Slice(0, ((1, 2),)),
        "exact": Slice(0, ()),
        "0.experts.*.gate": Slice(0, ((2, 2),)),
        "0.experts.*.down": Slice(1, ((0, 2),)),
    }
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    unsent = [expected["large"][:3], expected["large"][13:50], expected["turned"][:, :96]]
    unsent += [expected["half"][:1], expected["half"][3:], expected["exact"]]
    for number in range(3):
        unsent.append(expected[f"0.experts.{number}.gate"][:2])
        unsent.append(expected[f"0.experts.{number}.down"][:, 2:])
    for part in unsent:
        part.fill_(torch.nan)
    sender = WeightSender(Deferred(), CPU, bucket_bytes, 60)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(sender.send, tensors.items())
        with receiving(sender.endpoint, CPU, slices) as arriving:
            received = dict(arriving)
    torch.testing.assert_close(received, expected, rtol=0, atol=0, equal_nan=True)
    assert sender.sent_bytes == sum(x.nbytes for x in tensors.values()) - sum(
        part.nbytes for part in unsent
    )


def test_the_checksum_feels_the_order_of_blocks():
    data = as_bytes(torch.randn(2, 1024))
    assert checksum(data) != checksum(data.roll(4096))


def test_the_engines_error_reaches_the_trainer_too():
    def refuse(endpoint):
        with pytest.raises(ValueError), receiving(endpoint, CPU) as tensors:
            next(tensors)
            raise ValueError("no such layer")

    with pytest.raises(WeightUpdateError, match="no such layer"):
        sent(awkward_tensors().items(), refuse)


def test_an_engine_that_leaves_tensors_unread_is_an_error():
    def read_one(endpoint):
        with receiving(endpoint, CPU) as tensors:
            next(tensors)

    with pytest.raises(WeightUpdateError, match="stopped reading before none"):
        sent(awkward_tensors().items(), read_one)


def test_a_trainer_that_fails_midway_is_noticed():
    def failing():
        yield "first", torch.zeros(4096)
        raise ZeroDivisionError

    with pytest.raises(WorkerLostError, match="trainer left"):
        sent(failing(), receive_all)


def test_a_process_without_the_key_gets_nothing():
    def intrude(endpoint):
        with pytest.raises(AuthenticationError):
            Client(endpoint.address, "AF_UNIX", b"guess")

    with pytest.raises(AuthenticationError):
        sent(awkward_tensors().items(), intrude)


@pytest.mark.parametrize("depth", [4, 64])
def test_memory_is_two_buckets_and_a_few_tensors_at_any_depth(depth):
    alive, most = weakref.WeakSet(), []

    class Counting(SharedMemory):
        def share(self, connection, size, device):
            buckets.append(size)
            return super().share(connection, size, device)

        def __reduce__(self):
            return SharedMemory, ()

    def layers():
        for index in range(depth):
            alive.add((tensor := torch.randn(5000)).untyped_storage())
            yield str(index), tensor

    def load(endpoint):
        with receiving(endpoint, CPU) as tensors:
            for _, tensor in tensors:
                alive.add(tensor.untyped_storage())
                most.append(len(alive))

    buckets = []
    sent(layers(), load, Counting())
    assert buckets == [4096, 4096]
    assert len(most) == depth and max(most) <= 4  # Two on each side.


def test_an_engine_worker_finds_its_trainer_by_the_gpus_uuid(monkeypatch):
    endpoints = [Endpoint(name, b"", f"GPU-{name}", 1) for name in "abc"]
    monkeypatch.setattr(protocol, "uuid_of", lambda device: "GPU-c")
    assert WeightStream(endpoints).endpoint_for(CPU, rank=0).address == "c"
    with pytest.raises(WeightUpdateError, match="No trainer rank is on GPU GPU-c"):
        WeightStream(endpoints[:2]).endpoint_for(CPU, rank=0)


def test_the_ipc_handle_has_its_device_where_we_rewrite_it():
    names = list(inspect.signature(rebuild_cuda_tensor).parameters)
    assert names[CudaIpc.DEVICE_ARGUMENT] == "storage_device"
