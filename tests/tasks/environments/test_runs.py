"""Many turns, through real engines and the real trainer."""

import itertools
import json
import re

import pytest
import torch
import transformers

import hybridrl
from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.core.config.algorithm import AlgorithmSettings
from hybridrl.driver.manual_evaluation import evaluate_stored
from hybridrl.outputs.monitoring.rollout_log import read_rollouts
from tests import reference, tiny
from tests.gradients import SGD, check_versions_and_gradient, lags_of
from tests.runs import ROOT, assert_identical, lines, metrics, needs_vllm, rollouts, train
from tests.tasks.environments.scripts import TOY, WAGES

LOOK = '<tool_call>{"name":"look"}</tool_call>'
VLLM = {"rollout.engine": "vllm", "cluster.devices": 1}
ENGINES = [{}, pytest.param(VLLM, marks=[needs_vllm, pytest.mark.slow], id="vllm")]
TEMPLATE = tiny.TEMPLATE.replace("<s> ", "<s> {{ 'tools' if tools }} ").replace(
    "</s>", "{% for c in m.tool_calls %}<tool_call>{{ c | tojson }}</tool_call>{% endfor %} </s>"
)


def words(*more):
    return (*tiny.WORDS[:6], "tool", *more)


def call(name, **arguments):
    """With no space, so that it can be one word."""
    text = json.dumps({"name": name, "arguments": arguments}, separators=",:")
    return f"<tool_call>{text}</tool_call>"


def turn_lengths(row):
    return [len(list(run)) for sampled, run in itertools.groupby(row["loss_mask"]) if sampled]


def play_secret(tiny_model, folder, tells):
    """The share of right answers in each step."""
    settings = {
        "environment": {"name": f"{TOY}:Secret", "args": {"tells": tells}, "tools": "look"},
        "environment.max_turns": 2,
        "reward": "auto",
        "data": {"train": [{"prompt": "user"}], "chat_template": TEMPLATE},
        "rollout": {"prompts_per_step": 1, "group_size": 64, "max_new_tokens": 16},
        "rollout.stop_strings": ["</tool_call>", *"WXYZ"],
        "algorithm.entropy_coef": 0.05,
        "train": {"steps": 40, "lr": 3e-3},
    }
    run = train(tiny_model(words=words(LOOK, *"WXYZ"), num_hidden_layers=1), folder, settings)
    steps = [rollouts(run, line["step"]) for line in metrics(run)]
    assert sum(line["tools/calls"] for line in metrics(run)[-5:]) / 5 > 0.8
    return [sum(row["reward"] >= 1 for row in rows) / len(rows) for rows in steps]


def test_a_random_model_learns_to_call_a_tool_and_use_its_reply(tiny_model, tmp_path):
    right = play_secret(tiny_model, tmp_path, tells=True)
    assert right[0] < 0.3
    assert sum(right[-5:]) / 5 > 0.9


@pytest.mark.slow
def test_without_the_reply_it_stays_at_one_in_four(tiny_model, tmp_path):
    right = play_secret(tiny_model, tmp_path, tells=False)
    assert 0.18 < sum(right[-10:]) / 10 < 0.32


@pytest.mark.parametrize("engine", ENGINES)
def test_ids_that_the_tokenizer_lacks_go_through_two_turns(engine, tiny_model, tmp_path):
    model = tiny_model(vocab_size=len(tiny.WORDS) + 64)
    # A stop string makes the engine decode them.
    settings = {"rollout": {"stop_strings": [*"bcdf"]}, "train.steps": 1}
    run = train(model, tmp_path, WAGES, settings, engine)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model).double()
    read_again = 0
    for row in rollouts(run, 1):
        sampled = [x for x, mask in zip(row["logprobs"], row["loss_mask"], strict=True) if mask]
        expected = reference.logprobs(plain, row["tokens"], row["loss_mask"])
        assert sampled == pytest.approx(expected.tolist(), abs=1e-4)
        read_again += max(row["tokens"][: -turn_lengths(row)[-1]]) >= len(tiny.WORDS)
    assert read_again >= 4
    assert metrics(run)[0]["logprob_gap"] < 1e-4


