"""`hybridrl score` and `hybridrl data --check`: trying rewards and verifiers without a run.

The responses to score come from a user's file, or from a run's own rollout log.
"""

import functools
import itertools
import math
import sys
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hybridrl.core import run_files
from hybridrl.core.config.data import DataSettings, usable_marks
from hybridrl.core.config.loading import merge, read_yaml, validate
from hybridrl.core.config.reward import AUTO, Rewards, ScoringSettings
from hybridrl.core.config.secrets import with_variables
from hybridrl.core.config.section import Section
from hybridrl.core.errors import InputError
from hybridrl.core.failures import failed, with_failures_last
from hybridrl.core.images import ImageSpan, marks_in
from hybridrl.core.plugins import name_of
from hybridrl.core.prompt import Prompt
from hybridrl.core.run_files import json_rows
from hybridrl.core.terminal import printable
from hybridrl.outputs.monitoring.logged_rows import parsed, whole_episodes
from hybridrl.tasks.data import understand_sources
from hybridrl.tasks.data.files import read_rows
from hybridrl.tasks.data.image_cells import ImageReader
from hybridrl.tasks.data.layouts import understand_rows
from hybridrl.tasks.data.messages import to_messages
from hybridrl.tasks.data.row import Row, checked_size, column_name
from hybridrl.tasks.rewards import RewardPool, Score, Scorer
from hybridrl.tasks.rewards.part import BUILT_INS
from hybridrl.tasks.rewards.proof import Proof
from hybridrl.tasks.rewards.score import Response, TrainingProgress
from hybridrl.tasks.rewards.scorer import TOKEN_IDS, Binding
from hybridrl.tasks.rewards.shaping import no_verifier

_CHARACTERS_AHEAD = 256_000_000
_ROWS_AHEAD = 256
_ROWS_AT_ONCE = 128
_LARGEST_GROUP = 4096
_OF_A_RESPONSE = ("response", "response_tokens", "finish_reason", *TOKEN_IDS)


class Entry(NamedTuple):
    response: Response
    where: str
    size: int
    group: Any = None
    extra_reward: float = 0.0
    """What a run's roles added, which only they could work out again."""


Submitted = tuple[Future[list[Score]], list[Entry]]
Scored = tuple[Score, Any, float]
"""With the response's group, and what a run's roles added to its reward."""


class _RewardSections(Section):
    reward: Rewards = AUTO
    scoring: ScoringSettings = ScoringSettings()
    data: DataSettings = DataSettings.model_validate({})


def check_verifiers(data: DataSettings, given: dict[str, Any]) -> Generator[Any, None, None]:
    """Try each row's built-in verifier on the row's own answer, and yield the rows that fail."""
    settings = validate(_RewardSections, given)
    sources = understand_sources(data, guess=any(x.name == "auto" for x in settings.reward))
    rows = ((x.source, (x, row.where)) for _, prompts in sources for x, row in prompts)
    scorer = Scorer(settings.reward)
    with Proof(scorer, settings.scoring) as proof:
        while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            yield from ({"row": where, "fault": fault} for where, fault in proof.try_rows(batch))
        if proof.is_empty:
            raise InputError(
                "No row has a built-in verifier to prove. To try a function of your own, give "
                "`hybridrl score` a file of responses."
            )
        scorer.check_sources()
        proof.conclude()


def score_file(path: Path, given: dict[str, Any]) -> Generator[Score, None, None]:
    """Yield each response's score, in order. For a log, settings not `given` are the run's."""
    is_log = _is_log(path)
    file, stored = _settings_behind(path) if is_log else (None, {})
    keys = {"scoring", "reward"} - (given.keys() & {"reward"})
    below = with_variables({key: value for key, value in stored.items() if key in keys})
    settings = validate(_RewardSections, merge(below, given))
    follows_rows = "reward" not in given or any(x.name == "auto" for x in settings.reward)
    if file and "reward" not in given:
        print(printable(f"The reward is the one in {file}."), file=sys.stderr)
    scorer = Scorer(settings.reward)
    if is_log:
        entries = _read_log(path, settings.data, _own_rewards_in(stored) if follows_rows else None)
    else:
        entries = _read_file(path, settings.data, follows_rows, scorer.takes_images)
    with RewardPool(scorer, settings.scoring) as pool:
        groups = _groups(entries, scorer, pool, settings.data, is_log)
        submitted = ((pool.submit_group([x.response for x in group]), group) for group in groups)
        scored = _in_order(submitted, max(_ROWS_AHEAD, 2 * settings.scoring.max_concurrent))
        yield from _as_trained(list(scored)) if is_log else (score for score, _, _ in scored)


