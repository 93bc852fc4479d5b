"""Learning an engine rank's slices, by watching what its own loaders read of a whole update."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from hybridrl.backends.weight_sync.parcels import Slice, Slices, slice_key

_PAST_THE_DISPATCHER = {"tolist", "numpy", "data_ptr", "__array__", "__dlpack__"}


class _View(NamedTuple):
    """The arguments of `as_strided`."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class _Sent(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    reads: set[_View | None]
    """None stands for a read that may be of any element."""


class ReadRecorder:
    """Notes every view of an update's tensors that an operator takes values from."""

    def __init__(self) -> None:
        self._sources: dict[str, _Sent] = {}
        self._by_storage: WeakKeyDictionary[torch.UntypedStorage, _Sent] = WeakKeyDictionary()

    @contextlib.contextmanager
    def watching(
        self, tensors: Iterable[tuple[str, Tensor]]
    ) -> Iterator[Iterator[tuple[str, Tensor]]]:
        """Yield the tensors to be loaded, and record what the block reads of them."""
        with _Operators(self._note), _RawAccess(self._note):
            yield self._marked(iter(tensors))

    def slices(self, device: torch.device) -> Slices:
        """Work out the slices. `device` has room for a mask of the largest tensor."""
        if self._by_storage:
            gc.collect()
        for kept in self._by_storage.values():  # Whoever holds it may read it later.
            kept.reads.add(None)
        found: dict[tuple[object, ...], Slice | None] = {}
        slices = {}
        for key, (shape, dtype, reads) in self._sources.items():
            if None in reads or not dtype.is_floating_point:
                continue
            if (alike := (shape, frozenset(reads))) not in found:
                found[alike] = _covering(shape, filter(None, reads), device)
            if cut := found[alike]:
                slices[key] = cut
        return slices

    def _marked(self, tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        while True:
            with _disable_current_modes():  # Receiving is not loading.
                if (item := next(tensors, None)) is None:
                    return
                name, tensor = item
                if not tensor.is_contiguous() or tensor.nbytes != tensor.untyped_storage().nbytes():
                    tensor = tensor.clone(memory_format=torch.contiguous_format)
            new = _Sent(tuple(tensor.shape), tensor.dtype, set())
            source = self._sources.setdefault(slice_key(name), new)
            if source.shape != new.shape:
                source.reads.add(None)
            self._by_storage[tensor.untyped_storage()] = source
            yield name, tensor

    def _note(self, read: Tensor) -> None:
        if source := self._by_storage.get(read.untyped_storage()):
            view = _View(tuple(read.shape), read.stride(), int(read.storage_offset()))
            source.reads.add(view if read.dtype == source.dtype else None)


class _Operators(TorchDispatchMode):
    """Reports the inputs of every operator but those that only make a view."""

    def __init__(self, note: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # Some views, such as `reshape` and `to`, copy when they have to.
        if not func.is_view or any(
            each.untyped_storage() is not args[0].untyped_storage() for each in _dense(result)
        ):
            for each in _dense((args, kwargs)):
                self._note(each)
        return result


class _RawAccess(TorchFunctionMode):
    """Reports tensors whose memory is read with no operator, as by NumPy or a Triton kernel."""

    def __init__(self, note: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _PAST_THE_DISPATCHER:
            for each in _dense(args):
                self._note(each)
        return func(*args, **kwargs or {})


def _dense(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided]


def _covering(shape: tuple[int, ...], views: Iterable[_View], device: torch.device) -> Slice | None:
    """Find the smallest slice that holds all of the views, or None if that is the whole tensor."""
    read = torch.zeros(shape, dtype=torch.uint8, device=device)
    if read.numel() <= 1:
        return None
    for view in views:
        read.as_strided(*view).fill_(1)
    others = [[x for x in range(read.ndim) if x != dim] for dim in range(read.ndim)]
    used = [(read.amax(rest) if rest else read).cpu().int() for rest in others]
    dim = min(range(read.ndim), key=lambda dim: int(used[dim].sum()) / shape[dim])
    if used[dim].all():
        return None
    edges = torch.nn.functional.pad(used[dim], (1, 1)).diff().nonzero().view(-1, 2).tolist()
    return Slice(dim, tuple((start, end - start) for start, end in edges))
