"""Times a training step and a resharding on one device, beside a plain padded transformers step.

    python scripts/benchmark_device.py [--parts step peak savings scale choices resharding]

It needs only PyTorch and transformers: the model is random, in a published shape. It uses a
GPU if there is one. Each time is the median of several, after one to warm up.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

from hybridrl.backends import selection
from hybridrl.backends.fsdp.model import ShardedModel
from hybridrl.backends.hf.family import Packing
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig
from hybridrl.backends.training import head
from hybridrl.backends.training.matmul import matmul
from hybridrl.backends.weight_sync.protocol import WeightSender, receiving
from hybridrl.core.allocator import allocator_variables
from hybridrl.core.batch import Batch
from hybridrl.core.devices import release_cached_memory, synchronize, to_device
from hybridrl.core.episode import Episode
from hybridrl.core.microbatch import MicroBatch, ModelOutput
from hybridrl.core.resolved import Kept
from hybridrl.core.sampling import SamplingParams

GPU = torch.cuda.is_available()
DEVICE, DTYPE = torch.device("cuda:0" if GPU else "cpu"), torch.bfloat16 if GPU else torch.float32
# What a run's plan chooses when memory is plentiful.
MICROBATCH_TOKENS, CHUNK_TOKENS, BUCKET_BYTES = (16384, 1024, 2**28) if GPU else (1280, 64, 2**24)
KEEPS: tuple[Kept, ...] = ("gathered", "logits")
GROUP_SIZE = 8
SHAPES = {
    "tiny": (1024, 64, 128, 2, 1, True),
    "135M": (49152, 576, 1536, 9, 3, True),
    "0.5B": (151936, 896, 4864, 14, 2, True),
    "7B": (151936, 3584, 18944, 28, 4, False),
}
PARTS = ("step", "peak", "savings", "scale", "choices", "resharding")


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int
    """Of tensors on a GPU."""
    warm_up_seconds: float


def timed(action: Callable[[], object], repeats: int) -> Timing:
    gc.collect()
    release_cached_memory(DEVICE)
    take_peak()
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        action()
        synchronize(DEVICE)
        times.append(time.perf_counter() - start)
    return Timing(statistics.median(times[1:]), take_peak(), times[0])


def take_peak() -> int:
    if not GPU:
        return 0
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def report(name: str, timing: Timing, rows: list[Episode], base: Timing) -> None:
    speed = sum(row.sampled for row in rows) / timing.seconds
    line = f"{name:36}{timing.seconds:8.3f} s{timing.seconds / base.seconds:7.2f}x"
    line += f"{speed:9.0f} tokens/s"
    if GPU:
        line += f"{timing.peak_bytes / 2**30:7.1f} GiB{timing.peak_bytes / base.peak_bytes:6.2f}x"
    print(line, flush=True)


def make_rows(groups: int, prompt_tokens: int, new_tokens: int) -> list[Episode]:
    rows = []
    for _ in range(groups):
        prompt = torch.randint(1000, (prompt_tokens,))
        for length in torch.randint(new_tokens // 4, new_tokens + 1, (GROUP_SIZE,)).tolist():
            tokens = torch.cat([prompt, torch.randint(1000, (length,))])
            rows.append(Episode.of(tokens.numpy(), [False] * prompt_tokens + [True] * length))
    return rows


@contextlib.contextmanager
def saved_model(shape: str, layers: int) -> Iterator[str]:
    vocabulary, width, mlp_width, heads, kv_heads, tied = SHAPES[shape]
    config = transformers.Qwen2Config(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=tied,
    )
    with tempfile.TemporaryDirectory() as folder:
        with DEVICE:
            transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).save_pretrained(
                folder
            )
        yield folder


def time_plain(folder: str, rows: list[Episode], options: argparse.Namespace) -> tuple[Timing, int]:
    """With the fastest number of rows in a micro-batch, which is returned too.

    Padding on the right needs no mask, so attention gets SDPA's fastest kernel.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), lr=1e-6, fused=True)
    for layer in model.model.layers if options.compile else ():
        layer.compile(dynamic=True)
    first = options.prompt_tokens

    def step(size: int) -> None:
        for start in range(0, len(rows), size):
            parts = [torch.from_numpy(row.tokens).long() for row in rows[start : start + size]]
            padded = to_device(torch.nn.utils.rnn.pad_sequence(parts, True, -1), DEVICE)
            tokens, scored = padded.clamp(min=0), padded[:, first:] >= 0
            with torch.autocast(DEVICE.type, DTYPE, enabled=GPU):
                output = model(tokens[:, :-1], use_cache=False, logits_to_keep=scored.shape[1])
            chosen = output.logits.log_softmax(-1, torch.float32).gather(2, tokens[:, first:, None])
            del output
            (chosen[..., 0] * scored).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    found = []
    for size in (4, 8, 16, 32) if GPU else (4,):
        try:
            found.append((timed(functools.partial(step, size), options.repeats), size))
        except torch.OutOfMemoryError:
            break
    return min(found)


