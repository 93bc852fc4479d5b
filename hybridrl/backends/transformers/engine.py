"""An engine on plain transformers, for machines without vLLM.

It decodes all open sequences together. Each step admits the requests that there is room for,
samples one token of every sequence, and lets the finished ones go.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hybridrl.backends.engine import Completion, EngineSettings, Request, StopStrings
from hybridrl.backends.hf.experts import RouteRecorder, mixtures_of
from hybridrl.backends.hf.family import has_towers
from hybridrl.backends.hf.meta_model import build_meta_model, materialize, plain_attention
from hybridrl.backends.hf.names import from_checkpoint, stored_tensors
from hybridrl.backends.training.matmul import speed_up_linears
from hybridrl.backends.transformers.decoders import Decoder, Waiting, decoder_for
from hybridrl.backends.weight_sync.protocol import WeightStream
from hybridrl.core.devices import release_cached_memory, to_device
from hybridrl.core.errors import WeightUpdateError
from hybridrl.core.sampling import SamplingParams, drawn, filtered

LOGITS_AT_ONCE = {"cpu": 2**19, "cuda": 2**24}
"""How many logits are sampled from at a time. Sampling makes several copies of them."""

# cuDNN's attention is left out: it builds a plan for each new shape, and every token brings one.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class _Sequence:
    request: Request
    generator: torch.Generator
    stop_strings: StopStrings
    routes: list[np.ndarray] | None
    """The experts of the tokens read so far, in runs of [tokens, layers, k], if they are wanted."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def ended(self, reason: Literal["stop", "length", "abort"]) -> Completion:
        routes = np.concatenate(self.routes) if self.routes else None
        return Completion(self.request.id, self.tokens, self.logprobs, reason, routes=routes)


