"""SGLang as a `Stepper`. Each rank is a process, and all of them get every call.

They are not the generator's own process, even when there is only one. SGLang gives up memory
through a library that must be preloaded, it makes the default process group its own, and on a CPU
it needs packages that a trainer under `cluster.debug` must not find.
"""

import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import torch

from hybridrl.backends.compiling import check_compiler
from hybridrl.backends.engine import Completion, EngineSettings, Request, routed_layers
from hybridrl.backends.hf.meta_model import build_meta_model
from hybridrl.backends.hf.served import served_of
from hybridrl.backends.sglang.arguments import environment, server_arguments
from hybridrl.backends.weight_sync.expected import update_shapes
from hybridrl.backends.weight_sync.protocol import WeightStream
from hybridrl.core.errors import HybridRLError, WorkerLostError

_STDERR = 2


class SglangEngine:
    def __init__(self, settings: EngineSettings) -> None:
        if settings.device.type == "cuda":
            check_compiler("SGLang", needs_nvcc=True)
        source = settings.source.for_length(settings.max_tokens)
        layers = routed_layers(source) if settings.record_routes else []
        settings = dataclasses.replace(settings, source=source, record_routes=bool(layers))
        with torch.device("meta"):
            model = served_of(build_meta_model(source, torch.float32))
        self.processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._added: list[Request] = []
        self._failure: HybridRLError | None = None
        try:
            self._start_ranks(settings, environment(settings, model))
            # SGLang reads the config from a file, and must see it as the trainer has adjusted it.
            with tempfile.TemporaryDirectory(prefix="hybridrl-sglang-") as folder:
                config = source.config()
                config.architectures = [model.architecture]
                config.save_pretrained(folder)
                arguments = server_arguments(settings, model, folder)
                self._exchange((settings, arguments, update_shapes(source), layers))
        except BaseException:
            self.close()
            raise

    def add(self, requests: Sequence[Request]) -> None:
        self._added += requests

    def step(self) -> list[Completion]:
        added, self._added = self._added, []
        return self._call("step", added)

    def abort(self) -> list[Completion]:
        self._added = []
        return self._call("abort")

    def sleep(self) -> None:
        self._call("sleep")

    def wake_weights(self) -> None:
        self._call("wake", "weights")

    def update_weights(self, weights: WeightStream) -> None:
        self._call("update_weights", weights)

    def clear_cache(self) -> None:
        self._call("clear_cache")

    def wake_cache(self) -> None:
        self._call("wake", "kv_cache")

    def close(self) -> None:
        """Kill the ranks, which hold nothing that outlives them."""
        for process in self.processes:
            process.kill()
        for process, connection in zip(self.processes, self._connections, strict=True):
            process.wait()
            connection.close()

    def _start_ranks(self, settings: EngineSettings, variables: dict[str, str]) -> None:
        with contextlib.ExitStack() as stack:
            if settings.device.type == "cuda":
                import torch_memory_saver

                stack.enter_context(torch_memory_saver.configure_subprocess())  # LD_PRELOAD
            # The ranks meet through an anonymous file, so that no port is opened for it.
            store = os.memfd_create("hybridrl-sglang")
            stack.callback(os.close, store)
            meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file:///proc/self/fd/{store}"}
            for rank in range(settings.tensor_parallel):
                ours, theirs = Pipe()
                program = ["-P", "-m", "hybridrl.backends.sglang.process"]
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, *program, str(rank), str(theirs.fileno())],
                        stdin=subprocess.DEVNULL,
                        stdout=_STDERR,
                        env=os.environ | variables | meeting,
                        pass_fds=(theirs.fileno(), store),
                    )
                self.processes.append(process)
                self._connections.append(ours)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._exchange((method, arguments))

    def _exchange(self, message: Any) -> Any:
        """Send a message to every rank, and return an answer once all have given theirs."""
        if self._failure:
            raise self._failure
        answers, awaited = [], list(self._connections)
        try:
            for connection in awaited:
                connection.send(message)
            while awaited:
                ready: Any = wait(awaited)[0]
                awaited.remove(ready)
                answer, goes_on = ready.recv()
                if not goes_on:  # The other ranks may wait for this one in a collective.
                    self._failure = answer
                    raise answer
                answers.append(answer)
        except (EOFError, ConnectionError):
            self._failure = WorkerLostError("A process of an SGLang replica died.")
            raise self._failure from None
        for error in (each for each in answers if isinstance(each, HybridRLError)):
            raise error
        return answers[0]
