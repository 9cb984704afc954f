"""GLM-4-MoE: DeepSeek-V3's experts behind grouped-query attention with partial rotary positions."""

from .common.expert_rules import SIGMOID_EXPERTS
from .common.mlp import ExpertMLP
from .common.rotary_rules import partial_rotary
from .llama import like_llama

FAMILY = like_llama(
    "GLM-4-MoE",
    "glm4_moe",
    SIGMOID_EXPERTS,
    keys={"qkv_bias": "attention_bias", "qk_layernorm": "use_qk_norm"},
    rotary=partial_rotary(),
    mlp=ExpertMLP(),
)
