"""Finds a row's tests, in the layouts of HumanEval, MBPP, open-instruct, verl, APPS and TACO."""

import reprlib
from collections.abc import Mapping
from typing import Any

from hybridrl.cells import parse_cell
from hybridrl.errors import InputError
from hybridrl.rewards.code.pairs import Pair, read_pairs
from hybridrl.rewards.code.unit_tests import UnitTests, read_unit_tests


def read_tests(tests: Any, setup: list[Any], entry_point: Any) -> list[Pair] | UnitTests:
    tests = _decoded(tests)
    if isinstance(tests, Mapping):
        entry_point = tests.get("entry_point") or entry_point
        if tests.get("inputs") is not None:
            function = _checked_name(tests.get("fn_name"))
            return read_pairs(_decoded(tests["inputs"]), _decoded(tests.get("outputs")), function)
        tests = tests.get("test") or tests.get("assert_case") or tests
    if isinstance(tests, list) and tests and all(isinstance(each, Mapping) for each in tests):
        inputs, outputs = ([each.get(key) for each in tests] for key in ("input", "output"))
        return read_pairs(inputs, outputs, _checked_name(tests[0].get("fn_name")))
    lines = [line for part in (*setup, tests) if part for line in _as_list(part)]
    if not tests or not all(isinstance(line, str) for line in lines):
        raise InputError(
            "code needs tests in the column test, tests, test_list or input_output, or as the "
            "answer: Python, a list of asserts, or inputs and outputs. "
            f"This row has {reprlib.repr(tests)}."
        )
    return read_unit_tests("\n".join(lines), _checked_name(entry_point))


def _checked_name(name: Any) -> str | None:
    if name and not (isinstance(name, str) and all(map(str.isidentifier, name.split("().", 1)))):
        raise InputError(f"code: {name!r} is not the name of a function.")
    return name or None


def _as_list(value: Any) -> list[Any]:
    value = _decoded(value)
    return value if isinstance(value, list) else [value]


def _decoded(value: Any) -> Any:
    """Only a list or a mapping, since other text is Python to be run."""
    is_structured = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return parse_cell(value) if is_structured else value
