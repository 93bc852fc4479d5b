"""Says which model to build, and builds it with parameters that take no memory yet."""

import contextlib
import functools
import logging
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hybridrl.backends.hf.adapters import adapter_settings, with_adapter
from hybridrl.backends.hf.family import has_towers
from hybridrl.backends.hf.files import (
    ADAPTER_CONFIG,
    holds_adapter,
    lazy_weights,
    locate,
    read_settings,
    weight_files,
)
from hybridrl.backends.hf.lora import Lora, add_adapters
from hybridrl.backends.hf.quantised import check_quantisation
from hybridrl.backends.hf.random_weights import random_weights
from hybridrl.backends.hf.vision import Vision
from hybridrl.core.errors import InputError, first_line

_ROWS_COMPARED = 256


@dataclass(frozen=True)
class ModelSource:
    folder: str
    trust_remote_code: bool = False
    head: Literal["tokens", "score"] = "tokens"
    """What the model gives at each position: logits over the vocabulary, or one number."""
    lora: Lora | None = None
    long_rope: bool | None = None
    """Which of LongRoPE's two sets of frequencies every position uses. None is as published."""
    adapter: str | None = None
    """The folder of a PEFT adapter that is merged into the weights as they are read."""
    vision: Vision | None = None
    """Without it, the model is built without its towers."""
    random_seed: int | None = None
    """With a seed the weights are drawn from it, and none are read from the folder."""

    @property
    def folders(self) -> list[str]:
        return [self.folder, self.adapter] if self.adapter else [self.folder]

    @property
    def tokenizer(self) -> str:
        """The folder of the model's tokenizer. An adapter may bring its own."""
        own = self.adapter and any(Path(self.adapter).glob("tokenizer*"))
        return self.folders[-1] if own else self.folder

    def config(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(
            self.folder, trust_remote_code=self.trust_remote_code
        )
        if self.long_rope is not None:
            pin_rope(config.get_text_config().rope_parameters, self.long_rope)
        return self.adjust(config)

    def adjust(self, config: Any) -> Any:
        """Make a config describe the weights as they are read, and return it.

        They are not quantised, and a stored head that differs from the embedding is not tied to it.
        """
        levels = config, config.get_text_config()
        for each in levels:
            vars(each).pop("quantization_config", None)
        if any(getattr(x, "tie_word_embeddings", False) for x in levels) and self.has_own_head():
            for each in levels:
                each.tie_word_embeddings = False
        return config

    def has_weights(self) -> bool:
        files = (path for folder in self.folders for path in weight_files(folder))
        return self.random_seed is not None or all(path.exists() for path in files)

    def weights(self) -> list[tuple[str, Any]]:
        """List the initial weights under their stored names, as lazy slices in layer order."""
        if (seed := self.random_seed) is not None:
            plain = ModelSource(self.folder, self.trust_remote_code, random_seed=seed)
            return random_weights(*_published_model(plain), seed)
        return with_adapter(lazy_weights(self.folder), self.folder, self.adapter)

    def has_own_head(self) -> bool:
        """Say whether a head is stored that is no copy of the embedding.

        A few rows tell, since the gradient of a softmax moves every row of a head.
        """
        stored = dict(self.weights()) if self.random_seed is None and self.has_weights() else {}
        if not (heads := [key for key in stored if key.endswith("lm_head.weight")]):
            return False
        head = stored.pop(heads[0])
        alike = [each for each in stored.values() if each.get_shape() == head.get_shape()]
        part = slice(min(_ROWS_COMPARED, head.get_shape()[0]))
        with torch.device("cpu"):  # The caller may be building on the meta device.
            rows = head[part]
            return bool(alike) and not any(rows.equal(x[part].to(rows.dtype)) for x in alike)

    def for_length(self, max_tokens: int) -> "ModelSource":
        """Fix a LongRoPE model's rotary frequencies for sequences of up to `max_tokens`.

        Such a model has a short and a long set. transformers picks one by the longest row of each
        pass, and vLLM once, by the longest that it may get. Equal sets make every side agree.
        """
        text, key = self.config().get_text_config(), "original_max_position_embeddings"
        for rope in _with_two_sets(getattr(text, "rope_parameters", None)):
            return replace(self, long_rope=bool(max_tokens > (rope.get(key) or getattr(text, key))))
        return self


def find_source(
    path: str, key: str, trust_remote_code: bool, revision: str | None = None, weights: bool = True
) -> ModelSource:
    """Find a model or a PEFT adapter by its folder or hub name, and check that it can be read."""
    folder, adapter = locate(path, key, revision), None
    if holds_adapter(folder):
        adapter, settings = locate(path, key, revision, weights), adapter_settings(folder, key)
        path, revision = str(settings["base_model_name_or_path"]), settings.get("revision")
        # A relative path may have been written from the adapter's folder, or one above it.
        nearby = (each / path for each in (Path(), Path(adapter), *Path(adapter).parents))
        path = next((str(x) for x in nearby if Path(x, "config.json").exists()), path)
        key = f"{key}: the base model that {Path(adapter, ADAPTER_CONFIG)} names"
        folder = locate(path, key, revision)
    if not Path(folder, "config.json").exists():
        raise InputError(f"{key}: {folder} has no config.json, so it is not a model.")
    for name in ("config.json", "hf_quant_config.json"):
        check_quantisation(read_settings(Path(folder, name)), key)
    if weights:
        folder = locate(path, key, revision, weights)
    source = ModelSource(folder, trust_remote_code, adapter=adapter)
    try:
        source.config()
    except InputError:
        raise
    except Exception as error:  # Configs validate themselves, each in its own way.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{key}: this model comes with code of its own. If you trust it, set "
                "model.trust_remote_code=true."
            ) from None
        raise InputError(f"{key}: {first_line(error)}") from None
    return source


