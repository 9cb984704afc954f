"""Qwen3-MoE: Qwen3 with softmax-routed experts, and one window for all layers or none."""

from .common.config_rules import ATTENTION_BIAS, SWITCHED_WINDOW
from .common.expert_rules import SOFTMAX_EXPERTS
from .common.mlp import ExpertMLP
from .llama import like_llama

_RULES = SWITCHED_WINDOW, ATTENTION_BIAS, SOFTMAX_EXPERTS

FAMILY = like_llama("Qwen3-MoE", "qwen3_moe", *_RULES, always={"qk_layernorm": True}, mlp=ExpertMLP())
