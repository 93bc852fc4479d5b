"""Time a one-step run of a tiny model on two devices through vLLM, from command to exit.

    python scripts/benchmark_startup.py OTHER [--rounds N] [key=value ...]

OTHER is a commit, or a folder that holds the package. It and the working tree run by turns, after
an untimed run of each that fills the caches. Use an idle machine. If OTHER needs a package that is
not installed, put that in a folder on PYTHONPATH.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TASK = """
import zlib

def varied(response):
    return zlib.crc32(response.encode()) / 2**32
"""
RECIPE = {
    "model": {"path": "policy"},
    "data": {"train": [{"prompt": f"{'5 ' * n}{x}"} for n in range(3) for x in "abcd"]},
    "reward": "task.py:varied",
    "rollout": {"engine": "vllm", "prompts_per_step": 4, "group_size": 4, "max_new_tokens": 12},
    "train": {"steps": 1},
    "cluster": {"devices": 2},
    "run": {"dir": "run"},
}
SAVE_MODEL = "import sys; from tests import tiny; tiny.save_model(sys.argv[1])"
MEASURES = ("to the end of step 1", "to the exit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", metavar="OTHER")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_intermixed_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sources = [
            install(arguments.other, folder / "other"),
            install(str(ROOT), folder / "ours"),
        ]
        write_task(folder)
        for source in sources:
            timed_run(folder, source, arguments.overrides)
        times: dict[Path, list[tuple[float, float]]] = {source: [] for source in sources}
        for number in range(arguments.rounds):
            for source in sources[:: -1 if number % 2 else 1]:
                times[source].append(timed_run(folder, source, arguments.overrides))
                print(f"{source.name}: {times[source][-1][1]:.1f} s", file=sys.stderr)
    print(table(arguments.other, *times.values()))


def install(named: str, target: Path) -> Path:
    """Copy the package of a folder or a commit, and compile it, as pip would."""
    if Path(named, "hybridrl").is_dir():
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(named, "hybridrl"), target / "hybridrl", ignore=caches)
    else:
        archive = subprocess.run(
            ["git", "archive", named, "hybridrl"], cwd=ROOT, capture_output=True
        )
        if archive.returncode:
            sys.exit(f"{named} is neither a commit nor a folder that holds hybridrl/.")
        target.mkdir()
        subprocess.run(["tar", "-x", "-C", target], input=archive.stdout, check=True)
    compileall.compile_dir(target, quiet=1)
    return target


def write_task(folder: Path) -> None:
    subprocess.run([sys.executable, "-c", SAVE_MODEL, folder / "policy"], cwd=ROOT, check=True)
    (folder / "task.py").write_text(TASK)
    (folder / "recipe.yaml").write_text(json.dumps(RECIPE))


def timed_run(folder: Path, source: Path, overrides: list[str]) -> tuple[float, float]:
    """Train with the package in `source`, and return the seconds for each of `MEASURES`."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    command = [sys.executable, "-m", "hybridrl", "train", "recipe.yaml", *overrides]
    path = filter(None, [str(source), os.environ.get("PYTHONPATH")])
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    start, step_s, lines = time.perf_counter(), None, []
    with subprocess.Popen(
        command,
        cwd=folder,
        env=variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        for line in process.stderr or ():
            lines.append(line)
            if step_s is None and line.startswith("step "):
                step_s = time.perf_counter() - start
    if process.returncode or step_s is None:
        sys.exit(f"The run of {source.name} failed:\n{''.join(lines)}")
    return step_s, time.perf_counter() - start


def table(other: str, theirs: list[tuple[float, float]], ours: list[tuple[float, float]]) -> str:
    """Give each side's median and range, and the ratio of the medians."""

    def spread(values: list[float]) -> str:
        return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"

    rows = [f"| Seconds | {other} | This tree | Ratio |", "|---|---|---|---|"]
    for index, measure in enumerate(MEASURES):
        old, new = ([each[index] for each in side] for side in (theirs, ours))
        ratio = statistics.median(new) / statistics.median(old)
        rows.append(f"| From the command {measure} | {spread(old)} | {spread(new)} | {ratio:.2f} |")
    return "\n".join(rows)


if __name__ == "__main__":
    main()
