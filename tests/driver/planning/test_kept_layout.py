"""A run that resumes with its layout's keys at `auto`."""

import json
from dataclasses import replace

import pytest

from hybridrl.driver import resume
from hybridrl.outputs.checkpoints.store import CheckpointStore
from tests import runs, tiny


@pytest.mark.slow
def test_it_keeps_its_layout_until_its_devices_change(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    for steps, settings, tensor in (
        (1, {"cluster.devices": 2, "train.tensor_parallel": 2}, 2),
        (2, {"cluster.devices": 2}, 2),
        (3, {}, 1),
    ):
        run = runs.train(model, tmp_path, {"train.steps": steps, **settings})
        assert json.loads((run / "plan.json").read_text())["choices"]["layout"]["tensor"] == tensor
    changes = [x for x in runs.lines(run / "changes.jsonl") if x["key"] == "train.tensor_parallel"]
    assert [(x["step"], x["from"], x["to"]) for x in changes] == [(3, 2, 1)]


def test_one_from_before_auto_has_the_layout_of_its_recipe(tmp_path):
    run = runs.train(tiny.save_model(tmp_path / "model"), tmp_path, {"train.steps": 1})
    new = CheckpointStore(run, None).newest_manifest()
    recipe = json.loads(json.dumps(new.recipe))
    for key, size in new.layout.items():
        section, name = key.split(".")
        recipe[section][name] = None if section == "cluster" else size
    old = replace(new, recipe=recipe, layout={})
    assert new.recipe["train"]["replicas"] == "auto" and not resume.changes_between(old, new)
    recipe["train"]["pipeline_parallel"] = 2
    assert resume.layout_of(old)["train.pipeline_parallel"] == 2
