"""Which rows have replies worth training on, as far as their text tells, and counts of the rest."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hybridrl.core.config.algorithm import ON_PAIRS
from hybridrl.core.config.data import DataSettings
from hybridrl.core.errors import InputError
from hybridrl.core.prompt import Prompt
from hybridrl.tasks.data.conversation import EmptyPromptError
from hybridrl.tasks.data.layouts import understand_row, with_mapped_columns
from hybridrl.tasks.data.messages import EmptyMessageError
from hybridrl.tasks.data.replies import demonstration_in, last_turn, pair_in
from hybridrl.tasks.data.row import (
    FEW,
    Dialogue,
    Row,
    Survey,
    Tally,
    column_name,
    is_blank,
    look_up,
)
from hybridrl.tasks.data.run_logs import has_failed, is_logged, logged_prompt, with_whole_episodes

log = logging.getLogger("hybridrl")

_TRUTHS = {"false": 0, "true": 1}


@dataclass(frozen=True)
class ReplyRules:
    """How the rows' own replies are read, in a run that trains on them."""

    objective: str
    """`sft`, `dpo` or `reward_model`."""
    max_row_tokens: int | None
    max_prompt_tokens: int | None
    generates: bool
    """Whether evaluation samples, so that a row of an evaluation set may have no reply."""


class Flaw(NamedTuple):
    """A reason to leave rows out."""

    text: str
    """It follows "These rows"."""
    mend: str
    is_rare: bool = False
    """Whether more than a few such rows show that the recipe is at fault."""


class LeftOut:
    """Counts the rows of a source that are left out, by their flaws."""

    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = defaultdict(Tally)
        self._flaws: dict[str, Flaw] = {}

    def add(self, flaw: Flaw, where: str) -> None:
        self._flaws.setdefault(flaw.text, flaw)
        self._tallies[flaw.text].add(where)

    def report(self, name: str, kept: int, fate: str = "are left out") -> None:
        """Warn of each flaw. Raise an InputError if no row is kept, or a rare flaw is common."""
        total = kept + sum(tally.count for tally in self._tallies.values())
        refusals = [
            f"{tally.count:,} of {total:,} rows of {name} {text}: {tally}\n{self._flaws[text].mend}"
            for text, tally in self._tallies.items()
            if not kept or (self._flaws[text].is_rare and tally.count > FEW * total)
        ]
        if refusals:
            start = [] if kept else [f"No token of {name} would be trained or evaluated."]
            raise InputError("\n".join(start + refusals))
        self.warn(name, total, fate)

    def warn(self, name: str, total: int, fate: str) -> None:
        for text, tally in self._tallies.items():
            log.warning(f"{tally.count:,} of {total:,} rows of {name} {text}, and {fate}: {tally}")


_CUT_OFF = Flaw(
    "were cut off at a length limit", "Sample them with a higher rollout.max_new_tokens."
)
_FAILED = Flaw("are episodes that failed", "Mend the environment or the agent, and sample again.")
_EMPTY = Flaw("have an empty reply", "Fill them in, or name the right column in data.columns.")
EQUAL = Flaw("have equal sides", "Set data.columns.chosen and data.columns.rejected.")
UNTRAINED = Flaw("have no token to train", "Look at their messages' `weight` and `train`.")


def understand_dialogues(
    rows: Callable[[], Iterable[Row]],
    settings: DataSettings,
    rules: ReplyRules,
    name: str,
    evaluated: bool,
) -> Iterator[tuple[Prompt, Row]]:
    """Give each usable row of one source as a prompt without tokens, and a row with its dialogue.

    A row of a set that is evaluated by sampling needs no reply, and is kept without a flawed one.
    """
    survey = Survey(
        lambda: (with_mapped_columns(x, settings.columns) for x in rows() if not is_logged(x))
    )
    is_pair, is_sampled = rules.objective in ON_PAIRS, evaluated and rules.generates
    left_out, unreplied, trimmed, kept = LeftOut(), Tally(), Tally(), 0
    for row in with_whole_episodes(rows()):
        if flaw := _flaw_of_sample(row, settings, evaluated, is_pair):
            left_out.add(flaw, row.where)
            continue
        try:
            prompt, dialogue = _understand(row, settings, survey, is_pair)
        except (EmptyPromptError, EmptyMessageError) as error:
            left_out.add(Flaw("have an empty prompt or message", str(error), True), row.where)
            continue
        if flaw := _flaw_of_replies(dialogue, row, is_pair, evaluated):
            if not is_sampled:
                left_out.add(flaw, row.where)
                continue
            unreplied.add(row.where)
            dialogue = replace(dialogue, replies=())
        elif dialogue.is_trimmed:
            trimmed.add(row.where)
        kept += 1
        yield prompt, replace(row, dialogue=dialogue)
    left_out.report(name, kept)
    if trimmed.count:
        log.warning(
            f"{trimmed.count:,} rows of {name} go on after the assistant's last turn, and are used "
            f"up to that turn: {trimmed}"
        )
    if 0 < unreplied.count < kept:
        log.warning(
            f"{unreplied.count:,} of {kept:,} rows of {name} have no usable reply, and are "
            f"evaluated only by sampling: {unreplied}"
        )


