"""The CPU time and memory of reading, checking and tokenising a file of short questions."""

import argparse
import io
import json
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import PIL.Image
import pyarrow.parquet
import transformers

from hybridrl import Recipe
from hybridrl.backends.hf.meta_model import find_source
from hybridrl.backends.hf.vision import vision_of
from hybridrl.outputs.monitoring.profiling import memory_in_use
from hybridrl.tasks.data import load_prompts


def write_rows(folder: Path, count: int, images: str | None) -> Path:
    rows: list[dict] = [{"question": f"What is {n} + 7?", "answer": n + 7} for n in range(count)]
    for n, row in enumerate(rows if images else ()):
        noise = PIL.Image.frombytes("RGB", (128, 128), random.Random(n).randbytes(3 * 128**2))
        noise.save(folder / f"{n}.png" if images == "paths" else (file := io.BytesIO()), "PNG")
        row["images"] = [f"{n}.png" if images == "paths" else {"bytes": file.getvalue()}]
    if images == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
        return folder / "rows.parquet"
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    parser.add_argument("--model", help="by default SmolLM2-135M, or with images SmolVLM-256M")
    parser.add_argument("--images", choices=["paths", "parquet"], help="48 KiB in each row")
    options = parser.parse_args()

    default = "SmolVLM-256M" if options.images else "SmolLM2-135M"
    model = options.model or f"HuggingFaceTB/{default}-Instruct"
    source = find_source(model, "--model", False, weights=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder)
    vision = vision_of(source.config(), source.folder, 512**2, False) if options.images else ""
    cache = "huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE"
    with tempfile.TemporaryDirectory() as folder, mock.patch(cache, folder):
        with ProcessPoolExecutor(1) as writer:  # Its memory does not count.
            path = writer.submit(write_rows, Path(folder), options.rows, options.images).result()
        settings = Recipe.load({"data.train": str(path)}).data
        before_bytes, start = memory_in_use()["host_bytes"], time.process_time()
        load_prompts(settings, tokenizer, seed=0, vision=vision)
    peak_mib = memory_in_use()["host_peak_bytes"] / 2**20
    print(
        f"{time.process_time() - start:.0f} s of CPU time, and a peak of {peak_mib:.0f} MiB, of "
        f"which {peak_mib - before_bytes / 2**20:.0f} came while loading"
    )


if __name__ == "__main__":
    main()
