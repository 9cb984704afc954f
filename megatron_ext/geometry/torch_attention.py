"""Offer torch's own fused attention kernels as an `AttentionKernel`.

`scaled_dot_product_attention` runs the same operators but discards their log-sum-exp.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import AttentionKernel, Grads, State

aten = torch.ops.aten

Forward = tuple[Tensor, Tensor, State]


def torch_kernel(query: Tensor, key: Tensor, scale: float, visible: Tensor | None = None) -> AttentionKernel:
    """The kernel for these tensors: causal, with the queries as the last tokens, unless given a mask.

    `visible` is boolean and broadcasts to `[batch, 1, queries, keys]`.
    """
    queries, keys = query.size(0), key.size(0)
    if visible is None and 1 < queries < keys:
        # The kernels' own causal mask would align the queries with the first keys.
        visible = causal_mask(queries, keys, query.device)
    causal = visible is None and queries > 1
    bias = None if visible is None else _bias(visible, query, key)
    if query.device.type == "cpu":
        return CpuFlash(scale, causal, bias)
    sixteen_bits = query.dtype in (torch.float16, torch.bfloat16)
    if sixteen_bits and bias is None and _has_flash(query):
        return CudaFlash(scale, causal)
    return CudaEfficient(scale, causal, bias)


def causal_mask(queries: int, keys: int, device: torch.device, window: int | None = None) -> Tensor:
    """True where a query sees a key: itself, and the `window` tokens before it or all of them."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return visible if window is None else visible.triu_(keys - queries - window)


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float, dropout: float
) -> Tensor:
    """Run torch's public attention, which has dropout but gives no log-sum-exp."""
    if query.device.type != "cpu" and (visible is not None or query.element_size() > 2):
        # Of a GPU's fused kernels only flash has grouped heads, and torch would fall back on the T×T one.
        key, value = by_head(key, query), by_head(value, query)
    return torch.nn.functional.scaled_dot_product_attention(
        query.permute(1, 2, 0, 3),
        key.permute(1, 2, 0, 3),
        value.permute(1, 2, 0, 3),
        attn_mask=visible,
        dropout_p=dropout,
        is_causal=visible is None and query.size(0) > 1,
        scale=scale,
        enable_gqa=key.size(2) < query.size(2),
    ).permute(2, 0, 1, 3)


@dataclass(frozen=True)
class CpuFlash:
    scale: float
    causal: bool = True
    bias: Tensor | None = None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Forward:
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *_to_aten(query, key, value), 0.0, self.causal, attn_mask=self.bias, scale=self.scale
        )
        return _from_aten(output, value), _own_lse(lse, self.bias), (lse,)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, state: State
    ) -> Grads:
        inputs = _to_aten(grad, query, key, value, output)
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, *state, 0.0, self.causal, attn_mask=self.bias, scale=self.scale
        )
        return _from_aten(dq, query), _from_aten(dk, key), _from_aten(dv, value)


@dataclass(frozen=True)
class CudaFlash:
    scale: float
    causal: bool = True

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Forward:
        output, lse, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_flash_attention(
            *_to_aten(query, key, value), 0.0, self.causal, scale=self.scale
        )
        return _from_aten(output, value), _own_lse(lse, None), (lse, seed, offset)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, state: State
    ) -> Grads:
        lse, *random_state = state
        inputs, lengths = _to_aten(grad, query, key, value, output), (query.size(0), key.size(0))
        dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
            *inputs, lse, None, None, *lengths, 0.0, self.causal, *random_state, scale=self.scale
        )
        return _from_aten(dq, query), _from_aten(dk, key), _from_aten(dv, value)


