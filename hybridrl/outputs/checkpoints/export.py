"""From a checkpoint to a plain Hugging Face folder, on one CPU and one file's worth at a time."""

import itertools
import json
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves
from transformers.dynamic_module_utils import get_relative_import_files

from hybridrl.backends.hf import names
from hybridrl.backends.hf.adapters import bare_name, plain_factors
from hybridrl.backends.hf.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_settings
from hybridrl.backends.hf.meta_model import ModelSource, build_meta_model, pin_rope
from hybridrl.backends.hf.quantised import DTYPES
from hybridrl.backends.hf.rounding import stochastically_rounded
from hybridrl.core.errors import InputError
from hybridrl.outputs.checkpoints.shards import tensor_reader
from hybridrl.outputs.storage import StoragePath

FILE_BYTES = 2 * 2**30
_PROCESSOR_FILES = "*processor_config.json"
_SCORE = "score.weight"


def export(
    checkpoint: StoragePath | None,
    source: ModelSource,
    tokenizer: Any,
    folder: Path,
    adapter_of: str | None = None,
    computed_in: str = "float32",
    dtype: str | None = None,
) -> None:
    """Write the policy that was trained in the type `computed_in` into an empty folder.

    `adapter_of` names the base model, and asks for the LoRA adapter alone. `dtype` asks for the
    weights that an engine of that type needs, in place of the initial model's type. With no
    `checkpoint`, every tensor is the initial model's.
    """
    if not Path(source.folder, "config.json").exists():
        raise InputError(
            f"model.path: {source.folder} is gone, and an export needs the initial model. The "
            "checkpoint is intact. Put the model back, or run `hybridrl export` with model.path=..."
        )
    if adapter_of and not source.lora:
        raise InputError("This run trained every weight, so it has no adapter. Drop --adapter.")
    if adapter_of and source.long_rope:
        raise InputError(
            "This run used LongRoPE's long frequencies at every position, which an adapter alone "
            "cannot tell its base model. Drop --adapter."
        )
    folder.mkdir(parents=True, exist_ok=True)
    model = build_meta_model(source, torch.float32)
    if adapter_of and checkpoint:
        _write_adapter(checkpoint, model, folder, adapter_of)
    else:
        wanted = getattr(torch, dtype) if dtype else None
        _write_model(checkpoint, model, folder, getattr(torch, computed_in), wanted)
        _write_configs(model, folder, tokenizer.pad_token_id)
    ordinary, *_ = tokenizer.save_pretrained(folder)
    for path in folder.glob("*.safetensors"):  # safetensors makes them private.
        shutil.copymode(ordinary, path)


