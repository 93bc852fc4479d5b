"""Routing replay (R3): the policy's routers take the experts that the engine chose.

Only a router's last top-k is replaced. The model's own code still makes the gate's weights of
those experts' scores, so the router gets its gradient.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hybridrl.backends.hf.experts import RouteRecorder, mixture_in
from hybridrl.backends.training.mesh import all_reduce_max
from hybridrl.core.batch import Batch
from hybridrl.core.errors import RunError
from hybridrl.core.routes import ROUTES

log = logging.getLogger(__name__)

_Blocks = Mapping[str, nn.Module]
_TOP_K = (torch.topk, Tensor.topk)
_MASKS = (torch.masked_fill, Tensor.masked_fill)


class RoutingReplay:
    """Does nothing until `start`.

    Among the model's inputs, routes are [tokens, layers, k] and count the experts from 1. So the
    zeros of padding mean what those of a token with no record do: the router chooses for itself.
    """

    def __init__(self) -> None:
        self._routers: dict[int, _ReplayedRouter] = {}
        """This rank's, by their place among all layers that have a router."""
        self._layers = 0
        self._routes: Tensor | None = None
        self._counts: Tensor | None = None

    @torch.no_grad()
    def start(self, blocks: _Blocks, own: _Blocks, run: Callable[[], Any]) -> None:
        """Take over the routers, unless a check on any rank shows that they do not obey.

        `blocks` are the whole model's layers, and `own` this rank's. `run` makes a forward pass.
        """
        fault = self._take_over(blocks, own, run)
        if all_reduce_max(bool(fault)):
            for router in self._routers.values():
                router.restore()
            self._routers, self._layers = {}, 0
            reason = fault or "another stage's layers do not allow it"
            log.warning("The model trains without routing replay, since %s.", reason)

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Return the batch's routes as one more input of the model, if it has any."""
        rows = batch["model_inputs"] if self._layers and "model_inputs" in batch else ()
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
        routes = np.zeros((len(batch["tokens"]), *shape), np.uint8 if last < 255 else np.int16)
        for place, run in runs:
            np.add(
                run, 1, out=routes[place : place + len(run)], dtype=routes.dtype, casting="unsafe"
            )
        return {ROUTES: torch.from_numpy(routes)}

    @contextlib.contextmanager
    def of(self, inputs: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Replay a micro-batch's routes inside this context, which gives its other inputs."""
        routes = inputs[ROUTES].flatten(0, 1) if ROUTES in inputs else self._routes
        with self._using(routes):
            yield {name: each for name, each in inputs.items() if name != ROUTES}

    def checkpoint_contexts(self) -> tuple[Any, AbstractContextManager[None]]:
        """Have a layer recomputed with its own micro-batch's routes, when others have run since."""
        return contextlib.nullcontext(), self._recomputing(self._routes)

    @contextlib.contextmanager
    def counting(self, device: torch.device) -> Iterator[dict[str, float]]:
        """Count the choices that are replayed, and those that the router would not have made."""
        statistics: dict[str, float] = {}
        self._counts = counts = torch.zeros(2, dtype=torch.long, device=device)
        try:
            yield statistics
        finally:
            self._counts = None
        if self._routers:
            statistics["routes/replayed"], statistics["routes/differing"] = counts.tolist()

    def _take_over(self, blocks: _Blocks, own: _Blocks, run: Callable[[], Any]) -> str | None:
        """Send every token to other experts than its own. Returns why that failed, if it did."""
        names = [name for name, block in blocks.items() if mixture_in(block)]
        if not names:
            has_experts = any(hasattr(m, "experts") for x in blocks.values() for m in x.modules())
            return "its routers do not choose by a top-k" if has_experts else None
        found = ((at, mixture_in(own[name])) for at, name in enumerate(names) if name in own)
        mixtures = {layer: mixture for layer, mixture in found if mixture}
        for layer, (router, _) in mixtures.items():
            self._routers[layer] = _ReplayedRouter(router, functools.partial(self._choose, layer))
        self._layers = len(names)
        with contextlib.closing(RouteRecorder(mixtures.values())) as recorder:
            run()
            usual, wanted, routes = recorder.take(), None, None
            if usual is not None and all(each.experts for each in self._routers.values()):
                counts = usual.new_tensor([each.experts for each in self._routers.values()])
                wanted = (usual + 1) % counts[:, None]
                routes = usual.new_zeros(len(usual), len(names), usual.shape[2])
                routes[:, list(mixtures)] = wanted + 1
            with self._using(routes):
                run()
            taken = recorder.take()
        if not mixtures:
            return None
        if wanted is None or taken is None or _differ(wanted, taken).any():
            return "its experts do not follow the last top-k of their router"
        return None

    @contextlib.contextmanager
    def _using(self, routes: Tensor | None) -> Iterator[None]:
        before, self._routes = self._routes, routes
        try:
            yield
        finally:
            self._routes = before

    @contextlib.contextmanager
    def _recomputing(self, routes: Tensor | None) -> Iterator[None]:
        counts, self._counts = self._counts, None
        try:
            with self._using(routes):
                yield
        finally:
            self._counts = counts

    def _choose(self, layer: int, own: Tensor) -> Tensor | None:
        """Return the experts to take in place of the router's `own`, or None to keep them all."""
        if self._routes is None or self._routes[:, layer].numel() != own.numel():
            return None
        recorded = self._routes[:, layer].long().view(own.shape) - 1
        is_recorded = recorded[..., :1] >= 0
        chosen = recorded.where(is_recorded, own)
        if self._counts is not None:
            self._counts += torch.stack([is_recorded.sum(), _differ(chosen, own).sum()])
        return chosen

    def _check(self, shape: tuple[int, ...], last: int) -> None:
        for router in self._routers.values():
            if shape != (self._layers, router.k) or last >= router.experts:
                raise RunError(
                    f"The engine's routes have {shape[1]} experts up to number {last} in each of "
                    f"{shape[0]} layers, and the policy takes {router.k} of {router.experts} in "
                    f"each of {self._layers}. Set train.routing_replay=false."
                )


class _ReplayedRouter(TorchFunctionMode):
    """Runs a router's own code. Its first pass shows which of its top-k calls is the last."""

    def __init__(self, router: nn.Module, choose: Callable[[Tensor], Tensor | None]) -> None:
        super().__init__()
        self._router, self._own_forward, self._choose = router, router.forward, choose
        self.experts = self.k = self._calls = self._last_call = 0
        self._masked: tuple[Tensor, Tensor] | None = None
        # A compiled layer would have to be compiled again for each micro-batch's routes.
        router.forward = torch.compiler.disable(self._forward)

    def restore(self) -> None:
        self._router.forward = self._own_forward

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        self._calls = 0
        try:
            with self:
                output = self._own_forward(*args, **kwargs)
        finally:
            self._masked = None
        self._last_call = self._last_call or self._calls
        return output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _MASKS:
            self._masked = result, args[0]
        if func not in _TOP_K:
            return result
        self._calls, scores = self._calls + 1, args[0] if args else kwargs["input"]
        if not self._last_call:
            self.experts, self.k = scores.shape[-1], result.indices.shape[-1]
        if self._calls != self._last_call or (chosen := self._choose(result.indices)) is None:
            return result
        # A grouped router blanks the groups that it rejects, and the engine may have taken one.
        if self._masked and scores is self._masked[0]:
            scores = self._masked[1]
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


def _differ(first: Tensor, second: Tensor) -> Tensor:
    """Compare [..., k] as sets, since engines list a token's experts in any order."""
    return (first.sort().values != second.sort().values).any(-1)
