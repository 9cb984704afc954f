"""Qwen3-MoE: Qwen3 with softmax-routed experts, and one window for all layers or none."""

from .common.config_rules import ATTENTION_BIAS, EXPERTS, SWITCHED_WINDOW
from .common.edit_points import EditPoints
from .common.mlp import ExpertMLP
from .llama import like_llama

_RULES = SWITCHED_WINDOW, ATTENTION_BIAS, EXPERTS
_EXPERT = "mlp.experts.{expert}"
_MLP = ExpertMLP("mlp.gate", f"{_EXPERT}.gate_proj {_EXPERT}.up_proj", f"{_EXPERT}.down_proj")

FAMILY = like_llama(
    "Qwen3-MoE", "qwen3_moe", EditPoints("Qwen3Moe"), *_RULES, always={"qk_layernorm": True}, mlp=_MLP
)
