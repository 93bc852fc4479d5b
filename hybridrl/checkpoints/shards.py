"""A worker's state on disk, through `torch.distributed.checkpoint`. These run on every rank."""

import pickle
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_leaves

from hybridrl.controller.worker import Worker
from hybridrl.errors import RunError

WRITTEN_LAST = ".metadata"
"""Appears once every rank's files are on disk."""

_groups: WeakKeyDictionary[Worker, Any] = WeakKeyDictionary()
_saves: WeakKeyDictionary[Worker, Future[Any]] = WeakKeyDictionary()


def start_saving(worker: Worker, folder: Path) -> bool:
    """Copy the state to the host and write it in the background. False if there is none."""
    if not (state := _storable(worker.state())):
        return False
    if worker not in _groups:  # Its own, since training goes on with collectives meanwhile.
        _groups[worker] = dist.new_group(backend="gloo")
    saving = dcp.async_save(state, checkpoint_id=folder, process_group=_groups[worker])
    assert isinstance(saving, Future)
    _saves[worker] = saving
    worker.rest()
    return True


def saving_error(worker: Worker) -> str | None:
    """Why the last save failed, if it has."""
    saving = _saves.get(worker)
    if saving is None or not saving.done() or (error := saving.exception()) is None:
        return None
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    while error.__context__ and not isinstance(error, OSError):
        error = error.__context__
    return str(error)


def load(worker: Worker, folder: Path) -> None:
    if state := worker.state():
        stored = _storable(state)
        try:
            dcp.load(stored, checkpoint_id=folder)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise RunError(f"{folder} does not fit this worker's state: {cause}") from None
        values = {name: pickle.loads(x) for name, x in stored.items() if isinstance(x, bytes)}
        worker.load_state(stored | values)
        worker.rest()


def missing_files(folder: Path) -> set[str]:
    """Files that a rank has written, though not where this process can see them."""
    stored: Any = dcp.FileSystemReader(folder).read_metadata().storage_data
    return {
        name for name in {x.relative_path for x in stored.values()} if not (folder / name).exists()
    }


def _storable(state: dict[str, Any]) -> dict[str, Any]:
    """Entries without tensors are stored whole, since they may have grown since the start."""

    def has_tensors(value: Any) -> bool:
        return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))

    return {name: x if has_tensors(x) else pickle.dumps(x) for name, x in state.items()}


def tensor_reader(folder: Path) -> Callable[[str], torch.Tensor | None]:
    """Reads whole tensors, one at a time, in a process with no process group."""
    reader = dcp.FileSystemReader(folder)
    metadata = reader.read_metadata()
    reader.read_metadata = lambda *_, **__: metadata  # type: ignore[method-assign]

    def read(name: str) -> torch.Tensor | None:
        stored: Any = metadata.state_dict_metadata.get(name)
        if stored is None:
            return None
        tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # That there is no process group.
            dcp.load({name: tensor}, storage_reader=reader, no_dist=True)
        return tensor

    return read
