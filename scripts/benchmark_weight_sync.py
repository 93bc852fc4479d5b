"""Measures the share of a model that each rank of a tensor-parallel vLLM replica receives.

    python scripts/benchmark_weight_sync.py [--shape 30B-A3B --layers 2] [--tensor-parallel 4]

The model has a published model's shape and random weights, so nothing is downloaded. One thread
for each rank plays the trainer. It uses GPUs if there are enough, and otherwise the CPU.
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

from hybridrl.backends import selection
from hybridrl.backends.engine import EngineSettings
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.vllm.engine import VllmEngine, update_shapes
from hybridrl.backends.weight_sync.parcels import pack
from hybridrl.backends.weight_sync.protocol import WeightSender, WeightStream

DTYPE = torch.bfloat16
BUCKET_BYTES = {"cpu": 16 * 2**20, "cuda": 256 * 2**20}
SHAPES = {
    "0.6B": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "30B-A3B": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
SHAPES["tiny"] = SHAPES["30B-A3B"] | {
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}


def save_config(folder: str, shape: str, layers: int | None) -> ModelSource:
    settings = {"vocab_size": 151_936, "head_dim": 128} | SHAPES[shape]
    settings |= {"num_hidden_layers": layers} if layers else {}
    transformers.AutoConfig.for_model(**settings).save_pretrained(folder)
    return ModelSource(folder)


def count_parcels(source: ModelSource) -> tuple[int, int]:
    """Count an update's tensors, and the parcels that they make with a GPU's buckets."""
    shapes = update_shapes(source)
    blank = ((name, torch.empty(each, dtype=DTYPE, device="meta")) for name, each in shapes.items())
    return len(shapes), sum(1 for _ in pack(blank, [{}], BUCKET_BYTES["cuda"]))


def measure(source: ModelSource, ranks: int, repeats: int) -> list[dict[str, float]]:
    """Return each update's seconds, and the largest share of the model that a rank received."""
    kind = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    devices = [torch.device(f"cuda:{rank}" if kind == "cuda" else "cpu") for rank in range(ranks)]
    shapes = update_shapes(source)
    # Tensors of one shape share their values, so that the senders need little memory.
    values = {shape: 0.02 * torch.randn(shape, dtype=DTYPE) for shape in set(shapes.values())}
    model_bytes = sum(values[shape].nbytes for shape in shapes.values())
    settings = EngineSettings(
        source, devices[0], DTYPE, 256, tensor_parallel=ranks, kv_cache_bytes=2**27
    )
    engine, updates = VllmEngine(settings), []
    try:
        held = [{shape: x.to(device) for shape, x in values.items()} for device in devices]
        transport = selection.transport_for(devices[0])
        senders = [WeightSender(transport, each, BUCKET_BYTES[kind], 600) for each in devices]
        with ThreadPoolExecutor(ranks) as threads:
            for _ in range(1 + repeats):
                start = time.perf_counter()
                sending = [
                    threads.submit(sender.send, [(name, own[x]) for name, x in shapes.items()])
                    for sender, own in zip(senders, held, strict=True)
                ]
                engine.update_weights(WeightStream([sender.endpoint for sender in senders]))
                for each in sending:
                    each.result()
                share = max(sender.sent_bytes for sender in senders) / model_bytes
                updates.append({"share": share, "seconds": time.perf_counter() - start})
    finally:
        engine.close()
    return updates


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--shape", choices=SHAPES, default="0.6B")
    parser.add_argument("--layers", type=int, help="fewer than the shape has")
    parser.add_argument("--tensor-parallel", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, help="a file for the figures")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tensors, parcels = count_parcels(save_config(f"{folder}/all", options.shape, None))
        source = save_config(f"{folder}/run", options.shape, options.layers)
        first, *later = measure(source, options.tensor_parallel, options.repeats)
    share, seconds = (statistics.median(each[key] for each in later) for key in first)
    print(f"All layers of {options.shape}: {tensors:,} tensors travel as {parcels:,} parcels.")
    print(f"First update: a rank gets {first['share']:.3f} of the model, {first['seconds']:.2f} s.")
    print(f"Later updates: a rank gets {share:.3f} of the model, {seconds:.2f} s.")
    if options.json:
        figures = {"tensors": tensors, "parcels": parcels, "first": first, "later": later}
        options.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
