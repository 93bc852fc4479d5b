"""Agents through real engines and the real trainer."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers

import hybridrl
from hybridrl.driver.manual_evaluation import evaluate_stored
from hybridrl.driver.scoring import score_file
from hybridrl.driver.user_code import UserCode
from tests import published, reference, tiny
from tests.backends.fsdp.more_families import ALL_FAMILIES
from tests.driver.test_routing_replay import BIAS, PERTURBED, SHIFT
from tests.gradients import LR, SGD, check_steps, check_versions_and_gradient, lags_of
from tests.routes import save_mixture
from tests.runs import (
    Command,
    assert_identical,
    largest_gap,
    lines,
    metrics,
    needs_vllm,
    rollouts,
    toy_recipe,
    train,
)
from tests.tasks.environments.test_runs import LOOK, TEMPLATE, words

TOY = Path(__file__).with_name("toy.py")
FORKS = {
    "environment": {"agent": f"{TOY}:forks", "context_tokens": 96},
    "rollout": {"prompts_per_step": 2, "max_new_tokens": 6},
}
SLOW, VLLM = pytest.mark.slow, {"rollout.engine": "vllm", "cluster.devices": 2}
IN_VLLM = [SLOW, needs_vllm]


def episodes(rows):
    found = {}
    for row in rows:
        found.setdefault(row["episode"], []).append(row)
    return list(found.values())


def assert_usage_is_what_was_trained(run):
    for line in metrics(run):
        for own in episodes(rows := rollouts(run, line["step"])):
            assert len(own) >= 2 and len(own[0]["calls"]) == 5
            told = own[0]["reward_parts"]["environment"]
            assert sum(sum(row["loss_mask"]) for row in own) == told
            assert len({(row["reward"], row["advantage"]) for row in own}) == 1
        assert line["tokens/trained"] == sum(sum(row["loss_mask"]) for row in rows)
        assert line["response/count"] == 8 and line["calls/count"] == 5


@pytest.mark.parametrize(
    ("api", "layout"),
    [
        ("chat", {}),
        ("responses", {"train.tokens_per_microbatch": 30}),
        pytest.param("messages", {"cluster.devices": 2, "train.pipeline_parallel": 2}, marks=SLOW),
        *(pytest.param(api, VLLM, marks=IN_VLLM) for api in ("chat", "responses", "messages")),
    ],
    ids=str,
)
def test_a_forking_agent_gives_the_float64_gradient(api, layout, tiny_model, tmp_path):
    settings = {"environment.args.api": api, "algorithm.kl_coef": 0.5}
    run = train(tiny_model(), tmp_path, SGD, FORKS, settings, layout)
    check_steps(tiny_model(), run, kl_coef=0.5)
    assert_usage_is_what_was_trained(run)
    assert largest_gap(run) < 1e-4
    if not layout:
        rows, line = rollouts(run, 1), metrics(run)[0]
        prefixes = {tuple(x["tokens"][:n]) for x in rows for n in range(1, len(x["tokens"]))}
        assert len(prefixes) <= line["tokens/computed"] < 0.8 * sum(len(x["tokens"]) for x in rows)


@SLOW
@pytest.mark.parametrize("kind", ["pipeline", "tensor", "sequence"])
def test_gspo_gives_it_on_trees_that_are_larger_than_a_micro_batch(kind, tiny_model, tmp_path):
    """In a step of one update every ratio is 1, so its gradient is that of GRPO."""
    layout = {"cluster.devices": 2, "train": {f"{kind}_parallel": 2, "tokens_per_microbatch": 24}}
    run = train(tiny_model("qwen3"), tmp_path, SGD, FORKS, layout, {"algorithm.loss": "gspo"})
    check_steps(tiny_model("qwen3"), run)


@SLOW
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("Qwen3-Next", {"cluster.devices": 2}),
        pytest.param(ALL_FAMILIES["Falcon-H1"], VLLM, marks=needs_vllm),
    ],
    ids=["DeltaNet", "Mamba2 in vLLM"],
)
def test_a_hybrid_model_gives_it_too(family, layout, tmp_path):
    model = published.save_model(tmp_path / "model", family)
    # At a lower rate A_log moves by so little that storing it in float32 loses 1e-3 of that.
    run = train(model, tmp_path, SGD, FORKS, layout, {"train.lr": 0.3})
    check_steps(model, run, lr=0.3)
    assert_usage_is_what_was_trained(run)
    assert largest_gap(run) < 1e-4


@pytest.mark.parametrize("layout", [{}, pytest.param(VLLM, marks=IN_VLLM)], ids=str)
def test_every_branch_replays_the_routes_that_it_was_sampled_with(layout, tmp_path):
    model = save_mixture(tmp_path / "model", "GLM-4-MoE")
    run = train(model, tmp_path, PERTURBED, FORKS, {"train.steps": 1}, layout)
    policy, initial, exported = map(reference.load, (model, model, run / "model"))
    for name, buffer in policy.named_buffers():
        buffer += SHIFT if name.endswith(BIAS) else 0
    reference.grpo_step(policy, rollouts(run, 1), LR)
    reference.assert_same_change(*(dict(x.named_parameters()) for x in (initial, policy, exported)))
    assert largest_gap(run) < 1e-4 and metrics(run)[0]["routes/differing"] > 0.2


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param(VLLM | {"cluster.devices": 1}, marks=IN_VLLM),
        pytest.param({"cluster.devices": 2, "rollout.devices": 1}, marks=SLOW),
    ],
    ids=["colocated", "colocated vllm", "dedicated"],
)
def test_calls_wait_through_weight_syncs_and_updates(layout, tiny_model, tmp_path, token_by_token):
    settings = {"rollout.max_staleness": 1, "train.steps": 4}
    run = train(tiny_model(), tmp_path, SGD, FORKS, settings, layout)
    assert check_versions_and_gradient(tiny_model(), run) > 0
    assert lags_of(run) == {0, 1}
    assert_usage_is_what_was_trained(run)


def test_a_run_resumes_to_the_same_bits_and_its_logs_count_each_episode_once(tiny_model, tmp_path):
    judge = tiny_model(head="SequenceClassification", num_labels=1)
    settings = {"algorithm": {"name": "ppo", "gamma": 0.9}, "reward_model.path": judge}
    unbroken = train(tiny_model(), tmp_path / "unbroken", FORKS, settings)
    train(tiny_model(), tmp_path, FORKS, settings, {"train.steps": 1})
    assert_identical(run := train(tiny_model(), tmp_path, FORKS, settings), unbroken)

    firsts = [own[0] for own in episodes(rollouts(run, 1))]
    scores = list(score_file(run / "rollouts/000001.jsonl", {}))
    assert [x.reward for x in scores] == pytest.approx([x["reward"] for x in firsts])
    assert firsts[0]["turns"] == [{"role": "assistant", "content": firsts[0]["calls"][-1]["text"]}]
    ids = tiny.tokenizer().apply_chat_template([*firsts[0]["prompt"], *firsts[0]["turns"]])
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    expected = scorer(torch.tensor([ids["input_ids"]])).logits.item()
    assert firsts[0]["extra_reward"] == pytest.approx(expected, abs=1e-4)

    again = train(
        tiny_model(), tmp_path / "again", FORKS, settings, {"rollout.replay": run / "rollouts"}
    )
    for name in ("grad_norm", "critic/loss", "calls/reused"):
        assert [x[name] for x in metrics(again)] == pytest.approx([x[name] for x in metrics(run)])


def test_parallel_calls_differ_and_the_recipes_reward_judges_what_is_returned(tiny_model, tmp_path):
    settings = {"environment.agent": f"{TOY}:at_once", "train.steps": 1, "rollout.group_size": 2}
    run = train(tiny_model(), tmp_path, SGD, FORKS, settings)
    check_steps(tiny_model(), run, steps=1)
    for own in episodes(rollouts(run, 1)):
        texts = sorted(call["text"] for call in own[0]["calls"])
        assert len(own) == 3 and len(set(texts)) > 1
        assert own[0]["response"] == " ".join([own[0]["answer"], *texts])


def test_a_command_trains_and_is_evaluated_with_its_own_reward(tiny_model, tmp_path, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    settings = {
        "environment": {
            "command": f"cd {TOY.parent} && {sys.executable} toy.py",
            "context_tokens": 96,
        },
        "rollout": {"prompts_per_step": 1, "group_size": 2, "max_new_tokens": 6},
        "reward": "auto",
        "train.steps": 1,
    }
    run = train(tiny_model(), tmp_path, settings)
    (line,) = metrics(run)
    assert line["reward/mean"] * 2 == line["tokens/sampled"] and line["calls/count"] == 5
    (tmp_path / "exam.jsonl").write_text(json.dumps({"prompt": "9 a"}))
    summary = evaluate_stored(
        str(run), None, [f"data.eval={tmp_path}/exam.jsonl"], tmp_path / "eval"
    )
    sampled = sum(sum(row["loss_mask"]) for row in lines(tmp_path / "eval/exam.jsonl"))
    assert summary["eval/exam/score"] == summary["eval/exam/length"] == sampled


def test_an_inherited_secret_is_in_no_error_or_log(tiny_model, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("hybridrl.core.redaction._known", set())
    monkeypatch.setenv("SERVICE_TOKEN", "made-up-value")
    settings = {"environment.command": "echo with $SERVICE_TOKEN; exit 1"}
    with pytest.raises(hybridrl.RunError) as caught:
        train(tiny_model(), tmp_path, settings, {"rollout.prompts_per_step": 1})
    logged = capfd.readouterr().err
    assert "with ***" in caught.value.args[0] and "with ***" in logged
    assert "made-up-value" not in caught.value.args[0] + logged


def test_an_edit_of_a_commands_script_is_a_change_of_the_runs_code(tmp_path):
    script, found = tmp_path / "play.py", []
    recipe = hybridrl.Recipe.load({"environment.command": f"python '{script}' --fast absent.py"})
    for text in ("print(1)", "print(1)  # One.", "print(2)"):
        script.write_text(text)
        found.append(UserCode.of(recipe).definitions["play.py:__main__"])
    assert found[0] == found[1] != found[2]


def test_an_agent_that_fails_ends_its_own_episode_and_is_counted(tiny_model, tmp_path, caplog):
    kinds = {
        "fine": ("ok", ""),
        "silent": ("error", "made no call of the model"),
        "raises": ("error", "KeyError: 'raises'"),
        "nan": ("error", "returned nan"),
        "none": ("error", "the recipe has no `reward`"),
        "endless": ("error", "environment.max_calls=3"),
        "crash": ("crash", "ctypes.string_at(0)"),
        "waits": ("timeout", "await asyncio.sleep(600)"),
        "blocks": ("timeout", "time.sleep(600)"),
        "eats": ("memory", "environment.memory=256MiB"),
    }
    settings = {
        "environment": {
            "agent": f"{TOY}:fragile",
            "timeout_s": 8,
            "memory": "256MiB",
            "max_calls": 3,
        },
        "data.train": [{"prompt": str(n), "answer": kind} for n, kind in enumerate(kinds)],
        "rollout": {"prompts_per_step": len(kinds), "group_size": 1},
        "algorithm.name": "reinforce_pp",
        "reward": "auto",
        "train.steps": 1,
    }
    run = train(tiny_model(), tmp_path, settings)
    for row in rollouts(run, 1):
        status, said = kinds[row["answer"]]
        assert row["status"] == status and said in (row["error"] or "")
    (line,) = metrics(run)
    counts = [line[f"scoring/{kind}"] for kind in ("error", "crash", "timeout", "memory")]
    assert counts == [5, 1, 2, 1] and line["calls/refused"] == 1
    assert "An agent's call got 400" in caplog.text


@pytest.mark.parametrize(
    ("environment", "said"),
    [
        ({"agent": f"{TOY}:fragile"}, r"(?s)agent fragile raised.*toy.py.*KeyError: 'raises'"),
        ({"command": ["sh", "-c", "echo no disk >&2; exit 3"]}, "(?s)status 3.*no disk"),
        ({"command": 'echo high > "$HYBRIDRL_REWARD_FILE"'}, "wrote 'high' to HYBRIDRL_REWARD"),
    ],
    ids=["function", "command", "reward"],
)
def test_a_run_whose_agents_all_fail_stops_with_the_cause(environment, said, tiny_model, tmp_path):
    settings = {"data.train": [{"prompt": "a", "answer": "raises"}], "rollout.prompts_per_step": 1}
    with pytest.raises(hybridrl.RunError, match=said):
        train(tiny_model(), tmp_path, settings, {"environment": environment})


@pytest.mark.parametrize(
    ("environment", "said"),
    [
        ({"agent": f"{TOY}:absent"}, "defines no 'absent'"),
        ({"agent": f"{TOY}:LOOK"}, "is not a function"),
        ({"agent": f"{TOY}:asker"}, "the row has no column 'api'"),
        ({"agent": f"{TOY}:forks", "args": {"depth": 1}}, "args do not suit the agent"),
        ({"agent": f"{TOY}:forks", "command": "true"}, "Keep one"),
        ({"agent": f"{TOY}:forks", "tools": "python"}, "tools has no effect on an agent"),
        ({"agent": f"{TOY}:forks", "context_tokens": 4096}, "Use 2048 or less"),
        ({"command": "no-such-program --flag"}, "there is no program 'no-such-program'"),
        ({"command": ["./absent.sh"]}, "there is no program './absent.sh'"),
        ({"command": " "}, "environment.command"),
        ({"max_calls": 3}, "max_calls needs environment.agent"),
    ],
)
def test_what_cannot_work_is_refused_before_launch(environment, said, tiny_model, tmp_path):
    with pytest.raises(hybridrl.InputError, match=said):
        train(tiny_model(), tmp_path, {"environment": environment})
    assert not (tmp_path / "run/plan.json").exists()


@SLOW
def test_a_random_model_learns_a_task_of_two_calls_and_a_tool(tiny_model, tmp_path):
    settings = {
        "environment": {"agent": f"{TOY}:secret", "context_tokens": 32},
        "reward": "auto",
        "data": {"train": [{"prompt": "user"}], "chat_template": TEMPLATE},
        "rollout": {"prompts_per_step": 1, "group_size": 32, "max_new_tokens": 1},
        "algorithm.entropy_coef": 0.15,
        "train": {"steps": 60, "lr": 2e-3},
    }
    results = []
    for seed in range(5):
        model = tiny_model(words=words(LOOK, *"WXYZ"), num_hidden_layers=1, seed=seed)
        run = train(model, tmp_path / str(seed), settings, {"run.seed": seed})
        steps = [episodes(rollouts(run, line["step"])) for line in metrics(run)]
        right = [sum(own[0]["reward"] > 1 for own in step) / len(step) for step in steps]
        results.append((right[0], sum(right[-5:]) / 5))
        print(results[-1])
    assert sum(first < 0.25 and last > 0.9 for first, last in results) >= 4


@SLOW
@pytest.mark.parametrize("dedicated", [False, True])
def test_no_prompt_is_lost_or_trained_twice_through_a_killed_generator_and_a_sigterm(
    dedicated, tiny_model, tmp_path
):
    rows = [{"prompt": f"{x} {y}", "answer": x} for x in "abcdef" for y in "0123"]
    layout = {"cluster.devices": 2, "rollout": {"devices": 1, "max_staleness": 1}}
    settings = {"data.train": rows, "train.steps": 12, "checkpoint.every": 2}
    recipe = toy_recipe(
        tiny_model(), tmp_path, FORKS, settings, layout if dedicated else {"cluster.devices": 1}
    )
    with Command(recipe) as command:
        command.wait_for_step(3)
        command.worker("generator-0").kill()
        command.wait_for_step(7)
        command.send(signal.SIGTERM, "every process")
        assert "generator rank 0" in command.finish(128 + signal.SIGTERM)
    assert len(metrics(command.run)) < 12
    with Command(recipe) as command:
        command.finish()
    assert_usage_is_what_was_trained(command.run)
    played = [own[0] for n in range(1, 13) for own in episodes(rollouts(command.run, n))]
    assert {each["status"] for each in played} == {"ok"}
    assert sorted(x["prompt"][0]["content"] for x in played[::4]) == [x["prompt"] for x in rows]
