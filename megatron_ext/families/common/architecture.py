"""Describe the function that a model computes, apart from its weights and its edit."""

from dataclasses import dataclass

TANH_GELU = "gelu_new"
BIASES = ("qkv_bias", "proj_bias", "mlp_bias")
DROPOUTS = ("attention_dropout", "hidden_dropout")


@dataclass(frozen=True)
class Architecture:
    """Both directions pass through this. Where Megatron has an argument for a field, it has that name.

    A default means that the feature is absent.
    """

    num_layers: int
    hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    ffn_hidden_size: int
    max_position_embeddings: int
    vocab_size: int
    """Without Megatron's padding."""
    layernorm_epsilon: float
    normalization: str
    position_embedding_type: str
    activation: str
    """By its name in transformers."""
    gated_linear_unit: bool
    tied_embeddings: bool
    qkv_bias: bool = False
    proj_bias: bool = False
    mlp_bias: bool = False
    qk_layernorm: bool = False
    rotary_base: float | None = None
    rotary_percent: float = 1.0
    rotary_seq_len_interpolation_factor: float | None = None
    rope_scaling_factor: float | None = None
    """Llama 3's scaling."""
    window_size: int | None = None
    """How many earlier tokens are seen in `window_layers`."""
    window_layers: tuple[int, ...] = ()
    num_experts: int | None = None
    moe_layers: tuple[int, ...] = ()
    moe_ffn_hidden_size: int | None = None
    moe_router_topk: int | None = None
    moe_router_pre_softmax: bool = False
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
