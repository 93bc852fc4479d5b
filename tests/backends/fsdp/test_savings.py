"""Work that the trainer leaves out where the result would be the same."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from hybridrl.backends.fsdp import head
from hybridrl.core.sampling import SamplingParams
from tests.backends.fsdp.cases import (
    OBJECTIVE,
    batch_of,
    logprobs_of,
    make_rows,
    make_trainer,
    update,
)

ROWS = make_rows([(4, (6, 9))])


def test_weights_go_to_the_host_again_only_after_they_may_have_changed(world, tiny_model):
    trainer, plain = make_trainer(tiny_model(), offload="all"), make_trainer(tiny_model())
    copies = [piece for pieces in trainer.model.offloader._copies.values() for piece in pieces]

    def writes():
        trainer.offload()
        return sum(each._version for each in copies)

    before = writes()
    logprobs_of(trainer, ROWS)
    assert writes() == before
    for each in (trainer, plain):
        update(each, ROWS, lr=0.5)
    assert writes() == before + len(copies)
    assert logprobs_of(trainer, ROWS).equal(logprobs_of(plain, ROWS))
    for each in (trainer, plain):
        each.offload()
        for tensor in each.state()["model"].values():
            tensor.mul_(2)
        each.offload()
    assert logprobs_of(trainer, ROWS).equal(logprobs_of(plain, ROWS))


@pytest.mark.parametrize("is_given", [False, True])
def test_the_vocabulary_is_not_sorted_for_a_mass_that_the_batch_has(is_given, world, tiny_model):
    batch, sampling = batch_of(ROWS), SamplingParams(0.7, top_p=0.9)
    batch = batch.with_tokens(kept_log_mass=torch.zeros_like(batch["w"])) if is_given else batch
    objective = replace(OBJECTIVE, fields=("w", "kept_log_mass"), sampling=sampling)
    trainer = make_trainer(tiny_model())
    with mock.patch.object(head, "filtered", wraps=head.filtered) as sorting:
        loss = trainer.forward_backward(batch, objective)["loss"]
    assert sorting.called != is_given
    assert loss == trainer.forward_backward(batch, OBJECTIVE)["loss"]
