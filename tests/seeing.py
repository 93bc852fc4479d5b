"""Tiny random vision models with working processors, and plain transformers' view of images."""

import functools
import json
import re

import PIL.Image
import torch
import transformers
from tokenizers import AddedToken

from tests import published, tiny

_SMOL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SMOL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_QWEN = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_GEMMA = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
PLACEHOLDER = len(tiny.WORDS)
_TOWER = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_LLAMA = {"model_type": "llama"}
_QWEN_TOWER = published.FAMILIES["Qwen3-VL"][2]["vision_config"]
_QWEN_2 = {"rope_parameters": {"rope_type": "default", "mrope_section": [6, 5, 5]}}
_QWEN_2 |= {"num_attention_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def _like(family, name, text=None, **tower):
    _, own, around = published.FAMILIES[family]
    tower = tower or around["vision_config"]
    return name, own | (text or {}), around | {"vision_config": tower}


def _smol(name):
    around = {"vision_config": _TOWER, "image_token_id": PLACEHOLDER, "scale_factor": 2}
    return name, _LLAMA, around | {"pad_token_id": 0}


FAMILIES = {
    "LLaVA": (
        "LlavaForConditionalGeneration",
        _LLAMA,
        {"vision_config": _TOWER, "image_token_index": PLACEHOLDER, "image_seq_length": 16},
    ),
    "SmolVLM": _smol("Idefics3ForConditionalGeneration"),
    "Gemma 3": _like(
        "Gemma 3", "Gemma3ForConditionalGeneration", {"sliding_window": 3}, **_TOWER,
        vision_use_head=False,
    ),
    "Qwen3-VL": published.FAMILIES["Qwen3-VL"],
    "Qwen3.5": published.FAMILIES["Qwen3.5"],
}  # fmt: skip
MORE_FAMILIES = {
    "SmolVLM2": _smol("SmolVLMForConditionalGeneration"),
    "Qwen2-VL": _like(
        "Qwen3-VL", "Qwen2VLForConditionalGeneration", _QWEN_2,
        depth=1, num_heads=2, embed_dim=64, hidden_size=64, patch_size=16,
    ),
    "Qwen2.5-VL": _like(
        "Qwen3-VL", "Qwen2_5_VLForConditionalGeneration", _QWEN_2,
        depth=2, num_heads=2, out_hidden_size=64, patch_size=16, window_size=64,
        fullatt_block_indexes=[1],
    ),
    "Qwen3-VL-MoE": _like("Qwen3-VL", "Qwen3VLMoeForConditionalGeneration", _EXPERTS),
    "Qwen3.5-MoE": _like(
        "Qwen3.5", "Qwen3_5MoeForConditionalGeneration",
        _EXPERTS | {"shared_expert_intermediate_size": 32},
    ),
}  # fmt: skip


def _template(image):
    """Write the tiny tokenizer's template for content that may be a list of parts."""
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        f"{{{{ p.text if p.type == 'text' else ' {image} ' }}}}{{% endfor %}}{{% endif %}}"
    )
    template, count = re.subn(r"\{\{ m(\.content|\['content'\]) \}\}", parts, tiny.TEMPLATE)
    assert count
    return template


def _tokenizer(added, image, **named):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken(each, special=True) for each in added], special_tokens=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<unk>",
        chat_template=_template(image),
        extra_special_tokens=named,
    )


def _processor(family):
    square = {"height": 32, "width": 32}
    if family == "LLaVA":
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=square)
        options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        tokenizer = _tokenizer(["<image>"], "<image>")
        return transformers.LlavaProcessor(images, tokenizer, patch_size=8, **options)
    if family == "Gemma 3":
        tokenizer = _tokenizer(_GEMMA.values(), _GEMMA["boi_token"], **_GEMMA)
        images = transformers.Gemma3ImageProcessor(size=square)
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
    if family.startswith("SmolVLM"):
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        tokenizer = _tokenizer(_SMOL, "<image>")
        if family == "SmolVLM":
            images = transformers.Idefics3ImageProcessor(**sizes)
            return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
        images, videos = transformers.SmolVLMImageProcessor(**sizes), "SmolVLMVideoProcessor"
        videos = getattr(transformers, videos)()
        return transformers.SmolVLMProcessor(images, tokenizer, videos, image_seq_len=4)
    size = {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=16)
    tokenizer = _tokenizer(_QWEN, "<|vision_start|><|image_pad|><|vision_end|>")
    name = {"Qwen2-VL": "Qwen2VL", "Qwen2.5-VL": "Qwen2_5_VL"}.get(family, "Qwen3VL")
    videos = "Qwen3VL" if name == "Qwen3VL" else "Qwen2VL"
    videos = getattr(transformers, f"{videos}VideoProcessor")()
    return getattr(transformers, f"{name}Processor")(images, tokenizer, videos)


def save_model(folder, family, seed=0, **changes):
    published.save_model(folder, (FAMILIES | MORE_FAMILIES)[family], seed=seed, **changes)
    for file in folder.glob("*processor_config.json"):
        file.unlink()
    processor = _processor(family)
    processor.chat_template = processor.tokenizer.chat_template
    processor.save_pretrained(folder)
    return str(folder)


def noise(seed, size=(64, 48)):
    values = torch.randint(256, (4, 4, 3), generator=torch.Generator().manual_seed(seed))
    return PIL.Image.fromarray(values.byte().numpy()).resize(size)


def save_rows(folder, rows):
    """Write rows whose `images` are Pillow's as a file, with those beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for number, row in enumerate(rows):
        names = [f"{number}-{place}.png" for place in range(len(row["images"]))]
        for name, image in zip(names, row["images"], strict=True):
            image.save(folder / name)
        lines.append(json.dumps(row | {"images": names}) + "\n")
    (folder / "rows.jsonl").write_text("".join(lines))
    return str(folder / "rows.jsonl")


@functools.cache
def processor_of(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


def distributions(model, tokens, mask, images, masked=True):
    """[trained tokens, vocabulary] log-probabilities, by the model's own forward pass."""
    processor, ids = processor_of(model.name_or_path), torch.as_tensor(tokens)[None]
    inputs = {}
    if images:
        inputs = dict(
            processor([images], [processor.image_token * len(images)], return_tensors="pt")
        )
        del inputs["input_ids"], inputs["attention_mask"]
        inputs["pixel_values"] = inputs["pixel_values"].double()
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = (ids == PLACEHOLDER).long()
    logits = model(input_ids=ids, **inputs, use_cache=False).logits[0, :-1]
    never = [PLACEHOLDER, getattr(model.config, "video_token_id", PLACEHOLDER)]
    logits = logits.index_fill(1, torch.tensor(never), -torch.inf) if masked else logits
    return logits.log_softmax(-1)[torch.as_tensor(mask).bool()[1:]]


def logprobs(model, tokens, mask, images, masked=True):
    labels = torch.as_tensor(tokens)[torch.as_tensor(mask).bool()]
    return distributions(model, tokens, mask, images, masked).gather(1, labels[:, None])[:, 0]
