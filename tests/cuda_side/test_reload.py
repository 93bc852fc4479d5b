"""Weight updates in vLLM's CUDA model classes, held to vLLM's own load of the same checkpoint."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.vllm.engine import update_shapes
from hybridrl.core.errors import WeightUpdateError
from tests import published, quantising
from tests.backends.engines.families import save_model
from tests.cuda_side.cards import needs_cuda_build, settings_for
from tests.cuda_side.families import (
    FAMILIES,
    WITH_VISION_TOWERS,
    save_with_vision_tower,
    update_from,
)

pytestmark = needs_cuda_build


def faults_of_updates(settings, shapes, updates):
    """Sleep and update once for each folder's tensors, on each rank. List what is then amiss."""
    from tests.cuda_side.cuda_models import Model

    faults = []
    for rank in range(settings.tensor_parallel):
        model = Model(settings, rank)
        addresses = model.addresses()
        for folder, tensors in updates.items():
            model.sleep_and_wake()
            model.reload(tensors, shapes)
            stored = settings_for(folder, settings.dtype, tensor_parallel=settings.tensor_parallel)
            expected, found = Model(stored, rank, "auto").tensors(), model.tensors()
            assert found.keys() == expected.keys() and len(found) > 10
            faults += [f"{n} differs" for n in found if not torch.equal(found[n], expected[n])]
            faults += [f"{n} moved" for n, at in model.addresses().items() if at != addresses[n]]
    return faults


def assert_reloads_exactly(on_card, card, folders, dtype=torch.bfloat16, tensor_parallel=1):
    settings = settings_for(folders[0], dtype, tensor_parallel=tensor_parallel)
    updates = {folder: update_from(folder, dtype) for folder in folders}
    assert on_card(card, faults_of_updates, settings, update_shapes(settings.source), updates) == []


