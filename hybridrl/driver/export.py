"""Exporting checkpoints as Hugging Face folders, and pushing them to the hub during a run."""

import contextlib
import copy
import logging
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.tokenizer import load_tokenizer
from hybridrl.core import run_files
from hybridrl.core.config.recipe import Recipe, StoredRecipe, TrackingSettings
from hybridrl.core.errors import InputError
from hybridrl.core.processes import in_background, module_that_dies_with_us
from hybridrl.driver import export_defaults, models
from hybridrl.driver.seeing import possible_vision
from hybridrl.outputs.checkpoints.export import export
from hybridrl.outputs.checkpoints.publishing import Mirror, export_to_run, exported_files
from hybridrl.outputs.checkpoints.store import CheckpointStore, Manifest
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.storage import StoragePath
from hybridrl.tasks.data.templates import read_chat_template

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 10.0
_LOG = Path(run_files.LOGS, "push.log")
_EXPORTED = {
    "algorithm": ("name",),
    "run": ("seed",),
    "data": ("chat_template", "system_prompt", "prompt_template", "max_image_pixels"),
    "rollout": ("temperature", "top_p", "top_k", "stop_strings", "stop_tokens", "max_new_tokens"),
}
"""The settings that an export records. The others may name files and code that are gone."""


def export_final_model(
    recipe: Recipe, source: ModelSource, tokenizer: Any, store: CheckpointStore, last: Manifest
) -> list[str]:
    """Export `last` into the run's `model/` unless it is there, and return the files' names."""

    def write(folder: Path) -> None:
        _write(store.path(last.step), last, recipe, source, copy.copy(tokenizer), folder)

    names = exported_files(OwnFiles(store.run_dir), run_files.MODEL, last)
    names = names or export_to_run(write, store.run_dir, run_files.MODEL, last)
    Mirror(store).upload_model(last)
    return names


def export_checkpoint(
    checkpoint: StoragePath | None,
    manifest: Manifest,
    target: Path,
    adapter: bool,
    overrides: Iterable[str] | Mapping[str, Any],
    dtype: str | None = None,
) -> None:
    """Export a checkpoint into `target`, with the initial model that its recipe names.

    With no checkpoint, the weights are those of step 0.
    """
    stored = manifest.recipe
    needed = {"model": stored["model"]}
    for section, keys in _EXPORTED.items():
        needed[section] = {key: x for key, x in stored.get(section, {}).items() if key in keys}
    arguments = stored["data"].get("chat_template_args", {})
    needed["data"]["chat_template_args"] = export_defaults.public(arguments)
    recipe = StoredRecipe.load(needed, overrides)
    source = models.policy_source(recipe.model, weights=True, seed=recipe.run.seed)
    if models.fingerprint(source) != manifest.fingerprints["model"]:
        commit = manifest.model_commit
        raise InputError(
            f"model.path: {recipe.model.path} is not the model that this run started from. "
            f"Add {f'model.revision={commit}, or ' if commit else ''}model.path=... to say where "
            "that one is now."
        )
    if checkpoint is None:
        source = replace(source, lora=None)
    if recipe.algorithm.name == "reward_model":
        source = replace(source, head="score")
    if not isinstance(vision := possible_vision(recipe, source), str):
        source = replace(source, vision=vision)
    folder = models.tokenizer_folder(recipe.model, source)
    tokenizer = load_tokenizer(folder, recipe.model.trust_remote_code)
    _write(checkpoint, manifest, recipe, source, tokenizer, target, adapter, dtype)


def _write(
    checkpoint: StoragePath | None,
    manifest: Manifest,
    recipe: Recipe,
    source: ModelSource,
    tokenizer: Any,
    folder: Path,
    adapter: bool = False,
    dtype: str | None = None,
) -> None:
    """Write the weights, with the run's RoPE, chat template, endings and sampling."""
    data, defaults = recipe.data, manifest.template_defaults
    if defaults is None:  # An older checkpoint. Its tools are known only to the user's code.
        defaults = export_defaults.template_defaults(tokenizer, data)
    template = read_chat_template(data.chat_template) or tokenizer.chat_template
    tokenizer.chat_template = export_defaults.with_defaults(template, defaults)
    # A frozen tower is copied from the initial model, as are all tensors that were not trained.
    vision = source.vision
    trained = vision if vision and vision.is_trained else None
    source = replace(source, long_rope=manifest.long_rope, vision=trained)
    adapter_of = recipe.model.path if adapter else None
    endings = manifest.stop_tokens or models.stop_tokens(
        source, tokenizer, recipe.rollout.stop_tokens
    )
    if source.head == "score":
        tokenizer = copy.deepcopy(tokenizer)  # A shallow copy shares its special tokens.
        tokenizer.pad_token = export_defaults.classifier_pad_token(tokenizer, source, endings)
    export(checkpoint, source, tokenizer, folder, adapter_of, manifest.computed_in, dtype)
    if vision and vision.max_pixels:
        vision.save_bound(folder)
    if source.head == "tokens":
        export_defaults.write_generation_config(folder, source, recipe, endings)
    export_defaults.write_model_card(folder, recipe, adapter)


def pushing_checkpoints(
    settings: TrackingSettings, folder: Path, saved_steps: Callable[[], list[int]]
) -> contextlib.AbstractContextManager[None]:
    """Push the newest checkpoint in the background, while the block runs.

    Pushes that are slower than the saves skip some. One under way is killed when the block ends,
    so that it cannot overwrite the final model.
    """
    if not (repository := settings.push_to) or settings.push_at == "end":
        return contextlib.nullcontext()

    def watch(ended: threading.Event) -> None:
        tried = _last_pushed(folder, repository)
        while not ended.wait(_LOOK_EVERY_S):
            try:
                if (newest := max(saved_steps(), default=0)) not in (0, tried):
                    tried = newest
                    _push(folder, newest, repository, ended)
            except Exception as error:  # A store's client may raise anything.
                log.warning(f"A checkpoint was not pushed, and the run goes on: {error}")

    return in_background(watch)


def _push(folder: Path, step: int, repository: str, ended: threading.Event) -> None:
    """Run `hybridrl export --push` as a subprocess, so that the driver never holds weights."""
    path = folder / _LOG
    path.parent.mkdir(exist_ok=True)
    scratch = tempfile.mkdtemp(prefix=run_files.UNFINISHED, dir=folder)
    command = [*module_that_dies_with_us("hybridrl"), "export", str(folder), f"--step={step}"]
    command += [f"--output={scratch}/model", f"--push={repository}"]
    try:
        with path.open("a") as file:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=file)
        while process.poll() is None and not ended.wait(0.2):
            pass
        process.kill()
        status = process.wait()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if status == 0:
        log.info(said := f"Step {step} is on the hub, in {repository}.")
        with contextlib.suppress(OSError), path.open("a") as file:
            print(said, file=file)
    elif not ended.is_set():
        last = path.read_text(errors="replace").strip().rpartition("\n")[2]
        cause = last if status > 0 else f"Signal {-status} ended the push."
        log.warning(f"Step {step} was not pushed, and the run goes on. {cause} See {path}.")


def _last_pushed(folder: Path, repository: str) -> int:
    """Read from the log which step an earlier command pushed last, to save exporting it again."""
    with contextlib.suppress(OSError, IndexError):
        pattern = rf"^Step (\d+) is on the hub, in {re.escape(repository)}\.$"
        return int(re.findall(pattern, (folder / _LOG).read_text(errors="replace"), re.M)[-1])
    return 0
