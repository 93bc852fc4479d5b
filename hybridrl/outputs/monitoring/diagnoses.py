"""What is going wrong in a run, in plain words. Each check is a pure function of its history."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

from hybridrl.core.config.algorithm import GROUP_ADVANTAGES, AlgorithmSettings
from hybridrl.core.config.loading import all_keys
from hybridrl.core.config.recipe import Recipe
from hybridrl.outputs.monitoring import loss_diagnoses
from hybridrl.outputs.monitoring.history import History
from hybridrl.outputs.monitoring.pace import far_slower
from hybridrl.outputs.monitoring.statistics import error_of_change, fmean

GAP_LIMITS = {"float32": 1e-2, "float16": 0.1, "bfloat16": 0.25}
"""A `logprob_gap` above these stops the run, and one above a fifth of them is diagnosed."""

FEW_REUSED = 0.5
"""Below this `calls/reused`, a step also logs where an agent's calls part."""

_STEPS = 5
"""How long most signs must last. One odd batch is no diagnosis."""
_FEWEST_TOKENS_FOR_A_GAP = 64
_RANGES = "reward/ranges/"
_CONSTANT_WHEN_ALL_IS_WELL = {("length", 0), ("format", 1), ("final_answer", 1)}
_ANEW = "in a branch"
"""For advice that a resume would refuse."""
_EARLIER = "in a branch from an earlier checkpoint"
"""For advice that may come too late for these weights."""


def gap_limit(history: History) -> float:
    """Return the `logprob_gap` that stops the run. A replay has none: its weights differ."""
    dtype = history.plan.get("choices", {}).get("dtype")
    return math.inf if history.setting("rollout.replay") else GAP_LIMITS.get(dtype, math.inf)


def too_few_for_a_gap(tokens: Callable[[str], float]) -> bool:
    """Tell whether the gap is a mean over too few tokens to prove anything, as under staleness.

    `tokens` gives one of the step's counts by its metric's name.
    """
    enough = min(_FEWEST_TOKENS_FOR_A_GAP, tokens("tokens/trained"))
    return tokens("tokens/current") < enough and not tokens("tokens/probed")


def no_signal(history: History) -> str | None:
    if (share := _share_of_responses(history, "scoring/unscored")) >= 0.95:
        return (
            f"In 3 steps, the reward returned None for {share:.0%} of the responses, which "
            "leaves them out of training. Look for a missing `return`, and check the reward with "
            "`hybridrl score`."
        )
    silent = fmean(history.recent("groups/no_signal", _STEPS) or [0]) >= 0.95
    rewards = history.recent("reward/mean", _STEPS)
    if not (rewards and (silent or _rewards_are_flat(history))):
        return None
    said = f"For {_STEPS} steps, nearly every group's responses got equal rewards"
    said += f" ({fmean(rewards):.3g})."
    if _solved(history) and min(history.between("reward/correct", 1, _STEPS) or [0]) == 1:
        return (
            f"{said} Every response has been right from the first step. Check the reward on a "
            f"wrong one with `hybridrl score`. If it is right, try a harder data.train=FILE "
            f"{_ANEW}."
        )
    if _solved(history):
        return (
            f"{said} The policy solves these prompts. Stop here, or try a harder data.train=FILE "
            f"{_ANEW}."
        )
    larger = 2 * (history.setting("rollout.group_size") or 1)
    return (
        f"{said} Equal rewards teach nothing. Check the reward on a few responses with `hybridrl "
        f"score`. If it is right, try rollout.group_size={larger} or easier data.train, {_ANEW}."
    )


def constant_part(history: History) -> str | None:
    """Find a part of the reward that never varies, which the other parts would hide."""
    parts = [x.removeprefix(_RANGES) for x in history.columns if x.startswith(_RANGES)]
    parts = [name for name in parts if "/" not in name]
    for name in parts if len(parts) > 1 and history.step >= _STEPS else ():
        spans = (1, _STEPS), (history.step - 4 * _STEPS, history.step)
        ranges = [x for span in spans for x in history.between(_RANGES + name, *span)]
        means = {x for span in spans for x in history.between(f"reward/parts/{name}", *span)}
        if len(ranges) < 2 * _STEPS or any(ranges) or not math.isclose(min(means), max(means)):
            continue
        if (name, value := min(means)) not in _CONSTANT_WHEN_ALL_IS_WELL:
            return (
                f"The part {name} has been {value:.3g} for every response, so it teaches nothing. "
                "Try it on a file in rollouts/ with `hybridrl score`, and look for an exception "
                "that it swallows."
            )
    return None


