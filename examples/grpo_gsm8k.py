"""GRPO on GSM8K.

    python examples/grpo_gsm8k.py [key=value ...]

With GPUs it trains Qwen2.5-0.5B-Instruct. Without, it trains SmolLM2-135M-Instruct for about ten
minutes. Run it again to resume.
"""

import sys

import torch
from word_problems import word_problems

import hybridrl

# A small model is seldom right at first, so a well-formed final answer earns a little too.
REWARD = {"reward": ["gsm8k", {"name": "final_answer", "weight": 0.1}]}

ON_GPUS = {
    "model.path": "Qwen/Qwen2.5-0.5B-Instruct",
    "data.prompt_template": "{prompt}\nThink step by step. End with: The answer is <number>.",
    "rollout": {"prompts_per_step": 128, "group_size": 8, "max_new_tokens": 512},
    "train": {"steps": 300, "lr": 2e-6, "updates_per_step": 2},
    "eval.every": 25,
}

ON_A_CPU = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.prompt_template": (
        "Solve the problem, as in the example.\n\n"
        "Problem: Tom has 4 boxes with 3 toys in each. How many toys does he have?\n"
        "Solution: 4 * 3 = 12. The answer is 12.\n\n"
        "Problem: {prompt}"
    ),
    "rollout": {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": 128, "temperature": 0.7},
    "train": {"steps": 10, "lr": 1e-5},
}


def main(overrides: list[str]) -> None:
    gpus = torch.cuda.is_available()
    settings = REWARD, ON_GPUS if gpus else ON_A_CPU
    if any(override.startswith(("data.train=", "data=")) for override in overrides):
        hybridrl.train(hybridrl.Recipe.load(*settings, overrides))
        return
    gsm8k = {"data.train": "openai/gsm8k", "data.eval": "openai/gsm8k" if gpus else None}
    try:
        hybridrl.train(hybridrl.Recipe.load(*settings, gsm8k, overrides))
    except hybridrl.HubUnavailableError:
        print(
            "GSM8K could not be fetched from the hub, so this run is NOT on GSM8K: it uses "
            "generated one-step word problems. To use a copy of your own, add data.train=FILE.",
            file=sys.stderr,
        )
        generated = {"data.train": word_problems(2000), "train.steps": 24}
        hybridrl.train(hybridrl.Recipe.load(*settings, generated, overrides))


if __name__ == "__main__":
    sys.exit(hybridrl.exit_status_of(lambda: main(sys.argv[1:])))
