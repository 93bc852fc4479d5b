"""What a generator needs of a machine with GPUs."""

import os
import pickle
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hybridrl.backends import compiling, selection
from hybridrl.backends.engine import EngineSettings
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.vllm import arguments
from hybridrl.backends.vllm.engine import VllmEngine
from hybridrl.cluster.actor import error_for_driver
from hybridrl.core.errors import RunError
from hybridrl.driver.doctor import trial
from tests import published

ON_A_GPU = EngineSettings(ModelSource("m"), torch.device("cuda"), torch.bfloat16, 64)


def test_a_driver_that_pytorch_cannot_use_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RunError, match="Upgrade the NVIDIA driver"):
        selection.start_engine("transformers", ON_A_GPU)


@pytest.mark.parametrize(("compiler", "missing"), [("", "a C compiler"), ("cc", "Python.h")])
def test_what_triton_lacks_is_named_before_vllm_starts(compiler, missing, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(compiling.sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(RunError, match=f"needs {missing}.*python3-dev. Or set rollout.engine="):
        VllmEngine(ON_A_GPU)
    monkeypatch.setenv("CC", "cc")
    (tmp_path / "Python.h").touch()
    compiling.check_compiler("vLLM")


def test_caches_stay_out_of_the_home_folder_and_a_users_choice_stands(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/mine")
    monkeypatch.delenv("FLASHINFER_WORKSPACE_BASE", raising=False)
    variables = arguments.environment("cuda")
    assert variables["TRITON_CACHE_DIR"] == "/mine"
    assert variables["FLASHINFER_WORKSPACE_BASE"] == "/cache/flashinfer"


def test_a_read_only_container_has_its_caches_in_a_private_temporary_folder(monkeypatch, tmp_path):
    for name in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "unmounted"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "unwritable"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first = arguments.environment("cpu")["TRITON_CACHE_DIR"]
    (folder,) = tmp_path.iterdir()
    assert first == f"{folder}/triton" == arguments.environment("cpu")["TRITON_CACHE_DIR"]
    folder.chmod(0o777)
    assert arguments.environment("cpu")["TRITON_CACHE_DIR"] != first


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine with no CUDA toolkit, and a venv that has ninja and is not activated."""
    for folder in ("venv/bin", "cuda/bin"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "venv/bin/ninja").touch(0o755)
    monkeypatch.setattr(sys, "executable", f"{tmp_path}/venv/bin/python")
    monkeypatch.setattr(compiling, "_USUAL_NVCC", f"{tmp_path}/cuda/bin/nvcc")
    monkeypatch.setattr(arguments, "find_spec", lambda _: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDA_HOME", "CUDA_PATH", "VLLM_ALLREDUCE_USE_FLASHINFER"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_the_venvs_tools_are_found_after_the_users_own(bare, monkeypatch):
    path = arguments.environment("cuda")["PATH"]
    assert shutil.which("ninja", path=path) == f"{bare}/venv/bin/ninja"
    assert path.split(os.pathsep)[0] == str(bare)
    monkeypatch.setenv("PATH", path)
    assert arguments.environment("cuda")["PATH"] == path


def test_flashinfers_all_reduce_is_used_only_where_it_can_run(bare, monkeypatch):
    def used():
        return arguments.environment("cuda")["VLLM_ALLREDUCE_USE_FLASHINFER"]

    assert used() == "0"
    (bare / "cuda/bin/nvcc").touch(0o755)
    assert used() == "1"
    monkeypatch.setenv("CUDA_HOME", str(bare))  # FlashInfer then looks nowhere else.
    assert used() == "0"
    monkeypatch.delenv("CUDA_HOME")
    (bare / "venv/bin/ninja").unlink()
    assert used() == "0"
    monkeypatch.setattr(arguments, "find_spec", lambda name: name.startswith("flashinfer_"))
    assert used() == "1"
    monkeypatch.setenv("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
    assert used() == "0"


def test_only_a_b200_without_a_toolkit_is_given_other_attention(bare, monkeypatch, tiny_model):
    settings = replace(ON_A_GPU, source=ModelSource(str(tiny_model())))

    def attention(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        return arguments.engine_arguments(settings).get("attention_config")

    assert attention((10, 0))["backend_per_kind"]["full_attention"] == "FLASH_ATTN"
    assert attention((9, 0)) is None and attention((7, 5)) is None
    (bare / "cuda/bin/nvcc").touch(0o755)
    assert attention((10, 0)) is None


def test_a_full_batch_has_a_cuda_graph_unless_the_user_chooses_them(monkeypatch, tiny_model):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    settings = replace(ON_A_GPU, source=ModelSource(str(tiny_model())), batched_tokens=8192)

    def sizes(sequences, **given):
        changed = replace(settings, max_sequences=sequences, engine_args=given)
        found = arguments.engine_arguments(changed)
        assert found["max_num_batched_tokens"] == 8192
        return found.get("cudagraph_capture_sizes")

    assert sizes(700)[-3:] == [640, 672, 700] and sizes(512) is None
    assert sizes(700, cudagraph_capture_sizes=[8]) == [8]
    assert sizes(700, max_cudagraph_capture_size=64) is sizes(700, compilation_config={}) is None


@pytest.mark.parametrize(("size", "kernel"), [(64, "triton"), (128, None)])
def test_flashinfer_gets_only_the_delta_nets_that_it_takes(size, kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    sizes = {"linear_key_head_dim": size, "linear_value_head_dim": size}
    source = ModelSource(published.save_model(tmp_path, "Qwen3-Next", **sizes))
    found = arguments.engine_arguments(replace(ON_A_GPU, source=source))
    assert found.get("gdn_prefill_backend") == kernel


@pytest.mark.parametrize(
    ("device_type", "engine", "has_pairs", "settings", "tried"),
    [
        ("cuda", "vllm", True, [], True),
        ("cuda", "vllm", True, ["rollout.devices=2"], True),
        ("cuda", "vllm", False, [], False),
        ("cuda", "vllm", True, ["rollout.devices=1"], False),
        ("cuda", "vllm", True, ["rollout.tensor_parallel=1"], False),
        ("cuda", "transformers", True, [], False),
        ("cpu", "vllm", True, [], False),
    ],
)
def test_the_doctor_tries_tensor_parallel_where_vllm_has_two_gpus(
    monkeypatch, device_type, engine, has_pairs, settings, tried
):
    def run_without_all_reduce(overrides):
        if "rollout.tensor_parallel=2" in overrides:
            raise RunError("Could not find nvcc")
        return SimpleNamespace(device_type=device_type, engine=engine), has_pairs, "it trains"

    monkeypatch.setattr(trial, "_short_run", run_without_all_reduce)
    monkeypatch.setattr(selection.ENGINES["sglang"], "version", lambda: None)
    monkeypatch.setattr(trial, "TRAINERS", {})
    if tried:
        with pytest.raises(RunError, match="tensor_parallel=2 does not: Could not find nvcc"):
            trial.trial(settings)
    else:
        assert trial.trial(settings) == "it trains"


@pytest.mark.parametrize(
    ("version", "settings", "tried"),
    [("1", [], True), (None, [], False), ("1", ["rollout.engine=vllm"], False)],
)
def test_the_doctor_tries_sglang_beside_vllm(monkeypatch, version, settings, tried):
    runs, choices = [], SimpleNamespace(device_type="cpu", engine="vllm")
    monkeypatch.setattr(trial, "_short_run", lambda x: runs.append(x) or (choices, False, "ok"))
    monkeypatch.setattr(selection.ENGINES["sglang"], "version", lambda: version)
    monkeypatch.setattr(trial, "TRAINERS", {})
    assert trial.trial(settings) == "ok" + "; rollout.engine=sglang works too" * tried
    assert runs == [settings] + [["rollout.engine=sglang"]] * tried


def test_running_out_of_memory_carries_the_role_to_the_driver():
    cause = RuntimeError("CUDA Error: out of memory at cumem_allocator.cpp")
    error = error_for_driver(cause, "generator rank 1")
    assert pickle.loads(pickle.dumps(error)).role == "generator"


def test_a_library_that_compiles_cuda_is_told_that_nvcc_is_missing(bare, monkeypatch):
    monkeypatch.setenv("CC", "cc")
    compiling.check_compiler("vLLM")
    with pytest.raises(RunError, match="SGLang on a GPU needs nvcc"):
        compiling.check_compiler("SGLang", needs_nvcc=True)
    (bare / "cuda/bin/nvcc").touch(0o755)
    compiling.check_compiler("SGLang", needs_nvcc=True)
