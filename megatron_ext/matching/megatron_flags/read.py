"""Read Megatron's settings as an `Architecture`. Settings that Megatron ignores in that model are dropped."""

from collections.abc import Mapping
from math import isclose, log
from typing import Any

from ...errors import DirgeoError
from ...families.common.architecture import TANH_GELU, Architecture, Yarn
from ...families.common.delta_net import SIZES
from ...settings.hybrids import FIRST_DELTA_NET, delta_net_layers
from ..obstacles import NotExportableError
from ..saved_settings import target_of

type Settings = Mapping[str, Any]

_ACTIVATIONS = {
    "torch._C._nn.gelu": "gelu",
    "torch.nn.functional.silu": "silu",
    "megatron.core.activations.squared_relu": "relu2",
    "megatron.core.fusions.fused_bias_geglu.quick_gelu": "quick_gelu",
}
_AS_THEY_ARE = (
    *("num_layers", "hidden_size", "num_attention_heads", "kv_channels", "ffn_hidden_size"),
    *("max_position_embeddings", "layernorm_epsilon", "normalization", "position_embedding_type"),
    *("gated_linear_unit", "attention_dropout", "hidden_dropout"),
)


def architecture_from(settings: Settings, vocab_size: int) -> Architecture:
    """Build the architecture. A setting that every release of Megatron saves has no default here."""
    try:
        fields = {
            **{name: settings[name] for name in _AS_THEY_ARE},
            "num_query_groups": settings["num_query_groups"] or settings["num_attention_heads"],
            "vocab_size": vocab_size,
            **_mlp(settings),
            "tied_embeddings": settings["share_embeddings_and_output_weights"],
            "layernorm_zero_centered_gamma": bool(settings.get("layernorm_zero_centered_gamma")),
            "qkv_bias": bool(settings["add_bias_linear"] or settings.get("add_qkv_bias")),
            "proj_bias": settings["add_bias_linear"],
            "mlp_bias": settings["add_bias_linear"],
            **_attention(settings),
            **_multipliers(settings),
            **(_latent(settings) if settings.get("multi_latent_attention") else _rotary(settings)),
            **_window(settings),
            **_delta_net(settings),
            **_experts(settings),
        }
    except KeyError as error:
        raise DirgeoError(
            f"The saved arguments lack {error.args[0]}. "
            "Load the checkpoint in Megatron 0.21 and save it again."
        ) from None
    return Architecture(**fields)


def _attention(settings: Settings) -> dict[str, Any]:
    l2_norm = bool(settings.get("qk_l2_norm"))
    return {
        "qk_l2_norm": l2_norm,
        "qk_layernorm": bool(settings.get("qk_layernorm")) and not l2_norm,
        "softmax_scale": _softmax_scale(settings),
        "softmax_type": settings.get("softmax_type") or "vanilla",
        "attn_logit_softcapping": settings.get("attn_logit_softcapping"),
        "attention_output_gate": bool(settings.get("attention_output_gate")),
    }


def _softmax_scale(settings: Settings) -> float | None:
    is_latent, scale = settings.get("multi_latent_attention"), settings.get("softmax_scale")
    key_size = (
        settings["qk_head_dim"] + settings["qk_pos_emb_head_dim"] if is_latent else settings["kv_channels"]
    )
    if scale is None and settings.get("use_mup"):
        base, power = settings.get("mup_base_head_dim"), settings.get("mup_attn_scale_power", 1.0)
        scale = (1 if base is None else base) ** 0.5 / settings["kv_channels"] ** power
    scale = key_size**-0.5 if scale is None else scale
    if is_latent and settings.get("rope_type") == "rope":  # it has YaRN's factor even without YaRN
        factor = max(settings.get("rotary_scaling_factor") or 1, 1)
        scale *= (0.1 * (settings.get("mscale_all_dim") or 0) * log(factor) + 1) ** 2
    return None if isclose(scale, key_size**-0.5) else scale


def _multipliers(settings: Settings) -> dict[str, Any]:
    if not settings.get("use_mup"):
        return {}
    output, width = settings.get("mup_output_mult", 1.0), settings["hidden_size"]
    return {
        "mup_embedding_mult": settings.get("mup_embedding_mult", 1.0),
        "mup_output_mult": (settings.get("mup_base_hidden_size") or width) / width if output == 1 else output,
    }


