"""Translate a mixture of experts between an `Architecture` and the two styles of transformers config."""

from math import ceil
from typing import Any

from .architecture import Architecture
from .config_rules import ConfigRule, Entries, refuse


def _write_softmax(model: Architecture) -> Entries:
    return {
        "num_experts": model.num_experts or 0,
        "moe_intermediate_size": model.moe_ffn_hidden_size or 0,
        "num_experts_per_tok": model.moe_router_topk or 0,
        # A softmax over the chosen logits is the softmax over all of them, renormalised.
        "norm_topk_prob": not model.moe_router_pre_softmax,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer in range(model.num_layers) if layer not in model.moe_layers],
    }


def _read_softmax(config: Any) -> Entries:
    sparse = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    layers = tuple(layer for layer in sparse if layer not in config.mlp_only_layers)
    if not (config.num_experts and layers):
        return {}
    return {
        "num_experts": config.num_experts,
        "moe_layers": layers,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not config.norm_topk_prob,
    }


SOFTMAX_EXPERTS = ConfigRule(_write_softmax, _read_softmax)
"""Qwen's style: softmax routing, and experts in any layers."""


def write_deepseek_experts(model: Architecture) -> Entries:
    """Write what DeepSeek's styles share, whichever function scores the experts."""
    inner = model.moe_ffn_hidden_size or model.ffn_hidden_size
    return {
        "n_routed_experts": model.num_experts or 0,
        "first_k_dense_replace": min(model.moe_layers, default=model.num_layers),
        "moe_intermediate_size": inner,
        # At least one, because serving engines cannot build an empty shared expert.
        "n_shared_experts": ceil((model.moe_shared_expert_intermediate_size or 1) / inner),
        "num_experts_per_tok": model.moe_router_topk or 0,
        "routed_scaling_factor": float(model.moe_router_topk_scaling_factor or 1),
        "n_group": model.moe_router_num_groups or 1,
        "topk_group": model.moe_router_group_topk or 1,
    }


def read_deepseek_experts(config: Any) -> Entries:
    if not (layers := tuple(range(config.first_k_dense_replace, config.num_hidden_layers))):
        return {}
    scale = config.routed_scaling_factor
    return {
        "num_experts": config.n_routed_experts,
        "moe_layers": layers,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_shared_expert_intermediate_size": config.n_shared_experts * config.moe_intermediate_size or None,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_topk_scaling_factor": None if scale == 1 else scale,
    }


def _write_sigmoid(model: Architecture) -> Entries:
    return {
        **write_deepseek_experts(model),
        "norm_topk_prob": model.moe_router_topk != 1,  # as Megatron does
        "num_nextn_predict_layers": 0,
        # transformers does not read these two, but vLLM does.
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }


def _read_sigmoid(config: Any) -> Entries:
    if not (fields := read_deepseek_experts(config)):
        return {}
    if bool(config.norm_topk_prob) != (config.num_experts_per_tok > 1):
        refuse(
            "norm_topk_prob", config.norm_topk_prob, "True above top-1 and False at top-1 with sigmoid scores"
        )
    fields |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    if config.topk_group < config.n_group:
        fields |= {"moe_router_num_groups": config.n_group, "moe_router_group_topk": config.topk_group}
        fields["moe_experts_in_group_score"] = 2
    if config.n_routed_experts < 2 * config.n_group:
        refuse("n_group", config.n_group, "groups of two or more experts, if it is to match transformers")
    return fields


SIGMOID_EXPERTS = ConfigRule(_write_sigmoid, _read_sigmoid)
"""DeepSeek-V3's style: sigmoid routing with a bias and groups, shared experts, and dense first layers."""
