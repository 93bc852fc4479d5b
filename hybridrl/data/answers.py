"""The reference answer of a row, as a verifier should receive it."""

import re
from decimal import Decimal
from typing import Any

_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n#]+)\Z")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")


def plain_answer(value: Any) -> Any:
    """Numbers become text, so that an answer is the same whichever format held it."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return value
    return format(Decimal(str(value)), "f").removesuffix(".0")


def final_answer(solution: str, last_box_wins: bool) -> str:
    """What follows GSM8K's `####`, or is in MATH's `\\boxed`; else the whole text."""
    if marked := _HASHES.search(solution):
        return marked[1].strip()
    starts = [box.end() for box in _BOX.finditer(solution)]
    if starts and (last_box_wins or len(starts) == 1):
        return _argument_at(solution, starts[-1]) or solution
    return solution


def _argument_at(text: str, start: int) -> str:
    if not text.startswith("{", start):
        # MATH has a few of the form `$\boxed 2$`.
        return text[start:].partition("$")[0].strip()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip()
    return ""
