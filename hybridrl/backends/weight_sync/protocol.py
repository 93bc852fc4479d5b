"""Both sides of weight sync on one device, which talk over a private Unix socket.

The receiver first says which slices it wants. The sender then fills one shared bucket while the
receiver reads the other. The receiver copies a bucket's pieces out, verifies each parcel that they
complete, and hands its tensors to the engine.
"""

import contextlib
import itertools
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridrl.backends.weight_sync.parcels import Label, Slices, pack, unpack
from hybridrl.backends.weight_sync.transports import Transport
from hybridrl.core.devices import uuid_of
from hybridrl.core.errors import (
    DeviceMemoryError,
    HybridRLError,
    UnsuitedEngineError,
    WeightUpdateError,
    WorkerLostError,
    is_out_of_memory,
)
from hybridrl.core.processes import waiting_for_peer

BUCKETS = 2
_WORDS_PER_BLOCK = 512
_POLL_S = 0.2


@dataclass(frozen=True)
class Endpoint:
    """Where an engine worker finds the trainer rank on its device."""

    address: str
    key: bytes
    device_uuid: str | None
    timeout_s: float


class Piece(NamedTuple):
    """`size` bytes of a parcel, from its byte `start`, that lie at `offset` in a bucket."""

    label: Label
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    size: int
    offset: int
    checksum: Any
    """Of the whole parcel."""


Tensors = Iterator[tuple[str, Tensor]]
Filler = Callable[[Sequence[Tensor], Slices], Iterator[list[Piece]]]
"""Fills the buckets by turns for a reader of these slices, and says what each then holds."""


class SyncFailure(NamedTuple):
    """Sent in place of any message, so that both sides report the same cause."""

    cause: str
    out_of_memory: bool = False
    unsuited: bool = False

    def error(self, side: str) -> DeviceMemoryError | WeightUpdateError:
        """Make the error that stands for this failure of the trainer or of the generator."""
        if not self.out_of_memory:
            return (UnsuitedEngineError if self.unsuited else WeightUpdateError)(self.cause)
        error = DeviceMemoryError(
            f"The {side} ran out of device memory in a weight update: {self.cause:.300}"
        )
        error.role = side
        return error


@waiting_for_peer()
def recv_message(connection: Connection, timeout_s: float, peer: str) -> Any:
    try:
        if not connection.poll(timeout_s):
            raise WorkerLostError(f"The {peer} was silent for {timeout_s:g} s in a weight update.")
        message = connection.recv()
    except (EOFError, ConnectionError):
        raise WorkerLostError(f"The {peer} left in the middle of a weight update.") from None
    if isinstance(message, SyncFailure):
        raise message.error(peer)
    return message


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def checksum(data: Tensor) -> Tensor:
    """Sum the bytes exactly, modulo 2**64, with a weight of its own for each 4 KiB block.

    It stays on the device. The weights are odd, so no change to a single word can vanish.
    """
    if data.storage_offset() % 8:
        data = data.clone()
    aligned = len(data) - len(data) % (8 * _WORDS_PER_BLOCK)
    blocks = data[:aligned].view(torch.int64).view(-1, _WORDS_PER_BLOCK).sum(1)
    terms = torch.cat([blocks, data[aligned:].long()])
    return (terms * torch.arange(1, 2 * len(terms) + 1, 2, device=data.device)).sum()


def _on_host(checksums: Sequence[Tensor]) -> list[int]:
    """Fetch them together, since each fetch waits for the GPU."""
    return torch.stack(list(checksums)).tolist() if checksums else []