def test_good_and_bad_calls_of_a_users_tools_are_answered_without_loss(tiny_model, tmp_path):
    answers = {
        call("add", a=1, b=2): "3",
        "<tool_call>{</tool_call>": "Error: the tool call cannot be read",
        call("search"): "Error: there is no tool 'search'",
        call("misbehave", how="raise"): "Error: KeyError: 'raise'",
        call("misbehave", how="sleep"): "Error: no result within 0.1 seconds",
        call("misbehave", how="flood"): "3 " * 11 + "[...]",
    }
    vocabulary = words(*answers, "3")
    settings = {
        "environment": {"tools": [f"{TOY}:add", f"{TOY}:misbehave"], "timeout_s": 0.1},
        "environment.max_observation_tokens": 24,
        "data.chat_template": TEMPLATE,
        "rollout": {"group_size": 8, "max_new_tokens": 80, "stop_strings": "</tool_call>"},
        "train.steps": 1,
    }
    run = train(tiny_model(words=vocabulary), tmp_path, settings)
    rows, (line,) = rollouts(run, 1), metrics(run)
    pairs = [pair for row in rows for pair in itertools.pairwise(row["turns"])]
    results = [(said["content"].split()[-1], got) for said, got in pairs if got["role"] == "tool"]
    assert {made for made, _ in results} == answers.keys()
    assert all(got["content"].startswith(answers[made]) for made, got in results)
    assert line["tools/calls"] == len(results) / 32
    assert line["tools/error_share"] == sum("error" in got for _, got in results) / len(results)
    assert line["response/turns"] == sum(len(turn_lengths(row)) for row in rows) / 32
    assert line["tokens/sampled"] == sum(sum(row["loss_mask"]) for row in rows)
    assert line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4
    observed = " ".join(
        vocabulary[token]
        for row in rows
        for token, sampled in zip(row["tokens"], row["loss_mask"], strict=True)
        if not sampled
    )
    assert observed.count("tool 3 </s> assistant") == sum(x["content"] == "3" for _, x in results)
    assert all(row["response"] == row["turns"][-1]["content"] for row in rows)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_slow_tool_delays_only_its_own_trajectory(engine, tiny_model, tmp_path):
    args = {"folder": str(tmp_path), "others": 15}
    settings = {
        "environment": {"name": f"{TOY}:Straggler", "args": args, "tools": "look"},
        "data.chat_template": TEMPLATE,
        "rollout": {"max_new_tokens": 32, "stop_strings": "</tool_call>"},
        "train.steps": 1,
    }
    # Three spellings, so that most trajectories make a call.
    model = tiny_model(words=words(LOOK, call("look"), f"a{LOOK}", "W", "X"))
    rows = rollouts(train(model, tmp_path, settings, engine), 1)
    results = [each["content"] for row in rows for each in row["turns"] if each["role"] == "tool"]
    (slow,) = (each for each in results if each != "X")
    assert len(results) > 3 and slow.startswith("W ")
    assert int(slow.split()[1]) >= 8, "trajectories that ended while it waited"


def test_rewards_for_turns_are_logged_counted_once_and_replayed(tiny_model, tmp_path):
    judge = tiny_model(head="SequenceClassification", num_labels=1)
    settings = {
        "algorithm": {"name": "ppo", "kl_coef": 0.1, "gamma": 0.9},
        "reward_model.path": judge,
    }
    run = train(tiny_model(), tmp_path, WAGES, settings)
    replay = {"rollout.replay": run / "rollouts"}
    again = train(tiny_model(), tmp_path / "again", WAGES, settings, replay)
    for line, replayed in zip(metrics(run), metrics(again), strict=True):
        parts = "reward/parts/environment", "reward/parts/varied", "reward/reward_model"
        assert line["reward/mean"] == pytest.approx(sum(line[each] for each in parts))
        assert replayed["reward/mean"] == pytest.approx(line["reward/mean"], abs=1e-12)
        assert replayed["grad_norm"] == pytest.approx(line["grad_norm"], rel=1e-6)
    assert metrics(run)[0]["kl"] == pytest.approx(0, abs=1e-5)
    row = max(rollouts(run, 1), key=lambda row: len(row["turns"]))
    said = [each["content"] for each in row["turns"] if each["role"] == "assistant"]
    assert [reward for _, reward in row["turn_rewards"]] == [len(text) % 7 / 4 for text in said]
    assert len(said) == 3

    ids = tiny.tokenizer().apply_chat_template([*row["prompt"], *row["turns"]])["input_ids"]
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    assert row["extra_reward"] == pytest.approx(scorer(torch.tensor([ids])).logits.item(), abs=1e-4)


