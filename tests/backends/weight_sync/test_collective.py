"""From one trainer through two relays, whose engines want different slices, or die."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from hybridrl.backends.weight_sync.collective import Broadcast
from hybridrl.backends.weight_sync.parcels import Slice
from hybridrl.backends.weight_sync.protocol import WeightSender, receiving
from hybridrl.backends.weight_sync.transports import SharedMemory

CPU, BUCKET = torch.device("cpu"), 1000


def tensors_of(version):
    draws = torch.Generator().manual_seed(version)
    return [(f"t{size}", torch.randn(size, generator=draws)) for size in (3, 900, 250, 0, 97)]


def read(endpoint, most=None, slices=None):
    with receiving(endpoint, CPU, slices) as tensors:
        if most is not None:
            [next(tensors) for _ in range(most)]
            raise EOFError
        return list(tensors)


def joined(folder, threads):
    def join(rank):
        store = dist.FileStore(f"{folder}/store", 3)
        return Broadcast(store, rank, 3, SharedMemory(), CPU, BUCKET, 30)

    return threads.map(join, range(3))


@pytest.mark.parametrize("tensors_read", [None, 0, 2, 5], ids=lambda count: f"dies after {count}")
def test_an_engine_that_dies_spoils_neither_the_others_update_nor_the_next(
    tensors_read, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(5) as threads:
        trainer, *relays = joined(folder, threads)
        senders = [WeightSender(SharedMemory(), CPU, BUCKET, 30) for _ in relays]
        for version in range(2):
            gone = threading.Event()
            calls = [
                threads.submit(trainer.send, tensors_of(version)),
                threads.submit(relays[0].relay, senders[0], lambda: True),
                threads.submit(relays[1].relay, senders[1], lambda gone=gone: not gone.is_set()),
            ]
            readers = [threads.submit(read, each.endpoint) for each in senders[: version + 1]]
            if version == 0:
                if tensors_read is not None:
                    assert threads.submit(read, senders[1].endpoint, tensors_read).exception()
                gone.set()
            for reader in readers:
                torch.testing.assert_close(dict(reader.result()), dict(tensors_of(version)))
            assert [call.result() for call in calls] == [None] * 3
        del trainer, relays


@pytest.mark.parametrize(
    ("wanted", "given", "broadcast"),
    [
        ([(0, 400), (400, 500)], [(0, 400), (400, 500)], 900),
        ([(0, 400), (0, 400)], [(0, 400), (0, 400)], 400),
        ([(0, 400), None], [(0, 900), (0, 900)], 900),
    ],
    ids=["two ranks", "two replicas", "a new replica"],
)
def test_each_slice_is_broadcast_once_and_given_to_those_who_want_it(
    wanted, given, broadcast, monkeypatch, tmp_path
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    tensors, sizes = dict(tensors_of(0)), []
    with ThreadPoolExecutor(5) as threads:
        trainer, *relays = joined(tmp_path, threads)
        send = trainer._send_metadata
        trainer._send_metadata = lambda all: sizes.extend(x.size for x in all or ()) or send(all)
        senders = [WeightSender(SharedMemory(), CPU, BUCKET, 30) for _ in relays]
        calls, readers = [threads.submit(trainer.send, tensors.items())], []
        for relay, sender, run in zip(relays, senders, wanted, strict=True):
            slices = {"t900": Slice(0, (run,))} if run else None
            calls.append(threads.submit(relay.relay, sender, lambda: True))
            readers.append(threads.submit(read, sender.endpoint, slices=slices))
        assert [call.result() for call in calls] == [None] * 3
    for reader, sender, (start, length) in zip(readers, senders, given, strict=True):
        part = torch.full((900,), torch.nan)
        part[start : start + length] = tensors["t900"][start : start + length]
        expected = tensors | {"t900": part}
        torch.testing.assert_close(dict(reader.result()), expected, rtol=0, atol=0, equal_nan=True)
        assert sender.sent_bytes == 4 * (350 + length)
    assert sum(sizes) == 4 * (350 + broadcast)
