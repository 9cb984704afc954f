"""Mixtral: Mistral with softmax-routed experts in every layer."""

from .common.config_rules import WINDOW, ConfigRule
from .common.mlp import ExpertMLP
from .llama import like_llama

EXPERTS = ConfigRule(
    lambda model: {
        "num_local_experts": model.num_experts or 0,
        "intermediate_size": model.moe_ffn_hidden_size or model.ffn_hidden_size,
        "num_experts_per_tok": model.moe_router_topk or 0,
    },
    lambda config: {
        "num_experts": config.num_local_experts,
        "moe_layers": tuple(range(config.num_hidden_layers)),
        "moe_ffn_hidden_size": config.intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
    },
)
_EXPERT = "block_sparse_moe.experts.{expert}"
_MLP = ExpertMLP("block_sparse_moe.gate", f"{_EXPERT}.w1 {_EXPERT}.w3", f"{_EXPERT}.w2")

FAMILY = like_llama("Mixtral", "mixtral", WINDOW, EXPERTS, mlp=_MLP)
