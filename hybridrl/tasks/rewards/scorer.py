"""Which parts score a row, what each is given, and how their outcomes make one score.

A function may take its arguments in hybridrl's own form, in verl's or in TRL's.
"""

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, cast

from hybridrl.core.errors import InputError
from hybridrl.core.failures import Status, failed
from hybridrl.core.images import opened_on_arrival
from hybridrl.core.prompt import Prompt
from hybridrl.core.redaction import redacted
from hybridrl.tasks.cells import ENOUGH_TO_SEE_A_ZERO
from hybridrl.tasks.reasoning import reply_of, with_think_tags, without_answer_tags
from hybridrl.tasks.rewards.gsm8k import expected_number
from hybridrl.tasks.rewards.part import RewardPart, make_part
from hybridrl.tasks.rewards.score import Outcome, Response, Score
from hybridrl.tasks.rewards.shaping import no_verifier

if TYPE_CHECKING:
    from hybridrl.core.config.reward import RewardSettings

_WORST_FIRST: tuple[Status, ...] = ("crash", "memory", "error", "timeout", "unscored", "ok")
_NAMES_OF_SHAPING = re.compile("format|length", re.IGNORECASE)
_NAMES_OF_TASKS = re.compile(r"(?i)correct|accura|verif|(?<![a-z])(?:acc|right|solved?)(?![a-z])")
ENVIRONMENT = "environment"
"""The part that an environment's rewards add up to."""
Form = Literal["response", "response_in_group", "group", "verl", "verl_batch", "trl"]

_OF_THE_RUN = ("step", "finish_reason", "responses")
"""Parameters that the run fills in, unless the data has a column of that name."""
_ALWAYS_GIVEN = ("response", "response_tokens", "opens_reasoning")
_VERL_COLUMNS = ("data_source", "reward_model", "ground_truth", "extra_info")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
# TRL passes the first, and its manual has also spelt it as the second.
TOKEN_IDS = ("completion_ids", "completions_ids")
_TRL_MARKS = {"completions", "trainer_state", *TOKEN_IDS}
_TRL = ("prompts", "log_metric", "log_extra", *_TRL_MARKS)


