"""Qwen2: Llama with biases on queries, keys and values, and windows in any layers."""

from .common.config_rules import WINDOW_BY_LAYER
from .llama import like_llama

FAMILY = like_llama("Qwen2", "qwen2", WINDOW_BY_LAYER, always={"qkv_bias": True})
