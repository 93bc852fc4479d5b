"""GRPO on word problems of two and three steps, with a test set. About an hour on two CPU cores.

python examples/grpo_word_problems.py [key=value ...]
"""

import sys
import zlib
from typing import Any

from word_problems import word_problems

import hybridrl

SETTINGS = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.system_prompt": "Solve each problem step by step.",
    "reward": "gsm8k",
    "rollout": {"prompts_per_step": 6, "group_size": 8, "max_new_tokens": 80, "temperature": 0.7},
    "train": {"steps": 100, "lr": 1e-5, "lr_schedule": "linear"},
    "eval.every": 50,
    "run.dir": "runs/word-problems",
}

# Every prompt starts with these, so the model knows the format before it is trained. Their signs
# vary, and each follows its verb: with one bare sum, the model learns to copy that sum's signs.
SOLVED = {
    "Mia has 25 hats. Mia sells 3. Then Mia gives away 10. Then Mia buys 11 more. "
    "How many hats does Mia have now?": (
        "Mia has 25. Mia sells 3: 25 - 3 = 22. Then Mia gives away 10: 22 - 10 = 12. "
        "Then Mia buys 11 more: 12 + 11 = 23. The answer is 23."
    ),
    "Tom has 30 toys. Tom finds 10 more. Then Tom loses 1. How many toys does Tom have now?": (
        "Tom has 30. Tom finds 10 more: 30 + 10 = 40. Then Tom loses 1: 40 - 1 = 39. "
        "The answer is 39."
    ),
}
SHOWN = [
    {"role": role, "content": text}
    for exchange in SOLVED.items()
    for role, text in zip(("user", "assistant"), exchange, strict=True)
]


def train_and_test(operations: int) -> tuple[list[Any], list[Any]]:
    """Split by arithmetic, so that no test problem is a training problem with other names."""
    train, test = [], {}
    for problem in word_problems(2000, operations):
        prompt = [*SHOWN, {"role": "user", "content": problem["question"]}]
        row = {"prompt": prompt, "answer": problem["answer"], "arithmetic": problem["arithmetic"]}
        if zlib.crc32(problem["arithmetic"].encode()) % 5:
            train.append(row)
        else:
            test[problem["arithmetic"]] = row
    return train, list(test.values())[:200]


def main(overrides: list[str]) -> None:
    data: dict[str, list[Any]] = {"train": [], "eval": []}
    for name, operations in (("two_steps", 2), ("three_steps", 3)):
        train, test = train_and_test(operations)
        data["train"].append({"name": name, "rows": train})
        data["eval"].append({"name": name, "rows": test})
    hybridrl.train(hybridrl.Recipe.load(SETTINGS, {"data": data}, overrides))


if __name__ == "__main__":
    sys.exit(hybridrl.exit_status_of(lambda: main(sys.argv[1:])))
