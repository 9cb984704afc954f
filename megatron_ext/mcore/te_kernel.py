"""Transformer Engine's cuDNN attention, behind `AttentionKernel`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class TEKernel:
    """For `[sequence, batch, heads, dim]` or packed `[tokens, heads, dim]` tensors.

    The fields are what TE's `DotProductAttention` resolves for its fused backend, under TE's names.
    """

    scale: float
    deterministic: bool
    fused_attention_backend: Any
    attn_mask_type: str
    window_size: tuple[int, int]
    bottom_right_diagonal: bool
    fast_zero_fill: bool
    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor
    cu_seqlens_q_padded: Tensor | None
    cu_seqlens_kv_padded: Tensor | None
    max_seqlen_q: int
    max_seqlen_kv: int

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        from transformer_engine.pytorch.cpp_extensions.fused_attn import fused_attn_fwd

        # Training mode is the one in which TE promises the statistics.
        output, state = fused_attn_fwd(is_training=True, **self._arguments(query, key, value))
        stats = state[0].squeeze(-1)
        if query.dim() == 4 and "padding" not in self.attn_mask_type:
            return output, stats.permute(2, 0, 1), tuple(state)

        lengths, token = self.cu_seqlens_q.diff(), torch.arange(query.size(0), device=query.device)
        if query.dim() == 4:
            lse, padding = stats.permute(2, 0, 1), token[:, None] >= lengths
            output.masked_fill_(padding[..., None, None], 0)  # TE clears only a packed output itself
        else:
            starts = self.cu_seqlens_q if self.cu_seqlens_q_padded is None else self.cu_seqlens_q_padded
            sequence = torch.searchsorted(starts[1:-1].long(), token, right=True)
            position = token - starts[sequence]
            padding = position >= lengths[sequence]
            # Some GPUs and cuDNN releases give packed sequences the dense layout of statistics.
            lse = stats[token] if stats.dim() == 2 else stats[sequence, :, position.masked_fill(padding, 0)]
        # The statistics of padding are uninitialised memory.
        return output, lse.masked_fill(padding[..., None], torch.inf), tuple(state)

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        state: tuple[Tensor, ...],
    ) -> tuple[Tensor, Tensor, Tensor]:
        from transformer_engine.pytorch.cpp_extensions.fused_attn import fused_attn_bwd

        arguments = self._arguments(query, key, value)
        d_query, d_key, d_value, *_ = fused_attn_bwd(
            o=output.contiguous(),
            d_o=grad.contiguous(),
            aux_ctx_tensors=[x.contiguous() for x in state],
            do_format=arguments["o_format"],
            dqkv_layout=arguments["qkv_layout"],
            deterministic=self.deterministic,
            **arguments,
        )
        return d_query, d_key, d_value

    def _arguments(self, query: Tensor, key: Tensor, value: Tensor) -> dict[str, Any]:
        from transformer_engine.pytorch.graph import is_graph_capturing

        named = {name: x for name, x in vars(self).items() if name not in ("scale", "deterministic")}
        if "padding" in self.attn_mask_type:
            for name in ("cu_seqlens_q", "cu_seqlens_kv"):
                if named[f"{name}_padded"] is None:
                    named[f"{name}_padded"] = named[name]
        # TE takes strides from the layout's name and never from the tensors. Only separate, contiguous
        # tensors are sure to keep theirs until the backward pass, through activation offloading too.
        layout = "sbhd" if query.dim() == 4 else "thd"
        return named | {
            "q": query.contiguous(),
            "k": key.contiguous(),
            "v": value.contiguous(),
            "qkv_layout": f"{layout}_{layout}_{layout}",
            "o_format": layout,
            "fake_dtype": query.dtype,
            "attn_scale": self.scale,
            "cuda_graph": is_graph_capturing(),
        }
