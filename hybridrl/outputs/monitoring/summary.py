"""Summing a run up: what training changed on each evaluation set, and the closing message."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from hybridrl.core import run_files
from hybridrl.core.run_files import json_rows
from hybridrl.core.terminal import duration
from hybridrl.outputs.monitoring.diagnoses import findings
from hybridrl.outputs.monitoring.history import History
from hybridrl.outputs.monitoring.logged_rows import by_episode
from hybridrl.outputs.monitoring.statistics import (
    PairedChange,
    counted,
    mean,
    paired_change,
    value_of_a_wrong_one,
)
from hybridrl.outputs.status import first_step

_SHARES = {
    "accuracy": "accuracy",
    "answered": "answers in a readable form",
    "accuracy_if_answered": "accuracy where both had such an answer",
}


class _Shares(NamedTuple):
    """Shares of one prompt's responses. None where the reward cannot tell, or none answered."""

    accuracy: float | None
    answered: float | None
    accuracy_if_answered: float | None


def responses_file(folder: Path, name: str) -> Path:
    """Return the file in which an evaluation keeps the responses to the set `name`."""
    return folder / (re.sub(r"[^\w.-]", "_", name) + ".jsonl")


def changes_since_start(
    run: Path, name: str, step: int, measure: str = "accuracy", evals: str = run_files.EVALS
) -> dict[str, PairedChange]:
    """Compare each of `_Shares`'s shares at step 0 and at `step`, prompt by prompt.

    Learning the format moves `answered`. It does not move `accuracy_if_answered`. `evals` is the
    run's folder that has the responses. A branch's own evaluations begin at its first step.
    """
    ends = first_step(run) if evals == run_files.EVALS else 0, step
    files = [responses_file(run / evals / run_files.step_name(each), name) for each in ends]
    if not all(file.exists() for file in files):
        return {}
    before, after = (_outcomes(file, file.stat().st_mtime_ns) for file in files)
    changes = {}
    for index, share in enumerate(_Shares._fields):
        both = [(before[key][index], after[key][index]) for key in before if key in after]
        pairs = [(a, b) for a, b in both if a is not None and b is not None]
        if share == "accuracy" and pairs:
            summary = next(json_rows(files[1].with_name(run_files.SUMMARY)), {})
            wrong = value_of_a_wrong_one(value for pair in pairs for value in pair)
            pairs += [(wrong, wrong)] * (summary.get(f"eval/{name}/too_long") or 0)
        if len(pairs) > 1:
            changes[share] = paired_change(pairs, measure == "accuracy" or share == "answered")
    return changes


@functools.lru_cache(maxsize=256)
def _outcomes(path: Path, _modified: int) -> dict[int, _Shares]:
    """Key the outcomes by a prompt's place and content, since `data.eval` may change."""
    rows = [
        (
            hash((x.get("group"), json.dumps(x.get("prompt")))),
            x.get("answered"),
            x.get("correct"),
            x.get("status", "ok"),
        )
        for x, *_ in by_episode(json_rows(path))
    ]
    values = counted([row[2] for row in rows], [row[3] for row in rows])
    groups = defaultdict(list)
    for (key, answered, *_), value in zip(rows, values, strict=True):
        groups[key].append((value, answered))

    def outcome(rows: list[tuple[float | None, bool | None]]) -> _Shares:
        return _Shares(
            mean(value for value, _ in rows),
            mean(answered for _, answered in rows),
            mean(value for value, answered in rows if answered),
        )

    return {key: outcome(rows) for key, rows in groups.items()}


def closing_summary(folder: Path, reason: str = "") -> str:
    """Sum the run up. `reason` says why it has ended before its last step."""
    history, first = History.read(folder), first_step(folder)
    phases = "step", "evaluate", "reference"
    seconds = sum(sum(history.between(f"time/{x}", 0, history.step)) for x in phases)
    steps = f"{history.step - first} step{'s' * (history.step - first != 1)}"
    steps += f", from step {first} to {history.step}," * bool(first)
    done = f"Done: {steps} in {duration(seconds)}." + f" It ended early: {reason}." * bool(reason)
    lines = [done, *_results(folder, history)]
    for each in findings(history):
        lines.append(f"  {each.title}, from step {each.first_step} to {each.last_step}.")
    model, report = folder / run_files.MODEL, folder / run_files.REPORT
    return "\n".join([*lines, f"The trained model is in {model}, and the report in {report}."])


def _results(folder: Path, history: History) -> Iterator[str]:
    trained = {"KL to the teacher": "teacher_kl", "Training reward": history.reward_name}
    if history.is_supervised:
        trained = {"Training loss": "loss", "Training pairs right": "pair_accuracy"}
    for label, metric in trained.items():
        values = history.between(metric, 0, history.step)
        if span := min(10, len(values) // 2):
            first, last = fmean(values[:span]), fmean(values[-span:])
            steps = f"{span} steps" if span > 1 else "step"
            yield f"  {label}: {first:.3f} -> {last:.3f} (the first and last {steps})"
    yield from (_held_out(history, name) for name in history.held_out_sets)
    for name in history.eval_sets:
        measure = history.measure_of(name)
        step = history.steps(f"eval/{name}/{measure}")[-1]
        for share, change in (
            changes_since_start(folder, name, step, measure).items()
            if step > first_step(folder)
            else ()
        ):
            label = _SHARES[share].replace("accuracy", measure)
            label += f" at step {step}" * (step != history.step)
            yield (
                f"  {name}, {label}: {change.before:.3f} -> {change.after:.3f} (paired "
                f"95%: {change.low:+.3f} to {change.high:+.3f}, on {change.prompts} prompts)"
            )


def _held_out(history: History, name: str) -> str:
    """Say how a set's loss went from its first evaluation to its last."""
    loss = "held-out loss" if history.is_supervised else "KL to the teacher"
    said, steps = [], history.steps(f"eval/{name}/loss")
    for label, key in {loss: "loss", "pairs right": "pair_accuracy", "margin": "margin"}.items():
        if values := history.between(f"eval/{name}/{key}", 0, history.step):
            ends = [*values[:-1][:1], values[-1]]
            said.append(f"{label}: {' -> '.join(f'{x:.3f}' for x in ends)}")
    notes = []
    if (steps[0], steps[-1]) != (0, history.step):
        notes.append(f"steps {steps[0]} to {steps[-1]}" if steps[1:] else f"at step {steps[0]}")
    (then, lowest), (_, latest) = history.best_and_latest(f"eval/{name}/loss")
    if lowest < latest and then != steps[0]:
        notes.append(f"lowest at step {then}: {lowest:.3f}")
    return f"  {name}, {', '.join(said)}" + f" ({'; '.join(notes)})" * bool(notes)
