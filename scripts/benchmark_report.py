"""Time writing and opening the report of a long, made-up run. It needs playwright and Chromium.

python scripts/benchmark_report.py --steps 50000
"""

import argparse
import json
import math
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hybridrl.core.config.loading import to_yaml
from hybridrl.core.config.recipe import Recipe

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
"""Chromium's flags for sending nothing anywhere."""
NOISY = (
    *("reward/std", "reward/parts/math", "groups/equal_rewards", "groups/no_signal", "loss"),
    *("response/truncated", "sampler_entropy", "entropy", "grad_norm", "clipped_share", "kl"),
    *("staleness/mean", "idle/trainer", "idle/generator", "ranks/slowest_s", "ranks/others_s"),
    *(f"source/{name}/{kind}" for name in "abcd" for kind in ("reward", "correct", "score")),
)
DRAWN = """async () => {
    while (!document.querySelector("canvas")) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    await new Promise(setTimeout);
    return performance.now() / 1000;
}"""


def make_run(folder: Path, steps: int) -> None:
    """Log 54 metrics that change in every step, 20 steps of long responses, and 21 evaluations."""
    rng = random.Random(0)
    (folder / "recipe.yaml").write_text(to_yaml(Recipe.load(["model.path=org/model"])))
    _write(folder / "plan.json", [{"steps": steps}])
    _write(folder / "metrics.jsonl", (_metrics(rng, x, steps) for x in range(1, steps + 1)))
    for step in range(0, steps + 1, steps // 20):
        _write(folder / f"evals/{step:06d}/test.jsonl", _responses(rng, range(100, 150), 1))
        value = 0.2 + 0.5 * step / steps
        ends = {"": value, "_low": value - 0.1, "_high": value + 0.1}
        summary = {f"eval/test/accuracy{end}": each for end, each in ends.items()}
        _write(folder / f"evals/{step:06d}/summary.json", [{"step": step, **summary}])
        if step:
            rows = rng.sample(range(100), 16)
            _write(folder / f"rollouts/{step:06d}.jsonl", _responses(rng, rows, 8))


def _metrics(rng: random.Random, step: int, steps: int) -> dict[str, float]:
    reward = rng.gauss(0.7 - 0.5 * math.exp(-5 * step / steps), 0.03)
    times = {f"time/{x}": rng.uniform(5, 9) for x in ("generate", "train", "reshard", "annotate")}
    memory = {
        f"memory/{process}/{kind}_bytes": rng.randrange(2**33, 2**34)
        for process in ("driver", "trainer", "generator", "all")
        for kind in ("host", "host_peak", "device_peak")
    }
    return {
        "step": step,
        **dict.fromkeys(["reward/mean", "reward/correct", "reward/score"], reward),
        **{name: rng.uniform(0.2, 0.4) for name in NOISY},
        **{f"tokens/{x}": rng.randrange(10**5, 10**6) for x in ("sampled", "trained", "current")},
        "response/length": rng.gauss(1000, 50),
        "response/count": rng.randrange(200, 256),
        "logprob_gap": rng.uniform(0.005, 0.02),
        "time/step": sum(times.values()) + 0.1,
        **times,
        **memory,
    }


def _responses(rng: random.Random, rows: Iterable[int], samples: int) -> Iterator[dict[str, Any]]:
    words = ["so", "the", "sum", "is", "x < 3", "because", "答案", "\\frac{1}{2}", "\n"]
    for group, row in enumerate(rows):
        for _ in range(samples):
            right = rng.randrange(2)
            yield {
                "group": group,
                "prompt": [{"role": "user", "content": f"What is problem {row}'s answer?"}],
                "response": " ".join(rng.choices(words, k=1000)),
                "reward": right,
                "correct": right,
                "advantage": right - 0.5,
                "answer": row,
                "loss_mask": [0] * 10 + [1] * 1000,
            }


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _seconds_to_write(folder: Path) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "hybridrl", "report", str(folder)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def _seconds_to_open(page: Path) -> float:
    """Time a new browser from the start of navigation until the first charts are painted."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    home: dict[str, str | float | bool] = {"HOME": str(page.parent), "PATH": "/usr/bin:/bin"}
    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium, args=OFFLINE, env=home).new_page()
        tab.goto(page.as_uri())
        return float(tab.evaluate(DRAWN))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        make_run(folder := Path(name), max(20, arguments.steps))
        page, repeats = folder / "report.html", range(arguments.repeats)
        times = {"write": [_seconds_to_write(folder) for _ in repeats]}
        times["open"] = [_seconds_to_open(page) for _ in repeats]
        print(f"{arguments.steps:,} steps: {page.stat().st_size / 1e6:.2f} MB")
    for what, each in times.items():
        print(f"{what}: {statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f})")


if __name__ == "__main__":
    main()
