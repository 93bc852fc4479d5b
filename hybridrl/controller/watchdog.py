"""Waiting for calls with a deadline, and saying who failed and why."""

import contextlib
import re
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path

from hybridrl.controller.host import BEAT_S
from hybridrl.controller.process import Call, Process, RayProcess
from hybridrl.errors import HybridRLError, StopRequested, WorkerError, WorkerLostError

START_TIMEOUT_S = 900.0
_PATIENCE_FOR_CAUSE_S = 2.0
_PATIENCE_FOR_A_NODE_S = 10.0
_NODE_DIED = re.compile(r"node (has|was) (died|dead|terminated)|node died", re.IGNORECASE)
_WAITING_FOR_A_PEER = re.compile(r"torch/distributed/|hybridrl/resharding/")


class Watchdog:
    def __init__(self, timeout_s: float | None, stop: threading.Event) -> None:
        self.timeout_s = timeout_s
        self.processes: list[Process] = []
        self.stop = stop
        self.stop_key = f"hybridrl/{uuid.uuid4().hex}"
        self._oom_kills = _oom_kills()

    def wait(self, calls: Sequence[Call], any_one: bool = False, starting: bool = False) -> None:
        """Until all calls are done, or any one. The deadline moves on with every sign of progress.

        A process that is `starting` imports and loads with little to show, so it gets longer.
        """
        timeout_s = self.timeout_s or float("inf")
        timeout_s = max(timeout_s, START_TIMEOUT_S) if starting else timeout_s
        until = futures.FIRST_COMPLETED if any_one else futures.FIRST_EXCEPTION
        progressed = looked = time.monotonic()
        seen = None
        while True:
            done, waiting = futures.wait([call.future for call in calls], BEAT_S, until)
            if any(future.exception() for future in done):
                raise self._cause(calls)
            if not waiting or (done and any_one):
                return
            if self.stop.is_set():
                self._pass_on_stop(starting)
            if time.monotonic() - looked > min(timeout_s / 4, 10):
                looked = time.monotonic()
                beats = [process.last_beat() for process in self.processes]
                if (progress := [beat and beat.progress for beat in beats]) != seen:
                    seen, progressed = progress, looked
                elif looked - progressed > timeout_s:
                    raise self._hang([call for call in calls if not call.future.done()], timeout_s)

    def _pass_on_stop(self, starting: bool) -> None:
        if starting:
            raise StopRequested("Stopped while the workers were starting.")
        if isinstance(self.processes[0], RayProcess):
            from ray.experimental import internal_kv

            internal_kv._internal_kv_put(self.stop_key, b"1")

    def _cause(self, calls: Sequence[Call]) -> BaseException:
        """When one rank dies its peers fail too, and often sooner. The death is the cause."""

        def errors(calls: Sequence[Call]) -> list[tuple[Call, BaseException]]:
            outcomes = [(call, call.future.exception()) for call in calls if call.future.done()]
            return [(call, error) for call, error in outcomes if error]

        call, error = errors(calls)[0]
        if not isinstance(call.process, RayProcess):
            return error
        if isinstance(error, WorkerError | WorkerLostError):
            peers = [each for each in self.processes if not each.replaceable]
            probes = [each.submit(each.label, "apply", bool) for each in peers]
            waits = [probe.future for probe in probes]
            futures.wait(waits, _PATIENCE_FOR_CAUSE_S, futures.FIRST_EXCEPTION)
            calls = [*calls, *probes]
        for call, failure in errors(calls):
            if not isinstance(failure, HybridRLError):
                return self._death(call, failure)
        if isinstance(error, WorkerError | WorkerLostError) and (lost := self._silent_nodes()):
            return WorkerLostError(
                f"Nothing on {', '.join(lost)} answers: the node is down or cut off. Its peers "
                f"failed with: {str(error).splitlines()[-1]:.300}"
            )
        return error

    def _silent_nodes(self) -> list[str]:
        """A collective may fail on a cut link long before Ray gives the node up."""
        nodes: dict[str, list[Process]] = {}
        for process in self.processes:
            if hasattr(process, "place"):
                nodes.setdefault(process.place.node, []).append(process)

        def beats(node: str) -> list[int | None]:
            found = [process.last_beat() for process in nodes[node]]
            return [beat.number if beat else None for beat in found]

        silent = {node: beats(node) for node in nodes} if len(nodes) > 1 else {}
        deadline = time.monotonic() + _PATIENCE_FOR_A_NODE_S
        while silent and time.monotonic() < deadline:
            time.sleep(BEAT_S)
            silent = {node: last for node, last in silent.items() if beats(node) == last}
        return list(silent)

    def _death(self, call: Call, error: BaseException) -> BaseException:
        from ray import exceptions

        if not isinstance(error, exceptions.RayError):
            return error
        text = str(error)
        if isinstance(error, exceptions.OutOfMemoryError) or "running low on memory" in text:
            cause = "Ray killed it because its host ran out of memory"
        elif _node_is_lost(call) or re.search(_NODE_DIED, text):
            cause = "its node was lost"
        elif _oom_kills() > self._oom_kills:
            cause = "the kernel killed a process because the host ran out of memory"
        elif isinstance(error, exceptions.ActorUnavailableError):
            cause = "its process was killed or crashed, or its node is cut off"
        else:
            cause = "its process was killed or crashed"
        return WorkerLostError(f"{_who(call)} died: {cause}.")

    def _hang(self, calls: list[Call], timeout_s: float) -> WorkerLostError:
        before = [call.process.last_beat() for call in calls]
        time.sleep(4 * BEAT_S)
        silent: list[str] = []
        working: list[str] = []
        waiting: list[str] = []
        for call, earlier in zip(calls, before, strict=True):
            beat = call.process.last_beat()
            frames = beat.stack[-12:] if beat else []
            stack = "".join(frames).rstrip()
            if not beat or not earlier or beat.number == earlier.number:
                last = f" It was last seen at:\n{stack}" if stack else ""
                silent.append(f"{_who(call)} does not answer: it is stopped or cut off.{last}")
            else:
                for_peer = any(_WAITING_FOR_A_PEER.search(frame) for frame in frames[-4:])
                (waiting if for_peer else working).append(f"{_who(call)} is late, at:\n{stack}")
        late = "\n".join((silent or working or waiting)[:4])
        return WorkerLostError(f"No progress for {timeout_s:g} s (cluster.timeout_s). {late}")


def _who(call: Call) -> str:
    place = getattr(call.process, "place", None)
    return f"{call.label} on {place.node} (pid {place.pid})" if place else call.label


def _node_is_lost(call: Call) -> bool:
    import ray

    alive = {each["NodeManagerAddress"] for each in ray.nodes() if each["Alive"]}
    return hasattr(call.process, "place") and call.process.place.address not in alive


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0
