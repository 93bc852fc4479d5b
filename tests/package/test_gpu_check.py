"""scripts/gpu_check. The quick tests give its runner stages of their own."""

import json
import os
import signal
import struct
import subprocess
import sys
import time
from importlib import metadata
from unittest import mock

import psutil
import pytest

from tests.runs import ROOT, wait_until

with mock.patch.object(sys, "path", [str(ROOT / "scripts"), *sys.path]):
    from gpu_checking import Refusal, command, hopper, pack
    from gpu_checking.environment import Environment
    from gpu_checking.results import Results
    from gpu_checking.runner import run_stages
    from gpu_checking.stages import STAGES, Stage

SCRIPT = ROOT / "scripts/gpu_check"
HERE = Environment(sys.executable, rehearsal=True)
CONFTEST = """
def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true")
    parser.addoption("--rehearse", action="store_true")
"""
HEAD = """
import json, os, pathlib, signal, subprocess, sys, time, pytest
pytestmark = pytest.mark.gpu
HERE = pathlib.Path(__file__).parent
"""
PASSES = "def test_it(record_property): record_property('speed', 3.5)"
HANGS = """
def test_it():
    stubborn = lambda: signal.signal(signal.SIGABRT, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True, preexec_fn=stubborn)
    (HERE / "pids").write_text(f"{os.getpid()} {child.pid}")
    wait_for_ever()

def wait_for_ever():
    time.sleep(600)
"""


@pytest.fixture
def stage(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)

    def make(name, code, deadline_s=120, **needs):
        (tmp_path / f"test_{name}.py").write_text(HEAD + code)
        return Stage(name, str(tmp_path / f"test_{name}.py"), deadline_s, **needs)

    return make


def stored(folder):
    assert [path.name for path in folder.iterdir()] == ["gpu_check.json"]
    return json.loads((folder / "gpu_check.json").read_text())["stages"]


def run(folder, *stages, limit_s=600, environment=HERE):
    passed = run_stages(stages, [environment], Results(folder / "out"), limit_s)
    return passed, stored(folder / "out")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_deadline_ends_every_process_of_a_stage_and_says_where_it_was(stage, tmp_path):
    def clock():
        """Jump past the deadline once the stage hangs, however busy the machine is."""
        return now() + 200 * (tmp_path / "pids").exists()

    now, start = time.monotonic, time.monotonic()
    with mock.patch("time.monotonic", clock):
        passed, found = run(tmp_path, stage("hangs", HANGS), stage("next", PASSES))
    assert now() - start < 100
    assert not passed and [each["status"] for each in found.values()] == ["failed", "passed"]
    assert "in test_it, at its deadline of 120 s" in found["hangs"]["reason"]
    assert any("in wait_for_ever" in line for line in found["hangs"]["logs"]["pytest"])
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) == 2 and not any(map(is_alive, pids))


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, "failed"), (signal.SIGKILL, "running")]
)
def test_a_stage_ends_with_its_runner(number, status, stage, tmp_path):
    waits = stage("waits", "(HERE / 'pid').write_text(str(os.getpid())); time.sleep(600)")
    code = f"""
from gpu_checking import command, stages
command.STAGES = [stages.{waits!r}]
command._environments = lambda _: [command.Environment({sys.executable!r}, True)]
command.main(["run", "--results={tmp_path / "out"}"])
"""
    variables = HERE.variables() | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], env=variables) as runner:
        file = tmp_path / "pid"
        pid = int(wait_until(lambda: file.exists() and file.read_text(), timeout_s=120))
        runner.send_signal(number)
    wait_until(lambda: not is_alive(pid), timeout_s=60)
    assert stored(tmp_path / "out")["waits"]["status"] == status


def test_a_failure_is_kept_with_its_logs_and_does_not_stop_the_next(stage, tmp_path):
    fails = """
def test_it(tmp_path):
    (tmp_path / "policy-0.log").write_text("what the worker said")
    assert 1 + 1 == 3
"""
    passed, found = run(
        tmp_path,
        stage("fails", fails),
        stage("dies", f"{PASSES}\ndef test_dies(): os._exit(0)"),
        stage("broken", "import not_there"),
        stage("next", PASSES),
    )
    assert not passed
    assert [each["status"] for each in found.values()] == ["failed"] * 3 + ["passed"]
    assert "assert (1 + 1) == 3" in found["fails"]["tests"]["test_it"]["message"]
    assert ["what the worker said"] in found["fails"]["logs"].values()
    assert "in test_dies" in found["dies"]["reason"]
    ((name, broken),) = found["broken"]["tests"].items()
    assert name.endswith("test_broken.py") and "not_there" in broken["message"]


