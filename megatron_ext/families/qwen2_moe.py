"""Qwen2-MoE: softmax-routed experts beside a shared expert with a gate, and windows in any layers."""

from math import gcd
from typing import Any

from .common.architecture import Architecture
from .common.config_rules import WINDOW_BY_LAYER, ConfigRule, Entries
from .common.expert_rules import SOFTMAX_EXPERTS
from .common.mlp import ExpertMLP
from .llama import like_llama


def _write_shared(model: Architecture) -> Entries:
    """Write the shared expert's size.

    A model without a shared expert gets a small one, which splits over as many devices as the routed experts.
    """
    size = model.moe_shared_expert_intermediate_size or gcd(model.moe_ffn_hidden_size or 0, 128)
    return {"shared_expert_intermediate_size": size}


def _read_shared(config: Any) -> Entries:
    if not SOFTMAX_EXPERTS.read(config):
        return {}
    size = config.shared_expert_intermediate_size
    return {"moe_shared_expert_intermediate_size": size, "moe_shared_expert_gate": True}


SHARED_EXPERT = ConfigRule(_write_shared, _read_shared)

FAMILY = like_llama(
    "Qwen2-MoE",
    "qwen2_moe",
    *(WINDOW_BY_LAYER, SOFTMAX_EXPERTS, SHARED_EXPERT),
    keys={"qkv_bias": "qkv_bias"},
    mlp=ExpertMLP(shared="mlp.shared_expert"),
)
