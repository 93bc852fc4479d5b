"""Whole runs on one GPU, with the transformers engine."""

from importlib.util import find_spec

import pytest
import torch

pytest.importorskip("pydantic")

from hybridrl.cli import main
from tests import reference, runs
from tests.driver import test_supervised as supervised
from tests.gpu.device import DEVICE, IN_HALF
from tests.gpu.learning import COPYING, assert_learned, needs_ray
from tests.runs import Command, metrics, rollouts, toy_recipe, wait_until, weights

pytestmark = pytest.mark.gpu
needs_peft = pytest.mark.skipif(find_spec("peft") is None, reason="needs peft")


def train(model, folder, *layers):
    return runs.train(model, folder, IN_HALF, *layers)


def gap_to(folder, trajectories):
    """The mean distance of the sampler's log-probabilities from this model's in float64."""
    model = reference.load(folder)
    gaps = [
        reference.sampled(t, "logprobs") - reference.logprobs(model, t["tokens"], t["loss_mask"])
        for t in trajectories
    ]
    return float(torch.cat(gaps).detach().abs().mean())


@pytest.mark.parametrize(
    "settings",
    [
        {"model.dtype": "bfloat16"},
        {"model.dtype": "float16", "train.offload": "optimizer"},
        {"algorithm.name": "ppo", "train.offload": "all"},
        # LoRA leaves the head frozen, and at temperature 1 this one gives no token more than 0.8.
        pytest.param(
            {"model.lora_rank": 8, "train.lr": 5e-3, "rollout.temperature": 0.6}, marks=needs_peft
        ),
    ],
    ids=str,
)
def test_a_run_that_is_stopped_and_resumed_learns(settings, tiny_model, tmp_path):
    train(tiny_model(), tmp_path, COPYING, settings, {"train.steps": 10})
    assert_learned(train(tiny_model(), tmp_path, COPYING, settings))


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"model.lora_rank": 4}, marks=needs_peft)], ids=str
)
def test_the_engine_and_the_export_have_the_updated_policy(settings, tiny_model, tmp_path):
    common = {
        "algorithm.kl_coef": 0.01,
        "train": {"lr": 3e-2, "offload": "all", "recomputed_layers": 1},
        "checkpoint.every": 1,
    }
    run = train(tiny_model(), tmp_path, common, settings)
    assert main(["export", str(run), "--step=1", f"--output={tmp_path / 'export'}"]) == 0
    second = rollouts(run, 2)
    assert gap_to(tmp_path / "export", second) < 0.03 < 0.2 < gap_to(tiny_model(), second)


def test_a_resumed_run_has_its_optimizer_back(tiny_model, tmp_path):
    """A GPU adds in no fixed order, so the two runs are close, where a CPU's are identical."""
    settings = {"model.dtype": "float32", "train": {"steps": 3, "offload": "all"}}
    unbroken = train(tiny_model(), tmp_path / "unbroken", settings)
    train(tiny_model(), tmp_path, settings, {"train.steps": 2})
    resumed = train(tiny_model(), tmp_path, settings)
    start, expected = weights(tiny_model()), weights(unbroken / "model")
    reference.assert_same_change(start, expected, weights(resumed / "model"), 1e-2)


@pytest.mark.usefixtures("token_by_token")
def test_sampling_runs_ahead_and_is_never_too_stale(tiny_model, tmp_path):
    settings = {"rollout": {"max_staleness": 2, "max_new_tokens": 40}, "train.steps": 6}
    lines = metrics(train(tiny_model(), tmp_path, settings, {"train.offload": "all"}))
    assert 0 < max(line["staleness/max"] for line in lines) <= 2
    assert lines[0]["logprob_gap"] < 0.05 and all(line["grad_norm"] > 0 for line in lines)


@pytest.mark.parametrize("name", supervised.NAMES)
def test_a_data_sets_replies_are_learnt(name, tiny_model, tmp_path):
    settings = {"train": {"steps": 20, "offload": "all"}}
    lines = metrics(supervised.train(name, tiny_model(), tmp_path, IN_HALF, settings))
    assert lines[-2]["loss"] < 0.8 * lines[0]["loss"]  # These two steps have the same rows.


@pytest.mark.parametrize("top_k", [0, 4])
def test_an_offloaded_teacher_scores_as_in_float64(top_k, tiny_model, tmp_path):
    teacher = tiny_model("qwen3", seed=1)
    settings = {"algorithm.name": "distill", "teacher": {"path": teacher, "top_k": top_k}}
    run = train(tiny_model(), tmp_path, settings, {"train.offload": "all"})
    model, line = reference.load(teacher), metrics(run)[1]
    gaps = [
        reference.sampled(t, "logprobs") - reference.logprobs(model, t["tokens"], t["loss_mask"])
        for t in rollouts(run, 2)
    ]
    assert line["teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), rel=0.05)
    assert line["grad_norm"] > 0 and (not top_k or line["teacher_divergence"] > 0)


@needs_ray
def test_the_command_learns_in_separate_processes_and_outlives_a_killed_generator(
    tiny_model, tmp_path
):
    settings = {"cluster.devices": 1, "checkpoint.every": 5, "train.offload": "all"}
    with Command(toy_recipe(tiny_model(), tmp_path, IN_HALF, COPYING, settings)) as command:
        wait_until(
            lambda: (command.run / "rollouts/000008.jsonl").exists() or command.process.poll()
        )
        command.worker("generator-0").kill()
        command.finish()
    assert_learned(command.run)


@needs_ray
def test_the_doctor_finds_nothing_wrong(capsys):
    assert main(["doctor", "cluster.devices=1"]) == 0
    assert f"a collective on 1 {DEVICE.type} device" in capsys.readouterr().out
