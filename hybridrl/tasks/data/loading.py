"""From the recipe's `data` section to the training stream and the evaluation sets."""

import functools
import hashlib
import itertools
import json
import logging
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from tqdm import tqdm

from hybridrl.core.config.data import DataSettings, Source
from hybridrl.core.errors import InputError
from hybridrl.core.images import ImageRef, marks_in
from hybridrl.core.prompt import Prompt
from hybridrl.core.terminal import printable
from hybridrl.tasks.data.layouts import question_of
from hybridrl.tasks.data.made_rows import PromptTooLong, RowReader
from hybridrl.tasks.data.reply_tokens import RowEncoder
from hybridrl.tasks.data.row import FEW, Row, Tally
from hybridrl.tasks.data.screening import Flaw, LeftOut, ReplyRules
from hybridrl.tasks.data.sources import check_files, understand_sources, unused_name
from hybridrl.tasks.data.stream import PromptStore, PromptStream, SourceRows, permutation
from hybridrl.tasks.data.templates import ChatEncoder
from hybridrl.tasks.reasoning import left_open

if TYPE_CHECKING:
    from hybridrl.backends.hf.vision import Vision

log = logging.getLogger("hybridrl")

_BATCH_CHARACTERS = 250_000
_QUIET_S = 2


@dataclass(frozen=True)
class Prompts:
    train: PromptStream | None
    eval: dict[str, list[Prompt]]
    eval_places: dict[str, list[str]]
    """The file and row of each prompt in `eval`."""
    too_long: dict[str, int] = field(default_factory=dict)
    """For each evaluation set, how many more prompts it has that cannot be put to the model."""
    unscorable: dict[str, int] = field(default_factory=dict)
    """For each evaluation set, how many more prompts it has that cannot be scored."""
    longest_row: int = 0
    """The tokens of the longest branch among all rows' replies, with its prompt."""
    end_tokens: frozenset[int] = frozenset()
    """The end-of-turn tokens that the replies train."""
    images: Sequence[ImageRef] = ()
    """One of each source that has any."""
    read_row: RowReader | None = None
    """Makes a prompt of a row that comes up during the run."""

    def rows_in_use(self) -> Iterator[tuple[Prompt, str]]:
        yield from self.train.rows_in_use() if self.train else ()
        for name, prompts in self.eval.items():
            yield from zip(prompts, self.eval_places[name], strict=True)

    def samples(self, size: int) -> list[tuple[str, list[tuple[Prompt, str]]]]:
        """Name each source, and draw up to `size` of its rows, the same ones in every run."""
        samples = []
        for part in self.train.parts if self.train else ():
            rows = np.unique(part.rows)
            rows = rows[permutation(len(rows), "sample")]
            labels = np.asarray(part.store.labels)[rows]
            for label in np.unique(labels):
                chosen = rows[labels == label][:size].tolist()
                drawn = [(part.store[row], part.store.where(row)) for row in chosen]
                samples.append((f"data.train ({drawn[0][0].source})", drawn))
        for name, prompts in self.eval.items():
            by_source: dict[str, list[tuple[Prompt, str]]] = {}
            for row in permutation(len(prompts), "sample").tolist():
                drawn = by_source.setdefault(prompts[row].source, [])
                drawn.append((prompts[row], self.eval_places[name][row]))
            for source, drawn in by_source.items():
                shown = name if len(by_source) == 1 else f"{name}, {source}"
                samples.append((f"data.eval ({shown})", drawn[:size]))
        return samples

    def scorable(self, check: Callable[[Prompt], None]) -> "Prompts":
        """Leave out the few rows of a source for which `check` raises an InputError.

        Raise it, with the places of all such rows, if they are more than a few.
        """
        train, sets, places, unscorable = self.train, {}, {}, {}
        if train:
            train = train.with_parts([_scorable_part(part, check) for part in train.parts])
        for name, prompts in self.eval.items():
            rows = list(zip(prompts, self.eval_places[name], strict=True))
            kept = list(itertools.compress(rows, _passing(rows, len(rows), check)))
            sets[name], places[name] = [x for x, _ in kept], [where for _, where in kept]
            unscorable[name] = len(rows) - len(kept)
        return replace(self, train=train, eval=sets, eval_places=places, unscorable=unscorable)


