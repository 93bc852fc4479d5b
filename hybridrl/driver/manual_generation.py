"""Generating from a run or a model: an evaluation, on the caller's prompts and with no reward."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybridrl.core.config import loading
from hybridrl.core.config.recipe import Recipe, StoredRecipe
from hybridrl.core.errors import InputError
from hybridrl.core.run_files import json_rows
from hybridrl.driver.manual_evaluation import evaluate_stored
from hybridrl.outputs.monitoring.logged_rows import by_episode
from hybridrl.outputs.monitoring.summary import responses_file

_SET = "prompts"


def generate_stored(
    target: str | Path | Mapping[str, Any],
    step: str | None,
    overrides: Mapping[str, Any],
    prompts: Any,
) -> list[str]:
    if step == "all" or "," in (step or ""):
        raise InputError(f"step={step}: generate takes one step, as a number or 'best'.")
    rows, is_bare = _rows_of(prompts)
    if not len(rows):
        return []
    samples = 1

    def on_these_prompts(recipe: Recipe) -> Recipe:
        nonlocal samples
        if recipe.algorithm.name == "reward_model":
            raise InputError("A reward model gives scores, and cannot generate.")
        samples = recipe.eval.samples
        kept = "model", "data", "scoring", "environment", "rollout", "eval", "cluster", "run"
        # Section by section, since a recipe of SFT would leave out the keys of sampling.
        values = {name: getattr(recipe, name).model_dump() for name in kept}
        values["data"] |= {"train": None, "eval": {"name": _SET, "rows": rows}, "eval_fraction": 0}
        values["data"] |= {"columns": {}} if is_bare else {}
        for key in ("max_row_tokens", "min_reward"):
            values["data"].pop(key, None)
        return loading.validate(StoredRecipe, values | {"reward": _no_reward})

    def is_no_score(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(f"eval {_SET} ")

    scores = logging.getLogger("hybridrl.outputs.monitoring.metrics")
    scores.addFilter(is_no_score)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            found = evaluate_stored(target, step, overrides, Path(scratch), adapt=on_these_prompts)
            episodes = list(by_episode(json_rows(responses_file(Path(scratch), _SET))))
    finally:
        scores.removeFilter(is_no_score)
    if too_long := found[f"eval/{_SET}/too_long"]:
        raise InputError(
            f"{too_long} of the {len(rows)} prompts are too long. Shorten them, lower "
            "eval.max_new_tokens, or raise data.max_prompt_tokens."
        )
    if len(episodes) != len(rows) * samples:
        raise InputError("Some of the prompts are empty. Leave them out.")
    return [first["response"] for first, *_ in episodes]


def _no_reward(response: str) -> float:
    return 0.0


def _rows_of(prompts: Any) -> tuple[Any, bool]:
    """Return the prompts as rows, and whether they came without columns."""
    is_list = isinstance(prompts, list | tuple)
    is_a_chat = is_list and any(isinstance(x, Mapping) and "role" in x for x in prompts[:1])
    if isinstance(prompts, str | Mapping) or is_a_chat:
        prompts = [prompts]
    elif hasattr(prompts, "columns") or hasattr(prompts, "features"):
        return prompts, False
    prompts = list(prompts)
    rows = [each if isinstance(each, Mapping) else {"prompt": each} for each in prompts]
    return rows, not any(isinstance(each, Mapping) for each in prompts)
