"""Runs untrusted Python under Landlock, seccomp and resource limits. Needs no privilege."""

from hybridrl.sandbox.limits import Limits
from hybridrl.sandbox.process import Result, SandboxError, run_python

__all__ = ["Limits", "Result", "SandboxError", "run_python"]
