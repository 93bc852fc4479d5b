"""Sets the plan, from the table of cards alone, beside published GPU runs, and times a large one.

    PYTHONPATH=. python scripts/benchmark_plan_gpus.py [published] [large]

NeMo-RL's set-ups are from docs/about/performance-summary.md (v0.5) and its performance recipes.
The rates are those of its v0.6. verl's are from docs/advance/fully_async.md, which does not give
the responses' mean length. 2,000 tokens is about what 32 H20 train on in its update's 314 s, at 70%
of their peak and with every layer recomputed.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hybridrl
from hybridrl.driver.planning.speeds import CALIBRATION_VARIABLE
from tests.driver.planning.shapes import save_config

_NEMO = (
    "cluster.card=H100 train.backend=megatron algorithm.kl_coef=0.01 rollout.group_size=32 "
    "data.max_prompt_tokens=400"
)
_PROMPT_TOKENS = 100  # A quarter of that limit. Their lengths are of prompt and response together.
_30B = (
    f"{_NEMO} cluster.devices=32 rollout.prompts_per_step=64 train.updates_per_step=4 "
    "rollout.max_new_tokens=3996 plan.response_tokens=3100 rollout.tensor_parallel=2 "
    "train.expert_parallel=8 train.tensor_parallel=1 train.sequence_parallel=1"
)
NEMO = {
    "Qwen3-30B-A3B, 32 H100": ("Qwen3-30B-A3B", f"{_30B} train.pipeline_parallel=1", 1102),
    "the same, one step off": (
        "Qwen3-30B-A3B",
        f"{_30B} train.pipeline_parallel=2 rollout.devices=16 rollout.max_staleness=1",
        1414,
    ),
    # Its engine spans two nodes, which hybridrl's cannot.
    "Qwen3-235B-A22B, 128 H100": (
        "Qwen3-235B-A22B",
        f"{_NEMO} cluster.devices=128 rollout.prompts_per_step=16 rollout.max_new_tokens=8092 "
        "plan.response_tokens=5600 rollout.tensor_parallel=8 train.tensor_parallel=2 "
        "train.sequence_parallel=2 train.expert_parallel=16 train.pipeline_parallel=8",
        58.9,
    ),
}
_VERL = (
    "cluster.card=H20 plan.response_tokens=2000 rollout.prompts_per_step=512 rollout.group_size=16 "
    "train.updates_per_step=16 rollout.max_new_tokens=28672 data.max_prompt_tokens=2048"
)
_VERL_SECONDS = {32: (790, 295), 64: (365, 189), 128: (356, 151)}
"""By GPUs: a step in turns, and with half of them generating ahead."""
_LARGE = (
    "cluster.card=H100 cluster.devices=1024 rollout.prompts_per_step=2048 "
    "rollout.max_new_tokens=16384 rollout.max_staleness=2"
)


def published(root: Path) -> None:
    def step_s(model: str, settings: str) -> tuple[float, float]:
        keys = [f"model.path={save_config(root / model, model)}", *settings.split()]
        plan = hybridrl.plan(hybridrl.Recipe.load(keys))
        assert plan.bill, plan.shortfall()
        tokens = plan.bill.tokens * (1 + _PROMPT_TOKENS / plan.bill.lengths["response_tokens"])
        return plan.bill.step_s.predicted, tokens / plan.bill.devices

    for name, (model, settings, theirs) in NEMO.items():
        seconds, tokens = step_s(model, settings)
        ours = tokens / seconds
        print(f"{name}: {ours:.4g} tokens/s/GPU for {theirs}, {ours / theirs:.2f} times")
    for devices, (together, ahead) in _VERL_SECONDS.items():
        keys = f"{_VERL} cluster.devices={devices}"
        apart = f"rollout.devices={devices // 2} rollout.max_staleness=1"
        turns, beside = (step_s("Qwen2.5-7B", f"{keys} {more}")[0] for more in ("", apart))
        print(
            f"Qwen2.5-7B, {devices} H20: {turns:.0f} s for {together}, and asynchronous "
            f"{beside:.0f} s for {ahead}. That gains {turns / beside:.2f} times, for "
            f"{together / ahead:.2f}"
        )
    unknown = step_s("Qwen2.5-7B", f"{_VERL} cluster.devices=128 plan.response_tokens=null")[0]
    print(f"The same on 128, with the plan's guess of the length: {unknown:.0f} s")


def large(root: Path) -> None:
    for model in ("Qwen3-30B-A3B", "Qwen3-235B-A22B", "Llama-3.1-70B"):
        keys = [f"model.path={save_config(root / model, model)}", *_LARGE.split()]
        start, used = time.perf_counter(), sum(os.times()[2:4])
        command = [sys.executable, "-m", "hybridrl", "plan", *keys]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        took = f"{time.perf_counter() - start:.1f} s, {sum(os.times()[2:4]) - used:.1f} s of CPU"
        print(f"{model}, 1,024 GPUs: {took}. {text.splitlines()[1]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ[CALIBRATION_VARIABLE] = f"{folder}/none.json"
        for part in sys.argv[1:] or ["published", "large"]:
            {"published": published, "large": large}[part](Path(folder))
