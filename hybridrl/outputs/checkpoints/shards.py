"""Saving and loading a worker's state with `torch.distributed.checkpoint`, on every rank."""

import contextlib
import dataclasses
import io
import json
import pickle
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from typing import IO, Any, NamedTuple
from weakref import WeakKeyDictionary

import cloudpickle
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem
from torch.utils._pytree import tree_leaves, tree_leaves_with_path, tree_map_only

from hybridrl.cluster.worker import HEARTBEAT, Worker
from hybridrl.core import plugins
from hybridrl.core.devices import synchronize
from hybridrl.core.errors import RunError
from hybridrl.outputs.checkpoints.store import CHECKSUM
from hybridrl.outputs.storage import StorageError, StoragePath

WRITTEN_LAST = ".metadata"
"""This file appears once every rank's files are on disk."""

_LARGEST_KEPT_BYTES = 2**24
_WEIGHTS = "model"

_kept: WeakKeyDictionary[Worker, tuple[int, dict[str, Any]]] = WeakKeyDictionary()
_groups: WeakKeyDictionary[Worker, Any] = WeakKeyDictionary()
_saves: WeakKeyDictionary[Worker, tuple[Future[Any], "Writer"]] = WeakKeyDictionary()


class SavingState(NamedTuple):
    written_bytes: int = 0
    ended: bool = True
    error: str | None = None


def end_step(worker: Worker, step: int, keep: bool) -> None:
    """Note that the state is that of `step`, and perhaps `keep` a copy of its small entries.

    A user's role may change those in any call, as a running mean does, so that an abandoned step
    would leave its trace in them.
    """
    worker.mark_step_completed(step)
    _kept.pop(worker, None)
    if keep:
        state = _storable(worker.state())
        small = {name: x for name, x in state.items() if _bytes_in(x) <= _LARGEST_KEPT_BYTES}
        _kept[worker] = step, tree_map_only(torch.Tensor, lambda x: x.detach().clone(), small)
        worker.rest()


def step_reached(worker: Worker) -> int | None:
    synchronize(worker.device)  # A GPU that has failed, or is stuck in a collective, shows here.
    return worker.last_completed_step()


def start_saving(
    worker: Worker, folder: StoragePath, halted_after: int | None = None, weights_only: bool = False
) -> bool:
    """Copy the state to the host and write it in the background. False if there is none.

    `halted_after` is the step, if the run has been halted and may have left a pass half done.
    """
    if not (state := _storable(worker.state())):
        return False
    if worker in _kept and _kept[worker][0] == halted_after:
        state |= _kept[worker][1]
    if weights_only:
        state = {_WEIGHTS: state[_WEIGHTS]}
    if worker not in _groups:  # Its own, since training goes on with collectives meanwhile.
        _groups[worker] = dist.new_group(backend="gloo")
    writer = Writer(folder)
    saving = dcp.async_save(state, storage_writer=writer, process_group=_groups[worker])
    assert isinstance(saving, Future)
    _saves[worker] = saving, writer
    if halted_after is None:
        worker.rest()
    return True


def check_state(worker: Worker) -> None:
    """Raise what a save would raise, before there is anything to lose."""
    _storable(worker.state())
    worker.rest()


def saving_state(worker: Worker) -> SavingState:
    """Report how far the last save has come."""
    if worker not in _saves:
        return SavingState()
    saving, writer = _saves[worker]
    ended = saving.done()
    error = saving.exception() if ended else None
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return SavingState(writer.written_bytes, ended, str(error) if error else None)


def load(worker: Worker, folder: StoragePath) -> None:
    if state := worker.state():
        _load(worker, state, _storable(state), folder, _Planner())


def load_what_fits(
    worker: Worker, folder: StoragePath, left_out: Collection[str], has_grown: bool
) -> list[str]:
    """Load the entries of another run's state that fit, and name the others, which stay as new.

    A model's weights must fit. `has_grown` says that more of them are trained than were then.
    """
    state, known = worker.state(), Reader(folder).read_metadata().state_dict_metadata

    def fits(name: str, entry: Any) -> bool:
        leaves = {
            ".".join(map(str, (name, *(getattr(x, "key", getattr(x, "idx", x)) for x in path)))): y
            for path, y in tree_leaves_with_path(entry)
        }
        found = {key: stored for key in leaves if (stored := _stored_name(key, known))}
        sizes = (
            (getattr(leaves[x], "shape", None), getattr(known[y], "size", None))
            for x, y in found.items()
        )
        is_whole = len(found) == len(leaves) or (has_grown and bool(found))
        return is_whole and all(ours == theirs for ours, theirs in sizes)

    stored = _storable(state)
    is_model = hasattr(worker, "trainer")
    wanted = {
        name: entry
        for name, entry in stored.items()
        if name not in left_out and ((is_model and name == _WEIGHTS) or fits(name, entry))
    }
    _load(worker, state, wanted, folder, _Planner(allow_partial_load=has_grown))
    return [name for name in stored if name not in wanted and name not in left_out]


def _load(
    worker: Worker,
    state: dict[str, Any],
    stored: dict[str, Any],
    folder: StoragePath,
    planner: "_Planner",
) -> None:
    try:
        dcp.load(stored, storage_reader=Reader(folder), planner=planner)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        unread = isinstance(cause, StorageError)
        fault = "cannot be read" if unread else "does not fit this worker's state"
        raise RunError(f"{folder} {fault}: {cause}") from None
    values = {name: pickle.loads(x) for name, x in stored.items() if isinstance(x, bytes)}
    worker.load_state(state | stored | values)
    worker.rest()


