"""The trainer's side: fill one bucket while the engine reads the other."""

import secrets
import socket
from collections.abc import Iterable
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

import torch
from torch import Tensor

from hybridrl.devices import uuid_of
from hybridrl.errors import WorkerLostError
from hybridrl.resharding.protocol import BUCKETS, Endpoint, Piece, as_bytes, checksum, hear
from hybridrl.resharding.transports import Transport


class WeightSender:
    def __init__(
        self, transport: Transport, device: torch.device, bucket_bytes: int, timeout_s: float
    ) -> None:
        self._transport, self._device, self._bucket_bytes = transport, device, bucket_bytes
        # An abstract address leaves no file behind. The key keeps other users out.
        address = f"\0hybridrl-{secrets.token_hex(16)}"
        self.endpoint = Endpoint(address, secrets.token_bytes(32), uuid_of(device), timeout_s)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen()
        self._listener.settimeout(timeout_s)

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Returns once the receiver has read everything and let go of the buckets."""
        with self._accept() as connection:
            try:
                self._stream(connection, tensors)
            except ConnectionError:
                while True:  # Its last message, or the lack of one, says why the engine left.
                    self._hear(connection)
        self._transport.release()

    def _accept(self) -> Connection:
        try:
            peer, _ = self._listener.accept()
        except TimeoutError:
            raise WorkerLostError("The generator never came for a weight update.") from None
        peer.setblocking(True)
        connection = Connection(peer.detach())
        deliver_challenge(connection, self.endpoint.key)
        answer_challenge(connection, self.endpoint.key)
        return connection

    def _hear(self, connection: Connection) -> None:
        hear(connection, self.endpoint.timeout_s, "generator")

    def _stream(self, connection: Connection, tensors: Iterable[tuple[str, Tensor]]) -> None:
        transport, size = self._transport, self._bucket_bytes
        connection.send(transport)
        buckets = [transport.share(connection, size, self._device) for _ in range(BUCKETS)]
        pieces: list[Piece] = []
        sent = used = 0

        def hand_over() -> None:
            nonlocal sent, used
            transport.synchronize(self._device)
            connection.send([piece._replace(checksum=int(piece.checksum)) for piece in pieces])
            pieces.clear()
            sent, used = sent + 1, 0
            if sent >= BUCKETS:
                self._hear(connection)  # The next bucket is free again.

        for name, tensor in tensors:
            data = as_bytes(tensor)
            whole = Piece(name, tuple(tensor.shape), tensor.dtype, 0, 0, 0, checksum(data))
            start = 0
            while True:
                count = min(len(data) - start, size - used)
                bucket = buckets[sent % BUCKETS]
                transport.copy(bucket[used : used + count], data[start : start + count])
                pieces.append(whole._replace(start=start, size=count, offset=used))
                start, used = start + count, used + count
                if used == size:
                    hand_over()
                if start == len(data):
                    break
        hand_over()
        connection.send(None)
        for _ in range(BUCKETS):  # The buckets still being read, and then "let go".
            self._hear(connection)
