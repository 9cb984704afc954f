"""Turn an `Architecture` into the Megatron arguments and flags that build it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...families.common.architecture import TANH_GELU, Architecture, Yarn
from ...families.common.config_rules import refuse
from ...families.common.delta_net import SIZES
from ...settings.setting import LATENT_BETAS, flag_of

# (activation, gated) -> arguments. Megatron's fused GELU is the tanh form.
_ACTIVATIONS: dict[tuple[str, bool], dict[str, bool]] = {
    (TANH_GELU, False): {"bias_gelu_fusion": True},
    ("gelu", False): {"bias_gelu_fusion": False},
    ("relu2", False): {"squared_relu": True, "bias_gelu_fusion": False},
    ("silu", True): {"swiglu": True},
    ("quick_gelu", True): {"quick_geglu": True, "bias_gelu_fusion": False},
}
_SAME_NAME = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("kv_channels", "max_position_embeddings", "position_embedding_type", "normalization"),
    *("layernorm_epsilon", "qk_layernorm", "attention_dropout", "hidden_dropout", "vocab_size"),
    *("layernorm_zero_centered_gamma", "qk_l2_norm", "attn_logit_softcapping", "attention_output_gate"),
    *("activation_func_clamp_value", "activation_func_tanh_clamp_scale"),
    "activation_func_tanh_clamp_scale_linear",
)
_OF_EXPERTS = (
    *("num_experts", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size", "moe_shared_expert_gate"),
    *("moe_router_topk", "moe_router_score_function", "moe_router_pre_softmax", "moe_router_num_groups"),
    *("moe_router_group_topk", "moe_router_topk_scaling_factor", "moe_router_enable_expert_bias"),
    "moe_apply_probs_on_input",
)
_OF_LATENTS = ("multi_latent_attention", "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim")
_SEVERAL_WORDS = ("moe_aux_loss_coeff", "moe_router_load_balancing_type")
# Arguments that are on unless a flag turns them off.
_OFF_FLAGS = {
    "add_bias_linear": "--disable-bias-linear",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "bias_swiglu_fusion": "--no-bias-swiglu-fusion",
    "apply_rope_fusion": "--no-rope-fusion",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}


def as_megatron_has_it(model: Architecture) -> Architecture:
    """Return the nearest model that Megatron can build. It has one flag for all linear layers' biases."""
    if model.delta_net_layers:
        model = replace(model, delta_net_zero_centered_gamma=model.layernorm_zero_centered_gamma)
    if model.multi_latent_attention:
        epsilon = model.layernorm_epsilon if model.qk_layernorm else None
        return replace(model, latent_norm_epsilon=epsilon, rotary_interleaved=True)
    if not (model.proj_bias or model.mlp_bias):
        return model
    if model.num_experts and not model.mlp_bias:
        refuse("attention_bias", True, "this bias together with biases on the router and the experts")
    return replace(model, qkv_bias=True, proj_bias=True, mlp_bias=True)


def arguments_for(model: Architecture) -> dict[str, Any]:
    if (activation := _ACTIVATIONS.get((model.activation, model.gated_linear_unit))) is None:
        choices = [name for name, gated in _ACTIVATIONS if gated == model.gated_linear_unit]
        refuse("activation", model.activation, f"{', '.join(choices)} in this kind of MLP")
    arguments: dict[str, Any] = {
        **{name: getattr(model, name) for name in _SAME_NAME},
        "group_query_attention": model.num_query_groups != model.num_attention_heads,
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        "add_bias_linear": model.mlp_bias,
        "add_qkv_bias": model.qkv_bias,
        "softmax_type": None if model.softmax_type == "vanilla" else model.softmax_type,
        "glu_linear_offset": model.glu_linear_offset or None,
        **activation,
        **_mup(model),
    }
    if model.activation == "silu" and (model.glu_linear_offset or (model.num_experts and model.mlp_bias)):
        arguments["bias_swiglu_fusion"] = False  # the fused kernel has neither
    if model.rotary_base is not None:
        if model.position_embedding_type == "learned_absolute" and not model.multi_latent_attention:
            refuse(
                "learned_positions", True, "learned or rotary positions, not both, except in latent attention"
            )
        arguments["rotary_base"] = _whole("rope_theta", model.rotary_base)
        arguments |= _latent(model) if model.multi_latent_attention else _rotary(model)
    if model.window_size is not None:
        arguments["window_size"] = (model.window_size, 0)
        arguments["window_attn_skip_freq"] = _pattern(model.window_layers, model.num_layers)
    if model.delta_net_layers:
        arguments |= _delta_net(model)
    if model.num_experts:
        arguments |= _experts(model)
    return {name: value for name, value in arguments.items() if value is not None}


def _mup(model: Architecture) -> dict[str, Any]:
    """Return muP's arguments, which are also the only way to set a softmax scale.

    At its base width, muP changes nothing else.
    """
    if model.softmax_scale is None and model.mup_embedding_mult == model.mup_output_mult == 1:
        return {}
    key_size = model.qk_head_dim + model.qk_pos_emb_head_dim or model.kv_channels
    scale = key_size**-0.5 if model.softmax_scale is None else model.softmax_scale
    return {
        "use_mup": True,
        "mup_embedding_mult": model.mup_embedding_mult,
        "mup_output_mult": model.mup_output_mult,
        "mup_base_head_dim": float(f"{(scale * model.kv_channels) ** 2:.14g}"),
    }