def _write_model(
    checkpoint: StoragePath | None,
    model: Any,
    folder: Path,
    computed_in: torch.dtype,
    wanted: torch.dtype | None,
) -> None:
    """Write every tensor of the source, each in its own name, shape and type.

    A classifier loses the tensors that predict tokens, and a new head gets the others' type.
    """
    source, stored = model.source, dict(model.source.weights())
    tensors, origins = model.state_dict(keep_vars=True), names.origins_of(model)
    parameters = dict(model.named_parameters())
    origin_of = {
        first: origin
        for name, first in names.first_names(tensors).items()
        if (origin := origins.get(names.without_adapters(name)))
    }
    kinds = Counter(each.get_dtype() for each in stored.values() if len(each.get_shape()) > 1)
    usual = DTYPES.get(kinds.most_common(1)[0][0], torch.float32)
    if source.lora and usual == torch.float32 and computed_in != torch.float32:
        # Merged in float32, the adapter would be rounded away by whoever loads it in that type.
        wanted = wanted or computed_in
    dtypes = {_SCORE: wanted or usual}
    for name, origin in origin_of.items():
        own = DTYPES.get(stored[next(iter(origin.shapes))].get_dtype(), tensors[name].dtype)
        dtypes[names.without_adapters(name)] = (wanted or own) if name in parameters else own
    trained = tensor_reader(checkpoint / "policy") if checkpoint else lambda _: None

    def initial(name: str) -> torch.Tensor:
        parts = [(key, stored[key]) for key in origin_of[name].shapes]
        if origin_of[name].converter is None:
            return parts[0][1][...]
        return dict(names.from_checkpoint(model, parts))[name][...]

    def full_tensor(name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = trained(f"model.{name}")
        if tensor is not None and names.is_adapter(name):
            return tensor
        if tensor is None:  # Frozen weights and buffers are the initial model's.
            tensor = initial(name)
            if not (wanted and name in parameters):
                return tensor.to(dtype)
        # The policy is its weights as the forward pass cast them. A float32 tensor keeps every
        # digit of trained weights, and whoever loads it in the run's type makes the same cast.
        if wanted or dtype != torch.float32:
            tensor = tensor.to(computed_in)
        return stochastically_rounded(tensor, dtype, name)

    kept = names.tower_tensors if source.head == "score" else names.unused_tensors
    untouched = ((key, tensor[...]) for key, tensor in kept(model))
    written = names.to_checkpoint(model, full_tensor, dtypes)
    _write_weights(itertools.chain(written, untouched), folder)


def _write_configs(model: Any, folder: Path, pad_token_id: int | None) -> None:
    """Copy the model's and the processor's configs and code, and say what the run has changed."""
    source, initial = model.source, Path(model.source.folder)
    configs = ["config.json", *(path.name for path in initial.glob(_PROCESSOR_FILES))]
    if source.head == "tokens":
        configs += [path.name for path in initial.glob("generation_config.json")]
    for name in (*configs, *_modules_of(initial, [*configs, "tokenizer_config.json"])):
        shutil.copyfile(initial / name, folder / name)
    config, untied = read_settings(initial / "config.json"), source.has_own_head()
    for level in (config, config.get("text_config") or {}):
        level.pop("quantization_config", None)
        if untied and level.get("tie_word_embeddings", True):
            level["tie_word_embeddings"] = False
    if source.long_rope:  # Short sequences were trained with the long frequencies too.
        pin_rope(config, long=True)
    if source.head == "score":
        _declare_classifier(config, type(model).__name__, pad_token_id)
    if config != read_settings(initial / "config.json"):
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def _declare_classifier(config: dict[str, Any], class_name: str, pad_token_id: int | None) -> None:
    """Give a config one output and the usual class name, even if transformers lacks that class."""
    family = re.sub(r"(For[A-Z]\w*|LMHeadModel)$", "", class_name)
    config["architectures"] = [f"{family}ForSequenceClassification"]
    config.pop("num_labels", None)
    config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    for level in (config, config.get("text_config") or {}):
        level["pad_token_id"] = pad_token_id


def _modules_of(model: Path, configs: list[str]) -> set[str]:
    """Name the Python files that the model's configs refer to, and the ones that those import."""
    classes = tree_leaves([read_settings(model / name).get("auto_map", []) for name in configs])
    named = {model / f"{name.rpartition('.')[0]}.py" for name in classes if name}
    files = [str(path) for path in model.glob("*.py") if path in named]
    imported = [Path(x) for file in files for x in get_relative_import_files(file)]
    return {path.name for path in (*map(Path, files), *imported) if path.parent == model}


def _write_weights(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    held: dict[str, torch.Tensor] = {}
    files: dict[str, str] = {}
    total = 0

    def write(name: str) -> None:
        save_file(held, folder / name, {"format": "pt"})
        files.update(dict.fromkeys(held, name))
        held.clear()

    def numbered() -> str:
        return f"model-{len(set(files.values())) + 1:05d}.safetensors"

    for name, tensor in tensors:
        if held and sum(each.nbytes for each in held.values()) + tensor.nbytes > FILE_BYTES:
            write(numbered())
        # Experts that were split off one tensor share its memory, which safetensors refuses.
        held[name] = tensor.clone(memory_format=torch.contiguous_format)
        total += tensor.nbytes
    if not files:
        write("model.safetensors")
        return
    write(numbered())
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def _write_adapter(checkpoint: StoragePath, model: Any, folder: Path, base_model: str) -> None:
    source, trained = model.source, tensor_reader(checkpoint / "policy")
    config = model.peft_config["default"]
    factors: dict[str, Any] = {
        name: [trained(f"model.{name}.lora_{x}.default.weight") for x in "AB"]
        for name, module in model.named_modules()
        if hasattr(module, "lora_A")
    }
    if source.adapter:
        factors = _stacked(factors, config.lora_alpha / config.r, source.adapter, model)
        config.r = config.lora_alpha = len(next(iter(factors.values()))[0])
        base_model = read_settings(Path(source.adapter, ADAPTER_CONFIG))["base_model_name_or_path"]
    tensors = {
        f"base_model.model.{name}.lora_{x}.weight": tensor
        for name, pair in factors.items()
        for x, tensor in zip("AB", pair, strict=True)
    }
    # peft has shortened the names, which would then match in a tower too.
    config.target_modules = list(factors)
    config.base_model_name_or_path, config.task_type = base_model, "CAUSAL_LM"
    kind, causal = type(model), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if source.head == "score":
        tensors[f"base_model.model.{_SCORE}"] = trained(f"model.{_SCORE}")
        config.task_type, config.modules_to_save = "SEQ_CLS", ["score"]
    elif model.towers and causal.get(type(model.config), None) is not kind:
        config.task_type = None  # As a causal model, its layers would have other names.
        config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    config.save_pretrained(folder)


def _stacked(factors: dict[str, Any], scale: float, earlier: str, model: Any) -> dict[str, Any]:
    """Join the run's adapter and the one that it started from into one, with a scale of 1."""
    paths = {bare_name(name): name for name, _ in model.named_modules() if "base_layer" not in name}
    pairs = defaultdict(list)
    for name, (a, b) in plain_factors(earlier).items():
        pairs[paths.get(bare_name(name), name)].append((a, b))
    for name, (a, b) in factors.items():
        pairs[name].append((a, b * scale))
    rank = max(sum(len(a) for a, _ in each) for each in pairs.values())
    joined = {}
    for name, each in pairs.items():
        a, b = torch.cat([a for a, _ in each]), torch.cat([b for _, b in each], dim=1)
        spare = rank - len(a)
        joined[name] = F.pad(a, (0, 0, 0, spare)), F.pad(b, (0, spare))
    return joined
