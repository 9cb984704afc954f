"""torch's binding of cuDNN's attention, behind `AttentionKernel`.

dirgeo does not train on it. It reaches the library that Transformer Engine calls, on a machine without
Transformer Engine.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...geometry.attention import Grads, State

aten = torch.ops.aten


@dataclass(frozen=True)
class CudnnKernel:
    """Causal attention on `[sequence, batch, heads, dim]` tensors in 16 bits."""

    scale: float

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        output, lse, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            *_to_aten(query, key, value), None, compute_log_sumexp=True, is_causal=True, scale=self.scale
        )
        # The log-sum-exp has a last dimension of 1 in some releases.
        return output.permute(2, 0, 1, 3), lse.flatten(2).permute(2, 0, 1), (lse, seed, offset)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, state: State
    ) -> Grads:
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *_to_aten(grad, query, key, value, output),
            *state,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=query.size(0),
            max_k=key.size(0),
            dropout_p=0.0,
            is_causal=True,
            scale=self.scale,
        )
        d_query, d_key, d_value = (x.permute(2, 0, 1, 3) for x in grads)
        return d_query, d_key, d_value


def _to_aten(*tensors: Tensor) -> list[Tensor]:
    """`[batch, heads, sequence, dim]` views of contiguous tensors, the layout that Transformer Engine uses.

    torch looks cuDNN's plan up by the strides of q, k and v, so O and dO must keep theirs between calls.
    """
    return [x.contiguous().permute(1, 2, 0, 3) for x in tensors]
