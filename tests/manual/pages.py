"""The manual's pages, and what they print in fenced blocks."""

import re
import shlex
from typing import NamedTuple

import pytest

from tests.runs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    page: str
    language: str
    text: str

    def commands(self):
        """The words of each, as a shell would split them."""
        lines = self.text.replace("\\\n", " ").splitlines()
        parts = (part for line in lines for part in line.split(" && "))
        return [words for part in parts if (words := shlex.split(part, comments=True))]


BLOCKS = [Block(page.name, *found) for page in PAGES for found in _FENCE.findall(page.read_text())]


def blocks(*languages, page=None):
    return [x for x in BLOCKS if x.language in languages and page in (None, x.page)]


def printed(language, page):
    return "\n".join(block.text for block in blocks(language, page=page))


CAPITALS = [tuple(line.split(",")) for line in printed("csv", "own-task.md").splitlines()[1:]]


def each_block(*languages, but=None):
    found = [block for block in blocks(*languages) if block.page != but]
    return pytest.mark.parametrize("block", found, ids=lambda block: block.page)


def prose(page):
    return _FENCE.sub("", page.read_text())
