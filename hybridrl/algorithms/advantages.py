"""Advantages, in float64. Rows without a reward have been left out by the caller."""

import torch
from torch import Tensor


def group_mean(rewards: Tensor, groups: Tensor) -> Tensor:
    """[rows]: r - mean, in each group. Dr. GRPO (Liu et al., arXiv:2503.20783)."""
    _, index, counts = groups.unique(return_inverse=True, return_counts=True)
    rewards = rewards.double()
    # Measured from the group's least reward, so that equal rewards give exactly 0.
    least = rewards.new_zeros(len(counts)).scatter_reduce(
        0, index, rewards, "amin", include_self=False
    )
    above = rewards - least[index]
    return above - _group_sums(above, groups) / counts[index]


def group_std(rewards: Tensor, groups: Tensor) -> Tensor:
    """[rows]: (r - mean) / (sample std + 1e-6). GRPO (Shao et al., arXiv:2402.03300)."""
    centred = group_mean(rewards, groups)
    variance = _group_sums(centred**2, groups) / _others_in_group(groups)
    return centred / (variance.sqrt() + 1e-6)


def leave_one_out(rewards: Tensor, groups: Tensor) -> Tensor:
    """[rows]: r - the mean of the group's others. RLOO (Ahmadian et al., arXiv:2402.14740)."""
    others = _others_in_group(groups)
    return group_mean(rewards, groups) * (others + 1) / others


def gae(rewards: Tensor, values: Tensor, counts: Tensor, gamma: float, lam: float) -> Tensor:
    """[sampled tokens]: A_t = sum_k (gamma lam)^k (r + gamma V' - V)_(t+k), with V = 0 at the end.

    `rewards` and `values` hold the sampled tokens only, row after row, and `counts` [rows] says
    how many each row has. With zero values and `lam` 1 it is the discounted return.
    (Schulman et al., arXiv:1506.02438.)
    """
    inside = torch.arange(int(counts.max()) + 1 if len(counts) else 1) < counts[:, None]
    grid = torch.zeros(inside.shape, dtype=torch.float64)
    r, v = (grid.masked_scatter(inside, each.double()) for each in (rewards, values))
    for t in reversed(range(grid.shape[1] - 1)):
        grid[:, t] = r[:, t] + gamma * v[:, t + 1] - v[:, t] + gamma * lam * grid[:, t + 1]
    return grid[inside]


def whiten(values: Tensor) -> Tensor:
    """Mean 0 and sample variance 1."""
    if len(values) < 2 or values.min() == values.max():
        return torch.zeros_like(values)
    return (values - values.mean()) / (values.var() + 1e-8).sqrt()


def overlong_penalty(lengths: Tensor, limit: int, share: float) -> Tensor:
    """[rows]: grows from 0 to 1 over the last `share` of `limit`. DAPO (arXiv:2503.14476)."""
    return ((lengths - limit) / (share * limit) + 1).clamp(0, 1)


def _group_sums(values: Tensor, groups: Tensor) -> Tensor:
    kinds, index = groups.unique(return_inverse=True)
    return values.new_zeros(len(kinds)).index_add(0, index, values)[index]


def _others_in_group(groups: Tensor) -> Tensor:
    """At least 1: a response alone in its group has a centred reward of 0 already."""
    return (_group_sums(torch.ones(len(groups), dtype=torch.float64), groups) - 1).clamp(min=1)
