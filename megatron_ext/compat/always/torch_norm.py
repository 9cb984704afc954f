"""Let torch's norms run with sequence parallelism and with --apply-layernorm-1p.

Megatron's wrapper refuses both. A norm works token by token, so for the first it needs only the mark that
has its gradients summed over the tensor-parallel ranks. The second stores the gain minus 1.
"""

import copy
from typing import Any

import torch
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from torch import Tensor
from torch.nn import functional

from ..patching import wrap


def install() -> None:
    @wrap(WrappedTorchNorm, "__new__")
    def build_with_both(build: Any, cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        plain = copy.copy(config)
        plain.sequence_parallel = plain.layernorm_zero_centered_gamma = False
        norm = build(cls, plain, *args, **kwargs)
        if config.layernorm_zero_centered_gamma:
            norm.__class__ = _ZERO_CENTRED[type(norm)]
            torch.nn.init.zeros_(norm.weight)
        if config.sequence_parallel:
            for parameter in norm.parameters():
                parameter.sequence_parallel = True
        return norm


# Both work in fp32, as Transformer Engine does: in bf16, adding 1 would round a small weight away.


class ZeroCentredLayerNorm(torch.nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        gain, bias = self.weight.float() + 1, self.bias.float()
        return functional.layer_norm(x.float(), self.normalized_shape, gain, bias, self.eps).to(x.dtype)


class ZeroCentredRMSNorm(torch.nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float() + 1
        return functional.rms_norm(x.float(), self.normalized_shape, gain, self.eps).to(x.dtype)


_ZERO_CENTRED = {torch.nn.LayerNorm: ZeroCentredLayerNorm, torch.nn.RMSNorm: ZeroCentredRMSNorm}
