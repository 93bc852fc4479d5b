"""Checking that a folder or URL can hold a new run, and finding a stored run's checkpoint."""

import contextlib
import functools
import re
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import fsspec

from hybridrl.cluster.session import on_every_node
from hybridrl.core import run_files
from hybridrl.core.config.checkpoint import checked_url
from hybridrl.core.errors import InputError
from hybridrl.outputs.checkpoints.publishing import url_of_run
from hybridrl.outputs.checkpoints.store import MANIFEST, CheckpointStore, Manifest, verified
from hybridrl.outputs.storage import StorageError, StoragePath

_VISIBLE_WITHIN_S = 10.0
_WRITTEN = (
    *(run_files.METRICS, run_files.PLAN, run_files.REPORT),
    *(run_files.CHANGES, run_files.TRACE, run_files.TRACKER_ID),
)


def check_url(url: str, on_nodes: bool = False) -> None:
    """Check that the driver, or with `on_nodes` every node too, can keep checkpoints at `url`."""
    with probe_file("checkpoint.url", url) as probe:
        faults = on_every_node(functools.partial(_fault_on_this_node, probe)) if on_nodes else []
    if fault := next(filter(None, faults), None):
        raise InputError(fault)


def check_unused(store: CheckpointStore) -> None:
    """Check that a new run in `store`, which has no checkpoint, would overwrite nothing."""
    here = CheckpointStore(store.run_dir)
    earlier = CheckpointStore(store.run_dir, url_of_run(store.run_dir))
    if store.url and here.steps():
        raise InputError(
            f"checkpoint.url: the run's checkpoints are in {here.folder}, and {store.url} has "
            "none. Copy the run's folder there, or drop the key."
        )
    if earlier.url and earlier.url != store.url and earlier.steps():
        raise InputError(
            f"run.dir: {store.run_dir} belongs to the run at {earlier.url}. Set checkpoint.url to "
            "that, or use another folder."
        )
    for each in (here, store):
        if (each.root / run_files.MODEL).exists():
            raise InputError(
                f"{each.key}: {each.root} has a model/ but no checkpoint to resume from, and a new "
                "run would overwrite it. Use another folder."
            )
    for each in (here, store) if store.url else (here,):
        if theirs := next((x for x in _in_the_way(each.root) if not each.files.owns(x)), None):
            raise InputError(
                f"{each.key}: {each.root / theirs} is another program's, and a run writes to that "
                "name. Use another folder."
            )


def _in_the_way(root: StoragePath) -> Iterator[str]:
    """List what `root` holds under names that a run writes, or would take for its own."""
    yield from (name for name in root.names() if name in _WRITTEN)
    for name in (root / run_files.ROLLOUTS).names():
        if re.fullmatch(r"\d{6}\.jsonl", name):
            yield f"{run_files.ROLLOUTS}/{name}"
    for name in (root / run_files.EVALS).names():
        summary = f"{run_files.EVALS}/{name}/{run_files.SUMMARY}"
        if run_files.is_step_name(name) and (root / summary).exists():
            yield summary
    for name in (root / run_files.CHECKPOINTS).names():
        if run_files.is_step_name(name):
            yield f"{run_files.CHECKPOINTS}/{name}"


def _check_client(url: str) -> None:
    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise InputError(
            f"fsspec knows no {protocol}://. Use s3://, gs://, az:// or file://, say."
        ) from None
    except ImportError as error:
        fix = "Install hybridrl's `s3` extra: pip install s3fs" if "s3fs" in str(error) else error
        raise InputError(f"{protocol}:// needs a package that is missing. {fix}.") from None


@contextlib.contextmanager
def probe_file(key: str, url: str) -> Iterator[StoragePath]:
    """Write, list and read a new file at `url`, yield it, and delete it. Errors name `key`."""
    probe = StoragePath(url) / f".probe-{uuid.uuid4().hex}"
    with _refused(key, url, "write to"):
        probe.write(b"probe")
    try:
        with _refused(key, url, "list and read"):
            if probe.name not in probe.parent.names() or probe.read() != b"probe":
                raise StorageError("a new file did not come back")
        yield probe
    finally:
        with _refused(key, url, "delete from"):
            probe.remove()
            if probe.exists():
                raise StorageError("a deleted file is still there")


