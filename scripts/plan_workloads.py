"""The workloads on which the plan's model of time is fitted, and the others on which it is tested.

Models are random, so nearly every response runs to its limit. No test workload has the model of a
fitted one. Prompts and replies come out about a quarter longer than their sizes here, since the
tokenizer cuts the words that begin with its end token. The plan reads their real lengths.
"""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)
_TEMPLATE = (
    "{% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} w2 "
    "{% endfor %}{% if add_generation_prompt %}w4 {% endif %}"
)
_TEMPLATE_TOKENS = 3


def _experts(count: int, visited: int, width: int) -> dict[str, int]:
    return {"num_experts": count, "num_experts_per_tok": visited, "moe_intermediate_size": width}


def _delta_net(heads: int) -> dict[str, int]:
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    return sizes | {"linear_num_key_heads": heads, "linear_num_value_heads": heads}


MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-5M": ("Llama", (8192, 256, 768, 4, 4, 2), {"tie_word_embeddings": True}),
    "qwen2-30M": ("Qwen2", (16384, 384, 1536, 8, 6, 2), {}),
    "qwen3-50M": ("Qwen3", (32000, 512, 1536, 10, 8, 4), {"tie_word_embeddings": True}),
    "smollm-135M": ("Llama", (49152, 576, 1536, 30, 9, 3), {"tie_word_embeddings": True}),
    "moe-35M": ("Qwen3Moe", (8192, 384, 768, 6, 6, 2), _experts(16, 2, 256)),
    "hybrid-20M": ("Qwen3_5Text", (8192, 384, 1024, 8, 6, 2), _delta_net(4)),
    "fit-small": ("Llama", (4096, 192, 512, 3, 3, 1), {}),
    "fit-deep": ("Qwen3", (6000, 256, 640, 20, 4, 4), {"tie_word_embeddings": True}),
    "fit-wide": ("Llama", (12000, 896, 3072, 8, 14, 2), {"tie_word_embeddings": True}),
    "fit-vocabulary": ("Qwen2", (64000, 320, 1024, 5, 5, 1), {"tie_word_embeddings": True}),
    "fit-moe": ("Qwen3Moe", (6000, 320, 640, 4, 5, 1), _experts(32, 4, 192)),
    "fit-hybrid": ("Qwen3_5Text", (6000, 256, 768, 4, 4, 2), _delta_net(6)),
}


class Sizes(NamedTuple):
    prompts: int
    group_size: int
    prompt_tokens: int


class Trial(NamedTuple):
    """A run. One with several `sizes` takes as many steps of each."""

    model: str
    engine: str | None
    new_tokens: int
    sizes: list[Sizes]
    settings: str = ""


def _trial(model: str, engine: str | None, new: int, *sizes: Any, settings: str = "") -> Trial:
    return Trial(model, engine, new, [Sizes(*each) for each in sizes], settings)


TEST = {
    "grpo-long": _trial("llama-5M", "transformers", 256, (4, 4, 32)),
    "grpo-135M": _trial("smollm-135M", "vllm", 32, (2, 8, 48)),
    "grpo-prompts": _trial("qwen3-50M", "vllm", 24, (3, 16, 400)),
    "grpo-moe": _trial("moe-35M", "transformers", 64, (4, 6, 64)),
    "grpo-hybrid": _trial("hybrid-20M", "transformers", 48, (4, 4, 96)),
    "grpo-lora": _trial(
        "qwen2-30M", "vllm", 96, (8, 2, 64), settings="model.lora_rank=8 algorithm.kl_coef=0.01"
    ),
    "grpo-sglang": _trial("qwen2-30M", "sglang", 64, (4, 8, 48)),
    "ppo": _trial(
        "qwen2-30M",
        "transformers",
        48,
        (16, 1, 40),
        settings="algorithm.name=ppo algorithm.kl_coef=0.01 train.updates_per_step=2",
    ),
    "distill": _trial("llama-5M", "vllm", 96, (12, 2, 64), settings="algorithm.name=distill"),
    "sft": _trial("smollm-135M", None, 120, (8, 1, 60), settings="algorithm.name=sft"),
    "dpo": _trial("qwen3-50M", None, 100, (8, 2, 150), settings="algorithm.name=dpo"),
    "sft-megatron": _trial(
        "qwen2-30M", None, 400, (8, 1, 100), settings="algorithm.name=sft train.backend=megatron"
    ),
}
_TEACHER = "qwen2-30M"

