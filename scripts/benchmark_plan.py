"""Holds the plan's model of time to real runs on this machine's CPU.

    python scripts/benchmark_plan.py calibrate         measure the machine, as `doctor` does
    python scripts/benchmark_plan.py measure NAME ...  run workloads of plan_workloads.py
    python scripts/benchmark_plan.py fit               print the costs that suit the FIT workloads
    python scripts/benchmark_plan.py check [fit]       print the error on each TEST (or FIT) workload

Measurements are kept in benchmark_plan.json, so the last two run nothing.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from plan_workloads import FIT, TEST, Trial, settings_of

import hybridrl
from hybridrl.core.run_files import json_rows
from hybridrl.driver.doctor import calibration

STORED = Path(__file__).with_suffix(".json")
_STEPS = 4


def measure(trial: Trial, root: Path) -> list[dict[str, float]]:
    """Run a workload on Ray, and return the times of the steps that are not warming up."""
    varies = len(trial.sizes) > 1
    steps = [each for each in trial.sizes for _ in range(2 if varies else _STEPS)]
    recipe = hybridrl.Recipe.load([*settings_of(trial, root, steps, True), f"run.dir={root}/run"])

    def varied(run: Any) -> None:
        for step in run.remaining_steps():
            sizes = steps[step - 1]
            prompts = run.rollouts.next_prompts()[: sizes.prompts]
            batch = run.annotate(run.rollouts.sample(prompts, sizes.group_size))
            batch = run.algorithm.with_advantages(batch)
            run.record(step, batch, run.update(batch, step))

    try:
        folder = hybridrl.train(recipe, varied) if varies else hybridrl.train(recipe)
        rows = list(json_rows(folder / "metrics.jsonl"))[1 :: 2 if varies else 1]
    finally:
        shutil.rmtree(root / "run", ignore_errors=True)
    kept = "time/", "tokens/sampled", "tokens/total"
    return [{k: round(v, 4) for k, v in row.items() if k.startswith(kept)} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["calibrate", "measure", "fit", "check"])
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        if options.command == "calibrate":
            stored["calibration"] = calibration.measure(torch.device("cpu"))
            STORED.write_text(json.dumps(stored))
        for name in options.names if options.command == "measure" else ():
            start = time.monotonic()
            stored[name] = measure((FIT | TEST)[name], Path(folder))
            STORED.write_text(json.dumps(stored))
            print(f"Measured {name} in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
