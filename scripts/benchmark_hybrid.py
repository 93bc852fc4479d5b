"""Times an update on Qwen3.5's shape: packed with shared prompts, and one sequence at a time.

    python scripts/benchmark_hybrid.py [--layers 4] [--new-tokens 32 128] [--device cuda]

The model is Qwen3.5-0.8B with random weights. With fewer than its 24 layers, the vocabulary
shrinks in proportion, so that the head keeps its share. An update includes AdamW's step.
"""

import argparse
import os
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers

from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.backends.hf.family import Packing
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.selection import start_trainer
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig
from hybridrl.core.batch import Batch
from hybridrl.core.config.algorithm import AlgorithmSettings
from hybridrl.core.episode import Episode

GROUP_SIZE, PROMPT_TOKENS = 8, 256


def save_model(folder: str, layers: int) -> None:
    config = transformers.Qwen3_5TextConfig(
        vocab_size=248_320 * layers // 24,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    )
    transformers.Qwen3_5ForCausalLM(config).save_pretrained(folder)


def group_of(new_tokens: int) -> Batch:
    prompt, mask = torch.randint(1000, (PROMPT_TOKENS,)), [0] * PROMPT_TOKENS + [1] * new_tokens
    rows = (torch.cat([prompt, torch.randint(1000, (new_tokens,))]) for _ in range(GROUP_SIZE))
    batch = Batch.of([Episode.of(row.numpy(), mask) for row in rows])
    noise = torch.randn(len(batch["tokens"]))
    return batch.with_tokens(advantages=noise, loss_weight=torch.ones_like(noise) / len(noise))


def update_seconds(trainer: Any, packing: Packing, batch: Batch) -> float:
    trainer.model._use(packing)
    start = time.perf_counter()
    trainer.forward_backward(batch, Algorithm(AlgorithmSettings(), GROUP_SIZE).objective)
    trainer.optimizer_step(1e-6)  # It reads the gradient's norm, and so waits for a GPU.
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    config = RuntimeConfig(torch.device("cuda:0"), torch.bfloat16) if on_gpu else None
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, options.layers)
        config = config or RuntimeConfig(torch.device("cpu"))
        trainer: Any = start_trainer(ModelSource(folder), config, OptimizerConfig())
    assert trainer.model.packing == Packing.SHARED_PREFIXES
    for new_tokens in options.new_tokens:
        batch, ways = group_of(new_tokens), (Packing.NONE, Packing.SHARED_PREFIXES)
        pairs = [
            [update_seconds(trainer, way, batch) for way in ways]
            for _ in range(1 + options.repeats)
        ][1:]
        ratios = sorted(alone / packed for alone, packed in pairs)
        print(
            f"Responses of {new_tokens} tokens: {statistics.median(x for _, x in pairs):.2f} s, "
            f"{statistics.median(ratios):.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