class Scorer:
    """Chooses the parts that score each row. It runs nothing, and can be pickled to any node.

    A row's own reward takes the place, and the weight, of the recipe's task verifiers and of
    `auto`. Where the recipe has none of those, it is added with weight 1. Other parts always apply.
    """

    def __init__(
        self, rewards: Sequence["RewardSettings"], reward_names: Iterable[str | None] = ()
    ) -> None:
        self._auto = next((x for x in rewards if x.name == "auto"), None)
        if self._auto and self._auto.args:
            raise InputError("reward: auto takes no args. Name the reward that they are for.")
        named = [x for x in rewards if x.name != "auto"]
        self._targets = [x.name if isinstance(x.name, str) else "" for x in named]
        self._listed = [make_part(x.name, x.weight, x.args, x.on_timeout) for x in named]
        self._by_own_reward: dict[str | None, tuple[RewardPart, ...]] = {}
        self._known: set[str] = set()
        """The columns of the rows that have been checked."""
        self._indexes: dict[str, Counter[str]] = defaultdict(Counter)
        """Each source's answers that `multiple_choice` takes for indexes into unknown options."""
        for name in reward_names:
            self._parts_with(name)

    @property
    def takes_images(self) -> bool:
        return any(
            x.takes_everything or {"images", "image"} & {*x.required, *x.optional}
            for x in self._listed
            if not x.built_in
        )

    def parts(self, prompt: Prompt) -> tuple[RewardPart, ...]:
        """Return the parts that score this row, the main one first."""
        if prompt.reward or not self._auto or any(x.verifies for x in self._listed):
            return self._parts_with(prompt.reward)
        if expected_number(prompt.answer, plain=True) is None:
            raise InputError(
                f"No reward is set, and the answer {prompt.answer!r:.60} is not a plain number. "
                "Set `reward`, as in reward=math or reward=file.py:function, or mend the row."
            )
        return self._parts_with("gsm8k")

    def bindings(self, prompt: Prompt) -> list["Binding"]:
        return [Binding(part, prompt, self._known) for part in self.parts(prompt)]

    def check(self, prompt: Prompt) -> None:
        """Raise InputError if this row of the data cannot be scored, and note what it has."""
        self._known.update(prompt.columns, prompt.cells)
        self.check_alone(prompt)
        is_index = "right_label" not in prompt.columns and str(prompt.answer).isdecimal()
        for part in self.parts(prompt) if is_index else ():
            if part.verifies and part.name == "multiple_choice":
                self._indexes[prompt.source][str(prompt.answer)] += 1

    def check_alone(self, prompt: Prompt) -> None:
        """Raise InputError if this row cannot be scored."""
        for binding in self.bindings(prompt):
            binding.check()
            part = binding.part
            if part.verifies and part.name == "gsm8k" and expected_number(prompt.answer) is None:
                raise InputError(
                    f"The reward gsm8k needs a number, and the answer is {prompt.answer!r:.60}. "
                    "Mend the row, or use reward=math."
                )

    def check_sources(self) -> None:
        """Raise InputError for a fault that only all of the checked rows of a source can show."""
        for source, seen in self._indexes.items():
            if not seen["0"] and seen.total() >= ENOUGH_TO_SEE_A_ZERO:
                raise InputError(
                    f"The reward multiple_choice takes the answers of {source} for indexes, and "
                    "none is 0, so they may count from 1. Set data.option_key to index_from_1 if "
                    "1 means A, or to index_from_0 if it means B."
                )

    def _parts_with(self, own: str | None) -> tuple[RewardPart, ...]:
        if own not in self._by_own_reward:
            parts, main = sorted(self._listed, key=lambda x: not x.verifies), None
            if own in self._targets:
                main = self._listed[self._targets.index(own)]
                parts = [main, *(x for x in parts if x is not main and not x.verifies)]
            elif own:
                replaced = self._auto or next((x for x in parts if x.verifies), None)
                weight = replaced.weight if replaced else 1.0
                main = make_part(own, weight, {}, self._auto.on_timeout if self._auto else None)
                parts = [main, *(x for x in parts if not x.verifies)]
            named, fixed = _with_distinct_names(parts), int(bool(main and not main.shapes))
            self._by_own_reward[own] = (*named[:fixed], *sorted(named[fixed:], key=_priority))
        return self._by_own_reward[own]


def _priority(part: RewardPart) -> tuple[bool, bool, float, int]:
    """Return a sort key that puts the main part first. A name only breaks a tie."""
    by_name = 1 if _NAMES_OF_SHAPING.search(part.name) else -bool(_NAMES_OF_TASKS.search(part.name))
    return not part.verifies, part.shapes, -part.weight, by_name


def _are_equals(first: RewardPart, second: RewardPart) -> bool:
    """Tell whether either could be the main part, as in a mix with a function for each task."""
    ours, theirs = _priority(first), _priority(second)
    return ours[:3] == theirs[:3] and (ours[3] > 0) == (theirs[3] > 0)


def _with_distinct_names(parts: Sequence[RewardPart]) -> tuple[RewardPart, ...]:
    names = [x.name for x in parts]
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return tuple(
        replace(part, name=f"{part.name}_{repeat + 1}") if repeat else part
        for part, repeat in zip(parts, repeats, strict=True)
    )


