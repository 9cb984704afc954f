"""Compute Megatron GPT's attention, grouped or latent, through transformers' interface, and its delta net.

vLLM reads the source of each `forward`. So `forward` must look the interface up itself, call it once, and
pass attributes of the module as `scaling` and `s_aux`.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_rope_utils import yarn_apply_mscale
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm, repeat_kv, rotate_half
from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from ...errors import DirgeoError
from .configuration_megatron_gpt import MegatronGPTConfig

_ZERO_CENTERED_NORMS = {"RMSNorm": GemmaRMSNorm, "LayerNorm": NemotronLayerNorm1P}
_NORMS = {"RMSNorm": LlamaRMSNorm, "LayerNorm": nn.LayerNorm}
# Some kernels of these kinds ignore sinks or softcapping without a warning.
_PLAIN_KERNELS = ("sdpa", "flash", "paged")


def norm_of(config: MegatronGPTConfig, width: int) -> nn.Module:
    norms = _ZERO_CENTERED_NORMS if config.zero_centered_gamma else _NORMS
    return norms[config.normalization](width, eps=config.norm_eps)


def has_plain_softmax(config: MegatronGPTConfig) -> bool:
    return not (config.attention_sinks or config.attn_logit_softcapping)


def eager_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, Tensor]:
    key, value = (repeat_kv(x, query.size(1) // x.size(1)) for x in (key, value))
    logits = (query @ key.mT).float() * scaling
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    if attention_mask is not None:
        logits = logits + attention_mask
    if s_aux is not None:
        logits = torch.cat([logits, s_aux.float().view(-1, 1, 1).expand(*logits.shape[:-1], 1)], -1)
    weights = nn.functional.dropout(logits.softmax(-1)[..., : key.size(2)], dropout).to(value.dtype)
    return (weights @ value).transpose(1, 2).contiguous(), weights


class _GatedNorm(nn.Module):
    """The model's own kind of norm, then a SiLU gate."""

    def __init__(self, config: MegatronGPTConfig, width: int) -> None:
        super().__init__()
        self.eps, self.offset = config.norm_eps, int(config.zero_centered_gamma)
        self.weight = nn.Parameter(torch.full([width], 1.0 - self.offset))
        self.bias = nn.Parameter(torch.zeros(width)) if config.normalization == "LayerNorm" else None

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        gain = self.weight.float() + self.offset
        if self.bias is None:
            normed = nn.functional.rms_norm(x.float(), gain.shape, gain, self.eps)
        else:
            normed = nn.functional.layer_norm(x.float(), gain.shape, gain, self.bias.float(), self.eps)
        return (normed * nn.functional.silu(gate.float())).to(x.dtype)


class MegatronGPTDeltaNet(Qwen3_5GatedDeltaNet):
    def __init__(self, config: MegatronGPTConfig, layer_idx: int) -> None:
        # Not `is_built_by_vllm`, whose module would bring the edit's code into an unedited model.
        if config._attn_implementation in ("vllm", "vllm_mla"):
            raise DirgeoError(
                "vLLM cannot serve a megatron_gpt model with delta nets: its Transformers backend keeps no "
                "state for recurrent layers. Run this model with transformers."
            )
        as_qwen: Any = SimpleNamespace(**config.to_dict(), rms_norm_eps=config.norm_eps)
        super().__init__(as_qwen, layer_idx)
        self.norm: Any = _GatedNorm(config, config.linear_value_head_dim)


