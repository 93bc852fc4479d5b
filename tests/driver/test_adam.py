"""AdamW's betas and epsilon."""

import pytest
import torch

from hybridrl import InputError, Recipe
from tests import reference
from tests.runs import lines, rollouts, train, weights

ADAM = {"adam_beta1": 0.5, "adam_beta2": 0.7, "adam_epsilon": 1e-2}


def test_the_updates_are_adams_in_float64_and_a_resume_keeps_or_changes_the_keys(
    tiny_model, tmp_path
):
    for steps, keys in ((1, ADAM), (2, {}), (3, {"adam_epsilon": 1e-3})):
        run = train(tiny_model(), tmp_path, {"train": {"steps": steps, "max_grad_norm": 0, **keys}})
    changes = [(x["step"], x["key"]) for x in lines(run / "changes.jsonl") if "adam" in x["key"]]
    assert changes == [(3, "train.adam_epsilon")]
    policy = reference.load(tiny_model())
    adam = torch.optim.Adam(policy.parameters(), lr=1e-3, betas=(0.5, 0.7))
    for step, epsilon in enumerate((1e-2, 1e-2, 1e-3), 1):
        policy.zero_grad()
        reference.grpo_step(policy, rollouts(run, step), lr=0)  # It leaves the gradient.
        adam.param_groups[0]["eps"] = epsilon
        adam.step()
    reference.assert_same_change(weights(tiny_model()), policy.state_dict(), weights(run / "model"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.adam_beta2=1", "train.adam_beta2"),
        ("train.adam_epsilon=1e-5 train.optimizer=sgd", "no effect under train.optimizer=sgd"),
    ],
)
def test_values_that_cannot_work_are_refused(words, message):
    with pytest.raises(InputError, match=message):
        Recipe.load(words.split())
