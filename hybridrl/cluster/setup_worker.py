"""The script through which a private Ray starts a worker that has a runtime environment.

It asks the fork servers that the environment names for a process, and leaves the start to Ray's
own script if none answers. It uses the standard library only. It must have the name of Ray's
script, by which Ray knows to leave it out for a worker without a runtime environment.
"""

import contextlib
import json
import os
import socket
import sys

SERVERS = "HYBRIDRL_FORK_SERVERS"
"""The variable that lists the servers' sockets, with the best first."""
_CONTEXT = "--serialized-runtime-env-context="


def ask(server: str, request: object, wait: bool = True) -> bool:
    """Send a request, and return whether a process has taken it up."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(server)
        connection.sendall(json.dumps(request).encode() + b"\n")
        return wait and bool(connection.recv(1))
    return False


def main(arguments: list[str]) -> None:
    context = next((x.removeprefix(_CONTEXT) for x in arguments if x.startswith(_CONTEXT)), "{}")
    variables = json.loads(context).get("env_vars") or {}
    script = next(each for each in arguments if each.endswith("default_worker.py"))
    if variables.keys() == {SERVERS}:
        own = arguments[arguments.index(script) :]
        command = [each for each in own if not each.startswith((_CONTEXT, "--language="))]
        for server in variables[SERVERS].split(os.pathsep):
            if ask(server, [command, dict(os.environ)]):
                return
    rays = os.path.join(os.path.dirname(script), "setup_worker.py")
    os.execv(sys.executable, [sys.executable, rays, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
