"""Holds the plan's model of time to real runs on this machine's CPU.

    python scripts/benchmark_plan.py calibrate         measure the machine, as `doctor` does
    python scripts/benchmark_plan.py measure NAME ...  run workloads of plan_workloads.py
    python scripts/benchmark_plan.py fit               print the costs that suit the FIT workloads
    python scripts/benchmark_plan.py check [fit]       print the error on each TEST or FIT workload

Measurements are kept in `--file`, so the last two run nothing. The default, benchmark_plan.json,
is of the machine on which the costs were fitted. benchmark_plan_slower.json is of another.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from plan_workloads import FIT, TEST, Trial, settings_of

import hybridrl
from hybridrl.core.run_files import json_rows
from hybridrl.driver.doctor import calibration
from hybridrl.driver.planning import local_hardware, speeds
from hybridrl.driver.planning.work import KINDS, rates_of

_STEPS = 4
_FIRST_GUESS = {"layers": 30, "recurrent layers": 100, "visited experts": 10, "passes": 100}
_FIRST_GUESS |= {"sequences": 10, "steps": 3000, "recurrence": 5, "attention": 2}
_PULL_OF_THE_GUESS = 0.01
"""It keeps a cost near its guess, or else near 1, where the workloads say little about it."""

Steps = list[dict[str, float]]


def measure(trial: Trial, root: Path) -> list[Steps]:
    """Run a workload on Ray. For each size, return the steps that are not warming up."""
    varies = len(trial.sizes) > 1
    steps = [each for each in trial.sizes for _ in range(_STEPS)]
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
        rows = list(json_rows(folder / "metrics.jsonl"))
    finally:
        shutil.rmtree(root / "run", ignore_errors=True)
    kept = "time/", "tokens/sampled", "tokens/total"
    rows = [{k: round(v, 4) for k, v in row.items() if k.startswith(kept)} for row in rows]
    return [rows[first + 1 : first + _STEPS] for first in range(0, len(rows), _STEPS)]


def compared(
    trials: dict[str, Trial], stored: dict[str, Any], root: Path
) -> Iterator[tuple[str, Trial, dict[str, Any], Steps]]:
    """Yield each measured point with its bill, as `hybridrl plan --json` gives it."""
    os.environ[speeds.CALIBRATION_VARIABLE] = str(root / "calibration.json")
    speeds.keep_calibration(local_hardware().name, stored["calibration"])
    for name, trial in trials.items():
        for index, sizes in enumerate(trial.sizes if name in stored else ()):
            keys = settings_of(trial, root, [sizes], weights=False)
            keys += [f"plan.response_tokens={trial.new_tokens}"] * bool(trial.engine)
            bill = hybridrl.plan(hybridrl.Recipe.load(keys)).to_json()["bill"]
            yield name, trial, bill, stored[name][index]


def check(trials: dict[str, Trial], stored: dict[str, Any], root: Path) -> None:
    for name, _, bill, steps in compared(trials, stored, root):
        times, predicted = [each["time/step"] for each in steps], bill["step_s"]["predicted"]
        phases = ", ".join(
            f"{phase} {x['predicted']:.2f}/{statistics.median(s[key] for s in steps):.2f}"
            for phase, x in bill["phases"].items()
            if (key := f"time/{phase}") in steps[0]
        )
        print(
            f"{name:24}{predicted / statistics.median(times) - 1:+5.0%}  {predicted:.2f} s for "
            f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})  {phases}"
        )


def fit(stored: dict[str, Any], root: Path) -> None:
    """Find the costs with the least squared error in the logarithm of each phase's time."""
    tables: dict[str, list[tuple[dict[str, float], float]]] = defaultdict(list)
    for _, trial, bill, steps in compared(FIT, stored, root):
        rates = rates_of(speeds.speeds_for(local_hardware(), None), "float32", 1, on_cpu=True)
        for phase in (
            x for x in ("reshard", "generate", "annotate", "train") if x in bill["phases"]
        ):
            work, took = bill["phases"][phase], statistics.median(x[f"time/{phase}"] for x in steps)
            ideal = {kind: n / rates[kind] for unit in KINDS for kind, n in work[unit].items()}
            table = f"{phase} with {trial.engine}"
            if phase in ("annotate", "train"):
                table = "Megatron" if "megatron" in trial.settings else "FSDP2"
            tables[table].append((ideal, took))
    for table, points in tables.items():
        kinds = list(dict.fromkeys(kind for ideal, _ in points for kind in ideal))
        shares = torch.tensor([[ideal.get(x, 0) / took for x in kinds] for ideal, took in points])
        guess = torch.tensor([_FIRST_GUESS.get(kind, 1.0) for kind in kinds]).log()
        costs = guess.clone().requires_grad_()
        optimizer = torch.optim.Adam([costs], 0.03)
        for _ in range(1500):
            optimizer.zero_grad()
            errors = (shares @ costs.exp()).log()
            (errors.square().sum() + _PULL_OF_THE_GUESS * (costs - guess).square().sum()).backward()
            optimizer.step()
        found = {
            x: float(f"{cost:.2g}") for x, cost in zip(kinds, costs.exp().tolist(), strict=True)
        }
        print(f"{table}, off by {errors.square().mean().sqrt():.0%}: {json.dumps(found)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["calibrate", "measure", "fit", "check"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--file", type=Path, default=Path(__file__).with_suffix(".json"))
    options = parser.parse_args()
    stored = json.loads(options.file.read_text()) if options.file.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        if options.command == "calibrate":
            stored["calibration"] = calibration.measure(torch.device("cpu"))
            options.file.write_text(json.dumps(stored))
        if options.command == "fit":
            fit(stored, Path(folder))
        if options.command == "check":
            check(FIT if options.names == ["fit"] else TEST, stored, Path(folder))
        for name in options.names if options.command == "measure" else ():
            start = time.monotonic()
            stored[name] = measure((FIT | TEST)[name], Path(folder))
            options.file.write_text(json.dumps(stored))
            print(f"Measured {name} in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
