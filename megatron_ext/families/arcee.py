"""Arcee: Llama with an ungated MLP."""

from .common.config_rules import ATTENTION_BIAS
from .common.mlp import DenseMLP
from .llama import like_llama

FAMILY = like_llama(
    "Arcee",
    "arcee",
    ATTENTION_BIAS,
    keys={"mlp_bias": "mlp_bias"},
    always={"gated_linear_unit": False},
    mlp=DenseMLP(up="mlp.up_proj"),
)
