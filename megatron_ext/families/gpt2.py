"""GPT-2: LayerNorm, learned positions, and transposed weights."""

from .common.attention import GroupedAttention
from .common.config_rules import ConfigRule
from .common.edit_points import Branch, EditPoints
from .common.family import ConvertibleFamily
from .common.mlp import DenseMLP

_DROPOUT = ConfigRule(
    lambda model: {"resid_pdrop": model.hidden_dropout, "embd_pdrop": model.hidden_dropout},
    lambda config: {"hidden_dropout": config.resid_pdrop},
)

FAMILY = ConvertibleFamily(
    "GPT-2",
    "gpt2",
    EditPoints(
        layers="h",
        attention="attn",
        attention_branch=Branch("ln_1", "attn.resid_dropout"),
        mlp_branch=Branch("ln_2", "mlp.dropout"),
    ),
    keys={
        "num_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "ffn_hidden_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "vocab_size": "vocab_size",
        "tied_embeddings": "tie_word_embeddings",
        "activation": "activation_function",
        "layernorm_epsilon": "layer_norm_epsilon",
        "attention_dropout": "attn_pdrop",
    },
    always={"normalization": "LayerNorm", "position_embedding_type": "learned_absolute"}
    | {"gated_linear_unit": False, "qkv_bias": True, "proj_bias": True, "mlp_bias": True},
    rules=(_DROPOUT,),
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    attention=GroupedAttention("ln_1", "attn.c_attn", "attn.c_proj"),
    mlp=DenseMLP("ln_2", "mlp.c_fc", "mlp.c_proj"),
    base="transformer.",
    embedding="wte",
    positions="wpe",
    layer="h.{layer}.",
    final_norm="ln_f",
    transposed=True,
)
