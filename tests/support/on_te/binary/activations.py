"""TE's own activation functions. The first half of the last dimension is the gate."""

import torch

from .memory import as_matrix, fresh, kernel, require

__all__ = ["dswiglu", "swiglu"]


@kernel
def swiglu(x, quantizer):
    gate, linear = _halves(x, quantizer)
    return fresh(torch.nn.functional.silu(gate) * linear, x.dtype, (*x.shape[:-1], gate.size(-1)))


@kernel
def dswiglu(gradient, x, quantizer):
    (gate, linear), gradient = _halves(x, quantizer), as_matrix(gradient)
    sigmoid = gate.sigmoid()
    d_gate = gradient * linear * sigmoid * (1 + gate * (1 - sigmoid))
    return fresh(torch.cat([d_gate, gradient * gate * sigmoid], -1), x.dtype, x.shape)


def _halves(x, quantizer):
    require(quantizer is None, "the stand-in does not quantise an activation")
    require(x.size(-1) % 2 == 0, "a gated activation needs an even width")
    return as_matrix(x).chunk(2, -1)