def load_prompts(
    settings: DataSettings,
    tokenizer: Any,
    seed: int,
    guess_rewards: bool = True,
    encoder: ChatEncoder | None = None,
    *,
    max_eval_tokens: int | None = None,
    overlap: Literal["remove", "remove_some", "keep"] = "remove",
    first_rules: bool = False,
    replies: ReplyRules | None = None,
    vision: "Vision | str" = ChatEncoder.vision,
) -> Prompts:
    """Read, check and tokenise every row.

    With `guess_rewards`, a row whose data set's name says which verifier it needs gets that one.
    An `encoder` that adds tools to each prompt does so before the prompt is measured.
    `overlap` says what becomes of training prompts that are evaluated on: `remove_some` keeps them
    if they are all that a source has. A run that began under `first_rules` keeps its split, which
    depends on the seed, its sets' names, and all of its training prompts as they were.
    With `replies`, each prompt has the row's own replies, with their tokens and loss masks.
    `vision` says how the model sees a row's images, or why it does not.
    """
    check_files(settings)
    encoder = encoder or ChatEncoder(
        tokenizer, settings.chat_template, settings.chat_template_args, settings.reasoning_marks
    )
    encoder.follow_rules(first_rules)
    encoder.vision = vision
    row_encoder = RowEncoder(encoder, replies) if replies else None
    unit, is_sampled = "rows" if replies else "prompts", not replies or replies.generates
    eval_limit = max_eval_tokens or settings.max_prompt_tokens

    def stored(
        prompts: Iterator[tuple[Prompt, Row]], name: str, evaluated: bool
    ) -> tuple[PromptStore, np.ndarray]:
        if not (replies and row_encoder):
            limit = eval_limit if evaluated else settings.max_prompt_tokens
            return _store(prompts, name, encoder, limit, evaluated)
        if evaluated and is_sampled:
            return _store_with_replies(prompts, name, encoder, row_encoder, eval_limit, True)
        return _store_with_replies(prompts, name, encoder, row_encoder, replies.max_prompt_tokens)

    sources = []
    held_out: list[tuple[PromptStore, int]] = []
    understood = understand_sources(settings, "train", first_rules, guess_rewards, replies)
    for source, (name, prompts) in zip(settings.train or (), understood, strict=True):
        hashes = array("Q")
        if settings.eval_fraction:
            prompts = _hashing(prompts, hashes, settings, source, seed, first_rules)
        store, fits = stored(prompts, name, evaluated=False)
        is_held = _hold_out(np.asarray(hashes), fits, settings.eval_fraction, name)
        held_out += ((store, row) for row in np.flatnonzero(is_held).tolist())
        sources.append((source, name, store, np.flatnonzero(~is_held)))

    sets, too_long = {}, {}
    understood = understand_sources(settings, "eval", first_rules, guess_rewards, replies)
    for source, (name, prompts) in zip(settings.eval or (), understood, strict=True):
        store, fits = stored(prompts, name, evaluated=True)
        # Among all rows, and not by the run's seed, so that all runs get the same prompts.
        rows = _select(np.arange(len(fits)), source, 0 if settings.shuffle else None)
        sets[name] = [(store, row) for row in (np.cumsum(fits) - 1)[rows[fits[rows]]].tolist()]
        too_long[name] = len(rows) - len(sets[name]) if is_sampled else 0
        if not sets[name]:
            raise InputError(
                f"data.eval: every {unit[:-1]} that is chosen from {name} is too long."
            )
        log.info(f"data.eval: {len(sets[name]) + too_long[name]:,} {unit} from {name}.")
    if held_out:
        sets[name := unused_name("held_out", sets)] = held_out
        log.info(f"data.eval_fraction: {len(held_out):,} {unit} held out.")
        if replies and is_sampled:
            sets[name] = _with_room_to_sample(held_out, eval_limit)
            too_long[name] = len(held_out) - len(sets[name])
    evaluated = {name: [store[row] for store, row in each] for name, each in sets.items()}

    by_weight, parts = any(source.weight for source in settings.train or ()), []
    questions = {_question(prompt) for each in evaluated.values() for prompt in each}
    for source, name, store, rows in sources:
        if questions and overlap != "keep":
            rows = _unevaluated(
                store, rows, name, questions, overlap == "remove_some", first_rules, unit
            )
        rows = _select(rows, source, seed if settings.shuffle else None)
        weight = (source.weight or 1) if by_weight else len(rows)
        parts.append(SourceRows(store, rows, weight, name))
        log.info(f"data.train: {len(rows):,} {unit} from {name}.")
    lengths = [int(np.asarray(x.store.row_lengths)[x.rows].max()) for x in parts]
    lengths += (store.row_lengths[row] for each in sets.values() for store, row in each)
    stores = {x.store for x in parts} | {store for each in sets.values() for store, _ in each}
    names, tokenise = [part.name for part in parts], functools.partial(_with_tokens, encoder)
    return Prompts(
        PromptStream(parts, seed, settings.shuffle, by_weight) if parts else None,
        evaluated,
        {name: [store.where(row) for store, row in each] for name, each in sets.items()},
        too_long,
        longest_row=max(lengths, default=0),
        end_tokens=row_encoder.end_tokens if row_encoder else frozenset(),
        images=[store.an_image for store in stores if store.an_image],
        read_row=RowReader(settings, names, guess_rewards, tokenise),
    )