def _rotary(model: Architecture) -> dict[str, Any]:
    skipped = [int(layer in model.no_rope_layers) for layer in range(model.num_layers)]
    arguments = {"rotary_percent": model.rotary_percent, "no_rope_freq": skipped if any(skipped) else None}
    if (yarn := model.yarn) is None:
        return {
            **arguments,
            "rotary_interleaved": model.rotary_interleaved,
            "rotary_seq_len_interpolation_factor": _whole(
                "factor", model.rotary_seq_len_interpolation_factor
            ),
            "use_rope_scaling": model.rope_scaling_factor is not None,
            "rope_scaling_factor": model.rope_scaling_factor,
        }
    if model.rotary_percent != 1:
        refuse("partial_rotary_factor", model.rotary_percent, "YaRN on all channels of a head")
    return {
        **arguments,
        **_yarn_scales(yarn),
        "position_embedding_type": "yarn",
        "yarn_original_max_position_embeddings": yarn.original_max_position_embeddings,
        "yarn_beta_fast": yarn.beta_fast,
        "yarn_beta_slow": yarn.beta_slow,
        "yarn_correction_range_round_to_int": yarn.truncate,
    }


def _yarn_scales(yarn: Yarn) -> dict[str, Any]:
    return {
        "rotary_scaling_factor": yarn.factor,
        "mscale": yarn.mscale,
        "mscale_all_dim": yarn.mscale_all_dim,
    }


def _latent(model: Architecture) -> dict[str, Any]:
    """Return latent attention's arguments.

    Plain rotary positions become YaRN with a factor of 1, since only YaRN has a fused kernel here.
    """
    if model.rope_scaling_factor or model.rotary_seq_len_interpolation_factor:
        refuse("rope_type", "llama3" if model.rope_scaling_factor else "linear", "YaRN in latent attention")
    plain = Yarn(1.0, 4096)
    yarn = model.yarn or plain
    if not yarn.truncate:
        refuse("truncate", False, "True in latent attention")
    betas = {
        name: getattr(yarn, name) for name in LATENT_BETAS if getattr(yarn, name) != getattr(plain, name)
    }
    if model.yarn and model.rotary_percent != 1:
        refuse("partial_rotary_factor", model.rotary_percent, "YaRN on all channels of a head")
    partial = {"rope_type": "rope", "rotary_percent": model.rotary_percent, "apply_rope_fusion": False}
    return {
        **{name: getattr(model, name) for name in _OF_LATENTS},
        **_yarn_scales(yarn),
        **betas,
        "v_head_dim": model.kv_channels,
        "dirgeo_no_query_norm": model.no_query_norm,
        "rope_type": "yarn",
        "original_max_position_embeddings": yarn.original_max_position_embeddings,
        **(partial if model.rotary_percent != 1 else {}),
    }


def _delta_net(model: Architecture) -> dict[str, Any]:
    if model.activation != "silu":
        refuse("hidden_act", model.activation, "SiLU in a model with delta nets")
    return {
        "experimental_attention_variant": "gdn",
        "linear_attention_freq": [int(layer in model.delta_net_layers) for layer in range(model.num_layers)],
        **{name: getattr(model, name) for name in SIZES},
    }


def _experts(model: Architecture) -> dict[str, Any]:
    topk, groups = model.moe_router_topk or 0, model.moe_router_group_topk
    if groups and topk // groups != model.moe_experts_in_group_score:
        share = f"num_experts_per_tok / topk_group rounds down to {model.moe_experts_in_group_score}"
        refuse("topk_group", groups, f"values for which {share}. Otherwise it chooses different groups")
    if topk == 1 and model.moe_router_score_function == "softmax" and not model.moe_router_pre_softmax:
        refuse("num_experts_per_tok", 1, "top-1 routing that keeps the expert's probability")
    return {
        **{name: getattr(model, name) for name in _OF_EXPERTS},
        "moe_router_load_balancing_type": model.moe_router_quantile_scope and "quantile_balancing",
        "moe_router_quantile_balancing_estimation_scope": model.moe_router_quantile_scope,
        "moe_layer_freq": _pattern(model.moe_layers, model.num_layers),
        # As the sigmoid families compute it in transformers.
        "moe_router_dtype": "fp32" if model.moe_router_score_function == "sigmoid" else None,
    }


def _whole(key: str, value: float | None) -> int | None:
    if value is not None and value != int(value):
        refuse(key, value, "integers for this setting")
    return None if value is None else int(value)


def _pattern(layers: tuple[int, ...], num_layers: int) -> list[int] | None:
    return None if len(layers) == num_layers else [int(layer in layers) for layer in range(num_layers)]


def flags_for(arguments: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in arguments.items():
        flag = flag_of(name)
        if name in _OFF_FLAGS:
            words += [] if value else [_OFF_FLAGS[name]]
        elif isinstance(value, bool):
            words += [flag] if value else []
        elif name in _SEVERAL_WORDS and isinstance(value, list):
            words += [flag, *map(str, value)]
        elif isinstance(value, tuple | list):
            joined = ",".join(map(str, value))
            words += [flag, f"[{joined}]" if isinstance(value, list) else joined]
        else:
            words += [flag, str(value)]
    return words
