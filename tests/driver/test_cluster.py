"""What a run asks of its nodes. tests/cluster/launch has the same on two hosts."""

import shutil
from types import SimpleNamespace

import huggingface_hub.constants
import pytest

from hybridrl import InputError, Recipe
from hybridrl.cluster.placement import PlacementSpec
from hybridrl.driver.manual_evaluation import _for_evaluation
from hybridrl.driver.nodes import ModelFolder, _check_shared, placement_specs
from hybridrl.outputs.checkpoints import access
from hybridrl.outputs.storage import StoragePath
from tests.cluster.launch import hub

TRAIN, ROLLOUT = "train.tensor_parallel", "rollout.tensor_parallel"
PINNED = {
    "algorithm.name": "ppo",
    "critic.devices": 2,
    "rollout": {"devices": 4, "tensor_parallel": 4},
    "cluster.role_nodes": {"critic": "a", "generator": ["b", "c"]},
}


def shares(recipe, policy_devices):
    def size_of(given, plain):
        return plain if given == "auto" else given

    choices = SimpleNamespace(
        layout=recipe.train.layout,
        policy_devices=policy_devices,
        generator_devices=size_of(recipe.rollout.devices, 0),
        engine_tensor_parallel=size_of(recipe.rollout.tensor_parallel, 1),
    )
    return placement_specs(recipe, choices)


def test_each_role_asks_for_its_own_groups_and_nodes():
    assert shares(Recipe.load({TRAIN: 2, ROLLOUT: 4}), 8) == [
        PlacementSpec("policy", 8, {TRAIN: 2, ROLLOUT: 4})
    ]
    (policy,) = shares(Recipe.load({"train.replicas": 2}), 12)
    assert policy.rather_together == {"train.replicas": 6}
    assert shares(Recipe.load(PINNED), 3) == [
        PlacementSpec("policy", 3, {TRAIN: 1}),
        PlacementSpec("critic", 2, {"critic.tensor_parallel": 1}, ("a",)),
        PlacementSpec("generator", 4, {ROLLOUT: 4}, ("b", "c")),
    ]


def test_an_evaluation_drops_the_nodes_of_roles_that_it_does_not_start():
    recipe = _for_evaluation(Recipe.load(PINNED, {"data.eval": "test.jsonl"}))
    assert recipe.cluster.role_nodes == {}


def test_a_node_with_other_weights_or_none_is_at_fault(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    folder, weights = (
        ModelFolder.of("model.path", str(model), weights=True),
        model / "model.safetensors",
    )
    assert folder.fault(None) is None
    weights.write_bytes(bytes(weights.stat().st_size))
    assert "has other weights" in folder.fault(None)
    weights.unlink()
    assert f"has no {weights}" in folder.fault(None)


@pytest.mark.parametrize("token", [hub.TOKEN, "hf_another"])
def test_a_node_fetches_the_drivers_commit_from_the_hub(token, tiny_model, tmp_path, monkeypatch):
    model = hub.cached(tiny_model(), tmp_path / "cache")
    folder = ModelFolder.of("model.path", str(model), weights=True)
    shutil.rmtree(tmp_path / "cache")
    with hub.server(tiny_model()) as endpoint:
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        fault = folder.fault(token)
    if token == hub.TOKEN:
        assert fault is None and (model / "model.safetensors").exists()
    else:
        assert "cannot fetch it" in fault and token not in fault


def test_a_node_that_does_not_see_the_runs_folder_is_named(tmp_path, monkeypatch):
    def on_two_nodes(sees_the_probe):
        first = sees_the_probe()
        with monkeypatch.context() as patch:
            patch.setattr(StoragePath, "names", lambda _: [])
            return {"a": first, "b": sees_the_probe()}

    monkeypatch.setattr(access, "_VISIBLE_WITHIN_S", 0)
    with pytest.raises(InputError, match="is not shared with b, so"):
        _check_shared(SimpleNamespace(run_on_other_nodes=on_two_nodes), str(tmp_path))
    assert not list(tmp_path.iterdir())