def _groups(
    entries: Iterator[Entry], scorer: Scorer, pool: RewardPool, data: DataSettings, is_log: bool
) -> Iterator[list[Entry]]:
    """Check the rows. For a reward of groups, join neighbours that share all that it reads."""
    tested: dict[str, Binding] = {}
    group: list[Entry] = []
    shared = None
    try:
        for entry in entries:
            bindings = _checked(entry, scorer, is_log)
            for binding in bindings:
                if tested.setdefault(binding.part.name, binding) is binding:
                    pool.test_built_in(binding.part)
            key = None
            if any(x.needs_group for x in bindings):
                entry = entry if is_log else _without_own_columns(entry, data)
                prompt = entry.response.prompt
                read = [x.columns() for x in scorer.bindings(prompt)]
                key = [entry.group, prompt.messages]
                key += [] if is_log else [prompt.answer, prompt.reward, read]
            if group and (key is None or key != shared or len(group) == _LARGEST_GROUP):
                yield group
                group = []
            group.append(entry)
            shared = key
    except InputError:
        yield from [group] if group else []
        raise
    yield from [group] if group else []
    for binding in tested.values():
        binding.check_known()
    scorer.check_sources()


def _checked(entry: Entry, scorer: Scorer, is_log: bool) -> list[Binding]:
    prompt = entry.response.prompt
    try:
        scorer.check(prompt)
        bindings = scorer.bindings(prompt)
        needed = {name for x in bindings for name in x.part.required}
        counted = is_log or str(prompt.columns.get("response_tokens")).isdecimal()
        if "response_tokens" in needed and not counted:
            raise InputError("This reward needs a whole number in the column 'response_tokens'.")
        is_trl = any(x.form == "trl" for x in bindings)
        if is_trl and needed & {*TOKEN_IDS} and entry.response.token_ids is None:
            raise InputError("This reward needs a list of numbers in the column 'completion_ids'.")
    except InputError as error:
        logged = " A log has only the columns that the run's own reward read." if is_log else ""
        raise InputError(f"{entry.where}: {error}{logged}") from None
    return bindings


def _without_own_columns(entry: Entry, data: DataSettings) -> Entry:
    """Leave only the columns that the responses to one prompt can share."""
    prompt = entry.response.prompt
    mapped = (theirs for ours, theirs in data.columns.items() if ours in _OF_A_RESPONSE)
    own = {*_OF_A_RESPONSE, *map(column_name, mapped)}
    columns, cells = (
        {k: v for k, v in row.items() if column_name(k) not in own}
        for row in (prompt.columns, prompt.cells)
    )
    prompt = replace(prompt, columns=columns, cells=cells)
    return entry._replace(response=entry.response._replace(prompt=prompt))


def _in_order(submitted: Iterator[Submitted], ahead: int) -> Iterator[Scored]:
    """Keep the pool busy, and hold only `ahead` groups in memory, or fewer if they are huge."""
    pending: deque[Submitted] = deque()
    held = 0

    def first() -> Iterator[Scored]:
        nonlocal held
        future, group = pending.popleft()
        held -= sum(x.size for x in group)
        for score, entry in zip(future.result(), group, strict=True):
            yield score, entry.group, entry.extra_reward

    try:
        for future, group in submitted:
            pending.append((future, group))
            held += sum(x.size for x in group)
            while pending and (
                len(pending) > ahead or held > _CHARACTERS_AHEAD or pending[0][0].done()
            ):
                yield from first()
    except InputError:
        # The output then shows every row before the one at fault, however fast the pool was.
        while pending:
            yield from first()
        raise
    while pending:
        yield from first()


def _as_trained(scored: list[Scored]) -> Iterator[Score]:
    """Add what the roles added, and give each failed response its place in its group."""
    ceilings = [x.penalty + min(0, extra) if failed(x.status) else None for x, _, extra in scored]
    own = [x.penalty if failed(x.status) else x.reward for x, _, _ in scored]
    rewards = [math.nan if x is None else x + y[2] for x, y in zip(own, scored, strict=True)]
    rewards = with_failures_last(rewards, [str(group) for _, group, _ in scored], ceilings)
    for (score, _, _), reward in zip(scored, rewards, strict=True):
        yield replace(score, reward=None if math.isnan(reward) else reward)


def _is_log(path: Path) -> bool:
    first = next(json_rows(path), {}) if path.suffix == ".jsonl" and path.is_file() else {}
    return {"group", "loss_mask", "columns", "context"} <= first.keys()


def _settings_behind(log: Path) -> tuple[Path | None, dict[str, Any]]:
    """Find the recipe that a log was made with, and return its file and its values."""
    summary = log.with_name(run_files.SUMMARY)
    if isinstance(settings := next(json_rows(summary), {}).get("settings"), dict):
        return summary, settings
    run = next(filter(run_files.is_a_run, log.resolve().parents[:3]), None)
    return (run / run_files.RECIPE, read_yaml(run / run_files.RECIPE)) if run else (None, {})


