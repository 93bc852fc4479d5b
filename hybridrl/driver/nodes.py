"""Placing a run's roles on nodes, and checking that each has the folder, models and images."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import huggingface_hub

from hybridrl.backends.hf.files import files_in_use, hub_commit
from hybridrl.backends.hf.hub_calls import cause_of, retried
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.cluster.placement import PlacementSpec
from hybridrl.cluster.pool import ResourcePool
from hybridrl.cluster.worker import HEARTBEAT
from hybridrl.core.config.own_devices import layout_keys
from hybridrl.core.config.recipe import Recipe, layouts_of, roles_of
from hybridrl.core.errors import InputError
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.driver.models import fingerprint
from hybridrl.driver.preflight import Preflight
from hybridrl.outputs.checkpoints.access import is_visible, probe_file

log = logging.getLogger(__name__)


@contextlib.contextmanager
def pool_for(
    prepared: Preflight,
    choices: ResolvedConfig,
    log_dir: Path,
    stop: threading.Event | None = None,
    restarting: bool = False,
) -> Iterator[ResourcePool]:
    """Start the run's devices, and check that the other nodes have its folder and models."""
    recipe, cluster = prepared.recipe, prepared.recipe.cluster
    with ResourcePool(
        choices.devices,
        choices.device_type,
        timeout_s=cluster.timeout_s,
        log_dir=log_dir,
        debug=cluster.debug,
        stop=stop,
        interface=cluster.interface,
        specs=placement_specs(recipe, choices),
        restarting=restarting,
    ) as pool:
        if pool.other_nodes():
            if recipe.run.dir and not recipe.checkpoint.url:
                _check_shared(pool, recipe.run.dir)
            _distribute_models(pool, prepared.sources, prepared.tokenizer_folder)
            _check_images(pool, [str(each.source) for each in prepared.prompts.images])
        yield pool


def placement_specs(recipe: Recipe, choices: ResolvedConfig) -> list[PlacementSpec]:
    """List the roles that have devices of their own, in the order in which they take them."""
    engine = {"rollout.tensor_parallel": choices.engine_tensor_parallel}
    counts, specs = {"policy": choices.policy_devices, **roles_of(recipe)}, []
    for role, layout in (layouts_of(recipe) | {"policy": choices.layout}).items():
        keys, devices = layout_keys(role), counts[role]
        together = {keys["tensor"]: layout.tensor}
        if role == "policy" and not choices.generator_devices:
            together |= engine
        replica = {keys["replicas"]: devices // layout.replicas} if layout.replicas > 1 else {}
        specs.append(PlacementSpec(role, devices, together, rather_together=replica))
    specs.append(PlacementSpec("generator", choices.generator_devices, engine))
    pins = {str(role): nodes for role, nodes in recipe.cluster.role_nodes.items()}
    return [replace(spec, nodes=pins.get(spec.role, ())) for spec in specs if spec.devices]


def _check_shared(pool: ResourcePool, folder: str) -> None:
    with probe_file("run.dir", folder) as probe:
        seen = pool.run_on_other_nodes(partial(is_visible, probe))
    if apart := [node for node, visible in seen.items() if not visible]:
        raise InputError(
            f"run.dir: {folder} is not shared with {', '.join(apart)}, so no checkpoint would be "
            "complete. Use a disk that all nodes mount at that path, or set checkpoint.url."
        )


def _check_images(pool: ResourcePool, paths: list[str]) -> None:
    for path in paths:
        seen = pool.run_on_other_nodes(partial(os.access, path, os.R_OK))
        if apart := [node for node, visible in seen.items() if not visible]:
            raise InputError(
                f"data: the image {path} is not on {', '.join(apart)}. Keep the images on a disk "
                "that all nodes mount, and point HF_ASSETS_CACHE there for those inside data files."
            )


@dataclass(frozen=True)
class ModelFolder:
    """A model's folder as the driver has it."""

    key: str
    path: Path
    sizes: dict[str, int]
    fingerprint: str | None

    @staticmethod
    def of(key: str, path: str, weights: bool) -> "ModelFolder":
        sizes = {file.name: file.stat().st_size for file in files_in_use(path, weights)}
        return ModelFolder(
            key, Path(path), sizes, fingerprint(ModelSource(path)) if weights else None
        )

    def fault(self, token: str | None) -> str | None:
        """Fetch what came from the hub, and say why this node still lacks the folder, if so."""
        cached = self.path.parent.parent
        if hub_commit(self.path):
            try:
                with ThreadPoolExecutor(8) as threads:
                    list(threads.map(partial(self._fetch, cached, token), self._lacking()))
            except Exception as error:  # The hub's client raises many unrelated kinds.
                return (
                    f"cannot fetch it into {cached.parent} ({cause_of(error)}). Every "
                    "node must reach the hub, and be able to write there (HF_HOME)."
                )
        fix = "Copy the folder to the same path on every node, or use a shared disk or a hub name."
        if lacking := self._lacking():
            return f"has no {self.path / lacking[0]} like the driver's. {fix}"
        if self.fingerprint and self.fingerprint != fingerprint(ModelSource(str(self.path))):
            return f"has other weights in {self.path} than the driver. {fix}"
        return None

    def _lacking(self) -> list[str]:
        def size(path: Path) -> int | None:
            return path.stat().st_size if os.access(path, os.R_OK) else None

        return [name for name, wanted in self.sizes.items() if size(self.path / name) != wanted]

    def _fetch(self, cached: Path, token: str | None, name: str) -> None:
        """Download at the driver's commit to the driver's path, which the workers are given."""
        repository = cached.name.removeprefix("models--").replace("--", "/")
        where = {"revision": self.path.name, "cache_dir": cached.parent, "token": token}
        retried(partial(huggingface_hub.hf_hub_download, repository, name, **where))
        print(f"Fetched {repository}/{name}", file=sys.stderr)
        HEARTBEAT.note_progress()


def _distribute_models(pool: ResourcePool, sources: dict[str, ModelSource], tokenizer: str) -> None:
    """Have every node fetch or verify the models' files, before any weights load."""
    keys = {path: role for role, each in reversed(sources.items()) for path in each.folders}
    sections = {"policy": "model", "reference": "model"}
    read = {path for each in sources.values() if each.random_seed is None for path in each.folders}
    folders = [
        ModelFolder.of(f"{sections.get(role, role)}.path", path, weights=path in read)
        for path, role in keys.items()
    ]
    if tokenizer not in keys:
        folders.append(ModelFolder.of("model.tokenizer", tokenizer, weights=False))
    log.info("Checking that every node has the model.")
    for folder in folders:
        faults = pool.run_on_other_nodes(partial(folder.fault, huggingface_hub.get_token()))
        for node, fault in faults.items():
            if fault:
                raise InputError(f"{folder.key}: the node {node} {fault}")
