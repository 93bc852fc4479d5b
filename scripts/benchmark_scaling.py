"""Measure the traffic of a reshard, and what a step costs the driver, as ranks are added.

    python scripts/benchmark_scaling.py runs 1 2 4 8 4+4   real runs; 4+4 has 4 dedicated generators
    python scripts/benchmark_scaling.py tokens 4096 512    a million tokens, in responses so long

Both count bytes, calls and CPU time. Devices are CPU processes. With `tokens`, Ray and all workers
are real, but the engine makes its tokens up, and the trainer fetches all rows and learns from one.
"""

import argparse
import contextlib
import os
import re
import socket
import statistics
import struct
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import tokenizers
import torch
import transformers

import hybridrl
from hybridrl.backends import selection
from hybridrl.backends.engine import Completion, Request, ThreadedEngine
from hybridrl.backends.transformers.engine import TransformersEngine
from hybridrl.cluster.actor import RayHandle
from hybridrl.driver import build
from hybridrl.workers.generator import GeneratorWorker

GROUPS_PER_RANK, GROUP_SIZE, VOCABULARY = 2, 8, 1024
WARM_STEPS, MEASURED_STEPS = 2, 5
Figures = dict[str, float]


def save_model(folder: Path) -> int:
    """Returns the bytes of its weights."""
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")
    core = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="1").save_pretrained(
        folder
    )
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, max_position_embeddings=2**15, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    return sum(each.nbytes for each in model.parameters())


def tcp_bytes() -> tuple[int, int]:
    """Sent and received so far by this process's connections, as Linux counts them."""
    sent = received = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as each:
                    info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                acknowledged, arrived = struct.unpack_from("QQ", info, 120)
                sent, received = sent + acknowledged, received + arrived
    return sent, received


def reshard_traffic(run: hybridrl.Run, model_bytes: int) -> Figures:
    """The most of any process of each kind, in copies of the model, with Ray's own messages."""

    def read() -> list[tuple[str, tuple[int, int]]]:
        return [("driver", tcp_bytes()), *run.policy.resource_pool.run_in_every_process(tcp_bytes)]

    before = read()
    run.rollouts.publish()
    figures = {"all received": 0.0}
    for (name, start), (_, end) in zip(before, read(), strict=True):
        sent, received = ((b - a) / model_bytes for a, b in zip(start, end, strict=True))
        figures["all received"] += received
        for key, copies in (("sent", sent), ("received", received)):
            key = f"{name.split()[0]} {key}"
            figures[key] = max(figures.get(key, 0), copies)
    return figures


def train(folder: Path, settings: dict[str, Any], loop: Any) -> None:
    common = {
        "model.path": folder / "model",
        "data.train": [{"prompt": str(n), "flat": False} for n in range(2, 258)],
        "data.chat_template": "plain",
        "reward": f"{Path(__file__).with_name('benchmark_reward.py')}:reward",
        "scoring.processes": 1,
        "rollout": {"engine": "transformers", "group_size": GROUP_SIZE, "bucket_size": "256KiB"},
        "train.steps": WARM_STEPS + MEASURED_STEPS,
        "run.dir": folder / "run",
    }
    hybridrl.train(hybridrl.Recipe.load(common, settings), loop)


def spread(name: str, values: Sequence[float]) -> Figures:
    return {
        name: statistics.median(values),
        f"{name}, least": min(values),
        f"{name}, most": max(values),
    }


