"""Define the config of Megatron GPT, the model for a run that no family of transformers computes."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from ...formats import MEGATRON_GPT
from .carried_code import OWN_ENTRY, OWN_TYPE, write_code

AUTO_MAP = {
    "AutoConfig": f"{OWN_ENTRY}.MegatronGPTConfig",
    "AutoModel": f"{OWN_ENTRY}.MegatronGPTModel",
    **{
        f"AutoModelFor{task}": f"{OWN_ENTRY}.MegatronGPTFor{task}"
        for task in ("CausalLM", "SequenceClassification", "TokenClassification")
    },
}
_TENSOR_PARALLEL_PLAN = {
    **{f"layers.*.self_attn.{x}_proj": "colwise" for x in ("q", "k", "v", "g", "q_b", "kv_b")},
    "layers.*.self_attn.o_proj": "rowwise",
    **{
        f"layers.*.{mlp}.{x}_proj": "rowwise" if x == "down" else "colwise"
        for mlp in ("mlp", "mlp.shared_experts")
        for x in ("gate", "up", "down")
    },
    # All heads share these, so each rank has only a part of their gradient.
    **{f"layers.*.self_attn.{x}_norm": "replicated_with_grad_allreduce" for x in "qk"},
    "layers.*.self_attn.kv_a_proj_with_mqa": "mla_kv_a_proj",
    "layers.*.self_attn.sinks": "colwise",
    # It hands the kernel a rank's own sinks. It comes last, since vLLM takes the first prefix that matches.
    "layers.*.self_attn": "local_params",
}


@strict
class MegatronGPTConfig(PreTrainedConfig):
    """The config of Megatron GPT. The defaults give a Llama.

    Each key has its usual name in transformers. If there is none, it has Megatron's name.
    """

    model_type = OWN_TYPE
    keys_to_ignore_at_inference = ("cache",)
    base_model_tp_plan = _TENSOR_PARALLEL_PLAN
    base_model_pp_plan = {  # noqa: RUF012
        "embed_tokens": (["input_ids"], ["inputs_embeds"]),
        "layers": (["hidden_states", "attention_mask"], ["hidden_states"]),
        "norm": (["hidden_states"], ["hidden_states"]),
    }

    dirgeo_format: dict | None = None
    vocab_size: int = 32000
    hidden_size: int = 1024
    num_hidden_layers: int = 2
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    hidden_dropout: float | int = 0.0
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    embedding_multiplier: float | int = 1.0
    logit_scale: float | int = 1.0
    """vLLM builds its own output layer for an edited model, and scales it by the key of this name."""

    normalization: str = "RMSNorm"
    norm_eps: float = 1e-5
    zero_centered_gamma: bool = False

    learned_positions: bool = False
    rope_parameters: dict | None = None
    rope_interleave: bool = False
    rope_layers: list[int] | None = None
    """The layers that have rotary positions. By default, all."""
    position_interpolation_factor: float | int | None = None

    num_attention_heads: int = 16
    num_key_value_heads: int = 16
    head_dim: int = 64
    """In latent attention, the size of a head's rotary part, as in DeepSeek's configs."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_layernorm: bool = False
    qk_l2_norm: bool = False
    softmax_scale: float | int | None = None
    attn_logit_softcapping: float | int | None = None
    attention_sinks: bool = False
    attention_output_gate: bool = False
    attention_dropout: float | int = 0.0
    sliding_window: int | None = None
    layer_types: list[str] | None = None

    kv_lora_rank: int | None = None
    """Attention is latent if this is set."""
    q_lora_rank: int | None = None
    no_query_norm: bool = False
    qk_nope_head_dim: int = 0
    qk_rope_head_dim: int = 0
    v_head_dim: int = 0

    linear_conv_kernel_dim: int = 4
    """These five are the sizes of the gated delta net, in the layers whose type is `linear_attention`."""
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32

    intermediate_size: int = 4096
    hidden_act: str = "silu"
    gated_linear_unit: bool = True
    mlp_bias: bool = False
    """This also adds biases to the experts and the router."""
    glu_linear_offset: float | int = 0.0
    activation_func_clamp_value: float | int | None = None
    activation_func_tanh_clamp_scale: float | int | None = None
    activation_func_tanh_clamp_scale_linear: float | int | None = None

    num_moe_experts: int | None = None
    moe_layers: list[int] | None = None
    moe_intermediate_size: int | None = None
    num_experts_per_tok: int | None = None
    moe_shared_expert_intermediate_size: int | None = None
    moe_shared_expert_gate: bool = False
    moe_apply_probs_on_input: bool = False
    moe_router_score_function: str = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_topk_scaling_factor: float | int | None = None
    moe_router_enable_expert_bias: bool = False
    moe_router_num_groups: int | None = None
    moe_router_group_topk: int | None = None
    moe_router_quantile_scope: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.dirgeo_format is not None:
            MEGATRON_GPT.upgrade(self.dirgeo_format, "The model's config.json")
        self.dirgeo_format = MEGATRON_GPT.stamp({})
        if self.layer_types is None:
            self.layer_types = ["full_attention"] * self.num_hidden_layers
        super().__post_init__(**kwargs)

    @property
    def has_plain_activation(self) -> bool:
        clamps = self.activation_func_clamp_value or self.activation_func_tanh_clamp_scale
        return not (clamps or self.glu_linear_offset)

    @property
    def num_experts(self) -> int:
        """The number of experts that vLLM may replace with its fused experts, which always use SwiGLU."""
        is_swiglu = self.gated_linear_unit and self.hidden_act == "silu" and self.has_plain_activation
        is_fusable = is_swiglu and not (self.mlp_bias or self.moe_apply_probs_on_input)
        return (self.num_moe_experts or 0) * is_fusable

    def to_dict(self) -> dict[str, Any]:
        entries = super().to_dict()
        return entries | {"auto_map": AUTO_MAP | entries.get("auto_map", {})}

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if self.model_type == OWN_TYPE:  # an edited model writes more
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            write_code(Path(save_directory), OWN_TYPE, is_edited=False)
        super().save_pretrained(save_directory, *args, **kwargs)
