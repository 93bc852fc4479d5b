"""Counts the sampled tokens that it takes to reach an accuracy, in order and by difficulty.

    python scripts/benchmark_curriculum.py [--seeds 0 1 2 3 4]

The task is a table of 128 words, each with one of 40 numbers as its answer. A tiny model first
learns 112 of them from examples, and on the other 16 learns to guess. GRPO then trains on all until
95% are right under greedy decoding. Every token that training samples counts, and those of the
evaluations that measure the accuracy do not. Nothing is timed.

The task, the rate and the chances were settled on seeds from 100 up.
"""

import argparse
import json
import logging
import math
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

KEYS, ANSWERS = [f"w{number}" for number in range(128)], [str(n) for n in range(40)]
WORDS = ["<unk>", "</s>", *KEYS, *ANSWERS]
UNSOLVED, TARGET, MOST_STEPS = 16, 0.95, 400


def right(response: str, answer: str) -> float:
    return float(response.split()[:1] == [answer])


def save_task(folder: Path, seed: int) -> dict[str, str]:
    """Save a model that has solved most of a random table, and return the table."""
    import tokenizers
    import torch
    import transformers

    draw = random.Random(seed)
    table = {key: draw.choice(ANSWERS) for key in KEYS}
    unsolved = draw.sample(range(len(table)), UNSOLVED)
    transformers.logging.disable_progress_bar()
    ids = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template="{{ messages[0].content }}"
    ).save_pretrained(folder)

    torch.manual_seed(seed)
    torch.set_num_threads(1)  # The counts then do not depend on the number of cores.
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_attention_heads=2, bos_token_id=None, eos_token_id=1, **shape
    )
    model = transformers.LlamaForCausalLM(config)
    # Large embeddings keep the unsolved words apart, which otherwise all come to look the same.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=10)
    prompts = torch.tensor([[0, ids[key]] for key in table])
    answers = torch.tensor([ids[answer] for answer in table.values()])
    wanted = torch.nn.functional.one_hot(answers, len(WORDS)).float()
    wanted[unsolved] = torch.tensor([(word in ANSWERS) / len(ANSWERS) for word in WORDS])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(100):
        loss = torch.nn.functional.cross_entropy(model(prompts).logits[:, -1], wanted)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return table


def tokens_to_target(
    folder: Path, table: dict[str, str], seed: int, by_difficulty: bool, rate: float
) -> tuple[float, float]:
    """Return the first accuracy, and the tokens until the target or else the last step."""
    import hybridrl

    accuracies, counts = [], []
    run_dir = folder / f"by difficulty {by_difficulty}"

    def accuracy_after(step: int) -> float:
        summary = run_dir / f"evals/{step:06d}/summary.json"
        return json.loads(summary.read_text())["eval/table/accuracy"] if summary.exists() else 0.0

    def loop(run: hybridrl.Run) -> None:
        for step in run.remaining_steps():
            batch = run.algorithm.with_advantages(run.rollouts.next_batch())
            run.record(step, batch, run.update(batch, step))
            counts.append(int(batch.sums("loss_mask").sum()))
            accuracies.append(accuracy_after(step))
            if accuracies[-1] >= TARGET:
                return

    def rows(word: str) -> list[dict[str, Any]]:
        return [{"prompt": f"{word} {key}", "answer": answer} for key, answer in table.items()]

    settings = {
        "model.path": str(folder / "model"),
        # The tokenizer knows neither word, so the model is examined on the prompts it trains on.
        "data": {"train": rows("train"), "eval": {"name": "table", "rows": rows("exam")}},
        "reward": right,
        "rollout": {"engine": "transformers", "prompts_per_step": 16, "group_size": 4},
        "rollout.max_new_tokens": 1,
        "curriculum.by_difficulty": by_difficulty,
        "train": {"steps": MOST_STEPS, "lr": rate},
        "eval.every": 4,
        "scoring": {"processes": 1, "proof": False},
        "cluster.debug": True,
        "run": {"dir": str(run_dir), "seed": seed, "log_rollouts_every": 0},
    }
    hybridrl.train(hybridrl.Recipe.load(settings), loop=loop)
    if accuracies[-1] < TARGET:
        print(f"Seed {seed} missed the target {'by difficulty' if by_difficulty else 'in order'}.")
    # A miss must not flatter the curriculum.
    return accuracy_after(0), math.inf if by_difficulty and accuracies[-1] < TARGET else sum(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(
        "| Seed | First accuracy | Tokens in order | By difficulty | Ratio |\n" + "|---" * 5 + "|"
    )
    ratios = []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            table = save_task(Path(scratch, "model"), seed)
            (first, plain), (_, steered) = (
                tokens_to_target(Path(scratch), table, seed, by_difficulty, options.lr)
                for by_difficulty in (False, True)
            )
        ratios.append(steered / plain)
        print(f"| {seed} | {first:.1%} | {plain:,} | {steered:,} | {ratios[-1]:.2f} |", flush=True)
    print(f"Median ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