def _mlp(settings: Settings) -> dict[str, Any]:
    activation, soft_bound = _activation(settings), settings.get("activation_func_tanh_clamp_scale")
    fields = {"activation": activation, "activation_func_tanh_clamp_scale": soft_bound}
    if not settings["gated_linear_unit"]:
        return fields
    bound, offset = settings.get("activation_func_clamp_value"), settings.get("glu_linear_offset") or 0.0
    is_fused = settings.get("use_transformer_engine_op_fuser") and settings.get("num_experts")
    if is_fused and activation == "quick_gelu" and (bound is None or offset != 1):
        obstacle = (
            "under --use-transformer-engine-op-fuser, experts with --quick-geglu use Transformer Engine's "
            "own clamp and offset. Pass --activation-func-clamp-value and --glu-linear-offset 1"
        )
        raise NotExportableError(
            f"dirgeo cannot tell which clamp and offset the model uses: {obstacle}.", obstacle
        )
    fields["glu_linear_offset"] = offset
    if soft_bound is None:
        return {**fields, "activation_func_clamp_value": bound}
    linear = settings.get("activation_func_tanh_clamp_scale_linear")
    # A soft clamp replaces the gate's activation, whichever that was.
    return {**fields, "activation": "silu", "activation_func_tanh_clamp_scale_linear": linear}


def _activation(settings: Settings) -> str:
    if function := target_of(settings.get("activation_func")):
        if (name := _ACTIVATIONS.get(str(function))) is None:
            raise NotExportableError(
                f"The model's activation_func is {function}, which dirgeo cannot export.",
                f"dirgeo does not know the activation {function}",
            )
    else:
        flags = {"squared_relu": "relu2", "swiglu": "silu", "quick_geglu": "quick_gelu"}
        name = next((activation for flag, activation in flags.items() if settings.get(flag)), "gelu")
    # Megatron's fused GELU and Transformer Engine's are the tanh form; the unfused one is exact.
    kernels = ("bias_activation_fusion", "use_te_activation_func", "use_transformer_engine_op_fuser")
    return TANH_GELU if name == "gelu" and any(map(settings.get, kernels)) else name


def _rotary(settings: Settings) -> dict[str, Any]:
    kind, layers = settings["position_embedding_type"], range(settings["num_layers"])
    if kind not in ("rope", "yarn", "none", "relative"):
        return {}
    fields = {"position_embedding_type": "rope", "rotary_base": settings.get("rotary_base", 10000)}
    if kind in ("none", "relative"):  # only T5 builds relative positions
        return {**fields, "no_rope_layers": tuple(layers)}
    pattern = settings.get("no_rope_freq") or [0] * len(layers)
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern == 0 for layer in layers]
    fields["no_rope_layers"] = tuple(layer for layer in layers if pattern[layer])
    if kind == "yarn":
        names = ("original_max_position_embeddings", "beta_fast", "beta_slow")
        stated = {name: settings.get(f"yarn_{name}") for name in names}
        stated["truncate"] = settings.get("yarn_correction_range_round_to_int")
        return {**fields, "yarn": _yarn(settings, stated)}
    return {
        **fields,
        "rotary_percent": min(settings["rotary_percent"], 1.0),
        "rotary_interleaved": bool(settings.get("rotary_interleaved")),
        "rotary_seq_len_interpolation_factor": settings.get("rotary_seq_len_interpolation_factor"),
        "rope_scaling_factor": (
            settings.get("rope_scaling_factor", 8.0) if settings.get("use_rope_scaling") else None
        ),
    }


def _yarn(settings: Settings, stated: Mapping[str, Any]) -> Yarn | None:
    """Return the scaling, with Megatron's defaults for what is not stated. A factor of 1 scales nothing."""
    if (factor := settings.get("rotary_scaling_factor") or 1) == 1:
        return None
    stated = {**stated, "mscale": settings.get("mscale"), "mscale_all_dim": settings.get("mscale_all_dim")}
    given = {name: value for name, value in stated.items() if value is not None}
    return Yarn(float(factor), **{"original_max_position_embeddings": 4096, **given})


def _latent(settings: Settings) -> dict[str, Any]:
    """Read latent attention. It has its own rotary positions, and ignores most of the usual rotary flags."""
    fields = {
        **{name: settings[name] for name in ("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim")},
        "multi_latent_attention": True,
        "q_lora_rank": settings.get("q_lora_rank"),
        "no_query_norm": bool(settings.get("dirgeo_no_query_norm")),
        "kv_channels": settings["v_head_dim"],
        "qkv_bias": False,
        "latent_norm_epsilon": settings["layernorm_epsilon"] if settings.get("qk_layernorm") else None,
        "rotary_base": settings.get("rotary_base", 10000),
        "rotary_interleaved": True,
    }
    if settings["position_embedding_type"] in ("none", "relative"):
        fields["position_embedding_type"] = "rope"
    is_scaled = (settings.get("rotary_scaling_factor") or 1) != 1
    if settings.get("rope_type") != "rope":
        stated = {name: settings.get(name) for name in ("beta_fast", "beta_slow")}
        if is_scaled and "original_max_position_embeddings" not in settings:
            raise DirgeoError(
                "This model uses latent attention with YaRN, but an older Megatron saved it without "
                "original_max_position_embeddings. Resume the run for one step with "
                "--original-max-position-embeddings, and export the new checkpoint. The value to pass "
                "depends on which Megatron release trained the model: see docs/reference/families.md."
            )
        stated["original_max_position_embeddings"] = settings.get("original_max_position_embeddings")
        return {**fields, "yarn": _yarn(settings, stated)}
    return {**fields, "rotary_percent": min(settings["rotary_percent"], 1.0)}


