"""What a step's batch says about the run."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from hybridrl.batch import Batch


def batch_metrics(batch: Batch) -> dict[str, Any]:
    lengths = batch.per_row(batch["loss_mask"])
    rewards = batch["reward"].tolist()
    groups, parts, sources = defaultdict(set), defaultdict(list), defaultdict(list)
    for row, (group, reward) in enumerate(zip(batch["group"].tolist(), rewards, strict=True)):
        groups[group].update([reward] if math.isfinite(reward) else [])
        sources[batch["source"][row]].append(row)
        for name, value in batch["reward_parts"][row].items():
            parts[name].append(value)
    statuses = Counter(batch["status"])
    metrics = {
        "reward/mean": mean(rewards),
        "reward/correct": mean(batch["correct"]),
        **{f"reward/parts/{name}": mean(values) for name, values in parts.items()},
        **{f"scoring/{status}": statuses[status] for status in ("timeout", "error", "unscored")},
        "groups/equal_rewards": mean(len(values) < 2 for values in groups.values()),
        "response/length": float(lengths.mean()),
        "response/truncated": mean(reason == "length" for reason in batch["finish_reason"]),
        "tokens/sampled": int(lengths.sum()),
    }
    for source, rows in sources.items():
        metrics[f"source/{source}/reward"] = mean(rewards[row] for row in rows)
        metrics[f"source/{source}/correct"] = mean(batch["correct"][row] for row in rows)
    if any(batch["turns"]):
        roles = Counter(message["role"] for turns in batch["turns"] for message in turns)
        errors = sum("error" in message for turns in batch["turns"] for message in turns)
        metrics["response/turns"] = roles["assistant"] / len(batch)
        metrics["tools/calls"] = roles["tool"] / len(batch)
        metrics["tools/error_share"] = errors / roles["tool"] if roles["tool"] else None
    if "reference_logprobs" in batch:
        difference = batch.per_row(batch["logprobs"] - batch["reference_logprobs"])
        metrics["kl"] = float(difference.sum() / lengths.sum())
    if "token_rewards" in batch:
        metrics["reward/token_rewards"] = float(batch.per_row(batch["token_rewards"]).mean())
    for name in batch.names:
        if name.startswith("metrics/"):
            metrics[name.removeprefix("metrics/")] = mean(torch.as_tensor(batch[name]).tolist())
    return metrics


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are numbers. None if there are none."""
    numbers = [value for value in values if value is not None and math.isfinite(value)]
    return math.fsum(numbers) / len(numbers) if numbers else None
