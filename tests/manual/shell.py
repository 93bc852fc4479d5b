"""Runs a command of the manual in this process, since a new one would import PyTorch again."""

import contextlib
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

from hybridrl.cli import main

QUICK = ["cluster.debug=true", "cluster.devices=1", "rollout.engine=transformers"]
SMALL = [
    *QUICK,
    *("train.steps=1", "rollout.prompts_per_step=2", "rollout.max_new_tokens=8"),
    *("eval.max_new_tokens=1", "scoring.processes=1"),
]


def run_script(file, *arguments):
    """Its exit status."""
    path = [str(Path(file).resolve().parent), *sys.path]
    with mock.patch.multiple(sys, argv=[str(file), *arguments], path=path):
        try:
            runpy.run_path(str(file), run_name="__main__")
        except SystemExit as stop:
            return stop.code or 0
    return 0


def output_of(program, *words):
    """The standard output of `hybridrl ...` or `python FILE ...`, which must succeed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(words) if program == "hybridrl" else run_script(*words)
    assert status == 0, words
    return printed.getvalue()
