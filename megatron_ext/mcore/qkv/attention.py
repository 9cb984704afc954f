"""Give Megatron's `SelfAttention` the fused path, through the hooks that it has for subclasses."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core import packed_seq_params, utils
from megatron.core.extensions import transformer_engine
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec, get_module
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from ...geometry.qkv.fused import Link, split_qkv
from ...geometry.qkv.passes import Norm, Rotary
from ..mixins import is_subclass, mixed
from ..te.value_edit import TEValueEdit
from .paths import FUSED, obstacle


def can_fuse(spec: Any, config: TransformerConfig) -> bool:
    """Whether this self-attention spec is Megatron's own. A subclass or another norm may do anything."""
    if not (isinstance(spec, ModuleSpec) and get_module(spec) is SelfAttention) or obstacle(config, FUSED):
        return False
    parts = spec.submodules
    known_norms = (None, transformer_engine.TENorm if config.qk_layernorm else IdentityOp)
    has_known_norms = parts.q_layernorm in known_norms and parts.k_layernorm in known_norms
    return has_known_norms and is_subclass(parts.core_attention, transformer_engine.TEDotProductAttention)


def with_fused_qkv(spec: ModuleSpec) -> ModuleSpec:
    return replace(spec, module=mixed(FusedQKV, get_module(spec)))


def rotary_for(angles: object, packed: Any, cp_group: torch.distributed.ProcessGroup | None) -> Rotary | None:
    """Megatron's `rotary_pos_emb` as the kernels take it, or None unless it is a plain table of angles."""
    if not isinstance(angles, Tensor) or angles.shape[1:-1] != (1, 1):
        return None
    if angles.dtype != torch.float32 or angles.requires_grad:
        return None
    if packed is None or packed.qkv_format != "thd":
        return Rotary(angles[:, 0, 0])  # under context parallelism, these are this rank's rows already
    if packed.max_seqlen_q is None or len(angles) > packed.max_seqlen_q:
        return None  # Megatron then reads a row for each token, and not for each position
    starts = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
    group = packed_seq_params.resolve_cp_group(cp_group, packed)
    return Rotary(angles[:, 0, 0], starts, *(() if group is None else (group.size(), group.rank())))


@dataclass
class _Call:
    rotary: Rotary
    link: Link | None = None


class FusedQKV(SelfAttention):
    """Rotates q and k while it splits them, and tells Megatron that there is nothing left to rotate.

    Inference with a cache, and a layer without rotary positions, take Megatron's own path.
    """

    _call: _Call | None = None

    def forward_pre_attn_and_core_attn(
        self, hidden_states: Tensor, attention_mask: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        forward, skipped = super().forward_pre_attn_and_core_attn, self.config.no_rope_freq
        rotary = rotary_for(
            kwargs.get("rotary_pos_emb"), kwargs.get("packed_seq_params"), self.pg_collection.cp
        )
        has_cache = any(kwargs.get(name) is not None for name in ("inference_context", "inference_params"))
        if rotary is None or has_cache or args or (skipped and skipped[self.layer_number - 1]):
            return forward(hidden_states, attention_mask, *args, **kwargs)
        self._call = _Call(rotary)
        try:
            return forward(hidden_states, attention_mask, **kwargs | {"rotary_pos_emb": None})
        finally:
            self._call = None

    def get_query_key_value_tensors(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (call := self._call) is None:
            return super().get_query_key_value_tensors(hidden_states, *args, **kwargs)
        by_group, _ = super().get_query_key_value_tensors(hidden_states, split_qkv=False)
        rows = by_group.unflatten(-1, (-1, self.hidden_size_per_attention_head)).flatten(2, 3)
        is_packed = call.rotary.starts is not None
        *qkv, call.link = split_qkv(
            rows.squeeze(1) if is_packed else rows,
            by_group.size(2),
            call.rotary,
            self._norm(),
            isinstance(self.core_attention, TEValueEdit) and self.core_attention.excludes_self,
        )
        return tuple(x.unsqueeze(1) if is_packed else x for x in qkv)

    def _get_core_attention_extra_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        """Add the link to the keywords that Megatron passes to core attention, also when it recomputes."""
        extra = super()._get_core_attention_extra_kwargs(**kwargs)
        if self._call is not None and isinstance(self.core_attention, TEValueEdit):
            return extra | {"link": self._call.link}
        return extra

    def _norm(self) -> Norm | None:
        if not self.config.qk_layernorm:
            return None
        gains = self.q_layernorm.weight, self.k_layernorm.weight
        utils.ensure_params_ready(gains)  # the norms are not called, so their hooks do not wait for a gather
        return Norm(*gains, self.config.layernorm_epsilon, float(self.config.layernorm_zero_centered_gamma))
