"""Which engine's library the generators' fork server imports."""

import pytest

from hybridrl import Recipe
from hybridrl.backends.selection import ENGINES
from hybridrl.driver.train import _libraries_of


@pytest.mark.parametrize(
    ("words", "has_vllm"),
    [
        ("", True),
        ("rollout.engine=vllm", True),
        ("rollout.engine=sglang", False),
        ("rollout.sglang_args.page_size=1", False),
        ("rollout.engine=transformers", False),
        ("rollout.replay=other/rollouts", False),
    ],
)
def test_vllm_is_preloaded_only_if_it_is_likely_to_run(words, has_vllm):
    stages = _libraries_of(Recipe.load(words.split()))
    assert (stages["generator"] == "hybridrl.backends.vllm.preloading") == has_vllm


def test_the_guess_for_auto_is_the_engine_that_the_plan_tries_first():
    assert Recipe().rollout.likely_engine == next(x for x in ENGINES if ENGINES[x].is_automatic())