class _Attention(nn.Module):
    """The base of both attentions. Between the projections, tensors are `[batch, heads, tokens, dim]`."""

    def __init__(self, config: MegatronGPTConfig, layer_idx: int, key_dim: int) -> None:
        super().__init__()
        assert config.layer_types is not None
        self.config, self.layer_idx, self.is_causal = config, layer_idx, True
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.scaling = key_dim**-0.5 if config.softmax_scale is None else float(config.softmax_scale)
        is_windowed = config.layer_types[layer_idx] == "sliding_attention"
        self.sliding_window = config.sliding_window if is_windowed else None
        self.has_rope = config.rope_layers is None or layer_idx in config.rope_layers
        self.sinks = nn.Parameter(torch.zeros(config.num_attention_heads)) if config.attention_sinks else None

    def rotated(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> Tensor:
        if not self.has_rope:
            return x
        cos, sin = position_embeddings
        turned, rest = x[..., : cos.size(-1)], x[..., cos.size(-1) :]
        if self.config.rope_interleave:  # queries and keys get the same new order, so q·k is as it was
            turned = torch.cat([turned[..., ::2], turned[..., 1::2]], -1)
        return torch.cat([turned * cos.unsqueeze(1) + rotate_half(turned) * sin.unsqueeze(1), rest], -1)

    def kernel_options(self) -> dict[str, Any]:
        """Return the options for the attention function. Refuse a function that would ignore them."""
        config, kernel = self.config, self.config._attn_implementation or "eager"
        if not has_plain_softmax(config) and any(kind in kernel for kind in _PLAIN_KERNELS):
            raise DirgeoError(
                f"attn_implementation={kernel!r} may ignore this model's sinks or softcapping. "
                "Use 'eager' or 'flex_attention'."
            )
        if kernel == "vllm_mla" and (self.sliding_window or not has_plain_softmax(config)):
            raise DirgeoError(
                "vLLM's latent cache does not support windows, sinks or softcapping. Set VLLM_MLA_DISABLE=1."
            )
        return {
            "dropout": config.attention_dropout if self.training else 0.0,
            "softcap": config.attn_logit_softcapping,
            "sliding_window": self.sliding_window,
        }


class MegatronGPTAttention(_Attention):
    def __init__(self, config: MegatronGPTConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx, config.head_dim)
        self.head_dim, width = config.head_dim, config.hidden_size
        queries, keys = (x * self.head_dim for x in (config.num_attention_heads, config.num_key_value_heads))
        self.q_proj = nn.Linear(width, queries, config.qkv_bias)
        self.k_proj = nn.Linear(width, keys, config.qkv_bias)
        self.v_proj = nn.Linear(width, keys, config.qkv_bias)
        self.g_proj = nn.Linear(width, queries, config.qkv_bias) if config.attention_output_gate else None
        self.o_proj = nn.Linear(queries, width, config.output_bias)
        self.q_norm = norm_of(config, self.head_dim) if config.qk_layernorm else nn.Identity()
        self.k_norm = norm_of(config, self.head_dim) if config.qk_layernorm else nn.Identity()

    def by_head(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def l2_normed(self, x: Tensor) -> Tensor:
        if not self.config.qk_l2_norm:
            return x
        return nn.functional.rms_norm(x.float(), [x.size(-1)], eps=self.config.norm_eps).to(x.dtype)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        query = self.by_head(self.q_proj(hidden_states))
        key = self.by_head(self.k_proj(hidden_states))
        value = self.by_head(self.v_proj(hidden_states))
        query = self.rotated(self.l2_normed(self.q_norm(query)), position_embeddings)
        key = self.rotated(self.l2_normed(self.k_norm(key)), position_embeddings)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=kwargs)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        options = {**kwargs, **self.kernel_options()}
        output, weights = attend(
            self, query, key, value, attention_mask, scaling=self.scaling, s_aux=self.sinks, **options
        )
        output = output.reshape(*hidden_states.shape[:-1], -1)
        if self.g_proj is not None:
            output = (output * self.g_proj(hidden_states).float().sigmoid()).to(output.dtype)
        return self.o_proj(output), weights


class MegatronGPTLatentAttention(_Attention):
    """Latent attention. The cache holds the latent and the keys' rotary part, which all heads share."""

    def __init__(self, config: MegatronGPTConfig, layer_idx: int) -> None:
        self.key_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
        super().__init__(config, layer_idx, self.key_dim)
        assert config.kv_lora_rank
        self.scaling = yarn_apply_mscale(config.rope_parameters, self.scaling)
        width, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        has_query_norm = config.qk_layernorm and not config.no_query_norm
        self.q_a_layernorm = norm_of(config, config.q_lora_rank or width) if has_query_norm else nn.Identity()
        if config.q_lora_rank:
            self.q_a_proj = nn.Linear(width, config.q_lora_rank, bias=False)
            self.q_b_proj = nn.Linear(config.q_lora_rank, heads * self.key_dim, bias=False)
        else:
            self.q_proj = nn.Linear(width, heads * self.key_dim, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(width, rank + config.qk_rope_head_dim, bias=False)
        self.kv_a_layernorm = norm_of(config, rank) if config.qk_layernorm else nn.Identity()
        self.kv_b_proj = nn.Linear(rank, heads * (config.qk_nope_head_dim + config.v_head_dim), bias=False)
        self.o_proj = nn.Linear(heads * config.v_head_dim, width, config.output_bias)

    def expand_kv(self, latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
        """Expand the latent into keys and values. vLLM removes this call when it caches latents."""
        sizes = [self.config.qk_nope_head_dim, self.config.v_head_dim]
        both = self.kv_b_proj(latent.squeeze(1)).unflatten(-1, (-1, sum(sizes))).transpose(1, 2)
        key, value = both.split(sizes, -1)
        return torch.cat([key, rotary_key.expand(-1, key.size(1), -1, -1)], -1), value

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        plain, rank = self.config.qk_nope_head_dim, self.config.kv_lora_rank or 0
        if self.config.q_lora_rank is None:
            query = self.q_proj(self.q_a_layernorm(hidden_states))
        else:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
        compressed = self.kv_a_proj_with_mqa(hidden_states)
        latent, rotary_key = torch.split(compressed, [rank, self.config.qk_rope_head_dim], dim=-1)
        latent = self.kv_a_layernorm(latent).unsqueeze(1)
        rotary_key = self.rotated(rotary_key.unsqueeze(1), position_embeddings)
        query = query.unflatten(-1, (-1, self.key_dim)).transpose(1, 2)
        query = torch.cat([query[..., :plain], self.rotated(query[..., plain:], position_embeddings)], -1)
        if cache is not None:
            latent, rotary_key = cache.update(latent, rotary_key, self.layer_idx, kwargs=kwargs)
        key, value = self.expand_kv(latent, rotary_key)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        options = {**kwargs, **self.kernel_options()}
        output, weights = attend(
            self, query, key, value, attention_mask, scaling=self.scaling, s_aux=self.sinks, **options
        )
        return self.o_proj(output.reshape(*hidden_states.shape[:-1], -1)), weights