def _understand(
    row: Row, settings: DataSettings, survey: Survey, is_pair: bool
) -> tuple[Prompt, Dialogue]:
    if dialogue := row.dialogue:
        prompt = logged_prompt(row, settings, survey)
    else:
        read = pair_in if is_pair else demonstration_in
        dialogue = read(with_mapped_columns(row, settings.columns), settings, survey)
        prompt = understand_row(replace(row, dialogue=dialogue), settings, survey)
        is_key = dialogue.uses.keys() & {"answer", "target"}
        if is_key and (label := prompt.columns.get("right_label")) and dialogue.replies[0]:
            # The cell may be an index, and the model is shown labels.
            dialogue = replace(dialogue, replies=[[dialogue.replies[0][0] | {"content": label}]])
    if settings.min_reward is not None:
        uses = {**prompt.uses, _reward_column(row, settings): "compared with data.min_reward"}
        prompt = replace(prompt, uses=uses)
    return prompt, dialogue


def _reward_column(row: Row, settings: DataSettings) -> str:
    return "reward" if is_logged(row) else column_name(settings.columns.get("reward", "reward"))


def _flaw_of_sample(
    row: Row, settings: DataSettings, evaluated: bool, is_pair: bool
) -> Flaw | None:
    """Judge a reply by what the row says of it: its reward, and how it ended."""
    if (least := settings.min_reward) is not None:
        cell = look_up(row.values, column := _reward_column(row, settings), absent := object())
        if cell is absent and not evaluated:
            raise InputError(
                f"{row.where}: data.min_reward needs the column '{column}', and the row has: "
                f"{', '.join(row.values):.300}. Set data.columns.reward=NAME, or remove that key."
            )
        if cell is not absent and not _number(cell, f"{row.where}, column '{column}'") >= least:
            return Flaw(f"have no reward of at least data.min_reward={least:g}", "Lower it.")
    elif not is_pair and _is_labelled_bad(row, settings):
        raise InputError(
            f"{row.where}: its 'label' is false, which marks a bad completion in unpaired "
            "preferences. To train on the good ones, set data.columns.reward=label "
            "data.min_reward=1. To train on all, set data.hide=label."
        )
    if row.values.get("finish_reason") == "length":
        return _CUT_OFF
    return _FAILED if has_failed(row) else None


def _is_labelled_bad(row: Row, settings: DataSettings) -> bool:
    is_in_layout = "completion" in row.values and "label" not in map(column_name, settings.hide)
    return is_in_layout and _TRUTHS.get(str(row.values.get("label")).lower()) == 0


def _number(cell: Any, where: str) -> float:
    try:
        return math.nan if is_blank(cell) else float(_TRUTHS.get(str(cell).lower(), cell))
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{where}: {cell!r:.40} is no number. Write one such as 0.5.") from None


def _flaw_of_replies(dialogue: Dialogue, row: Row, is_pair: bool, evaluated: bool) -> Flaw | None:
    if len(dialogue.replies) < 1 + is_pair:
        return _missing_replies(dialogue, row, is_pair, evaluated)
    for reply in () if dialogue.keeps_tokens else dialogue.replies:
        if not any(x["content"].strip() or x.get("tool_calls") for x in last_turn(reply)):
            return _EMPTY
    return EQUAL if is_pair and dialogue.replies[0] == dialogue.replies[1] else None


def _missing_replies(dialogue: Dialogue, row: Row, is_pair: bool, evaluated: bool) -> Flaw:
    text = "have no reply of the assistant's"
    mend = "End each chat with one, add the column completion, or set data.columns.completion=NAME."
    if is_pair:
        text = "have no pair of replies"
        mend = "Call their columns chosen and rejected, or set data.columns.chosen and rejected."
    elif dialogue.column == "text":
        mend = (
            "A lone 'text' does not say which part is the assistant's. Divide it into the columns "
            "prompt and completion, or write it as messages."
        )
    mend += " To evaluate by sampling, name a `reward`." * evaluated
    return Flaw(text, f"The first has the columns {', '.join(row.values):.300}. {mend}", True)
