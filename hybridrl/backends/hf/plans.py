"""How a model may be divided, by transformers' own plans. The planner and the trainer both ask."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from hybridrl.backends.hf.family import blocks_of, decoder_path
from hybridrl.core.errors import InputError
from hybridrl.core.layout import ParallelDims

SEES_OWN_HEADS = "replicated_with_grad_allreduce"
_MATRIX_STYLES = (
    *("colwise", "colwise_gather_output", "colwise_rep"),
    *("rowwise", "rowwise_split_input", "rowwise_rep"),
)


class LayoutRefused(InputError):
    """A model cannot be divided in one way."""

    def __init__(self, reason: str, kind: str | None = None) -> None:
        super().__init__(f"{reason}. Set train.{kind}_parallel=1." if kind else reason)
        self.reason = reason


def experts_of(block: nn.Module) -> dict[str, Any]:
    """Find the modules in which transformers stacks all experts' weights."""
    return {name: each for name, each in block.named_modules() if hasattr(each, "_apply_gate")}


def tensor_styles(block: nn.Module, config: Any) -> dict[str, str]:
    """Return the style of each module that tensor parallelism divides. Experts stay whole."""

    def refusal(reason: str) -> InputError:
        plan = f"transformers' tensor-parallel plan for {config.model_type} models"
        return LayoutRefused(f"{plan} {reason}", "tensor")

    plan, styles = getattr(config, "base_model_tp_plan", None) or {}, {}
    experts = _prefixes(experts_of(block))
    for name, part in (*block.named_modules(), *block.named_parameters()):
        style = next((s for key, s in plan.items() if fnmatchcase(f"layers.0.{name}", key)), None)
        if style is None or f"{name}.".startswith(experts):
            continue
        is_matrix = isinstance(getattr(part, "base_layer", part), nn.Linear)
        is_norm = style == SEES_OWN_HEADS and isinstance(part, nn.Module)
        if not (is_norm or (is_matrix and style in _MATRIX_STYLES)):
            raise refusal(f"divides {name} as '{style}', which the trainer cannot do")
        styles[name] = style
    if not plan:
        raise refusal("is missing")
    # A weight that works on a matrix's divided output would get one rank's part of its gradient.
    owners = [name.rpartition(".")[0] for name, style in styles.items() if style == "colwise"]
    for name, _ in block.named_parameters():
        if name.startswith(_prefixes(owners)) and not name.startswith(_prefixes(styles) + experts):
            raise refusal(f"leaves out {name}")
    return styles


def stage_of_module(model: Any, layout: ParallelDims) -> dict[str, int]:
    """Return the pipeline stage of each module that holds weights."""
    config, decoder = model.config.get_text_config(), decoder_path(model)
    if shared := getattr(config, "num_kv_shared_layers", 0):
        reason = f"its last {shared} layers read the keys and values of earlier ones"
        raise LayoutRefused(reason, "pipeline")
    if model.seeing_parts:
        raise LayoutRefused("images reach only a model that is in one stage", "pipeline")
    last, blocks = layout.pipeline - 1, list(blocks_of(model))
    heads = model.get_output_embeddings(), getattr(model, "score", None)
    stages = {name: last for name, each in model.named_modules() if each in heads}
    stage = 0
    for name in getattr(config, "base_model_pp_plan", None) or ():
        path = f"{decoder}.{name}"
        if f"{path}.0" in blocks:
            for stage in range(last + 1):
                stages |= {blocks[i]: stage for i in layout.layers_of(stage, len(blocks))}
        elif hasattr(model.get_submodule(decoder), name):
            stages[path] = stage
    paths = _prefixes(stages)
    if unplaced := next((name for name in model.state_dict() if not name.startswith(paths)), None):
        reason = f"transformers has no pipeline plan for {config.model_type} models"
        raise LayoutRefused(f"{reason} that places {unplaced}", "pipeline")
    return stages


def _prefixes(modules: Any) -> tuple[str, ...]:
    return tuple(f"{name}." if name else "" for name in modules)
