"""The files under `rollouts/`: one JSON line for each branch of each episode.

The lines of an episode are neighbours, and repeat its header. Each sampled token has loss mask 1
in the first line that holds it, and 0 in the others. If an episode forks, its lines also have
`spans`: the ranges of places that their tokens have in the episode, by which a replay joins them.
Only the first line of an agent's episode has its `calls`. A line with placeholders has `images`.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hybridrl.core import run_files
from hybridrl.core.batch import Batch, has_input, images_of
from hybridrl.core.episode import Episode
from hybridrl.core.errors import InputError
from hybridrl.core.images import IMAGES, ImageSpan, in_branch
from hybridrl.core.run_files import json_line
from hybridrl.outputs.monitoring.logged_rows import by_episode, parsed, row_fields

# These keys are a stored format. They do not follow changes to the fields of `Episode`.
_HEADER_KEYS = (
    *("group", "reward", "finish_reason", "prompt", "response", "source", "status"),
    *("reward_parts", "correct", "answered", "turns", "main_part", "extracted", "error"),
    *("reward_notes", "penalty", "step", "row_id", "context", "failed_parts"),
)
_TOKEN_KEYS = ("tokens", "loss_mask", "logprobs", "versions")
_ROW_KEYS = ("answer", "columns")
_AGENT_KEYS = ("calls", "refused_calls")


def file_of(folder: Path, step: int) -> Path:
    return folder / f"{run_files.step_name(step)}.jsonl"


def logged_fields(batch: Batch) -> Batch:
    """Keep only what `lines_of` reads."""
    others = "turn_rewards", "extra_reward", "advantages"
    kept = batch.only(*_HEADER_KEYS, *_TOKEN_KEYS, *_ROW_KEYS, *_AGENT_KEYS, *others)
    return kept if has_input(batch, IMAGES) else kept.without("model_inputs")


def lines_of(batch: Batch, first_episode: int = 0) -> Iterator[str]:
    numbers = range(first_episode, first_episode + len(batch))
    columns = {"episode": numbers, **{name: batch[name] for name in _HEADER_KEYS}}
    if "extra_reward" in batch:  # The part of `reward` that other roles gave.
        columns["extra_reward"] = batch["extra_reward"]
    if "advantages" in batch:  # Where it differs from token to token, this is the mean.
        sampled = batch.per_row(batch["loss_mask"])
        columns["advantage"] = batch.per_row(batch["advantages"]) / sampled
    columns = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in columns.items()}
    arrays = {name: batch.split(name) for name in _TOKEN_KEYS}
    answers, cells, above, ending, later = batch["answer"], batch["columns"], None, "", ""
    for row, (branches, images) in enumerate(zip(batch.branches(), images_of(batch), strict=True)):
        if (key := (columns["group"][row], id(answers[row]), id(cells[row]))) != above:
            above, (ending, later) = key, row_fields(answers[row], cells[row])
        header = {name: column[row] for name, column in columns.items()}
        own = {name: rows[row].numpy() for name, rows in arrays.items()}
        once = {name: batch[name][row] for name in _AGENT_KEYS if batch[name][row]}
        for branch in _split(own, batch["turn_rewards"][row], images, branches):
            yield f"{json_line(header | once | branch).rstrip().removesuffix('}')}, {ending}}}\n"
            ending, once = later, {}


def read_rollouts(folder: Path, step: int) -> list[Episode]:
    path, number = file_of(folder, step), 0

    def numbered_lines() -> Iterator[bytes]:
        nonlocal number
        for line in path.read_bytes().splitlines():
            number += 1
            yield line

    try:
        lines = map(_checked, parsed(numbered_lines()))
        episodes = [_joined(own) for own in by_episode(lines)]
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path}, line {number}: not a saved rollout ({error}).") from None
    if not episodes:
        raise InputError(f"{path} holds no rollouts.")
    return episodes


def _split(
    arrays: dict[str, np.ndarray],
    turn_rewards: dict[int, float],
    images: Sequence[ImageSpan],
    branches: Sequence[np.ndarray],
) -> Iterator[dict[str, Any]]:
    """Yield the keys in which an episode's lines differ."""
    arrays = arrays | {"loss_mask": arrays["loss_mask"].astype(np.int8)}
    for places in branches:
        line: dict[str, Any] = {name: values[places] for name, values in arrays.items()}
        arrays["loss_mask"][places] = 0
        held = places.tolist() if turn_rewards else []
        line["turn_rewards"] = [
            (at, turn_rewards[place])
            for at, place in enumerate(held)
            if place in turn_rewards and line["loss_mask"][at]
        ]
        if own := [each.logged() for each in in_branch(images, places)]:
            line["images"] = own
        if len(branches) > 1:
            runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
            line["spans"] = [(int(run[0]), int(run[-1]) + 1) for run in runs]
        yield line


def _checked(line: dict[str, Any]) -> dict[str, Any]:
    if missing := [name for name in ("group", *_TOKEN_KEYS) if name not in line]:
        raise ValueError(f"it has no {', '.join(missing)}")
    if len({len(line[name]) for name in _TOKEN_KEYS}) > 1:
        raise ValueError(f"{', '.join(_TOKEN_KEYS)} differ in length")
    mask = line["loss_mask"]
    if mask[0] or not (any(mask) or "spans" in line):
        raise ValueError("loss_mask must start with 0 and hold a 1")
    for at, reward in line.get("turn_rewards", ()):
        if not (at > 0 and mask[at] and math.isfinite(reward)):
            raise ValueError("turn_rewards must be numbers, on sampled tokens")
    if not all({"role", "content"} <= message.keys() for message in line.get("turns", ())):
        raise ValueError("each of turns needs a role and a content")
    if line.get("reward") is not None:  # The roles will add theirs again.
        line["reward"] -= line.get("extra_reward") or 0
    return line


def _joined(lines: Sequence[dict[str, Any]]) -> Episode:
    """Build the episode whose branches these lines are."""
    spans = [line.get("spans", [(0, len(line["tokens"]))]) for line in lines]
    length = max(end for own in spans for _, end in own)
    if length > sum(len(line["tokens"]) for line in lines):
        raise ValueError("a branch of its episode is missing")
    arrays, parents = Episode.of([0] * length).arrays, np.full(length, -2)
    turn_rewards: dict[int, float] = {}
    images: list[ImageSpan] = []
    for line, own in zip(lines, spans, strict=True):
        places = np.concatenate([np.arange(start, end) for start, end in own])
        for name in ("tokens", "logprobs", "versions"):
            arrays[name][places] = line[name]
        arrays["loss_mask"][places] |= np.array(line["loss_mask"], np.bool_)
        parents[places] = np.append(-1, places[:-1])
        images += (ImageSpan.of_log(each).at(places) for each in line.get("images", ()))
        for at, reward in line.get("turn_rewards", ()):
            turn_rewards[int(places[at])] = turn_rewards.get(int(places[at]), 0) + reward
    if (parents == -2).any() or not arrays["loss_mask"].any():
        raise ValueError("a branch of its episode is missing")
    if len(lines) > 1:
        arrays["parents"] = parents.astype(np.int32)
    names = (*_HEADER_KEYS, *_ROW_KEYS, *_AGENT_KEYS)
    header = {name: lines[0][name] for name in names if name in lines[0]}
    episode = Episode(arrays, turn_rewards=turn_rewards, **header)
    episode.add_images(images)
    return episode