def _with_tokens(encoder: ChatEncoder, prompt: Prompt, row: Row, max_tokens: int) -> Prompt:
    ((prompt, _, text, tokens, length),) = _tokenised(
        iter([(prompt, row)]), "", encoder, max_tokens
    )
    if length > max_tokens:
        raise PromptTooLong(
            f"its prompt has {length:,} tokens, and the run is planned for {max_tokens:,}."
        )
    opens, marks = _reasoning_of(prompt, text, encoder)
    return replace(prompt, tokens=tokens, opens_reasoning=opens, reasoning_marks=marks)


def _with_room_to_sample(
    held_out: list[tuple[PromptStore, int]], max_tokens: int
) -> list[tuple[PromptStore, int]]:
    """Keep the rows whose prompts leave room for a response. Training needs no such room."""
    kept = [(store, row) for store, row in held_out if store.lengths[row] <= max_tokens]
    said = f"have a prompt longer than {max_tokens} tokens, the context less the response"
    left_out = LeftOut()
    for store, row in held_out:
        if store.lengths[row] > max_tokens:
            left_out.add(Flaw(said, "Lower rollout.max_new_tokens."), store.where(row))
    left_out.report("held_out", len(kept), "count as wrong")
    return kept


def _question(prompt: Prompt) -> str:
    """Return what a prompt asks, whatever its case, its spacing and its system message."""
    texts = (str(x.get("content")) for x in prompt.messages if x["role"] != "system")
    return " ".join(" ".join(texts).casefold().split())


def _unevaluated(
    store: PromptStore,
    rows: np.ndarray,
    name: str,
    questions: set[str],
    may_be_all: bool,
    first_rules: bool,
    unit: str,
) -> np.ndarray:
    shared = np.array([_question(store[row]) in questions for row in rows.tolist()])
    if not shared.any():
        return rows
    said = f"{shared.sum():,} of the {len(rows):,} {unit} of {name} are also evaluated on"
    if first_rules or (may_be_all and shared.all()):
        log.warning(f"{said}, and this run trains on them. Its evaluation may be too kind.")
        return rows
    if shared.all():
        raise InputError(
            f"data.eval: {said}, which leaves none to train on. Evaluate on other rows, or hold "
            "some out with data.eval_fraction."
        )
    log.warning(f"{said}, and are left out of training.")
    return rows[~shared]


def _scorable_part(part: SourceRows, check: Callable[[Prompt], None]) -> SourceRows:
    distinct = np.unique(part.rows)
    rows = ((part.store[row], part.store.where(row)) for row in distinct.tolist())
    passed = distinct[np.array(_passing(rows, len(distinct), check))]
    return replace(part, rows=part.rows[np.isin(part.rows, passed)])


