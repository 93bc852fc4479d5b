"""Every algorithm learns, with its default settings but for the rate."""

import pytest

from hybridrl.core.config.algorithm import PRESETS
from tests.runs import REWARDS, metrics, train


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "distill"])
def test_a_preset_lifts_a_random_model_from_chance(name, tiny_model, tmp_path):
    settings = {
        "algorithm.name": name,
        "reward": f"{REWARDS}:copies",
        "rollout": {"prompts_per_step": 8, "group_size": 16, "max_new_tokens": 1},
        "train": {"steps": 45, "lr": 8e-4 if name in ("dr_grpo", "rloo") else 2e-3},
    }
    # DAPO trains on groups whose rewards differ, so it is judged on all that it drew.
    lines = metrics(train(tiny_model(), tmp_path, settings))
    rewards = [line.get("sampling/reward", line["reward/mean"]) for line in lines]
    assert rewards[0] < 0.15
    assert sum(rewards[-5:]) / 5 > 0.8


def test_dynamic_sampling_is_bounded_and_says_why(tiny_model, tmp_path, caplog):
    settings = {"algorithm.name": "dapo", "reward": f"{REWARDS}:constant", "train.steps": 1}
    (line,) = metrics(train(tiny_model(), tmp_path, settings))
    assert (line["sampling/groups_drawn"], line["sampling/all_wrong"]) == (16, 1)
    assert (
        "only 0 of 16 groups had rewards that differ (0% all right, 100% all wrong)" in caplog.text
    )


def test_a_reward_model_alone_is_enough_and_a_replay_counts_it_once(tiny_model, tmp_path):
    settings = {
        "data.train": [{"prompt": letter} for letter in "abcd"],
        "reward": "auto",
        "reward_model.path": tiny_model(head="SequenceClassification", num_labels=1),
    }
    run = train(tiny_model(), tmp_path, settings)
    again = train(tiny_model(), tmp_path / "again", settings, {"rollout.replay": run / "rollouts"})
    for line, replayed in zip(metrics(run), metrics(again), strict=True):
        assert line["reward/mean"] == line["reward/reward_model"] == replayed["reward/mean"]
        assert line["grad_norm"] == replayed["grad_norm"] > 0


def test_only_the_critic_learns_in_its_warm_up(tiny_model, tmp_path):
    settings = {"algorithm.name": "ppo", "critic.warmup_steps": 1}
    first, second = metrics(train(tiny_model(), tmp_path, settings))
    assert first["grad_norm"] == 0 < second["grad_norm"]
    assert first["critic/grad_norm"] > 0


@pytest.mark.parametrize("updates", [1, 2])
def test_top_p_and_top_k_leave_ratios_of_one(updates, tiny_model, tmp_path):
    settings = {"rollout": {"top_p": 0.8, "top_k": 12}, "train.updates_per_step": updates}
    assert (
        max(line["logprob_gap"] for line in metrics(train(tiny_model(), tmp_path, settings))) < 1e-4
    )
