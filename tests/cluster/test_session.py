"""Starting a private Ray."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_a_second_ray_starts_though_the_environment_was_restored_after_the_first():
    program = (
        "import os; from unittest import mock; from hybridrl.cluster.session import ray_session\n"
        "os.environ.pop('RAY_AUTH_TOKEN', None)\n"
        "for _ in range(2):\n"
        "    with mock.patch.dict(os.environ), ray_session(cpus=1): print('started')\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.count("started") == 2, done.stderr
