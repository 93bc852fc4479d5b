"""GRPO on GSM8K, with a calculator that the model may call.

    python examples/gsm8k_calculator.py [key=value ...]

For a sandboxed interpreter in its place, add environment.tools=python. For a copy of the data of
your own, add data.train=FILE data.eval=FILE.
"""

import sys

import hybridrl

RECIPE = {
    "model.path": "Qwen/Qwen2.5-1.5B-Instruct",
    "data": {
        "train": "openai/gsm8k",
        "eval": "openai/gsm8k",
        "prompt_template": (
            "{prompt}\nUse your tool for the arithmetic. End with: The answer is <number>."
        ),
    },
    "environment": {"tools": "calculator", "max_turns": 6, "max_observation_tokens": 64},
    # These read the last turn. A well-formed final answer earns a little, even if it is wrong.
    "reward": ["gsm8k", {"name": "final_answer", "weight": 0.1}],
    # The limit is for all turns together, with the tool's replies.
    "rollout": {"prompts_per_step": 128, "group_size": 8, "max_new_tokens": 768},
    "train": {"steps": 200, "lr": 2e-6, "updates_per_step": 2},
    "eval.every": 25,
}


def main(overrides: list[str]) -> None:
    hybridrl.train(hybridrl.Recipe.load(RECIPE, overrides))


if __name__ == "__main__":
    sys.exit(hybridrl.exit_status_of(lambda: main(sys.argv[1:])))
