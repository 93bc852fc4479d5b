"""What can be checked of the images and the workflows without building or running them."""

import re
import shutil
import subprocess
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from hybridrl.backends.sglang.support import side_folder
from hybridrl.core.devices import check_driver
from hybridrl.core.errors import RunError
from tests.backends.engines.kinds import needs_sglang
from tests.runs import PROJECT, ROOT, needs_vllm

PINS, SGLANGS_PINS = (
    dict(re.findall(r"(\S+)==(\S+)", (ROOT / f"docker/{name}.txt").read_text()))
    for name in ("constraints", "constraints-sglang")
)


@pytest.mark.parametrize(
    ("linter", "pattern"),
    [("hadolint", "docker/*.Dockerfile"), ("actionlint", ".github/workflows/*.yml")],
)
def test_the_linter_finds_nothing(linter, pattern):
    if not shutil.which(linter):
        pytest.skip(f"needs {linter}")
    files = sorted(ROOT.glob(pattern))
    assert files
    done = subprocess.run([linter, *files], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("device", "engine"), [("cpu", ""), ("cuda", "vllm"), ("cuda", "sglang")])
def test_an_images_extras_exist_and_allow_the_pinned_releases(device, engine):
    pins = SGLANGS_PINS if engine == "sglang" else PINS
    text = (ROOT / f"docker/{device}.Dockerfile").read_text()
    extras = re.search(r"HYBRIDRL_EXTRAS=(\S+)", text)[1].replace("$ENGINE", engine).split(",")
    optional = [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
    for wanted in map(Requirement, [*PROJECT["dependencies"], *optional]):
        assert wanted.name not in pins or pins[wanted.name] in wanted.specifier, wanted


def test_this_environment_has_the_images_releases():
    installed = {name: Version(metadata.version(name)).public for name in PINS}
    assert installed == PINS, "run scripts/setup"


@needs_vllm
def test_the_pinned_pytorch_is_the_one_that_vllm_is_made_for():
    assert f"torch=={PINS['torch']}" in metadata.requires("vllm")


@needs_sglang
def test_sglangs_pins_are_the_usual_ones_except_where_it_needs_others():
    (installed,) = metadata.distributions(name="sglang", path=[str(side_folder())])
    assert f"sglang=={installed.version}" in PROJECT["optional-dependencies"]["sglang"]
    needs = {x.name: x.specifier for x in map(Requirement, installed.requires) if not x.marker}
    assert PINS.keys() == SGLANGS_PINS.keys()
    assert all(pin in needs[name] for name, pin in SGLANGS_PINS.items() if name in needs)
    ruled_out = {name for name, pin in PINS.items() if name in needs and pin not in needs[name]}
    differing = {name for name in PINS if PINS[name] != SGLANGS_PINS[name]}
    assert differing == ruled_out | {"huggingface-hub"}  # One of its requirements limits that.


def test_no_pytorch_after_the_engines_series_is_allowed():
    (wanted,) = [x for x in map(Requirement, PROJECT["dependencies"]) if x.name == "torch"]
    tested = max(Version(each["torch"]) for each in (PINS, SGLANGS_PINS))
    assert f"{tested.major}.{tested.minor + 1}.0" not in wanted.specifier


def test_the_error_and_the_manual_name_the_driver_that_cuda_13_needs(monkeypatch):
    assert "FROM nvidia/cuda:13." in (ROOT / "docker/cuda.Dockerfile").read_text()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RunError, match="driver 580 or later"):
        check_driver()
    assert "driver 580 or later" in (ROOT / "docs/install.md").read_text()


def test_flash_attn_is_installed_without_build_isolation_and_never_as_an_extra():
    """Its build imports PyTorch without declaring it, so an isolated build fails."""
    extras = [each for extra in PROJECT["optional-dependencies"].values() for each in extra]
    assert "flash-attn" not in {Requirement(x).name for x in [*PROJECT["dependencies"], *extras]}
    for name in ("docs/install.md", "docker/cuda.Dockerfile"):
        (command,) = re.findall(r"pip install .*flash-attn", (ROOT / name).read_text())
        assert "--no-build-isolation" in command


@pytest.mark.parametrize(("chosen", "calls"), [(None, 1), ("skip", 0)])
def test_the_cuda_image_asks_flashinfer_itself_for_its_kernels(chosen, calls, tmp_path):
    """`vllm download-kernels` would fail, since a build has no GPU."""
    text = (ROOT / "docker/cuda.Dockerfile").read_text().replace("\\\n", "")
    default, step = re.search(r"ARG FLASHINFER_KERNELS=(\w+)\nRUN (.*)", text).groups()
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to(shutil.which("echo"))
    variables = {"FLASHINFER_KERNELS": chosen or default}
    printed = subprocess.check_output(step, shell=True, cwd=tmp_path, env=variables, text=True)
    assert printed.splitlines() == ["-m flashinfer download-kernels"] * calls
