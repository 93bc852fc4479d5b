"""Whole runs from a folder that has only a config and a tokenizer."""

import json
import shutil

import pytest
from safetensors.torch import save_file

from hybridrl import InputError
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.cli import main
from tests.gradients import SGD, check_steps
from tests.runs import EXAM, assert_identical, lines, metrics, needs_vllm, train, weights

RANDOM = {"model.random_weights": True, "run.seed": 3}


def bare_and_drawn(model, folder):
    """Copy a model without its weights, and again with those that the seed gives."""
    bare, drawn = folder / "bare", folder / "drawn"
    for each in (bare, drawn):
        shutil.copytree(model, each, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {key: x[...] for key, x in ModelSource(str(bare), random_seed=3).weights()}
    save_file(tensors, drawn / "model.safetensors", {"format": "pt"})
    return str(bare), str(drawn)


@pytest.mark.parametrize(
    "more", [{}, pytest.param({"model.lora_rank": 4}, marks=pytest.mark.slow)], ids=str
)
def test_a_run_resumes_evaluates_and_exports_as_from_stored_weights(
    more, tiny_model, tmp_path, capsys
):
    bare, drawn = bare_and_drawn(tiny_model(), tmp_path)
    common = {"algorithm.kl_coef": 0.5, "data.eval": EXAM, "eval.samples": 2, **more}
    stored = train(drawn, tmp_path / "stored", common, {"run.seed": 3})
    for steps in (1, 2):
        run = train(bare, tmp_path / "random", common, RANDOM, {"train.steps": steps})
    assert_identical(run, stored)
    assert main(["export", str(run), f"--output={tmp_path / 'out'}"]) == 0
    assert all(x.equal(weights(run / "model")[k]) for k, x in weights(tmp_path / "out").items())
    capsys.readouterr()
    assert main(["eval", str(run), "--step=0,2"]) == 0
    scores = [json.loads(x)["eval/toy/score"] for x in capsys.readouterr().out.splitlines()]
    expected = lines(run / "evals/000000/summary.json")[0], metrics(run)[-1]
    assert scores == [each["eval/toy/score"] for each in expected]
    with pytest.raises(InputError, match="the model is not the one that it was started with"):
        train(bare, tmp_path / "random", common, RANDOM, {"train.steps": 3, "run.seed": 4})


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"train.pipeline_parallel": 2},
        pytest.param({"train.expert_parallel": 2, "rollout.engine": "vllm"}, marks=needs_vllm),
    ],
    ids=str,
)
def test_every_layout_and_the_reference_start_from_the_same_weights(layout, tiny_model, tmp_path):
    bare, drawn = bare_and_drawn(tiny_model("qwen3_moe"), tmp_path)
    run = train(
        bare, tmp_path, SGD, RANDOM, {"cluster.devices": 2, "algorithm.kl_coef": 0.5}, layout
    )
    check_steps(drawn, run, kl_coef=0.5)
