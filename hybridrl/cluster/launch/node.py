"""One node of a Ray cluster, in a process of its own: Ray ends a process that loses the head."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hybridrl.cluster import ray_compat
from hybridrl.cluster.session import ray_folder
from hybridrl.core.processes import stop_signals_blocked


class Started(NamedTuple):
    head: str
    """Ray's address."""
    gpus: int


class RayNode:
    def __init__(self, process: subprocess.Popen[bytes], environment: dict[str, str]) -> None:
        self._process, self._folder = process, Path(environment["RAY_TMPDIR"])
        self.environment = environment
        """A process that has it can join the node, and ends with it."""

    def started(self) -> Started | None:
        path = self._folder / "started"
        return Started(*json.loads(path.read_text())) if path.exists() else None

    def failure(self) -> str | None:
        """Say why the node has ended, or return None while it runs."""
        if self._process.poll() is None:
            return None
        lines = (self._folder / "output").read_text(errors="replace").strip().splitlines()
        return " ".join(line.strip() for line in lines[-3:]) or "its process was killed"


@contextlib.contextmanager
def ray_node(address: str, head: str | None, cpus: int, token: str) -> Iterator[RayNode]:
    """Start a node at `address` that joins `head`, or else is the head, and do not wait."""
    with ray_folder() as own:
        environment = {
            # A node that the head has given up ends, and can be started again, that much sooner.
            "RAY_raylet_liveness_self_check_interval_ms": "5000",
            **os.environ,
            **own,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
        }
        with Path(own["RAY_TMPDIR"], "output").open("wb") as output, stop_signals_blocked():
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, address, head or "", str(cpus)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield RayNode(process, environment)
        finally:
            process.kill()
            process.wait()


def _serve(address: str, head: str, cpus: str) -> None:
    folder = Path(os.environ["RAY_TMPDIR"])
    node = ray_compat.start_node(address, head or None, int(cpus), str(folder))
    started = Started(node.gcs_address, node.get_resource_and_label_spec().num_gpus or 0)
    (folder / "starting").write_text(json.dumps(started))
    (folder / "starting").replace(folder / "started")
    while not (dead := node.dead_processes()):
        time.sleep(0.5)
    print(f"Ray's {dead[0][0]} has ended", flush=True)
    os._exit(1)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
