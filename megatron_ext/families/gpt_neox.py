"""GPT-NeoX: LayerNorm and partial rotary positions. It lays out its fused projection as Megatron does."""

from .common.attention import GroupedAttention
from .common.config_rules import ATTENTION_BIAS, USUAL_KEYS
from .common.edit_points import Branch, EditPoints
from .common.family import ConvertibleFamily
from .common.mlp import DenseMLP
from .common.rotary_rules import partial_rotary
from .common.weights import Layout

FAMILY = ConvertibleFamily(
    "GPT-NeoX",
    "gpt_neox",
    EditPoints(attention="attention", attention_branch=Branch("input_layernorm", "attention")),
    keys={**USUAL_KEYS, "layernorm_epsilon": "layer_norm_eps", "hidden_dropout": "hidden_dropout"},
    always={"normalization": "LayerNorm", "position_embedding_type": "rope"}
    | {"gated_linear_unit": False, "mlp_bias": True},
    rules=(partial_rotary("rotary_emb_base", "rotary_pct"), ATTENTION_BIAS),
    required={"use_parallel_residual": False},
    attention=GroupedAttention(qkv="attention.query_key_value", output="attention.dense", layout=Layout()),
    mlp=DenseMLP(up="mlp.dense_h_to_4h", down="mlp.dense_4h_to_h"),
    base="gpt_neox.",
    embedding="embed_in",
    final_norm="final_layer_norm",
    output_layer="embed_out",
)
