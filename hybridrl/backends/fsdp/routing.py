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

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hybridrl.backends.hf.experts import RouteRecorder, mixture_in
from hybridrl.backends.training.mesh import all_reduce_max
from hybridrl.backends.training.routes import RecordedRoutes, differ
from hybridrl.core.routes import ROUTES

log = logging.getLogger(__name__)

_Blocks = Mapping[str, nn.Module]
_TOP_K = (torch.topk, Tensor.topk)
_MASKS = (torch.masked_fill, Tensor.masked_fill)


class RoutingReplay(RecordedRoutes):
    """Does nothing until `start`."""

    def __init__(self) -> None:
        super().__init__()
        self._routers: dict[int, _ReplayedRouter] = {}
        """This rank's, by their place among all layers that have a router."""
        self._routes: Tensor | None = None

    @torch.no_grad()
    def start(self, blocks: _Blocks, own: _Blocks, run: Callable[[], Any]) -> None:
        """Take over the routers, unless a check on any rank shows that they do not obey.

        `blocks` are the whole model's layers, and `own` this rank's. `run` makes a forward pass.
        """
        fault = self._take_over(blocks, own, run)
        if all_reduce_max(bool(fault)):
            for router in self._routers.values():
                router.restore()
            self._routers, self.layers = {}, 0
            reason = fault or "another stage's layers do not allow it"
            log.warning("The model trains without routing replay, since %s.", reason)
        self.choices = {(router.k, router.experts) for router in self._routers.values()}

    @contextlib.contextmanager
    def of(self, inputs: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Replay a micro-batch's routes inside this context, which gives its other inputs."""
        routes = inputs[ROUTES].flatten(0, 1) if ROUTES in inputs else self._routes
        with self._using(routes):
            yield {name: each for name, each in inputs.items() if name != ROUTES}

    def checkpoint_contexts(self) -> tuple[Any, AbstractContextManager[None]]:
        """Have a layer recomputed with its own micro-batch's routes, when others have run since."""
        return contextlib.nullcontext(), self._recomputing(self._routes)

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
        self.layers = len(names)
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
        if wanted is None or taken is None or differ(wanted, taken).any():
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
        return self.chosen(self._routes[:, layer], own)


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
