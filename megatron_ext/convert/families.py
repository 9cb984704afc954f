"""One table for each family, which serves both directions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from . import config_rules as rules


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    keys: Mapping[str, str]
    """Field of `Architecture` -> config key that holds the same value."""
    always: Mapping[str, Any]
    """Fields of `Architecture` that the family has no key for."""
    rules: tuple[rules.Rule, ...]
    """For the fields and keys that do not pair off."""
    base: str
    """How the names of all tensors but the output layer's begin."""
    modules: Mapping[str, str]
    """Megatron's module -> the family's. One that Megatron fuses maps to its parts, between spaces."""
    layer: str = "layers.{layer}."
    output_layer: str = "lm_head"
    required: Mapping[str, Any] = field(default_factory=dict)
    """Config keys of which Megatron has only this value."""
    conv1d: bool = False
    """Its layers store weights as (in, out), with all queries, then all keys, then all values."""


_SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "tied_embeddings": "tie_word_embeddings",
    "activation": "hidden_act",
    "attention_dropout": "attention_dropout",
}

GPT2 = Family(
    "GPT-2",
    "gpt2",
    keys={
        "num_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "ffn_hidden_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "vocab_size": "vocab_size",
        "tied_embeddings": "tie_word_embeddings",
        "activation": "activation_function",
        "layernorm_epsilon": "layer_norm_epsilon",
        "attention_dropout": "attn_pdrop",
    },
    always={
        "normalization": "LayerNorm",
        "position_embedding_type": "learned_absolute",
        "gated_linear_unit": False,
        "qkv_bias": True,
        "proj_bias": True,
        "mlp_bias": True,
    },
    rules=(rules.GPT2_DROPOUT,),
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    base="transformer.",
    layer="h.{layer}.",
    conv1d=True,
    modules={
        "embedding.word_embeddings": "wte",
        "embedding.position_embeddings": "wpe",
        "input_layernorm": "ln_1",
        "self_attention.linear_qkv": "attn.c_attn",
        "self_attention.linear_proj": "attn.c_proj",
        "pre_mlp_layernorm": "ln_2",
        "mlp.linear_fc1": "mlp.c_fc",
        "mlp.linear_fc2": "mlp.c_proj",
        "decoder.final_layernorm": "ln_f",
    },
)

GPT_NEOX = Family(
    "GPT-NeoX",
    "gpt_neox",
    keys={**_SIZES, "layernorm_epsilon": "layer_norm_eps", "hidden_dropout": "hidden_dropout"},
    always={
        "normalization": "LayerNorm",
        "position_embedding_type": "rope",
        "gated_linear_unit": False,
        "mlp_bias": True,
    },
    rules=(rules.PARTIAL_ROTARY, rules.ATTENTION_BIAS),
    required={"use_parallel_residual": False},
    base="gpt_neox.",
    output_layer="embed_out",
    modules={
        "embedding.word_embeddings": "embed_in",
        "input_layernorm": "input_layernorm",
        "self_attention.linear_qkv": "attention.query_key_value",
        "self_attention.linear_proj": "attention.dense",
        "pre_mlp_layernorm": "post_attention_layernorm",
        "mlp.linear_fc1": "mlp.dense_h_to_4h",
        "mlp.linear_fc2": "mlp.dense_4h_to_h",
        "decoder.final_layernorm": "final_layer_norm",
    },
)

_GROUPED = {
    **_SIZES,
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "layernorm_epsilon": "rms_norm_eps",
}

LLAMA = Family(
    "Llama",
    "llama",
    keys={**_GROUPED, "mlp_bias": "mlp_bias"},
    always={"normalization": "RMSNorm", "position_embedding_type": "rope", "gated_linear_unit": True},
    rules=(rules.ROTARY, rules.ATTENTION_BIAS),
    base="model.",
    modules={
        "embedding.word_embeddings": "embed_tokens",
        "input_layernorm": "input_layernorm",
        "self_attention.linear_qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "self_attention.linear_proj": "self_attn.o_proj",
        "pre_mlp_layernorm": "post_attention_layernorm",
        "mlp.linear_fc1": "mlp.gate_proj mlp.up_proj",
        "mlp.linear_fc2": "mlp.down_proj",
        "decoder.final_layernorm": "norm",
    },
)

MISTRAL = replace(
    LLAMA, name="Mistral", model_type="mistral", keys=_GROUPED, rules=(rules.ROTARY, rules.WINDOW)
)

QWEN2 = replace(
    LLAMA,
    name="Qwen2",
    model_type="qwen2",
    keys=_GROUPED,
    always={**LLAMA.always, "qkv_bias": True},
    rules=(rules.ROTARY, rules.WINDOW_BY_LAYER),
)

QWEN3 = replace(
    QWEN2,
    name="Qwen3",
    model_type="qwen3",
    always={**LLAMA.always, "qk_layernorm": True},
    rules=(rules.ROTARY, rules.WINDOW_BY_LAYER, rules.ATTENTION_BIAS),
    modules={
        **LLAMA.modules,
        "self_attention.q_layernorm": "self_attn.q_norm",
        "self_attention.k_layernorm": "self_attn.k_norm",
    },
)

QWEN3_MOE = replace(
    QWEN3,
    name="Qwen3-MoE",
    model_type="qwen3_moe",
    rules=(rules.ROTARY, rules.SWITCHED_WINDOW, rules.ATTENTION_BIAS, rules.EXPERTS),
    modules={
        **QWEN3.modules,
        "mlp.router": "mlp.gate",
        "mlp.experts.linear_fc1": "mlp.experts.{expert}.gate_proj mlp.experts.{expert}.up_proj",
        "mlp.experts.linear_fc2": "mlp.experts.{expert}.down_proj",
    },
)

# Where several can hold a model, an export takes the first.
FAMILIES = {family.model_type: family for family in (GPT2, GPT_NEOX, LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE)}