def real_run(trainers: int, generators: int, folder: Path) -> Figures:
    model_bytes = save_model(folder / "model")
    figures: Figures = {"model bytes": model_bytes}
    calls, submit = 0, RayHandle.submit

    def counted(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        return submit(*args, **kwargs)

    def loop(run: hybridrl.Run) -> None:
        readings = []
        for step in run.remaining_steps():
            if step == WARM_STEPS:
                figures.update(reshard_traffic(run, model_bytes))
            else:
                run.rollouts.publish()
            batch = run.algorithm.with_advantages(run.annotate(run.rollouts.next_batch()))
            run.record(step, batch, run.update(batch, step))
            clocks = time.thread_time(), time.process_time(), time.perf_counter()
            readings.append((calls, *(1e3 * seconds for seconds in clocks)))
        names = "calls", "loop's CPU ms", "process's CPU ms", "elapsed ms"
        steps = np.diff(readings[WARM_STEPS - 1 :], axis=0)
        for name, values in zip(names, steps.T.tolist(), strict=True):
            figures.update(spread(name, values))

    settings = {
        "rollout": {"devices": generators, "max_new_tokens": 16},
        "rollout.prompts_per_step": GROUPS_PER_RANK * (trainers + generators),
        "cluster.devices": trainers + generators,
    }
    with mock.patch.object(RayHandle, "submit", counted):
        train(folder, settings, loop)
    return figures


class MadeUpEngine(TransformersEngine):
    """Ends one group in each step, with random tokens."""

    requests: Sequence[Request] = ()

    def add(self, requests: Sequence[Request]) -> None:
        self.requests = [*self.requests, *requests]

    def step(self) -> list[Completion]:
        ended, self.requests = self.requests[:GROUP_SIZE], self.requests[GROUP_SIZE:]
        completions = []
        for each in ended:
            draw, count = np.random.default_rng(each.seed), each.max_new_tokens
            tokens, logprobs = draw.integers(2, VOCABULARY, count), draw.uniform(-7, 0, count)
            completions.append(Completion(each.id, tokens.tolist(), logprobs.tolist(), "length"))
        return completions


class MadeUpGenerator(GeneratorWorker):
    def __init__(self, *arguments: Any) -> None:
        start = lambda _, settings: ThreadedEngine(MadeUpEngine, settings)  # noqa: E731
        with mock.patch.object(selection, "start_engine", start):
            super().__init__(*arguments)


class FetchingPolicy(hybridrl.PolicyWorker):
    def update(self, batch: hybridrl.Batch, *args: Any, **kwargs: Any) -> dict[str, float]:
        assert all(len(batch[name]) for name in batch.names)
        return super().update(batch.select([0]), *args, **kwargs) | {"logprob_gap": 0.0}


def token_run(new_tokens: int, folder: Path) -> Figures:
    """Measure the driver's whole process, in steps of a million tokens with the rollout log on."""
    save_model(folder / "model")
    figures: Figures = {}

    def loop(run: hybridrl.Run) -> None:
        clocks, before = [], 0
        for step in run.remaining_steps():
            # A first step of one group loads the code, and the peak is measured from its end.
            source = run.rollouts
            batch = source.next_batch() if before else source.sample(source.next_prompts()[:1])
            batch = run.algorithm.with_advantages(run.annotate(batch))
            run.record(step, batch, run.update(batch, step))
            clocks.append(time.process_time() * 1e6 / int(batch["length"].sum()))
            if not before:
                before = psutil.Process().memory_info().rss
                Path("/proc/self/clear_refs").write_text("5")
        peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        figures.update(
            spread("CPU s for a million tokens", np.diff(clocks)[WARM_STEPS - 1 :].tolist())
        )
        figures["MB added, at the peak"] = (peak - before) / 1e6

    settings = {
        "rollout.max_new_tokens": new_tokens,
        "rollout.prompts_per_step": -(-(10**6) // (GROUP_SIZE * new_tokens)),
        "roles.policy.worker": FetchingPolicy,
        "cluster.devices": 1,
    }
    with mock.patch.object(build, "GeneratorWorker", MadeUpGenerator):
        train(folder, settings, loop)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["runs", "tokens"])
    parser.add_argument("sizes", nargs="+")
    options = parser.parse_args()
    form = r"[1-9]\d*(\+\d+)?" if options.what == "runs" else r"[1-9]\d*"
    if wrong := [each for each in options.sizes if not re.fullmatch(form, each)]:
        parser.error(f"{wrong[0]} is not a number")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    for each in options.sizes:
        first, _, generators = each.partition("+")
        with tempfile.TemporaryDirectory() as folder:
            if options.what == "tokens":
                figures = token_run(int(first), Path(folder))
            else:
                figures = real_run(int(first), int(generators or 0), Path(folder))
        listed = "; ".join(f"{name} {round(value, 3):,}" for name, value in figures.items())
        print(f"{each}: {listed}", flush=True)


if __name__ == "__main__":
    main()
