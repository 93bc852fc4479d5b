"""Installs that train outside the checkout. They link to the dependencies that are here already."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hybridrl.core.config.loading import to_yaml
from tests.runs import PROJECT, REWARDS, ROOT, metrics, needs_vllm, toy_recipe, weights

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def call(*command, cwd):
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(folder) for path in files}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel and a git URL, both of the working tree."""
    clone = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "hybridrl", clone / "hybridrl", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        call(*git, *arguments, cwd=clone)
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir=dist", ".", cwd=clone)
    return {"wheel": next(clone.glob("dist/*.whl")), "git": f"git+{clone.as_uri()}"}


def link(requirements, site):
    """Only what they need, so that an import which pyproject.toml leaves out fails."""
    seen, waiting = set(), [Requirement(text) for text in requirements]
    while waiting:
        wanted = waiting.pop()
        name, extras = canonicalize_name(wanted.name), ("", *wanted.extras)
        if (name, extras) in seen:
            continue
        seen.add((name, extras))
        if name == "hybridrl":  # An extra names another. A link would stand in for the install.
            waiting += (
                Requirement(x)
                for each in wanted.extras
                for x in PROJECT["optional-dependencies"][each]
            )
            continue
        for package in metadata.distributions(name=name):  # On a CPU, vLLM lacks its CUDA ones.
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).is_symlink():
                    (site / top).symlink_to(package.locate_file(top))
            for each in map(Requirement, package.requires or ()):
                if not each.marker or any(each.marker.evaluate({"extra": x}) for x in extras):
                    waiting.append(each)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=needs_vllm)])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_outside_the_checkout(source, engine, sources, tiny_model, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    extra = PROJECT["optional-dependencies"].get(engine, [])
    link([*PROJECT["dependencies"], *extra, "setuptools"], site)
    call(*PIP, "--python", home / "bin/python", "install", *OFFLINE, sources[source], cwd=tmp_path)
    assert files_in(site / "hybridrl") == files_in(ROOT / "hybridrl")
    assert list(site.glob("hybridrl-*.dist-info/licenses/LICENSE"))

    settings = {
        "rollout.engine": "auto",
        "reward": f"{shutil.copy(REWARDS, tmp_path)}:varied",
        "cluster.debug": source == "git",  # The wheel's runs show that Ray's workers find it.
    }
    (tmp_path / "toy.yaml").write_text(to_yaml(toy_recipe(tiny_model(), tmp_path, settings)))
    call(home / "bin/hybridrl", "train", "toy.yaml", cwd=tmp_path)
    run = tmp_path / "run"
    assert json.loads((run / "plan.json").read_text())["choices"]["engine"] == engine
    assert [line["step"] for line in metrics(run)] == [1, 2] and (run / "report.html").exists()
    initial, trained = weights(tiny_model()), weights(run / "model")
    assert not any(initial[name].equal(trained[name]) for name in initial)
    summary = call(home / "bin/hybridrl", "eval", "run", "data.eval=toy.jsonl", cwd=tmp_path)
    assert json.loads(summary)["eval/toy/prompts"] == 12