class MeanLogprob:
    """As much of an `Objective` as a trainer uses."""

    fields, unit, sampling = (), "token", SamplingParams()

    def __call__(self, output: ModelOutput, batch: MicroBatch) -> Any:
        return output.main.mean(), {}


def start_trainer(folder: str, **changes: Any) -> Any:
    gc.collect()  # An earlier trainer may still hold the device's memory.
    config = RuntimeConfig(DEVICE, DTYPE, 0, MICROBATCH_TOKENS, CHUNK_TOKENS, keeps=KEEPS)
    config = dataclasses.replace(config, **changes)
    return selection.start_trainer(ModelSource(folder), config, OptimizerConfig())


def update(trainer: Any, batch: Batch, scores_first: bool = False) -> None:
    if scores_first:
        trainer.forward(batch, SamplingParams())
    trainer.forward_backward(batch, MeanLogprob())
    trainer.optimizer_step(lr=1e-6)


def matmul_flops_per_second(repeats: int) -> float:
    """Measure the device's peak, on products of large random matrices."""
    size, count = (8192, 20) if GPU else (512, 2)
    left, right, out = torch.randn(3, size, size, dtype=DTYPE, device=DEVICE)
    timing = timed(lambda: [matmul(left, right, out=out) for _ in range(count)], repeats)
    return 2 * size**3 * count / timing.seconds


def update_flops(config: Any, rows: list[Episode]) -> int:
    """Count the products of an update that computes each group's prompt once, and nothing twice.

    A weight costs 6 for each token, forward and backward. In attention, a query costs 12 times the
    width for each key that it sees.
    """
    width, layers = config.hidden_size, config.num_hidden_layers
    kv_width = width * config.num_key_value_heads // config.num_attention_heads
    layer = width * (2 * width + 2 * kv_width + 3 * config.intermediate_size)
    tokens = keys = scored = 0
    for index, row in enumerate(rows):
        new = row.sampled
        places = range(len(row.tokens) - new if index % GROUP_SIZE else 0, len(row.tokens))
        tokens, keys, scored = tokens + len(places), keys + sum(places) + len(places), scored + new
    head = 6 * width * config.vocab_size * scored
    return layers * (6 * layer * tokens + 12 * width * keys) + head


def share_of_peak(flops: int, timing: Timing, repeats: int) -> dict[str, float]:
    speed, peak = flops / timing.seconds / 1e12, matmul_flops_per_second(repeats) / 1e12
    print(f"{'share of the matmul peak':36}{speed / peak:8.0%}: {speed:.3g} of {peak:.3g} TFLOP/s")
    return {"update_tflops": speed, "matmul_tflops": peak, "share_of_peak": speed / peak}