def test_an_environment_may_be_the_only_reward_in_training_and_evaluation(tiny_model, tmp_path):
    settings = {"reward": "auto", "train.steps": 1, "environment.max_turns": 2}
    run = train(tiny_model(), tmp_path, WAGES, settings)
    (line,) = metrics(run)
    assert line["reward/mean"] == line["reward/score"] == line["reward/parts/environment"] > 0
    assert line["grad_norm"] > 0 and "reward/parts/no_verifier" not in line
    overrides = [f"data.eval={tmp_path}/toy.jsonl", "eval.temperature=1"]
    summary = evaluate_stored(str(run), None, overrides, tmp_path / "eval")
    rows = lines(tmp_path / "eval" / "toy.jsonl")
    earned = sum(reward for row in rows for _, reward in row["turn_rewards"]) / len(rows)
    assert summary["eval/toy/reward"] == summary["eval/toy/score"] == pytest.approx(earned)
    assert earned > 0


def test_a_slow_environment_ranks_last_and_stops_the_run_only_as_a_rule(tiny_model, tmp_path):
    def hanging(answers):
        settings = {"name": f"{TOY}:Hanging", "args": {"answers": answers}, "timeout_s": 1}
        rows = [{"prompt": each, "answer": each} for each in "abcd"]
        more = {"data.train": rows, "rollout.group_size": 8, "train.steps": 1}
        return train(tiny_model(), tmp_path / answers, {"environment": settings}, more)

    run = hanging("ab")
    lowest = min(row["reward"] for row in rollouts(run, 1) if row["status"] == "ok")
    for row in rollouts(run, 1):
        slow = row["prompt"][0]["content"] in "ab"
        assert (row["status"] == "timeout") == slow
        assert not slow or row["reward"] <= lowest
        assert not (slow and row["advantage"])
    (line,) = metrics(run)
    assert line["scoring/timeout"] == 16 and line["grad_norm"] > 0
    with pytest.raises(hybridrl.RunError, match=r"32 of the last 32.*environment\.timeout_s=1"):
        hanging("abcd")


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"cluster.devices": 1}, marks=pytest.mark.slow)]
)
def test_episodes_that_block_crash_or_eat_memory_are_counted(layout, tiny_model, tmp_path, caplog):
    kinds = dict(zip("abcd", ("ok", "timeout", "crash", "memory"), strict=True))
    settings = {
        "environment": {"name": f"{TOY}:Fragile", "timeout_s": 2, "memory": "64MiB"},
        "data.train": [{"prompt": letter, "answer": kind} for letter, kind in kinds.items()],
        "rollout.group_size": 3,
        "train.steps": 1,
    }
    run = train(tiny_model(), tmp_path, settings, layout)
    for row in rollouts(run, 1):
        assert row["status"] == kinds[row["prompt"][0]["content"]]
        assert (row["error"] is None) == (row["status"] == "ok")
    (line,) = metrics(run)
    assert [line[f"scoring/{kind}"] for kind in ("timeout", "crash", "memory")] == [3] * 3
    assert line["grad_norm"] > 0
    assert caplog.text.count("ctypes.string_at(0)") == 1
    assert caplog.text.count("Fragile.step took more than environment.timeout_s=2, at:") == 1


def test_a_run_whose_episodes_all_crash_stops_with_the_stack_and_its_steps(tiny_model, tmp_path):
    args = {"folder": str(tmp_path / "run"), "after": 1}
    settings = {
        "environment": {"name": f"{TOY}:Fragile", "args": args},
        "data.train": [{"prompt": letter, "answer": "crash"} for letter in "abcd"],
        "rollout.group_size": 8,
    }
    said = r"(?s)32 of the last 32.*Fragile.step crashed \(Segm.*toy.py.*ctypes.string_at\(0\)"
    with pytest.raises(hybridrl.RunError, match=said):
        train(tiny_model(), tmp_path, settings)
    assert [each.name for each in (tmp_path / "run/checkpoints").glob("0*")] == ["000001"]


def test_a_run_with_many_turns_resumes_to_the_same_bits(tiny_model, tmp_path):
    unbroken = train(tiny_model(), tmp_path / "unbroken", WAGES)
    train(tiny_model(), tmp_path, WAGES, {"train.steps": 1})
    assert_identical(train(tiny_model(), tmp_path, WAGES), unbroken)


