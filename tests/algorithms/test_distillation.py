"""Distillation's two divergences, against their definitions."""

import statistics

import pytest
import torch

from hybridrl import Batch, Episode
from hybridrl.algorithms.distillation import forward_kl, reverse_kl


@pytest.mark.parametrize("spread", [1, 30])
def test_over_the_whole_vocabulary_it_is_the_whole_kl(spread):
    torch.manual_seed(0)
    teacher = (torch.randn(50, 20) * spread).log_softmax(-1)
    logits = (torch.randn(50, 20) * spread).requires_grad_()
    found = forward_kl(teacher, logits.log_softmax(-1))
    expected = torch.kl_div(logits.double().log_softmax(-1), teacher.double(), log_target=True)
    torch.testing.assert_close(found, expected.sum(1).float())
    gradient = logits.softmax(-1) - teacher.exp()
    torch.testing.assert_close(torch.autograd.grad(found.sum(), logits)[0], gradient)


def test_a_student_that_leaves_the_other_ids_nothing_has_a_bounded_gradient():
    logits = torch.tensor([[60.0, 59.0, 0.0]], requires_grad=True)
    found = forward_kl(torch.tensor([[0.4, 0.1]]).log(), logits.log_softmax(-1)[:, :2])
    assert 1 < found.item() < 30 and torch.autograd.grad(found, logits)[0].abs().max() < 1


def test_the_interval_is_over_prompts_and_not_over_their_tokens():
    means = [0.1, 0.5, 0.2, 0.9]
    rows = [
        Episode.of([1] * 4, [0, 1, 1, 1], [0] + [mean - 1] * 3, group=group)
        for group, mean in enumerate(means)
        for _ in range(2)
    ]
    half = 1.96 * statistics.stdev(means) / 2
    found = reverse_kl(Batch.of(rows).with_tokens(teacher_logprobs=-torch.ones(32)))
    assert found == pytest.approx([0.425, 0.425 - half, 0.425 + half], abs=1e-4)
