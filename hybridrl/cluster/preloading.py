"""Importing the libraries once, in fork servers from which a private Ray's workers are forked.

The first server imports beside the driver. Each further one is forked from the one before it, and
imports more. A server ends if a fork would be unsafe: if the machine has a GPU, since an import
may start CUDA, or if an import has left a thread running. A worker that finds no server imports
for itself, as it does on a joined cluster.
"""

import contextlib
import gc
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from hybridrl.cluster import network, setup_worker
from hybridrl.core.processes import die_with_parent, stop_signals_blocked
from hybridrl.core.terminal import lossy_stream

_PROGRAM = """\
import sys
stages, sys.path[:] = sys.argv[1], sys.argv[2:]
from hybridrl.cluster.preloading import main
main(stages)
"""

_sockets: dict[str, str] = {}
"""The socket of each server that runs for this driver, by the server's name."""
_imported_under: dict[str, str] = {}


def library_variables(threads: int) -> dict[str, str]:
    """List those of a worker's variables that its libraries read as they are imported."""
    return {
        **network.passed_on(os.environ),
        "OMP_NUM_THREADS": str(threads),
        "CUDA_VISIBLE_DEVICES": "",
        "TOKENIZERS_PARALLELISM": "false",
        "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for large tensors, which then fault less.
    }


@contextlib.contextmanager
def fork_servers(
    stages: Mapping[str, str], node: Mapping[str, str], devices: int
) -> Iterator[None]:
    """Run a server for each stage, for the workers of so many CPU devices. Do not wait for them.

    `stages` maps the name of the processes that a server forks to the module, or `module:function`,
    that imports their libraries. Names with the same one share a server. The first server also
    forks the processes of a stage that has failed. `node` has the variables of Ray's node.
    """
    folder, variables = node["RAY_TMPDIR"], _variables_for(devices)
    # The server must see the GPUs to know that it is not wanted.
    own = {name: each for name, each in variables.items() if name != "CUDA_VISIBLE_DEVICES"}
    paths = {function: f"{folder}/fork-{name}" for name, function in stages.items()}
    with contextlib.ExitStack() as stack, stop_signals_blocked():
        listeners = {}
        for function, path in paths.items():  # A worker that asks early waits in the queue.
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(path)
            listener.listen(socket.SOMAXCONN)
            listeners[function] = listener.fileno()
        log = stack.enter_context(Path(folder, "fork.log").open("wb"))
        server = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, json.dumps(listeners), *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **node, **own},
            pass_fds=list(listeners.values()),
            start_new_session=True,
        )
    try:
        _sockets.update({name: paths[function] for name, function in stages.items()})
        _imported_under.update(variables)
        yield
    finally:
        _sockets.clear()
        _imported_under.clear()
        server.kill()
        server.wait()


def runtime_env(name: str, devices: int) -> dict[str, dict[str, str]] | None:
    """Return what has Ray fork a process called `name`, in a pool of so many CPU devices.

    It is None unless a server has imported under the variables that the process is going to get.
    """
    if name not in _sockets or _imported_under != _variables_for(devices):
        return None
    servers = dict.fromkeys([_sockets[name], next(iter(_sockets.values()))])
    return {"env_vars": {setup_worker.SERVERS: os.pathsep.join(servers)}}


def dismiss(name: str) -> None:
    """End a further server whose libraries are not needed. The first one forks in its place."""
    if name in _sockets and _sockets[name] != (first := next(iter(_sockets.values()))):
        setup_worker.ask(_sockets[name], None, wait=False)
        _sockets[name] = first


def _variables_for(devices: int) -> dict[str, str]:
    return library_variables(max(1, len(os.sched_getaffinity(0)) // devices))


def main(stages: str) -> None:
    """Run the servers. Each fork goes on from here as one of Ray's workers."""
    die_with_parent()
    gc.disable()
    sys.stderr = lossy_stream(2)  # The libraries' loggers keep the stream that they find.
    import torch

    if torch.cuda.device_count():  # This asks NVML, which does not start CUDA.
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import numpy
    import ray  # noqa: F401 (every worker needs it)

    waiting = {name: socket.socket(fileno=number) for name, number in json.loads(stages).items()}
    sys.argv, variables = _serve(_import_stage(waiting))
    # Ray adds a few variables for a worker. The libraries have set others, which must stay.
    os.environ.update(variables | dict(os.environ))
    os.setpgid(0, 0)  # Ray kills a worker's group when the worker ends.
    torch.seed()  # Or all forks would draw the same numbers.
    numpy.random.seed()
    # As vLLM shuts down it would thaw and collect the server's objects, and so copy their pages.
    gc.unfreeze = lambda: None
    gc.enable()
    runpy.run_path(sys.argv[0], run_name="__main__")


def _import_stage(waiting: dict[str, socket.socket]) -> socket.socket:
    """Import the first stage, and fork a server for the rest. Return this server's listener."""
    (function, listener), *rest = waiting.items()
    if callable(found := pkgutil.resolve_name(function)):  # A module's import is all there is.
        found()
    gc.freeze()  # A collection would write to every object, and so copy every page.
    if not _is_single_threaded():
        sys.exit(f"{function} has left a thread running, which a fork would lack.")
    if rest and os.fork() == 0:
        die_with_parent()
        listener.close()
        return _import_stage(dict(rest))
    for _, other in rest:
        other.close()
    return listener


def _is_single_threaded() -> bool:
    """Count the threads that are left after a fork, before which OpenBLAS ends its own."""
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    for _ in range(20):  # The kernel lists a thread for a moment after it has been joined.
        if len(os.listdir("/proc/self/task")) == 1:
            return True
        time.sleep(0.05)
    return False


def _serve(listener: socket.socket) -> tuple[list[str], dict[str, str]]:
    """Fork for each request. Only a fork returns, with its command and its variables."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as stream:
            if not (line := stream.readline()).endswith(b"\n"):
                continue
            if (request := json.loads(line)) is None:
                os._exit(0)
            if os.fork() == 0:
                die_with_parent()
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                connection.sendall(b"1")  # It fails if Ray has given up waiting, and asked anew.
                return request
