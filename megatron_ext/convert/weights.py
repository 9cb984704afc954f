"""A model's weights as Megatron holds them, and how each one becomes a family's tensors and back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from .architecture import Architecture
from .families import Family

EMBEDDING = "embedding.word_embeddings"
OUTPUT_LAYER = "output_layer"
QKV = "self_attention.linear_qkv"
QK_NORMS = ("self_attention.q_layernorm", "self_attention.k_layernorm")


@dataclass(frozen=True)
class Weight:
    module: str
    kind: str
    """Either "weight" or "bias"."""
    shape: tuple[int, ...] = field(compare=False)
    layer: int | None = None
    expert: int | None = None

    @property
    def is_norm(self) -> bool:
        return self.module.endswith("layernorm")

    @property
    def spans_vocabulary(self) -> bool:
        return self.module in (EMBEDDING, OUTPUT_LAYER)


def weights_of(model: Architecture) -> list[Weight]:
    width = model.hidden_size
    weights = [Weight(EMBEDDING, "weight", (model.vocab_size, width))]
    if model.position_embedding_type == "learned_absolute":
        weights.append(
            Weight("embedding.position_embeddings", "weight", (model.max_position_embeddings, width))
        )
    for layer in range(model.num_layers):
        for module, shape, bias, expert in _layer_modules(model, layer):
            weights += _module_weights(module, shape, bias, layer, expert)
    weights += _module_weights("decoder.final_layernorm", (width,), model.normalization == "LayerNorm")
    if not model.tied_embeddings:
        weights.append(Weight(OUTPUT_LAYER, "weight", (model.vocab_size, width)))
    return weights


def count_parameters(model: Architecture) -> int:
    return sum(prod(weight.shape) for weight in weights_of(model))


def _module_weights(module: str, shape: tuple[int, ...], bias: bool, *place: int | None) -> list[Weight]:
    weight = Weight(module, "weight", shape, *place)
    return [weight, Weight(module, "bias", shape[:1], *place)] if bias else [weight]


def _layer_modules(
    model: Architecture, layer: int
) -> Iterator[tuple[str, tuple[int, ...], bool, int | None]]:
    width, head, norm_bias = model.hidden_size, model.kv_channels, model.normalization == "LayerNorm"
    yield "input_layernorm", (width,), norm_bias, None
    yield QKV, (sum(_qkv_rows(model)) * model.num_query_groups, width), model.qkv_bias, None
    for norm in QK_NORMS if model.qk_layernorm else ():
        yield norm, (head,), norm_bias, None
    yield "self_attention.linear_proj", (width, model.num_attention_heads * head), model.proj_bias, None
    yield "pre_mlp_layernorm", (width,), norm_bias, None
    mlps: list[tuple[str, int, int | None]] = [("mlp", model.ffn_hidden_size, None)]
    if layer in model.moe_layers:
        assert model.num_experts and model.moe_ffn_hidden_size
        yield "mlp.router", (model.num_experts, width), False, None
        mlps = [("mlp.experts", model.moe_ffn_hidden_size, expert) for expert in range(model.num_experts)]
    for mlp, inner, expert in mlps:
        yield f"{mlp}.linear_fc1", (inner * (1 + model.gated_linear_unit), width), model.mlp_bias, expert
        yield f"{mlp}.linear_fc2", (width, inner), model.mlp_bias, expert


def _qkv_rows(model: Architecture) -> list[int]:
    """Megatron lays `linear_qkv` out by group: the group's query heads, its key, its value."""
    head = model.kv_channels
    return [model.num_attention_heads // model.num_query_groups * head, head, head]


def _split_qkv(model: Architecture, fused: Tensor) -> list[Tensor]:
    groups = fused.unflatten(0, (model.num_query_groups, -1))
    return [part.flatten(0, 1) for part in groups.split(_qkv_rows(model), dim=1)]


def _join_qkv(model: Architecture, parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.unflatten(0, (model.num_query_groups, -1)) for part in parts], dim=1).flatten(0, 1)


def family_names(family: Family, weight: Weight) -> list[str]:
    if weight.module == OUTPUT_LAYER:
        return [f"{family.output_layer}.weight"]
    prefix = family.base + ("" if weight.layer is None else family.layer)
    names = (f"{prefix}{module}.{weight.kind}" for module in family.modules[weight.module].split())
    return [name.format(layer=weight.layer, expert=weight.expert) for name in names]


def to_family(family: Family, model: Architecture, weight: Weight, tensor: Tensor) -> dict[str, Tensor]:
    names = family_names(family, weight)
    if weight.module == QKV and family.conv1d:
        parts = [torch.cat(_split_qkv(model, tensor))]
    elif weight.module == QKV and len(names) == 3:
        parts = _split_qkv(model, tensor)
    else:
        parts = list(tensor.chunk(len(names)))  # the gate comes first
    return {name: _transposed(family, weight, part) for name, part in zip(names, parts, strict=True)}


def from_family(family: Family, model: Architecture, weight: Weight, parts: Sequence[Tensor]) -> Tensor:
    parts = [_transposed(family, weight, part) for part in parts]
    if weight.module == QKV and family.conv1d:
        return _join_qkv(model, parts[0].chunk(3))
    if len(parts) == 1:
        return parts[0]
    return _join_qkv(model, parts) if weight.module == QKV else torch.cat(parts)


def family_shapes(family: Family, model: Architecture, weight: Weight) -> dict[str, tuple[int, ...]]:
    parts = to_family(family, model, weight, torch.empty(weight.shape, device="meta"))
    return {name: tuple(part.shape) for name, part in parts.items()}


def _transposed(family: Family, weight: Weight, tensor: Tensor) -> Tensor:
    return tensor.t() if family.conv1d and weight.layer is not None else tensor


def with_a_group_for_each_head(model: Architecture, fused: Tensor) -> Tensor:
    """`linear_qkv` with each key and value repeated for the query heads that share it."""
    query, *shared = _split_qkv(model, fused)
    heads, repeats = model.num_attention_heads, model.num_attention_heads // model.num_query_groups
    copies = (part.unflatten(0, (-1, model.kv_channels)).repeat_interleave(repeats, dim=0) for part in shared)
    return torch.cat([query.unflatten(0, (heads, -1)), *copies], dim=1).flatten(0, 1)


def without_rotary_interleaving(model: Architecture, weight: Weight, tensor: Tensor) -> Tensor:
    """--rotary-interleaved rotates neighbours, and transformers pairs the two halves.

    Reordering the channels of queries and keys alike turns one into the other, and leaves each q·k as it is.
    """
    rotated = int(model.kv_channels * model.rotary_percent)
    order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, model.kv_channels)]

    def reordered(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, model.kv_channels))[:, order].flatten(0, 1)

    if weight.module != QKV:
        return reordered(tensor) if weight.module in QK_NORMS else tensor
    query, key, value = _split_qkv(model, tensor)
    return _join_qkv(model, [reordered(query), reordered(key), value])
