"""What training an agent costs: an update on its trees, and the endpoint's share of a call.

    python scripts/benchmark_agents.py [update] [endpoint] [--layers 4] [--device cuda]

A group has 8 episodes, with a system prompt of 1,000 tokens and 8 turns each. Half of them fork
once, by asking again after their fourth turn. The model is SmolLM2-135M's shape with random
weights. With fewer than its 30 layers, the vocabulary shrinks in proportion.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import aiohttp
import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, SYSTEM_TOKENS, TURNS, FORK_AFTER = 8, 1000, 8, 4
OBSERVED_TOKENS = SAMPLED_TOKENS = 32
AT_ONCE, REPLY_S = 256, 2.0
"""The stand-in engine takes about so long for a reply, as a GPU does for 100 tokens of 256."""


def groups_as_trees_and_calls(groups: int) -> tuple[Any, Any]:
    from hybridrl import Batch, Episode

    draw, trees, calls = np.random.default_rng(0), [], []
    system = draw.integers(1000, size=SYSTEM_TOKENS)
    for group in range(groups):
        question = draw.integers(1000, size=OBSERVED_TOKENS)
        for number in range(GROUP_SIZE):
            tree, ends = Episode.of([*system, *question], group=group), list[int]()
            for turn in range(TURNS + number % 2):
                if turn:
                    after = ends[FORK_AFTER - 1] if turn == TURNS else ends[-1]
                    tree.add_observed(draw.integers(1000, size=OBSERVED_TOKENS), after)
                call = Episode.of(tree.tokens[tree.path_to(tree.length - 1)], group=group)
                sampled = draw.integers(1000, size=SAMPLED_TOKENS)
                for each in (tree, call):
                    each.add_sampled(sampled, np.zeros(SAMPLED_TOKENS), 0)
                ends.append(tree.length - 1)
                calls.append(call)
            trees.append(tree)
    return Batch.of(trees), Batch.of(calls)


def time_updates(options: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist
    import transformers

    from hybridrl.algorithms.algorithm import Algorithm
    from hybridrl.backends.hf.family import Packing
    from hybridrl.backends.hf.meta_model import ModelSource
    from hybridrl.backends.selection import start_trainer
    from hybridrl.backends.trainer import COMPUTED, OptimizerConfig, RuntimeConfig
    from hybridrl.core.config.algorithm import AlgorithmSettings

    on_gpu = options.device == "cuda"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    device, dtype = ("cuda:0", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    config = RuntimeConfig(torch.device(device), dtype, tokens_per_microbatch=options.microbatch)
    sizes = {"num_hidden_layers": options.layers, "vocab_size": 49_152 * options.layers // 30}
    with tempfile.TemporaryDirectory() as folder:
        shape = transformers.AutoConfig.from_pretrained(MODEL, **sizes)
        transformers.LlamaForCausalLM(shape).save_pretrained(folder)
        trainer: Any = start_trainer(ModelSource(folder), config, OptimizerConfig())
    objective = Algorithm(AlgorithmSettings(), SAMPLED_TOKENS).objective

    def update(batch: Any, packing: Packing) -> tuple[float, int]:
        weights = batch["loss_mask"] / batch["loss_mask"].sum()
        batch = batch.with_tokens(advantages=torch.ones_like(weights), loss_weight=weights)
        trainer.model._use(packing)
        start = time.perf_counter()
        computed = trainer.forward_backward(batch, objective)[COMPUTED]
        trainer.optimizer_step(1e-6)  # It reads the gradient's norm, and so waits for a GPU.
        return time.perf_counter() - start, int(computed)

    trees, calls = groups_as_trees_and_calls(options.groups)
    update(trees, Packing.SHARED_PREFIXES)
    pairs = [
        (update(calls, Packing.PACKED), update(trees, Packing.SHARED_PREFIXES))
        for _ in range(options.repeats)
    ]
    (_, in_rows), (_, in_trees) = pairs[0]
    print(f"An update computes {in_trees:,} tokens, and {in_rows:,} with a row for each call.")
    print(f"Times as fast: {spread([rows[0] / tree[0] for rows, tree in pairs])}")


async def play(url: str, key: str, number: int, client: aiohttp.ClientSession) -> list[float]:
    """Return the time of each of an episode's calls."""
    await asyncio.sleep(REPLY_S * number / AT_ONCE)
    messages, seconds = [{"role": "system", "content": " rule" * SYSTEM_TOKENS}], []
    for turn in range(TURNS + number % 2):
        messages = messages[: 1 + 2 * FORK_AFTER] if turn == TURNS else messages
        messages.append(
            {"role": "user", "content": f"{number // GROUP_SIZE} {turn}{' seen' * OBSERVED_TOKENS}"}
        )
        start, body = time.perf_counter(), {"model": "x", "messages": messages}
        async with client.post(
            f"{url}/v1/chat/completions", json=body, headers={"x-api-key": key}
        ) as said:
            messages.append(json.loads(await said.read())["choices"][0]["message"])
        seconds.append(time.perf_counter() - start)
    return seconds


