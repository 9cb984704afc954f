"""Qwen3: Llama with norms on queries and keys, and windows in any layers."""

from .common.config_rules import ATTENTION_BIAS, WINDOW_BY_LAYER
from .llama import like_llama

FAMILY = like_llama("Qwen3", "qwen3", WINDOW_BY_LAYER, ATTENTION_BIAS, always={"qk_layernorm": True})