def reward_falls(history: History) -> str | None:
    """Detect a fall by a quarter and by five standard errors, since the start or lately."""
    span, name = min(max(_STEPS, history.step // 3), 50), history.reward_name
    now = history.recent(name, span)
    for start in (0, history.step - 3 * span) if now and history.step >= 2 * span else ():
        before = history.between(name, start + 1, start + span)
        if len(before) < span:
            continue
        fall = fmean(before) - fmean(now)
        if fall > max(abs(fmean(before)) / 4, 5 * error_of_change(before, now)):
            return (
                f"It fell from {fmean(before):.3g} around step {start + span // 2 + 1} to "
                f"{fmean(now):.3g}. Read the latest responses. Where a group is all wrong, a part "
                "with a small weight counts in full, and may pay for giving up. Otherwise try "
                f"train.lr={history.setting('train.lr') / 3:.1g} {_EARLIER}."
            )
    return None


def cut_off(history: History) -> str | None:
    shares = history.recent("response/truncated", _STEPS)
    if not shares or min(shares) <= 0.5:
        return None
    limit = history.setting("rollout.max_new_tokens")
    if _has_agent(history):
        return (
            f"For {_STEPS} steps, {fmean(shares):.0%} of the episodes ended on a call that met a "
            "limit. If calls/refused is above 0, raise environment.context_tokens or "
            f"environment.max_calls. Otherwise try rollout.max_new_tokens={2 * limit} {_ANEW}."
        )
    if (now := history.recent("response/limit", 1)) and now[0] < limit:
        return (
            f"For {_STEPS} steps, {fmean(shares):.0%} of the responses hit the schedule's limit of "
            f"{now[0]:g} tokens. Raise it sooner, or try curriculum.max_new_tokens=null {_ANEW}."
        )
    turns = history.recent("response/turns", _STEPS)
    if turns and fmean(turns) > 0.75 * (most := history.setting("environment.max_turns")):
        return (
            f"For {_STEPS} steps, {fmean(shares):.0%} of the responses were cut off, and responses "
            f"took {fmean(turns):.1f} turns on average. Try environment.max_turns={2 * most} "
            f"{_ANEW}."
        )
    return (
        f"For {_STEPS} steps, {fmean(shares):.0%} of the responses hit the length limit. Try "
        f"rollout.max_new_tokens={2 * limit} {_ANEW}. If they ramble on after the answer, "
        "set rollout.stop_strings or algorithm.truncated_penalty instead."
    )


def entropy_collapse(history: History) -> str | None:
    """Detect a tenfold fall in entropy while the reward has stalled short of solving the task."""
    if history.reward_name not in history.columns:
        return None
    first = history.between("sampler_entropy", 1, 3)
    now = history.recent("sampler_entropy", _STEPS)
    if not (first and now) or fmean(now) >= fmean(first) / 10 or _solved(history):
        return None
    span = min(max(_STEPS, history.step // 4), 50)
    if history.reward_rose(history.step - 2 * span, history.step, span):
        return None
    return (
        f"Entropy fell from {fmean(first):.2g} to {fmean(now):.2g} nats a token, and the reward "
        f"has stopped rising. Go on {_EARLIER}, with "
        f"train.lr={history.setting('train.lr') / 3:.1g} or algorithm.entropy_coef=0.001."
    )


def drift(history: History) -> str | None:
    def in_step(step: int, name: str) -> float:
        return sum(history.between(name, step, step))

    limit = gap_limit(history)
    gaps = [
        gap
        for step in range(history.step - _STEPS + 1, history.step + 1)
        for gap in history.between("logprob_gap", step, step)
        if gap > limit / 5 and not too_few_for_a_gap(partial(in_step, step))
    ]
    if gaps:
        return (
            f"They differ by up to {max(gaps):.2g} a token (logprob_gap), and the run stops at "
            f"{limit:g}. Run `hybridrl doctor`, or try rollout.engine=transformers. In bfloat16, "
            f"model.dtype=float16 rounds less: try it {_ANEW}."
        )
    capped = history.recent("capped_share", _STEPS)
    if capped and min(capped) > 0.05 and limit < math.inf:
        fix = f"Run `hybridrl doctor`, or use algorithm.correction_level=token {_ANEW}."
        if history.setting("rollout.max_staleness"):
            lower = history.setting("rollout.max_staleness") // 2
            fix = f"Try rollout.max_staleness={lower}, or a lower train.lr."
        return (
            f"For {_STEPS} steps, {fmean(capped):.0%} of the tokens were so much likelier to the "
            f"trainer than to the sampler that their weight was capped. {fix}"
        )
    return None


def evaluation_falls(history: History, reward_rises: bool) -> str | None:
    """Detect an evaluation that falls by more than its margins, as the reward rises or does not.

    The best of many evaluations was lucky, so the margins widen with the number of pairs.
    """
    for name in history.eval_sets:
        key = f"eval/{name}/{(measure := history.measure_of(name))}"
        if not (count := history.count(key)):
            continue
        (then, best), (now, latest) = history.best_and_latest(key)
        if latest == best:
            continue
        low = history.between(f"{key}_low", then, then)
        high = history.between(f"{key}_high", now, now)
        if not (low and high):
            continue
        quantile = NormalDist().inv_cdf
        wider = quantile(0.025 / math.comb(count, 2)) / quantile(0.025)
        if best - latest <= wider * math.hypot(best - low[0], high[0] - latest):
            continue
        if history.reward_rose(then, now, min(10, (now - then) // 2)) != reward_rises:
            continue
        advice = f". Try train.lr={history.setting('train.lr') / 3:.2g} {_EARLIER}"
        if reward_rises:
            advice = (
                ", while the training reward rose. Read the best-paid responses for a hole in the "
                f"reward. If there is none, add data or algorithm.kl_coef=0.01, {_ANEW}"
            )
        return (
            f"{measure.capitalize()} on {name} fell from {best:.3g} at step {then} to "
            f"{latest:.3g} at step {now}{advice}. checkpoint.best={key} keeps the best step."
        )
    return None


def timeouts(history: History) -> str | None:
    if (share := _share_of_responses(history, "scoring/timeout")) <= 0.05:
        return None
    plays = history.setting("environment.name") or _has_agent(history)
    return (
        f"In 3 steps, scoring ran out of time for {share:.0%} of the responses. Try "
        f"scoring.timeout_s={2 * history.setting('scoring.timeout_s'):g}. If the cores are "
        "crowded, lower scoring.processes."
    ) + (" If it is the environment that is slow, raise environment.timeout_s." if plays else "")


def reward_errors(history: History) -> str | None:
    kinds = ("scoring/error", "scoring/crash", "scoring/memory")
    if (share := sum(_share_of_responses(history, kind) for kind in kinds)) <= 0.05:
        return None
    return (
        f"In 3 steps, the reward or the environment raised, crashed or ran out of memory for "
        f"{share:.0%} of the responses, which count as wrong. Their lines in rollouts/ have the "
        "errors."
    )


def unshared_calls(history: History) -> str | None:
    shares = history.between("calls/reused", history.step - 2, history.step)
    parting = history.texts.get(("calls/parting", history.step))
    if not (parting and shares and max(shares) < FEW_REUSED):
        return None
    return (
        f"They reuse only {fmean(shares):.0%} of the tokens that they could, so the rest is "
        f"computed for each call. {parting} A hand-off or a sub-agent does that by design. "
        "Otherwise keep the system prompt, tools and earlier messages as they were, and put what "
        "changes last."
    )


def late_rank(history: History) -> str | None:
    count = 2 * _STEPS
    names = ("ranks/slowest", "ranks/slowest_s", "ranks/others_s", "time/train")
    ranks, own, others, updates = (history.recent(name, count) for name in names)
    if len(set(ranks)) != 1 or not (own and others and updates):
        return None
    if sum(own) < 1.25 * sum(others) or sum(own) - sum(others) < 0.05 * sum(updates):
        return None
    rank, hosts = int(ranks[0]), history.plan.get("policy_hosts", [])
    few, key = "responses", "rollout.prompts_per_step"
    if history.is_supervised:
        few, key = "rows", "train.rows_per_step"
    return (
        f"Rank {rank}{f' on {hosts[rank]}' if rank < len(hosts) else ''} was the slowest in each "
        f"of {count} steps: its layers took {fmean(own):.2g} s against {fmean(others):.2g} s, and "
        "the others wait for it. Look for another job on its device, or a device that throttles. "
        f"If ranks get only a few {few} each, try {key}={2 * (history.setting(key) or 1)} {_ANEW}."
    )


CHECKS: dict[str, Callable[[History], str | None]] = {
    "No signal in the groups": no_signal,
    "A part of the reward never varies": constant_part,
    "The reward is falling": reward_falls,
    "Most responses are cut off": cut_off,
    "Entropy is collapsing": entropy_collapse,
    "Sampler and trainer are drifting apart": drift,
    "Training reward rises while evaluation falls": partial(evaluation_falls, reward_rises=True),
    "Rewards are timing out": timeouts,
    "Rewards are failing": reward_errors,
    "An agent's calls do not share their prefixes": unshared_calls,
    "One rank is always late": late_rank,
    "Far slower than planned": far_slower,
    "Evaluation is falling": partial(evaluation_falls, reward_rises=False),
    "The held-out loss is rising": loss_diagnoses.held_out_loss_rises,
    "The training loss is rising": loss_diagnoses.loss_rises,
    "The training loss does not fall": loss_diagnoses.loss_stalls,
    "Chosen replies are becoming unlikely": loss_diagnoses.chosen_replies_fall,
    "Pairs are still at chance": loss_diagnoses.pairs_at_chance,
    "The KL to the teacher does not fall": loss_diagnoses.teacher_stays_far,
}


def diagnose(history: History) -> dict[str, str]:
    """Run every check at the history's present step, and return the findings by title."""
    return {title: text for title, check in CHECKS.items() if (text := check(history))}


def advised_settings(text: str) -> list[str]:
    """Return the first `key=value` that a diagnosis advises, if it has one that alters training."""
    found = re.findall(r"(?<![\w/.])[a-z_]+\.[a-z_]+=[\w.+-]*\w", text)
    known = (x for x in found if x.partition("=")[0] in all_keys(Recipe))
    return [each for each in known if not each.startswith("checkpoint.")][:1]


@dataclass
class Finding:
    title: str
    text: str
    """As of the last step."""
    first_step: int
    last_step: int
    steps: int = 0
    """In how many of those it held."""


def findings(history: History) -> list[Finding]:
    """List all that was diagnosed at any step."""
    found: dict[str, Finding] = {}
    for step in history.steps("step"):
        for title, text in diagnose(history.at(step)).items():
            finding = found.setdefault(title, Finding(title, text, step, step))
            finding.text, finding.last_step, finding.steps = text, step, finding.steps + 1
    return list(found.values())


def _rewards_are_flat(history: History) -> bool:
    """Detect equal rewards where a critic or a KL term keeps the advantages from being 0."""
    equal = fmean(history.recent("groups/equal_rewards", _STEPS) or [0])
    if equal < 0.95 or "reward/token_rewards" in history.columns:
        return False
    settings = AlgorithmSettings.model_construct(**history.recipe.get("algorithm", {}))
    by_group = settings.with_preset().advantage in GROUP_ADVANTAGES
    return by_group or not any(history.recent("reward/std", _STEPS))


def _has_agent(history: History) -> bool:
    return bool(history.setting("environment.agent") or history.setting("environment.command"))


def _solved(history: History) -> bool:
    return 0.9 <= fmean(history.recent("reward/correct", _STEPS) or [0]) <= 1


def _share_of_responses(history: History, name: str) -> float:
    counts, totals = history.recent(name, 3), history.recent("response/count", 3)
    return sum(counts) / sum(totals) if totals else 0.0
