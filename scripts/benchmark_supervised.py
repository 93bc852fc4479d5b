"""Times SFT and DPO beside TRL, on the same model, rows and precision.

    python scripts/benchmark_supervised.py GSM8K.jsonl [--workloads sft dpo dpo-long]

  sft       8 problems a step, with their worked solutions. Both sides pack.
  dpo       4 pairs a step. The rejected reply is another problem's solution.
  dpo-long  2 pairs a step, whose prompts have two earlier exchanges, as in Anthropic's HH

TRL first tries each of its sizes for a step, and keeps the fastest. Each round then starts both
sides anew, in another order than the last, and times all steps but the first. A row's tokens
count whether or not a side shares them, and DPO's time includes the reference's. Needs the
`benchmark` extra, and an otherwise idle machine.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from benchmark import GPU, watch

ROWS_PER_STEP = {"sft": 8, "dpo": 4, "dpo-long": 2}
TRL_SIZES = {"sft": (512, 768, 1536), "dpo": (1, 2, 4), "dpo-long": (1, 2)}
"""Tokens in a pack, or pairs in a micro-batch."""
TOKENS_PER_SFT_STEP = 1536
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "THP_MEM_ALLOC_ENABLE": "1",
}
"""TRL gets the settings of hybridrl's workers, since page faults are slow on a virtual machine."""


def rows_of(workload: str, problems: list[dict[str, str]], count: int) -> list[dict[str, Any]]:
    def exchange() -> list[dict[str, str]]:
        texts = problems.pop().values()
        return [
            {"role": x, "content": y} for x, y in zip(("user", "assistant"), texts, strict=True)
        ]

    rows = []
    for _ in range(count):
        question, reply = exchange()
        earlier = [x for _ in range(2 * (workload == "dpo-long")) for x in exchange()]
        replies = {"completion": [reply]}
        if workload != "sft":
            replies = {"chosen": [reply], "rejected": exchange()[1:]}
        rows.append({"prompt": [*earlier, question], **replies})
    return rows


def run_hybridrl(job: dict[str, Any], folder: Path) -> list[float]:
    keys = {
        "algorithm.name": job["workload"].removesuffix("-long"),
        "model.path": job["model"],
        "data": f"{{train: {job['data']}, shuffle: false}}",
        "train": f"{{steps: {job['steps']}, rows_per_step: {ROWS_PER_STEP[job['workload']]}}}",
        "cluster.devices": 1,
        "run.dir": folder / "run",
    }
    watch(["-m", "hybridrl", "train", *(f"{key}={x}" for key, x in keys.items())], folder)
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    reference_s = steps[0].get("time/reference", 0) / sum(x["tokens/total"] for x in steps)
    return [1 / (x["time/step"] / x["tokens/total"] + reference_s) for x in steps[1:]]


def run_trl(job: dict[str, Any], folder: Path) -> list[float]:
    watch([Path(__file__).resolve(), "--as-trl", json.dumps(job)], folder)
    return json.loads((folder / "result.json").read_text())


def train_with_trl(job: dict[str, Any], size: int, steps: int) -> list[float]:
    """Return each step's tokens a second."""
    import datasets
    import trl

    is_sft = job["workload"] == "sft"
    settings = {
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": GPU,
        "use_cpu": not GPU,
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,
        "per_device_train_batch_size": 1 if is_sft else size,
        "gradient_accumulation_steps": (
            TOKENS_PER_SFT_STEP if is_sft else ROWS_PER_STEP[job["workload"]]
        )
        // size,
        "max_length": size if is_sft else None,
        "train_sampling_strategy": "sequential",
        "max_steps": steps,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    tokens, rates = [0], []

    trainer: Any = trl.SFTTrainer if is_sft else trl.DPOTrainer

    class Counting(trainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any) -> Any:
            mask = inputs.get("attention_mask")
            tokens[0] += inputs["input_ids"].numel() if mask is None else int(mask.sum())
            return super().training_step(model, inputs, *rest)

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            tokens[0], self.start = 0, time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if GPU:
                torch.cuda.synchronize()
            rates.append(tokens[0] / (time.perf_counter() - self.start))

    config = trl.SFTConfig(packing=True, **settings) if is_sft else trl.DPOConfig(**settings)
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    data = datasets.Dataset.from_list(rows)
    Counting(job["model"], args=config, train_dataset=data, callbacks=[Clock()]).train()
    return rates


def compare(options: argparse.Namespace, workload: str) -> None:
    problems = [json.loads(line) for line in options.gsm8k.read_text().splitlines()]
    rates: dict[Any, list[float]] = {run_hybridrl: [], run_trl: []}
    sizes = options.trl_sizes or TRL_SIZES[workload]
    for number in range(options.rounds):
        steps = 1 + len(range(number, options.steps, options.rounds))
        rows = rows_of(workload, problems, 2 * steps * ROWS_PER_STEP[workload])
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as data:
            print(*map(json.dumps, rows), sep="\n", file=data, flush=True)
            job = {"workload": workload, "model": options.model, "data": data.name, "steps": steps}
            if len(sizes) > 1:
                with tempfile.TemporaryDirectory() as folder:
                    tried = dict(
                        zip(sizes, run_trl(job | {"sizes": sizes}, Path(folder)), strict=True)
                    )
                print(f"({workload}) TRL's tokens/s by size: {tried}", flush=True)
                sizes = (max(sizes, key=tried.__getitem__),)
            for side in list(rates)[:: -1 if number % 2 else 1]:
                with tempfile.TemporaryDirectory() as folder:
                    rates[side] += side(job | {"sizes": sizes}, Path(folder).resolve())
    ours, theirs = rates.values()
    ratios = [x / y for x, y in zip(ours, theirs, strict=True)]
    for name, values in {
        "hybridrl, tokens/s": ours,
        "TRL, tokens/s": theirs,
        "ratio": ratios,
    }.items():
        middle, low, high = statistics.median(values), min(values), max(values)
        print(f"({workload}) {name:20}{middle:9.2f} ({low:.2f} to {high:.2f})", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--as-trl"]:
        job = json.loads(sys.argv[2])
        if len(job["sizes"]) > 1:
            found = [train_with_trl(job, size, 2)[1] for size in job["sizes"]]
        else:
            found = train_with_trl(job, job["sizes"][0], job["steps"])[1:]
        Path("result.json").write_text(json.dumps(found))
        return
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", default=[*ROWS_PER_STEP], choices=ROWS_PER_STEP)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--trl-sizes", type=int, nargs="+", help="the sizes that TRL tries")
    options = parser.parse_args()
    if Path(options.model).exists():
        options.model = str(Path(options.model).resolve())
    os.environ.update(ALLOCATOR)
    for workload in options.workloads:
        compare(options, workload)


if __name__ == "__main__":
    main()
