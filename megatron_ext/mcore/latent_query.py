"""Build latent attention that has norms and no query rank, the same on both backends.

With --qk-layernorm, Megatron gives such a query a norm of its own, which only Transformer Engine can build.
DeepSeek's models without a query rank have no such norm, and Megatron has no flag to turn it off.
"""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec, get_module
from torch import Tensor

from .mixins import mixed


def with_rankless_query(attention: ModuleSpec, has_norm: bool) -> ModuleSpec:
    """Return the spec of latent attention, with the query's norm or without it."""
    submodules = attention.submodules
    if has_norm:
        if submodules.linear_q_proj is not ColumnParallelLinear:
            return attention
        submodules = replace(submodules, linear_q_proj=_NormedLinear)
    return replace(attention, module=mixed(_AsSpecified, get_module(attention)), submodules=submodules)


class _AsSpecified:
    """Takes the query's projection from the spec, where Megatron would replace it."""

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        kept = ("linear_q_proj", "linear_kv_up_proj", "kv_layernorm")
        absent = dict.fromkeys(("linear_q_up_proj", "q_layernorm"), IdentityOp)
        return {**{name: getattr(submodules, name) for name in kept}, **absent}


class _NormedLinear(ColumnParallelLinear):
    """RMSNorm and a linear layer, with the keys of Transformer Engine's fused module."""

    def __init__(self, input_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(input_size, *args, **kwargs)
        self.gain_offset = float(self.config.layernorm_zero_centered_gamma)
        self.layer_norm_weight = torch.nn.Parameter(self.weight.new_full((input_size,), 1 - self.gain_offset))
        self.layer_norm_weight.sequence_parallel = self.config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        gain, epsilon = self.layer_norm_weight.float() + self.gain_offset, self.config.layernorm_epsilon
        normed = torch.nn.functional.rms_norm(hidden.float(), gain.shape, gain, epsilon)
        return super().forward(normed.to(hidden.dtype), *args, **kwargs)
