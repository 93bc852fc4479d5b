"""Gathering the packages that a bare GPU host lacks into one archive, and unpacking it there."""

import hashlib
import json
import shutil
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from gpu_checking import ROOT, Refusal, bare_host, hopper
from gpu_checking.packages import name_of, pip, requirements_in

LIMIT_BYTES = 56 * 2**20
CONSTRAINTS = ROOT / "docker/constraints.txt"
_ARCHIVE, _CONTENTS = "packages.tar.xz", "contents.json"
# The host has the last three too, in releases that are too old or not known.
_PACKED = ("ray", "pydantic", "transformers", "peft", "typing-extensions")
_UNUSED_OF_RAY = ("bin", "ray/jars", "ray/dashboard/client", "ray/rllib", "ray/serve", "ray/llm")
_UNUSED = (*_UNUSED_OF_RAY, *hopper.UNUSED)
# pip takes a platform's tag literally, so each glibc up to the host's must be named.
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 32)))


class Contents(NamedTuple):
    python: str
    releases: dict[str, str]
    sha256: str


def pack(folder: Path, python_version: str, vllm: bool = False) -> None:
    """Write the archive for an x86-64 Linux host, and a list of its contents, into `folder`."""
    print(f"Packing for Python {python_version}. It takes about a minute.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        (_install_vllm if vllm else _install)(site, python_version)
        size = write_archive(site, folder, python_version)
    print(f"Packed {size / 2**20:.1f} MiB into {folder}.")


def write_archive(site: Path, folder: Path, python_version: str) -> int:
    """Compress installed packages into `folder`, unless they exceed the limit. Return the size."""
    archive = site.with_name(_ARCHIVE)
    with tarfile.open(archive, "w:xz", preset=3) as tar:
        tar.add(site, ".", filter=lambda each: None if each.name[2:] in _UNUSED else each)
    releases = {name: each.version for name, each in sorted(_installed(site).items())}
    listing = json.dumps(Contents(python_version, releases, _digest(archive))._asdict(), indent=1)
    size = archive.stat().st_size + len(listing)
    if size > LIMIT_BYTES:
        raise Refusal(
            f"The pack would take {size / 2**20:.1f} MiB, and the limit is "
            f"{LIMIT_BYTES / 2**20:.0f}. Name more unused folders in {__file__}."
        )
    shutil.move(archive, folder / _ARCHIVE)
    (folder / _CONTENTS).write_text(listing)
    return size


def contents_of(folder: Path) -> Contents:
    """Read what `folder` holds. Refuse a pack that is damaged, or has other releases than ours."""
    mend = f"Run: scripts/gpu_check pack {folder}"
    try:
        contents = Contents(**json.loads((folder / _CONTENTS).read_text()))
        whole = _digest(folder / _ARCHIVE) == contents.sha256
    except (OSError, ValueError, TypeError):
        raise Refusal(f"{folder} holds no pack. {mend}") from None
    if not whole:
        raise Refusal(f"{folder / _ARCHIVE} is damaged. Copy it again.")
    pins = requirements_in(CONSTRAINTS)
    for name, release in contents.releases.items():
        if name in pins and pins[name].partition("==")[2] != release:
            raise Refusal(f"{folder} has {name} {release}, and the checkout {pins[name]}. {mend}")
    return contents


def unpack(folder: Path, cache: Path) -> Path:
    """Return a folder for PYTHONPATH with the pack's packages and the checkout's metadata."""
    python, releases, _ = contents_of(folder)  # Two packs of the same releases share a folder.
    key = hashlib.sha256(repr((python, releases, _UNUSED)).encode()).hexdigest()
    site = cache / f"site-{key[:12]}"
    if not site.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            with tarfile.open(folder / _ARCHIVE) as tar:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
                tar.extractall(Path(scratch, "site"))
            Path(scratch, "site").rename(site)
    project = _project()
    fields = ["Metadata-Version: 2.1", "Name: hybridrl", f"Version: {project['version']}"]
    fields += [f"Requires-Dist: {each}" for each in project["dependencies"]]
    (site / "hybridrl.dist-info").mkdir(exist_ok=True)
    (site / "hybridrl.dist-info/METADATA").write_text("\n".join(fields) + "\n")
    return site


def _install(site: Path, python_version: str) -> None:
    """Install the packed packages, then whatever they need that the host lacks, and so on."""
    wanted, settled = list(_PACKED), set(requirements_in(bare_host.PACKAGES))
    while wanted:
        _install_alone(wanted, site, python_version)
        settled |= set(map(name_of, wanted))
        needs = [need for each in _installed(site).values() for need in each.requires or ()]
        wanted = [need for need in needs if "extra ==" not in need and name_of(need) not in settled]


def _install_vllm(site: Path, python_version: str) -> None:
    _install_alone(_project()["optional-dependencies"]["vllm"][:1], site, python_version)
    needs = _installed(site)["vllm"].requires or ()
    pins = {name_of(need): need for need in needs if "extra ==" not in need}
    _install_alone([pins.get(name, name) for name in hopper.IMPORTED], site, python_version)
    for library in site.glob("vllm/**/*.so"):
        hopper.blank_other_kernels(library)


def _install_alone(packages: Sequence[str], site: Path, python_version: str) -> None:
    options = ["--no-deps", "--no-compile", "--only-binary=:all:", f"--target={site}"]
    options += [f"--python-version={python_version}", f"--constraint={CONSTRAINTS}"]
    options += [f"--platform={each}" for each in _PLATFORMS]
    pip(sys.executable, "install", *options, *packages)


def _project() -> dict[str, Any]:
    return dict(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"])


def _installed(site: Path) -> dict[str, metadata.Distribution]:
    found = map(metadata.Distribution.at, site.glob("*.dist-info"))
    return {name_of(each.name): each for each in found}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
