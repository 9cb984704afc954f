"""Qwen3.5 for text: gated delta nets in most layers, and in the others Qwen3's attention with a gate."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .common.architecture import Architecture
from .common.attention import BY_PROJECTION, GroupedAttention
from .common.config_rules import ATTENTION_BIAS, Entries
from .common.delta_net import DELTA_NET, DELTA_NET_POINTS
from .common.rotary_rules import partial_rotary
from .common.weights import Layout
from .llama import like_llama


class _GateAfterQuery(Layout):
    """The query projection holds each head's query, and then its gate."""

    def split(self, model: Architecture, tensor: Tensor, count: int) -> Sequence[Tensor]:
        query, key, value, gate = BY_PROJECTION.split(model, tensor)
        by_head = [x.unflatten(0, (model.num_attention_heads, -1)) for x in (query, gate)]
        return [torch.cat(by_head, 1).flatten(0, 1), key, value]

    def join(self, model: Architecture, parts: Sequence[Tensor]) -> Tensor:
        by_head = parts[0].unflatten(0, (model.num_attention_heads, -1))
        query, gate = (x.flatten(0, 1) for x in by_head.chunk(2, 1))
        return BY_PROJECTION.join(model, [query, *parts[1:], gate])


def _write_layers(model: Architecture) -> Entries:
    """Write the layer types, with at least one attention layer: the family's cache fails without one.

    A model with only delta nets then reads back as a different model, so this family is not chosen for it.
    """
    return DELTA_NET.write(replace(model, delta_net_layers=model.delta_net_layers[: model.num_layers - 1]))


_RULES = ATTENTION_BIAS, DELTA_NET._replace(write=_write_layers)
_ALWAYS = dict.fromkeys(("qk_layernorm", "attention_output_gate", "layernorm_zero_centered_gamma"), True)

FAMILY = replace(
    like_llama("Qwen3.5", "qwen3_5_text", *_RULES, always=_ALWAYS, rotary=partial_rotary()),
    attention=GroupedAttention(layout=_GateAfterQuery()),
    edit_points=DELTA_NET_POINTS,
)
