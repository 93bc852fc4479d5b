"""The `checkpoints/` folder, in which a checkpoint is complete or absent.

On a disk it is written under another name, and renamed. An object store cannot rename, so there a
checkpoint is written in place and counts once it has its manifest, which comes last and goes first.
"""

import contextlib
import json
import logging
import os
import re
import socket
import uuid
import zlib
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.errors import InputError, RunError
from hybridrl.core.run_files import MANIFEST
from hybridrl.outputs.monitoring.statistics import merit_of
from hybridrl.outputs.ownership import OwnFiles, set_aside, unused
from hybridrl.outputs.storage import StoragePath

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CHECKSUM = ".crc"
"""Ends the name of the file in which a rank leaves a shard's size and CRC-32 for the driver."""

_OF_A_RANK = re.compile(r"(__\d+_\d+\.distcp|\.metadata)(\.crc|\.tmp)?")
_THIS_PROCESS = f"{socket.gethostname()} {uuid.uuid4().hex}".encode()


class DamagedCheckpoint(InputError):
    pass


class Superseded(RunError):
    """A run that was started later has taken the URL over."""


@dataclass(frozen=True)
class Manifest:
    step: int
    prompts_consumed: int
    recipe: dict[str, Any]
    """The recipe, with the values that empty keys stood for, such as the preset's."""
    fingerprints: dict[str, str]
    """Hashes of the initial models and of the data, by the recipe key that names them."""
    metrics: dict[str, Any]
    state: dict[str, Any]
    """`Run.state`, which a user's loop keeps from step to step."""
    prompts_owed: list[int] = field(default_factory=list)
    """The consumed prompts that were still in flight. A resumed run starts with them."""
    steering: Any = None
    """What else decides the coming prompts, such as their pass rates."""
    loop: str | None = None
    """The name of a user's loop."""
    code: dict[str, str] = field(default_factory=dict)
    """For each of the user's functions and classes, as `file.py:name`, a hash of its file."""
    definitions: dict[str, str] = field(default_factory=dict)
    """For each of those, a hash of what it does, which comments do not change."""
    evaluations: dict[str, str] = field(default_factory=dict)
    """For each evaluation set, a hash of its prompts and of how they are sampled."""
    changes: list[dict[str, Any]] = field(default_factory=list)
    """Each change on a resume so far: its `key`, `from`, `to`, and the first `step` it held for."""
    data_rules: int = 1
    """The version of the rules by which the run chooses its rows and names its sets."""
    origin: dict[str, Any] | None = None
    """A branch's trunk: its `checkpoint`, `step` and `checksum`, what it was `named_as`, and the
    step since which the data has been the same, `data_since`."""
    last_gain: dict[str, Any] | None = None
    """The best `merit` so far `of` what `checkpoint.best` names, and its `step`."""
    weights_only: bool = False
    """Whether it has the policy's weights alone, so that no run can resume from it."""
    run_id: str | None = None
    """Tells the run from others of its name."""
    model_commit: str | None = None
    """The initial model's commit, if it is from the hub."""
    dtype: str | None = None
    """The type that the step was computed in."""
    layout: dict[str, int] = field(default_factory=dict)
    """The sizes that the layout's keys came to, and `cluster.devices`."""
    long_rope: bool | None = None
    """Whether a LongRoPE model was trained with its long frequencies."""
    stop_tokens: list[int] = field(default_factory=list)
    """Every token that ended a response."""
    template_defaults: str | None = None
    """Jinja that goes in front of an export's chat template, to prompt as the run did."""
    versions: dict[str, str] = field(default_factory=dict)
    """The versions of the packages that wrote it."""
    files: dict[str, list[int]] = field(default_factory=dict)
    """Each file's size and CRC-32."""
    format_version: int = FORMAT_VERSION

    @property
    def computed_in(self) -> str:
        """Name the policy's dtype. A checkpoint that has none stands for its float32 weights."""
        return self.dtype or self.recipe["model"]["dtype"].replace("auto", "float32")


