"""Starting a private Ray that talks to nothing outside this machine, or joining a cluster."""

import contextlib
import importlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar
from unittest import mock

from hybridrl.cluster import network, preloading, ray_compat, reaper
from hybridrl.core.errors import HybridRLError, InputError, RunError
from hybridrl.core.processes import stop_signals_blocked

T = TypeVar("T")

LAUNCHED = "HYBRIDRL_LAUNCHED"
"""The variable that holds Ray's address in the driver that `hybridrl launch` starts."""
_NODE_TIMEOUT_S = 300.0
_TOKEN = secrets.token_hex(32)
"""Given none, Ray would write a token into the home folder. It reads it once in a process."""


@contextlib.contextmanager
def ray_session(
    address: str | None = None, cpus: int = 1, preload: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Join the cluster at `address` for the block, or else start a private Ray.

    If this process is already connected to a Ray, that one is used and left running. A private
    Ray gets a fork server for each stage in `preload`, as `preloading.fork_servers` describes.
    """
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    # The fork servers do not wait for Ray's import.
    if "ray" in sys.modules and importlib.import_module("ray").is_initialized():
        yield
        return
    address = address or os.environ.get(LAUNCHED)
    with _joined(address) if address else _private(cpus, preload):
        yield


def on_every_node(function: Callable[[], T]) -> list[T]:
    """Run `function` once on every live node, for the checks that come before any pool exists.

    Each call gets a process that then ends, so that no worker inherits what it has imported.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    variables = network.passed_on(os.environ)

    def call() -> T:
        os.environ.update(variables)
        return function()

    remote = ray.remote(num_cpus=0, max_calls=1)(call)
    calls = {
        remote.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote(): network.name_of(node["NodeManagerHostname"], node["NodeManagerAddress"])
        for node in ray.nodes()
        if node["Alive"]
    }
    _, late = ray.wait(list(calls), num_returns=len(calls), timeout=_NODE_TIMEOUT_S)
    if late:
        raise RunError(f"The node {calls[late[0]]} did not answer in {_NODE_TIMEOUT_S:g} s.")
    results = []
    for each, node in calls.items():
        try:
            results.append(ray.get(each))
        except ray.exceptions.RayError as error:
            if isinstance(own := getattr(error, "cause", None), HybridRLError):
                raise RunError(f"The node {node}: {own}") from None
            cause = str(error).strip().splitlines()[-1]
            raise RunError(
                f"The node {node} cannot run hybridrl: {cause}. Install it on every node."
            ) from None
    return results


@contextlib.contextmanager
def ray_folder() -> Iterator[dict[str, str]]:
    """Make a folder for a Ray node, and yield the node's environment variables.

    Every process that has those variables is killed when the block ends.
    """
    # Ray puts Unix sockets in its folder, and their paths have a short limit.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
    folder = tempfile.mkdtemp(prefix="rl", dir=parent)
    command = [sys.executable, "-I", "-S", reaper.__file__, folder]
    with stop_signals_blocked():
        reaping = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield {
            "RAY_TMPDIR": folder,
            "SPT_NOENV": "1",  # Or a worker's title would overwrite the line above, in /proc.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_enable_metrics_collection": "0",
            # A process that is given no address takes 127.0.0.1 and listens there, where it would
            # otherwise find its address by way of a public one.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
    finally:
        reaping.communicate(b"done\n")


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    try:
        with ray_compat.without_address_lookup():
            ray_compat.connect(address)
    except ray.exceptions.AuthenticationError:
        raise InputError(
            f"cluster.address: the Ray cluster at {address} wants its token. Set RAY_AUTH_TOKEN "
            "to it, or RAY_AUTH_MODE=disabled if the cluster has none."
        ) from None
    except (ConnectionError, ValueError) as error:
        raise InputError(
            f"cluster.address: no Ray cluster at {address} has a node on this machine ({error})."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _private(cpus: int, preload: Mapping[str, str] | None) -> Iterator[None]:
    os.environ.setdefault("RAY_AUTH_TOKEN", _TOKEN)
    with ray_folder() as environment, contextlib.ExitStack() as stack:
        if preload:
            stack.enter_context(preloading.fork_servers(preload, environment, cpus))
            # Ray would start plain workers in advance, which no forked actor can use.
            environment |= {
                "RAY_prestart_worker_first_driver": "0",
                "RAY_enable_worker_prestart": "0",
            }
        stack.enter_context(ray_compat.without_address_lookup())
        stack.callback(ray_compat.kill_local)
        # Slurm and systemd signal every process, and Ray's must live to see the last save.
        with mock.patch.dict(os.environ, environment), stop_signals_blocked():
            ray_compat.start_local(cpus, environment["RAY_TMPDIR"])
        yield
