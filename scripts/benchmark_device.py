"""Times a training step and a resharding on one device, beside a plain padded transformers step.

    python scripts/benchmark_device.py [--layers 24] [--prompt-tokens 512] [--new-tokens 512]

It needs only PyTorch and transformers: the model is random, in the shape of Qwen2.5-0.5B. It uses
a GPU if there is one. Each time is the median of several, after one to warm up.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

from hybridrl import backend
from hybridrl.devices import release_cached_memory, synchronize
from hybridrl.models.skeleton import ModelSource
from hybridrl.resharding.protocol import Endpoint
from hybridrl.resharding.receiver import receiving
from hybridrl.resharding.sender import WeightSender
from hybridrl.training.head import Head
from hybridrl.training.model import Execution, ShardedModel
from hybridrl.training.packing import Row
from hybridrl.training.trainer import Optimization, Trainer

GPU = torch.cuda.is_available()
DEVICE, DTYPE = torch.device("cuda:0" if GPU else "cpu"), torch.bfloat16 if GPU else torch.float32


def report(name: str, action: Callable[[], object], repeats: int, work: float, unit: str) -> None:
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        action()
        synchronize(DEVICE)
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times[1:])
    peak = f"{torch.cuda.max_memory_allocated() / 2**30:8.1f} GiB" if GPU else ""
    print(f"{name:22}{seconds:8.3f} s{work / seconds:12.1f} {unit}{peak}", flush=True)


def plain_step(folder: str, rows: list[Row], options: argparse.Namespace) -> Callable[[], None]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(
        DEVICE
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step() -> None:
        for start in range(0, len(rows), 8):
            parts = [row.tokens for row in rows[start : start + 8]]
            padded = torch.nn.utils.rnn.pad_sequence(parts, True, -1).to(DEVICE)
            tokens, mask = padded.clamp(min=0), padded >= 0
            first = options.prompt_tokens
            with torch.autocast(DEVICE.type, DTYPE, enabled=GPU):
                kept = tokens.shape[1] - first + 1
                logits = model(tokens, mask, use_cache=False, logits_to_keep=kept).logits[:, :-1]
            chosen = logits.float().log_softmax(-1).gather(2, tokens[:, first:, None])[..., 0]
            (chosen * mask[:, first:]).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def receive(endpoint: Endpoint, times: int) -> None:
    for _ in range(times):
        with receiving(endpoint, DEVICE) as tensors:
            for _tensor in tensors:
                pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (
        ("layers", 24),
        ("groups", 8),
        ("prompt-tokens", 512),
        ("new-tokens", 512),
    ):
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()

    torch.manual_seed(0)
    rows = []
    for _ in range(options.groups):
        prompt = torch.randint(1000, (options.prompt_tokens,))
        for length in torch.randint(options.new_tokens // 4, options.new_tokens + 1, (8,)).tolist():
            tokens = torch.cat([prompt, torch.randint(1000, (length,))])
            rows.append(Row(tokens, torch.arange(len(tokens)) >= len(prompt)))
    sampled = sum(int(row.scored.sum()) for row in rows)
    config = transformers.Qwen2Config(
        vocab_size=151936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=options.layers,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    collectives = "cpu:gloo,cuda:nccl" if GPU else "gloo"
    dist.init_process_group(collectives, store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen2ForCausalLM(config).save_pretrained(folder)
        report(
            "padded transformers",
            plain_step(folder, rows, options),
            options.repeats,
            sampled,
            "tokens/s",
        )
        release_cached_memory(DEVICE)
        kernel = backend.attention_kernel_for(DEVICE, DTYPE)
        limit = 8 * (options.prompt_tokens + options.new_tokens)
        execution = Execution(DEVICE, DTYPE, kernel, limit, compile=options.compile)
        model = ShardedModel(ModelSource(folder), execution, Head(tokens_per_chunk=1024), True)
    trainer = Trainer(model, Optimization())

    def step() -> None:
        trainer.update(rows, lambda scores, _: (scores.values.mean(), {}), lr=1e-6)

    report("hybridrl", step, options.repeats, sampled, "tokens/s")

    sender = WeightSender(backend.transport_for(DEVICE), DEVICE, 2**28 if GPU else 2**24, 600)
    arguments = sender.endpoint, options.repeats + 1
    receiver = multiprocessing.get_context("spawn").Process(target=receive, args=arguments)
    receiver.start()
    size = model.module.num_parameters() * DTYPE.itemsize / 2**30
    report(
        "resharding",
        lambda: sender.send(model.checkpoint_tensors(DTYPE)),
        options.repeats,
        size,
        "GiB/s",
    )
    receiver.join()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