def test_results_are_written_while_a_stage_runs(stage, tmp_path):
    looks = """
def test_looks():
    while True:
        own = json.loads((HERE / "out/gpu_check.json").read_text())["stages"]["looks"]
        if "test_looks" in own["tests"]:
            break
    assert own["status"] == "running" and own["tests"]["test_it"]["figures"] == {"speed": 3.5}
"""
    assert run(tmp_path, stage("looks", PASSES + looks, deadline_s=30))[0]


def test_a_stage_runs_alone_and_the_results_of_others_stay(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "STAGES", [stage("a", "1 / 0"), stage("b", PASSES)])
    monkeypatch.setattr(command, "_environments", lambda _: [HERE])
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    words = ["run", f"--results={tmp_path / 'out'}", "--stage"]
    assert command.main([*words, "a"]) == 1
    first = stored(tmp_path / "out")
    assert command.main([*words, "b"]) == 0
    assert list(first) == ["a"]
    assert stored(tmp_path / "out") == {**first, "b": mock.ANY}


def test_a_stage_that_checks_nothing_is_skipped_and_never_passed(stage, tmp_path):
    passed, found = run(
        tmp_path,
        stage("package", PASSES, packages=("not_there",)),
        stage("tests", "def test_it(): pytest.skip('needs a hub')"),
        stage("file", "pytest.skip('needs a card', allow_module_level=True)"),
    )
    assert not passed and {each["status"] for each in found.values()} == {"skipped"}
    reasons = [each["reason"] for each in found.values()]
    assert "needs not_there" in reasons[0] and reasons[1:] == ["needs a hub", "needs a card"]


@pytest.mark.parametrize(("gpus", "reason"), [([], "--cpu"), (["H100"], "needs 2 GPUs")])
def test_a_stage_is_skipped_without_its_gpus(gpus, reason, stage, tmp_path):
    real = Environment(sys.executable, rehearsal=False)
    vars(real)["facts"] = HERE.facts | {"gpus": gpus}
    _, found = run(tmp_path, stage("two", PASSES, gpus=2), environment=real)
    assert found["two"]["status"] == "skipped" and reason in found["two"]["reason"]


def test_a_stage_is_skipped_only_for_a_package_that_is_absent():
    for each in STAGES:
        if all(any(metadata.distributions(name=name)) for name in each.packages):
            assert HERE.lack(each) is None, each.name


def test_a_stage_of_another_back_end_names_its_extra():
    bare = Environment(sys.executable, rehearsal=True)
    vars(bare)["facts"] = {"releases": {}, "gpus": []}
    for each in (each for each in STAGES if each.name in ("sglang", "megatron")):
        assert bare.lack(each).endswith(f"scripts/setup with HYBRIDRL_EXTRAS=dev,{each.name}.")


def test_the_limit_for_all_stages_cuts_one_short_and_leaves_the_rest(stage, tmp_path):
    assert HERE.facts
    passed, found = run(tmp_path, stage("long", "time.sleep(600)"), stage("b", PASSES), limit_s=1)
    assert not passed and [each["status"] for each in found.values()] == ["not run", "not run"]
    assert "--stage long" in found["long"]["reason"] and found["long"]["seconds"] < 60


def test_each_stage_is_short_and_together_they_hold_every_file_of_gpu_tests():
    assert max(each.deadline_s for each in STAGES) < 8 * 60
    assert command.parser().parse_args(["run"]).minutes == 20
    files = {ROOT / each.tests.partition("::")[0] for each in STAGES}
    assert files == {
        *ROOT.glob("tests/gpu/test_*.py"),
        *(ROOT / f"tests/backends/fsdp/test_{name}.py" for name in ("layouts", "lora")),
        ROOT / "tests/backends/megatron/test_layouts.py",
    }


