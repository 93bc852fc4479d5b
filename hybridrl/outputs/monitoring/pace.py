"""Setting a run's measured times against its plan's."""

from statistics import median

from hybridrl.outputs.monitoring.history import History

_STEPS = 5
_FAR_SLOWER = {"cpu": 3, "cuda": 4}
_LEAST_LOST_S = 2.0
_LEAST_LOST_SHARE = 0.25
_WHERE_TO_LOOK = {
    "reshard": "a slow link between the devices, or a host that swaps",
    "generate": "another job on the engines' devices, or a small rollout.kv_cache",
    "annotate": "another job on the devices, a slow network, or a host that swaps",
    "train": "another job on the devices, a slow network, or a host that swaps",
}


def far_slower(history: History) -> str | None:
    """Name the phase that has lost the most time, if it took several times what was planned."""
    predictions = history.plan.get("predictions") or {}
    is_known = predictions.get("basis") in ("calibrated", "card") and predictions["counts_all"]
    # Steps from before a resume may have had other devices.
    if not is_known or history.step < history.plan.get("first_step", 1) + _STEPS - 1:
        return None
    steps = history.recent("time/step", _STEPS)
    if not steps or (step_s := median(steps)) < _LEAST_LOST_S:
        return None
    factor, slow = _FAR_SLOWER[history.plan["choices"]["device_type"]], []
    for row in predictions["seconds"]:
        if (phase := row["phase"]) in _WHERE_TO_LOOK and (took := _own_seconds(history, phase)):
            planned = row["busy"] * _for_real_lengths(history, phase)
            if took > factor * planned + max(_LEAST_LOST_S, _LEAST_LOST_SHARE * step_s):
                slow.append((took - planned, phase, took, planned))
    if not slow:
        return None
    _, phase, took, planned = max(slow)
    return (
        f"In {_STEPS} steps, '{phase}' took {took:.3g} s of a step's {step_s:.3g}, and the plan "
        f"expects {planned:.3g} s. Look for {_WHERE_TO_LOOK[phase]}, and record a step with "
        f"run.profile. {predictions['caveat']}"
    )


def _own_seconds(history: History, phase: str) -> float:
    """Return a phase's time without the waits for a user's code, or 0 if they cannot be told."""
    if phase != "generate":
        is_shared = phase != "reshard" and history.recipe.get("roles")
        return 0 if is_shared else median(history.recent(f"time/{phase}", _STEPS) or [0])
    idle = history.recent("idle/generator", _STEPS)
    if _has_turns(history) or not idle:  # Turns that come one by one keep an engine busy.
        return 0
    steps = history.recent("time/step", _STEPS)
    return median((1 - share) * seconds for share, seconds in zip(idle, steps, strict=True))


def _for_real_lengths(history: History, phase: str) -> float:
    """Return the most by which the step's real tokens can multiply the planned time."""
    tokens = history.plan["predictions"]["tokens"]
    metrics = [tokens["metric"], *["tokens/computed"] * _has_turns(history)]
    ratio = max(median(history.recent(x, _STEPS) or [0]) for x in metrics) / tokens["predicted"]
    if phase == "reshard":
        return 1
    drawn = history.recent("sampling/groups_drawn", _STEPS) if phase == "generate" else []
    rounds = median(drawn) / history.setting("rollout.prompts_per_step") if drawn else 1
    return float(max(1, ratio) ** 2 * max(1, rounds))  # Attention grows with the square.


def _has_turns(history: History) -> bool:
    return any(history.setting(f"environment.{x}") for x in ("name", "tools", "agent", "command"))
