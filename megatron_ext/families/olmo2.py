"""OLMo 2: it normalises the output of each sub-layer, and not its input."""

from .common.edit_points import Branch, EditPoints
from .common.family import Family

FAMILY = Family(
    "OLMo 2",
    "olmo2",
    EditPoints(
        attention_branch=Branch("self_attn", "post_attention_layernorm"),
        mlp_branch=Branch("mlp", "post_feedforward_layernorm"),
    ),
)