_VARIED = (1, 2, 16), (4, 8, 16), (2, 4, 500)
FIT = {
    f"{model}-{engine}": _trial(f"fit-{model}", engine, new_tokens, *sizes)
    for model, engines, new_tokens, sizes in (
        ("small", ("transformers", "vllm"), 128, (*_VARIED, (8, 8, 40))),
        ("deep", ("transformers", "vllm", "sglang"), 32, _VARIED),
        ("wide", ("transformers", "vllm", "sglang"), 20, ((1, 2, 16), (4, 8, 16), (2, 4, 300))),
        ("vocabulary", ("transformers", "vllm"), 40, _VARIED),
        ("moe", ("transformers",), 40, _VARIED),
        ("hybrid", ("transformers",), 40, _VARIED),
    )
    for engine in engines
}
FIT |= {
    f"{model}-{name}": _trial(f"fit-{model}", engine, new_tokens, *sizes, settings=settings)
    for name, engine, new_tokens, settings in (
        ("kl", "vllm", 24, "algorithm.kl_coef=0.01"),
        ("lora", "vllm", 24, "algorithm.kl_coef=0.01 model.lora_rank=16"),
        ("megatron", "vllm", 24, "train.backend=megatron"),
    )
    for model, sizes in (("deep", _VARIED[1:]), ("wide", ((4, 8, 16), (2, 4, 300))))
}


def save_model(name: str, root: Path, weights: bool, vocabulary: int = 0) -> str:
    family, sizes, more = MODELS[name]
    values = dict(zip(_KEYS, sizes, strict=True)) | more | {"head_dim": 64, "eos_token_id": 2}
    values |= {"vocab_size": vocabulary or sizes[0], "max_position_embeddings": 4096}
    folder = root / f"{name}-{values['vocab_size']}"
    if not (folder / ("model.safetensors" if weights else "config.json")).exists():
        config = getattr(transformers, f"{family}Config")(**values, pad_token_id=None)
        saved = transformers.AutoModelForCausalLM.from_config(config) if weights else config
        saved.save_pretrained(folder)
        words = {f"w{index}": index for index in range(config.vocab_size)}
        core = Tokenizer(models.WordLevel(words, "w0"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="w2", chat_template=_TEMPLATE
        ).save_pretrained(folder)
    return str(folder)


def settings_of(trial: Trial, root: Path, steps: list[Sizes], weights: bool) -> list[str]:
    """Write the models, and the rows for `steps`, into `root`. Return the recipe's keys."""
    draw, most = random.Random(0), max(each.prompts for each in steps)

    def text(tokens: int) -> str:
        return " ".join(f"w{draw.randrange(5, 4000)}" for _ in range(tokens))

    replies = [] if trial.engine else ["completion"]
    replies = ["chosen", "rejected"] if "dpo" in trial.settings else replies
    with (data := root / "rows.jsonl").open("w") as file:
        for sizes in (each for each in steps for _ in range(most)):
            row = {"prompt": text(sizes.prompt_tokens - _TEMPLATE_TOKENS)}
            print(json.dumps(row | {x: text(trial.new_tokens - 1) for x in replies}), file=file)
    keys = {
        "model.path": save_model(trial.model, root, weights),
        "data": f"{{train: {data}, shuffle: false}}",
        "train.steps": len(steps),
    }
    if not trial.engine:
        keys["train.rows_per_step"] = most
    else:
        keys["rollout.engine"], keys["rollout.max_new_tokens"] = trial.engine, trial.new_tokens
        keys["rollout.prompts_per_step"] = most
        keys["rollout.group_size"] = max(each.group_size for each in steps)
    if "distill" in trial.settings:
        keys["teacher.path"] = save_model(_TEACHER, root, weights, MODELS[trial.model][1][0])
    elif trial.engine:
        keys["reward"] = f"{Path(__file__).with_name('benchmark_reward.py')}:varied"
    return [*(f"{key}={value}" for key, value in keys.items()), *trial.settings.split()]
