"""Made-up run folders, for what would take a real run too long."""

import json
import math
import random
from statistics import fmean

from hybridrl import Recipe
from hybridrl.core.config.loading import to_yaml
from hybridrl.outputs.monitoring.statistics import interval

HOSTILE = (
    "</script><img src=x onerror='window.hacked=1'><!-- \x1b[2J\x1b]0;x\x07 [/bold] \u202e\ud800"
)


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def healthy_steps(count, seed=0):
    """32 groups of 8 on four ranks, with the noise of such a batch, learning from 20% to 70%."""
    rng = random.Random(seed)
    for step in range(1, count + 1):
        skill = 0.7 - 0.5 * math.exp(-5 * step / count)
        reward, length = rng.gauss(skill, 0.05), rng.gauss(150 + 100 * skill, 10)
        times = {
            "generate": rng.gauss(length / 20, 0.5),
            "train": rng.gauss(4, 0.2),
            "reshard": 0.6,
        }
        yield {
            "step": step,
            **dict.fromkeys(["reward/mean", "reward/correct", "reward/parts/gsm8k"], reward),
            "reward/std": 0.45,
            "groups/no_signal": rng.uniform(0.2, 0.7),
            "response/count": 256,
            "response/length": length,
            "response/truncated": rng.uniform(0, 0.2),
            "sampler_entropy": rng.gauss(1.2 - 1.3 * skill, 0.02),
            "scoring/timeout": rng.choice([0, 0, 1, 3]),
            "scoring/error": 0,
            "grad_norm": rng.lognormvariate(-1, 0.3),
            "logprob_gap": rng.uniform(0.005, 0.02),
            "capped_share": rng.uniform(0, 0.001),
            "tokens/sampled": int(256 * length),
            "ranks/slowest": rng.randrange(4),
            "ranks/slowest_s": rng.uniform(1, 1.5),
            "ranks/others_s": 1.0,
            "memory/trainer/device_peak_bytes": int(rng.gauss(50, 1) * 2**30),
            "memory/all/host_bytes": 30 * 2**30,
            "time/step": sum(times.values()) + 0.1,
            **{f"time/{name}": seconds for name, seconds in times.items()},
        }


def steps_of(algorithm, count, seed=0, level=None, noise=0.1):
    """Steps of 32 rows, as `algorithm` logs them. `level` maps the share of the run that is over to
    the true loss, or for pairs to the true margin. By default the run learns."""
    rng, on_pairs = random.Random(seed), algorithm in ("dpo", "reward_model")
    level = level or ((lambda x: x**0.5) if on_pairs else (lambda x: 1 + 0.5 * math.exp(-8 * x)))
    for step in range(1, count + 1):
        true, row = level((step - 1) / count), {}
        if on_pairs:
            margins = [rng.gauss(true, 2 * abs(true) + 0.01) for _ in range(32)]
            row["loss"] = fmean(math.log1p(math.exp(-each)) for each in margins)
            row["pair_accuracy"] = fmean(each > 0 for each in margins)
            row |= {"margin": fmean(margins), "chosen_reward": -true, "rejected_reward": -2 * true}
        elif algorithm == "sft":
            row = {"loss": true * rng.lognormvariate(0, noise), "entropy": true}
        else:
            row = {"teacher_kl": true * rng.lognormvariate(0, noise), "loss": rng.gauss(0, 1)}
            row |= {"tokens/sampled": 6400, "logprob_gap": 0.01, "sampler_entropy": 1 / step}
        if algorithm != "distill":
            row |= {"rows": 32, "epoch": step / count, "tokens/total": 9000}
        row |= {"lr": 1e-5, "grad_norm": rng.lognormvariate(0, 0.3), "response/length": 200}
        yield {"step": step, **row, "time/step": 2.0, "time/train": 1.9}


def add_held_out(folder, step, name="test", **figures):
    summary = {f"eval/{name}/{key}": value for key, value in {"rows": 500, **figures}.items()}
    write(folder / f"evals/{step:06d}/summary.json", [{"step": step, **summary}])


def folder_of(algorithm, folder, steps, settings=()):
    teacher = {"teacher.path": "org/teacher"} if algorithm == "distill" else {}
    return run_folder(folder, steps, {"algorithm.name": algorithm, **teacher, **dict(settings)})


def run_folder(folder, steps, settings=()):
    folder.mkdir(exist_ok=True)
    (folder / "recipe.yaml").write_text(to_yaml(Recipe.load(["model.path=org/model"], settings)))
    plan = {
        "choices": {"dtype": "bfloat16", "devices": 4, "device_type": "cuda", "engine": "vllm"},
        "hardware": {"device_bytes": 80 * 2**30},
        "peak_bytes_per_device": 60 * 2**30,
        "host_bytes": 40 * 2**30,
        "policy_hosts": ["a", "a", "b", "b"],
    }
    write(folder / "plan.json", [plan])
    write(folder / "metrics.jsonl", steps)
    return folder


def add_evaluation(folder, step, outcomes, name="test"):
    """An outcome is 1, 0, or None for no answer."""
    rows = [
        {"group": i, "prompt": f"p{i}", "correct": each or 0, "answered": each is not None}
        for i, each in enumerate(outcomes)
    ]
    rights = [row["correct"] for row in rows]
    summary = dict(zip(["accuracy_low", "accuracy_high"], interval(rights), strict=True))
    summary |= {"accuracy": sum(rights) / len(rows), "no_answer": outcomes.count(None) / len(rows)}
    summary = {f"eval/{name}/{key}": value for key, value in summary.items()}
    write(folder / f"evals/{step:06d}/{name}.jsonl", rows)
    write(folder / f"evals/{step:06d}/summary.json", [{"step": step, **summary}])