def test_an_environment_that_always_raises_stops_the_run(tiny_model, tmp_path):
    with pytest.raises(hybridrl.RunError, match=r"(?s)Broken\.step raised.*the board is gone"):
        train(tiny_model(), tmp_path, {"environment.name": f"{TOY}:Broken"})


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param(VLLM, marks=[needs_vllm, pytest.mark.slow]),
        pytest.param({"cluster.devices": 2, "rollout.devices": 1}, marks=pytest.mark.slow),
    ],
    ids=["colocated", "colocated vllm", "dedicated"],
)
def test_turns_go_on_across_a_weight_update(layout, tiny_model, tmp_path, token_by_token):
    settings = {"rollout.max_staleness": 1, "train.steps": 4}
    run = train(tiny_model(), tmp_path, SGD, WAGES, settings, layout)
    assert check_versions_and_gradient(tiny_model(), run) > 0
    assert lags_of(run) == {0, 1}
    rows = [row for line in metrics(run) for row in rollouts(run, line["step"])]
    for row in rows:
        assert len(row["turn_rewards"]) == len(turn_lengths(row)) == (len(row["turns"]) + 1) / 2
    by_turn = [{row["versions"][at] for at, _ in row["turn_rewards"]} for row in rows]
    assert max(map(len, by_turn)) == 2


@pytest.mark.slow
def test_a_limit_on_turns_that_cuts_most_responses_is_named(tiny_model, tmp_path, caplog):
    train(tiny_model(), tmp_path, WAGES, {"environment.max_turns": 1, "train.steps": 5})
    assert "Try environment.max_turns=2" in caplog.text


def test_the_environment_in_the_manual_works_as_printed(tiny_model, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/environments.md").read_text(), re.S)
    (tmp_path / "mine.py").write_text("\n".join(blocks))
    settings = {
        "environment": {
            "name": f"{tmp_path}/mine.py:Guess",
            "tools": f"{tmp_path}/mine.py:convert",
        },
        "data.train": [{"prompt": "a", "answer": 3}],
        "rollout": {"prompts_per_step": 1, "max_new_tokens": 64},
        "reward": "auto",
        "train.steps": 1,
    }
    (line,) = metrics(train(tiny_model(), tmp_path, settings))
    assert line["response/turns"] > 1


def advantages(mask, turn_rewards, values, **settings):
    """Of a trajectory whose rewards come to 3, at its sampled tokens."""
    zeros = [0] * len(mask)
    trajectory = hybridrl.Episode.of(zeros, mask, reward=3.0, turn_rewards=dict(turn_rewards))
    batch = hybridrl.Batch.of([trajectory] * 2).with_tokens(values=torch.tensor(values * 2))
    algorithm = Algorithm(AlgorithmSettings(name="ppo", whiten=False, **settings), 6)
    first, second = algorithm.with_advantages(batch).split("advantages")
    assert first.equal(second) and not first[torch.tensor(mask) == 0].any()
    return first[torch.tensor(mask) == 1].tolist()


def test_a_turns_reward_is_credited_to_the_tokens_before_it_across_observations():
    mask, values = [0, 1, 1, 0, 0, 1, 0], [9e9, 0.1, 0.2, 9e9, 9e9, 0.3, 9e9]
    returns = advantages(mask, [(2, 1.0)], values, advantage="returns", gamma=0.5)
    assert returns == [1.0, 2.0, 2.0]
    alone = advantages([0, 1, 1, 1], [(2, 1.0)], [9e9, 0.1, 0.2, 0.3], gamma=0.5)
    assert advantages(mask, [(2, 1.0)], values, gamma=0.5) == alone


def test_the_overlong_penalty_counts_observations_as_the_limit_does():
    found = advantages(
        [0, 1, 0, 0, 0, 0, 1], [], [0.0] * 7, advantage="returns", overlong_share=0.5
    )
    assert found == [2.0, 2.0]


def test_equal_totals_have_no_advantage_however_the_turns_split_them():
    zeros, mask = [0] * 6, [0, 1, 0, 1, 0, 1]
    splits = [[(1, a / 10), (3, b / 10)] for a in range(-9, 9) for b in range(-9, 9)]
    group = [hybridrl.Episode.of(zeros, mask, reward=0.3, turn_rewards=dict(x)) for x in splits]
    batch = Algorithm(AlgorithmSettings(), 6).with_advantages(hybridrl.Batch.of(group))
    assert not batch["advantages"].any()


@pytest.mark.parametrize(
    "wrong",
    [{"turn_rewards": x} for x in ([[0, 1]], [[9, 1]], [[1, "1"]], [[1, None]], [1], None)]
    + [{"turns": x} for x in (["a"], [{"role": "tool"}], None)],
    ids=json.dumps,
)
def test_saved_turns_that_make_no_sense_are_refused(wrong, tmp_path):
    row = {name: [0, 1] for name in ("tokens", "loss_mask", "logprobs", "versions")}
    (tmp_path / "000001.jsonl").write_text(json.dumps({"group": 0, **row, **wrong}))
    with pytest.raises(hybridrl.InputError, match="line 1: not a saved rollout"):
        read_rollouts(tmp_path, 1)
