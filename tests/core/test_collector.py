"""Freezing what the imports made, which only hybridrl's own program may do."""

import subprocess
import sys

from tests.runs import ROOT

SCRIPT = """
import gc
from hybridrl.core.collector import collect_rarely, importing_for_good

def frozen_by_a_block():
    before = gc.get_freeze_count()
    with importing_for_good():
        made = [[] for _ in range(1000)]
    assert gc.isenabled()
    return gc.get_freeze_count() - before >= len(made)

assert not frozen_by_a_block()
collect_rarely()
assert frozen_by_a_block()
assert not frozen_by_a_block()
"""


def test_objects_are_frozen_once_and_never_in_a_users_script():
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, check=True)
