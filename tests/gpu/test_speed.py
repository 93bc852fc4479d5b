"""The device's benchmark, for its figures. They are held only to what is physically possible."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu.device import ON_GPU

pytestmark = pytest.mark.gpu
BENCHMARK = Path(__file__).parents[2] / "scripts/benchmark_device.py"
TINY = "--shape=tiny --layers=1 --groups=2 --prompt-tokens=8 --new-tokens=8"
# With all its layers, a 7B model's update does not fit one card.
SHAPES = {"0.5B": "", "7B": "--shape=7B --layers=4"}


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
@pytest.mark.parametrize("shape", SHAPES)
def test_an_updates_share_of_the_matmul_peak(shape, words, tmp_path, record_property):
    if shape == "7B" and ON_GPU and torch.cuda.mem_get_info()[1] < 75 * 2**30:
        pytest.skip("needs a card of 80 GB")
    sizes = SHAPES[shape].split() if ON_GPU else []
    found = benchmark(tmp_path, "--parts=peak", *sizes, *words)["update"]
    record_property("update", found)
    assert 0 < found["share_of_peak"] < 1


def test_each_of_the_trainers_choices_against_its_alternative(tmp_path, record_property):
    found = benchmark(tmp_path, "--parts=choices", "--groups=4")["choices"]
    record_property("choices", found)
    assert min(found.values()) > 0