def _window(settings: Settings) -> dict[str, Any]:
    earlier, later = settings.get("window_size") or (-1, 0)
    if later != 0:
        raise NotExportableError(
            f"The model's window_size ({earlier}, {later}) includes later tokens, so the model is not "
            "causal.",
            f"no causal model has --window-size {earlier},{later}",
        )
    pattern, layers = settings.get("window_attn_skip_freq"), range(settings["num_layers"])
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in layers]
    attending = sorted({*layers} - {*delta_net_layers(settings)})
    windowed = tuple(layer for layer in attending if pattern is None or pattern[layer])
    return {"window_size": earlier, "window_layers": windowed} if earlier >= 0 and windowed else {}


def _delta_net(settings: Settings) -> dict[str, Any]:
    variant, layers = settings.get("experimental_attention_variant"), delta_net_layers(settings)
    if variant not in (None, *FIRST_DELTA_NET):
        obstacle = f"no Hugging Face family has --experimental-attention-variant {variant}"
    elif layers and _activation(settings) != "silu":
        obstacle = (
            "transformers' delta net supports only SiLU, and Megatron's uses the MLP's activation. Pass "
            "--swiglu"
        )
    else:
        fields = {"delta_net_layers": layers, **{name: settings[name] for name in SIZES if layers}}
        is_shifted = bool(layers and settings.get("layernorm_zero_centered_gamma"))
        return {**fields, "delta_net_zero_centered_gamma": is_shifted}
    raise NotExportableError(f"dirgeo cannot export this model: {obstacle}.", obstacle)


def _experts(settings: Settings) -> dict[str, Any]:
    pattern, layers = settings.get("moe_layer_freq", 1), range(settings["num_layers"])
    if isinstance(pattern, int):
        pattern = [layer % pattern == 0 for layer in layers]
    if not (settings.get("num_experts") and any(pattern)):
        return {}
    shared = settings.get("moe_shared_expert_intermediate_size")
    return {
        "num_experts": settings["num_experts"],
        "moe_layers": tuple(layer for layer in layers if pattern[layer]),
        "moe_ffn_hidden_size": settings.get("moe_ffn_hidden_size") or settings["ffn_hidden_size"],
        "moe_shared_expert_intermediate_size": shared,
        "moe_shared_expert_gate": bool(shared and settings.get("moe_shared_expert_gate")),
        "moe_apply_probs_on_input": bool(settings.get("moe_apply_probs_on_input")),
        **_router(settings),
    }


def _router(settings: Settings) -> dict[str, Any]:
    score, topk = settings.get("moe_router_score_function", "softmax"), settings["moe_router_topk"]
    scale = settings.get("moe_router_topk_scaling_factor")
    balancing = settings.get("moe_router_load_balancing_type")
    # Megatron's parser gives a list, but its model config stores a list of one entry as that entry.
    balancing = balancing[0] if isinstance(balancing, list) and len(balancing) == 1 else balancing
    if balancing == "sinkhorn":
        return _sinkhorn_at_inference(settings)
    fields = {
        "moe_router_topk": topk,
        "moe_router_score_function": score,
        "moe_router_pre_softmax": score == "softmax" and settings["moe_router_pre_softmax"],
        "moe_router_topk_scaling_factor": scale if scale and scale != 1 else None,
        "moe_router_enable_expert_bias": bool(settings.get("moe_router_enable_expert_bias")),
    }
    if balancing == "quantile_balancing":
        scope = settings.get("moe_router_quantile_balancing_estimation_scope", "micro_batch")
        fields["moe_router_quantile_scope"] = scope
    groups, chosen = settings.get("moe_router_num_groups"), settings.get("moe_router_group_topk")
    if chosen and chosen != groups:
        fields |= {"moe_router_num_groups": groups, "moe_router_group_topk": chosen}
        fields["moe_experts_in_group_score"] = topk // chosen
    return fields


def _sinkhorn_at_inference(settings: Settings) -> dict[str, Any]:
    """Return Sinkhorn's router at inference. It then does not balance, and ignores other routers' flags."""
    if settings.get("moe_router_enable_expert_bias"):
        obstacle = "Sinkhorn routing ignores the bias of --moe-router-enable-expert-bias. Drop that flag"
        raise NotExportableError(f"The model has a tensor that no export can hold: {obstacle}.", obstacle)
    topk = settings["moe_router_topk"]
    score = "sigmoid" if topk == 1 else "softmax"
    return {"moe_router_topk": topk, "moe_router_score_function": score, "moe_router_pre_softmax": topk > 1}
