"""Scores a Python program by running its tests in the sandbox."""

import functools
import math
from typing import Any

from hybridrl.errors import InputError
from hybridrl.rewards.code.extraction import program_in, stub_in
from hybridrl.rewards.code.rows import read_tests
from hybridrl.rewards.code.running import passes_pairs, passes_unit_tests
from hybridrl.rewards.code.unit_tests import UnitTests
from hybridrl.sandbox import Limits, SandboxError, run_python

__all__ = ["code", "self_test"]


def code(
    response: str,
    prompt: list[dict[str, Any]] | None = None,
    answer: Any = None,
    prompt_text: str | None = None,
    test: Any = None,
    tests: Any = None,
    test_list: Any = None,
    input_output: Any = None,
    test_imports: Any = None,
    test_setup_code: Any = None,
    entry_point: str | None = None,
    *,
    cpu_s: float = 5.0,
    memory_mib: int = 1024,
    allow_no_sandbox: bool = False,
) -> float:
    """1 if the response's program passes every test of the row, else 0.

    The keyword-only parameters are settings: they come from the recipe and never from a row.
    """
    limits = _limits(cpu_s, memory_mib)
    # Even with the opt-out, a sandbox that works is used.
    confined = allow_no_sandbox is not True or _sandbox_starts()
    given = test or tests or test_list or input_output or answer
    checks = read_tests(given, [test_imports, test_setup_code], entry_point)
    if not isinstance(checks, UnitTests):
        program = program_in(response)
        return float(bool(program.strip()) and passes_pairs(program, checks, limits, confined))
    program = program_in(response, checks.expected_definitions)
    question = prompt_text or (prompt[-1]["content"] if prompt else "")
    stub = stub_in(question, checks.entry_point) if checks.entry_point else ""
    return float(
        bool(program.strip()) and passes_unit_tests(program, stub, checks, limits, confined)
    )


def self_test(**args: Any) -> None:
    """Raises InputError unless a right program scores 1 on this machine with these settings."""
    try:
        reward = code("def one():\n    return 1", test="assert one() == 1", **args)
    except SandboxError as error:
        raise InputError(
            f"The code reward cannot run here. {error}. It needs Linux 5.13 or later with Landlock "
            "and seccomp, on x86-64 or AArch64. To run the model's code with all your rights "
            "instead, set `allow_no_sandbox: true` in the reward's args."
        ) from error
    if reward != 1:
        raise InputError("code: a right program fails its self-test. Raise cpu_s or memory_mib.")


@functools.cache
def _sandbox_starts() -> bool:
    try:
        run_python("")
    except SandboxError:
        return False
    return True


def _limits(cpu_s: float, memory_mib: int) -> Limits:
    for name, value, least in (("cpu_s", cpu_s, 0.1), ("memory_mib", memory_mib, 64)):
        if not (isinstance(value, int | float) and least <= value < math.inf):
            raise InputError(f"code: {name} must be a number, {least} or more, not {value!r}.")
    return Limits(cpu_s=cpu_s, memory_bytes=int(memory_mib * 2**20))