def _passing(
    rows: Iterable[tuple[Prompt, str]], total: int, check: Callable[[Prompt], None]
) -> list[bool]:
    passed, first, faults = [], "", Tally()
    for prompt, where in rows:
        try:
            check(prompt)
            passed.append(True)
        except InputError as error:
            passed.append(False)
            faults.add(where)
            first = first or f"{where}: {error}"
    counted = f"{faults.count:,} of {total:,} rows cannot be scored"
    if faults.count > FEW * total:
        raise InputError(f"{first}\n{counted}: {faults}")
    if faults.count:
        log.warning(f"{counted}, and are left out: {faults}\n{first}")
    return passed


def _store(
    prompts: Iterator[tuple[Prompt, Row]],
    name: str,
    encoder: ChatEncoder,
    max_tokens: int,
    evaluated: bool,
) -> tuple[PromptStore, np.ndarray]:
    """Tokenise and store the prompts that are short enough, with a mask of them over all rows."""
    store, too_long, unanswered = PromptStore(), Tally(), Tally()
    fits, longest, of_images = bytearray(), (0, ""), ""
    for prompt, row, text, tokens, length in _tokenised(prompts, name, encoder, max_tokens):
        longest = max(longest, (length, "" if length == len(tokens) else "about "))
        fits.append(length <= max_tokens)
        if not fits[-1]:
            too_long.add(row.where)
            of_images = ", or lower data.max_image_pixels" if row.images_by_mark else of_images
            continue
        if prompt.answer is None:
            unanswered.add(row.where)
        store.append(prompt, row, tokens, *_reasoning_of(prompt, text, encoder))

    total = len(store) + too_long.count
    most = f"the longest has {longest[1]}{longest[0]:,} tokens"
    limit = f"longer than data.max_prompt_tokens={max_tokens} ({most})"
    if evaluated:
        room = "data.max_prompt_tokens, or the context less the response"
        limit = f"longer than {max_tokens} tokens, the limit from {room} ({most})"
    if not total:
        raise InputError(f"The data source '{name}' has no rows.")
    if not len(store):
        raise InputError(
            f"All {total:,} prompts of {name} are {limit}. Raise it{of_images}. See {too_long}."
        )
    if too_long.count and evaluated:
        log.warning(
            f"{too_long.count:,} prompts of {name} count as wrong, being {limit}: {too_long}"
        )
    elif too_long.count:
        log.warning(f"Dropped {too_long.count:,} of {total:,} prompts as {limit}: {too_long}")
    if 0 < unanswered.count < len(store):
        log.warning(f"{unanswered.count:,} of {total:,} rows have no answer: {unanswered}")
    return store, np.frombuffer(fits, bool)


def _store_with_replies(
    prompts: Iterator[tuple[Prompt, Row]],
    name: str,
    encoder: ChatEncoder,
    row_encoder: RowEncoder,
    max_prompt_tokens: int | None,
    sampled: bool = False,
) -> tuple[PromptStore, np.ndarray]:
    """Tokenise and store the rows that can be used, with a mask of them over all rows.

    If they are `sampled` from, a row whose replies cannot be used is stored without them.
    """
    store, left_out, unreplied, fits = PromptStore(), LeftOut(), LeftOut(), bytearray()
    limit, too_long = row_encoder.max_tokens, row_encoder.too_long
    if max_prompt_tokens and (sampled or max_prompt_tokens < limit):
        room = ", or the context less the response" * sampled
        said = (
            f"have a prompt longer than {max_prompt_tokens} tokens (data.max_prompt_tokens{room})"
        )
        limit, too_long = max_prompt_tokens, Flaw(said, "Raise that limit.")
    for prompt, row, text, tokens, length in _tokenised(prompts, name, encoder, limit):
        replies = too_long if length > limit else row_encoder.encode(prompt, tokens, row)
        if isinstance(replies, Flaw) and sampled and length <= limit:
            unreplied.add(replies, row.where)
            replies = []
        fits.append(not isinstance(replies, Flaw))
        if isinstance(replies, Flaw):
            left_out.add(replies, row.where)
        else:
            prompt = replace(prompt, replies=replies)
            store.append(prompt, row, tokens, *_reasoning_of(prompt, text, encoder))
    if not fits:
        raise InputError(f"The data source '{name}' has no rows.")
    left_out.report(name, len(store), "count as wrong" if sampled else "are left out")
    unreplied.warn(name, len(fits), "are evaluated only by sampling")
    return store, np.frombuffer(fits, bool)


