"""Mistral: Llama with no biases, and one sliding window for all layers."""

from .common.config_rules import WINDOW
from .llama import like_llama

FAMILY = like_llama("Mistral", "mistral", WINDOW)
