"""The metrics of a step's episodes, and those of an evaluation's."""

import itertools
import logging
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hybridrl.core.batch import Batch
from hybridrl.core.episode import Episode
from hybridrl.outputs.monitoring.diagnoses import FEW_REUSED
from hybridrl.outputs.monitoring.statistics import counted, is_accuracy, mean, parts_of, summarise

log = logging.getLogger(__name__)

_LARGE_SHARE = {"truncated": 0.5, "failed": 0.1, "unscored": 0.1}
_FAILURES = ("timeout", "error", "unscored", "crash", "memory")


def batch_metrics(batch: Batch) -> dict[str, Any]:
    lengths = batch.sums("loss_mask")
    rewards = batch["reward"].tolist()
    groups, sources = defaultdict(set), defaultdict(list)
    parts = parts_of(batch["reward_parts"], batch["failed_parts"])
    values = counted(batch["correct"], batch["status"])

    def of_the_main_part(rows: Sequence[int], prefix: str) -> dict[str, float | None]:
        own = [values[row] for row in rows]
        accuracy = is_accuracy(own, (batch["main_part"][row] for row in rows))
        return {
            f"{prefix}/correct": mean(own) if accuracy else None,
            f"{prefix}/score": mean(own),
        }

    for row, (group, reward) in enumerate(zip(batch["group"].tolist(), rewards, strict=True)):
        groups[group].update([reward] if math.isfinite(reward) else [])
        sources[batch["source"][row]].append(row)
    statuses = Counter(batch["status"])
    scored = [reward for reward in rewards if math.isfinite(reward)]
    metrics = {
        "reward/mean": mean(rewards),
        "reward/std": statistics.pstdev(scored) if scored else None,
        **of_the_main_part(range(len(batch)), "reward"),
        **{f"reward/parts/{name}": mean(each) for name, each in parts.items()},
        **{f"reward/ranges/{name}": max(each) - min(each) for name, each in parts.items()},
        **{f"scoring/{status}": statuses[status] for status in _FAILURES},
        "groups/equal_rewards": mean(len(each) < 2 for each in groups.values()),
        "response/count": len(batch),
        "sampler_entropy": -float(batch.sums("logprobs").sum() / lengths.sum()),
        "response/length": float(lengths.mean()),
        "response/truncated": mean(reason == "length" for reason in batch["finish_reason"]),
        "tokens/sampled": int(lengths.sum()),
    }
    for source, rows in sources.items():
        metrics[f"source/{source}/reward"] = mean(rewards[row] for row in rows)
        metrics |= of_the_main_part(rows, f"source/{source}")
    if any(chats := batch.abridged("turns")):
        roles = Counter(message["role"] for turns in chats for message in turns)
        errors = sum("error" in message for turns in chats for message in turns)
        metrics["response/turns"] = roles["assistant"] / len(batch)
        metrics["tools/calls"] = roles["tool"] / len(batch)
        metrics["tools/error_share"] = errors / roles["tool"] if roles["tool"] else None
    if any(batch.abridged("calls")) or any(batch["refused_calls"]):
        metrics |= _call_metrics(batch)
    if "advantages" in batch:
        taught = batch["group"][batch.has_advantage()]
        metrics["groups/no_signal"] = 1 - len(taught.unique()) / len(groups)
    if "reference_logprobs" in batch:
        difference = batch.sums("logprobs") - batch.sums("reference_logprobs")
        metrics["kl"] = float(difference.sum() / lengths.sum())
    if "token_rewards" in batch:
        metrics["reward/token_rewards"] = float(batch.sums("token_rewards").mean())
    return metrics | _of_roles(batch)