def read_manifest(checkpoint: StoragePath) -> Manifest:
    try:
        values = json.loads((checkpoint / MANIFEST).read())
        if (version := values["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{checkpoint} has format version {version}, and this hybridrl reads up to "
                f"{FORMAT_VERSION}. Upgrade hybridrl."
            )
        if values.pop("crc32") != _crc_of(values):
            raise ValueError("its checksum is wrong")
        # A later release may add fields without a new format version.
        return Manifest(**{x.name: values[x.name] for x in fields(Manifest) if x.name in values})
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{checkpoint} is damaged: {MANIFEST}: {error}.") from None


def verified(checkpoint: StoragePath) -> Manifest:
    manifest = read_manifest(checkpoint)
    for name, found in _describe(checkpoint, manifest.files, _by_reading).items():
        if found != manifest.files[name]:
            fault = "has changed" if found else "is missing"
            raise DamagedCheckpoint(f"{checkpoint} is damaged: {name} {fault}.")
    return manifest


class CheckpointStore:
    def __init__(
        self, run_dir: Path | str, url: str | None = None, kind: str = run_files.CHECKPOINTS
    ) -> None:
        self.run_dir, self.url = Path(run_dir), url
        self.key = "checkpoint.url" if url else "run.dir"
        self.root = StoragePath(url or str(run_dir))
        self.folder = self.root / kind
        self.files = OwnFiles(self.root)

    def of_weights(self) -> "CheckpointStore":
        """Return the store of the steps that are kept as weights alone. No resume looks there."""
        return CheckpointStore(self.run_dir, self.url, run_files.WEIGHTS)

    def with_weights(self) -> list[tuple[StoragePath, Manifest]]:
        """List every step that has weights, oldest first. A whole checkpoint goes before those."""
        stores = self.of_weights(), self
        found = {x.step: (store.path(x.step), x) for store in stores for x in store.manifests()}
        return [found[step] for step in sorted(found)]

    def path(self, step: int) -> StoragePath:
        return self.folder / run_files.step_name(step)

    def partial(self, step: int) -> StoragePath:
        return StoragePath(f"{self.path(step)}.partial") if self.root.on_disk else self.path(step)

    def steps(self) -> list[int]:
        """List the checkpoints' steps. On a disk, one that has lost its manifest is damaged."""
        signs = (MANIFEST, "policy/.metadata") if self.root.on_disk else (MANIFEST,)
        steps = sorted(int(name) for name in self.folder.names() if run_files.is_step_name(name))
        return [x for x in steps if any((self.path(x) / sign).exists() for sign in signs)]

    def manifests(self) -> list[Manifest]:
        """Read the intact manifests, oldest first, without verifying any shard."""
        found = []
        for step in self.steps():
            with contextlib.suppress(DamagedCheckpoint):
                found.append(replace(read_manifest(self.path(step)), step=step))
        return found

    def newest_manifest(self) -> Manifest | None:
        return next(reversed(self.manifests()), None)

    def latest(self) -> Manifest | None:
        """Return the newest checkpoint whose files are all intact."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                if (manifest := verified(self.path(step))).weights_only:
                    raise DamagedCheckpoint(f"{self.path(step)} has weights alone.")
                return manifest
            except DamagedCheckpoint as error:
                if step == steps[0]:
                    raise InputError(
                        f"{error} There is no earlier one. Restore it, or use a new {self.key}."
                    ) from None
                log.warning(f"{error} Using the one before it.")
        return None

    def best(self, metric: str | None, like: Manifest | None = None) -> tuple[float, int] | None:
        """Return the highest `merit_of` that `metric` had, and the first step that reached it.

        If the metric's evaluation set has changed, only its version in `like` counts, or else the
        newest one.
        """
        manifests = self.manifests() if metric else []
        scored = [each for each in manifests if merit_of(metric, each.metrics) is not None]
        naming = (x for x in (like, *reversed(manifests)) if x and _judged_by(x)[0] == metric)
        best_is = next((_judged_by(each)[1] for each in naming), "auto")
        return _best_like(like or scored[-1], str(metric), best_is, scored) if scored else None

    def claim(self) -> None:
        """Take the URL over from earlier runs. A lock would keep out a lost node's successor."""
        if self.url:
            (self.root / ".owner").write(_THIS_PROCESS)

    def check_owner(self) -> None:
        file = self.root / ".owner"
        if self.url and file.exists() and (owner := file.read()) != _THIS_PROCESS:
            raise Superseded(
                f"A run on {owner.decode().partition(' ')[0]} has taken over {self.url}, so this "
                "one stops. Give each run a checkpoint.url of its own."
            )

    def clear_after(self, step: int) -> None:
        """Delete unfinished saves. Set aside the damaged ones that a resume has passed over."""
        self.clear_unfinished()
        for later in (each for each in self.steps() if each > step):
            self.path(later).move_to(unused(self.folder, f"{self.path(later).name}.damaged"))
        weights = self.of_weights()
        weights.clear_unfinished()
        for each in (x for x in weights.manifests() if x.step > step):  # They are trained again.
            if each.weights_only and each.run_id in {x.run_id for x in self.manifests()}:
                weights.delete(each.step)
            else:  # They may be all that is left of another run.
                place = weights.path(each.step)
                place.move_to(unused(weights.folder, f"{place.name}.earlier"))

    def clear_unfinished(self) -> None:
        self.check_owner()
        for name in self.folder.names():
            number, _, ending = name.partition(".")
            if run_files.is_step_name(number) and (place := self.partial(int(number))).name == name:
                has_manifest = (place / MANIFEST).exists()
                if has_manifest and not ending:
                    self.files.release(self._name_of(place))
                elif has_manifest or self.files.entry(self._name_of(place)):
                    self._remove(place)

    def begin(self, step: int) -> StoragePath:
        """Mark and return the folder into which the ranks write the checkpoint of `step`."""
        if self.path(step).exists() and (self.root.on_disk or self.path(step).names()):
            set_aside(self.path(step))
        self.files.claim(self._name_of(self.partial(step)))
        return self.partial(step)

    def commit(self, manifest: Manifest) -> None:
        self.check_owner()
        partial = self.partial(manifest.step)
        roles = partial.names()
        names = [f"{role}/{name}" for role in roles for name in (partial / role).names()]
        # An object store shows PyTorch's `.metadata.tmp` for a moment after its copy has appeared.
        names = [name for name in names if not name.endswith((CHECKSUM, ".tmp"))]
        files = _describe(partial, names, _as_written)
        values = json.loads(json.dumps(asdict(manifest) | {"files": files}))
        text = json.dumps({**values, "crc32": _crc_of(values)}, indent=1)
        self.check_owner()  # Again, since a large checkpoint takes a while to describe.
        (partial / MANIFEST).write(text.encode())
        if folder := partial.on_disk:
            for name in (MANIFEST, *roles, "."):
                flush_to_disk(folder / name)
            partial.move_to(self.path(manifest.step))
            flush_to_disk(folder.parent)
        self.files.release(self._name_of(partial))

    def prune(self, keep: int | str, best_metric: str | None) -> None:
        """Keep the newest, and the best by each metric that any command of the run has named."""
        if isinstance(keep, str):
            return
        manifests = self.manifests()
        named = dict(map(_judged_by, manifests))
        ways = {*map(_judged_by, manifests), (best_metric, named.get(best_metric, "auto"))}
        found = (
            _best_like(x, name, way, manifests) for x in manifests for name, way in ways if name
        )
        best = {step for _, step in filter(None, found)}
        for step in (each.step for each in manifests[:-keep] if each.step not in best):
            self.delete(step)

    def delete(self, step: int) -> None:
        if (folder := self.path(step).on_disk) and folder.is_symlink():
            return  # The user has put it away somewhere, to keep it.
        # It stops counting first, so that half a checkpoint is never taken for one.
        if self.root.on_disk:
            if self.partial(step).exists():
                set_aside(self.partial(step))
            self.path(step).move_to(self.partial(step))
        else:
            self.files.note({self._name_of(self.path(step)): True})
            (self.path(step) / MANIFEST).remove()
        self._remove(self.partial(step))
        if self.root.on_disk and self.partial(step).exists():  # With files of the user's.
            self.partial(step).move_to(self.path(step))

    def _remove(self, checkpoint: StoragePath) -> None:
        """Delete what the ranks and the driver wrote, and leave what the user has put there."""
        roles = [checkpoint / name for name in checkpoint.names()]
        files = [role / x for role in roles for x in role.names() if _OF_A_RANK.fullmatch(x)]
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(StoragePath.remove, files))
        (checkpoint / MANIFEST).remove()
        for folder in (*roles, checkpoint):
            folder.remove_if_empty()
        self.files.release(self._name_of(checkpoint))

    def _name_of(self, checkpoint: StoragePath) -> str:
        return f"{self.folder.name}/{checkpoint.name}"


