"""A tensor of which a rank holds any set of boxes, as `torch.distributed.checkpoint` can save."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner

Corner = tuple[int, ...]
_aten = torch.ops.aten


class PiecedTensor(Tensor):
    """It has the whole tensor's shape, and `pieces` maps each box's first index to its values.

    A checkpoint stores it as it does a DTensor, so either loads what the other has saved.
    """

    pieces: dict[Corner, Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def __new__(cls, shape: torch.Size, pieces: dict[Corner, Tensor]) -> "PiecedTensor":
        like = next(iter(pieces.values()))
        whole = cls._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        whole.pieces = pieces
        return whole

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PiecedTensor({list(self.shape)}, pieces at {list(self.pieces)})"

    def boxes(self) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """Yield each piece, after its index into the whole tensor."""
        for corner, piece in self.pieces.items():
            yield tuple(slice(at, at + n) for at, n in zip(corner, piece.shape, strict=True)), piece

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Do the few things that saving a state, or keeping a copy of it, needs."""
        whole = args[0]
        if func is _aten.copy_.default:
            for corner, piece in whole.pieces.items():
                piece.copy_(args[1].pieces[corner])
            return whole
        if func in (_aten.detach.default, _aten.clone.default):
            return whole.map(func)
        if func is _aten.new_empty.default:  # Staging then replaces the pieces by their copies.
            return whole.map(lambda piece: func(piece, [0], **kwargs))
        raise TypeError(
            f"This back end's `state()` holds pieces of tensors, which take no {func}. Read the "
            "whole tensors from `weights()`."
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> "PiecedTensor":
        return PiecedTensor(self.shape, {at: function(x) for at, x in self.pieces.items()})

    def __create_chunk_list__(self) -> list[metadata.ChunkStorageMetadata]:
        pieces = self.pieces.items()
        return [metadata.ChunkStorageMetadata(torch.Size(at), x.shape) for at, x in pieces]

    def __create_write_items__(self, name: str, _: Any) -> list[planner.WriteItem]:
        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.pieces[tuple(index.offset)]
