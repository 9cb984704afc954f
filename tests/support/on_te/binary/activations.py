"""TE's own activation functions. The first half of the last dimension is the gate."""

import torch

from .memory import as_matrix, fresh, kernel, require

__all__ = ["dswiglu", "swiglu"]


@kernel
def swiglu(input, quantizer):
    gate, linear = _halves(input, quantizer)
    return fresh(torch.nn.functional.silu(gate) * linear, input.dtype, (*input.shape[:-1], gate.size(-1)))


@kernel
def dswiglu(grad, fwd_input, quantizer):
    (gate, linear), grad = _halves(fwd_input, quantizer), as_matrix(grad)
    sigmoid = gate.sigmoid()
    d_gate = grad * linear * sigmoid * (1 + gate * (1 - sigmoid))
    return fresh(torch.cat([d_gate, grad * gate * sigmoid], -1), fwd_input.dtype, fwd_input.shape)


def _halves(x, quantizer):
    require(quantizer is None, "the stand-in does not quantise an activation")
    require(x.size(-1) % 2 == 0, "a gated activation needs an even width")
    return as_matrix(x).chunk(2, -1)
