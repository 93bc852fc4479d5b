"""A forked generator has imported vLLM before its engine looks at the model."""

import json
import subprocess
import sys

import pytest

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.vllm.engine import update_shapes
from tests.backends.engines import families
from tests.runs import ROOT, needs_vllm

SCRIPT = """
import json, sys
from hybridrl.workers import libraries
libraries.import_for_models()
import hybridrl.backends.vllm.preloading
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.vllm.engine import update_shapes
sources = map(ModelSource, sys.argv[1:])
print(json.dumps([[type(x.config()).__module__, update_shapes(x)] for x in sources]))
"""


@needs_vllm
@pytest.mark.slow
def test_importing_vllm_changes_no_familys_config_class_or_tensors(tmp_path):
    folders = [
        str(families.save_model(tmp_path / str(number), family))
        for number, family in enumerate(families.ALL_FAMILIES)
    ]
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, *folders], cwd=ROOT)
    expected = [[type(x.config()).__module__, update_shapes(x)] for x in map(ModelSource, folders)]
    assert json.loads(printed.splitlines()[-1]) == json.loads(json.dumps(expected))
