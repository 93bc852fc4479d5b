"""Two ways to compute the open sequences' next logits: all together, or one prompt at a time."""

import contextlib
import functools
import inspect
import logging
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hybridrl.backends.engine import EngineSettings, Request
from hybridrl.backends.hf.experts import RouteRecorder
from hybridrl.backends.hf.meta_model import plain_attention
from hybridrl.backends.transformers import slot_cache
from hybridrl.backends.transformers.invariance import BatchInvariant
from hybridrl.backends.transformers.slot_cache import CannotBatch, SlotCache
from hybridrl.core.devices import to_device
from hybridrl.core.images import ImageSpan

log = logging.getLogger(__name__)

PREFILL_TOKENS = 2048
"""The most tokens in a pass over several prompts. A step begins no pass once it has done these."""

Waiting = deque[list[Request]]
"""Groups of requests with the same prompt, in the order of their arrival."""


class Admitted(NamedTuple):
    requests: list[Request]
    logits: Tensor
    """[requests, vocabulary], for their first tokens."""
    routes: list[np.ndarray | None]
    """The experts of each one's prompt, if they are recorded."""


class Decoder(Protocol):
    """The cache of the open sequences, which are its rows."""

    def admit(self, waiting: Waiting) -> list[Admitted]:
        """Take the requests that there is room for as new rows."""

    def decode(self, tokens: Sequence[int]) -> Tensor:
        """Append a token to each row, and return the next logits as [rows, vocabulary]."""

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only these rows, in this order."""

    def clear(self) -> None:
        """Forget every request, and free the cache."""


def decoder_for(
    model: Any, settings: EngineSettings, padded: bool, recorder: RouteRecorder
) -> Decoder:
    """Choose by what the model's layers do in a trial pass."""
    try:
        return AllPrompts(model, settings, padded, recorder)
    except CannotBatch as reason:
        log.warning("Decoding one prompt at a time, which is slower for this model: %s.", reason)
        return OnePrompt(model, settings, recorder)


class _Prefilled(NamedTuple):
    cache: Any
    logits: Tensor
    routes: list[np.ndarray | None]
    shift: int
    """How far the next token's position is from its place, which images can change."""