def build_meta_model(source: ModelSource, dtype: torch.dtype) -> Any:
    """Build the model with its parameters on the meta device, and real buffers.

    A model with towers for images or sound is of its published class, with the towers taken out
    unless the source has a `vision`. `towers` lists the paths of those taken out, `seeing_parts`
    of those kept, and `source` says where the weights are.
    `get_decoder()` is the text decoder, and the head is `get_output_embeddings()` or `score`.
    """
    config = source.config()
    with (
        _hiding_kernels(source),
        register_module_parameter_registration_hook(_onto_meta),  # type: ignore[arg-type]
    ):
        kind = _auto_class(config, source)
        if source.head == "score":
            config.num_labels = 1
        model = kind.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
        _find_decoder(model)
        paths = _beside_the_text(model)
        model.towers, model.seeing_parts = ([], paths) if source.vision else (paths, [])
        for owner, _, name in (path.rpartition(".") for path in model.towers):
            setattr(model.get_submodule(owner), name, None)
        for part in map(model.get_submodule, model.seeing_parts):
            part.requires_grad_(bool(source.vision and source.vision.is_trained))
        if source.vision:
            source.vision.prepare(model)
        if source.head == "score" and kind is not transformers.AutoModelForSequenceClassification:
            _replace_head_by_score(model, dtype)
        if source.lora:
            add_adapters(model, source.lora)
    for name, buffer in model.named_buffers():  # `from_pretrained` does this for routers' biases.
        if any(x in name for x in getattr(model, "_keep_in_fp32_modules_strict", None) or ()):
            buffer.data = buffer.data.float()
    limit = getattr(config.get_text_config(), "time_step_limit", None)
    for module in model.modules():  # Some put a floor under Mamba2's step, but not when decoding.
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = limit or (0.0, math.inf)
    model.source = source
    # Dropout would make the trainer's probabilities differ from the sampler's.
    return model.eval()


@functools.cache
def _published_model(source: ModelSource) -> tuple[Any, torch.dtype]:
    """Build the whole language model, towers included, and give the type that its config names."""
    config = source.config()
    dtype = config.dtype or config.get_text_config().dtype or torch.float32
    with (
        torch.device("cpu"),  # The caller may be building on the meta device.
        _hiding_kernels(source),
        register_module_parameter_registration_hook(_onto_meta),  # type: ignore[arg-type]
    ):
        kind, trust = _auto_class(config, source), source.trust_remote_code
        return kind.from_config(config, dtype=torch.float32, trust_remote_code=trust), dtype


def materialize(model: nn.Module, device: torch.device) -> None:
    """Give a meta-device model's parameters memory, in place, so that tied weights stay tied."""
    for parameter in model.parameters():
        real = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, real)
    model.to(device)


