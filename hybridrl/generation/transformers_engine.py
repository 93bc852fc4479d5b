"""An engine on plain transformers, for machines without vLLM.

It decodes one prompt's samples at a time. They need no padding, their prompt is computed once, and
their bits do not depend on what else is waiting, which is what makes a resumed run identical.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

import torch

from hybridrl.devices import release_cached_memory
from hybridrl.errors import WeightUpdateError
from hybridrl.generation.engine import Completion, EngineSettings, Request
from hybridrl.generation.stop_strings import StopStrings
from hybridrl.models.names import from_checkpoint, stored_tensors
from hybridrl.models.skeleton import build_skeleton, materialize, plain_attention
from hybridrl.resharding.protocol import Endpoint
from hybridrl.resharding.receiver import endpoint_for, receiving
from hybridrl.sampling import drawn, filtered


class TransformersEngine:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._model = build_skeleton(settings.source, settings.dtype).requires_grad_(False)
        materialize(self._model, settings.device)
        self._model.config._attn_implementation = plain_attention(self._model)
        self._stop_strings = StopStrings(settings)
        self._decoding: dict[str, Completion] = {}
        self._waiting: deque[Iterator[list[Completion]]] = deque()

    def add(self, requests: Sequence[Request]) -> None:
        for _, alike in itertools.groupby(requests, lambda r: (list(r.tokens), r.distribution)):
            group, size = list(alike), self._settings.max_sequences
            self._waiting += (self._decode(group[i : i + size]) for i in range(0, len(group), size))

    @torch.no_grad()
    def step(self) -> list[Completion]:
        while self._waiting:
            if (finished := next(self._waiting[0], None)) is not None:
                return finished
            self._waiting.popleft()
        return []

    def abort(self) -> list[Completion]:
        partial, self._decoding = list(self._decoding.values()), {}
        self._waiting.clear()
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
    def update_weights(self, endpoints: Sequence[Endpoint]) -> None:
        device = self._settings.device
        unwritten = stored_tensors(self._model)
        with receiving(endpoint_for(endpoints, device, 0), device) as tensors:
            for name, tensor in from_checkpoint(self._model, tensors):
                if name not in unwritten or unwritten[name].shape != tensor.shape:
                    raise WeightUpdateError(f"The engine has no place for {name}.")
                unwritten.pop(name).copy_(tensor)
            if unwritten:
                raise WeightUpdateError(f"The update left {', '.join(unwritten)} unwritten.")

    def wake_cache(self) -> None:
        pass  # Each prompt's cache is made as it is decoded.

    def close(self) -> None:
        self.abort()

    def _decode(self, requests: list[Request]) -> Iterator[list[Completion]]:
        """Yields after every token, with the requests that it ended."""
        device, share = self._settings.device, self._settings.share_prompts
        prompt = torch.tensor([list(requests[0].tokens)] * (1 if share else len(requests)))
        output = self._model(input_ids=prompt.to(device), use_cache=True, logits_to_keep=1)
        cache = output.past_key_values
        rows = torch.arange(len(requests), device=device) * (not share)
        logits = output.logits[rows, -1]
        generators = [torch.Generator().manual_seed(request.seed) for request in requests]
        tokens: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        live = list(range(len(requests)))
        for i, request in enumerate(requests):
            self._decoding[request.id] = Completion(request.id, tokens[i], logprobs[i], "abort")
        while True:
            chosen, chances = self._draw(logits, requests[0], [generators[i] for i in live])
            finished, kept = [], []
            for row, (i, token, chance) in enumerate(
                zip(live, chosen.tolist(), chances.tolist(), strict=True)
            ):
                tokens[i].append(token)
                logprobs[i].append(chance)
                if token in self._settings.stop_tokens or self._stop_strings.end(tokens[i]):
                    finished.append(Completion(requests[i].id, tokens[i], logprobs[i], "stop"))
                elif len(tokens[i]) >= requests[i].max_new_tokens:
                    finished.append(Completion(requests[i].id, tokens[i], logprobs[i], "length"))
                else:
                    kept.append(row)
            for completion in finished:
                del self._decoding[completion.id]
            yield finished
            if not kept:
                return
            if finished or len(tokens[live[0]]) == 1:
                cache.reorder_cache(rows[kept])
                rows = torch.arange(len(kept), device=device)
            live = [live[row] for row in kept]
            output = self._model(
                input_ids=chosen[kept, None], past_key_values=cache, use_cache=True
            )
            logits = output.logits[:, -1]

    def _draw(
        self, logits: torch.Tensor, request: Request, generators: list[torch.Generator]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        distribution = request.distribution
        logits = filtered(logits.float() / (distribution.temperature or 1), distribution)
        logprobs = logits.log_softmax(-1)
        tokens = drawn(logprobs, generators) if distribution.temperature else logits.argmax(-1)
        return tokens, logprobs.gather(1, tokens[:, None])[:, 0]
