"""DPO's reference: each reply's log-probability under the initial model, computed once."""

import hashlib
import io
import logging
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from hybridrl.cluster.group import WorkerGroup
from hybridrl.core import run_files
from hybridrl.core.batch import Batch, images_of
from hybridrl.core.errors import RunError, StopRequested
from hybridrl.core.images import keyed
from hybridrl.outputs.monitoring.display import Display
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.storage import StorageError
from hybridrl.workers.model import row_sums

log = logging.getLogger(__name__)

_ENTRY = np.dtype([("key", "<u8"), ("sum", "<f8")])


class ReferenceSums:
    """Keeps the sums by a hash of model, tokens and images, and in the run's folder if it has one.

    Packing changes a sum's last digits. So a row is always computed in the first batch that has
    it, and a run that has lost the file gets the same bits again.
    """

    def __init__(self, model: str, files: OwnFiles | None, display: Display) -> None:
        """`model` tells the initial weights, and the type that they compute in, from others."""
        self._model, self._files, self._display = model.encode(), files, display
        self._sums: dict[int, float] = {}
        self._took_s = 0.0
        if files and files.owns(run_files.REFERENCE_SUMS):
            stored = np.load(io.BytesIO((files.root / run_files.REFERENCE_SUMS).read()))
            self._sums = dict(stored.tolist())

    def complete(
        self, needed: Iterable[Batch], from_the_start: Iterable[Batch], model: WorkerGroup[Any]
    ) -> None:
        """Have `model` compute the rows of `needed` that are not known yet."""
        lacking = {key for batch in needed for key in self._keys(batch)} - self._sums.keys()
        if not (total := len(lacking)):
            return
        log.info(f"Computing the reference's log-probabilities of {total:,} replies.")
        start = time.perf_counter()
        try:
            with self._display.activity("reference", total) as advance:
                for batch in from_the_start:
                    if lacking.isdisjoint(keys := self._keys(batch)):
                        continue
                    if model.resource_pool.watchdog.stop.is_set():
                        raise StopRequested("The reference's log-probabilities are not complete.")
                    for key, value in zip(keys, row_sums(model, batch).tolist(), strict=True):
                        if key in lacking:
                            self._sums[key] = value
                            lacking.remove(key)
                    advance(total - len(lacking))
        finally:
            self._took_s = time.perf_counter() - start
            self._save()

    def of(self, batch: Batch) -> torch.Tensor:
        """Return [rows], in float64."""
        keys = self._keys(batch)
        if not self._sums.keys() >= set(keys):
            raise RunError(
                "The loop has taken more batches than the run has steps, and the reference's "
                "log-probabilities are computed only for those. Call next_batch once a step."
            )
        return torch.tensor([self._sums[key] for key in keys], dtype=torch.float64)

    def metrics(self) -> dict[str, float]:
        """Give the time that `complete` took, once."""
        took_s, self._took_s = self._took_s, 0.0
        return {"time/reference": took_s} if took_s else {}

    def _keys(self, batch: Batch) -> list[int]:
        rows = zip(batch.split("tokens"), images_of(batch), batch.split("loss_mask"), strict=True)
        texts = (
            self._model + keyed(tokens.numpy(), images).tobytes() + mask.numpy().tobytes()
            for tokens, images, mask in rows
        )
        return [int.from_bytes(hashlib.blake2b(each, digest_size=8).digest()) for each in texts]

    def _save(self) -> None:
        if self._files:
            np.save(data := io.BytesIO(), np.array(list(self._sums.items()), _ENTRY))
            try:
                self._files.write(run_files.REFERENCE_SUMS, [data.getvalue()])
            except StorageError as error:  # A full disk does not end a run.
                log.warning(f"A resume will compute the reference again: {error}.")
