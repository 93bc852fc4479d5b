"""A row's tests, read into what the judge needs to run them."""

import ast
import builtins
import sys
from dataclasses import dataclass

from hybridrl.errors import InputError

RUN_TEST_CASE = """
import unittest
assert unittest.defaultTestLoader.loadTestsFromTestCase({name}).run(
    unittest.TestResult()
).wasSuccessful()"""


@dataclass(frozen=True)
class UnitTests:
    source: str
    """Runs every test when executed."""
    entry_point: str | None
    names: list[str]
    """What the tests use and do not define."""
    modules: dict[str, str]
    """Modules that the tests use, under these names, and leave to the solution to import."""

    @property
    def expected_definitions(self) -> list[str]:
        if self.entry_point:
            return self.entry_point.split("().")
        return [name for name in self.names if not hasattr(builtins, name)] or self.names


def read_unit_tests(source: str, entry_point: str | None) -> UnitTests:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"code: the row's tests are not valid Python: {error}.") from None
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    calls: dict[ast.AST, str] = {
        node: _call_of(node, entry_point)
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        and node.name not in used
    }
    if not any(_can_fail(node) for node in tree.body if calls.get(node) != ""):
        raise InputError("code: the row's tests run no assertion, so any response would pass.")
    names = used - {name for node in nodes for name in _bound_by(node)}
    names |= {name for node in nodes for name in _imported_from_solution(node)}
    dotted = {
        node.value.id
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    }
    modules = {name: name for name in names & dotted & sys.stdlib_module_names}
    modules |= dict.fromkeys(names & dotted & {"np", "numpy"}, "numpy")
    source = "\n".join([source, *calls.values()])
    return UnitTests(source, entry_point, sorted(names - modules.keys()), modules)


def _can_fail(statement: ast.AST) -> bool:
    return any(
        isinstance(node, ast.Assert | ast.Raise)
        or (isinstance(node, ast.Attribute) and node.attr.startswith(("assert", "raises", "fail")))
        for node in ast.walk(statement)
    )


def _imported_from_solution(node: ast.AST) -> list[str]:
    match node:
        case ast.ImportFrom("solution", aliases):
            return [alias.name for alias in aliases]
        case ast.Import(aliases):
            return [alias.name for alias in aliases if alias.name == "solution"]
    return []


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name):
            return [name]
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return [name]
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name.partition(".")[0] for alias in aliases]
    return []


def _call_of(
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, entry_point: str | None
) -> str:
    """The code that runs a test which is defined and never called. Left alone, it would pass."""
    name = node.name
    if isinstance(node, ast.ClassDef):
        if any(ast.unparse(base).endswith("TestCase") for base in node.bases):
            return RUN_TEST_CASE.format(name=name)
        if not name.startswith("Test"):
            return ""
    elif name != "check" and not name.startswith("test"):
        return ""
    elif isinstance(node, ast.FunctionDef) and not node.args.args:
        return f"{name}()"
    elif isinstance(node, ast.FunctionDef) and name == "check":
        if not entry_point:
            raise InputError("code: the tests define check(), but the row has no entry_point.")
        return f"check({entry_point})"
    raise InputError(
        f"code: the test {name} needs pytest to run it. Write it as a plain function with no "
        "arguments, or as a unittest.TestCase."
    )
