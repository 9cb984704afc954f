"""Gemma 3 for text alone."""

from .common.family import Family
from .gemma3 import POINTS

FAMILY = Family("Gemma 3", "gemma3_text", POINTS)