def _own_rewards_in(stored: dict[str, Any]) -> set[str]:
    """Return the names that a log may give. A log alone never makes a file's code run."""
    data = stored.get("data") or {}
    sources = [*(data.get("train") or ()), *(data.get("eval") or ())]
    return {*BUILT_INS, no_verifier.__name__, *(x.get("reward") for x in sources)}


def _read_log(path: Path, data: DataSettings, allowed: Collection[str] | None) -> Iterator[Entry]:
    """Read a rollout log. Rows keep their own rewards, unless `allowed` is None."""
    number = size = 0

    def counted(lines: Iterable[bytes]) -> Iterator[bytes]:
        nonlocal number, size
        for line in filter(bytes.strip, lines):
            number, size = number + 1, len(line)
            yield line

    with path.open("rb") as file:
        try:
            for values in whole_episodes(parsed(counted(file))):
                response = _logged_response(values, _logged_prompt(values, data, allowed))
                extra = values.get("extra_reward") or 0
                yield Entry(response, f"{path}, line {number}", size, values["group"], extra)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path}, line {number}: not a logged response: {reason}.") from None


def _logged_prompt(
    values: dict[str, Any], data: DataSettings, allowed: Collection[str] | None
) -> Prompt:
    context, row = values["context"], {"answer": values["answer"], **values["columns"]}
    mapped = {column_name(ours): row[theirs] for ours, theirs in data.columns.items()}
    answer = mapped.pop("answer", values["answer"])
    own = None if allowed is None else context.get("own_reward")
    if own and own not in (allowed or ()):
        raise InputError(f"These rows were scored by {own}. To run it, add --reward {own}.")
    return Prompt(
        values["prompt"],
        answer,
        values["columns"] | mapped,
        values["source"],
        name_of(no_verifier) if own == no_verifier.__name__ else own,
        opens_reasoning=context.get("opens_reasoning", False),
        reasoning_marks=data.reasoning_marks or _logged_marks(context),
        id=values["row_id"],
        prompt_was_text=context.get("prompt_was_text", False),
        images=[*map(ImageSpan.of_log, values.get("images", ()))][
            : len(marks_in(values["prompt"]))
        ],
    )


def _logged_marks(context: dict[str, Any]) -> list[str]:
    marks = context.get("reasoning_marks")
    return usable_marks(marks) if marks else []


def _logged_response(values: dict[str, Any], prompt: Prompt) -> Response:
    context, step = values["context"], values["step"]
    return Response(
        "",
        prompt,
        values["response"],
        sum(values["loss_mask"]),
        values["finish_reason"],
        TrainingProgress(
            **context.get("progress", {"step": step, "global_step": max(0, step - 1)})
        ),
        earned=[reward for _, reward in values["turn_rewards"]],
        failure=(values["status"], values["error"]) if context.get("episode_failed") else None,
        token_ids=values["tokens"][values["loss_mask"].index(1) :],
        turns=values["turns"],
    )


def _read_file(
    path: Path, data: DataSettings, follows_rows: bool, with_images: bool
) -> Iterator[Entry]:
    rows = functools.partial(read_rows, path, ["response", *data.columns.values()], data.encoding)
    reader = ImageReader(data)
    read = (lambda: reader.rows(rows())) if with_images else rows
    for prompt, row in understand_rows(read, data, require_prompt=False):
        if row.images:  # There are no tokens for them to lie among.
            images = row.images.listed or row.images.known.values()
            prompt = replace(prompt, images=[ImageSpan(each, 0, 0) for each in images])
        if not follows_rows:
            # A data set's name only suggests a reward, and the command line has named one.
            prompt = replace(prompt, reward=None)
        prompt = replace(prompt, reasoning_marks=data.reasoning_marks or ())
        columns = prompt.columns
        count, step = str(columns.get("response_tokens")), str(columns.get("step"))
        ids = columns.get("completion_ids")
        response = Response(
            "",
            prompt,
            _response_of(prompt, row),
            int(count) if count.isdecimal() else 0,
            columns.get("finish_reason") or "stop",
            TrainingProgress(int(step), int(step), max(1, int(step)))
            if step.isdecimal()
            else TrainingProgress(),
            token_ids=ids if isinstance(ids, list) else None,
        )
        yield Entry(response, row.where, checked_size(row.values, row.where), columns.get("group"))


def _response_of(prompt: Prompt, row: Row) -> str:
    if "response" not in prompt.columns:
        raise InputError(
            f"{row.where}: no 'response' among the columns {', '.join(row.values):.300}. "
            "Add one, or set data.columns.response=NAME."
        )
    response = prompt.columns["response"]
    if response and isinstance(response, list | dict):
        return to_messages(response, f"{row.where}, column 'response'")[-1]["content"]
    return "" if response is None else str(response)
