"""Weight sync to dedicated generators: a trainer rank broadcasts to a relay on each device.

An NCCL group breaks if any member dies, so a relay process joins the broadcast in the engine's
place. It receives straight into the buckets that it shares with the engine, which verifies the
trainer's own checksums. A broadcast holds each slice that its engines want once, and a relay shows
its engine only that engine's own.
"""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hybridrl.backends.weight_sync.parcels import Slices
from hybridrl.backends.weight_sync.protocol import Piece, WeightSender, fill_buckets
from hybridrl.backends.weight_sync.transports import Transport
from hybridrl.core.errors import WeightUpdateError, WorkerLostError
from hybridrl.core.processes import waiting_for_peer


class Broadcast:
    """Rank 0 sends. Its groups stand outside `torch.distributed`'s world, which is the role's."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        transport: Transport,
        device: torch.device,
        bucket_bytes: int,
        timeout_s: float,
    ) -> None:
        self._transport, self._device, self._bucket_bytes = transport, device, bucket_bytes
        timeout = timedelta(seconds=timeout_s)
        self._control_group: Any = dist.ProcessGroupGloo(
            dist.PrefixStore("w", store), rank, size, timeout
        )
        self._data_group: Any = self._control_group
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout  # noqa: SLF001 (PyTorch sets it this way too)
            self._data_group = dist.ProcessGroupNCCL(
                dist.PrefixStore("d", store), rank, size, options
            )
        self._asked = self._ended = True

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        bucket = self._new_bucket()
        for pieces in fill_buckets(tensors, self._recv_slices(), [bucket], self._transport):
            self._send_metadata(pieces)
            self._broadcast_bucket(bucket, pieces)
        self._send_metadata(None)

    def relay(self, sender: WeightSender, receiver_lives: Callable[[], bool]) -> None:
        """Pass one update on to the engine, or drain it if the engine fails, which it reports."""
        self._asked = self._ended = False
        with contextlib.suppress(WorkerLostError, WeightUpdateError):
            sender.serve(self._incoming, receiver_lives)
        if not self._ended:
            for _ in self._incoming([self._new_bucket()], None):
                pass

    def _incoming(self, buckets: Sequence[Tensor], slices: Slices | None) -> Iterator[list[Piece]]:
        """Receive the broadcast for an engine that reads `slices`, or with None for no engine."""
        if not self._asked:
            self._asked = True
            self._send_slices(slices)
        for bucket in itertools.cycle(buckets):
            if (pieces := self._recv_metadata()) is None:
                self._ended = True
                return
            self._broadcast_bucket(bucket, pieces)
            yield [piece for piece in pieces if piece.label.is_for(slices or {})]

    def _new_bucket(self) -> Tensor:
        return torch.empty(self._bucket_bytes, dtype=torch.uint8, device=self._device)

    @waiting_for_peer()
    def _broadcast_bucket(self, bucket: Tensor, pieces: list[Piece]) -> None:
        if used := sum(piece.size for piece in pieces):
            self._data_group.broadcast(bucket[:used], 0).wait()
            self._transport.synchronize(self._device)

    @waiting_for_peer()
    def _send_slices(self, slices: Slices | None) -> None:
        for tensor in _length_and_text(slices):
            self._control_group.send([tensor], 0, 0).wait()

    @waiting_for_peer()
    def _recv_slices(self) -> list[Slices]:
        """Hear from every relay, and list the different slices that their engines want."""
        texts: dict[bytes, None] = {}
        for rank in range(1, self._control_group.size()):
            length = torch.tensor([0])
            self._control_group.recv([length], rank, 0).wait()
            text = torch.empty(int(length), dtype=torch.uint8)
            self._control_group.recv([text], rank, 0).wait()
            texts[text.numpy().tobytes()] = None
        return [slices for slices in map(pickle.loads, texts) if slices is not None]

    @waiting_for_peer()
    def _send_metadata(self, pieces: list[Piece] | None) -> None:
        for tensor in _length_and_text(pieces):
            self._control_group.broadcast(tensor, 0).wait()

    @waiting_for_peer()
    def _recv_metadata(self) -> list[Piece] | None:
        length = torch.tensor([0])
        self._control_group.broadcast(length, 0).wait()
        text = torch.empty(int(length), dtype=torch.uint8)
        self._control_group.broadcast(text, 0).wait()
        return pickle.loads(text.numpy().tobytes())


def _length_and_text(message: object) -> tuple[Tensor, Tensor]:
    text = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
    return torch.tensor([len(text)]), text
