"""Gemma 3 with its vision tower, which is not edited. A second norm ends each sub-layer."""

from .common.edit_points import Branch, EditPoints
from .common.family import Family

POINTS = EditPoints(
    attention_branch=Branch("input_layernorm", "post_attention_layernorm"),
    mlp_branch=Branch("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
FAMILY = Family("Gemma 3", "gemma3", POINTS)