def missing_files(folder: StoragePath) -> set[str]:
    """Name the files that a rank has written, but that this process cannot see."""
    stored: Any = Reader(folder).read_metadata().storage_data
    return {each.relative_path for each in stored.values()} - set(folder.names())


def _storable(state: dict[str, Any]) -> dict[str, Any]:
    """Pickle each entry that has no tensors, since it may have grown since the start."""
    return {name: _entry(name, value) for name, value in state.items()}


def _bytes_in(entry: Any) -> int:
    if isinstance(entry, bytes):
        return len(entry)
    return sum(x.numel() * x.element_size() for x in tree_leaves(entry) if torch.is_tensor(x))


def _entry(name: str, value: Any) -> Any:
    leaves = tree_leaves(value)
    if not any(isinstance(leaf, torch.Tensor) for leaf in leaves):
        try:
            return cloudpickle.dumps(value)  # It takes the classes of a user's file along.
        except Exception as error:  # An object may raise anything when it is pickled.
            raise RunError(
                f"The worker's state '{name}' cannot be saved: {error}. Leave that out of `state`."
            ) from None
    # PyTorch saves what lies beside tensors with plain pickle.
    if own := [type(leaf) for leaf in leaves if not plugins.is_importable(type(leaf))]:
        raise RunError(
            f"The worker's state '{name}' holds a {own[0].__name__} beside tensors, which could "
            "not be loaded again. Give it an entry of its own."
        )
    return value


def tensor_reader(folder: StoragePath) -> Callable[[str], torch.Tensor | None]:
    """Return a function that reads an unsharded tensor by name, with no process group."""
    reader = Reader(folder)
    metadata = reader.read_metadata()
    reader.read_metadata = lambda *_, **__: metadata  # type: ignore[method-assign]

    def read(name: str) -> torch.Tensor | None:
        if (found := _stored_name(name, metadata.state_dict_metadata)) is None:
            return None
        stored: Any = metadata.state_dict_metadata[found]
        tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # That there is no process group.
            try:
                dcp.load({found: tensor}, storage_reader=reader, no_dist=True)
            except dcp.CheckpointException as error:
                raise RunError(f"{folder} cannot be read: {error.failures[0][0]}") from None
        return tensor

    return read


def _stored_name(name: str, stored: Collection[str]) -> str | None:
    """Find the name that a checkpoint has for a tensor, which an older one may spell otherwise.

    Those hold some models with a tower as their text-only class, and lack a head whose config
    wrongly says that it is tied.
    """
    text_only = name.replace(".language_model.", ".", 1)
    tied = text_only.replace(".lm_head.", ".model.embed_tokens.", 1)
    return next((each for each in (name, text_only, tied) if each in stored), None)


class _Planner(dcp.DefaultLoadPlanner):
    """Loads each tensor from the name that `_stored_name` finds."""

    def create_local_plan(self) -> dcp.LoadPlan:
        metadata: Any = self.metadata
        stored, aliases = metadata.state_dict_metadata, defaultdict(list)
        for name in self.state_dict.keys() - stored.keys():
            if found := _stored_name(name, stored):
                aliases[found].append(name)
        stored |= {name: stored[found] for found, names in aliases.items() for name in names}
        for index, place in list(metadata.storage_data.items()):
            for name in aliases.get(index.fqn, ()):
                metadata.storage_data[dataclasses.replace(index, fqn=name)] = place
        return super().create_local_plan()


class Reader(filesystem.FileSystemReader):
    def __init__(self, folder: StoragePath) -> None:
        super().__init__("")
        self.fs, self.path = _Files(), str(folder)
        self._remote = not folder.on_disk

    def _slice_file(self, file: Any, sinfo: Any) -> IO[bytes]:
        """Read each tensor in one request, where `torch.load` would make a dozen."""
        HEARTBEAT.note_progress()
        view = super()._slice_file(file, sinfo)
        return io.BytesIO(view.read()) if self._remote else view


class Writer(filesystem._FileSystemWriter):  # noqa: SLF001 - The public one stages in another way.
    def __init__(self, folder: StoragePath) -> None:
        super().__init__("", sync_files=bool(folder.on_disk))
        self.fs = self._files = _Files()
        self.path = str(folder)

    @property
    def written_bytes(self) -> int:
        return sum(each.size for each in self._files.shards)


class _Shard:
    """A file that is being written, with its size and CRC-32 so far."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.name, self.size, self.crc = file, name, 0, 0

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), 2**25):  # A client would buffer a whole tensor.
            block = view[start : start + 2**25]
            self._file.write(block)
            self.size, self.crc = self.size + len(block), zlib.crc32(block, self.crc)
        return len(view)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class _Files(filesystem.FileSystem):
    def __init__(self) -> None:
        self.shards: list[_Shard] = []

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        if mode == "wb" and path.endswith(filesystem.DEFAULT_SUFFIX):
            with StoragePath(path).open(mode) as file:
                self.shards.append(shard := _Shard(file, path))
                yield shard
            StoragePath(path + CHECKSUM).write(json.dumps([shard.size, shard.crc]).encode())
        else:
            with StoragePath(path).open(mode) as file:
                yield file

    def concat_path(self, path: Any, suffix: str) -> str:
        return str(StoragePath(path) / suffix)

    def init_path(self, path: Any) -> str:
        return str(path)

    def rename(self, path: Any, new_path: Any) -> None:
        StoragePath(path).move_to(StoragePath(new_path))

    def mkdir(self, path: Any) -> None:
        """Opening a file makes its folder."""

    def exists(self, path: Any) -> bool:
        return StoragePath(path).exists()

    def rm_file(self, path: Any) -> None:
        StoragePath(path).remove()
