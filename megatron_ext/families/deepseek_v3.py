"""DeepSeek-V3: latent attention, and sigmoid-routed experts beside shared ones."""

from typing import Any

from .common.architecture import Architecture
from .common.attention import LatentAttention
from .common.config_rules import USUAL_KEYS, ConfigRule, Entries
from .common.expert_rules import SIGMOID_EXPERTS
from .common.family import ConvertibleFamily
from .common.mlp import ExpertMLP
from .common.rotary_rules import ROTARY


def _write_query(model: Architecture) -> Entries:
    """Write the query's rank. The family's query norm needs a rank, so a model with none gets full rank."""
    rank = None if model.no_query_norm else model.q_lora_rank or model.hidden_size
    return {"q_lora_rank": rank, "num_key_value_heads": model.num_attention_heads}


def _read_query(config: Any) -> Entries:
    return {"q_lora_rank": config.q_lora_rank, "no_query_norm": config.q_lora_rank is None}


QUERY = ConfigRule(_write_query, _read_query)
_PAIRING = ConfigRule(
    lambda model: {"rope_interleave": True},
    lambda config: {"rotary_interleaved": bool(config.rope_interleave)},
)

FAMILY = ConvertibleFamily(
    "DeepSeek-V3",
    "deepseek_v3",
    keys={
        **USUAL_KEYS,
        "layernorm_epsilon": "rms_norm_eps",
        "kv_channels": "v_head_dim",
        "kv_lora_rank": "kv_lora_rank",
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
    },
    always={"normalization": "RMSNorm", "position_embedding_type": "rope", "gated_linear_unit": True}
    # transformers builds the two inner norms with this epsilon, whatever `rms_norm_eps` is.
    | {"multi_latent_attention": True, "qk_layernorm": True, "latent_norm_epsilon": 1e-6},
    rules=(ROTARY, QUERY, _PAIRING, SIGMOID_EXPERTS),
    required={"attention_bias": False},
    attention=LatentAttention(),
    mlp=ExpertMLP(),
)
