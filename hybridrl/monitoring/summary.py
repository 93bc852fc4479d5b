"""What is said when a run has ended."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from hybridrl.monitoring.changes import changes_since_start
from hybridrl.monitoring.diagnoses import findings
from hybridrl.monitoring.history import History
from hybridrl.terminal import duration

_SHARES = {
    "accuracy": "accuracy",
    "answered": "answers in a readable form",
    "accuracy_if_answered": "accuracy where both had such an answer",
}


def closing_summary(folder: Path) -> str:
    history = History.read(folder)
    seconds = sum(sum(history.between(f"time/{x}", 0, history.step)) for x in ("step", "evaluate"))
    lines = [f"Done: {history.step} steps in {duration(seconds)}.", *_results(folder, history)]
    for each in findings(history):
        lines.append(f"  {each.title}, from step {each.first_step} to {each.last_step}.")
    run, recipe = shlex.quote(str(folder)), shlex.quote(str(folder / "recipe.yaml"))
    data = "" if history.eval_sets else " data.eval=FILE"
    lines += [
        f"The trained model is in {folder / 'model'}, and the report in {folder / 'report.html'}.",
        f"To evaluate it:   hybridrl eval {run}{data}",
    ]
    length = f"train.steps={2 * history.step}"
    if epochs := history.setting("train.epochs"):
        length = f"train.epochs={2 * epochs:g}"
    return "\n".join([*lines, f"To train further: hybridrl train {recipe} {length}"])


def _results(folder: Path, history: History) -> Iterator[str]:
    rewards = history.between(history.reward_name, 0, history.step)
    if span := min(10, len(rewards) // 2):
        first, last = fmean(rewards[:span]), fmean(rewards[-span:])
        yield f"  Training reward: {first:.3f} -> {last:.3f} (the first and last {span} steps)"
    for name in history.eval_sets:
        step = history.steps(f"eval/{name}/accuracy")[-1]
        for share, change in changes_since_start(folder, name, step).items():
            yield (
                f"  {name}, {_SHARES[share]}: {change.before:.3f} -> {change.after:.3f} (paired "
                f"95%: {change.low:+.3f} to {change.high:+.3f}, on {change.prompts} prompts)"
            )
