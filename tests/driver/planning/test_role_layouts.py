"""The layout of a role that has devices of its own: what is refused, and what memory it takes."""

import pytest

from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import InputError
from hybridrl.driver.nodes import placement_specs
from tests.driver.planning.shapes import H100_NODE, PLAIN

QWEN = "Qwen2.5-7B"
PPO = "algorithm.name=ppo algorithm.kl_coef=0.1"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("critic.tensor_parallel=2", "Set critic.devices, or train.tensor_parallel for"),
        ("critic.devices=3 critic.tensor_parallel=3", "On the critic's 3 devices, use 1."),
        ("reference.devices=2 reference.expert_parallel=2", "the reference has none. Use 1."),
        (
            "reference.devices=3 reference.pipeline_parallel=2",
            "the reference needs a multiple of 2 devices, and it has 3. Use "
            "reference.pipeline_parallel=1 or 3, or raise reference.devices and cluster.devices",
        ),
        ("critic.devices=2 critic.sequence_parallel=2 train.compile=true", "train.compile=false"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_under_the_roles_key(settings, message, plan_of):
    with pytest.raises(InputError) as error:
        plan_of(QWEN, f"{PPO} {settings}", on=H100_NODE)
    assert message in str(error.value)


def test_a_layout_changes_the_memory_of_its_own_role_alone(plan_of):
    fixed = f"{PPO} critic.devices=4 train.tokens_per_microbatch=4096 train.recomputed_layers=all"
    fixed += " train.offload=none rollout.kv_cache=1GiB"
    plain, copied, sliced = (
        plan_of(QWEN, f"{PLAIN} {fixed} {more}", on=H100_NODE)
        for more in ("", "critic.replicas=2", "critic.tensor_parallel=2")
    )
    before, twice, halved = (
        plan.placements[-1].phases["critic backward"] for plan in (plain, copied, sliced)
    )
    assert twice.weights == pytest.approx(2 * before.weights, rel=1e-3)
    assert halved.activations < before.activations
    assert sliced.placements[0] == plain.placements[0]
    assert "Devices 4 to 7: critic (data 2 x tensor 2)" in sliced.render()
    assert sliced.to_json()["placements"][-1]["layout"]["tensor"] == 2


def test_a_roles_tensor_groups_are_kept_within_a_node(plan_of):
    recipe = Recipe.load(f"{PPO} critic.devices=4 critic.tensor_parallel=2".split())
    _, critic = placement_specs(recipe, plan_of(QWEN, recipe, on=H100_NODE).choices)
    assert (critic.role, critic.together) == ("critic", {"critic.tensor_parallel": 2})
