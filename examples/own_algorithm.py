"""An advantage and a loss of your own.

    hybridrl train RECIPE.yaml algorithm.advantage=examples/own_algorithm.py:above_median \
        algorithm.loss=examples/own_algorithm.py:soft_gate
"""

import torch

import hybridrl


def above_median(batch: hybridrl.Batch) -> torch.Tensor:
    """+1 for a response that beats its group's median, and -1 for one that falls short."""
    advantages = torch.zeros_like(batch["reward"])
    for group in batch["group"].unique():
        rows = batch["group"] == group
        advantages[rows] = (batch["reward"][rows] - batch["reward"][rows].quantile(0.5)).sign()
    return advantages


def soft_gate(inputs: hybridrl.LossInputs) -> torch.Tensor:
    """A sigmoid in place of the clip. At a ratio of 1 its gradient is the plain policy gradient."""
    ratio = (inputs.logprobs - inputs.old_logprobs).exp()
    return -4 * torch.sigmoid(ratio - 1) * inputs.advantages
