"""What users may rely on. `python -m tests.package.test_public` adds what is new to public.txt."""

import argparse
import importlib
import tomllib
from pathlib import Path

import pytest

import hybridrl
from hybridrl import cli
from hybridrl.config.loading import all_keys
from tests.runs import ROOT

LIST = Path(__file__).with_name("public.txt")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def members(kind):
    """A recipe's are its keys, and most of a model worker's serve only its group."""
    if issubclass(kind, hybridrl.Recipe | hybridrl.ModelWorker):
        return set()
    return {name for name in (*vars(kind), *kind.__annotations__) if not name.startswith("_")}


def surface():
    found = {f"key {key}" for key in all_keys(hybridrl.Recipe)}
    found |= {f"extra {name}" for name in PROJECT["optional-dependencies"]}
    for name in hybridrl.__all__:
        found.add(f"name {name}")
        if isinstance(value := getattr(hybridrl, name), type):
            found |= {f"name {name}.{member}" for member in members(value)}
    for name in cli.COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"hybridrl.cli.{name}").add_arguments(parser)
        found.add(f"command {name}")
        found |= {f"command {name} {flag}" for flag in parser._option_string_actions}
    return found


def listed():
    return set(LIST.read_text().splitlines())


def test_nothing_public_has_disappeared():
    assert sorted(listed() - surface()) == [], "users' code and recipes need these"


def test_everything_public_is_listed():
    assert sorted(surface() - listed()) == [], "run: python -m tests.package.test_public"


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"hybridrl {PROJECT['version']}\n"


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(listed() | surface())))
