"""Qwen3-Next: Qwen3.5's layers with another order of the delta net's rows, and Qwen2-MoE's experts."""

from dataclasses import replace

from . import qwen2_moe
from .common.delta_net import ByKeyHead, DeltaNet
from .common.expert_rules import SOFTMAX_EXPERTS
from .qwen3_5_text import FAMILY as DENSE

FAMILY = replace(
    DENSE,
    name="Qwen3-Next",
    model_type="qwen3_next",
    rules=(*DENSE.rules, SOFTMAX_EXPERTS, qwen2_moe.SHARED_EXPERT),
    delta_net=DeltaNet(("in_proj_qkvz", "in_proj_ba"), ByKeyHead()),
    mlp=qwen2_moe.FAMILY.mlp,
    priority=1,  # over Qwen3.5-MoE, which is published only with a vision tower
)