def _tokenised(
    prompts: Iterator[tuple[Prompt, Row]], name: str, encoder: ChatEncoder, max_tokens: int
) -> Iterator[tuple[Prompt, Row, str, list[int], int]]:
    """Add each prompt's text, tokens and length. A huge one has only an estimate of its length."""
    label = printable(f"Loading {name}")
    with tqdm(prompts, label, unit=" rows", leave=False, disable=None, delay=_QUIET_S) as counted:
        for batch in _rendered_batches(counted, encoder):
            huge = [encoder.estimate_if_too_long(x, max_tokens, row.where) for _, row, x in batch]
            texts = ["" if estimate else x for (*_, x), estimate in zip(batch, huge, strict=True)]
            encoded = encoder.encode(texts)
            for (prompt, row, text), tokens, estimate in zip(batch, encoded, huge, strict=True):
                if not (length := estimate or len(tokens)):
                    raise InputError(f"{row.where}: the chat template gives no tokens for it.")
                if row.images and length <= max_tokens:
                    spans = encoder.spans(tokens, prompt.messages, row.images.known, row.where)
                    prompt = replace(prompt, images=spans)
                yield prompt, row, text, tokens, length


def _reasoning_of(prompt: Prompt, text: str, encoder: ChatEncoder) -> tuple[bool, tuple[str, ...]]:
    """Tell whether the prompt's text ends inside reasoning, and which marks the response has."""
    last, marks = prompt.messages[-1], encoder.reasoning_marks
    opened = left_open(text, marks, last["content"] if last["role"] == "assistant" else "")
    return bool(opened), tuple(filter(None, opened or marks))


def _rendered_batches(
    prompts: Iterable[tuple[Prompt, Row]], encoder: ChatEncoder
) -> Iterator[list[tuple[Prompt, Row, str]]]:
    batch, characters = [], 0
    for prompt, row in prompts:
        text = encoder.render(prompt.messages, row.where, prompt.template_args)
        batch.append((prompt, row, text))
        characters += len(text)
        if characters > _BATCH_CHARACTERS or len(batch) == 1000:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _hashing(
    prompts: Iterator[tuple[Prompt, Row]],
    hashes: "array[int]",
    settings: DataSettings,
    source: Source,
    seed: int,
    first_rules: bool,
) -> Iterator[tuple[Prompt, Row]]:
    """Add each row's hash to `hashes`. A prompt's repeats share it, or they would leak."""
    columns = settings.columns | source.columns
    for prompt, row in prompts:
        question = question_of(row, columns, settings.prompt_template, first_rules)
        question += marks_in(prompt.messages)
        text = json.dumps([seed if first_rules else 0, question])
        hashes.append(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()))
        yield prompt, row


def _hold_out(hashes: np.ndarray, fits: np.ndarray, fraction: float, name: str) -> np.ndarray:
    """Mark for evaluation the rows with the lowest hashes, among those that fit.

    Rows that are too long count too, since the tokenizer and the templates decide which they are.
    """
    if not fraction:
        return np.zeros(fits.sum(), bool)
    distinct = np.unique(hashes)
    is_held = hashes[fits] <= distinct[max(1, round(fraction * len(distinct))) - 1]
    if is_held.all():
        raise InputError(
            f"data.eval_fraction={fraction} leaves none of the {len(distinct)} distinct prompts "
            f"of {name} to train on. Lower it, or add rows."
        )
    if not is_held.any():
        raise InputError(
            f"data.eval_fraction={fraction} holds out only prompts of {name} that are too long. "
            "Raise it, or data.max_prompt_tokens."
        )
    return is_held


def _select(rows: np.ndarray, source: Source, seed: int | None) -> np.ndarray:
    """Apply `count` or `fraction`: whole copies, then a sample (with no seed, the first rows)."""
    count = source.count or max(1, round((source.fraction or 1) * len(rows)))
    copies, rest = divmod(count, len(rows))
    order = np.arange(len(rows)) if seed is None else permutation(len(rows), seed, "select")
    return np.concatenate([np.tile(rows, copies), rows[np.sort(order[:rest])]])
