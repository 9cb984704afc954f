"""Megatron GPT: dirgeo's own model, for a run that no family of transformers computes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..formats import MEGATRON_GPT
from .common.architecture import Architecture
from .common.attention import GroupedAttention, LatentAttention
from .common.config_rules import USUAL_KEYS, WINDOW_BY_LAYER, ConfigRule, Entries
from .common.delta_net import DELTA_NET, DELTA_NET_POINTS, write_delta_net
from .common.family import ConvertibleFamily
from .common.mlp import ExpertMLP
from .common.rotary_rules import partial_rotary
from .common.weights import Layout, Module

_SAME_NAME = (
    *("normalization", "hidden_dropout", "qkv_bias", "mlp_bias", "qk_layernorm", "qk_l2_norm"),
    "softmax_scale",
    *("attn_logit_softcapping", "attention_output_gate", "q_lora_rank", "no_query_norm", "gated_linear_unit"),
    *("glu_linear_offset", "activation_func_clamp_value", "activation_func_tanh_clamp_scale"),
    *("activation_func_tanh_clamp_scale_linear", "moe_shared_expert_intermediate_size"),
    *("moe_shared_expert_gate", "moe_apply_probs_on_input", "moe_router_score_function"),
    *("moe_router_pre_softmax", "moe_router_topk_scaling_factor", "moe_router_enable_expert_bias"),
    *("moe_router_num_groups", "moe_router_group_topk", "moe_router_quantile_scope"),
)
_RENAMED = {
    "num_query_groups": "num_key_value_heads",
    "layernorm_epsilon": "norm_eps",
    "layernorm_zero_centered_gamma": "zero_centered_gamma",
    "proj_bias": "output_bias",
    "mup_embedding_mult": "embedding_multiplier",
    "mup_output_mult": "logit_scale",
    "rotary_interleaved": "rope_interleave",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "num_experts": "num_moe_experts",
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "moe_router_topk": "num_experts_per_tok",
}
_ROTARY = partial_rotary()


class _EitherAttention:
    def modules(self, model: Architecture) -> Iterator[Module]:
        projections = " ".join(f"self_attn.{x}_proj" for x in "qkvg"[: 3 + model.attention_output_gate])
        attention = LatentAttention() if model.multi_latent_attention else GroupedAttention(qkv=projections)
        return attention.modules(model)


def _write_positions(model: Architecture) -> Entries:
    """Write the positions. Interpolation has its own key, since Megatron can add it to Llama 3's scaling."""
    rotating = [i for i in range(model.num_layers) if model.rotary_base and i not in model.no_rope_layers]
    return {
        **_ROTARY.write(replace(model, rotary_seq_len_interpolation_factor=None)),
        "position_interpolation_factor": model.rotary_seq_len_interpolation_factor,
        "learned_positions": model.position_embedding_type == "learned_absolute",
        "rope_layers": None if len(rotating) == model.num_layers else rotating,
    }


def _read_positions(config: Any) -> Entries:
    fields = {"position_embedding_type": "learned_absolute" if config.learned_positions else "rope"}
    if config.learned_positions and config.rope_layers == []:
        return fields
    layers = range(config.num_hidden_layers) if config.rope_layers is not None else ()
    return {
        **fields,
        "rotary_seq_len_interpolation_factor": config.position_interpolation_factor,
        **_ROTARY.read(config),
        "no_rope_layers": tuple(layer for layer in layers if layer not in config.rope_layers),
    }


def _write_attention(model: Architecture) -> Entries:
    windows = WINDOW_BY_LAYER.write(model)
    entries = {"sliding_window": windows["sliding_window"], **write_delta_net(model, windows["layer_types"])}
    entries |= {"attention_sinks": model.softmax_type != "vanilla", "head_dim": model.kv_channels}
    if model.multi_latent_attention:
        entries |= {"kv_lora_rank": model.kv_lora_rank, "v_head_dim": model.kv_channels}
        entries["head_dim"] = model.qk_pos_emb_head_dim
    return entries


def _read_attention(config: Any) -> Entries:
    fields = {**WINDOW_BY_LAYER.read(config), **DELTA_NET.read(config), "kv_channels": config.head_dim}
    fields["delta_net_zero_centered_gamma"] = bool(fields["delta_net_layers"] and config.zero_centered_gamma)
    fields["softmax_type"] = "learnable" if config.attention_sinks else "vanilla"
    if config.kv_lora_rank:
        fields |= {"multi_latent_attention": True, "kv_lora_rank": config.kv_lora_rank}
        fields["kv_channels"] = config.v_head_dim
        fields["latent_norm_epsilon"] = config.norm_eps if config.qk_layernorm else None
    return fields


def _read_experts(config: Any) -> Entries:
    groups = config.moe_router_group_topk
    in_score = config.num_experts_per_tok // groups if groups else None
    return {"moe_layers": tuple(config.moe_layers or ()), "moe_experts_in_group_score": in_score}


FAMILY = ConvertibleFamily(
    "Megatron GPT",
    "megatron_gpt",
    DELTA_NET_POINTS,
    keys={**USUAL_KEYS, **{name: name for name in _SAME_NAME}, **_RENAMED},
    always={},
    rules=(
        ConfigRule(lambda _: {"dirgeo_format": MEGATRON_GPT.stamp({})}, lambda _: {}),
        ConfigRule(_write_positions, _read_positions),
        ConfigRule(_write_attention, _read_attention),
        ConfigRule(lambda model: {"moe_layers": list(model.moe_layers)}, _read_experts),
    ),
    attention=_EitherAttention(),
    mlp=ExpertMLP(stacked=(Layout(), Layout())),
    positions="embed_positions",
    is_last_resort=True,
)