class AllPrompts:
    """Decodes sequences of any lengths together. The model's own attention computes the prompts."""

    def __init__(
        self, model: Any, settings: EngineSettings, padded: bool, recorder: RouteRecorder
    ) -> None:
        self._model, self._settings, self._padded = model, settings, padded
        self._prefill = functools.partial(_prefill, model, settings.device, recorder)
        self._arithmetic = contextlib.nullcontext() if padded else BatchInvariant()
        self._cache: SlotCache | None = None
        self._prefilled: _Prefilled | None = None
        self._ready: list[tuple[Request, int]] = []
        """Requests that wait for a slot, each with its row of what was prefilled."""
        self._shifts: list[int] = []

        like = self._prefill([[0, 0]]).cache
        slot_cache.check_layers(like, model.config.get_text_config())
        replaceable = model._can_set_attn_implementation()  # noqa: SLF001 (it has no public form)
        if slot_cache.has_attention(like) and not replaceable:
            raise CannotBatch("its attention cannot be replaced")
        self._pads_prompts = padded and not slot_cache.is_recurrent(like)
        trial = self._cache = SlotCache(like, 1, 3, padded)
        trial.admit(like, [0], [2])
        self.decode([0])
        if trial.unattended:
            raise CannotBatch("its attention cannot be replaced")
        self._like, self._cache = like, None
        # Keys that are expanded from the cache exist beside the pieces that they are joined from.
        each = slot_cache.slot_bytes(like, settings.max_tokens)
        each += 2 * trial.expanded_bytes * settings.max_tokens
        self._slots = max(1, min(settings.max_sequences, settings.kv_cache_bytes // each))

    def admit(self, waiting: Waiting) -> list[Admitted]:
        admitted, computed = [], 0
        while room := self._slots - (len(self._cache.lengths) if self._cache else 0):
            if self._prefilled is None:
                if not waiting or computed >= PREFILL_TOKENS:
                    break
                groups = self._next_groups(waiting, room)
                prompts = [group[0].tokens for group in groups]
                self._prefilled = self._prefill(prompts, groups[0][0].images)
                self._ready = [(each, row) for row, group in enumerate(groups) for each in group]
                computed += sum(map(len, prompts))
            taken, self._ready = self._ready[:room], self._ready[room:]
            requests, rows = [each for each, _ in taken], [row for _, row in taken]
            if self._cache is None:
                max_tokens = self._settings.max_tokens
                self._cache = SlotCache(self._like, self._slots, max_tokens, self._padded)
            self._cache.admit(self._prefilled.cache, rows, [len(each.tokens) for each in requests])
            self._shifts += [self._prefilled.shift] * len(rows)
            index = to_device(torch.tensor(rows), self._settings.device)
            routes = [self._prefilled.routes[row] for row in rows]
            admitted.append(Admitted(requests, self._prefilled.logits[index], routes))
            if not self._ready:
                self._prefilled = None
        return admitted

    def decode(self, tokens: Sequence[int]) -> Tensor:
        assert self._cache is not None
        model, cache = self._model, self._cache
        ids = to_device(torch.tensor(tokens), self._settings.device)[:, None]
        positions = cache.begin_token()
        if any(self._shifts):
            positions = positions + to_device(torch.tensor(self._shifts), ids.device)[:, None]
        inputs = {_cache_name(model): cache, "position_ids": positions}
        # The public setter checks the whole model, which is too slow for every token.
        model.config._attn_implementation = slot_cache.IMPLEMENTATION  # noqa: SLF001
        try:
            with self._arithmetic:
                return model(ids, use_cache=True, slot_cache=cache, **inputs).logits[:, -1]
        finally:
            model.config._attn_implementation = plain_attention(model)  # noqa: SLF001

    def keep(self, rows: Sequence[int]) -> None:
        assert self._cache is not None
        self._cache.keep(rows)
        self._shifts = [self._shifts[row] for row in rows]

    def clear(self) -> None:
        self._cache, self._prefilled, self._ready, self._shifts = None, None, [], []

    def _next_groups(self, waiting: Waiting, room: int) -> list[list[Request]]:
        """Take the groups for one pass. A prompt goes alone where padding would leave a trace."""
        groups = [waiting.popleft()]
        while self._pads_prompts and waiting and sum(map(len, groups)) < room:
            longest = max(len(group[0].tokens) for group in (*groups, waiting[0]))
            has_images = groups[0][0].images or waiting[0][0].images
            if has_images or longest * (len(groups) + 1) > PREFILL_TOKENS:
                break
            groups.append(waiting.popleft())
        return groups


class OnePrompt:
    """Decodes one prompt's samples at a time, with the model's own cache and attention."""

    def __init__(self, model: Any, settings: EngineSettings, recorder: RouteRecorder) -> None:
        self._model, self._settings = model, settings
        self._prefill = functools.partial(_prefill, model, settings.device, recorder)
        self._cache: Any = None

    def admit(self, waiting: Waiting) -> list[Admitted]:
        if self._cache is not None or not waiting:
            return []
        group, most = waiting.popleft(), self._settings.max_sequences
        if len(group) > most:
            waiting.appendleft(group[most:])
            group = group[:most]
        self._cache, logits, routes, _ = self._prefill([group[0].tokens], group[0].images)
        self.keep([0] * len(group))
        return [Admitted(group, logits.expand(len(group), -1), routes * len(group))]

    def decode(self, tokens: Sequence[int]) -> Tensor:
        ids = to_device(torch.tensor(tokens), self._settings.device)[:, None]
        cache = {_cache_name(self._model): self._cache}
        return self._model(ids, use_cache=True, **cache).logits[:, -1]

    def keep(self, rows: Sequence[int]) -> None:
        if rows:
            self._cache.reorder_cache(to_device(torch.tensor(rows), self._settings.device))
        else:
            self.clear()

    def clear(self) -> None:
        self._cache = None


def _prefill(
    model: Any,
    device: torch.device,
    recorder: RouteRecorder,
    prompts: Sequence[Sequence[int]],
    images: Sequence[ImageSpan] = (),
) -> _Prefilled:
    """Run the model as it is on prompts, which are padded on the left if their lengths differ.

    A prompt with `images` comes alone.
    """
    longest = max(map(len, prompts))
    ids = torch.tensor([[prompt[0]] * (longest - len(prompt)) + list(prompt) for prompt in prompts])
    positions = torch.stack([torch.arange(len(each) - longest, len(each)) for each in prompts])
    inputs = {"input_ids": ids}
    if positions.min() < 0:
        inputs |= {"attention_mask": (positions >= 0).long(), "position_ids": positions.clamp(0)}
    if images:
        vision = model.source.vision
        inputs |= vision.pixels([span.image for span in images])
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        if vision.token_types:
            inputs[vision.token_types] = (ids == vision.placeholder).long()
    if hasattr(model.base_model, "rope_deltas"):  # Qwen's models remember the last prompt's.
        model.base_model.rope_deltas = None
    inputs = {name: to_device(each, device) for name, each in inputs.items()}
    output = model(**inputs, use_cache=True, logits_to_keep=1)
    routes: list[np.ndarray | None] = [None] * len(prompts)
    if (chosen := recorder.take()) is not None:
        rows = chosen.unflatten(0, ids.shape).cpu().numpy()
        routes = [row[-len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]
    shift = output.get("rope_deltas") if images else None
    cache, logits = output[_cache_name(model)], output.logits[:, -1]
    return _Prefilled(cache, logits, routes, 0 if shift is None else int(shift))


def _cache_name(model: Any) -> str:
    """Name the argument that takes the cache, which is another in purely recurrent models."""
    names = inspect.signature(model.forward).parameters
    return "cache_params" if "cache_params" in names else "past_key_values"