def without_a_blank_reward(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Drop what is said of the reward if it is 0 throughout, in a run that names none."""
    is_blank = not (metrics.get("reward/mean") or metrics.get("reward/std"))
    of_the_reward = re.compile("reward/(?!token_rewards)|groups/|source/")
    return {k: v for k, v in metrics.items() if not (is_blank and of_the_reward.match(k))}


def _call_metrics(batch: Batch) -> dict[str, Any]:
    """Count agents' calls. A call could reuse all of its prompt, or all that the last one had."""
    episodes = batch.abridged("calls")
    pairs = [pair for calls in episodes for pair in itertools.pairwise(calls)]
    most = [min(x["prompt_tokens"] + x["tokens"], y["prompt_tokens"]) for x, y in pairs]
    reused = sum(min(call["reused"], own) for (_, call), own in zip(pairs, most, strict=True))
    metrics: dict[str, Any] = {
        "calls/count": mean(map(len, episodes)),
        "calls/branches": mean(shape.branches for shape in batch.shapes()),
        "calls/refused": sum(batch["refused_calls"]),
        "calls/reused": reused / sum(most) if pairs else None,
    }
    numbered = (each for calls in episodes for each in enumerate(calls, 1))
    parted = next(((n, call) for n, call in numbered if "parting" in call), None)
    if parted and reused < FEW_REUSED * sum(most):
        number, call = parted
        before, theirs, ours = call["parting"]
        metrics["calls/parting"] = (
            f"Call {number} leaves call {(call['after'] or 0) + 1} after {call['reused']} tokens, "
            f"which end in {before!r}. It has {ours!r} in place of {theirs!r}."
        )
    return metrics


def dataset_metrics(batch: Batch) -> dict[str, Any]:
    """Describe a step's rows, where they come from a data set with their replies."""
    return {
        "rows": len(batch["group"].unique()),
        "response/length": float(batch.sums("loss_mask").mean()),
        "tokens/total": int(batch["length"].sum()),
        **_of_roles(batch),
    }


def _of_roles(batch: Batch) -> dict[str, Any]:
    return {
        name.removeprefix("metrics/"): mean(torch.as_tensor(batch[name]).tolist())
        for name in batch.names
        if name.startswith("metrics/")
    }


def staleness_metrics(batch: Batch, step: int) -> dict[str, float]:
    """Return by how many steps the sampled tokens lag the policy that trains on them."""
    tokens = float(batch.sums("loss_mask").sum())
    lag = ((step - 1) * tokens - float(batch.sums("versions").sum())) / tokens
    oldest, _ = min(batch["version_range"])
    return {"staleness/mean": lag, "staleness/max": step - 1 - oldest}


def evaluation_metrics(
    groups: Sequence[Sequence[Episode]], too_long: int, unscorable: int
) -> dict[str, Any]:
    """Return a set's figures, and a few for each `data_source` if its rows name several."""
    sources = defaultdict(list)
    for group in groups:
        sources[group[0].source].append(group)
    by_source = {
        f"{source}/{key}": value
        for source, own in (sources.items() if len(sources) > 1 else ())
        for key, value in summarise(own).items()
        if key in ("accuracy", "score", "prompts")
    }
    return {**summarise(groups, too_long), "unscorable": unscorable, **by_source}


def log_held_out(what: str, found: Mapping[str, Any]) -> None:
    said = [f"loss {found['loss']:.4g}"]
    if "margin" in found:
        said += [f"pairs right {found['pair_accuracy']:.1%}", f"margin {found['margin']:.3g}"]
    log.info(f"{what}: {', '.join(said)}, on {found['rows']:,} rows")


def log_evaluation(what: str, batch: Batch, found: Mapping[str, Any], new_tokens: int) -> None:
    """Log a line with a set's figures, and warn of whatever makes them mislead."""
    main_part = ", ".join(sorted(set(batch["main_part"]) - {""}))
    measure, form = ("accuracy", ".1%") if "accuracy" in found else ("score", ".3g")
    said = ["no response was scored"]
    if found[measure] is not None:
        value, low, high = (found[measure + end] for end in ("", "_low", "_high"))
        said = [f"{measure} {value:{form}} (95%: {low:{form}} to {high:{form}})"]
        said[0] += f" by {main_part}" * bool(main_part)
    if found["no_answer"] is not None:
        said.append(f"no answer {found['no_answer']:.0%}")
    said += [f"length {found['length']:.0f}", f"cut off {found['truncated']:.0%}"]
    said += [f"{key} {found[key]:.0%}" for key in ("failed", "unscored") if found[key]]
    said += [f"{found['too_long']} of {found['prompts']} prompts too long"] * bool(
        found["too_long"]
    )
    log.info(f"{what}: {', '.join(said)}")
    limit = f"were cut off, so this mostly measures the limit of {new_tokens} tokens"
    for key, text in {
        "truncated": f"{limit}. Raise eval.max_new_tokens",
        "failed": "failed, and count as wrong. The file of responses has the errors",
        "unscored": "got None from the reward, and are left out",
    }.items():
        if found[key] > _LARGE_SHARE[key]:
            log.warning(f"{what}: {found[key]:.0%} of the responses {text}.")
