"""What happens before Megatron trains: refusals, the plan, the map of tensors and the probe."""

import subprocess
import sys
from importlib import metadata

import pytest
import torch

from hybridrl.backends.hf.lora import Lora
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.megatron.names import Place, Rows, TensorMap, pieces_of
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import InputError, RunError
from hybridrl.driver.planning import make_plan
from tests import published, tiny
from tests.backends.fsdp.cases import make_trainer
from tests.backends.megatron.cases import needs_megatron, save_family
from tests.driver.planning import measuring
from tests.driver.planning.test_estimates import SMALL, STEP, assert_close_and_safe
from tests.ranks import on_ranks

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


def plan(source, *settings, **options):
    recipe = Recipe.load(["train.backend=megatron", "rollout.engine=transformers", *settings])
    return make_plan(recipe, {"policy": source}, 64, {}, measuring.LARGE_HOST, **options)


@pytest.mark.parametrize(
    ("model", "changes", "settings", "words"),
    [
        ({"family": "gemma2"}, {}, "", "and the model is gemma2"),
        ({"attention_bias": True}, {}, "", "attention_bias"),
        ({"family": "qwen3_moe", "num_experts_per_tok": 1, "norm_topk_prob": True}, {}, "", "one"),
        ({"hidden_act": "gelu"}, {}, "", "gelu"),
        ({"rope_parameters": DYNAMIC}, {}, "", "dynamic"),
        ({}, {"lora": Lora(4, 8)}, "", "model.lora_rank"),
        ({}, {"head": "score"}, "", "reward_model"),
        ({}, {}, "train.compile=true", "train.compile"),
        ({}, {}, "train.replicas=2 cluster.devices=2", "train.replicas"),
    ],
)
def test_the_plan_refuses_what_it_cannot_train(model, changes, settings, words, tmp_path):
    source = ModelSource(tiny.save_model(tmp_path, **model), **changes)
    with pytest.raises(InputError, match=rf"megatron cannot work: .*{words}.* train.backend=fsdp"):
        plan(source, *settings.split())


def test_a_hybrid_model_is_refused_and_can_still_be_evaluated(tmp_path):
    source = ModelSource(published.save_model(tmp_path, "Qwen3.5"))
    with pytest.raises(InputError, match="the model is qwen3_5"):
        plan(source)
    assert plan(source, frozen=True).choices.backend == "fsdp"


def test_without_the_extra_the_recipe_is_refused_with_its_command(tiny_model, monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda **_: ())
    with pytest.raises(InputError, match=r"not installed. Run `pip install 'hybridrl\[megatron\]'"):
        plan(ModelSource(tiny_model()))
    elsewhere = plan(ModelSource(tiny_model()), "cluster.devices=8", "cluster.device_memory=80GiB")
    assert elsewhere.choices.backend == "megatron"


@needs_megatron
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", "train.recomputed_layers=2"), ("qwen3_moe", "model.dtype=bfloat16")],
)
def test_the_plan_is_within_15_percent_of_a_real_update(tiny_model, family, settings):
    arguments = f"{STEP} rollout.prompts_per_step=2 train.backend=megatron {settings}".split()
    folder = tiny_model(family, **SMALL)
    assert_close_and_safe(on_ranks(1, measuring.against_allocator, folder, arguments, 64)[0])


@pytest.mark.parametrize(("start", "length"), [(0, 35), (3, 1), (4, 22), (16, 9), (29, 6)])
def test_any_stretch_of_a_flat_tensor_lands_where_its_rows_belong(start, length):
    """Two rows go to an expert, four to the right half of a matrix, and the last is padding."""
    place = Place([Rows("stack", (1, 3, 0), 2), Rows("matrix", (0, 5), 4)])
    own = torch.arange(1.0, 36)
    own[:start] = own[start + length :] = 0
    expected = {"stack": torch.zeros(2, 5, 5), "matrix": torch.zeros(4, 10)}
    found = {name: each.clone() for name, each in expected.items()}
    expected["stack"][1, 3:], expected["matrix"][:, 5:], _ = own.view(7, 5).split([2, 4, 1])
    for name, corner, piece in pieces_of(place, torch.Size([7, 5]), start, own[start:][:length]):
        index = tuple(slice(at, at + n) for at, n in zip(corner, piece.shape, strict=True))
        found[name][index] += piece
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("fused", "plain", "shape"),
    [
        ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight", [8]),
        ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight", [8]),
        (
            "mlp.experts.linear_fc1.weight12",
            "mlp.experts.local_experts.12.linear_fc1.weight",
            [6, 8],
        ),
        ("mlp.experts.linear_fc2.weight0", "mlp.experts.local_experts.0.linear_fc2.weight", [8, 3]),
    ],
)
def test_transformer_engines_names_mean_what_the_plain_ones_do(fused, plain, shape):
    names = TensorMap({}, head_size=4, tensor_rank=1, first_layer=2, first_expert=16)
    places = [names.place_of(f"decoder.layers.1.{x}", torch.Size(shape)) for x in (fused, plain)]
    assert places[0] == places[1] and places[0].rows[0].name.startswith("model.layers.3.")


@needs_megatron
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_in_the_wrong_place_stops_the_start(dtype, tmp_path, world, monkeypatch):
    def with_halves_swapped(self, name, shape):
        place = right(self, name, shape)
        return place._replace(rows=place.rows[::-1]) if "linear_fc1" in name else place

    right, folder = TensorMap.place_of, save_family(tmp_path, "Llama 3")
    monkeypatch.setattr(TensorMap, "place_of", with_halves_swapped)
    with pytest.raises(RunError, match="layer 0 differs from the model's own"):
        make_trainer(folder, backend="megatron", dtype=dtype)


@needs_megatron
def test_running_on_a_cpu_leaves_pytorch_as_it_was(tiny_model, world):
    def ours():
        return torch.compile, torch.zeros, torch.cuda.current_device, torch.ones(1).type()

    before = ours()
    make_trainer(tiny_model(), backend="megatron")
    assert ours() == before


@needs_megatron
@pytest.mark.slow
def test_the_trainer_does_not_import_what_lets_it_run_on_a_cpu():
    code = "import sys, hybridrl.backends.megatron.trainer; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-Wignore", "-c", code], text=True).split()
    assert "megatron.core" in modules and "hybridrl.backends.megatron.cpu" not in modules
