"""Input/output pairs: text for a whole program, or arguments and results for one function."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from hybridrl.errors import InputError
from hybridrl.rewards.code.unit_tests import UnitTests

TOLERANCE = 1e-6
DECIMAL = re.compile(r"[-+]?\d+\.\d+")

# The pairs come from JSON, which has no tuples and only text for keys. APPS wraps most results in
# a list of one.
CALL_TESTS = """
import json as _json, math as _math
def _same(got, want):
    if isinstance(want, float) and isinstance(got, int | float):
        return _math.isclose(got, want, rel_tol={tolerance}, abs_tol={tolerance})
    if isinstance(want, list):
        is_sequence = isinstance(got, list | tuple)
        return is_sequence and len(got) == len(want) and all(map(_same, got, want))
    if isinstance(want, dict) and isinstance(got, dict):
        got = {{str(key): value for key, value in got.items()}}
        return got.keys() == want.keys() and all(_same(got[key], want[key]) for key in want)
    return got == want
for _arguments, _accepted in _json.loads({cases!r}):
    _got = {function}(*_arguments)
    assert any(_same(_got, _want) for _want in _accepted)
"""


@dataclass(frozen=True)
class Pair:
    stdin: str
    stdout: str

    def accepts(self, printed: str) -> bool:
        """Lines and words must match. Spacing, and the far digits of a decimal, need not."""
        got, want = _words(printed), _words(self.stdout)
        return len(got) == len(want) and all(map(_same_word, got, want))


def read_pairs(inputs: Any, outputs: Any, function: str | None) -> list[Pair] | UnitTests:
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise InputError("code: the row's inputs and outputs must both be lists.")
    if not inputs or len(inputs) != len(outputs):
        raise InputError(
            f"code: the row has {len(inputs)} inputs and {len(outputs)} outputs. "
            "Give at least one input, and one output for each."
        )
    pairs = list(zip(inputs, outputs, strict=True))
    if not function:
        return [Pair(_text(given), _text(expected)) for given, expected in pairs]
    cases = json.dumps([_call_case(given, expected) for given, expected in pairs])
    source = CALL_TESTS.format(tolerance=TOLERANCE, cases=cases, function=function)
    return UnitTests(source, function, names=[], modules={})


def _call_case(given: Any, expected: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(given, list):
        is_wrapped = isinstance(expected, list) and len(expected) == 1
        return given, [expected, expected[0]] if is_wrapped else [expected]
    try:  # One JSON value on each line, as in LiveCodeBench.
        return [json.loads(line) for line in given.splitlines()], [json.loads(expected)]
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"code: with fn_name, an input is a list of arguments or lines of JSON, not {given!r}."
        ) from None


def _text(value: Any) -> str:
    if value is None:
        raise InputError("code: one of the row's inputs or outputs is missing.")
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)


def _words(text: str) -> list[str]:
    return re.findall(r"\S+|\n", text.strip())


def _same_word(got: str, want: str) -> bool:
    if got == want or not DECIMAL.fullmatch(want):
        return got == want
    try:
        return math.isclose(float(got), float(want), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    except ValueError:
        return False
