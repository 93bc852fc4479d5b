"""Images that agents, environments and tools bring, through real engines and the real trainer."""

import base64
import io
from pathlib import Path

import PIL.Image
import pytest
import torch

from hybridrl.core.errors import InputError
from hybridrl.outputs.monitoring.rollout_log import read_rollouts
from hybridrl.tasks.environments.chat import Chat
from hybridrl.tasks.environments.tool_calls import ToolCall
from tests import reference, seeing
from tests.runs import largest_gap, needs_vllm, rollouts, train
from tests.seeing import noise

TOYS = Path(__file__).with_name("seeing_toys.py")
SMALL = {"rollout": {"prompts_per_step": 1, "group_size": 2}, "train.steps": 1}
RED, GREEN, BLUE = (255, 0, 0), (0, 128, 0), (0, 0, 255)


def checked_corners(folder, run):
    """Hold each branch to float64 on its logged images, and return a pixel of each of those."""
    model, corners = reference.load(folder), []
    for line in rollouts(run, 1):
        files = (
            x.get("path") or io.BytesIO(base64.b64decode(x["url"].partition(",")[2]))
            for x in line["images"]
        )
        images = list(map(PIL.Image.open, files))
        found = seeing.logprobs(model, line["tokens"], line["loss_mask"], images)
        torch.testing.assert_close(found, reference.sampled(line, "logprobs"), atol=1e-4, rtol=0)
        corners.append([each.getpixel((0, 0)) for each in images])
    assert largest_gap(run) < 1e-5
    return corners


@pytest.mark.parametrize(
    ("api", "family", "engine"),
    [
        ("chat", "Qwen3-VL", "transformers"),
        ("responses", "Gemma 3", "transformers"),
        ("messages", "SmolVLM", "transformers"),
        pytest.param("chat", "Qwen3-VL", "vllm", marks=[pytest.mark.slow, needs_vllm]),
    ],
)
def test_an_agents_tree_forks_where_only_its_images_differ(
    api, family, engine, vision_model, tmp_path
):
    settings = {
        "environment": {"agent": f"{TOYS}:shows", "args": {"api": api}, "context_tokens": 200},
        "data.train": [{"prompt": "a", "images": [own := noise(0)]}],
        "rollout": {"max_new_tokens": 4, "engine": engine},
    }
    on_ray = {"cluster.devices": 1} if engine == "vllm" else {}
    run = train(vision_model(family), tmp_path, SMALL, settings, on_ray)
    corners, corner = checked_corners(vision_model(family), run), own.getpixel((0, 0))
    assert [each for each in corners if each[1:]] == [[corner, RED], [corner, BLUE]] * 2
    assert [len(episode.images) for episode in read_rollouts(run / "rollouts", 1)] == [3, 3]
    first, *later = rollouts(run, 1)[0]["calls"]
    assert all(call["reused"] >= first["prompt_tokens"] for call in later)


def test_an_environment_shows_images_in_a_run_whose_data_has_none(vision_model, tmp_path):
    settings = {"environment": {"name": f"{TOYS}:Gallery", "max_turns": 2}}
    settings |= {"rollout": {"max_new_tokens": 200, "stop_strings": [*"abcdef"]}}
    run = train(vision_model(), tmp_path, SMALL, settings)
    assert checked_corners(vision_model(), run) == [[RED, BLUE]] * 2

    with pytest.raises(InputError, match=r"or a tool gave an image, and model\.tower=none"):
        train(vision_model(), tmp_path / "blind", SMALL, settings, {"model.tower": "none"})


def test_a_tool_returns_an_image(vision_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Chat, "calls_in", lambda *_: [ToolCall("look", {})])
    settings = {"environment": {"tools": f"{TOYS}:look", "max_turns": 2}}
    settings |= {"rollout": {"max_new_tokens": 200, "stop_strings": [*"abcdef"]}}
    run = train(vision_model(), tmp_path, SMALL, settings)
    assert checked_corners(vision_model(), run) == [[GREEN]] * 2


@pytest.mark.parametrize("height", [0, 2])
def test_an_image_that_the_model_cannot_take_stops_no_run(
    height, vision_model, tmp_path, monkeypatch
):
    """A tool that crops where the model says can return any size."""
    monkeypatch.setattr(Chat, "calls_in", lambda *_: [ToolCall("crop", {"height": height})])
    settings = {"environment": {"tools": f"{TOYS}:crop", "max_turns": 2}}
    settings |= {"rollout": {"max_new_tokens": 200, "stop_strings": [*"abcdef"]}}
    line = rollouts(train(vision_model(), tmp_path, SMALL, settings), 1)[0]
    assert line["turns"][1]["content"].startswith("Error: ") and not line.get("images")

    monkeypatch.undo()
    settings["environment"] = {"name": f"{TOYS}:Cropping"}
    rows = [{"prompt": "a", "answer": "a", "height": each} for each in (height, *[64] * 7)]
    settings |= {"data": {"train": rows, "shuffle": False}, "rollout.prompts_per_step": 8}
    lines = rollouts(train(vision_model(), tmp_path / "failing", SMALL, settings), 1)
    assert ["an image" in (line["error"] or "") for line in lines] == [True] * 2 + [False] * 14
