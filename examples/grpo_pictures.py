"""GRPO on generated pictures, with SmolVLM and a test set. About 6 minutes on two CPU cores.

python examples/grpo_pictures.py [key=value ...]
"""

import random
import re
import sys
from typing import Any

from PIL import Image, ImageDraw

import hybridrl

SETTINGS = {
    "model.path": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "data.max_image_pixels": 512 * 512,  # One tile, where the model's default is 17.
    "rollout": {"prompts_per_step": 6, "group_size": 16, "max_new_tokens": 8},
    "train": {"steps": 10, "lr": 1e-5},
    "run.dir": "runs/pictures",
}
COLOURS = ["red", "green", "blue", "yellow", "purple", "black"]
QUESTION = "<image>What color is the smallest circle? Answer in one word."


def pictures(count: int, seed: int) -> list[dict[str, Any]]:
    """Draw three circles of different colours, one of which is smaller than the others."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        picture, colours = Image.new("RGB", (256, 256), "white"), chance.sample(COLOURS, 3)
        centres = chance.sample([(64, 64), (192, 64), (64, 192), (192, 192)], 3)
        radii = [chance.randint(16, 24), chance.randint(38, 52), chance.randint(38, 52)]
        for colour, centre, radius in zip(colours, centres, radii, strict=True):
            moved = [each + chance.randint(-10, 10) for each in centre]
            ImageDraw.Draw(picture).circle(moved, radius, colour)
        rows.append({"prompt": QUESTION, "images": [picture], "answer": colours[0]})
    return rows


def names_the_colour(response: str, answer: str) -> float:
    """Take any wording, so that learning a format earns nothing."""
    return float(set(re.findall("|".join(COLOURS), response.lower())) == {answer})


def main(overrides: list[str]) -> None:
    data = {"train": pictures(240, seed=0), "eval": {"name": "test", "rows": pictures(80, seed=1)}}
    given = {"data": data, "reward": names_the_colour}
    hybridrl.train(hybridrl.Recipe.load(SETTINGS, given, overrides))


if __name__ == "__main__":
    sys.exit(hybridrl.exit_status_of(lambda: main(sys.argv[1:])))
