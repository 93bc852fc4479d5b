"""That the benchmark which reaches into the trainer still runs. No time is asserted."""

import json
import math
import re
import runpy
import subprocess
import sys

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from hybridrl.core.episode import Episode
from tests.runs import ROOT, needs_vllm

BENCHMARK = ROOT / "scripts/benchmark_device.py"


def test_the_device_benchmark_reports_every_part(tmp_path):
    sizes = "--shape=tiny --layers=1 --groups=2 --prompt-tokens=2 --new-tokens=4 --repeats=1"
    command = [sys.executable, BENCHMARK, *sizes.split(), f"--json={tmp_path / 'figures'}"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = "padded transformers", "matmul peak", "chunk_head off", "ten times the", "a plain copy"
    assert [row for row in rows if row not in printed] == []
    figures = json.loads((tmp_path / "figures").read_text())
    assert set(figures) == {"update", "choices", "resharding"}
    del figures["update"]["peak_bytes"]  # Only a GPU counts them.
    assert all(0 < value < math.inf for part in figures.values() for value in part.values())


def test_an_updates_flops_are_those_that_pytorch_counts(tiny_model):
    update_flops = runpy.run_path(str(BENCHMARK))["update_flops"]
    folder, length = tiny_model("qwen2", head_dim=16), 40
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    tokens = torch.arange(length) % 32
    with FlopCounterMode(display=False) as counter:
        model(tokens[None], logits_to_keep=30).logits.sum().backward()
    # Eager attention also computes the pairs that its mask then hides.
    hidden = 2 * 12 * 64 * length * (length - 1) // 2
    row = Episode.of(tokens.numpy(), [False] * 10 + [True] * 30)
    assert update_flops(model.config, [row]) == counter.get_total_flops() - hidden
    prompt = Episode.of(row.tokens[:10])
    once, twice = (update_flops(model.config, [row] * count) for count in (1, 2))
    assert twice == 2 * once - update_flops(model.config, [prompt])


def test_the_growth_benchmark_reports_each_kind_of_case():
    words = ["GLM", "512 rows", "instant", "report"]
    script = ROOT / "scripts/benchmark_growth.py"
    command = [sys.executable, script, *words, "--scale=0.005", "--repeats=1"]
    done = subprocess.run(command, capture_output=True, text=True)
    kinds = [line.partition(":")[0] for line in done.stdout.splitlines()[2:]]
    assert kinds == ["| calls", "| gae", "| queue", "| report"], done.stderr
    assert not re.search(r"\b(nan|inf)\b", done.stdout)


def test_the_startup_benchmark_gives_medians_ranges_and_their_ratio():
    table = runpy.run_path(str(ROOT / "scripts/benchmark_startup.py"))["table"]
    rows = table("old", [(8, 10), (9, 40), (7, 20)], [(2, 5), (3, 4), (1, 9)]).splitlines()
    assert rows[2].endswith("| 8.0 (7.0 to 9.0) | 2.0 (1.0 to 3.0) | 0.25 |")
    assert rows[3].endswith("exit | 20.0 (10.0 to 40.0) | 5.0 (4.0 to 9.0) | 0.25 |")


@needs_vllm
@pytest.mark.slow
def test_a_rank_of_a_real_replica_receives_about_half_of_the_model(tmp_path):
    script = ROOT / "scripts/benchmark_weight_sync.py"
    command = [sys.executable, script, "--shape=tiny", "--repeats=1", f"--json={tmp_path / 'out'}"]
    subprocess.run(command, check=True)
    figures = json.loads((tmp_path / "out").read_text())
    assert figures["first"]["share"] == 1 and 0.5 < figures["later"][0]["share"] < 0.6
    assert figures["parcels"] == figures["tensors"] - 2 * (3 * 8 - 2)
