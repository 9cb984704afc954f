"""gpt-oss: attention sinks, windows in any layers, and experts with biases and a clamped, offset gate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .common.architecture import Architecture
from .common.config_rules import ATTENTION_BIAS, WINDOW_BY_LAYER, ConfigRule, Entries
from .common.mlp import ExpertMLP
from .common.weights import Layout
from .llama import like_llama
from .mixtral import EXPERTS


class _Transposed(Layout):
    def split(self, model: Architecture, tensor: Tensor, count: int) -> Sequence[Tensor]:
        return [tensor.t()]

    def join(self, model: Architecture, parts: Sequence[Tensor]) -> Tensor:
        return parts[0].t()


class _Alternating(Layout):
    """Transposed, and with each unit's gate next to its linear half."""

    def split(self, model: Architecture, tensor: Tensor, count: int) -> Sequence[Tensor]:
        return [torch.stack(tensor.chunk(2), 1).flatten(0, 1).t()]

    def join(self, model: Architecture, parts: Sequence[Tensor]) -> Tensor:
        rows = parts[0].t()
        return torch.cat([rows[::2], rows[1::2]])


def _write_activation(model: Architecture) -> Entries:
    """Write the activation. The family's config says SiLU, but its code never reads that key."""
    return {"hidden_act": "silu", "swiglu_limit": float(model.activation_func_clamp_value or 0)}


def _read_activation(config: Any) -> Entries:
    return {"activation": "quick_gelu", "activation_func_clamp_value": config.swiglu_limit}


def _write_windows(model: Architecture) -> Entries:
    """Write the windows, always with a size: the family builds a window mask even if no layer uses it."""
    entries = WINDOW_BY_LAYER.write(model)
    return {"layer_types": entries["layer_types"], "sliding_window": entries["sliding_window"] or 128}


FAMILY = replace(
    like_llama(
        "gpt-oss",
        "gpt_oss",
        *(ATTENTION_BIAS, EXPERTS, ConfigRule(_write_windows, WINDOW_BY_LAYER.read)),
        ConfigRule(_write_activation, _read_activation),
        always={"softmax_type": "learnable", "mlp_bias": True, "glu_linear_offset": 1.0},
        mlp=ExpertMLP(router="mlp.router", stacked=(_Alternating(), _Transposed())),
    ),
    required={"swiglu_alpha": 1.702},
)
