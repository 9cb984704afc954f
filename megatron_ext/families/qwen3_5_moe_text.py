"""Qwen3.5-MoE for text: Qwen3.5 with Qwen2-MoE's experts in every layer, and renormalised scores."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from . import qwen2_moe
from .common.architecture import Architecture
from .common.config_rules import ConfigRule, Entries
from .common.expert_rules import SOFTMAX_EXPERTS
from .qwen3_5_text import FAMILY as DENSE

_RULES = SOFTMAX_EXPERTS, qwen2_moe.SHARED_EXPERT
_FIXED = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": ()}


def _write(model: Architecture) -> Entries:
    return {key: value for rule in _RULES for key, value in rule.write(model).items() if key not in _FIXED}


def _read(config: Any) -> Entries:
    as_qwen2 = SimpleNamespace(**config.to_dict() | _FIXED)
    return {name: value for rule in _RULES for name, value in rule.read(as_qwen2).items()}


FAMILY = replace(
    DENSE,
    name="Qwen3.5-MoE",
    model_type="qwen3_5_moe_text",
    keys={name: key for name, key in DENSE.keys.items() if name != "ffn_hidden_size"},
    rules=(*DENSE.rules, ConfigRule(_write, _read)),
    mlp=qwen2_moe.FAMILY.mlp,
)
