"""Every class that the plan lets SGLang run, against transformers."""

import pytest
import torch

from hybridrl.backends.sglang.support import IMPLEMENTATIONS
from tests import published, tiny
from tests.backends.engines.cases import assert_logprobs_of, requests
from tests.backends.engines.kinds import needs_sglang
from tests.backends.engines.remote import RemoteEngine
from tests.backends.engines.test_routes import assert_routes_of

_WIDE = {"hidden_size": 128}  # Some classes work out their head size from it.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_STRETCHED = {"rope_theta": 5e3, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"max_position_embeddings": 512, "rope_parameters": _STRETCHED | {"rope_type": "yarn"}}
CLASSES = {
    "LlamaForCausalLM": {"rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    "MistralForCausalLM": {"sliding_window": None},
    "MixtralForCausalLM": _WIDE | {"num_local_experts": 4},
    "Phi3ForCausalLM": tiny.FAMILIES["phi3_long_rope"][1],
    "Gemma3ForCausalLM": published.FAMILIES["Gemma 3"][1],
    "Glm4MoeForCausalLM": published.FAMILIES["GLM-4-MoE"][1],
    "Qwen2ForCausalLM": _WIDE | {"tie_word_embeddings": True},
    "Qwen3ForCausalLM": _YARN,
    "Qwen3MoeForCausalLM": _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
}


def test_every_class_that_is_let_through_is_tested_here():
    assert CLASSES.keys() == IMPLEMENTATIONS.keys()


@needs_sglang
@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
def test_logprobs_are_those_of_transformers_after_each_update(name, tmp_path):
    family = name, CLASSES[name]
    folders = [published.save_model(tmp_path / str(n), family, torch.float32, n) for n in (0, 1)]
    with RemoteEngine("sglang", folders[0], record_routes=True) as engine:
        engine.sleep()
        engine.wake_weights()
        engine.wake_cache()
        for folder in folders:
            engine.load(published.text_tensors(folder).items())
            assert_logprobs_of(folder, completions := engine.generate(requests(3)))
            if "Moe" in name or "Mixtral" in name:
                assert_routes_of(folder, requests(3), completions)
