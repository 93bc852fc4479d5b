"""Tiny models of each family that Megatron takes, with no norm or bias right by chance."""

import pytest

from hybridrl.backends.selection import TRAINERS
from tests import published

_WHY_NOT = TRAINERS["megatron"].why_unavailable()
needs_megatron = pytest.mark.skipif(bool(_WHY_NOT), reason=str(_WHY_NOT))

# Odd sizes leave uneven stages, a padded vocabulary, and shards that end in the middle of a row.
_ODD = {"vocab_size": 33, "num_hidden_layers": 3, "intermediate_size": 90}
_EXPERTS = _ODD | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0}
_LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
_SHORT = {"original_max_position_embeddings": 512}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
FAMILIES = {
    "Llama 3": (
        "LlamaForCausalLM",
        _ODD | {"tie_word_embeddings": True, "rope_parameters": _LLAMA_3 | _SHORT},
    ),
    "Mistral": ("MistralForCausalLM", _ODD | {"sliding_window": 5}),
    "Mixtral": ("MixtralForCausalLM", _ODD | {"num_local_experts": 4}),
    "Qwen2.5": ("Qwen2ForCausalLM", _ODD | _WINDOWED | {"rope_parameters": _YARN | _SHORT}),
    "Qwen2-MoE": ("Qwen2MoeForCausalLM", _EXPERTS | {"shared_expert_intermediate_size": 40}),
    "Qwen3": ("Qwen3ForCausalLM", _ODD | {"num_attention_heads": 8, "num_key_value_heads": 4}),
    "Qwen3-MoE": (
        "Qwen3MoeForCausalLM",
        _EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [2], "tie_word_embeddings": True},
    ),
    "routed to all": ("Qwen3MoeForCausalLM", _EXPERTS | {"num_experts_per_tok": 4}),
    "routed to one": ("Qwen3MoeForCausalLM", _EXPERTS | {"num_experts_per_tok": 1}),
}


def save_family(folder, family, **options):
    return published.save_model(folder, FAMILIES[family], **options)
