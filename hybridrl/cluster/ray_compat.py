"""Every use of Ray's private names, which are why Ray is pinned to one minor release.

Ray has no public switch for any of these. `tests/cluster/test_ray_compat.py` tells whether they
hold in another release. Ray is imported late, since commands that start no worker never need it.
"""

import contextlib
import inspect
import logging
import shutil
import signal
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from hybridrl.cluster import setup_worker


def connect(address: str, **options: Any) -> None:
    """Call `ray.init`, but keep it from taking SIGTERM and from printing each worker's death."""
    import ray
    from ray._private import utils, worker

    handler = signal.getsignal(signal.SIGTERM)
    try:
        with (
            mock.patch.object(worker, "listen_error_messages"),
            mock.patch.object(utils, "set_sigterm_handler"),
        ):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    finally:  # Its C++ side has set a handler too.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def start_local(cpus: int, folder: str) -> None:
    """Start a Ray of one node, with its files in `folder`, and connect to it."""
    with _without_side_services(), _with_own_setup_script():
        connect(
            "local",
            num_cpus=cpus,
            object_store_memory=_object_store_bytes(),
            include_dashboard=False,
            _temp_dir=folder,
        )


def _object_store_bytes() -> int | None:
    """Leave the store's capacity to Ray, unless Ray would then put it on a disk.

    Only the pages that a run fills take memory, and the plan counts those.
    """
    from ray._private.ray_constants import REQUIRE_SHM_SIZE_THRESHOLD

    free = shutil.disk_usage("/dev/shm").free
    return None if free > 1.1 * REQUIRE_SHM_SIZE_THRESHOLD else max(2**29, free // 2)


def kill_local() -> None:
    """Kill the local Ray's processes. Ray would first wait for them to obey a blocked signal."""
    import ray
    from ray._private.node import Node

    kill = Node.kill_all_processes
    with mock.patch.object(Node, "kill_all_processes", lambda node, **_: kill(node, False)):
        ray.shutdown()


def start_node(address: str, head: str | None, cpus: int, folder: str) -> Any:
    """Start a node that joins `head`, or else is the head, and return Ray's handle on it."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = RayParams(
        node_ip_address=address,
        gcs_address=head,
        num_cpus=cpus,
        object_store_memory=_object_store_bytes(),
        include_dashboard=False,
        dashboard_agent_listen_port=0,
        temp_dir=folder,
    )
    with _without_side_services():
        return Node(settings, head=not head, shutdown_at_exit=False)


def without_address_lookup() -> contextlib.AbstractContextManager[object]:
    """Keep Ray in this process from finding its own address by way of a public one."""
    from ray._private import ray_constants

    return mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextlib.contextmanager
def _without_side_services() -> Iterator[None]:
    """Leave out Ray's API server and its two monitors, which nothing here needs.

    The server queries cloud metadata addresses, even with the dashboard and usage statistics off.
    """
    from ray._private.node import Node

    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),
        mock.patch.object(Node, "start_log_monitor"),
    ):
        yield


def _with_own_setup_script() -> contextlib.AbstractContextManager[object]:
    """Have the raylet start workers through `setup_worker`, which can ask a fork server."""
    from ray._private import services

    start_raylet = services.start_raylet

    def start(*args: Any, **options: Any) -> Any:
        call = inspect.signature(start_raylet).bind(*args, **options)
        call.arguments["setup_worker_path"] = setup_worker.__file__
        return start_raylet(*call.args, **call.kwargs)

    return mock.patch.object(services, "start_raylet", start)


def free_resources() -> dict[str, dict[str, float]]:
    """Return the resources that are free on each node, by the node's id."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def kv_get(key: str) -> bytes | None:
    """Read from Ray's key-value store, which any thread can do while an actor is busy."""
    from ray.experimental.internal_kv import _internal_kv_get

    return _internal_kv_get(key)


def kv_put(key: str, value: bytes) -> None:
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, value)


def kv_delete(prefix: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(prefix, del_by_prefix=True)
