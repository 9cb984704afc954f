"""Describe the attention of a layer: its modules, and how its fused projection splits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .architecture import Architecture
from .weights import Layout, Module, Weight

QKV = "self_attention.linear_qkv"
QK_NORMS = ("self_attention.q_layernorm", "self_attention.k_layernorm")


class ByProjection(Layout):
    """All queries, then all keys, then all values, in one tensor or in three.

    Megatron lays `linear_qkv` out by group: the group's query heads, its key, its value.
    """

    def split(self, model: Architecture, tensor: Tensor, count: int = 3) -> Sequence[Tensor]:
        head, groups = model.kv_channels, model.num_query_groups
        rows = [model.num_attention_heads // groups * head, head, head]
        parts = [part.flatten(0, 1) for part in tensor.unflatten(0, (groups, -1)).split(rows, dim=1)]
        return parts if count == 3 else [torch.cat(parts)]

    def join(self, model: Architecture, parts: Sequence[Tensor]) -> Tensor:
        parts = parts if len(parts) == 3 else parts[0].chunk(3)
        by_group = [part.unflatten(0, (model.num_query_groups, -1)) for part in parts]
        return torch.cat(by_group, dim=1).flatten(0, 1)


BY_PROJECTION = ByProjection()


@dataclass(frozen=True)
class GroupedAttention:
    """Multi-head or grouped-query attention, by the family's names. The defaults are Llama's."""

    norm: str = "input_layernorm"
    qkv: str = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
    output: str = "self_attn.o_proj"
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    layout: Layout = BY_PROJECTION

    def modules(self, model: Architecture) -> Iterator[Module]:
        width, head, heads = model.hidden_size, model.kv_channels, model.num_attention_heads
        yield Module.norm(model, "input_layernorm", self.norm, fused_as=f"{QKV}.layer_norm_")
        rows = (heads + 2 * model.num_query_groups) * head
        yield Module(QKV, self.qkv, (rows, width), model.qkv_bias, layout=self.layout)
        for name, stored_as in zip(QK_NORMS, self.qk_norms, strict=True) if model.qk_layernorm else ():
            yield replace(Module.norm(model, name, stored_as), shape=(head,))
        yield Module("self_attention.linear_proj", self.output, (width, heads * head), model.proj_bias)

    def ungrouped(self, model: Architecture, weight: Weight, tensor: Tensor) -> Tensor:
        """Repeat each key and value for the query heads that share it. Other weights stay as they are."""
        if weight.module.name != QKV:
            return tensor
        query, *shared = BY_PROJECTION.split(model, tensor)
        heads, repeats = model.num_attention_heads, model.num_attention_heads // model.num_query_groups
        copies = (x.unflatten(0, (-1, model.kv_channels)).repeat_interleave(repeats, dim=0) for x in shared)
        return torch.cat([query.unflatten(0, (heads, -1)), *copies], dim=1).flatten(0, 1)

    def deinterleaved(self, model: Architecture, weight: Weight, tensor: Tensor) -> Tensor:
        """Reorder the channels of queries and keys alike, which leaves each q·k as it is.

        --rotary-interleaved rotates neighbouring channels, and transformers pairs the two halves.
        """
        rotated = int(model.kv_channels * model.rotary_percent)
        order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, model.kv_channels)]

        def reordered(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (-1, model.kv_channels))[:, order].flatten(0, 1)

        if weight.module.name != QKV:
            return reordered(tensor) if weight.module.name in QK_NORMS else tensor
        query, key, value = BY_PROJECTION.split(model, tensor)
        return BY_PROJECTION.join(model, [reordered(query), reordered(key), value])
