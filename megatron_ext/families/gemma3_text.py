"""Gemma 3 for text alone."""

from dataclasses import replace

from .common.family import Family
from .gemma3 import POINTS

FAMILY = Family(
    "Gemma 3", "gemma3_text", replace(POINTS, head="ForCausalLM", base="TextModel", config="TextConfig")
)
