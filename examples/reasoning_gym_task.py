"""GRPO on problems that reasoning-gym generates and scores, with a test set for each task.

pip install reasoning-gym
python examples/reasoning_gym_task.py [key=value ...]

Read a task's scorer before you add it. Some, such as `countdown` and `n_queens`, run the model's
answer as Python, with no sandbox.
"""

import functools
import json
import sys
import zlib
from typing import Any

import reasoning_gym
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer

import hybridrl

TASKS = ("chain_sum", "spell_backward")
PROBLEMS_PER_TASK = 2000
SETTINGS = {
    "model.path": "Qwen/Qwen2.5-1.5B-Instruct",
    "data.system_prompt": SYSTEM_PROMPTS["simple"],
    "reward": f"{__file__}:score",
    "rollout": {"prompts_per_step": 16, "group_size": 8, "max_new_tokens": 512},
    "train": {"steps": 100, "lr": 1e-6},
    "eval.every": 25,
    "run.dir": "runs/reasoning-gym",
}

scorer_of = functools.cache(reasoning_gym.get_score_answer_fn)


def score(response: str, task: str, entry: str) -> float:
    """Return the task's own score, from 0 to 1. Many tasks give credit for a near miss."""
    return scorer_of(task)(extract_answer(response), json.loads(entry))


def train_and_test(task: str) -> tuple[list[Any], list[Any]]:
    """Split by question. Two seeds would not do: problem i of seed 1 is problem i + 1 of seed 0."""
    train, test = {}, {}
    for entry in reasoning_gym.create_dataset(task, size=PROBLEMS_PER_TASK, seed=0):
        question = entry["question"]
        # The entry goes as text, since each task's metadata has a shape of its own.
        row = {"prompt": question, "task": task, "entry": json.dumps(entry)}
        if zlib.crc32(question.encode()) % 10:
            train[question] = row
        else:
            test[question] = row
    return list(train.values()), list(test.values())


def main(overrides: list[str]) -> None:
    data: dict[str, list[Any]] = {"train": [], "eval": []}
    for task in TASKS:
        train, test = train_and_test(task)
        data["train"].append({"name": task, "rows": train})
        data["eval"].append({"name": task, "rows": test})
    hybridrl.train(hybridrl.Recipe.load(SETTINGS, {"data": data}, overrides))


if __name__ == "__main__":
    sys.exit(hybridrl.exit_status_of(lambda: main(sys.argv[1:])))
