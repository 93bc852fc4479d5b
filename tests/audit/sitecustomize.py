"""Loaded by every Python process that has this folder on its path. It records and refuses any
connection or look-up that would leave the machine, before a packet is sent."""

import ipaddress
import os
import sys

_LOG = os.environ["AUDIT_LOG"]
# The hook's own test declares a loopback port to be outside.
_OUTSIDE_PORT = int(os.environ.get("AUDIT_OUTSIDE_PORT", -1))


def _record(line):
    with open(_LOG, "a") as file:
        file.write(line + "\n")


def is_local(host, port=None):
    if port == _OUTSIDE_PORT:
        return False
    if isinstance(host, bytes):
        host = host.decode()
    if host in (None, "", "localhost"):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _hook(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        target = arguments[1][:2] if isinstance(arguments[1], tuple) else (None,)
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        target = arguments[:2]
    elif event == "socket.getnameinfo":
        target = arguments[0][:2]
    else:
        return
    if not is_local(*target):
        _record(f"refused {event} {target} in {' '.join(sys.orig_argv)[:300]}")
        raise PermissionError(f"{target} is outside this machine")


_record(f"watching {' '.join(sys.orig_argv)[:300]!r}")
sys.addaudithook(_hook)
