"""Weights that are drawn one at a time, against those that transformers draws all at once."""

import gc

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hybridrl.backends.hf.meta_model import ModelSource

SIZES = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DENSE = {**SIZES, "intermediate_size": 128, "num_key_value_heads": 2, "initializer_range": 0.05}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "image_size": 28}
CONFIGS = {
    "llama": {**DENSE, "tie_word_embeddings": True, "pad_token_id": 3, "dtype": "bfloat16"},
    "gemma2": DENSE,  # Its norms start at 0.
    "gpt2": SIZES,  # Its blocks draw their projections again, narrower.
    "qwen3_moe": {**DENSE, **EXPERTS},
    "qwen3_next": {**DENSE, **EXPERTS, "layer_types": ["linear_attention", "full_attention"]},
    "llava": {
        "text_config": {**DENSE, "model_type": "llama"},
        "vision_config": {**TOWER, "num_attention_heads": 4, "patch_size": 14},
    },
}


def config_in(folder, family):
    transformers.AutoConfig.for_model(family, **CONFIGS[family]).save_pretrained(folder)
    return str(folder)


def drawn(folder, seed=0, order=list):
    return {key: x[...] for key, x in order(ModelSource(folder, random_seed=seed).weights())}


@pytest.mark.parametrize("family", CONFIGS)
def test_names_shapes_types_and_distributions_are_those_of_transformers(family, tmp_path):
    folder = config_in(tmp_path / "config", family)
    kind = "AutoModelForImageTextToText" if family == "llava" else "AutoModelForCausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(transformers.AutoConfig.from_pretrained(folder))
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = drawn(folder), load_file(tmp_path / "theirs/model.safetensors")
    assert {k: (x.shape, x.dtype) for k, x in ours.items()} == {
        k: (x.shape, x.dtype) for k, x in theirs.items()
    }
    for key, expected in theirs.items():
        if expected.min() == expected.max():
            assert ours[key].equal(expected), key
        else:
            error = 4 / expected.numel() ** 0.5  # Four standard errors of the ratio.
            assert abs(ours[key].float().std() / expected.float().std() - 1) < error, key
            assert ours[key].any(dim=-1).equal(expected.any(dim=-1)), "the padding row is 0"


def test_the_seed_alone_decides_the_values(tmp_path):
    folder = config_in(tmp_path, "qwen3_moe")
    first, state = drawn(folder), torch.get_rng_state()
    backwards, other = drawn(folder, order=reversed), drawn(folder, seed=1)
    assert torch.get_rng_state().equal(state)
    assert all(backwards[key].equal(tensor) for key, tensor in first.items())
    matrices = [x for each in (first, other) for x in each.values() if x.ndim == 2]
    assert len({tuple(x[0, :4].tolist()) for x in matrices}) == len(matrices)


def test_only_the_last_two_tensors_stay_in_memory(tmp_path):
    def held():
        tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
        return sum(x.shape == (131, 64) and not x.is_meta for x in tensors)

    sizes = DENSE | {"intermediate_size": 131, "num_hidden_layers": 6}
    transformers.AutoConfig.for_model("llama", **sizes).save_pretrained(tmp_path)
    slices = ModelSource(str(tmp_path), random_seed=0).weights()
    assert held() == 0
    assert sum(x[:1].numel() for key, x in slices if "up_proj" in key) == 6 * 64
    assert held() == 2
