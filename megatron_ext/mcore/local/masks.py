"""Build the mask of the keys that each query sees, for the torch kernels."""

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from ...geometry.torch_attention import causal_mask


def window_of(config: TransformerConfig, layer_number: int) -> int | None:
    """How many earlier tokens this layer sees, or None for all of them."""
    if is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number):
        return config.window_size[0] if config.window_size[0] >= 0 else None
    return None


def visible_keys(
    query: Tensor, key: Tensor, hidden: Tensor | None, window: int | None, packed: PackedSeqParams | None
) -> Tensor | None:
    """The mask for `torch_kernel`, or None where attention is plainly causal.

    `hidden` is Megatron's attention mask, which is True where a key is not seen.
    """
    if window is None and packed is None:
        return None if hidden is None else ~hidden
    visible = causal_mask(query.size(0), key.size(0), query.device, window)
    if packed is not None:
        # Padding follows its sequence, so the causal mask already hides it from that sequence's tokens.
        starts = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
        sequence = torch.bucketize(torch.arange(query.size(0), device=query.device), starts, right=True)
        visible &= sequence[:, None] == sequence
    return visible if hidden is None else visible & ~hidden
