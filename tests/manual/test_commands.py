"""Every command in a fenced block is run as printed, or is in NOT_RUN with the reason."""

import argparse
import json
import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

import hybridrl
from hybridrl import Recipe
from hybridrl.cli import main
from hybridrl.driver import sweep
from tests.manual.pages import CAPITALS, blocks, each_block
from tests.manual.shell import QUICK, SMALL, output_of, run_script
from tests.runs import PROJECT, ROOT, metrics, weights

SHELLS = "sh", "bash"


def runs():
    return [file.parent for file in Path().glob("runs/*/metrics.jsonl")]


def trains(words):
    """One step, of a new run or of the one that it resumes."""
    before = {run: metrics(run) for run in runs()}
    earlier = next((before[run] for run in before if f"run.dir={run}" in words), [])
    branched_at = 2 * ("run.start_from=runs/mine" in words)
    output_of(*words, *SMALL, f"train.steps={branched_at + len(earlier) + 1}")
    (run,) = [run for run in runs() if metrics(run) != before.get(run)]
    *kept, line = metrics(run)
    assert kept == earlier and line["tokens/sampled"] > 0
    assert weights(run / "model") and (run / "report.html").exists()


def evaluates(words):
    lines = output_of(*words, *SMALL).splitlines()
    assert lines
    for found in map(json.loads, lines):
        assert [value for key, value in found.items() if key.endswith("/prompts")] == [3]
        assert list(Path(found["responses"]).glob("*.jsonl"))


def exports(words):
    folder = Path(output_of(*words).strip())
    name = "adapter_model" if "--adapter" in words else "model"
    assert (folder / f"{name}.safetensors").exists()
    assert "--output" not in words or folder.name == words[words.index("--output") + 1]


def plans(words):
    printed = output_of(*words)
    assert json.loads(printed)["fits"] if "--json" in words else "policy backward" in printed


def shows_rows(words):
    if "--check" in words:
        assert output_of(*words, "scoring.processes=1") == ""  # No row is at fault.
        return
    rows = map(json.loads, output_of(*words).splitlines())
    if "algorithm.name=sft" in words:
        ends = [row["completion"]["branches"][0]["text"][-1] for row in rows]
        assert len(ends) == 3 and all(end["trained"].endswith("</s>") for end in ends)
        return
    found = [(row["prompt"][-1]["content"], row["answer"]) for row in rows]
    assert found == CAPITALS


def scores(words):
    rows = map(json.loads, output_of(*words, "scoring.processes=1").splitlines())
    assert [(row["status"], row["correct"]) for row in rows] == [("ok", 1)] * 3


def reports(words):
    page = Path(output_of(*words).strip())
    assert page.name == ("report.html" if len(words) == 3 else "comparison.html")
    assert "reward/mean" in page.read_text()


def sweeps(words):
    """Two points train, in this process. tests/driver/test_sweep.py has whole sweeps."""

    def train_two(points, *_):
        for point, _ in points[:2]:
            hybridrl.train(point.recipe)
        return []

    with mock.patch.object(sweep, "_train", train_two):
        assert "The best is train.lr=" in output_of(*words, *SMALL)


def ranks(words):
    printed = output_of(*words)
    assert json.loads(printed)["ranking"] if "--json" in words else "Ranked by" in printed


def finds_the_machine_sound(words):
    assert {line.split()[0] for line in output_of(*words, *QUICK).splitlines()} == {"ok"}


def sets_variables(words):
    os.environ.update(word.split("=", 1) for word in words[1:])


RUN = {
    "hybridrl train": trains,
    "hybridrl eval": evaluates,
    "hybridrl export": exports,
    "hybridrl plan": plans,
    "hybridrl data": shows_rows,
    "hybridrl score": scores,
    "hybridrl report": reports,
    "hybridrl sweep": sweeps,
    "hybridrl compare": ranks,
    "hybridrl doctor": finds_the_machine_sound,
    "export ": sets_variables,
}


def parses(words):
    """A subcommand's arguments, without going on."""
    parse = argparse.ArgumentParser.parse_intermixed_args

    def parse_and_stop(parser, argv):
        parse(parser, argv)
        raise SystemExit("parsed")

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_intermixed_args", parse_and_stop),
        pytest.raises(SystemExit, match="parsed"),
    ):
        main(words[1:])
    Recipe.load([word for word in words if "=" in word and not word.startswith("-")])


def script_parses(words):
    def parse_and_stop(parser):
        assert not parser.parse_known_args()[1]
        raise SystemExit("parsed")

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop):
        assert run_script(*words[1:]) == "parsed"


def exists(words):
    assert (ROOT / words[1]).is_file()


