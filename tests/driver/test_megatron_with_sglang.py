"""The recipe with Megatron trainers and dedicated SGLang generators, shrunk to a tiny model."""

import os
import signal
import subprocess

import pytest

import hybridrl
from tests.backends.engines.kinds import needs_sglang
from tests.backends.megatron.cases import needs_megatron
from tests.gradients import lags_of
from tests.package.test_cluster_files import FILES, recipe_in
from tests.runs import REWARDS, ROOT, Command, metrics, toy_recipe

RECIPE = ROOT / "examples/recipes/qwen3_30b_megatron_sglang_4x8.yaml"


@pytest.mark.slow
@needs_megatron
@needs_sglang
def test_it_learns_through_a_killed_generator_and_a_resume(tiny_model, tmp_path):
    shipped = hybridrl.Recipe.load(RECIPE)
    kept = {
        "rollout": shipped.rollout.model_dump(include={"engine", "max_staleness"}),
        "train": shipped.train.model_dump(
            include={"backend", "pipeline_parallel", "tensor_parallel"}
        ),
    }
    shrunk = {
        "reward": f"{REWARDS}:copies",
        "rollout": {"devices": 1, "prompts_per_step": 8, "group_size": 16, "max_new_tokens": 1},
        "train": {"steps": 90, "lr": 1e-3, "expert_parallel": 2},
        "cluster.devices": 5,
    }
    recipe = toy_recipe(tiny_model("qwen3_moe"), tmp_path, kept, shrunk)
    with Command(recipe) as command:
        command.wait_for_step(5)
        command.worker("generator-0").kill()
        command.wait_for("while it starts again")
        command.wait_for_step(20)
        command.process.send_signal(signal.SIGTERM)
        assert "Starting the workers again" not in command.finish(128 + signal.SIGTERM)
    assert metrics(command.run)[-1]["restarts/generator"] == 1
    with Command(recipe) as command:
        assert "Resuming after step" in command.finish()
    rewards = [line["reward/mean"] for line in metrics(command.run)]
    print(rewards[0], sum(rewards[-5:]) / 5, lags_of(command.run))
    assert len(rewards) == 90 and rewards[0] < 0.15 and sum(rewards[-5:]) / 5 > 0.9
    assert max(lags_of(command.run)) == 2


def test_its_slurm_job_gives_each_role_its_nodes(tmp_path):
    stand_ins = {"srun": 'echo "$@" >srun.txt', "scontrol": "printf 'gpu-%s\\n' 3 4 7 8"}
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = (FILES / "slurm_roles.sbatch").read_text().replace("/YOUR_SHARED_DISK", str(tmp_path))
    variables = {"SLURM_JOB_NODELIST": "gpu-[3-4,7-8]", "SLURM_CPUS_ON_NODE": "2"}
    variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env=variables, check=True)
    recipe = recipe_in((tmp_path / "srun.txt").read_text())
    nodes = {"policy": ("gpu-3", "gpu-4"), "generator": ("gpu-7", "gpu-8")}
    assert recipe.cluster.role_nodes == nodes
    assert (recipe.cluster.devices, recipe.rollout.devices) == (32, 16)
    assert (recipe.train.backend, recipe.rollout.engine) == ("megatron", "sglang")
    assert "--nodes=4" in script and "--gpus-per-node=8" in script
