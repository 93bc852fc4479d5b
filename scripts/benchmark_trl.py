"""TRL's side of `benchmark.py`: one run of `GRPOTrainer`, with its times written as JSON."""

import json
import os
import re
import socket
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from benchmark_reward import reward

from hybridrl.backends.vllm.arguments import environment


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def fastest_microbatch(model: str, dtype: torch.dtype, length: int, new: int, rows: int) -> int:
    """Time a padded pass of the whole model at growing sizes, until one is no faster for a row."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    whole = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)

    def seconds_a_row(size: int, length: int) -> float:
        start = now()
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            tokens = torch.zeros(size, length, dtype=torch.long, device=device)
            logits = whole(input_ids=tokens, logits_to_keep=new, use_cache=False).logits
            logits.log_softmax(-1)[..., 0].sum().backward()
        return (now() - start) / size

    seconds_a_row(1, 8)  # This only warms up.
    most_tokens = 32768 if device == "cuda" else 4096
    best, least = 1, seconds_a_row(1, length)
    for size in (n for n in (2, 4, 8, 16, 32, 64) if rows % n == 0 and n * length <= most_tokens):
        if (seconds := seconds_a_row(size, length)) >= least:
            break
        best, least = size, seconds
    return best


def run(job: dict[str, Any]) -> dict[str, Any]:
    gpu = torch.cuda.is_available()
    if job["vllm"]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        os.environ.update(environment("cuda" if gpu else "cpu"), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, VLLM_CPU_KVCACHE_SPACE="3")
    import datasets
    import trl

    if job["vllm"] and not gpu:
        from trl.generation import vllm_generation

        # As on our side. TRL has no setting for these, and its bfloat16 is slow on a CPU.
        llm = vllm_generation.LLM
        ours = {"dtype": "float32", "enforce_eager": True, "block_size": 32}
        vllm_generation.LLM = lambda **given: llm(**given, **ours)
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    size = job["prompts"] * job["group_size"]
    config = trl.GRPOConfig(
        output_dir=job["folder"],
        # Float32 master weights on both sides. On a GPU both compute in bfloat16.
        model_init_kwargs={"dtype": "float32"},
        bf16=gpu,
        use_cpu=not gpu,
        gradient_checkpointing=False,
        per_device_train_batch_size=job["microbatch"],
        gradient_accumulation_steps=size // job["microbatch"],
        num_generations=job["group_size"],
        max_completion_length=job["new_tokens"],
        max_steps=1 + job["steps"],
        shuffle_dataset=False,
        use_vllm=job["vllm"],
        vllm_max_model_length=job["length"] + 64,
        vllm_importance_sampling_mode="token_truncate",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    steps: list[dict[str, float]] = []

    def rewards(completions: Any, completion_ids: Any, flat: list[bool], **_: Any) -> list[float]:
        steps[-1]["tokens/sampled"] = sum(map(len, completion_ids))
        return [reward(c[0]["content"], f) for c, f in zip(completions, flat, strict=True)]

    class Timed(trl.GRPOTrainer):
        def _generate(self, prompts: Any) -> Any:
            # The first step only warms up, so it is kept short.
            limit = job["new_tokens"] if self.state.global_step else 4
            if job["vllm"]:
                self.vllm_generation.max_completion_length = limit
            else:
                self.generation_config.max_new_tokens = limit
                self.generation_kwargs["max_new_tokens"] = limit
            start = now()
            generated = super()._generate(prompts)
            steps[-1]["time/generate"] = now() - start
            return generated

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            steps.append({"start": now(), "began": time.time()})

        def on_step_end(self, *_: Any, **__: Any) -> None:
            step = steps[-1]
            step["time/step"] = now() - step.pop("start")
            step["time/train"] = step["time/step"] - step["time/generate"]

    data = datasets.Dataset.from_list(rows)
    if "image" in data.column_names:
        data = data.cast_column("image", datasets.Image())
    trainer = Timed(job["model"], rewards, config, train_dataset=data, callbacks=[Clock()])
    for name, parameter in trainer.model.named_parameters():
        parameter.requires_grad_(not re.search("vision_model|connector", name))  # As on our side.
    trainer.train()
    on_device = torch.cuda.max_memory_allocated() if gpu else None
    return {"steps": steps[1:], "first_step_began": steps[0]["began"], "device_bytes": on_device}


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    if given["microbatch"]:
        result = run(given)
    else:
        compute = torch.bfloat16 if torch.cuda.is_available() else torch.float32
        count = given["prompts"] * given["group_size"]
        sizes = given["length"], given["new_tokens"], count
        result = {"microbatch": fastest_microbatch(given["model"], compute, *sizes)}
    Path(given["folder"], "result.json").write_text(json.dumps(result))