def time_training(folder: str, options: argparse.Namespace) -> dict[str, float]:
    lengths = options.prompt_tokens, options.new_tokens
    rows = make_rows(options.groups, *lengths)
    plain = time_plain(folder, rows, options) if "step" in options.parts else None
    trainer = start_trainer(folder, compile=options.compile)

    def time_step(rows: list[Episode], scores_first: bool = False) -> Timing:
        action = functools.partial(update, trainer, Batch.of(rows), scores_first)
        return timed(action, options.repeats)

    base = time_step(rows)
    report("hybridrl", base, rows, base)
    figures = base._asdict()
    if "peak" in options.parts:
        figures |= share_of_peak(
            update_flops(trainer.model.module.config, rows), base, options.repeats
        )
    if plain:
        report(f"padded transformers, {plain[1]} rows", plain[0], rows, base)
    if "savings" in options.parts:
        with mock.patch.object(trainer.model, "packing", Packing.PACKED):
            report("share_prompts off", time_step(rows), rows, base)
        whole = {"tokens_per_head_chunk": MICROBATCH_TOKENS, "keeps": ("gathered",)}
        unchunked = dataclasses.replace(trainer.config, **whole)
        with mock.patch.object(trainer, "config", unchunked):
            report("chunk_head off", time_step(rows), rows, base)
        report("reuse_logprobs off", time_step(rows, scores_first=True), rows, base)
        half = rows[: options.groups // 2 * GROUP_SIZE]
        report("skip_groups drops half the groups", time_step(half), rows, base)
    if "scale" in options.parts:
        many = make_rows(10 * options.groups, *lengths)
        report("ten times the prompts", time_step(many), many, base)
    return figures


def time_choices(folder: str, options: argparse.Namespace) -> dict[str, float]:
    """Time each of the trainer's choices. Returns its alternative's time over its own."""
    rows = make_rows(options.groups, options.prompt_tokens, options.new_tokens)
    batch, ratios = Batch.of(rows), {}

    def time_of(action: Callable[[Any, Batch], object] = update, **changes: Any) -> Timing:
        trainer = start_trainer(folder, **changes)
        return timed(functools.partial(action, trainer, batch), options.repeats)

    def compare(name: str, other: Timing, chosen: Timing) -> None:
        report(name, other, rows, chosen)
        ratios[name] = other.seconds / chosen.seconds

    def unpacked(packing: Packing) -> Timing:
        one_group = Batch.of(rows[:GROUP_SIZE])  # Single rows are slow.
        with mock.patch.object(ShardedModel, "_fault_of", lambda *_: "it is being timed"):
            trainer = start_trainer(folder)
        trainer.model.packing = packing
        return timed(functools.partial(update, trainer, one_group), options.repeats)

    def score_with_top_p(trainer: Any, batch: Batch) -> None:
        # At this temperature, a random model's nucleus is as narrow as a trained one's.
        trainer.forward(batch, SamplingParams(temperature=0.1, top_p=0.95))

    def two_updates(trainer: Any, batch: Batch, offloads_between: bool = False) -> None:
        for offloads in (offloads_between, True):
            update(trainer, batch)
            if offloads:
                trainer.offload()

    base = time_of()
    compare("logits made again", time_of(keeps=("gathered",)), base)
    compare("weights cast for each micro-batch", time_of(keeps=("logits",)), base)
    scoring_first = time_of(functools.partial(update, scores_first=True))
    compare("a pass for old log-probabilities", scoring_first, base)
    with mock.patch("hybridrl.backends.fsdp.model.fuse_norms"):
        compare("norms not fused", time_of(), base)
    compare("single rows, not padded batches", unpacked(Packing.NONE), unpacked(Packing.PADDED))
    with mock.patch.object(head, "_SEARCHED", 1):
        sorting = time_of(score_with_top_p)
    compare("top-p by sorting every row", sorting, time_of(score_with_top_p))
    compare(
        "offload after every update",
        time_of(functools.partial(two_updates, offloads_between=True), offload="all"),
        time_of(two_updates, offload="all", keeps=(*KEEPS, "optimizer")),
    )
    if torch.nn.attention.current_flash_attention_impl() == "FA3":
        trainer = start_trainer(folder)
        torch.nn.attention.restore_flash_attention_impl()
        older = timed(functools.partial(update, trainer, batch), options.repeats)
        compare("FlashAttention 2, not 3", older, base)
    return ratios


def receive(connection: Connection) -> None:
    """The engine's side, which answers each update with the most memory that it took."""
    while endpoint := connection.recv():
        with receiving(endpoint, DEVICE) as tensors:
            for _ in tensors:
                pass
        connection.send(take_peak())


def time_resharding(folder: str, engine: Connection, repeats: int) -> dict[str, float]:
    model = start_trainer(folder).model
    sender = WeightSender(selection.transport_for(DEVICE), DEVICE, BUCKET_BYTES, 600)
    peaks = []

    def sync() -> None:
        engine.send(sender.endpoint)
        sender.send(model.weights(DTYPE))
        peaks.append(engine.recv())

    seconds, peak, _ = timed(sync, repeats)
    sizes = [each.numel() * DTYPE.itemsize for each in model.tensors.values()]
    name = f"resharding, {model.module.config.num_hidden_layers} layers"
    line = f"{name:36}{seconds:8.3f} s{sum(sizes) / 2**30 / seconds:7.1f} GiB/s"
    if GPU:
        extra = peak - torch.cuda.memory_allocated() + max(peaks)
        multiple = (extra - 2 * BUCKET_BYTES) / max(sizes)
        line += f"; {extra / 2**20:.0f} MiB more: two buckets and {multiple:.2f} largest tensors"
    source, target = torch.ones(2, sum(sizes), dtype=torch.uint8, device=DEVICE)
    copy_seconds = timed(lambda: target.copy_(source), repeats).seconds
    print(f"{line}; {seconds / copy_seconds:.0f}x a plain copy", flush=True)
    return {"bytes": sum(sizes), "seconds": seconds, "plain_copy_seconds": copy_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    numbers = {"layers": 24, "groups": 16, "prompt-tokens": 512, "new-tokens": 512, "repeats": 3}
    for flag, default in numbers.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--shape", choices=SHAPES, default="0.5B")
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--compile", action="store_true", help="the layers of both sides")
    parser.add_argument("--json", type=Path, help="a file for the main figures")
    options = parser.parse_args()

    engine, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    receiver = context.Process(target=receive, args=(theirs,), daemon=True)
    receiver.start()
    os.environ.update(allocator_variables(os.environ, trains=True))
    theirs.close()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    collectives = "cpu:gloo,cuda:nccl" if GPU else "gloo"
    dist.init_process_group(collectives, store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, PyTorch {torch.__version__}, {DTYPE}")
    figures = {}
    with saved_model(options.shape, options.layers) as folder:
        if set(options.parts) - {"choices", "resharding"}:
            figures["update"] = time_training(folder, options)
        if "choices" in options.parts:
            figures["choices"] = time_choices(folder, options)
        if "resharding" in options.parts:
            figures["resharding"] = time_resharding(folder, engine, options.repeats)
            with saved_model(options.shape, max(1, options.layers // 4)) as shallow:
                time_resharding(shallow, engine, options.repeats)
    if options.json:
        options.json.write_text(json.dumps(figures))
    engine.send(None)
    receiver.join()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
