"""Times hybridrl and TRL by turns, on the same model, prompts, sizes and precision.

    python scripts/benchmark.py GSM8K.jsonl [--workloads a b c] [--sides hybridrl trl trl-vllm]

  a  4 prompts x 8 samples x 128 tokens, with rewards that differ in every group
  b  as a, with equal rewards in half of the groups
  c  as a, with prompts of about 1,000 tokens
  d  the pictures of examples/grpo_pictures.py, with 8 tokens and a frozen tower. It needs
     --model HuggingFaceTB/SmolVLM-256M-Instruct, and both sides see one tile.

Five timed steps are spread over the rounds. In each round, every side starts anew, warms up on
greetings, and takes that round's steps. Every other round has the sides in reverse order. A side
can also be `off:SAVING`, which is hybridrl with that saving switched off, `KEY=VALUE`, such as
`train.backend=megatron`, or `at:COMMIT`, whose own dependencies must be installed or on PYTHONPATH.
One device is used, a GPU if there is one.
Needs the `benchmark` extra, and an otherwise idle machine.
"""

import argparse
import contextlib
import json
import os
import runpy
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from benchmark_startup import install

from hybridrl.backends.hf.meta_model import find_source
from hybridrl.backends.hf.vision import vision_of
from hybridrl.backends.training.matmul import matmul

HERE = Path(__file__).resolve().parent
GPU = torch.cuda.is_available()
Figures = dict[str, float]


def matmul_peak() -> float:
    """The best rate of square matmuls in the compute type, in FLOP/s."""
    size, dtype = (8192, torch.bfloat16) if GPU else (2048, torch.float32)
    matrix = torch.ones(size, size, dtype=dtype, device="cuda" if GPU else "cpu")
    best = float("inf")
    for _ in range(12):
        start = time.perf_counter()
        float(matmul(matrix, matrix)[0, 0])
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def write_prompts(
    options: argparse.Namespace, workload: str, steps: range, path: Path
) -> list[int]:
    """Write a step of greetings to warm up on, and the prompts of `steps`. Return their lengths."""
    problems = [json.loads(line) for line in options.gsm8k.read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def length(text: str) -> int:
        chat = [{"role": "user", "content": text}]
        return len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])

    texts = []
    del problems[: steps.start * options.prompts]
    for _ in range(len(steps) * options.prompts):
        text = problems.pop(0)["question"]
        while workload == "c" and length(text) < 930:  # Each prompt has worked examples of its own.
            example = problems.pop()
            text = f"{example['question']}\n{example['answer']}\n\n{text}"
        texts.append(text)
    with path.open("w") as file:
        for index, text in enumerate(["Say hello."] * options.prompts + texts):
            flat = workload == "b" and index % 2 == 1
            print(
                json.dumps({"prompt": [{"role": "user", "content": text}], "flat": flat}), file=file
            )
    return [length(text) for text in texts]


def write_pictures(options: argparse.Namespace, steps: range, folder: Path) -> list[int]:
    """Write the pictures of `steps`, after a step of others to warm up on, and bound the model."""
    example = runpy.run_path(str(HERE.parent / "examples/grpo_pictures.py"))
    rows = example["pictures"]((len(steps) + 1) * options.prompts, seed=steps.start)
    with (folder / "rows.jsonl").open("w") as file:
        for number, row in enumerate(rows):
            row["images"][0].save(path := folder / f"{number}.png")
            prompt = [{"role": "user", "content": row["prompt"].removeprefix("<image>")}]
            print(json.dumps({"prompt": prompt, "image": str(path), "flat": False}), file=file)
    source = find_source(options.model, "--model", False)
    shutil.copytree(source.folder, folder / "model")
    pixels = example["SETTINGS"]["data.max_image_pixels"]
    vision_of(source.config(), source.folder, pixels, False).save_bound(folder / "model")
    return [128] * (len(rows) - options.prompts)  # Each has fewer tokens.


def watch(command: list[Any], folder: Path) -> dict[str, float]:
    """Run it. Returns the peak memory of its whole tree (PSS), and of the trainer's process.

    Also returns when it began, and when a hybridrl run had logged its first step.
    """
    peaks = {"tree_bytes": 0, "trainer_bytes": 0, "began": time.time()}
    metrics, highest = folder / "run/metrics.jsonl", 0
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"),
    }
    if (folder / "source").exists():
        paths = str(folder / "source"), os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with (folder / "output.log").open("w") as log:
        # A package in the working folder would come first, so the side gets a folder of its own.
        root = psutil.Popen(
            [sys.executable, *command], stdout=log, stderr=log, env=environment, cwd=folder
        )
        while root.poll() is None:
            if metrics.exists() and metrics.stat().st_size:
                peaks.setdefault("logged", time.time())
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                tree = [root, *root.children(recursive=True)]
                # Finding the shared pages takes long, so that is done only near a new peak.
                if (resident := sum(p.memory_info().rss for p in tree)) > 1.005 * highest:
                    highest, shares = resident, sum(p.memory_full_info().pss for p in tree)
                    peaks["tree_bytes"] = max(peaks["tree_bytes"], shares)
                logs = {os.readlink(f"/proc/{p.pid}/fd/2"): p for p in tree}
                trainer = logs.get(str(folder / "run/logs/trainer-0.log"), root)
                status = Path(f"/proc/{trainer.pid}/status").read_text()
                most = 1024 * int(status.split("VmHWM:")[1].split()[0])
                peaks["trainer_bytes"] = max(peaks["trainer_bytes"], most)
            time.sleep(0.5)
    if root.returncode:
        raise RuntimeError((folder / "output.log").read_text()[-3000:])
    return peaks


