"""Configs with the shapes of published models, and no weights, and machines to plan them on."""

from pathlib import Path

import transformers

from hybridrl.core.config.own_devices import layout_keys
from hybridrl.driver.planning import Hardware

RECIPES = Path(__file__).parents[3] / "examples/recipes"
GIB = 2**30
LAPTOP = Hardware("cpu", 1, 32 * GIB, False, 32 * GIB)
T4 = Hardware("cuda", 1, 15 * GIB, False, 12 * GIB)
L4 = Hardware("cuda", 1, 23034 * 2**20, True, 32 * GIB)
H100_NODE = Hardware("cuda", 8, 81559 * 2**20, True, 2048 * GIB)
PLAIN = " ".join(f"{key}=1" for key in (*layout_keys("policy").values(), "rollout.tensor_parallel"))
"""The settings that keep `auto` from dividing a model."""

_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "tie_word_embeddings",
)
SHAPES = {
    "Qwen2.5-0.5B": ("Qwen2", 151936, 896, 4864, 24, 14, 2, 64, True),
    "Qwen2.5-1.5B": ("Qwen2", 151936, 1536, 8960, 28, 12, 2, 128, True),
    "Qwen2.5-7B": ("Qwen2", 152064, 3584, 18944, 28, 28, 4, 128, False),
    "Mistral-Nemo-12B": ("Mistral", 131072, 5120, 14336, 40, 32, 8, 128, False),
    "Qwen3-30B-A3B": ("Qwen3Moe", 151936, 2048, 6144, 48, 32, 4, 128, False),
    "Qwen3-235B-A22B": ("Qwen3Moe", 151936, 4096, 12288, 94, 64, 4, 128, False),
    "Llama-3.1-8B": ("Llama", 128256, 4096, 14336, 32, 32, 8, 128, False),
    "Llama-3.1-70B": ("Llama", 128256, 8192, 28672, 80, 64, 8, 128, False),
    "SmolLM2-135M": ("Llama", 49152, 576, 1536, 30, 9, 3, 64, True),
}
_EXPERTS = {
    "Qwen3-30B-A3B": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "Qwen3-235B-A22B": {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
    },
}


def save_config(folder: str | Path, name: str, **changes: object) -> str:
    family, *values = SHAPES[name]
    settings: dict[str, object] = {
        **dict(zip(_KEYS, values, strict=True)),
        **_EXPERTS.get(name, {}),
    }
    settings |= {"max_position_embeddings": 32768, "sliding_window": None, "dtype": "bfloat16"}
    getattr(transformers, f"{family}Config")(**settings | changes).save_pretrained(folder)
    return str(folder)