def fill_buckets(
    tensors: Iterable[tuple[str, Tensor]],
    readers: Sequence[Slices],
    buckets: Sequence[Tensor],
    transport: Transport,
) -> Iterator[list[Piece]]:
    """Copy what the readers want into the buckets by turns, and yield what each full one holds."""
    turns = itertools.cycle(buckets)
    bucket, used = next(turns), 0
    pieces: list[Piece] = []

    def contents() -> list[Piece]:
        transport.synchronize(bucket.device)
        sums = _on_host([piece.checksum for piece in pieces])
        return [piece._replace(checksum=each) for piece, each in zip(pieces, sums, strict=True)]

    for label, parcel in pack(tensors, readers, len(bucket)):
        data = as_bytes(parcel)
        first = Piece(label, tuple(parcel.shape), parcel.dtype, 0, 0, 0, checksum(data))
        start = 0
        while True:
            count = min(len(data) - start, len(bucket) - used)
            transport.copy(bucket[used : used + count], data[start : start + count])
            pieces.append(first._replace(start=start, size=count, offset=used))
            start, used = start + count, used + count
            if used == len(bucket):
                yield contents()
                bucket, used, pieces = next(turns), 0, []
            if start == len(data):
                break
        del parcel, data  # It may be a copy, and the next one needs the room.
    yield contents()


