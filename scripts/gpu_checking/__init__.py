"""The parts of scripts/gpu_check. They import only the standard library."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Refusal(Exception):
    """The check cannot start. The message says how to mend that."""
