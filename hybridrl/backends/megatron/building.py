"""Builds a rank's part of Megatron's GPT model, to match a model of transformers."""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils

from hybridrl.backends.compiling import check_compiler
from hybridrl.backends.megatron.layers import SequenceParallelNorm, TreeAttention
from hybridrl.backends.trainer import RuntimeConfig
from hybridrl.core.layout import ParallelDims

# Without Transformer Engine, the router reads a name that its module has failed to import.
vars(moe_utils).setdefault("te_general_gemm", None)


def build(plain: Any, config: RuntimeConfig, stage: int) -> Any:
    """Build it with empty weights. `plain` is transformers' model, on the meta device."""
    layout, text = config.layout, plain.config
    _start_groups(layout, config.collective_timeout_s, dist.group.WORLD)
    if on_gpu := config.device.type == "cuda":  # Its activation goes through `torch.compile`.
        check_compiler("Megatron", instead="train.backend=fsdp")
    # Transformer Engine would multiply float32 as TF32.
    uses_te = on_gpu and gpt_layer_specs.HAVE_TE and config.dtype != torch.float32
    settings = _settings(plain, config, stage, uses_te)
    block = gpt_layer_specs.get_gpt_decoder_block_spec(settings, uses_te)
    attention = functools.partial(TreeAttention, windows_of(plain))
    for layer in block.layer_specs:
        parts, inner = layer.submodules, layer.submodules.self_attention.submodules
        inner.core_attention = attention
        if not uses_te:
            parts.input_layernorm = parts.pre_mlp_layernorm = SequenceParallelNorm
            block.layer_norm = SequenceParallelNorm
            if settings.qk_layernorm:
                inner.q_layernorm = inner.k_layernorm = SequenceParallelNorm
    model = GPTModel(
        settings,
        block,
        vocab_size=text.vocab_size + -text.vocab_size % layout.tensor,
        max_sequence_length=text.max_position_embeddings,
        pre_process=stage == 0,
        post_process=stage == layout.pipeline - 1,
        share_embeddings_and_output_weights=plain.lm_head.weight is plain.model.embed_tokens.weight,
        position_embedding_type="none",  # Each micro-batch brings its own rotary angles.
    )
    return model.to(config.device)


def windows_of(plain: Any) -> list[int | None]:
    """List each layer's sliding window."""
    usual = getattr(plain.config, "sliding_window", None)
    kinds = getattr(plain.config, "layer_types", None) or [None] * len(plain.model.layers)
    return [None if kind == "full_attention" else usual or None for kind in kinds]


@functools.lru_cache(maxsize=1)
def _start_groups(layout: ParallelDims, timeout_s: float, _world: Any) -> None:
    """Megatron's ranks count through tensor, sequence, data and pipeline, as `Mesh`'s do."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        context_parallel_size=layout.sequence,
        pipeline_model_parallel_size=layout.pipeline,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=math.ceil(timeout_s / 60),
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def _settings(plain: Any, config: RuntimeConfig, stage: int, uses_te: bool) -> Any:
    layout, text, attention = config.layout, plain.config, plain.model.layers[0].self_attn
    layers = text.num_hidden_layers
    recomputed = min(config.recomputed_layers, len(layout.layers_of(stage, layers)))
    options = _experts(plain, uses_te)
    if recomputed:
        options |= {"recompute_granularity": "full", "recompute_method": "block"}
        options["recompute_num_layers"] = recomputed
    if layout.pipeline > 1:
        stages = [["decoder"] * len(layout.layers_of(n, layers)) for n in range(layout.pipeline)]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        options["pipeline_model_parallel_layout"] = stages
    return TransformerConfig(
        num_layers=layers,
        hidden_size=text.hidden_size,
        ffn_hidden_size=text.intermediate_size,
        num_attention_heads=text.num_attention_heads,
        num_query_groups=text.num_key_value_heads,
        kv_channels=attention.head_dim,
        # YaRN scales both queries and keys.
        softmax_scale=attention.scaling * plain.model.rotary_emb.attention_scaling**2,
        add_qkv_bias=attention.q_proj.bias is not None,
        add_bias_linear=False,
        qk_layernorm=hasattr(attention, "q_norm"),
        normalization="RMSNorm",
        layernorm_epsilon=text.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        bias_activation_fusion=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        apply_rope_fusion=uses_te,
        params_dtype=config.dtype,
        pipeline_dtype=config.dtype,
        bf16=config.dtype == torch.bfloat16,
        fp16=config.dtype == torch.float16,
        perform_initialization=False,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.tensor > 1,
        context_parallel_size=layout.sequence,
        pipeline_model_parallel_size=layout.pipeline,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=1,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        calculate_per_token_loss=True,  # Megatron then sums gradients, and divides by nothing.
        **options,
    )


def _experts(plain: Any, uses_te: bool) -> dict[str, Any]:
    has_experts = [hasattr(layer.mlp, "experts") for layer in plain.model.layers]
    if not any(has_experts):
        return {}
    mlp = plain.model.layers[has_experts.index(True)].mlp
    experts, _, width = mlp.experts.down_proj.shape
    shared = getattr(mlp, "shared_expert", None)
    return {
        "moe_layer_freq": list(map(int, has_experts)),
        "num_moe_experts": experts,
        "moe_ffn_hidden_size": width,
        "moe_shared_expert_intermediate_size": shared and shared.down_proj.in_features,
        "moe_shared_expert_gate": bool(shared),
        "moe_router_topk": plain.config.num_experts_per_tok,
        "moe_router_pre_softmax": not getattr(plain.config, "norm_topk_prob", True),
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_grouped_gemm": uses_te,
        "moe_permute_fusion": uses_te,
    }
