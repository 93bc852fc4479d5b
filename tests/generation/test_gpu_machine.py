"""What a generator needs of a machine with GPUs."""

import pickle

import pytest
import torch

from hybridrl import backend
from hybridrl.controller.host import Host
from hybridrl.errors import RunError
from hybridrl.generation import vllm_engine
from hybridrl.generation.engine import EngineSettings
from hybridrl.models.skeleton import ModelSource

ON_A_GPU = EngineSettings(ModelSource("m"), torch.device("cuda"), torch.bfloat16, 64)


def test_a_driver_that_pytorch_cannot_use_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RunError, match="Upgrade the NVIDIA driver"):
        backend.start_engine("transformers", ON_A_GPU)


@pytest.mark.parametrize(("compiler", "missing"), [("", "a C compiler"), ("cc", "Python.h")])
def test_what_triton_lacks_is_named_before_vllm_starts(compiler, missing, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(vllm_engine.sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(RunError, match=f"needs {missing}.*python3-dev"):
        vllm_engine.VllmEngine(ON_A_GPU)
    monkeypatch.setenv("CC", "cc")
    (tmp_path / "Python.h").touch()
    vllm_engine.check_compiler()


def test_caches_stay_out_of_the_home_folder_and_a_users_choice_stands(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/mine")
    monkeypatch.delenv("FLASHINFER_WORKSPACE_BASE", raising=False)
    variables = vllm_engine.environment("cuda")
    assert variables["TRITON_CACHE_DIR"] == "/mine"
    assert variables["FLASHINFER_WORKSPACE_BASE"] == "/cache/flashinfer"


def test_running_out_of_memory_carries_the_role_to_the_driver():
    host = Host.__new__(Host)
    host._label = "generator rank 1"
    error = host._portable(RuntimeError("CUDA Error: out of memory at cumem_allocator.cpp"))
    assert pickle.loads(pickle.dumps(error)).role == "generator"
