"""SFT on worked solutions, and then GRPO from that export.

    python examples/sft_then_grpo.py [key=value ...] [sft.key=value ...] [grpo.key=value ...]

With GPUs it trains Qwen2.5-0.5B-Instruct on GSM8K. Without, it trains SmolLM2-135M-Instruct on
generated word problems for about a quarter of an hour. A key with no prefix is for both stages.
"""

import re
import sys
from pathlib import Path
from typing import Any

import torch
from grpo_word_problems import train_and_test

import hybridrl

ON_GPUS: dict[str, dict[str, Any]] = {
    "both": {
        "model.path": "Qwen/Qwen2.5-0.5B-Instruct",
        "data": {"train": "openai/gsm8k", "eval": "openai/gsm8k"},
        "rollout.max_new_tokens": 512,
    },
    "sft": {"train": {"rows_per_step": 64, "epochs": 1}},
    "grpo": {
        "rollout.prompts_per_step": 128,
        "train": {"steps": 200, "lr": 2e-6, "updates_per_step": 2},
    },
}

ON_A_CPU: dict[str, dict[str, Any]] = {
    "both": {
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.system_prompt": "Solve each problem step by step.",
        "rollout.max_new_tokens": 96,
        "train.lr_schedule": "linear",
    },
    "sft": {"train": {"rows_per_step": 8, "steps": 40, "lr": 1e-4}},
    "grpo": {"rollout.prompts_per_step": 6, "train": {"steps": 10, "lr": 1e-5}},
}


def solved(row: dict[str, Any]) -> dict[str, Any]:
    """Give a generated problem a worked solution, which has a sum for each of its sentences."""
    opening, *events, _ = (question := row["prompt"][-1]["content"]).split(". ")
    total, *changes = map(int, re.findall(r"-?\d+", row["arithmetic"].replace("- ", "-")))
    steps = [opening]
    for event, change in zip(events, changes, strict=True):
        steps.append(f"{event}: {total} {'+-'[change < 0]} {abs(change)} = {total + change}")
        total += change
    solution = ". ".join([*steps, f"The answer is {total}."])
    return {"prompt": question, "completion": solution, "answer": row["answer"]}


def generated_data() -> dict[str, Any]:
    data: dict[str, list[Any]] = {"train": [], "eval": []}
    for name, operations in (("two_steps", 2), ("three_steps", 3)):
        for role, rows in zip(data, train_and_test(operations), strict=True):
            data[role].append({"name": name, "rows": list(map(solved, rows))})
    return {"data": data}


def main(overrides: list[str]) -> None:
    settings, data = (ON_GPUS, {}) if torch.cuda.is_available() else (ON_A_CPU, generated_data())
    shared = [each for each in overrides if not each.startswith(("sft.", "grpo."))]
    folder = Path(hybridrl.Recipe.load({"run.dir": "runs/sft-then-grpo"}, shared).run.dir or "")
    model: dict[str, str] = {}
    for stage in ("sft", "grpo"):
        own = [x.removeprefix(f"{stage}.") for x in overrides if x.startswith(f"{stage}.")]
        # Under `sft`, the reward only evaluates.
        layers = {"algorithm.name": stage, "reward": "gsm8k"}, settings["both"], settings[stage]
        places = {"run.dir": folder / stage, **model}
        run = hybridrl.train(hybridrl.Recipe.load(*layers, data, shared, places, own))
        model = {"model.path": str(run / "model")}


if __name__ == "__main__":
    sys.exit(hybridrl.exit_status_of(lambda: main(sys.argv[1:])))
