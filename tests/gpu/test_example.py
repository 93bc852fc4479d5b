"""The example as users run it, with its model and GSM8K from the hub.

A rehearsal gives it a tiny random model and generated problems in their place.
"""

import json
import subprocess
import sys

import pytest

pytest.importorskip("ray")

import huggingface_hub

from hybridrl.outputs.monitoring.diagnoses import GAP_LIMITS
from tests.gpu import example_shape
from tests.gpu.device import ON_GPU
from tests.runs import ROOT, lines, metrics, needs_vllm

STEPS = 10 if ON_GPU else 2


def skip_without_the_hub():
    try:
        huggingface_hub.model_info(example_shape.grpo_gsm8k.ON_GPUS["model.path"], timeout=10)
        huggingface_hub.dataset_info("openai/gsm8k", timeout=10)
    except Exception as error:  # The hub's client raises many unrelated kinds.
        pytest.skip(f"It needs the hub, which gave {type(error).__name__}. Check the network.")


def stand_ins(folder):
    model = example_shape.save_model(folder)["model"]
    words = [f"model.{key}={value}" for key, value in model.items()]
    for role, rows in (
        ("train", example_shape.PROBLEMS[8:72]),
        ("eval", example_shape.PROBLEMS[:8]),
    ):
        (data := folder / role / "gsm8k.jsonl").parent.mkdir()
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        words.append(f"data.{role}={data}")
    return [*words, "rollout.max_new_tokens=8"]


@pytest.mark.gpu
@pytest.mark.slow
@needs_vllm
def test_the_example_trains_and_scores_on_gsm8k(tmp_path, record_property):
    if ON_GPU:
        skip_without_the_hub()
    run = tmp_path / "run"
    words = [f"run.dir={run}", f"train.steps={STEPS}", "rollout.engine=vllm", "cluster.devices=1"]
    words += [] if ON_GPU else stand_ins(tmp_path)
    subprocess.run([sys.executable, ROOT / "examples/grpo_gsm8k.py", *words], check=True)

    steps, (before,) = metrics(run), lines(run / "evals/000000/summary.json")
    kept = [
        f"eval/gsm8k/{name}" for name in ("accuracy", "accuracy_low", "accuracy_high", "prompts")
    ]
    for name, line in (("before", before), ("after", steps[-1])):
        record_property(name, {key: line[key] for key in kept})
    for key in ("reward/mean", "logprob_gap", "time/step", "time/generate", "time/train"):
        record_property(key, [line.get(key) for line in steps])
    assert len(steps) == STEPS
    if ON_GPU:  # A random model is never right, so nothing is trained.
        limit = GAP_LIMITS[example_shape.plan_of(run)["choices"]["dtype"]]
        assert max(line["logprob_gap"] for line in steps if line["tokens/trained"]) < limit / 5
        assert before["eval/gsm8k/prompts"] == 1319
        assert steps[-1]["eval/gsm8k/accuracy"] > max(0.2, before["eval/gsm8k/accuracy_low"])
