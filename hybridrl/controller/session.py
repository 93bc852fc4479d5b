"""Starting a private Ray that talks to nothing outside this machine, or joining a cluster."""

import contextlib
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar
from unittest import mock

from hybridrl.controller import reaper
from hybridrl.errors import InputError, RunError

T = TypeVar("T")

_NODE_TIMEOUT_S = 300.0
_OBJECT_STORE_BYTES = 2**29  # Only batches pass through it. Weights never do.


@contextlib.contextmanager
def ray_session(address: str | None = None, cpus: int = 1) -> Iterator[None]:
    """A Ray that this process is already connected to is used as it is, and left running."""
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    if ray.is_initialized():
        yield
        return
    with _joined(address) if address else _private(cpus):
        yield


def on_every_node(function: Callable[[], T]) -> list[T]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    calls = [
        ray.remote(function)
        .options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        )
        .remote()
        for node in ray.nodes()
        if node["Alive"]
    ]
    try:
        return list(ray.get(calls, timeout=_NODE_TIMEOUT_S))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise RunError(f"A node cannot run hybridrl: {cause}. Install it on every node.") from None


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    try:
        with _unobtrusive():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cluster.address: no Ray cluster at {address} ({error}).") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _private(cpus: int) -> Iterator[None]:
    import ray
    from ray._private import node, ray_constants

    # Given no token, Ray would write one into the home folder. It reads it once in a process.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Ray puts Unix sockets in its folder, and their paths have a short limit.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
    with contextlib.ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="rl", dir=parent)
        command = [sys.executable, "-I", "-S", reaper.__file__, folder]
        reaping = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        stack.callback(reaping.communicate, b"done\n")
        environment = {
            "RAY_TMPDIR": folder,
            "SPT_NOENV": "1",  # Or a worker's title would overwrite the line above, in /proc.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_enable_metrics_collection": "0",
            # Single-machine mode: every process takes 127.0.0.1 as its address and listens there,
            # where it would otherwise find its address by way of a public one.
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        }
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        with (
            mock.patch.dict(os.environ, environment),
            # The API server queries cloud metadata addresses, even with the dashboard and usage
            # statistics off. Nothing here needs it, nor the two monitors.
            mock.patch.object(node.Node, "start_api_server"),
            mock.patch.object(node.Node, "start_monitor"),
            mock.patch.object(node.Node, "start_log_monitor"),
            _unobtrusive(),
        ):
            stack.callback(ray.shutdown)
            ray.init(
                "local",
                num_cpus=cpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _temp_dir=folder,
            )
        yield


@contextlib.contextmanager
def _unobtrusive() -> Iterator[None]:
    """`ray.init` takes SIGTERM for itself, and prints its own account of every worker's end."""
    from ray._private import worker

    handler = signal.getsignal(signal.SIGTERM)
    with mock.patch.object(worker, "listen_error_messages"):
        yield
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
