"""GRPO through an unmodified agent, on word problems with a test set. 13 minutes on two cores.

python examples/agent_word_problems.py [key=value ...]
"""

import sys
import zlib
from pathlib import Path
from typing import Any

from word_problems import word_problems

import hybridrl

SETTINGS = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "environment": {
        "agent": f"{Path(__file__).parent}/agents/sums.py:solve",
        "context_tokens": 512,
    },
    "reward": "gsm8k",
    "rollout": {"prompts_per_step": 6, "group_size": 8, "max_new_tokens": 32, "temperature": 0.7},
    "train": {"steps": 12, "lr": 1e-5, "lr_schedule": "linear"},
    "run.dir": "runs/word-problem-agent",
}


def main(overrides: list[str]) -> None:
    train: list[Any] = []
    test: dict[str, Any] = {}
    # By arithmetic, so that no test problem is a training problem with other names.
    for problem in word_problems(2000, 2):
        if zlib.crc32(problem["arithmetic"].encode()) % 5:
            train.append(problem)
        else:
            test[problem["arithmetic"]] = problem
    data = {"train": train, "eval": {"name": "test", "rows": list(test.values())[:200]}}
    hybridrl.train(hybridrl.Recipe.load(SETTINGS, {"data": data}, overrides))


if __name__ == "__main__":
    sys.exit(hybridrl.exit_status_of(lambda: main(sys.argv[1:])))