def plain_attention(model: Any) -> str:
    """Pick one of transformers' kernels. SDPA ignores soft caps, and eager overflows in float16."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if getattr(model, "_supports_sdpa", False) and not capped else "eager"


def attention_span(config: Any) -> float:
    """Estimate the sequence length at which causal attention costs as much as a layer's matmuls."""
    text = config.get_text_config()
    mlp = getattr(text, "intermediate_size", 0) or text.hidden_size
    return 4 * text.hidden_size + 3 * (max(mlp) if isinstance(mlp, list) else mlp)


@contextlib.contextmanager
def _hiding_kernels(source: ModelSource) -> Iterator[None]:
    """Have transformers bind its PyTorch forms of recurrent layers, which the probe relies on.

    It would otherwise call any installed kernel unchecked, even on a CPU, and importing
    flash-linear-attention starts CUDA, even in the driver. A model's own code may need that one.
    """
    names = [] if source.trust_remote_code else ["fla"]
    if not torch.cuda.device_count():
        names = ["fla", "causal_conv1d", "mamba_ssm"]
    # It would advise installing what is hidden here.
    logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
    hidden = {name: None for name in names if name not in sys.modules}
    sys.modules.update(hidden)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            sys.modules.pop(name, None)


def _onto_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if parameter.is_meta:  # Already moved: a second object would untie it.
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _auto_class(config: Any, source: ModelSource) -> Any:
    own_code = (getattr(config, "auto_map", None) or ()) if source.trust_remote_code else ()
    names = ["AutoModelForCausalLM"]
    if has_towers(config) and names[0] not in own_code:
        # Those come first, since the causal class of such a model may have other tensor names.
        names = ["AutoModelForImageTextToText", "AutoModelForMultimodalLM", *names]
    if source.head == "score":
        names.insert(0, "AutoModelForSequenceClassification")
    for name in names:
        kind = getattr(transformers, name)
        if name in own_code or type(config) in kind._model_mapping:  # noqa: SLF001
            return kind
    return transformers.AutoModelForCausalLM  # Its error lists the kinds of model that it knows.


def _find_decoder(model: Any) -> None:
    """Mend `get_decoder` where transformers' guess at it includes the head, as for Llama 4."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    inner = [x for x in decoder.children() if isinstance(x, transformers.PreTrainedModel)]
    if head in decoder.children() and len(inner) == 1:
        model.get_decoder = functools.partial(model.get_submodule, _path_of(inner[0], model))


def _beside_the_text(model: Any) -> list[str]:
    """Return the paths of the parts that text does not pass through."""
    kept = {model.get_decoder(), model.get_output_embeddings(), getattr(model, "score", None)}

    def prune(module: Any, path: str) -> Iterator[str]:
        for name, part in (*module.named_parameters(recurse=False), *module.named_children()):
            if hasattr(part, "vocab_offset"):  # Gemma 3n looks every token up in these.
                part.requires_grad_(False)
            elif isinstance(part, nn.Parameter) or kept.isdisjoint(part.modules()):
                yield path + name
            elif part not in kept:
                yield from prune(part, f"{path}{name}.")

    text_only = model in kept or not has_towers(model.config)
    return [] if text_only else list(prune(model, ""))


def _replace_head_by_score(model: Any, dtype: torch.dtype) -> None:
    """Make a classifier of a family for which transformers has none."""
    head = model.get_output_embeddings()
    owner, _, name = _path_of(head, model).rpartition(".")
    setattr(model.get_submodule(owner), name, None)
    model.score = nn.Linear(head.in_features, 1, bias=False, dtype=dtype)


def _path_of(module: nn.Module, model: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def rope_follows_length(config: Any) -> bool:
    """Say whether the longest row of a pass still chooses between two sets of frequencies."""
    settings = getattr(config, "rope_parameters", None)
    return any(rope["long_factor"] != rope["short_factor"] for rope in _with_two_sets(settings))


def pin_rope(settings: Any, long: bool) -> None:
    """Replace one set by the other, in a config's rope parameters or in a whole config.json."""
    kept, replaced = ("long", "short") if long else ("short", "long")
    for rope in _with_two_sets(settings):
        for kind in ("factor", "mscale"):
            if f"{kept}_{kind}" in rope:
                rope[f"{replaced}_{kind}"] = rope[f"{kept}_{kind}"]


def _with_two_sets(settings: Any) -> Iterator[dict[str, Any]]:
    if isinstance(settings, dict):
        if "long_factor" in settings and "short_factor" in settings:
            yield settings
        for inner in settings.values():
            yield from _with_two_sets(inner)