@pytest.mark.parametrize("tensor_parallel", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_reloads_exactly_at_its_old_addresses(
    on_card, checkpoint, family, tensor_parallel
):
    folders = [checkpoint(family), checkpoint(family, seed=1)]
    assert_reloads_exactly(on_card, "H100", folders, tensor_parallel=tensor_parallel)


@pytest.mark.parametrize("family", ["qwen2_tied", "qwen3_moe", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("card", ["A100", "B200"])
def test_other_cards_kernels_reload_exactly(on_card, checkpoint, card, family):
    assert_reloads_exactly(on_card, card, [checkpoint(family), checkpoint(family, seed=1)])


def test_float16_reloads_exactly_on_a_t4(on_card, checkpoint):
    folders = [checkpoint("qwen2_tied"), checkpoint("qwen2_tied", seed=1)]
    assert_reloads_exactly(on_card, "T4", folders, torch.float16)


def errors_of_updates(settings, updates):
    """Give each update in turn to a replica's last rank. Return each one's error, or None."""
    from tests.cuda_side.cuda_models import Model

    model, errors = Model(settings, settings.tensor_parallel - 1), []
    for tensors, shapes in updates:
        model.sleep_and_wake()
        try:
            errors.append(model.reload(tensors, shapes))
        except WeightUpdateError as error:
            errors.append(str(error))
    return errors


def test_a_rank_that_holds_only_padding_of_the_vocabulary_is_no_fault(on_card, tiny_model):
    settings = settings_for(tiny_model("qwen2"), tensor_parallel=2)
    update = update_from(settings.source.folder), update_shapes(settings.source)
    assert update[1]["lm_head.weight"][0] <= 32  # vLLM pads it to 64.
    assert on_card("H100", errors_of_updates, settings, [update]) == [None]


@pytest.mark.parametrize("family", WITH_VISION_TOWERS)
def test_more_checkpoints_with_a_vision_tower_reload_exactly(on_card, tmp_path, family):
    assert_reloads_exactly(on_card, "H100", [save_with_vision_tower(tmp_path, family)])


def save_published(folder, family, seed=0, dtype=torch.bfloat16):
    """Round the decay rates that are stored in float32, as a trainer in bfloat16 uses them."""
    path = f"{save_model(folder, family, dtype, seed)}/model.safetensors"
    stored = load_file(path)
    rounded = {name: x.bfloat16().to(x.dtype) for name, x in stored.items() if "A_log" in name}
    save_file(stored | rounded, path, {"format": "pt"})
    return str(folder)


@pytest.mark.parametrize("tensor_parallel", [1, 2])
@pytest.mark.parametrize("family", published.FAMILIES)
def test_a_published_checkpoint_reloads_exactly(on_card, tmp_path, family, tensor_parallel):
    folders = [save_published(tmp_path / str(seed), family, seed) for seed in (0, 1)]
    assert_reloads_exactly(on_card, "H100", folders, tensor_parallel=tensor_parallel)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("gpt-oss", "mxfp4"), ("DeepSeek-V3", "blocks"), ("Qwen3.5", "blocks"), ("GLM-4-MoE", "rows")],
)
def test_a_quantised_checkpoint_gets_plain_layers(on_card, tmp_path, family, scheme):
    folder, plain = (save_published(tmp_path / x, family) for x in ("model", "plain"))
    save_file(quantising.quantise(folder, scheme), f"{plain}/model.safetensors", {"format": "pt"})
    settings, updates = settings_for(folder), {plain: update_from(folder)}
    assert (
        on_card("H100", faults_of_updates, settings, update_shapes(settings.source), updates) == []
    )


def without(tensors, part):
    return [(name, tensor) for name, tensor in tensors if part not in name]


def spoilt(tensors, name, stand_in):
    """Yield updates in which the tensor `name` is amiss, each with its message."""

    def changed(new_name, tensor):
        return [(new_name, tensor) if each[0] == name else each for each in tensors]

    tensor = dict(tensors)[name]
    yield without(tensors, name), f"left out {name}"
    yield changed(name, torch.cat([tensor, tensor])), f"{name} has shape"
    yield changed(name, torch.cat([tensor, tensor], -1)), f"{name} has shape"
    yield changed(name, tensor[:1]), f"{name} has shape"
    yield changed(stand_in, dict(tensors)[stand_in]), f"{stand_in} was sent twice"
    yield changed(f"{name}_2", tensor), f"no place for {name}_2"


@pytest.mark.parametrize("tensor_parallel", [1, 2])
@pytest.mark.parametrize(
    ("family", "name", "stand_in"),
    [
        ("llama", "self_attn.v_proj.weight", "self_attn.k_proj.weight"),
        ("qwen2_tied", "self_attn.v_proj.bias", "self_attn.k_proj.bias"),
        ("qwen3_moe", "mlp.experts.2.up_proj.weight", "mlp.experts.1.up_proj.weight"),
        ("gpt_oss", "mlp.experts.down_proj", "mlp.experts.gate_up_proj"),
        ("gpt_oss", "self_attn.sinks", "mlp.router.bias"),
        ("gpt_oss", "self_attn.v_proj.weight", "self_attn.k_proj.weight"),
        ("deepseek_v3", "self_attn.kv_b_proj.weight", "self_attn.q_b_proj.weight"),
        ("deepseek_v3", "mlp.gate.e_score_correction_bias", "mlp.gate.weight"),
    ],
)
def test_a_spoilt_update_is_refused_by_name_on_a_node_without_the_checkpoint(
    on_card, checkpoint, tmp_path, family, name, stand_in, tensor_parallel
):
    shutil.copy(f"{checkpoint(family)}/config.json", tmp_path)
    settings = settings_for(str(tmp_path), tensor_parallel=tensor_parallel)
    tensors, shapes = update_from(checkpoint(family)), update_shapes(settings.source)
    layer = "model.layers.1."
    cases = [*spoilt(tensors, layer + name, layer + stand_in)]
    cases.append((without(tensors, layer), f"left out {layer}"))
    updates = [(each, shapes) for each, _ in cases] + [(tensors, shapes)]
    *errors, of_the_sound_one = on_card("H100", errors_of_updates, settings, updates)
    for (_, message), error in zip(cases, errors, strict=True):
        assert message in error
    assert of_the_sound_one is None


@pytest.mark.parametrize("tensor_parallel", [1, 2])
@pytest.mark.parametrize(
    ("family", "part", "layer"),
    [
        ("llama", "layers.1.self_attn.k_proj", "layers.1.self_attn.qkv_proj"),
        ("llama", "layers.1.", "layers.1.input_layernorm"),
        ("llama", "lm_head", "lm_head"),
        ("qwen2_tied", "layers.0.self_attn.v_proj.bias", "layers.0.self_attn.qkv_proj"),
        ("qwen3_moe", "layers.1.mlp.experts.2.", "layers.1.mlp.experts"),
        ("gpt_oss", "layers.1.self_attn.k_proj.weight", "layers.1.attn.qkv_proj.weight"),
        ("gpt_oss", "layers.0.mlp.experts.down_proj_bias", r"layers.0.mlp.experts\S+w2_bias"),
        ("deepseek_v3", "layers.0.self_attn.kv_b_proj", "layers.0.self_attn.kv_b_proj"),
    ],
)
def test_what_vllm_needs_and_the_trainer_lacks_is_named(
    on_card, checkpoint, family, part, layer, tensor_parallel
):
    tensors = without(update_from(checkpoint(family)), part)
    shapes = {name: tensor.shape for name, tensor in tensors}
    settings = settings_for(checkpoint(family), tensor_parallel=tensor_parallel)
    (error,) = on_card("H100", errors_of_updates, settings, [(tensors, shapes)])
    assert re.search(f"{layer}.* unwritten in vLLM", error)


def error_of_a_layerwise_update(settings, tensors, shapes):
    from unittest import mock

    from hybridrl.backends.vllm import worker

    with mock.patch.object(worker, "_LOADED_IN_PLACE", ()):
        return errors_of_updates(settings, [(tensors, shapes)])[0]


def test_a_layer_that_vllm_reports_as_loaded_and_leaves_as_it_was_is_named(on_card, checkpoint):
    folder = checkpoint("gpt_oss")
    update = update_from(folder), update_shapes(ModelSource(folder))
    error = on_card("H100", error_of_a_layerwise_update, settings_for(folder), *update)
    assert "model.layers.0.attn, model.layers.0.mlp.experts" in error