class TransformersEngine:
    def __init__(self, settings: EngineSettings, padded: bool | None = None) -> None:
        """Build the model, with meaningless weights.

        With `padded`, unequal sequences share each kernel call, which is the default on a GPU.
        Without, a sequence gets the same bits in any company, so a resumed run is identical.
        """
        self._settings = settings
        self._padded = settings.device.type == "cuda" if padded is None else padded
        self._model = build_meta_model(settings.source, settings.dtype).requires_grad_(False)
        materialize(self._model, settings.device)
        config = self._model.config  # transformers reads its choice of kernels from private fields.
        config._attn_implementation = plain_attention(self._model)  # noqa: SLF001
        if not self._padded:  # One product for each expert, which can be made batch-invariant.
            config._experts_implementation = "eager"  # noqa: SLF001
        if not settings.source.vision:
            _read_placeholders_as_text(config)
        for part in map(self._model.get_submodule, self._model.seeing_parts):
            speed_up_linears(part)
        recorded = mixtures_of(self._model).values() if settings.record_routes else ()
        self._recorder = RouteRecorder(recorded)
        self._decoder: Decoder | None = None
        self._waiting: Waiting = deque()
        self._open: list[_Sequence] = []

    def add(self, requests: Sequence[Request]) -> None:
        if self._settings.share_prompts:
            alike = itertools.groupby(requests, lambda x: (list(x.tokens), list(x.images)))
            self._waiting += (list(group) for _, group in alike)
        else:
            self._waiting += ([request] for request in requests)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        if self._decoder is None:
            if not self._waiting:
                return []
            self._decoder = decoder_for(self._model, self._settings, self._padded, self._recorder)
        with sdpa_kernel(_KERNELS):
            last = [each.tokens[-1] for each in self._open]
            logits = [self._decoder.decode(last)] if last else []
            chosen = self._recorder.take() if last else None
            for requests, first_logits, routes in self._decoder.admit(self._waiting):
                self._open += map(self._begin, requests, routes)
                logits.append(first_logits)
        if not logits:
            return []
        self._sample(logits[0] if len(logits) == 1 else torch.cat(logits))
        if chosen is not None:
            for each, route in zip(self._open, chosen.cpu().numpy()[:, None], strict=False):
                if each.routes:
                    each.routes.append(route)
        ended = {row: end for row, each in enumerate(self._open) if (end := self._end_of(each))}
        if ended:
            # The last rows fill the gaps, so that little of the cache moves.
            left = len(self._open) - len(ended)
            spare = (row for row in range(left, len(self._open)) if row not in ended)
            rows = [next(spare) if row in ended else row for row in range(left)]
            self._decoder.keep(rows)
            self._open = [self._open[row] for row in rows]
        return list(ended.values())

    def abort(self) -> list[Completion]:
        partial = [each.ended("abort") for each in self._open]
        self._open = []
        self._waiting.clear()
        if self._decoder:
            self._decoder.clear()
        return partial

    def sleep(self) -> None:
        self.abort()
        if self._settings.device.type == "cuda":
            for parameter in self._model.parameters():
                parameter.untyped_storage().resize_(0)
            release_cached_memory(self._settings.device)

    def wake_weights(self) -> None:
        for parameter in self._model.parameters():
            if parameter.untyped_storage().nbytes() == 0:
                parameter.untyped_storage().resize_(parameter.nbytes)

    @torch.no_grad()
    def update_weights(self, weights: WeightStream) -> None:
        unwritten = stored_tensors(self._model)
        with weights.open(self._settings.device, 0) as tensors:
            for name, tensor in from_checkpoint(self._model, tensors):
                if name not in unwritten or unwritten[name].shape != tensor.shape:
                    raise WeightUpdateError(f"The engine has no place for {name}.")
                unwritten.pop(name).copy_(tensor)
            if unwritten:
                raise WeightUpdateError(f"The update left {', '.join(unwritten)} unwritten.")

    def clear_cache(self) -> None:
        pass  # Nothing is kept of a request that has ended.

    def wake_cache(self) -> None:
        pass  # The cache is made when the first request is admitted.

    def close(self) -> None:
        self.abort()

    def _begin(self, request: Request, routes: np.ndarray | None) -> _Sequence:
        generator, start = torch.Generator().manual_seed(request.seed), request.routes_from
        wanted = None if routes is None or start is None else [routes[start:]]
        return _Sequence(request, generator, StopStrings(request, self._settings), wanted)

    def _sample(self, logits: Tensor) -> None:
        """Append a token to every open sequence. This is the step's one wait for the device."""
        for token in self._settings.never_sampled:
            logits = logits.index_fill(1, to_device(torch.tensor(token), logits.device), -torch.inf)
        rows_of: dict[SamplingParams, list[int]] = {}
        for row, each in enumerate(self._open):
            rows_of.setdefault(each.request.sampling, []).append(row)
        size = max(1, LOGITS_AT_ONCE[logits.device.type] // logits.shape[1])
        results = logits.new_empty((len(logits), 2), dtype=torch.double)
        for sampling, alike in rows_of.items():
            for rows in (alike[start : start + size] for start in range(0, len(alike), size)):
                index = to_device(torch.tensor(rows), logits.device)
                generators = [self._open[row].generator for row in rows]
                results[index] = _draw(logits.index_select(0, index), sampling, generators)
        for each, (token, logprob) in zip(self._open, results.tolist(), strict=True):
            each.tokens.append(int(token))
            each.logprobs.append(logprob)

    def _end_of(self, sequence: _Sequence) -> Completion | None:
        request, tokens = sequence.request, sequence.tokens
        if tokens[-1] in self._settings.stop_tokens or sequence.stop_strings.end(tokens):
            return sequence.ended("stop")
        if len(tokens) >= request.max_new_tokens:
            return sequence.ended("length")
        return None


def _read_placeholders_as_text(config: Any) -> None:
    """Have a sampled id of an image or a sound reach the text decoder, as it does in the trainer.

    A model with a tower may put another token in its place.
    """
    if has_towers(config):
        for name, value in list(vars(config).items()):
            if name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
                setattr(config, name, -1)


def _draw(logits: Tensor, sampling: SamplingParams, generators: list[torch.Generator]) -> Tensor:
    """Draw from [rows, vocabulary], and return each token and its log-probability as [rows, 2]."""
    logits = filtered(logits.float() / (sampling.temperature or 1), sampling)
    logprobs = logits.log_softmax(-1)
    tokens = drawn(logprobs, generators) if sampling.temperature else logits.argmax(-1)
    return torch.cat([tokens[:, None].double(), logprobs.gather(1, tokens[:, None]).double()], 1)
