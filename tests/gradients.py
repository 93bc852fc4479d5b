"""Checks of a whole run's updates against `reference.py`."""

import pytest

from tests import reference
from tests.runs import largest_gap, metrics, rollouts, weights

LR = 0.05
SGD = {"train": {"optimizer": "sgd", "lr": LR, "max_grad_norm": 0}}


def check_steps(model, run, steps=2, lr=LR, **settings):
    policy = reference.load(model)
    for step in range(1, steps + 1):
        scored = [each for each in rollouts(run, step) if each["reward"] is not None]
        logged = [each["advantage"] for each in scored]
        assert logged == pytest.approx(reference.grpo_advantages(scored), abs=1e-5)
        counts = reference.grpo_step(policy, scored, lr, initial=reference.load(model), **settings)
    start, exported = (reference.load(each).state_dict() for each in (model, run / "model"))
    reference.assert_same_change(start, policy.state_dict(), exported)
    return counts


def lags_of(run):
    return {
        line["step"] - 1 - version
        for line in metrics(run)
        for each in rollouts(run, line["step"])
        for version, sampled in zip(each["versions"], each["loss_mask"], strict=True)
        if sampled
    }


def check_versions_and_gradient(model, run):
    """Against float64 weights of every version. Returns how many responses span an update."""
    policy, versions, spanning = reference.load(model), [], 0
    for line in metrics(run):
        versions.append(reference.load(model))
        versions[-1].load_state_dict(policy.state_dict())
        for each in (trained := rollouts(run, line["step"])):
            places = [i for i, sampled in enumerate(each["loss_mask"]) if sampled]
            under = {
                version: reference.logprobs(versions[version], each["tokens"], each["loss_mask"])
                for version in {each["versions"][i] for i in places}
            }
            expected = [under[each["versions"][i]][n].item() for n, i in enumerate(places)]
            assert [each["logprobs"][i] for i in places] == pytest.approx(expected, abs=1e-4)
            if len(under) > 1:
                spanning += 1
                assert (under[min(under)] - under[max(under)]).abs().max() > 1e-3
        reference.grpo_step(policy, trained, LR)
    assert largest_gap(run) < 1e-4
    reference.assert_same_change(weights(model), policy.state_dict(), weights(run / "model"))
    return spanning