def combine(parts: Sequence[RewardPart], outcomes: Sequence[Outcome], response: Response) -> Score:
    """Return the weighted sum of the parts that apply, and of the environment's rewards."""
    every = list(zip(parts, outcomes, strict=True))
    applying = [(part, outcome) for part, outcome in every if outcome.applies]
    values, errors = {}, []
    for part, outcome in applying:
        value = part.on_timeout if outcome.over_limit else outcome.value
        if value is not None:
            values[part.name] = value
        if outcome.error:
            errors.append(f"The reward {part.name} {outcome.error}")
    terms = [x.weight * values[x.name] for x, _ in applying if x.name in values]
    statuses = {x.status for _, x in applying}
    status: Status = next((x for x in _WORST_FIRST if x in statuses), "unscored")
    reward = None
    if response.failure:
        status, errors = cast(Status, response.failure[0]), [response.failure[1]]
    elif applying and len(values) == len(applying):
        reward = _sum([_sum(terms), _sum(response.earned)])
        if not math.isfinite(reward):
            reward, status = None, "error"
            shown = " + ".join(f"{x.weight:g} * {values[x.name]:g} ({x.name})" for x, _ in applying)
            errors.append(f"The reward {shown} is past the largest float. Scale its parts down.")

    # In a mix of tasks, the main part is the first among equals that applies to this row.
    equals = (each for each in applying if _are_equals(each[0], parts[0]))
    part, main = next(equals, every[0])
    name = "" if part.shapes else part.name
    broken = [x.name for x, outcome in every if response.failure or failed(outcome.status)]
    if response.failure:
        broken = [ENVIRONMENT if x == no_verifier.__name__ else x for x in broken]
    if response.earned or response.failure:
        values.pop(no_verifier.__name__, None)
        values |= {ENVIRONMENT: _sum(response.earned)} if response.earned else {}
        name = ENVIRONMENT if name in ("", no_verifier.__name__) else name
    extras = {f"{x.name}/{key}": value for x, y in every for key, value in y.extras.items()}
    lost = _sum([min(0.0, x) for x in (*terms, *response.earned)]) if failed(status) else 0.0
    return Score(
        reward=reward,
        status=status,
        parts=values | {k: v for k, v in extras.items() if not isinstance(v, str)},
        correct=None if response.failure else values.get(name),
        answered=main.answered,
        error=redacted("\n".join(errors)) or None,
        main_part=name,
        extracted=main.extracted,
        notes={k: v for k, v in extras.items() if isinstance(v, str)},
        penalty=lost if math.isfinite(lost) else 0.0,
        failed_parts=tuple(broken),
    )


def _sum(terms: Sequence[float]) -> float:
    """Return the exact sum, or NaN past the largest float."""
    with contextlib.suppress(OverflowError, ValueError):
        return math.fsum(terms)
    return math.nan