def is_executable(words):
    assert os.access(ROOT / words[0], os.X_OK)
    Recipe.load([word for word in words if "=" in word])


def checks_gpus(words):
    with mock.patch.object(sys, "path", [str(ROOT / "scripts"), *sys.path]):
        from gpu_checking.command import parser
    assert os.access(ROOT / words[0], os.X_OK) and parser().parse_args(words[1:])


def selects_tests(words):
    paths = [ROOT / word for word in words if word.startswith("tests/")] or [ROOT / "tests"]
    assert all(path.exists() for path in paths)
    if "-k" in words:
        files = [file for path in paths for file in (path, *path.rglob("*.py")) if file.is_file()]
        name = rf"def test_\w*{words[words.index('-k') + 1]}"
        assert any(re.search(name, file.read_text()) for file in files)


def names_extras(words):
    for extras in re.findall(r"\[(.*?)\]", " ".join(words)):
        assert set(extras.split(",")) <= set(PROJECT["optional-dependencies"])


def fits_the_image(words):
    if "-f" in words:
        assert (ROOT / words[words.index("-f") + 1]).is_file()
    if "hybridrl" in words:
        parses(words[words.index("hybridrl") :])


INSTALLS = "It installs packages."
NOT_RUN = {
    "scripts/setup": (f"{INSTALLS} tests/package/test_setup.py has stand-ins.", is_executable),
    "scripts/example": ("It calls scripts/setup. test_examples.py runs the rest.", is_executable),
    "scripts/test": ("It is these tests.", selects_tests),
    "scripts/gpu_check": (
        "It takes minutes. tests/package/test_gpu_check.py runs it.",
        checks_gpus,
    ),
    ".ci/run": ("It is these tests.", is_executable),
    "source .venv/bin/activate": ("It changes the shell.", None),
    "sudo apt-get install": (INSTALLS, None),
    "pip ": (f"{INSTALLS} tests/package/test_install.py does so offline.", names_extras),
    ".venv/bin/pip install pre-commit": (INSTALLS, None),
    ".venv/bin/pre-commit install": ("It changes the checkout's hooks.", None),
    "python scripts/install_vllm_cpu.py": (INSTALLS, exists),
    "python -m flashinfer download-kernels": (INSTALLS, None),
    **dict.fromkeys(("debootstrap ", "buildah "), ("It builds an image, as root.", None)),
    "docker ": ("It needs Docker.", fits_the_image),
    "hybridrl launch": ("It forms a cluster, as tests/cluster/launch does.", parses),
    "python scripts/benchmark": ("It takes minutes, on an idle machine.", script_parses),
    "python scripts/compare_commits.py": ("It trains at two commits.", exists),
    "python scripts/recipe_": ("It rewrites tracked files, which other tests compare.", exists),
}


def entry_for(words):
    """The start of the command that RUN or NOT_RUN knows, after any VARIABLE=value."""
    while match := re.fullmatch(r"([A-Z_]+)=(.*)", words[0]):
        if match[1] == "HYBRIDRL_EXTRAS":
            names_extras([f"[{match[2]}]"])
        words = words[1:]
    known = [start for start in RUN | NOT_RUN if " ".join(words).startswith(start)]
    assert known, f"Add `{' '.join(words)}` to RUN, or to NOT_RUN with the reason."
    return known[0], words


@each_block(*SHELLS)
def test_a_block_of_commands_works_as_printed(block, folder, request):
    for name in re.findall(r"(?:(?<= )|(?<=start_from=))runs/(?:mine|other)\b", block.text):
        finished = request.getfixturevalue("finished_run")
        ignored = shutil.ignore_patterns("report.html")
        shutil.copytree(finished, folder / name, ignore=ignored, dirs_exist_ok=True)
    (folder / "bucket").mkdir()
    assert block.commands()
    unchecked = []
    with mock.patch.dict(os.environ):
        for printed in block.commands():
            start, words = entry_for([x.replace("s3://", f"file://{folder}/") for x in printed])
            if check := RUN.get(start) or NOT_RUN[start][1]:
                check(words)
            else:
                unchecked.append(NOT_RUN[start][0])
    if len(unchecked) == len(block.commands()):
        pytest.skip(f"The block is not run. {unchecked[0]}")


def test_no_command_is_excused_that_the_manual_lacks():
    used = {entry_for(words)[0] for block in blocks(*SHELLS) for words in block.commands()}
    assert set(NOT_RUN) <= used


def test_no_command_hides_in_a_block_of_another_kind():
    starts = r"^(\$ |hybridrl |python |scripts/|pip |docker |pytest )"
    hiding = blocks("", "text", "console", "shell")
    assert [x for x in hiding if re.search(starts, x.text, re.MULTILINE)] == []