def run_hybridrl(job: dict[str, Any], folder: Path, settings: list[str]) -> dict[str, Any]:
    keys = {
        "model.path": job["model"],
        "data": f"{{train: {job['data']}, shuffle: false, max_prompt_tokens: {job['length']}}}",
        "reward": f"{HERE}/benchmark_reward.py:reward",
        "rollout.prompts_per_step": job["prompts"],
        "rollout.group_size": job["group_size"],
        "rollout.max_new_tokens": job["new_tokens"],
        "train.steps": 1 + job["steps"],
        "cluster.devices": 1,
        "run.dir": folder / "run",
    }
    overrides = [f"{key}={value}" for key, value in keys.items()]
    peaks = watch(["-m", "hybridrl", "train", *overrides, *settings], folder)
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    on_device = steps[-1].get("memory/trainer/device_peak_bytes")
    start_s = peaks["logged"] - steps[0]["time/step"] - peaks["began"]
    return {"steps": steps[1:], "start_s": start_s, "device_bytes": on_device, **peaks}


def run_trl(job: dict[str, Any], folder: Path, vllm: bool) -> dict[str, Any]:
    given = json.dumps({**job, "folder": str(folder), "vllm": vllm})
    peaks = watch([HERE / "benchmark_trl.py", given], folder)
    result = json.loads((folder / "result.json").read_text())
    return result | peaks | {"start_s": result.get("first_step_began", 0) - peaks["began"]}


def measure(side: str, job: dict[str, Any], settings: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        if not side.startswith("trl"):
            if side.startswith("at:"):
                install(side[3:], folder / "source")
            off = [f"run.savings_off={side[4:]}"] if side.startswith("off:") else []
            return run_hybridrl(job, folder, settings + off + [side] * ("=" in side))
        if not job["microbatch"]:
            job["microbatch"] = run_trl(job, folder, False)["microbatch"]
        return run_trl(job, folder, side == "trl-vllm")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", default=list("abc"), choices=list("abcd"))
    parser.add_argument("--sides", nargs="+", default=["hybridrl", "trl", "trl-vllm"])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=5, help="fewer save the time of starting")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--trl-microbatch", type=int, help="default: the fastest in a trial")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for hybridrl")
    options = parser.parse_args()
    if Path(options.model).exists():
        options.model = str(Path(options.model).resolve())

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(options.model).get_text_config()
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    peak = matmul_peak()
    print(f"Matmul peak: {peak / 1e9:.0f} GFLOP/s. Each figure is a median, with its range.")
    for workload in options.workloads:
        rounds: dict[str, list[Figures]] = {side: [] for side in options.sides}
        microbatch = options.trl_microbatch
        count = min(options.rounds, options.steps)
        for number in range(count):
            steps = range(*(options.steps * n // count for n in (number, number + 1)))
            with tempfile.TemporaryDirectory() as folder:
                data = Path(folder, "rows.jsonl")
                job = {name: getattr(options, name) for name in ("model", "prompts", "new_tokens")}
                if workload == "d":
                    lengths = write_pictures(options, steps, Path(folder))
                    job |= {"model": f"{folder}/model", "new_tokens": 8}
                else:
                    lengths = write_prompts(options, workload, steps, data)
                job |= {"data": str(data), "group_size": 8, "microbatch": microbatch}
                job |= {"length": max(lengths) + job["new_tokens"], "steps": len(steps)}
                for side in options.sides[:: -1 if number % 2 else 1]:
                    result = measure(side, job, options.set)
                    for index, step in enumerate(result["steps"]):
                        found = figures_of(result, step)
                        prompts = sum(lengths[index * options.prompts :][: options.prompts])
                        # 2 a weight to generate and 6 to train, with each prompt counted once.
                        flops = (
                            (5 if workload == "b" else 8) * weights * (found["tokens"] + prompts)
                        )
                        if workload != "d":
                            found["% of the matmul peak"] = 100 * flops / found["step, s"] / peak
                        rounds[side].append(found)
                        said = f"({workload}) {steps[index] + 1}, {side}: {json.dumps(found)}"
                        print(said, file=sys.stderr)
                microbatch = job["microbatch"]
        report(workload, rounds, microbatch)


def figures_of(result: dict[str, Any], step: dict[str, float]) -> Figures:
    return {
        "tokens/s": step["tokens/sampled"] / step["time/step"],
        "tokens": step["tokens/sampled"],
        **{f"{name}, s": step[f"time/{name}"] for name in ("step", "generate", "train")},
        "command to the end of a first step, s": result["start_s"] + step["time/step"],
        "trainer, GiB": (result["device_bytes"] or result["trainer_bytes"]) / 2**30,
        "all processes, GiB": result["tree_bytes"] / 2**30,
    }


def report(workload: str, rounds: dict[str, list[Figures]], microbatch: int | None) -> None:
    """Print each side's figures, and how many times as fast the first side was in each step."""
    first = next(iter(rounds.values()))
    for side, own in rounds.items():
        print(f"({workload}) {side}" + f", micro-batch {microbatch}" * side.startswith("trl"))
        columns = {name: [each[name] for each in own] for name in own[0]}
        if own is not first:
            pairs = zip(first, own, strict=True)
            columns["ratio"] = [ours["tokens/s"] / theirs["tokens/s"] for ours, theirs in pairs]
        for name, values in columns.items():
            middle = statistics.median(values)
            print(f"  {name:40}{middle:9.2f} ({min(values):.2f} to {max(values):.2f})", flush=True)


if __name__ == "__main__":
    main()
