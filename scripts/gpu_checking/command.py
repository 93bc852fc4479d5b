"""Check hybridrl on this machine's GPU, or rehearse that on a CPU."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from gpu_checking import ROOT, Refusal, bare_host, pack
from gpu_checking.environment import Environment
from gpu_checking.results import Results
from gpu_checking.runner import run_stages
from gpu_checking.stages import STAGES


def main(words: Sequence[str]) -> int:
    options = parser().parse_args(words)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    for number in (signal.SIGTERM, signal.SIGHUP):  # They too must end the stage's processes.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        if options.command == "pack":
            pack.pack(options.folder, options.python_version, options.vllm)
            return 0
        stages = [each for each in STAGES if not options.stage or each.name in options.stage]
        results = Results(options.results)
        passed = run_stages(stages, _environments(options), results, 60 * options.minutes)
    except (Refusal, OSError) as error:
        print(f"gpu_check: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0 if passed else 1


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("pack", help="gather what a bare GPU host lacks").add_argument
    add("folder", type=Path, metavar="DIR")
    add("--python-version", default=bare_host.PYTHON_VERSION, help="the host's (%(default)s)")
    add("--vllm", action="store_true", help="make a second pack: vLLM, for an H100 or H200")

    add = commands.add_parser("run", help="run the stages").add_argument
    names = [stage.name for stage in STAGES]
    add("folder", type=Path, metavar="DIR", nargs="?", help="a packed folder")
    add("--vllm", type=Path, metavar="DIR", help="a folder from pack --vllm, beside the first")
    add("--cpu", action="store_true", help="rehearse at a tiny size, on an imitated bare host")
    add(
        "--stage",
        action="append",
        choices=names,
        metavar="NAME",
        help=f"run only this stage; may be repeated ({', '.join(names)})",
    )
    add(
        "--results",
        type=Path,
        default=ROOT / "runs/gpu_check",
        metavar="DIR",
        help="where gpu_check.json goes (runs/gpu_check)",
    )
    add("--minutes", type=float, default=20, help="the limit for all stages (%(default)s)")
    add("--python", help="the interpreter that has PyTorch; with --cpu, any of the pack's version")
    add(
        "--cache",
        type=Path,
        default=ROOT / "build/gpu_check",
        metavar="DIR",
        help="where unpacked packages and a rehearsal's environment are kept (build/gpu_check)",
    )
    return parser


def _environments(options: argparse.Namespace) -> list[Environment]:
    """Return the packed environment, if there is one, and the ordinary one for what that lacks."""
    folder, cache, python = options.folder, options.cache.resolve(), options.python
    if python and "/" in python:  # Stages run in another folder. A venv's link must stay a link.
        python = str(Path(python).absolute())
    venv = ROOT / ".venv/bin/python"
    ordinary = str(venv) if venv.exists() else sys.executable
    if options.vllm and (options.cpu or not folder):
        raise Refusal("--vllm needs a GPU and the first pack too: run DIR --vllm DIR.")
    if not (folder or options.cpu):
        return [Environment(python or ordinary, rehearsal=False)]

    version = pack.contents_of(folder).python if folder else bare_host.PYTHON_VERSION
    python = python or bare_host.find_python(version) or sys.executable
    found = ".".join(Environment(python, rehearsal=True).facts["python"].split(".")[:2])
    if folder and found != version:
        raise Refusal(
            f"{folder} is packed for Python {version}, and {python} is {found}. Name a Python "
            f"{version} with --python, or pack with --python-version {found}."
        )
    if not folder:
        folder = cache / f"pack-{found}"
        try:
            pack.contents_of(folder)
        except Refusal:
            pack.pack(folder, found)
    if options.cpu:
        python = bare_host.imitate(python, cache / f"bare-{found}")
    compiled = cache / "compiled" if options.cpu else None  # On a GPU its time is a figure.
    sites = tuple(pack.unpack(each, cache) for each in (folder, options.vllm) if each)
    packed = Environment(python, options.cpu, sites, compiled)
    return [packed, Environment(ordinary, options.cpu, compiled=compiled)]