def play_all(endpoints: Sequence[tuple[str, str]]) -> list[float]:
    async def together() -> list[list[float]]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
            return await asyncio.gather(*(play(*x, n, client) for n, x in enumerate(endpoints)))

    return [each for episode in asyncio.run(together()) for each in episode]


async def time_calls(options: argparse.Namespace) -> None:
    """Time calls from another process, with a light client, and take off the engine's wait."""
    import transformers

    from hybridrl import Episode, Recipe
    from hybridrl.tasks.agents.encoding import AgentChat
    from hybridrl.tasks.agents.history import CallHistory
    from hybridrl.tasks.agents.server import AgentServer
    from hybridrl.tasks.agents.session import AgentSession, CallLimits

    gc.set_threshold(50_000)  # As in a worker.
    tokenizer, recipe = transformers.AutoTokenizer.from_pretrained(MODEL), Recipe()
    ending, limits = tokenizer.eos_token_id, CallLimits(4096, SAMPLED_TOKENS, 1000)
    chat = AgentChat(tokenizer, recipe.data, recipe.environment, [ending], len(tokenizer))
    chat.context_tokens = limits.context_tokens
    reply = [*tokenizer.encode(" said" * (SAMPLED_TOKENS - 1)), ending]

    async def generate(limit: int, turn: Any = None) -> Any:
        await asyncio.sleep(REPLY_S)
        turn.episode.add_sampled(reply, [0.0] * len(reply), 0)
        return "stop"

    server, rounds = AgentServer(MODEL, limits.context_tokens), []
    await server.start()
    with multiprocessing.get_context("spawn").Pool(1) as clients:
        for _ in range(options.repeats):
            with ExitStack() as serving:
                episodes, endpoints = [Episode.of([0]) for _ in range(AT_ONCE)], []
                for seed, episode in enumerate(episodes):
                    history = CallHistory(chat, episode, limits.context_tokens)
                    session = AgentSession(history, episode, generate, limits, seed)
                    access = serving.enter_context(server.serving(session))
                    endpoints.append((access.url, access.key))
                start = time.process_time()
                seconds = await asyncio.to_thread(clients.apply, play_all, [endpoints])
                cpu_s = (time.process_time() - start) / len(seconds)
            assert sum(len(each.branches()) for each in episodes) == 1.5 * AT_ONCE
            added = np.array(seconds) - REPLY_S
            rounds.append(1000 * np.array([*np.percentile(added, [50, 99]), cpu_s]))
    await server.close()
    names = ("added to the median call", "added at the 99th percentile", "of CPU a call")
    for name, values in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"With {AT_ONCE} episodes at once, ms {name}: {spread(values)}")


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["update", "endpoint"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--groups", type=int, default=1)
    parser.add_argument("--microbatch", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if "update" in options.parts:
        time_updates(options)
    if "endpoint" in options.parts:
        asyncio.run(time_calls(options))


if __name__ == "__main__":
    main()
