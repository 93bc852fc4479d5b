"""Tokens that were drawn from NaN must not pass for a response."""

import math
from dataclasses import replace

import pytest

from hybridrl.backends.engine import Request
from hybridrl.core.errors import RunError
from hybridrl.core.prompt import Prompt
from tests.backends.engines.replica import Counting, Replica


class Overflowing(Counting):
    def step(self):
        return [replace(each, logprobs=[-1, math.nan]) for each in super().step()]


def test_a_response_with_a_nan_log_probability_is_an_error():
    with Replica(Overflowing) as replica, pytest.raises(RunError, match="logits are NaN"):
        replica.run([(Request("r", [1], 2, 7), Prompt([]))])