def evaluation_behind(metric: str, manifest: Manifest) -> str:
    """Name the evaluation set on which `metric` is measured, or nothing."""
    return next((x for x in manifest.evaluations if metric.startswith(f"eval/{x}/")), "")


def _judged_by(manifest: Manifest) -> tuple[str | None, str]:
    settings = manifest.recipe.get("checkpoint", {})
    return settings.get("best"), settings.get("best_is", "auto")


def _best_like(
    one: Manifest, metric: str, best_is: str, manifests: list[Manifest]
) -> tuple[float, int] | None:
    """Return the best merit and step among the checkpoints that were evaluated as `one` was."""
    name = evaluation_behind(metric, one)
    alike = (x for x in manifests if x.evaluations.get(name) in (None, one.evaluations.get(name)))
    found = ((merit_of(metric, x.metrics, best_is), x.step) for x in alike)
    merits = [(merit, step) for merit, step in found if merit is not None]
    return max(merits, key=lambda item: item[0], default=None)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _crc_of(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def _describe(
    checkpoint: StoragePath, names: Collection[str], describe: Callable[[StoragePath], list[int]]
) -> dict[str, list[int]]:
    with ThreadPoolExecutor(16) as pool:
        return dict(zip(names, pool.map(describe, [checkpoint / x for x in names]), strict=True))


def _by_reading(file: StoragePath) -> list[int]:
    size = crc = 0
    try:
        for block in file.blocks():
            size, crc = size + len(block), zlib.crc32(block, crc)
    except FileNotFoundError:
        return []
    return [size, crc]


def _as_written(file: StoragePath) -> list[int]:
    """Read the size and CRC that a rank left, so that no shard passes through the driver."""
    left = StoragePath(f"{file}{CHECKSUM}")
    try:
        found = json.loads(left.read())
    except FileNotFoundError:
        return _by_reading(file)
    left.remove()
    return list(found)
