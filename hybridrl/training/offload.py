"""Moving tensors to the host and back, in place, so that every reference to them stays valid."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from hybridrl.devices import release_cached_memory, synchronize
from hybridrl.training.sharding import local


class Offloader:
    def __init__(self, tensors: Iterable[Tensor], device: torch.device, constant: bool = False):
        """`constant` tensors are copied out once only."""
        self._storages = [local(tensor).untyped_storage() for tensor in tensors]
        self._device = device
        self._constant = constant
        self._copies: list[Tensor] = []
        self.offloaded = False

    def offload(self) -> None:
        if self.offloaded:
            return
        if not (self._constant and self._copies):
            pinned = self._device.type == "cuda"
            self._copies = self._copies or [
                torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=pinned)
                for storage in self._storages
            ]
            for storage, copy in zip(self._storages, self._copies, strict=True):
                copy.copy_(self._as_bytes(storage), non_blocking=True)
        synchronize(self._device)
        for storage in self._storages:
            self._free(storage)
        release_cached_memory(self._device)
        self.offloaded = True

    def onload(self) -> None:
        if not self.offloaded:
            return
        for storage, copy in zip(self._storages, self._copies, strict=True):
            storage.resize_(len(copy))
            self._as_bytes(storage).copy_(copy, non_blocking=True)
        self.offloaded = False

    @contextlib.contextmanager
    def lending(self, tensor: Tensor) -> Iterator[bool]:
        """Bring one tensor back for reading. Gives whether its memory will go again afterwards."""
        storage = local(tensor).untyped_storage()
        places = [i for i, each in enumerate(self._storages) if each is storage]
        if not (self.offloaded and places):
            yield False
            return
        storage.resize_(len(self._copies[places[0]]))
        try:
            self._as_bytes(storage).copy_(self._copies[places[0]], non_blocking=True)
            yield True
        finally:
            self._free(storage)

    def _as_bytes(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)

    def _free(self, storage: torch.UntypedStorage) -> None:
        storage.resize_(0)
