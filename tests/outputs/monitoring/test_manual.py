"""The pages and the diagnoses name only what exists."""

import dataclasses
import inspect
import re

import pytest

from hybridrl import Recipe
from hybridrl.core.config.loading import all_keys
from hybridrl.outputs.monitoring.diagnoses import CHECKS
from tests.runs import ROOT

MIGRATING = (ROOT / "docs/migrating.md").read_text()
ROWS = [line.split("|")[1:-1] for line in MIGRATING.splitlines() if line.count("|") == 6]


def read(path):
    return (ROOT / path).read_text()


def test_every_setting_that_is_advised_exists():
    texts = [read(f"hybridrl/outputs/monitoring/{x}diagnoses.py") for x in ("", "loss_")]
    texts += [row[0] for row in ROWS]
    texts += [read("docs/monitoring.md"), read("docs/troubleshooting.md")]
    sections = "|".join(Recipe.model_fields)
    named = set(
        re.findall(
            rf"(?<![\w./])(?:{sections})\.(?!md|safetensors)[a-z_][a-z_0-9]*", " ".join(texts)
        )
    )
    assert len(named) > 50 and named <= set(all_keys(Recipe))


def test_the_settings_that_match_other_defaults_are_accepted():
    lines = re.findall(r"\| `(\S+=\S+ [^`]+)`", MIGRATING)
    assert len({Recipe.load(line.split()).algorithm for line in lines}) == 4


def test_the_messages_that_are_explained_are_real():
    source = "".join(path.read_text() for path in (ROOT / "hybridrl").rglob("*.py"))
    page = read("docs/troubleshooting.md")
    stops = page.partition("## The run stops")[2].partition("##")[0]
    messages = re.findall(r"^\| `([^`\d]+)", stops, re.MULTILINE)
    assert messages and [each for each in messages if each not in source] == []
    assert all(title in page for title in CHECKS)


@pytest.mark.slow
def test_the_names_given_for_trl_are_its_own(trl):
    known = {field.name for field in dataclasses.fields(trl.GRPOConfig)}
    known |= set(inspect.signature(trl.GRPOTrainer.__init__).parameters)
    assert {name for row in ROWS for name in re.findall(r"`(\w+)`", row[2])} <= known
