"""Moving tensors to the host and back, in place, so that every reference to them stays valid."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from hybridrl.backends.training.mesh import local
from hybridrl.core.devices import release_cached_memory, synchronize
from hybridrl.core.processes import WEIGHTS

# The pinned allocator rounds each request up to a power of two, so large tensors go in pieces.
_PIECE_BYTES = 2**24


class Offloader:
    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        tensors = list(tensors)
        self._storages = [local(tensor).untyped_storage() for tensor in tensors]
        self._indices = {id(storage): index for index, storage in enumerate(self._storages)}
        self._frozen = [isinstance(t, torch.nn.Parameter) and not t.requires_grad for t in tensors]
        self._device = device
        self._copies: dict[int, list[Tensor]] = {}
        self._may_have_changed = True
        """Since they were last copied to the host."""
        self.offloaded = False

    def offload(self) -> None:
        with WEIGHTS:
            if not self.offloaded:
                self._offload()

    def _offload(self) -> None:
        for index, storage in enumerate(self._storages):
            if index in self._copies and (self._frozen[index] or not self._may_have_changed):
                continue
            pieces, pinned = self._pieces(storage), self._device.type == "cuda"
            if index not in self._copies:
                self._copies[index] = [
                    torch.empty(len(piece), dtype=torch.uint8, pin_memory=pinned)
                    for piece in pieces
                ]
            for copy, piece in zip(self._copies[index], pieces, strict=True):
                copy.copy_(piece, non_blocking=True)
        synchronize(self._device)
        for storage in self._storages:
            self._free(storage)
        release_cached_memory(self._device)
        self.offloaded, self._may_have_changed = True, False

    def onload(self, may_change: bool = True) -> None:
        """Bring the tensors back. If none `may_change`, the next offload copies nothing."""
        with WEIGHTS:
            self._may_have_changed |= may_change
            for index in range(len(self._storages)) if self.offloaded else ():
                self._restore(index)
            self.offloaded = False

    @contextlib.contextmanager
    def onloaded(self, tensor: Tensor) -> Iterator[bool]:
        """Bring one tensor back for reading. Gives whether its memory will go again afterwards."""
        storage = local(tensor).untyped_storage()
        if not (self.offloaded and id(storage) in self._indices):
            yield False
            return
        with WEIGHTS:
            try:
                self._restore(self._indices[id(storage)])
                yield True
            finally:
                self._free(storage)

    def _restore(self, index: int) -> None:
        storage, copies = self._storages[index], self._copies[index]
        storage.resize_(sum(map(len, copies)))
        for piece, copy in zip(self._pieces(storage), copies, strict=True):
            piece.copy_(copy, non_blocking=True)

    def _pieces(self, storage: torch.UntypedStorage) -> tuple[Tensor, ...]:
        whole = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
        return whole.split(_PIECE_BYTES)

    def _free(self, storage: torch.UntypedStorage) -> None:
        storage.resize_(0)
