"""Describe the function that a model computes, apart from its weights and its edit."""

from dataclasses import dataclass

TANH_GELU = "gelu_new"
BIASES = ("qkv_bias", "proj_bias", "mlp_bias")
DROPOUTS = ("attention_dropout", "hidden_dropout")


@dataclass(frozen=True)
class Yarn:
    """YaRN's rotary scaling. The defaults are those of both Megatron and transformers."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: float = 1.0
    mscale_all_dim: float = 0.0


@dataclass(frozen=True)
class Architecture:
    """A model's architecture, as both export and import describe it.

    A field has the name of Megatron's argument, if there is one. A default means that the feature is absent.
    """

    num_layers: int
    hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    """The size of a head. In latent attention, the size of a head's values."""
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
    layernorm_zero_centered_gamma: bool = False
    """Whether a norm stores its gain minus 1."""
    qkv_bias: bool = False
    proj_bias: bool = False
    mlp_bias: bool = False
    qk_layernorm: bool = False
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    mup_embedding_mult: float = 1.0
    mup_output_mult: float = 1.0

    qk_l2_norm: bool = False
    softmax_scale: float | None = None
    """Replaces 1 / sqrt(key size). In latent attention, it is also multiplied by YaRN's factor."""
    softmax_type: str = "vanilla"
    attn_logit_softcapping: float | None = None
    attention_output_gate: bool = False

    glu_linear_offset: float = 0.0
    activation_func_clamp_value: float | None = None
    activation_func_tanh_clamp_scale: float | None = None
    activation_func_tanh_clamp_scale_linear: float | None = None

    rotary_base: float | None = None
    rotary_percent: float = 1.0
    rotary_interleaved: bool = False
    """Whether neighbouring channels are rotated together, and not the two halves."""
    rotary_seq_len_interpolation_factor: float | None = None
    rope_scaling_factor: float | None = None
    """Llama 3's scaling."""
    yarn: Yarn | None = None
    no_rope_layers: tuple[int, ...] = ()
    window_size: int | None = None
    """How many earlier tokens are seen in `window_layers`."""
    window_layers: tuple[int, ...] = ()

    multi_latent_attention: bool = False
    q_lora_rank: int | None = None
    no_query_norm: bool = False
    """Whether `qk_layernorm` covers only the latent of keys and values. Only without `q_lora_rank`."""
    kv_lora_rank: int = 0
    qk_head_dim: int = 0
    qk_pos_emb_head_dim: int = 0
    latent_norm_epsilon: float | None = None

    delta_net_layers: tuple[int, ...] = ()
    """The layers that have a gated delta net in place of attention."""
    linear_conv_kernel_dim: int = 0
    linear_key_head_dim: int = 0
    linear_value_head_dim: int = 0
    linear_num_key_heads: int = 0
    linear_num_value_heads: int = 0
    delta_net_zero_centered_gamma: bool = False
    """Whether the delta net's output norm stores its gain minus 1. In Megatron it follows the other norms."""

    num_experts: int | None = None
    moe_layers: tuple[int, ...] = ()
    moe_ffn_hidden_size: int | None = None
    moe_shared_expert_intermediate_size: int | None = None
    moe_shared_expert_gate: bool = False
    moe_router_topk: int | None = None
    moe_router_score_function: str = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_topk_scaling_factor: float | None = None
    moe_router_enable_expert_bias: bool = False
    moe_router_num_groups: int | None = None
    moe_router_group_topk: int | None = None
    moe_experts_in_group_score: int | None = None
    """A group's score is the sum over this many of its best experts."""
    moe_router_quantile_scope: str | None = None
    """The batch (micro or global) over which quantile balancing estimates its routing bias."""
    moe_apply_probs_on_input: bool = False

    @property
    def has_dense_layers(self) -> bool:
        return len(self.moe_layers) < self.num_layers
