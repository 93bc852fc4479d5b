"""The subcommands on several runs. They are written as those of `commands` are."""

import json
import re
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from hybridrl.cli.arguments import RECIPE, RECIPE_HELP, add_settings, split_settings
from hybridrl.core import run_files
from hybridrl.core.config.loading import parse_overrides
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import InputError, RunError

_JSON_HELP = "print the ranking as one JSON object"
_PIECE = re.compile(r"""(?:^|(?<=[,\[{ ]))(?:"(?:[^"\\]|\\.)*"|'[^']*')|.""", re.DOTALL)


def sweep(parser: ArgumentParser, argv: list[str]) -> None:
    """Train a run for each combination of values and each seed, and rank them."""
    add_settings(parser, f"{RECIPE_HELP}; run.dir is the sweep's folder", RECIPE)
    text = "a key and its values, such as train.lr=1e-6,3e-6; may be given for several keys"
    parser.add_argument("--vary", action="append", default=[], metavar="KEY=A,B", help=text)
    parser.add_argument("--seeds", metavar="N", help="how many seeds, or a list such as 0,7")
    text = "the most points at once (default: as many as the devices allow)"
    parser.add_argument("--jobs", type=int, metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help=_JSON_HELP)
    arguments = parser.parse_intermixed_args(argv)
    values: dict[str, list[Any]] = {}
    for key, _, listed in (each.partition("=") for each in arguments.vary):
        if not (key and listed):
            raise InputError("--vary takes a key and its values, as in train.lr=1e-6,3e-6.")
        words = (f"{key}={word}" for word in _split(listed))
        values.setdefault(key, []).extend(parse_overrides([x], Recipe)[key] for x in words)
    if arguments.seeds is not None and not re.fullmatch(r"\d{1,18}(,\d{1,18})*,?", arguments.seeds):
        raise InputError("--seeds takes how many, such as 3, or a list, such as 0,7.")
    seeds: Any = arguments.seeds and list(map(int, _split(arguments.seeds)))
    seeds = seeds[0] if seeds and "," not in arguments.seeds else seeds
    file, overrides = split_settings(arguments.settings)
    from hybridrl.driver.api import layer_of
    from hybridrl.driver.sweep import run_sweep

    layers = [layer_of(file or {}), overrides]
    found, failed = run_sweep(layers, values, seeds, arguments.jobs, {})
    print(json.dumps(found.to_json()) if arguments.json else found, flush=True)
    if failed:
        raise RunError(f"{failed} of the points failed. The same command tries them again.")


def compare(parser: ArgumentParser, argv: list[str]) -> None:
    """Rank runs, with means over seeds and an interval against the best."""
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR", help="a run, or a folder of runs")
    text = "default: checkpoint.best, the first evaluation set's figure, or the training reward"
    parser.add_argument("--metric", help=text)
    order = parser.add_mutually_exclusive_group()
    text = "lower is better, as it is by default for a loss or a time"
    order.add_argument("--lowest", action="store_const", const=True, help=text)
    text = "higher is better"
    order.add_argument("--highest", action="store_const", const=False, dest="lowest", help=text)
    text = "compare at this step, unfinished runs too (default: the end of each)"
    parser.add_argument("--step", type=int, help=text)
    parser.add_argument("--json", action="store_true", help=_JSON_HELP)
    arguments = parser.parse_intermixed_args(argv)
    from hybridrl.outputs.monitoring.comparison import compare

    options = {name: getattr(arguments, name) for name in ("metric", "lowest", "step")}
    found = compare(*_local(arguments.run_dirs), **options)
    print(json.dumps(found.to_json()) if arguments.json else found)


def report(parser: ArgumentParser, argv: list[str]) -> None:
    """Write a run's report.html, or a page that compares several runs."""
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR", help="a run, or a folder of runs")
    text = "default: report.html, or comparison.html, in the first RUN_DIR"
    parser.add_argument("--output", type=Path, help=text)
    arguments = parser.parse_intermixed_args(argv)
    folders = _local(arguments.run_dirs)
    from hybridrl.outputs.monitoring.comparison import compare
    from hybridrl.outputs.monitoring.run_labels import runs_in
    from hybridrl.outputs.report import write_report

    runs = [run for folder in folders for run in runs_in([folder])]
    beside = None if runs[0] == folders[0] else folders[0] / run_files.COMPARISON
    page = write_report(runs, arguments.output or beside)
    if runs[1:]:
        print(compare(*runs), file=sys.stderr)
    print(page)


def _local(run_dirs: list[str]) -> list[Path]:
    if any("://" in each for each in run_dirs):
        raise InputError(
            "RUN_DIR: a report is made from a local folder, not from a URL. Name the run's "
            "run.dir, or download the report.html that the run keeps at its URL."
        )
    return [Path(each).expanduser() for each in run_dirs]


def _split(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets. A last comma adds no value."""
    words, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            words.append("")
        else:
            words[-1] += piece
    return [word.strip() for word in words if word.strip()]
