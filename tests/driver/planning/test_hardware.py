"""Finding the machine's devices and memory."""

import psutil
import pytest
import torch

from hybridrl.core.errors import InputError, RunError
from hybridrl.driver.planning import hardware, local_hardware
from hybridrl.driver.planning.hardware import host_memory

TORCH = """
class cuda:
    def device_count():
        return len(CARDS)

    def get_device_properties(index):
        values = *CARDS[index], f"GPU {index}"
        return type("Properties", (), dict(zip(["total_memory", "major", "name"], values)))
"""


@pytest.fixture
def child_torch(tmp_path, monkeypatch):
    """Show this process GPUs, and return the file that a child imports as PyTorch."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    hardware._properties_of.cache_clear()
    yield tmp_path / "torch.py"
    hardware._properties_of.cache_clear()


@pytest.mark.parametrize(
    ("cards", "size", "bfloat16"),
    [([(80, 9), (15, 7), (22, 8)], 15, False), ([(22, 8), (80, 9)], 22, True)],
)
def test_the_weakest_visible_gpu_counts(child_torch, cards, size, bfloat16):
    child_torch.write_text(f"CARDS = {cards}{TORCH}")
    found = local_hardware()
    assert (found.kind, found.count, found.bfloat16) == ("cuda", len(cards), bfloat16)
    assert (found.device_bytes, found.node_devices) == (size, len(cards))
    assert found.name == f"GPU {cards.index(min(cards))}"


def test_a_cpu_build_beside_a_gpu_takes_the_cpu_only_if_told_to(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert local_hardware().kind == "cpu"
    (tmp_path / "nvidia3").touch()
    with pytest.raises(RunError, match="built without CUDA"):
        local_hardware()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (local_hardware().kind, local_hardware().count) == ("cpu", 1)


def test_gpus_that_cannot_be_used_are_not_taken_for_absent(child_torch):
    child_torch.write_text("raise RuntimeError('The NVIDIA driver is too old')")
    with pytest.raises(RunError, match=r"cannot use the GPUs: .*too old\nUpgrade"):
        local_hardware()


def test_a_mig_slice_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-aaaa")
    with pytest.raises(InputError, match="MIG slice"):
        local_hardware()


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"": "0::/jobs/7", "jobs/7/memory.max": "max", "jobs/memory.max": "5000"}, 5000),
        ({"": "4:memory:/unmounted\n3:cpu:/", "memory/memory.limit_in_bytes": "7000"}, 7000),
        ({"": "0::/", "memory.max": "max"}, None),
    ],
)
def test_host_memory_honours_cgroup_limits(tmp_path, files, limit):
    for name, text in files.items():
        path = tmp_path / (f"sys/fs/cgroup/{name}" if name else "proc/self/cgroup")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert host_memory(tmp_path) == (limit or psutil.virtual_memory().total)


def test_a_child_that_starts_cuda_keeps_no_cache_in_the_home_folder(monkeypatch):
    monkeypatch.delenv("CUDA_CACHE_DISABLE", raising=False)
    assert hardware.json_from_child("-c", "import os; print(os.environ['CUDA_CACHE_DISABLE'])") == 1
