"""The output head's scores of further ids, against dense logits in float64."""

import pytest
import torch

from hybridrl.backends.training.head import OutputHead
from hybridrl.core.sampling import SamplingParams

TOKENS, IDS = 9, 50
heads = pytest.mark.parametrize(
    "head",
    [
        OutputHead(tokens_per_chunk=2),
        OutputHead(tokens_per_chunk=2, keeps_logits=True),
        OutputHead(SamplingParams(0.7, top_p=0.9), 3, scale=0.5, soft_cap=2.0),
        OutputHead(SamplingParams(1.3), 99, scale=2.0),
    ],
    ids=["slices", "kept logits", "soft cap and filter", "one slice"],
)


def inputs_and_logits(head):
    torch.manual_seed(0)
    inputs = [torch.randn(x, requires_grad=True) for x in [(TOKENS, 4), (IDS, 4), (IDS,)]]
    hidden, weight, bias = (each.double() for each in inputs)
    logits = head.scale * (hidden @ weight.T + bias)
    return inputs, head.soft_cap * (logits / head.soft_cap).tanh() if head.soft_cap else logits


@heads
@pytest.mark.parametrize("is_chunked", [True, False])
def test_given_ids_have_the_dense_scores_and_gradient(head, is_chunked):
    inputs, logits = inputs_and_logits(head)
    ids, slopes = torch.randint(IDS, (TOKENS, 6)), torch.randn(TOKENS, 7)
    ids[0] = 7  # The label among the candidates, and one id many times.
    dense = (logits / head.sampling.temperature).log_softmax(-1)
    expected = torch.column_stack([-(dense.exp() * dense).sum(1), dense.gather(1, ids)]).float()
    if is_chunked:
        output = head(*inputs, ids[:, 0], ids[:, 1:])
    else:
        output = head.from_logits(logits, ids[:, 0], ids[:, 1:])
    found = torch.column_stack([output.entropy, output.logprobs, output.candidate_logprobs])
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(x, inputs, slopes, retain_graph=True) for x in (found, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@heads
@pytest.mark.parametrize("count", [1, 12, IDS + 5])
def test_the_likeliest_ids_are_found_across_slices(head, count):
    head = OutputHead(**vars(head) | {"likeliest_ids": count})
    inputs, logits = inputs_and_logits(head)
    expected = (logits / head.sampling.temperature).log_softmax(-1).topk(min(count, IDS))
    labels = torch.arange(TOKENS)
    for output in (head(*inputs, labels), head.from_logits(logits, labels)):
        scores, order = output.candidate_logprobs.sort(descending=True)
        torch.testing.assert_close(scores, expected.values.float())
        assert output.likeliest_ids.gather(1, order).equal(expected.indices)