class Binding:
    """Fills in one part's parameters from one row. `known` names the columns of all rows."""

    def __init__(self, part: RewardPart, prompt: Prompt, known: Set[str] = frozenset()) -> None:
        self.part, self._prompt, self._known = part, prompt, known
        self._names = {*part.required, *part.optional} - part.args.keys()
        self.form = self._form()

    @property
    def gives_list(self) -> bool:
        return self.form in ("group", "verl_batch", "trl")

    @property
    def needs_group(self) -> bool:
        return self.gives_list or self.form == "response_in_group"

    def text_of(self, response: Response) -> str | None:
        """Return what the function reads, or None if there is no reply for a verifier to read."""
        built_in, marks = self.part.built_in, self._prompt.reasoning_marks
        if not built_in:
            return response.text
        if built_in.reads_reasoning:
            return with_think_tags(response.text, marks)
        reply = reply_of(response.text, self._prompt.opens_reasoning, marks)
        return without_answer_tags(reply) if reply is not None and built_in.reads_all else reply

    def columns(self) -> dict[str, Any]:
        """Return the columns that the function is given, or that its arguments come from."""
        prompt, everything = self._prompt, self.part.takes_everything
        row = {**prompt.columns} if self.has_own_form else {**prompt.cells, **prompt.columns}
        if self.form == "trl":  # In a table, a row has every column that another row has.
            row = dict.fromkeys(sorted(self._known)) | row
            row = {x: row[x] for x in row if x not in ("prompt", "completion", *_TRL)}
        elif not self.has_own_form:
            named = (*_VERL_COLUMNS, *sorted(self._names - {"prompt", "answer"}))
            return {x: row[x] for x in named if x in row}
        else:
            row |= {x: None for x in self._names if x not in row and self._shadows(x)}
        names = self._names | {_path_of(x)[0] for x in self.part.cells}
        return row if everything else {x: row[x] for x in row if x in names}

    @property
    def has_own_form(self) -> bool:
        return self.form in ("response", "response_in_group", "group")

    def keywords(
        self, group: Sequence[Response], one: Response | None = None, as_text: bool = False
    ) -> dict[str, Any]:
        """Return the keywords for the response `one`, or for `group` if the call gives a list.

        With `as_text`, TRL's prompts and completions are text and not messages.
        """
        part = self.part
        if self.form == "trl":
            given = self._trl(group, as_text)
        elif self.form == "verl_batch":
            each = [self._verl(x) for x in group]
            given = {f"{name}s": [x[name] for x in each] for name in _VERL}
        elif self.form == "verl":
            given = self._verl(one or group[0])
        else:
            given = {"cells": self._cells()} if part.built_in and part.built_in.cells_read else {}
        # An empty cell and an absent column mean the same, so a default applies to both.
        ours = {k: v for k, v in self._own_keywords(group, one).items() if k not in given}
        ours = {k: v for k, v in ours.items() if v is not None or k not in part.optional}
        if not self.has_own_form:  # `**kwargs` gets only what verl or TRL would pass.
            ours = {k: v for k, v in ours.items() if k in self._names}
        given |= ours
        for name, images in self._images().items():
            if name in given or name in self._names:
                given[name] = [images] * len(group) if self.form == "trl" else images
        if not part.takes_everything:
            given = {k: v for k, v in given.items() if k in self._names}
        return given | dict(part.args)

    def check(self) -> None:
        """Raise InputError if the row lacks what the function needs."""
        if self.form == "trl":  # It takes None for an empty cell. See `check_known`.
            return
        prompt = self._prompt
        self._cells()
        row = {**prompt.columns, "prompt": prompt.messages or None, "answer": prompt.answer}
        row = row if self.has_own_form else {**prompt.cells, **row}
        given = {*_ALWAYS_GIVEN, *self._images(), *(x for x in _OF_THE_RUN if not self._shadows(x))}
        if not self.has_own_form:
            given |= {x + "s" * (self.form == "verl_batch") for x in _VERL}
        for name in self.part.required:
            if name in self._names and name not in given and row.get(name) is None:
                columns = ", ".join(x for x in row if row[x] is not None)
                raise InputError(
                    f"The reward {self.part.name} needs '{name}', which this row lacks (it has: "
                    f"{columns}). Fill it in, remove the row, set data.columns.{name}=NAME, or "
                    f"give '{name}' a default in the function or a value in the reward's args."
                )

    def check_known(self) -> None:
        """Raise InputError if a function in TRL's form needs a column that no row has."""
        given = {*_TRL, *_ALWAYS_GIVEN, *_OF_THE_RUN, *self._known, *self.part.args, "prompt"}
        given |= self._images().keys()
        given |= set() if self._prompt.answer is None else {"answer"}
        missing = [x for x in self.part.required if x not in given]
        if missing and self.form == "trl":
            raise InputError(
                f"The reward {self.part.name} needs '{missing[0]}', which no row has (they have: "
                f"{', '.join(sorted(self._known)):.300}). Set data.columns.{missing[0]}=NAME, or "
                "give it a value in the reward's args."
            )

    def _images(self) -> dict[str, Any]:
        """Return the prompt's images, and the first alone, as TRL's data may have it."""
        if images := opened_on_arrival(self._prompt.images):
            return {"images": images, "image": images[0]}
        is_blank = not self._prompt.columns.get("images")
        return {"images": []} if is_blank and "images" in self.part.required else {}

    def _cells(self) -> dict[str, Any]:
        row, cells = {**self._prompt.columns, "answer": self._prompt.answer}, {}
        for name in self.part.cells:
            value: Any = row
            for key in _path_of(name):
                value = value.get(key) if isinstance(value, Mapping) else None
            if value is None:
                columns = ", ".join(x for x in row if row[x] is not None) or "only a prompt"
                raise InputError(
                    f"The reward {self.part.name} needs {{{name}}}, which this row lacks (it has: "
                    f"{columns}). Fill it in, or write {{{{{name}}}}} for that very text."
                )
            cells[name] = value
        return cells

    def _form(self) -> Form:
        names = self._names
        if "response" not in names:
            if names & _TRL_MARKS or ("prompts" in names and "prompts" not in self._prompt.columns):
                return "trl"
            if "solution_strs" in names:
                return "verl_batch"
            if "solution_str" in names:
                return "verl"
        if "responses" not in names or self._shadows("responses"):
            return "response"
        return "response_in_group" if "response" in names else "group"

    def _shadows(self, name: str) -> bool:
        """Return whether the name stands for a column, and not for what the run has."""
        part = self.part
        if part.built_in or name not in _OF_THE_RUN:
            return False
        if name == "responses" and not (part.takes_everything or "response" in self._names):
            return False  # It has no other way to see what it is to score.
        return name in self._prompt.columns or (name in self._known and name not in part.required)

    def _own_keywords(self, group: Sequence[Response], one: Response | None) -> dict[str, Any]:
        prompt = self._prompt

        def of_responses(values: list[Any]) -> Any:
            return values if self.gives_list else values[0]

        scored = [one] if one else group
        of_the_run = {
            "step": group[0].progress.step,
            "finish_reason": of_responses([x.finish_reason for x in scored]),
        }
        if self.needs_group:
            of_the_run["responses"] = [self.text_of(x) for x in group]
        return {
            **self.columns(),
            **{name: value for name, value in of_the_run.items() if not self._shadows(name)},
            **({} if self.gives_list else {"response": self.text_of(scored[0])}),
            "response_tokens": of_responses([x.tokens for x in scored]),
            "prompt": prompt.messages,
            "answer": prompt.answer,
            "opens_reasoning": prompt.opens_reasoning,
        }

    def _verl(self, response: Response) -> dict[str, Any]:
        row = self.columns()
        judged = row.get("reward_model")
        truths = [judged.get("ground_truth")] if isinstance(judged, Mapping) else []
        truths += [row.get("ground_truth"), self._prompt.answer]
        return {
            "data_source": row.get("data_source") or self._prompt.source,
            "solution_str": response.text,
            "ground_truth": next((x for x in truths if x is not None), None),
            "extra_info": row.get("extra_info") or {},
        }

    def _trl(self, group: Sequence[Response], as_text: bool) -> dict[str, Any]:
        prompt, row = self._prompt, self.columns()
        if "answer" in self._names and row.get("answer") is None:
            row["answer"] = prompt.answer
        offered = self._own_keywords(group, None).keys()
        absent = (x for x in self.part.required if x not in (*row, *offered, *_TRL))
        row |= dict.fromkeys(absent) | {"prompts": prompt.messages}
        completions: list[Any] = [
            [*x.turns] or [{"role": "assistant", "content": x.text}] for x in group
        ]
        if as_text:
            row["prompts"] = prompt.messages[-1]["content"] if prompt.messages else ""
            completions = [x.text for x in group]
        given: dict[str, Any] = {name: [value] * len(group) for name, value in row.items()}
        given |= {"completions": completions}
        state = group[0].progress._asdict()
        given["trainer_state"] = SimpleNamespace(**{x: state[x] for x in state if x != "step"})
        if group[0].token_ids is not None:
            names = [x for x in TOKEN_IDS if x in self._names] or TOKEN_IDS[:1]
            given |= {name: [list(x.token_ids or ()) for x in group] for name in names}
        return given


def _path_of(cell: str) -> list[str]:
    """Split a name such as `Info.level` into a column and the keys within it."""
    column, *keys = cell.split(".")
    return [column.lower(), *keys]
