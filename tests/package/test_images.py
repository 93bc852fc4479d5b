"""What can be checked of the images and the workflows without building or running them."""

import re
import shutil
import subprocess

import pytest
from packaging.requirements import Requirement

from tests.package.test_public import PROJECT
from tests.runs import ROOT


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


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_images_extras_exist_and_allow_the_pinned_releases(device):
    text = (ROOT / f"docker/{device}.Dockerfile").read_text()
    extras = re.search(r"HYBRIDRL_EXTRAS=(\S+)", text)[1].split(",")
    optional = [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
    pins = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "docker/constraints.txt").read_text()))
    for wanted in map(Requirement, [*PROJECT["dependencies"], *optional]):
        assert wanted.name not in pins or pins[wanted.name] in wanted.specifier, wanted
