"""From the recipe's `data` section to the training stream and the evaluation sets."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hybridrl.config.data import DataSettings, Source
from hybridrl.data.progress import row_counter
from hybridrl.data.sources import check_files, understand_sources, unused_name
from hybridrl.data.store import PromptStore
from hybridrl.data.stream import Part, PromptStream, permutation
from hybridrl.data.templates import ChatEncoder
from hybridrl.errors import InputError
from hybridrl.prompt import Prompt

log = logging.getLogger("hybridrl")

_BATCH_CHARACTERS = 250_000


@dataclass(frozen=True)
class Prompts:
    train: PromptStream | None
    eval: dict[str, list[Prompt]]


def load_prompts(
    settings: DataSettings,
    tokenizer: Any,
    seed: int,
    guess_rewards: bool = True,
    encoder: ChatEncoder | None = None,
) -> Prompts:
    """Read, check and tokenise every row.

    With `guess_rewards`, a row whose data set's name says which verifier it needs gets that one.
    An `encoder` that adds tools to each prompt does so before the prompt is measured.
    """
    check_files(settings)
    encoder = encoder or ChatEncoder(tokenizer, settings.chat_template, settings.chat_template_args)
    by_weight = any(source.weight for source in settings.train or ())
    parts: list[Part] = []
    held_out: list[Prompt] = []
    for source, name, store in _load(settings, "train", encoder, guess_rewards):
        is_held = _hold_out(store, settings.eval_fraction, seed, name)
        held_out += (store[row] for row in np.flatnonzero(is_held).tolist())
        rows = _select(np.flatnonzero(~is_held), source, seed if settings.shuffle else None)
        parts.append(Part(store, rows, (source.weight or 1) if by_weight else len(rows)))
        log.info(f"data.train: {len(rows):,} prompts from {name}.")

    sets = {}
    for source, name, store in _load(settings, "eval", encoder, guess_rewards):
        # Not the run's seed, so that all runs are judged on the same prompts.
        rows = _select(np.arange(len(store)), source, 0 if settings.shuffle else None)
        sets[name] = [store[row] for row in rows.tolist()]
        log.info(f"data.eval: {len(rows):,} prompts from {name}.")
    if held_out:
        sets[unused_name("held_out", sets)] = held_out
        log.info(f"data.eval_fraction: {len(held_out):,} prompts held out.")
    return Prompts(PromptStream(parts, seed, settings.shuffle) if parts else None, sets)


@dataclass
class _Tally:
    """Counts rows, and remembers where the first few are."""

    count: int = 0
    places: list[str] = field(default_factory=list)

    def add(self, where: str) -> None:
        self.count += 1
        if len(self.places) < 10:
            self.places.append(where)

    def __str__(self) -> str:
        file = self.places[0].rpartition("row ")[0]
        others = (place.removeprefix(file) for place in self.places[1:])
        return ", ".join([self.places[0], *others]) + ", ..." * (self.count > len(self.places))


def _load(
    settings: DataSettings, role: str, encoder: ChatEncoder, guess_rewards: bool
) -> Iterator[tuple[Source, str, PromptStore]]:
    sources = getattr(settings, role) or ()
    for source, (name, prompts) in zip(sources, understand_sources(settings, role), strict=True):
        if not guess_rewards:
            prompts = ((replace(each, reward=source.reward), where) for each, where in prompts)
        yield source, name, _store(prompts, name, encoder, settings.max_prompt_tokens)


def _store(
    prompts: Iterator[tuple[Prompt, str]], name: str, encoder: ChatEncoder, max_tokens: int
) -> PromptStore:
    store, too_long, unanswered = PromptStore(), _Tally(), _Tally()
    longest = 0
    with row_counter(name) as report:
        for batch in _rendered_batches(prompts, encoder):
            encoded = encoder.encode([text for _, _, text in batch])
            for (prompt, where, text), tokens in zip(batch, encoded, strict=True):
                longest = max(longest, len(tokens))
                if not tokens:
                    raise InputError(f"{where}: the chat template gives no tokens for this row.")
                if len(tokens) > max_tokens:
                    too_long.add(where)
                    continue
                if prompt.answer is None:
                    unanswered.add(where)
                store.append(prompt, tokens, opens_reasoning=text.rstrip().endswith("<think>"))
            report(len(store) + too_long.count)

    total = len(store) + too_long.count
    limit = f"longer than data.max_prompt_tokens={max_tokens} (the longest has {longest:,} tokens)"
    if not total:
        raise InputError(f"The data source '{name}' has no rows.")
    if not len(store):
        raise InputError(f"All {total:,} prompts of {name} are {limit}. Raise it. See {too_long}.")
    if too_long.count:
        log.warning(f"Dropped {too_long.count:,} of {total:,} prompts as {limit}: {too_long}")
    if 0 < unanswered.count < len(store):
        log.warning(f"{unanswered.count:,} of {total:,} rows have no answer: {unanswered}")
    return store


def _rendered_batches(
    prompts: Iterator[tuple[Prompt, str]], encoder: ChatEncoder
) -> Iterator[list[tuple[Prompt, str, str]]]:
    batch, characters = [], 0
    for prompt, where in prompts:
        text = encoder.render(prompt.messages, where)
        batch.append((prompt, where, text))
        characters += len(text)
        if characters > _BATCH_CHARACTERS or len(batch) == 1000:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _hold_out(store: PromptStore, fraction: float, seed: int, name: str) -> np.ndarray:
    """A mask over the rows. The repeats of a prompt stay together, or they would leak."""
    if not fraction:
        return np.zeros(len(store), bool)
    distinct, inverse = np.unique(store.identities, return_inverse=True)
    count = max(1, round(fraction * len(distinct)))
    if count >= len(distinct):
        raise InputError(
            f"data.eval_fraction={fraction} leaves none of the {len(distinct)} distinct prompts "
            f"of {name} to train on. Lower it, or add rows."
        )
    return (permutation(len(distinct), seed, "held out") < count)[inverse]


def _select(rows: np.ndarray, source: Source, seed: int | None) -> np.ndarray:
    """Apply `count` or `fraction`: whole copies, then a sample (with no seed, the first rows)."""
    count = source.count or max(1, round((source.fraction or 1) * len(rows)))
    copies, rest = divmod(count, len(rows))
    order = np.arange(len(rows)) if seed is None else permutation(len(rows), seed, "select")
    return np.concatenate([np.tile(rows, copies), rows[np.sort(order[:rest])]])
