"""Marks for the tests that need an engine's library."""

import pytest

from hybridrl.backends.sglang.support import sglang_folder
from tests.runs import needs_vllm

needs_sglang = pytest.mark.skipif(not sglang_folder(on_gpu=False), reason="needs SGLang")
NEEDS = {"vllm": [needs_vllm], "sglang": [needs_sglang], "transformers": []}
