"""Fix the gradients of latent attention. `add_edit` applies these patches too, for a user's own script."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.multi_latent_attention import FusedMLASelfAttention, MLASelfAttention
from torch import Tensor

from ..patching import wrap


def sum_shared_key_gradient() -> None:
    """Correct the gradient of latent attention's rotary key under tensor parallelism.

    Upstream: all heads share the rotary part of the key, so its gradient must be summed over the tensor
    ranks. Megatron does that only on Transformer Engine with sequence parallelism.
    """
    for attention in (MLASelfAttention, FusedMLASelfAttention):
        wrap(attention, "_qkv_down_projection")(_project_and_share_key)


def _project_and_share_key(project: Any, self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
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


def average_query_norm_gradient() -> None:
    """Correct the gradient of latent attention's query norm under tensor parallelism.

    Upstream: without sequence parallelism, Megatron sums the gradient of the local backend's norm over the
    tensor ranks, though it is already complete on each.
    """

    @wrap(MLASelfAttention, "__init__")
    def build_and_mark(build: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if self.config.q_lora_rank is not None and not self.config.sequence_parallel:
            for parameter in self.q_layernorm.parameters():
                parameter.average_gradients_across_tp_domain = True


PATCHES = [sum_shared_key_gradient, average_query_norm_gradient]