def is_visible(probe: StoragePath) -> bool:
    """Tell whether this node sees another's file. A network disk may take a moment to show it."""
    deadline = time.monotonic() + (_VISIBLE_WITHIN_S if probe.on_disk else 0)
    while True:
        with contextlib.suppress(StorageError):
            if probe.name in probe.parent.names():
                return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.2)


def _fault_on_this_node(probe: StoragePath) -> str | None:
    """Say why this process cannot use the folder in which the driver has left `probe`, if so."""
    url = str(probe.parent)
    try:
        with probe_file("checkpoint.url", url):
            if not is_visible(probe):
                raise InputError(
                    f"checkpoint.url: {url} is not the folder that the driver sees there. Name one "
                    "that all nodes share, such as s3://bucket/run."
                )
    except InputError as error:
        return f"On the node {socket.gethostname()}: {error}"
    return None


@contextlib.contextmanager
def _refused(key: str, url: str, action: str) -> Iterator[None]:
    try:
        if "://" in url:
            _check_client(url)
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except (StorageError, OSError) as error:
        fix = (
            "Check that the bucket or folder exists, and that you may write, read, list and delete"
        )
        if url.startswith("s3"):
            fix += ". Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and outside AWS also "
            fix += "AWS_ENDPOINT_URL"
        raise InputError(f"{key}: cannot {action} {url}: {error}. {fix}.") from None


def store_of(target: str) -> CheckpointStore:
    """Return the store of a run that is named by its folder or its URL."""
    place = _place_of(target)
    return CheckpointStore(Path(), place) if "://" in place else CheckpointStore(place)


def _place_of(target: str) -> str:
    """Check a URL. For a folder whose run keeps its checkpoints at a URL, return that."""
    if "://" in target:
        try:
            _check_client(checked_url(target))
        except ValueError as error:
            raise InputError(f"Not a usable URL: {error}.") from None
    elif not CheckpointStore(target).steps():
        return url_of_run(Path(target)) or target
    return target


def find_checkpoint(target: str, step: str | None = None) -> tuple[StoragePath, Manifest]:
    """Find a checkpoint in a run's folder, URL or own folder. `step` is a number or `best`."""
    target = _place_of(target)
    try:
        return _find_checkpoint(StoragePath(target), step)
    except StorageError as error:
        raise InputError(f"Cannot read {target}: {error}. Check your rights to it.") from None


def folder_for_results(target: str) -> Path:
    """Return the run's folder on this machine. A URL gets one under `runs/`."""
    place = StoragePath(target if "://" in target else str(Path(target).expanduser().resolve()))
    run = place.parent.parent if (place / MANIFEST).exists() else place
    return run.on_disk or Path("runs", run.name)


def run_of(place: StoragePath) -> StoragePath:
    """Return the run that a checkpoint lies in, by its path alone. Any other place is itself."""
    is_inside = place.parent.name in (run_files.CHECKPOINTS, run_files.WEIGHTS)
    return place.parent.parent if is_inside and run_files.is_step_name(place.name) else place


def _find_checkpoint(path: StoragePath, step: str | None) -> tuple[StoragePath, Manifest]:
    if (path / MANIFEST).exists():
        if step is not None:
            raise InputError(f"--step {step}: {path} is one checkpoint. Name the run's folder.")
        return path, verified(path)
    store = CheckpointStore(path.url)
    places = {x: each.path(x) for each in (store.of_weights(), store) for x in each.steps()}
    if not places:
        run = run_of(path)
        others = ", ".join(map(str, CheckpointStore(run.url).steps()))
        fix = f"The run has steps {others}." if others else ""
        fix = fix or "Name a run's folder, or one of its checkpoints."
        raise InputError(f"{path} has no checkpoint. {fix}")
    if step is None:
        if latest := store.latest():
            return store.path(latest.step), latest
        step = str(max(places))
    elif step == "best":
        named = (each.recipe["checkpoint"]["best"] for each in reversed(store.manifests()))
        if not (best := store.best(next(filter(None, named), None))):
            raise InputError("--step best needs a run that was trained with checkpoint.best.")
        step = str(best[1])
    if not step.isdigit() or int(step) not in places:
        raise InputError(f"--step {step}: {path} has steps {', '.join(map(str, sorted(places)))}.")
    return places[int(step)], verified(places[int(step)])
