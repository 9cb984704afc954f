"""Describe a hybrid's gated delta net, which takes the place of attention in some layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .architecture import Architecture
from .config_rules import ConfigRule, Entries
from .edit_points import DELTA_NET_LAYER, EditPoints
from .weights import Layout, Module

SIZES = (
    *("linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads"),
)
"""Megatron and transformers have the same names for these."""
OUTPUT_NORM = "self_attention.out_norm"
DELTA_NET_POINTS = EditPoints(delta_net="linear_attn")


def _sections(model: Architecture) -> dict[str, int]:
    """Return the rows of Megatron's input projection, by the names under which it saves each run of them."""
    heads = model.linear_num_value_heads
    keys, values = model.linear_num_key_heads * model.linear_key_head_dim, heads * model.linear_value_head_dim
    return {"query": keys, "key": keys, "value": values, "z": values, "beta": heads, "alpha": heads}


class _Apart(Layout):
    """One tensor for the inputs of the convolution, and one for each of the three gates."""

    def split(self, model: Architecture, tensor: Tensor, count: int) -> Sequence[Tensor]:
        rows = list(_sections(model).values())
        return tensor.split([sum(rows[:3]), *rows[3:]])


class ByKeyHead(Layout):
    """Two tensors, each laid out by key head: its query, key, values and z; and its beta and alpha."""

    def split(self, model: Architecture, tensor: Tensor, count: int) -> Sequence[Tensor]:
        sections = tensor.split(list(_sections(model).values()))
        by_head = [x.unflatten(0, (model.linear_num_key_heads, -1)) for x in sections]
        return [torch.cat(group, 1).flatten(0, 1) for group in (by_head[:4], by_head[4:])]

    def join(self, model: Architecture, parts: Sequence[Tensor]) -> Tensor:
        heads = model.linear_num_key_heads
        by_head = torch.cat([part.unflatten(0, (heads, -1)) for part in parts], 1)
        sections = by_head.split([rows // heads for rows in _sections(model).values()], 1)
        return torch.cat([section.flatten(0, 1) for section in sections])


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net, by the family's names. The defaults are Qwen3.5's."""

    inputs: tuple[str, ...] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    layout: Layout = _Apart()  # noqa: RUF009

    def modules(self, model: Architecture) -> Iterator[Module]:
        sections, width = list(_sections(model).items()), model.hidden_size
        rows, (ours, theirs) = [count for _, count in sections], ("self_attention", "linear_attn")
        yield Module.norm(model, "input_layernorm", "input_layernorm", f"{ours}.in_proj.layer_norm_")
        inputs = " ".join(f"{theirs}.{name}" for name in self.inputs)
        yield Module(f"{ours}.in_proj", inputs, (sum(rows), width), layout=self.layout, sections=sections)
        taps = sum(rows[:3]), 1, model.linear_conv_kernel_dim
        yield Module(f"{ours}.conv1d", f"{theirs}.conv1d", taps, sections=sections[:3])
        for name in ("dt_bias", "A_log"):
            yield Module(ours, theirs, (model.linear_num_value_heads,), parameter=(name, name))
        yield Module.norm(model, OUTPUT_NORM, f"{theirs}.norm", width=model.linear_value_head_dim)
        yield Module(f"{ours}.out_proj", f"{theirs}.out_proj", (width, rows[2]))


def write_delta_net(model: Architecture, other_layers: Sequence[str] = ()) -> Entries:
    """Write the layer types and the delta net's sizes. `other_layers` is `layer_types` without delta nets."""
    kinds = other_layers or ["full_attention"] * model.num_layers
    return {
        "layer_types": [DELTA_NET_LAYER if i in model.delta_net_layers else x for i, x in enumerate(kinds)],
        **{name: getattr(model, name) for name in SIZES if model.delta_net_layers},
    }


def _read_delta_net(config: Any) -> Entries:
    layers = tuple(layer for layer, kind in enumerate(config.layer_types) if kind == DELTA_NET_LAYER)
    return {"delta_net_layers": layers, **{name: getattr(config, name) for name in SIZES if layers}}


DELTA_NET = ConfigRule(write_delta_net, _read_delta_net)
