"""Qwen2: Llama with biases on queries, keys and values, and windows in any layers."""

from .common.config_rules import WINDOW_BY_LAYER
from .common.edit_points import EditPoints
from .llama import like_llama

FAMILY = like_llama("Qwen2", "qwen2", EditPoints("Qwen2"), WINDOW_BY_LAYER, always={"qkv_bias": True})
