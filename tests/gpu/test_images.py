"""Runs on images in half precision, through the engine that the plan chooses."""

import json
from importlib.util import find_spec

import pytest
import torch

pytest.importorskip("pydantic")
pytest.importorskip("torchvision")

from hybridrl.cli import main
from tests import reference
from tests.driver.test_images import logprobs, train
from tests.gpu.device import IN_HALF, ON_GPU
from tests.gpu.learning import needs_ray
from tests.runs import largest_gap, rollouts
from tests.seeing import FAMILIES

pytestmark = [pytest.mark.gpu, needs_ray]
AS_PUBLISHED = {
    "Gemma 3": {"sliding_window": 8},  # It holds a whole image.
    "Qwen3.5": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


def gap_to(folder, lines):
    model = reference.load(str(folder))
    gaps = [reference.sampled(line, "logprobs") - logprobs(model, line) for line in lines]
    return float(torch.cat(gaps).detach().abs().mean())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_sees_with_the_updated_tower(family, vision_model, tmp_path):
    model = vision_model(family, **AS_PUBLISHED.get(family, {}))
    settings = {"cluster.devices": 1, "rollout.engine": "auto", "checkpoint.every": 1}
    run = train(model, tmp_path, IN_HALF, settings, {"model.tower": "trained"})
    assert main(["export", str(run), "--step=1", f"--output={tmp_path / 'export'}"]) == 0
    second = rollouts(run, 2)
    engine = json.loads((run / "plan.json").read_text())["choices"]["engine"]
    assert (engine == "vllm") == bool(find_spec("vllm") and (ON_GPU or family != "Gemma 3"))
    assert largest_gap(run) < 0.05
    assert gap_to(tmp_path / "export", second) < 0.05 < 0.2 < gap_to(model, second)
