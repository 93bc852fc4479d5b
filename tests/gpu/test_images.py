"""Runs on images in half precision, through the engine that the plan chooses."""

import pytest
import torch

pytest.importorskip("pydantic")
pytest.importorskip("torchvision")

from hybridrl.cli import main
from tests import reference
from tests.driver.test_images import logprobs, train
from tests.gpu.device import IN_HALF
from tests.gpu.learning import needs_ray
from tests.runs import largest_gap, rollouts
from tests.seeing import FAMILIES

pytestmark = [pytest.mark.gpu, needs_ray]


def gap_to(folder, lines):
    model = reference.load(str(folder))
    gaps = [reference.sampled(line, "logprobs") - logprobs(model, line) for line in lines]
    return float(torch.cat(gaps).detach().abs().mean())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_sees_with_the_updated_tower(family, vision_model, tmp_path):
    # As in the published models, Gemma's window holds a whole image.
    model = vision_model(family, **({"sliding_window": 8} if family == "Gemma 3" else {}))
    settings = {"cluster.devices": 1, "rollout.engine": "auto", "checkpoint.every": 1}
    run = train(model, tmp_path, IN_HALF, settings, {"model.tower": "trained"})
    assert main(["export", str(run), "--step=1", f"--output={tmp_path / 'export'}"]) == 0
    second = rollouts(run, 2)
    assert largest_gap(run) < 0.05
    assert gap_to(tmp_path / "export", second) < 0.05 < 0.2 < gap_to(model, second)
