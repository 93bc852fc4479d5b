"""The diagnoses of runs that lower a loss: SFT, DPO, reward models and distillation."""

import math

from hybridrl.core.config.algorithm import ON_PAIRS
from hybridrl.outputs.monitoring.history import History
from hybridrl.outputs.monitoring.statistics import error_of_change, fmean, standard_error

_STEPS = 10
"""The fewest steps that are averaged. A step's loss depends much on which rows it has."""
_PATIENCE_STEPS = 40
_FAR_BELOW_NATS_A_TOKEN = 0.5


def held_out_loss_rises(history: History) -> str | None:
    """Detect a rise above the lowest value by 5%, or by more on few rows, above all few pairs."""
    for name in history.held_out_sets if history.is_supervised else ():
        if not history.count(key := f"eval/{name}/loss"):
            continue
        (then, lowest), (now, latest) = history.best_and_latest(key)
        rows = sum(history.between(f"eval/{name}/rows", now, now)) or 1
        share = max(0.05, (2 if _is_on_pairs(history) else 0.5) / math.sqrt(rows))
        if latest - lowest <= max(0.02, share * abs(lowest)):
            continue
        said = f"On {name} it rose from {lowest:.3g} at step {then} to {latest:.3g} at step {now}."
        if then == history.steps(key)[0]:
            return (
                f"{said} No evaluation was better than the initial model's. Check that the set is "
                f"like the training data. If it is, {_try_rate(history, 1 / 3)}, with a small "
                f"eval.every and checkpoint.best={key}."
            )
        length = "train.epochs" if history.setting("train.epochs") else "train.steps"
        return (
            f"{said} If the training loss has not risen too, the model is overfitting. Add data or "
            f"lower {length}, in a new run.dir. checkpoint.best={key} keeps the best step."
        )
    return None


def loss_rises(history: History) -> str | None:
    if not (history.is_supervised and (said := _rise(history, "loss"))):
        return None
    in_order = history.setting("data.shuffle") is False
    cause = "Unless later rows are harder (data.shuffle is off), the" if in_order else "The"
    return f"{said} {cause} rate is likely too high: {_try_rate(history, 1 / 3)}."


def loss_stalls(history: History) -> str | None:
    """Detect that SFT learns nothing. A held-out loss is exact, so a fall in one disproves it."""
    if history.setting("algorithm.name") != "sft" or not (said := _stall(history, "loss")):
        return None
    for key in (f"eval/{name}/loss" for name in history.held_out_sets):
        steps = history.steps(key)
        if steps and history.best_and_latest(key)[0][1] < 0.99 * history.columns[key][1][0]:
            return None
    return None if _rise(history, "loss") else f"{said} {_either_rate(history)}"


def chosen_replies_fall(history: History) -> str | None:
    """Detect that DPO wins its margin by making both replies far less likely. A little is usual."""
    if history.setting("algorithm.name") != "dpo":
        return None
    rewards, lengths = (history.recent(x, _STEPS) for x in ("chosen_reward", "response/length"))
    if not (rewards and lengths):
        return None
    beta = history.setting("algorithm.beta")
    if (lost := -fmean(rewards) / beta / fmean(lengths)) <= _FAR_BELOW_NATS_A_TOKEN:
        return None
    return (
        f"Over {_STEPS} steps they were {lost:.2g} nats a token less likely than under the initial "
        f"model (chosen_reward is {fmean(rewards):.3g}), so its text may degrade. Set "
        f"algorithm.beta={3 * beta:.2g} or {_try_rate(history, 1 / 3)}. "
        "It also helps to start from a model that sft has trained on them."
    )


def pairs_at_chance(history: History) -> str | None:
    """Detect an accuracy under 52%, on so many pairs that it cannot be 58%."""
    if not (_is_on_pairs(history) and (shares := _late_values(history, "pair_accuracy"))):
        return None
    share, pairs = fmean(shares), sum(history.recent("rows", len(shares))) or 1
    if share >= min(0.52, 0.58 - 3 * 0.5 / math.sqrt(pairs)):
        return None
    return (
        f"In the last {len(shares)} steps, {share:.0%} of {pairs:,.0f} pairs were ranked right. "
        f"Check with `hybridrl data` that chosen replies are better. {_either_rate(history)}"
    )


def teacher_stays_far(history: History) -> str | None:
    """Detect a KL that stalls or rises, unless a reward that rises is what pulls the other way."""
    if history.setting("algorithm.name") != "distill":
        return None
    if said := _rise(history, "teacher_kl"):
        fix = f"The rate is likely too high: {_try_rate(history, 1 / 3)}."
    elif said := _stall(history, "teacher_kl"):
        fix = _either_rate(history)
    if not said or history.reward_rose(0, history.step, min(history.step // 2, 50)):
        return None
    if history.reward_name in history.columns:
        fix += " If the reward pulls the other way, raise teacher.weight."
    return f"{said} {fix}"


def _rise(history: History, name: str) -> str | None:
    """Describe a rise by a quarter and by five standard errors, since step 1 or lately."""
    span = min(max(_STEPS, history.step // 4), 50)
    if history.step <= span or not (now := history.recent(name, span)):
        return None
    starts = []
    # A rate far too high does its harm in the first update, so only step 1 shows the start.
    for first in history.between(name, 1, 1):
        if _is_on_pairs(history) and history.setting("algorithm.loss") in (None, "sigmoid"):
            starts.append((1, max(first, math.log(2)), standard_error(now)))  # That of chance.
        else:
            starts.append((1, first, standard_error(now) * math.sqrt(span + 1)))
    step = max(0, history.step - 3 * span)
    if history.step >= 2 * span and (before := history.at(step + span).recent(name, span)):
        starts.append((step + span // 2, fmean(before), error_of_change(before, now)))
    for step, start, error in starts:
        if fmean(now) - start > max(0.05, abs(start) / 4, 5 * error):
            return f"It rose from {start:.3g} around step {step} to {fmean(now):.3g}."
    return None


def _stall(history: History, name: str) -> str | None:
    """Describe a fall of under 3% since the start, if noise cannot be hiding one of 20%."""
    before, now = history.between(name, 1, _STEPS), _late_values(history, name)
    if len(before) < _STEPS or not now:
        return None
    start = max(fmean(before), fmean(before[:3]))  # Most of a fall may be over in a few steps.
    if start - fmean(now) >= min(0.03 * start, 0.2 * start - 3 * error_of_change(before, now)):
        return None
    return f"It was {start:.3g} at the start, and {fmean(now):.3g} in the last {len(now)} steps."


def _late_values(history: History, name: str) -> list[float]:
    """Return the values of the later steps, once a fifth of the run and its warm-up are over."""
    warm = _PATIENCE_STEPS + (history.setting("train.warmup_steps") or 0)
    if history.step < max(warm, history.plan.get("steps", 0) / 5):
        return []
    return history.recent(name, min(history.step // 2, 200))


def _is_on_pairs(history: History) -> bool:
    return history.setting("algorithm.name") in ON_PAIRS


def _try_rate(history: History, factor: float) -> str:
    return f"try train.lr={history.setting('train.lr') * factor:.1g} in a branch"


def _either_rate(history: History) -> str:
    return (
        f"If grad_norm is steady, the rate may be too low: {_try_rate(history, 5)}. "
        "If it jumps about, lower the rate instead."
    )
