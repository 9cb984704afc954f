"""Llama: RMSNorm, rotary positions, grouped queries and a gated MLP. Most other families start from it."""

from collections.abc import Mapping
from typing import Any

from .common.attention import GroupedAttention
from .common.config_rules import ATTENTION_BIAS, USUAL_KEYS, ConfigRule
from .common.family import ConvertibleFamily
from .common.mlp import DenseMLP, ExpertMLP
from .common.rotary_rules import ROTARY

_KEYS = {
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "layernorm_epsilon": "rms_norm_eps",
}
_ALWAYS = {"normalization": "RMSNorm", "position_embedding_type": "rope", "gated_linear_unit": True}


def like_llama(
    name: str,
    model_type: str,
    *rules: ConfigRule,
    keys: Mapping[str, str] = {},
    always: Mapping[str, Any] = {},
    rotary: ConfigRule = ROTARY,
    mlp: DenseMLP | ExpertMLP | None = None,
) -> ConvertibleFamily:
    """Make a family from what it adds to Llama without biases."""
    return ConvertibleFamily(
        name,
        model_type,
        keys={**USUAL_KEYS, **_KEYS, **keys},
        always={**_ALWAYS, **always},
        rules=(rotary, *rules),
        attention=GroupedAttention(),
        mlp=mlp or DenseMLP(),
    )


FAMILY = like_llama("Llama", "llama", ATTENTION_BIAS, keys={"mlp_bias": "mlp_bias"})