@pytest.fixture
def site(tmp_path):
    """Stand in for installed packages, with a part of Ray that a pack leaves out."""
    pinned = pack.requirements_in(pack.CONSTRAINTS)["ray"].partition("==")[2]
    files = {
        "ray-0.dist-info/METADATA": f"Name: ray\nVersion: {pinned}\n".encode(),
        "ray/raylet": os.urandom(20_000),
        "ray/jars/ray.jar": b"unused",
    }
    for name, data in files.items():
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    (tmp_path / "site/ray/raylet").chmod(0o755)
    (tmp_path / "pack").mkdir()
    return tmp_path / "site"


def test_a_pack_unpacks_with_its_programs_and_the_checkouts_metadata(site, tmp_path):
    pack.write_archive(site, tmp_path / "pack", "3.12")
    unpacked = pack.unpack(tmp_path / "pack", tmp_path / "cache")
    assert os.access(unpacked / "ray/raylet", os.X_OK) and not (unpacked / "ray/jars").exists()
    variables = Environment(sys.executable, True, (unpacked,)).variables()
    code = "import hybridrl; print(hybridrl.__file__)"
    found = subprocess.check_output([sys.executable, "-S", "-c", code], env=variables, cwd=tmp_path)
    assert found.decode().strip() == str(ROOT / "hybridrl/__init__.py")
    (own,) = pack.metadata.distributions(name="hybridrl", path=[str(unpacked)])
    assert own.version and any(each.startswith("torch") for each in own.requires)


def test_a_library_keeps_only_hoppers_machine_code(tmp_path):
    def library(ampere, hopper_ptx):
        entries = b"".join(
            struct.pack("<H2xIQ12xI32x", kind, 64, len(code), architecture) + code
            for kind, architecture, code in [(2, 80, ampere), (2, 90, b"kept"), (1, 90, hopper_ptx)]
        )
        binary = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries
        return b"host code".join([b"", binary, binary, b""])

    (file := tmp_path / "kernels.so").write_bytes(library(b"ampere", b"text"))
    hopper.blank_other_kernels(file)
    assert file.read_bytes() == library(bytes(6), bytes(4))


def test_a_pack_over_the_limit_is_refused(site, tmp_path, monkeypatch):
    monkeypatch.setattr(pack, "LIMIT_BYTES", 20_000)
    with pytest.raises(Refusal, match="limit"):
        pack.write_archive(site, tmp_path / "pack", "3.12")
    assert not list((tmp_path / "pack").iterdir())


def test_a_pack_that_is_stale_or_damaged_is_refused(site, tmp_path, monkeypatch):
    pack.write_archive(site, tmp_path / "pack", "3.12")
    (tmp_path / "pins").write_text("ray==1.0\n")
    monkeypatch.setattr(pack, "CONSTRAINTS", tmp_path / "pins")
    with pytest.raises(Refusal, match=r"ray==1.0. Run: scripts/gpu_check pack"):
        pack.contents_of(tmp_path / "pack")
    os.truncate(tmp_path / "pack/packages.tar.xz", 100)
    with pytest.raises(Refusal, match="damaged"):
        pack.contents_of(tmp_path / "pack")


def test_the_script_needs_only_the_standard_library_and_names_the_mend(tmp_path):
    words = [sys.executable, "-S", SCRIPT, "run", tmp_path, f"--results={tmp_path}"]
    done = subprocess.run(words, capture_output=True, text=True)
    mend = f"gpu_check: {tmp_path} holds no pack. Run: scripts/gpu_check pack {tmp_path}\n"
    assert (done.returncode, done.stderr) == (2, mend)


@pytest.mark.slow
def test_the_rehearsal_passes_from_a_packed_folder(tmp_path):
    """It installs from the package index, and keeps 6 GB in build/gpu_check."""
    if not command.bare_host.find_python("3.12"):
        pytest.skip("needs Python 3.12")
    subprocess.run([SCRIPT, "pack", tmp_path / "pack"], check=True)
    assert sum(path.stat().st_size for path in (tmp_path / "pack").iterdir()) <= 56 * 2**20
    words = ["run", "--cpu", tmp_path / "pack", f"--results={tmp_path / 'out'}"]
    subprocess.run([SCRIPT, *words], check=True)
    found = stored(tmp_path / "out")
    for each in (
        each for each in STAGES if not {"vllm", "sglang", "megatron-core"} & {*each.packages}
    ):
        environment = found[each.name]["environment"]
        assert found[each.name]["status"] == "passed"
        assert environment["packed"] and environment["releases"]["torch"].startswith("2.11")