@dataclass(frozen=True)
class CudaEfficient:
    """torch's memory-efficient kernel, for fp32, masks and GPUs before Ampere.

    It has no grouped heads, so it alone repeats K and V.
    """

    scale: float
    causal: bool = True
    bias: Tensor | None = None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Forward:
        inputs = _to_aten(query, by_head(key, query), by_head(value, query))
        output, lse, seed, offset = aten._scaled_dot_product_efficient_attention(
            *inputs, self._expanded_bias(query), True, 0.0, self.causal, scale=self.scale
        )
        unpadded = lse[..., : query.size(0)]
        return _from_aten(output, value), _own_lse(unpadded, self.bias), (lse, seed, offset)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, state: State
    ) -> Grads:
        # This backward takes the row stride of `output` to be that of a contiguous [batch, sequence, ...].
        output = output.transpose(0, 1).contiguous().transpose(0, 1)
        *inputs, output = _to_aten(grad, query, by_head(key, query), by_head(value, query), output)
        bias, wanted = self._expanded_bias(query), [True, True, True, False]
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            *inputs, bias, output, *state, 0.0, wanted, self.causal, scale=self.scale
        )
        dk, dv = (d.unflatten(1, (key.size(2), -1)).sum(2) for d in (dk, dv))
        return _from_aten(dq, query), _from_aten(dk, key), _from_aten(dv, value)

    def _expanded_bias(self, query: Tensor) -> Tensor | None:
        return None if self.bias is None else self.bias.expand(query.size(1), query.size(2), -1, -1)


def _has_flash(query: Tensor) -> bool:
    # From 193 to 224, torch's own dispatcher avoids the flash backward on sm86, sm89 and sm120.
    if not (query.size(-1) <= 192 or 224 < query.size(-1) <= 256):
        return False
    # Not get_device_capability, which torch.compile does not fold into a constant.
    return query.device.type != "cuda" or torch.cuda.get_device_properties(query.device).major >= 8


def _bias(visible: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The additive form of a mask, with a whole row for each query, aligned as the CUDA kernel needs it."""
    visible = visible[(None,) * (4 - visible.dim())]
    queries, keys = query.size(0), key.size(0)
    bias = query.new_zeros(*visible.shape[:2], queries, keys + -keys % 16)[..., :keys]
    return bias.masked_fill_(~visible, float("-inf"))


def _own_lse(lse: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        own_bias = bias.diagonal(bias.size(-1) - lse.size(-1), -2, -1)
        lse = torch.where(own_bias == 0, lse, float("inf"))
    return lse.permute(2, 0, 1)


def _to_aten(*tensors: Tensor) -> list[Tensor]:
    """`[batch, heads, sequence, dim]` views. The kernels want one `dim`, a multiple of 8 on a GPU.

    Zeros appended to it change no dot product.
    """
    width = max(x.size(-1) for x in tensors)
    alignment = 1 if tensors[0].device.type == "cpu" else 8
    width += -width % alignment
    padded = (
        x if x.size(-1) == width else torch.nn.functional.pad(x, (0, width - x.size(-1))) for x in tensors
    )
    return [_aligned(x, alignment).permute(1, 2, 0, 3) for x in padded]


def _aligned(x: Tensor, alignment: int) -> Tensor:
    """`x`, copied unless its rows are dense and aligned. CUDA's flash kernel assumes so, unchecked.

    Broadcast rows are copied too: the memory-efficient kernel has been reported to misread them.
    """
    offset = 0 if torch.compiler.is_compiling() else x.storage_offset()  # which cannot be traced
    *row_strides, column_stride = x.stride()
    if column_stride == 1 and offset % alignment == 0 and all(s and s % alignment == 0 for s in row_strides):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _from_aten(x: Tensor, like: Tensor) -> Tensor:
    x = x.permute(2, 0, 1, 3)
    return x if x.size(-1) == like.size(-1) else x[..., : like.size(-1)]


def by_head(x: Tensor, query: Tensor) -> Tensor:
    """Repeat each key or value head for the query heads that share it."""
    repeats = query.size(2) // x.size(2)
    return x if repeats == 1 else x.repeat_interleave(repeats, dim=2)
