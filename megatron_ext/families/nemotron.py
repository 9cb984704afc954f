"""Nemotron: an ungated MLP, partial rotary positions, and LayerNorm that stores its gain minus 1."""

from .common.config_rules import ATTENTION_BIAS
from .common.mlp import DenseMLP
from .common.rotary_rules import partial_rotary
from .llama import like_llama

FAMILY = like_llama(
    "Nemotron",
    "nemotron",
    ATTENTION_BIAS,
    keys={"mlp_bias": "mlp_bias", "layernorm_epsilon": "norm_eps"},
    always={"normalization": "LayerNorm", "layernorm_zero_centered_gamma": True, "gated_linear_unit": False},
    rotary=partial_rotary(),
    mlp=DenseMLP(up="mlp.up_proj"),
)
