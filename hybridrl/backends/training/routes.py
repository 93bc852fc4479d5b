"""The experts that the engine chose for each token, as an input of the model."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hybridrl.core.batch import Batch
from hybridrl.core.errors import RunError
from hybridrl.core.routes import ROUTES


class RecordedRoutes:
    """Among the model's inputs, routes are [tokens, layers, k] and count the experts from 1.

    So the zeros of padding mean what those of a token with no record do: the router chooses for
    itself.
    """

    def __init__(self) -> None:
        self.layers = 0
        """The whole model's layers that have a router, or 0 if routes are not replayed."""
        self.choices: set[tuple[int, int]] = set()
        """How many experts this rank's routers take, and of how many."""
        self._counts: Tensor | None = None

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Return the batch's routes as one more input of the model, if it has any."""
        rows = batch["model_inputs"] if self.layers and "model_inputs" in batch else ()
        starts = batch.starts.tolist()
        runs = [
            (start + place, run)
            for start, row in zip(starts, rows, strict=False)
            for place, run in row.get(ROUTES, {}).items()
        ]
        if not runs:
            return {}
        shape, last = runs[0][1].shape[1:], max(int(run.max()) for _, run in runs)
        self._check(shape, last)
        if any((np.diff(np.sort(run[-1:])) == 0).any() for _, run in runs):
            raise RunError(
                "The engine's routes name one expert twice for a token, so its kernel does not "
                "record them. Set train.routing_replay=false."
            )
        routes = np.zeros((len(batch["tokens"]), *shape), np.uint8 if last < 255 else np.int16)
        for place, run in runs:
            np.add(
                run, 1, out=routes[place : place + len(run)], dtype=routes.dtype, casting="unsafe"
            )
        return {ROUTES: torch.from_numpy(routes)}

    @contextlib.contextmanager
    def counting(self, device: torch.device) -> Iterator[dict[str, float]]:
        """Count the choices that are replayed, and those that the router would not have made."""
        statistics: dict[str, float] = {}
        self._counts = counts = torch.zeros(2, dtype=torch.long, device=device)
        try:
            yield statistics
        finally:
            self._counts = None
        if self.choices:
            statistics["routes/replayed"], statistics["routes/differing"] = counts.tolist()

    def chosen(self, routes: Tensor, own: Tensor, counted: bool = True) -> Tensor:
        """Put one layer's `routes` in the place of the router's `own` choice, [..., k]."""
        recorded = routes.long().view(own.shape) - 1
        is_recorded = recorded[..., :1] >= 0
        chosen = recorded.where(is_recorded, own)
        if counted and self._counts is not None:
            self._counts += torch.stack([is_recorded.sum(), differ(chosen, own).sum()])
        return chosen

    def _check(self, shape: tuple[int, ...], last: int) -> None:
        for k, experts in self.choices:
            if shape != (self.layers, k) or last >= experts:
                raise RunError(
                    f"The engine's routes have {shape[1]} experts up to number {last} in each of "
                    f"{shape[0]} layers, and the policy takes {k} of {experts} in "
                    f"each of {self.layers}. Set train.routing_replay=false."
                )


def differ(first: Tensor, second: Tensor) -> Tensor:
    """Compare [..., k] as sets, since engines list a token's experts in any order."""
    return (first.sort().values != second.sort().values).any(-1)
