"""Describe the attention of a layer, grouped or latent: its modules, and how its fused projection splits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .architecture import Architecture
from .weights import Layout, Module

QKV = "self_attention.linear_qkv"
Q_NORM, K_NORM = QK_NORMS = "self_attention.q_layernorm", "self_attention.k_layernorm"
Q_DIRECT, Q_DOWN, Q_UP, KV_DOWN, KV_UP = (
    f"self_attention.linear_{part}_proj" for part in ("q", "q_down", "q_up", "kv_down", "kv_up")
)
CORE = "self_attention.core_attention"
_OUTPUT = "self_attention.linear_proj"


class ByProjection(Layout):
    """All queries, then all keys, all values and any output gates, in one tensor or in one each.

    Megatron lays `linear_qkv` out by group: the group's query heads, their gates, its key, its value.
    """

    def split(self, model: Architecture, tensor: Tensor, count: int = 3) -> Sequence[Tensor]:
        head, groups = model.kv_channels, model.num_query_groups
        rows = [model.num_attention_heads // groups * head] * (1 + model.attention_output_gate) + [head, head]
        by_group = tensor.unflatten(0, (groups, -1)).split(rows, dim=1)
        query, *gate, key, value = (part.flatten(0, 1) for part in by_group)
        parts = [query, key, value, *gate]
        return [torch.cat(parts)] if count == 1 else parts

    def join(self, model: Architecture, parts: Sequence[Tensor]) -> Tensor:
        query, key, value, *gate = parts[0].chunk(3) if len(parts) == 1 else parts
        by_group = [part.unflatten(0, (model.num_query_groups, -1)) for part in (query, *gate, key, value)]
        return torch.cat(by_group, dim=1).flatten(0, 1)


BY_PROJECTION = ByProjection()


class AttentionPart(Protocol):
    def modules(self, model: Architecture) -> Iterator[Module]: ...


def _sinks(model: Architecture) -> Iterator[Module]:
    if model.softmax_type == "learnable":
        yield Module(CORE, "self_attn", (model.num_attention_heads,), parameter=("softmax_offset", "sinks"))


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
        rows = (heads * (1 + model.attention_output_gate) + 2 * model.num_query_groups) * head
        yield Module(QKV, self.qkv, (rows, width), model.qkv_bias, layout=self.layout)
        for name, stored_as in zip(QK_NORMS, self.qk_norms, strict=True) if model.qk_layernorm else ():
            yield Module.norm(model, name, stored_as, width=head)
        yield from _sinks(model)
        yield Module(_OUTPUT, self.output, (width, heads * head), model.proj_bias)


class LatentAttention:
    """Multi-head latent attention, by DeepSeek's names. Its rows are in the same order as Megatron's."""

    def modules(self, model: Architecture) -> Iterator[Module]:
        width, heads, rank = model.hidden_size, model.num_attention_heads, model.kv_lora_rank
        yield Module.norm(model, "input_layernorm", "input_layernorm")
        yield from self._query(model, rows=heads * (model.qk_head_dim + model.qk_pos_emb_head_dim))
        yield Module(KV_DOWN, "self_attn.kv_a_proj_with_mqa", (rank + model.qk_pos_emb_head_dim, width))
        if model.qk_layernorm:
            names = "self_attention.kv_layernorm", "self_attn.kv_a_layernorm", f"{KV_UP}.layer_norm_"
            yield Module.norm(model, *names, rank)
        yield Module(KV_UP, "self_attn.kv_b_proj", (heads * (model.qk_head_dim + model.kv_channels), rank))
        yield from _sinks(model)
        yield Module(_OUTPUT, "self_attn.o_proj", (width, heads * model.kv_channels), model.proj_bias)

    def _query(self, model: Architecture, rows: int) -> Iterator[Module]:
        rank = model.q_lora_rank or model.hidden_size
        name, stored_as = (Q_UP, "q_b_proj") if model.q_lora_rank else (Q_DIRECT, "q_proj")
        if model.q_lora_rank:
            yield Module(Q_DOWN, "self_attn.q_a_proj", (rank, model.hidden_size))
        if model.qk_layernorm and not model.no_query_norm:
            yield Module.norm(model, Q_NORM, "self_attn.q_a_layernorm", f"{name}.layer_norm_", rank)
        yield Module(name, f"self_attn.{stored_as}", (rows, rank))
