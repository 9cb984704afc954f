"""Mistral: Llama with no biases, and one sliding window for all layers."""

from .common.config_rules import WINDOW
from .common.edit_points import EditPoints
from .llama import like_llama

FAMILY = like_llama("Mistral", "mistral", EditPoints("Mistral"), WINDOW)
