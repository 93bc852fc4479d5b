"""A user's agent or command, inside a supervised process that plays one episode at a time."""

import collections
import contextlib
import copy
import importlib
import json
import math
import numbers
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO

from hybridrl.core.plugins import SerializedCode
from hybridrl.tasks.environments.serving import EpisodeError, EpisodeHost

_LAZY_MODULES = {
    "openai": ("openai.resources.chat.chat", "openai.resources.responses.responses"),
    "anthropic": ("anthropic.resources.messages.messages",),
}
"""A client imports these at its first call, which every process would do for itself."""
_LONGEST_VARIABLE_BYTES = 2**17 - 64
_LAST_LINES = 40


class FunctionHost(EpisodeHost):
    def __init__(self, code: SerializedCode, args: SerializedCode) -> None:
        _keep_traffic_here()
        self._function, self._args = code.load(), args.load()
        for name in _LAZY_MODULES.keys() & sys.modules.keys():
            for module in _LAZY_MODULES[name]:
                with contextlib.suppress(ImportError):
                    importlib.import_module(module)
        super().__init__()

    async def play(self, row: bytes, endpoint: tuple[str, str] | None = None) -> float | str | None:
        """Call the agent. `endpoint` is given if the agent finds it in the usual variables."""
        if endpoint:
            _point_clients_at(*endpoint)
        result = await self._ask(self._function, **pickle.loads(row), **copy.deepcopy(self._args))
        if result is None or isinstance(result, str):
            return result and str(result)
        number = result.item() if getattr(result, "shape", None) == () else result
        if not (isinstance(number, numbers.Real) and math.isfinite(number)):
            raise EpisodeError(
                f"returned {result!r:.200}. It must return a finite number as its reward, text for "
                "the recipe's reward to judge, or None."
            )
        return float(number)


class CommandHost(EpisodeHost):
    def __init__(self, words: Sequence[str], folder: str) -> None:
        _keep_traffic_here()
        self._words, self._folder = words, folder if os.path.isdir(folder) else None
        super().__init__()

    async def play(self, row: bytes, endpoint: tuple[str, str], reward_file: str) -> float | None:
        _point_clients_at(*endpoint)
        given = pickle.loads(row)
        variables = {"HYBRIDRL_SEED": str(given["seed"]), "HYBRIDRL_REWARD_FILE": reward_file}
        asked = [each["content"] for each in given["prompt"] if each["role"] == "user"]
        prompt = asked[-1] if asked else ""
        if isinstance(prompt, list):  # The images are only in the row.
            prompt = "".join(part.get("text", "") for part in prompt)
        if len(prompt.encode()) < _LONGEST_VARIABLE_BYTES:
            variables["HYBRIDRL_PROMPT"] = prompt.replace("\0", "")
        line = json.dumps(given, default=str).encode()
        status, output = await self._ask(self._wait_for, variables, line)
        if status:
            how = f"exited with status {status}" if status > 0 else f"got signal {-status}"
            raise EpisodeError(f"{how}:\n{output}" if output else f"{how}.")
        return _number_in(reward_file)

    def _wait_for(self, variables: Mapping[str, str], given: bytes) -> tuple[int, str]:
        """Run the program, and return its status and the end of its output. The log has it all."""
        program = subprocess.Popen(
            self._words,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._folder,
            env={**os.environ, **variables},
        )
        last: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)

        def write(pipe: IO[bytes]) -> None:
            with contextlib.suppress(BrokenPipeError), pipe:
                pipe.write(given + b"\n")

        def read(pipe: IO[bytes]) -> None:
            with pipe:
                while line := pipe.readline(2**16).decode(errors="replace"):
                    last.append(line)
                    sys.stderr.write(line)

        pipes = ((write, program.stdin), (read, program.stdout))
        threads = [threading.Thread(target=work, args=[x], daemon=True) for work, x in pipes]
        for thread in threads:
            thread.start()
        status = program.wait()
        for thread in threads:
            thread.join(0.5)  # A daemon that the program has started may keep the pipes open.
        return status, "".join(list(last)).strip()


def _number_in(reward_file: str) -> float | None:
    written = ""
    with contextlib.suppress(FileNotFoundError), open(reward_file, errors="replace") as file:
        written = file.read(1000).strip()
    if not written:
        return None
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(written)):
            return number
    raise EpisodeError(f"wrote {written!r:.60} to HYBRIDRL_REWARD_FILE, and no finite number.")


def _keep_traffic_here() -> None:
    """Keep calls from going through a proxy, and the Agents SDK from uploading them as traces."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},127.0.0.1".lstrip(",")
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")


def _point_clients_at(url: str, key: str) -> None:
    os.environ.pop("ANTHROPIC_AUTH_TOKEN", None)
    os.environ.update(
        OPENAI_BASE_URL=f"{url}/v1",
        OPENAI_API_BASE=f"{url}/v1",
        OPENAI_API_KEY=key,
        ANTHROPIC_BASE_URL=url,
        ANTHROPIC_API_KEY=key,
    )
