"""That the benchmark which reaches into the trainer still runs. No time is asserted."""

import subprocess
import sys

from tests.runs import ROOT


def test_the_device_benchmark_reports_every_part():
    sizes = "--shape=135M --layers=1 --groups=2 --prompt-tokens=2 --new-tokens=4 --repeats=1"
    command = [sys.executable, ROOT / "scripts/benchmark_device.py", *sizes.split()]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    for row in ("padded transformers", "chunk_head off", "ten times the prompts", "resharding"):
        assert row in printed
