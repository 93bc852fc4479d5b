"""Each algorithm as its paper writes it, in float64 and plain loops. Nothing is from hybridrl."""

import statistics

import torch

from tests import reference

LIMIT = 12


def advantages(name, trajectories, values=None, kl_penalties=None, gamma=1.0, lam=0.95):
    """For each trajectory, a list with one advantage for each sampled token."""
    lengths = [sum(each["loss_mask"]) for each in trajectories]
    rewards = [[0.0] * (n - 1) + [t["reward"]] for t, n in zip(trajectories, lengths, strict=True)]
    for i, n in enumerate(lengths):
        if name == "dapo" and n > 0.8 * LIMIT:  # Its equation 13, with a cache of a fifth.
            rewards[i][-1] += (0.8 * LIMIT - n) / (0.2 * LIMIT)
        if kl_penalties:
            rewards[i] = [r - k for r, k in zip(rewards[i], kl_penalties[i], strict=True)]
    if name == "reinforce_pp":
        return [
            [sum(gamma**k * r for k, r in enumerate(row[t:])) for t in range(len(row))]
            for row in rewards
        ]
    if name == "ppo":
        found = []
        for row, value in zip(rewards, values, strict=True):
            following = [*value[1:], 0.0]
            deltas = [r + gamma * b - a for r, a, b in zip(row, value, following, strict=True)]
            found.append(
                [
                    sum((gamma * lam) ** k * d for k, d in enumerate(deltas[t:]))
                    for t in range(len(row))
                ]
            )
        return found
    totals, found = [sum(row) for row in rewards], []
    for i, each in enumerate(trajectories):
        group = [
            r for r, t in zip(totals, trajectories, strict=True) if t["group"] == each["group"]
        ]
        if name == "rloo":
            value = totals[i] - (sum(group) - totals[i]) / (len(group) - 1)
        else:
            scale = 1 if name == "dr_grpo" else statistics.stdev(group) + 1e-6
            value = (totals[i] - statistics.mean(group)) / scale
        found.append([value] * lengths[i])
    return found


def whitened(rows):
    flat = [value for row in rows for value in row]
    mean, std = statistics.mean(flat), statistics.stdev(flat)
    return [[(value - mean) / std for value in row] for row in rows]


def objective(name, new, old, advantage):
    """Lists of tensors, one for each trajectory. To be maximised."""
    terms = []
    for logprobs, before, values in zip(new, old, advantage, strict=True):
        a, ratio = torch.tensor(values, dtype=torch.float64), (logprobs - before).exp()
        if name == "gspo":
            s = (logprobs - before).mean().exp()
            terms.append(torch.minimum(s * a[0], s.clamp(1 - 3e-4, 1 + 4e-4) * a[0]))
        elif name == "cispo":
            terms.append(ratio.detach().clamp(max=5) * a * logprobs)
        else:
            high = 1.28 if name == "dapo" else 1.2
            terms.append(torch.minimum(ratio * a, ratio.clamp(0.8, high) * a))
    if name in ("gspo", "reinforce_pp"):
        return sum(each.mean() for each in terms) / len(terms)
    divisors = {"dr_grpo": len(terms) * LIMIT, "rloo": len(terms)}
    return sum(each.sum() for each in terms) / divisors.get(name, sum(map(len, terms)))


def two_passes(name, model, trajectories, advantage, lr):
    def logprobs():
        return [reference.logprobs(model, t["tokens"], t["loss_mask"]) for t in trajectories]

    old = [each.detach() for each in logprobs()]
    for _ in range(2):
        reference.sgd(model, -objective(name, logprobs(), old, advantage), lr)
