"""Correct the gradients of latent attention under tensor parallelism.

All heads share the rotary part of the key, so its gradient must be summed over the tensor ranks. Megatron
does that only on Transformer Engine with sequence parallelism. Without sequence parallelism it also sums the
gradient of the local backend's query norm, which is already complete on every rank.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.multi_latent_attention import FusedMLASelfAttention, MLASelfAttention
from torch import Tensor

from ..patching import wrap


def install() -> None:
    wrap(MLASelfAttention, "__init__")(_average_the_query_norm)
    for attention in (MLASelfAttention, FusedMLASelfAttention):
        wrap(attention, "_qkv_down_projection")(_sum_the_shared_key)


def _average_the_query_norm(build: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    build(self, *args, **kwargs)
    if self.config.q_lora_rank is not None and not self.config.sequence_parallel:
        for parameter in self.q_layernorm.parameters():
            parameter.average_gradients_across_tp_domain = True


def _sum_the_shared_key(project: Any, self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    query, combined = project(self, hidden_states)
    group, sizes = self.tp_group, [self.config.kv_lora_rank, self.config.qk_pos_emb_head_dim]
    if combined.size(-1) != sum(sizes):
        combined = tensor_parallel.gather_from_tensor_model_parallel_region(combined, group)
        if self.config.sequence_parallel:
            combined = tensor_parallel.scatter_to_sequence_parallel_region(combined, group)
    # With sequence parallelism, Megatron gathers a key of this shape and sums its gradient.
    if group.size() > 1 and not self.config.sequence_parallel:
        latent, key = combined.split(sizes, -1)
        combined = torch.cat([latent, tensor_parallel.copy_to_tensor_model_parallel_region(key, group)], -1)
    return query, combined
