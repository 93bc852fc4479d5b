"""A run's identity: what its checkpoints say of it, and which folder under `runs/` is its own."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from hybridrl.backends.hf.files import hub_commit
from hybridrl.core import plugins
from hybridrl.core.config import secrets
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import HybridRLError
from hybridrl.driver import resume
from hybridrl.driver.branching import misfits
from hybridrl.driver.loop import loop as built_in_loop
from hybridrl.driver.user_code import UserCode
from hybridrl.outputs.checkpoints.publishing import url_of_run
from hybridrl.outputs.checkpoints.store import CheckpointStore, Manifest
from hybridrl.outputs.run_dir import placed_in

if TYPE_CHECKING:
    from hybridrl.driver.preflight import Preflight

log = logging.getLogger(__name__)


def first_manifest(prepared: "Preflight", loop: Callable[..., None], code: UserCode) -> Manifest:
    """Return what every checkpoint of this command says of the run, with no step done."""
    from hybridrl.driver.export_defaults import template_defaults  # It imports PyTorch.

    recipe, versions = prepared.recipe, {}
    policy, choices = prepared.sources["policy"], prepared.plan.choices
    for package in ("hybridrl", "torch", "transformers", *["peft"] * bool(recipe.model.lora_rank)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    stored, sampling = resume.spelled_out(recipe), recipe.eval.model_dump(exclude={"every"})
    with_tools = prepared.agent_loop.chat if prepared.agent_loop else None
    return Manifest(
        step=0,
        prompts_consumed=0,
        recipe=stored,
        fingerprints=prepared.fingerprints | secrets.fingerprints_of_variables(recipe.model_dump()),
        metrics={},
        state={},
        loop=None if loop is built_in_loop else plugins.name_of(loop),
        code=code.hashes,
        definitions=code.definitions,
        evaluations={
            name: _hash([sampling, [(x.messages, x.answer, x.columns) for x in prompts]])
            for name, prompts in prepared.prompts.eval.items()
        },
        data_rules=1 if prepared.first_rules else 2,
        origin=prepared.trunk.origin if prepared.trunk else None,
        run_id=uuid.uuid4().hex,
        model_commit=hub_commit(policy.folders[-1]),
        dtype=choices.dtype,
        layout=prepared.plan.layout_by_key,
        long_rope=policy.for_length(choices.max_tokens).long_rope,
        stop_tokens=list(prepared.stop_tokens),
        template_defaults=template_defaults(prepared.tokenizer, recipe.data, with_tools),
        versions=versions,
    )


def default_run_dir(prepared: "Preflight", loop: Callable[..., None], code: UserCode) -> Path:
    """Return the folder whose every step this command would have trained too, or else a new one.

    Runs are found by what their checkpoints say, so an upgrade finds them under any hash.
    """
    recipe, _ = placed_in(Path("runs"), prepared.recipe)
    first, steps = first_manifest(replace(prepared, recipe=recipe), loop, code), prepared.steps
    stem, folders = _stem_of(recipe), _default_folders(recipe)
    if url := first.recipe["checkpoint"]["url"]:  # The URL names the run.
        here = (folder for folder in folders if url_of_run(folder) == url)
        return next(here, Path("runs", stem + _hash(url)[:6]))
    runs = {folder: saved for folder in folders if (saved := _newest_in(folder))}
    same = [folder for folder, saved in runs.items() if not _differences(saved, first, steps)]
    if same:
        return max(same, key=lambda folder: runs[folder].step)
    if runs:
        nearest = min(runs, key=lambda folder: _distance(runs[folder], first, steps))
        _say_how_to_continue(nearest, runs[nearest], first, steps)
    names = (Path("runs", stem + digest) for digest in _hashes_of(first))
    return next(folder for folder in names if folder not in runs)


def _differences(saved: Manifest, first: Manifest, steps: int) -> list[str]:
    falling = first.recipe["train"]["lr_schedule"] != "constant"
    found = resume.refusals(saved, first)
    found += map(str, resume.changes_in_learning(saved, first))
    if saved.step > steps:
        found.append(f"it has {saved.step} steps, and this command asks for {steps}")
    earlier = (x for x in saved.changes if resume.changes_learning(x["key"], falling))
    return found or [f"{x['key']} changed in its step {x['step']}" for x in earlier]


def _distance(saved: Manifest, first: Manifest, steps: int) -> tuple[int, int]:
    return len(resume.refusals(saved, first)), len(_differences(saved, first, steps))


def _say_how_to_continue(folder: Path, saved: Manifest, first: Manifest, steps: int) -> None:
    differences = _differences(saved, first, steps)
    lines = [f"This command starts a new run, since {folder} differs:", *differences[:5]]
    text = "\n  ".join(lines)
    if not resume.refusals(saved, first):
        longer = f", and set train.steps above {saved.step}" * (saved.step >= steps)
        text += f"\nTo continue that run instead, add run.dir={folder}{longer}."
    elif saved.fingerprints["model"] == first.fingerprints["model"] and not misfits(saved, first):
        longer = f" train.steps={saved.step + steps}" * (saved.step >= steps)
        text += f"\nTo branch from that run instead, add run.start_from={folder}{longer}"
    log.info(text)


def _hashes_of(first: Manifest) -> Iterator[str]:
    """Yield names that differ between runs that start at once, and suit one with no checkpoint."""
    falling = first.recipe["train"]["lr_schedule"] != "constant"
    settings = {
        key: value
        for key, value in resume.comparable(first).items()
        if resume.is_lasting(key) or resume.changes_learning(key, falling)
    }
    for number in itertools.count():
        yield _hash([settings, first.fingerprints, first.definitions, number])[:6]


def _hash(value: object) -> str:
    text = json.dumps(value, skipkeys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _stem_of(recipe: Recipe) -> str:
    return f"{Path(os.path.abspath(recipe.model.required_path())).name}-{recipe.algorithm.name}-"


def _default_folders(recipe: Recipe) -> list[Path]:
    """List those of the same model and algorithm, the latest first."""
    name = re.compile(rf"{re.escape(_stem_of(recipe))}[0-9a-f]{{6}}")
    folders = [each for each in Path("runs").glob("*") if name.fullmatch(each.name)]
    return sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)


def _newest_in(folder: Path) -> Manifest | None:
    with contextlib.suppress(HybridRLError, IndexError):
        saved = CheckpointStore(folder).manifests()[-1]
        resume.comparable(saved)  # A later release may have written it.
        return saved
    return None


def may_be_under_first_rules(recipe: Recipe) -> bool:
    """Tell from the settings alone, since the rules must be chosen before the data is loaded."""
    if recipe.checkpoint.url:
        newest = CheckpointStore(Path(), recipe.checkpoint.url).newest_manifest()
        return bool(newest and newest.data_rules == 1)
    if recipe.run.dir:
        return False
    for saved in filter(None, map(_newest_in, _default_folders(recipe))):
        if saved.data_rules == 1:
            same = replace(saved, recipe=resume.spelled_out(placed_in(Path(), recipe)[0]))
            if not (resume.refusals(saved, same) or resume.changes_in_learning(saved, same)):
                return True
    return False
