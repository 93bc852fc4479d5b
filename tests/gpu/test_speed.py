"""The device's benchmark, for its figures. They are held only to what is physically possible."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.device import ON_GPU

pytestmark = pytest.mark.gpu
BENCHMARK = Path(__file__).parents[2] / "scripts/benchmark_device.py"
TINY = "--shape=tiny --layers=1 --groups=2 --prompt-tokens=8 --new-tokens=8"


def benchmark(folder, *words):
    sizes = [] if ON_GPU else TINY.split()
    file = folder / "figures.json"
    subprocess.run([sys.executable, BENCHMARK, f"--json={file}", *sizes, *words], check=True)
    return json.loads(file.read_text())


def test_a_reshard_against_a_plain_copy(tmp_path, record_property):
    found = benchmark(tmp_path, "--parts=resharding")["resharding"]
    record_property("resharding", found)
    assert 0 < found["plain_copy_seconds"] < found["seconds"]


@pytest.mark.parametrize("words", [[], ["--compile"]], ids=["eager", "compiled"])
def test_an_updates_share_of_the_matmul_peak(words, tmp_path, record_property):
    found = benchmark(tmp_path, "--parts=peak", *words)["update"]
    record_property("update", found)
    assert 0 < found["share_of_peak"] < 1