class WeightSender:
    def __init__(
        self, transport: Transport, device: torch.device, bucket_bytes: int, timeout_s: float
    ) -> None:
        self._transport, self._device, self._bucket_bytes = transport, device, bucket_bytes
        # An abstract address leaves no file behind. The key keeps other users out.
        address = f"\0hybridrl-{secrets.token_hex(16)}"
        self.endpoint = Endpoint(address, secrets.token_bytes(32), uuid_of(device), timeout_s)
        self.sent_bytes = 0
        """How much the receiver was given in the latest update."""
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen()
        self._listener.settimeout(_POLL_S)

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Send the tensors, and wait until the receiver has read them and released the buckets."""
        self.serve(
            lambda buckets, slices: fill_buckets(tensors, [slices], buckets, self._transport)
        )

    def serve(self, fill: Filler, receiver_lives: Callable[[], bool] = lambda: True) -> None:
        try:
            with self._accept(receiver_lives) as connection:
                try:
                    self._stream(connection, fill)
                except ConnectionError:
                    while True:  # Its last message, or the lack of one, says why the engine left.
                        self._recv(connection)
                except Exception as error:
                    if not isinstance(error, HybridRLError) and is_out_of_memory(error):
                        self._report(connection, SyncFailure(str(error), out_of_memory=True))
                    raise
        finally:
            self._transport.release()

    @waiting_for_peer()
    def _accept(self, receiver_lives: Callable[[], bool]) -> Connection:
        deadline = time.monotonic() + self.endpoint.timeout_s
        while receiver_lives() and time.monotonic() < deadline:
            try:
                peer, _ = self._listener.accept()
                peer.setblocking(True)
                connection = Connection(peer.detach())
                deliver_challenge(connection, self.endpoint.key)
                answer_challenge(connection, self.endpoint.key)
            except (TimeoutError, EOFError, ConnectionError):  # Nobody yet, or one that has died.
                continue
            return connection
        raise WorkerLostError("The generator never came for a weight update.")

    def _recv(self, connection: Connection) -> Any:
        return recv_message(connection, self.endpoint.timeout_s, "generator")

    def _report(self, connection: Connection, failure: SyncFailure) -> None:
        """Tell the engine, and stay until it has left, or it would only see a broken pipe."""
        with contextlib.suppress(HybridRLError, OSError):
            connection.send(failure)
            while True:
                self._recv(connection)

    def _stream(self, connection: Connection, fill: Filler) -> None:
        transport, size = self._transport, self._bucket_bytes
        slices, self.sent_bytes = self._recv(connection), 0
        connection.send(transport)
        buckets = [transport.share(connection, size, self._device) for _ in range(BUCKETS)]
        for sent, pieces in enumerate(fill(buckets, slices), 1):
            self.sent_bytes += sum(piece.size for piece in pieces)
            connection.send(pieces)
            if sent >= BUCKETS:
                self._recv(connection)  # The next bucket is free again.
        connection.send(None)
        for _ in range(BUCKETS):  # The buckets still being read, and then "let go".
            self._recv(connection)


@dataclass(frozen=True)
class WeightStream:
    """One weight update, for one replica. It pickles, so each engine worker can open its own."""

    endpoints: Sequence[Endpoint]

    def open(
        self, device: torch.device, rank: int, slices: Slices | None = None
    ) -> contextlib.AbstractContextManager[Tensors]:
        """Receive verified tensors under their checkpoint names. Read them to the end.

        They have their whole shapes, but one that is in `slices` may be NaN outside its slice.
        """
        return receiving(self.endpoint_for(device, rank), device, slices)

    def endpoint_for(self, device: torch.device, rank: int) -> Endpoint:
        """Find the sender on this GPU. CPU devices are all alike, so there the rank decides."""
        uuid = uuid_of(device)
        if uuid is None:
            return self.endpoints[rank]
        for endpoint in self.endpoints:
            if endpoint.device_uuid == uuid:
                return endpoint
        raise WeightUpdateError(f"No trainer rank is on GPU {uuid}, where an engine worker runs.")


@contextlib.contextmanager
def receiving(
    endpoint: Endpoint, device: torch.device, slices: Slices | None = None
) -> Iterator[Tensors]:
    """Yield verified tensors that the caller may keep. An error inside also reaches the sender."""
    try:
        with waiting_for_peer():
            connection = Client(endpoint.address, "AF_UNIX", endpoint.key)
    except (EOFError, ConnectionError):
        raise WorkerLostError("The trainer left before a weight update.") from None
    with connection:
        try:
            connection.send(slices or {})
            transport = recv_message(connection, endpoint.timeout_s, "trainer")
            tensors = _tensors(connection, transport, endpoint.timeout_s, device)
            yield tensors
            if (unread := next(tensors, None)) is not None:
                raise WeightUpdateError(f"The engine stopped reading before {unread[0]}.")
            transport.release()
            connection.send("let go")
        except (EOFError, ConnectionError):
            raise WorkerLostError("The trainer left in the middle of a weight update.") from None
        except DeviceMemoryError:  # It came from the trainer, so the trainer knows.
            raise
        except Exception as error:
            unsuited = isinstance(error, UnsuitedEngineError)
            failure = SyncFailure(str(error), is_out_of_memory(error), unsuited)
            with contextlib.suppress(OSError):
                connection.send(failure)
            if failure.out_of_memory:
                raise failure.error("generator") from error
            raise


def _tensors(
    connection: Connection, transport: Transport, timeout_s: float, device: torch.device
) -> Tensors:
    buckets = [
        transport.open(connection, recv_message(connection, timeout_s, "trainer"), device)
        for _ in range(BUCKETS)
    ]
    read = 0
    parcels: deque[tuple[Piece, Tensor]] = deque()
    while (pieces := recv_message(connection, timeout_s, "trainer")) is not None:
        whole = _copy_out(buckets[read % BUCKETS], pieces, parcels, transport)
        connection.send("done")  # The trainer fills the bucket again while the engine loads.
        read += 1
        for _ in range(whole):  # No name holds a parcel, which would outlast its unpacking.
            yield from unpack(parcels[0][0].label, parcels.popleft()[1])


def _copy_out(
    bucket: Tensor, pieces: list[Piece], parcels: deque[tuple[Piece, Tensor]], transport: Transport
) -> int:
    """Add a bucket's pieces to `parcels`. Verify those that are now whole, and count them."""
    whole = []
    for piece in pieces:
        if piece.start == 0:
            parcels.append((piece, bucket.new_empty(piece.shape, dtype=piece.dtype)))
        data = as_bytes(parcels[-1][1])
        target = data[piece.start : piece.start + piece.size]
        transport.copy(target, bucket[piece.offset : piece.offset + piece.size])
        if piece.start + piece.size == len(data):
            whole.append((piece, data))
    transport.synchronize(bucket.device)
    sums = _on_host([checksum(data) for _, data in whole])
    for (piece, _), found in zip(whole, sums, strict=True):
        if found != piece.checksum:
            first, *others = piece.label.names
            stack = f" or one of the next {len(others)} tensors" if others else ""
            raise WeightUpdateError(f"{first}{stack} changed on its way to the engine.")
    return len(whole)
