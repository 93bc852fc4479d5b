"""Whole runs through SGLang, against float64."""

import json
import re
import signal
import subprocess
import sys

import pytest

from tests.backends.engines.kinds import needs_sglang
from tests.driver.test_main_job import audited
from tests.gradients import SGD, check_steps, check_versions_and_gradient, lags_of
from tests.routes import save_mixture
from tests.runs import (
    REWARDS,
    ROOT,
    Command,
    largest_gap,
    metrics,
    needs_vllm,
    nothing_left_in_shared_memory,
    toy_recipe,
    train,
    wait_until,
)
from tests.tasks.agents.test_runs import FORKS, assert_usage_is_what_was_trained

pytestmark = needs_sglang
SLOW = pytest.mark.slow
SGLANG = {"rollout.engine": "sglang", "reward": f"{REWARDS}:varied_unless_a"}
COOLER = {"rollout": {"temperature": 0.6, "bucket_size": "12KiB"}}


def ranks_of(command):
    """SGLang renames its processes, which hides their environment, so go by their parents."""
    below = {child for each in command.processes() for child in each.children()}
    return [each for each in below if each.name().startswith("sglang::")]


def test_two_steps_match_float64_and_nothing_leaves_the_machine(tiny_model, tmp_path):
    (home := tmp_path / "home").mkdir()
    recipe = toy_recipe(tiny_model(), tmp_path, SGD, SGLANG, COOLER, {"cluster.devices": 1})
    with Command(recipe, audited(tmp_path / "audit") | {"HOME": str(home)}) as command:
        command.finish()
    check_steps(tiny_model(), command.run, temperature=0.6)
    assert largest_gap(command.run) < 1e-4
    audit = (tmp_path / "audit").read_text()
    assert "hybridrl.backends.sglang.process" in audit and "refused" not in audit
    assert list(home.iterdir()) == []


@SLOW
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", {}),
        ("qwen3", {"cluster.devices": 2, "rollout.tensor_parallel": 2}),
        ("llama", {"cluster.devices": 3, "rollout": {"devices": 2, "tensor_parallel": 2}}),
    ],
    ids=["in the driver", "tensor parallel", "dedicated"],
)
def test_two_steps_in_any_layout(family, layout, tiny_model, tmp_path):
    run = train(tiny_model(family), tmp_path, SGD, SGLANG, COOLER, layout)
    check_steps(tiny_model(family), run, temperature=0.6)
    assert largest_gap(run) < 1e-4


@SLOW
def test_a_mixture_of_experts_replays_its_routes_at_tensor_parallel_2(tmp_path):
    model = save_mixture(tmp_path / "model", "Qwen3-MoE", mlp_only_layers=[])
    # At a lower rate a norm moves by so little that storing it in float32 loses 1e-3 of that.
    settings = {"cluster.devices": 2, "rollout.tensor_parallel": 2, "train.lr": 0.3}
    run = train(model, tmp_path, SGD, SGLANG, settings)
    check_steps(model, run, lr=0.3)
    assert largest_gap(run) < 1e-4 and metrics(run)[0]["routes/differing"] == 0


@SLOW
def test_a_forking_agent_gives_the_float64_gradient(tiny_model, tmp_path):
    settings = {"rollout.engine": "sglang", "cluster.devices": 1, "environment.args.api": "chat"}
    run = train(tiny_model(), tmp_path, SGD, FORKS, settings)
    check_steps(tiny_model(), run)
    assert_usage_is_what_was_trained(run)


@SLOW
def test_each_interrupted_token_has_the_logprob_of_its_version(
    tiny_model, tmp_path, token_by_token
):
    settings = {
        "rollout": {"engine": "sglang", "devices": 1, "max_staleness": 2, "max_new_tokens": 40},
        "cluster.devices": 2,
        "train.steps": 6,
    }
    run = train(tiny_model(), tmp_path, SGD, settings)
    assert check_versions_and_gradient(tiny_model(), run) > 0
    assert 0 < max(lags_of(run)) <= 2


@SLOW
def test_a_run_outlives_a_killed_rank_and_no_rank_outlives_its_generator(tiny_model, tmp_path):
    layout = {"cluster.devices": 3, "rollout": {"devices": 2, "tensor_parallel": 2}}
    recipe = toy_recipe(tiny_model(), tmp_path, SGLANG, layout, {"train.steps": 10_000})
    with nothing_left_in_shared_memory(), Command(recipe) as command:
        command.wait_for_step(1)
        first = ranks_of(command)
        sockets = [each for rank in first for each in rank.net_connections()]
        assert sockets and {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        first[1].kill()
        command.wait_for_step(command.steps_logged() + 3)
        second = ranks_of(command)
        assert len(first) == len(second) == 2 and not any(each.is_running() for each in first)
        second[1].suspend()  # Only the kernel can end this one, since it reads no message.
        second[0].parent().kill()
        wait_until(lambda: not any(x.is_running() and x.status() != "zombie" for x in second), 30)
        command.send(signal.SIGKILL, "every process")


@SLOW
def test_bfloat16_with_filters_and_an_adapter_stays_near_the_trainer(tiny_model, tmp_path):
    settings = {
        "model": {"dtype": "bfloat16", "lora_rank": 4},
        "rollout": {"top_k": 8, "top_p": 0.9, "sglang_args": {"chunked_prefill_size": 4}},
    }
    run = train(tiny_model(), tmp_path, SGLANG, settings)
    assert json.loads((run / "plan.json").read_text())["choices"]["dtype"] == "bfloat16"
    assert largest_gap(run) < 0.02


@SLOW
@needs_vllm
def test_the_engine_benchmark_times_it_beside_vllm(tiny_model, tmp_path):
    (data := tmp_path / "data.jsonl").write_text('{"question": "a b"}\n{"question": "c"}\n')
    options = f"--data={data} --model={tiny_model()} --new-tokens=1 --rounds=1 --threads=1"
    command = [sys.executable, ROOT / "scripts/benchmark_engine.py", *options.split()]
    printed = subprocess.check_output([*command, "--engine=sglang", "--beside=vllm"], text=True)
    assert re.findall(r"(\w+): (\d+) tokens in", printed) == [("vllm", "16"), ("sglang", "16")]
